"""Lets LMCache run on a CPU. As a script it is `lmcache`, and as a module it has the connector for vLLM.

Its server looks for chunks to evict once a second, and stores nothing while it is full. A scaled-down cache fills
far sooner than a real one, so that pause is scaled down too.
"""

import time
from types import SimpleNamespace

EVICTION_PAUSE_S = 1 / 64

if __name__ == "__main__":
    from lmcache.cli.main import main
    from lmcache.v1.distributed.storage_controllers import eviction_controller

    eviction_controller.time = SimpleNamespace(**vars(time) | {"sleep": lambda _: time.sleep(EVICTION_PAUSE_S)})
    main()
else:
    # vLLM's CPU platform scans every loaded module, and fails on one that LMCache loads. So it scans first.
    import vllm.v1.worker.cpu_model_runner  # noqa: F401
    import vllm_on_cpu  # noqa: F401
    from vllm.platforms import current_platform

    current_platform.register_triton_kernel_overrides()
    type(current_platform).register_triton_kernel_overrides = classmethod(lambda cls: None)

    from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector  # noqa: F401
