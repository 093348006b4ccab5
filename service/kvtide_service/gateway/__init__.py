"""`kvtide gateway`: OpenAI's API over HTTP, as a stateless client of the gRPC service."""
