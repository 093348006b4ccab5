"""The coordinator's process: the driver of its core, and the gRPC front."""
