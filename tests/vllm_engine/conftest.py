"""These tests run in vLLM's own environment: see `make test-engines`."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("vllm") else ["test_*"]
