"""The Python clients. A client's requests share one gRPC stream, and an `AsyncClient`'s leases share another."""
