"""The tests of vLLM and SGLang run in those engines' own environments: see `make test-engines`."""

from importlib.util import find_spec

collect_ignore_glob = [f"test_{engine}*" for engine in ("vllm", "sglang") if not find_spec(engine)]

if find_spec("vllm"):
    from connectors.vllm_rig import model, served, start  # noqa: F401
