"""Other connectors for vLLM: its own offloading, and LMCache. Each function returns the flags for `vllm serve`."""

import json
import os
import subprocess
from unittest.mock import patch

from peers.vllm_server import ENVIRONMENT, HERE, VLLM, free_port

ROUTED = HERE.parents[1] / ".venv-routed"
BLOCK = 16


def start(stack, *command):
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": os.environ | ENVIRONMENT}
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), **options))
    stack.callback(process.kill)


def flags_of(connector, options):
    return "--kv-transfer-config", json.dumps(connector | {"kv_role": "kv_both", "kv_connector_extra_config": options})


def offloading(host_bytes, eviction="lru", more_options=()):
    """It offloads answers too."""
    options = {"cpu_bytes_to_use": host_bytes, "offload_prompt_only": False, "eviction_policy": eviction}
    options |= {"spec_name": "Spec", "spec_module_path": "vllm_offloading_on_cpu"}
    return flags_of({"kv_connector": "OffloadingConnector"}, options | dict(more_options))


def lmcache(stack, host_bytes, eviction="lru", more_options=(), chunk_tokens=BLOCK):
    """Start its server, which stores answers too, and fills 97% of its memory, not the default 80%.

    Processes that start before `stack` closes find LMCache on their path.
    """
    port, http_port = free_port(), free_port()
    flags = "--host", "127.0.0.1", "--port", port, "--http-port", http_port, "--disable-observability"
    flags += "--l1-size-gb", host_bytes / 2**30, "--no-l1-use-lazy", "--chunk-size", chunk_tokens
    flags += "--eviction-policy", eviction.upper(), "--supported-transfer-mode", "auto"
    flags += "--eviction-trigger-watermark", 0.97, "--eviction-ratio", 0.03
    path = os.pathsep.join(filter(None, (str(ROUTED / "lmcache"), os.environ.get("PYTHONPATH"))))
    stack.enter_context(patch.dict(os.environ, PYTHONPATH=path, LMCACHE_TRACK_USAGE="false"))
    start(stack, VLLM.with_name("python"), HERE / "lmcache_on_cpu.py", "server", *flags)
    options = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port, "lmcache.mp.save_decode_cache": True}
    connector = {"kv_connector": "LMCacheMPConnector", "kv_connector_module_path": "lmcache_on_cpu"}
    return flags_of(connector, options | dict(more_options))
