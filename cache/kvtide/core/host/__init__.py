"""The state machine of a node's host tier."""
