"""`KVCache`: the cache for people who write an engine, in one process."""
