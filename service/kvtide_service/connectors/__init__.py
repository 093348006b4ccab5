"""What runs inside another engine's processes. It needs numpy, torch and msgpack, and nothing else of kvtide's list."""
