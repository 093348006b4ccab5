"""Movers, which copy pages between a pool and the arena."""
