"""The host tier's process."""
