"""What the commands do. Each is imported only when it runs, so that the rest start quickly."""
