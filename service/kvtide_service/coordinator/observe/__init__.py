"""What an operator or a router can watch: metrics, logs, health and KV events."""
