"""The gRPC interface of kvtide."""
