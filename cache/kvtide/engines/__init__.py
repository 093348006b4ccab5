"""Engines, which run a batch over the paged pool."""
