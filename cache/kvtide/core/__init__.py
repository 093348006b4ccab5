"""Bookkeeping only: events go in, decisions come out. No torch, I/O, clock or threads."""
