"""`kvtide picker`: the gateway's admission as an endpoint picker, which Envoy asks about each request."""
