"""Which waiting requests may be offered: all of them, or those whose KV fits the cache. See docs/agents.md."""
