"""Sockets and messages between kvtide's own processes."""
