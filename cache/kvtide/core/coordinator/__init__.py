"""The state machine of the coordinator: the queue, placement, leases and operations on the cache."""
