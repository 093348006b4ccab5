"""The real core in virtual time."""
