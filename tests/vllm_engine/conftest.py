"""These tests run in vLLM's own environment: see `make test-engines`."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("vllm") else ["test_*"]


@pytest.fixture(autouse=True, scope="module")
def _own_parallel_state():
    """vLLM keeps its process groups for good, and those of a dense model have none for experts."""
    yield
    from vllm.distributed import destroy_model_parallel

    destroy_model_parallel()
