"""The bytes: the device pool, the host arena and the node's budget."""
