"""The state machine of a rank: a scheduler, and the cache manager under it."""
