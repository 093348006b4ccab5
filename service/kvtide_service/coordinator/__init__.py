"""The coordinator's process: the shell around its core, and the gRPC front."""
