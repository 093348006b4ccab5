"""The Python clients. All of a client's requests travel on one stream."""
