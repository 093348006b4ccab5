"""The gRPC methods, with their authorization and validation."""
