"""The connector for vLLM: `kv_connector_module_path` names this package, and `kv_connector` names KVTideConnector.

vLLM makes one instance in its scheduler and one in each worker. The scheduler's (scheduler.py) hashes prompts, looks
them up in the host tier, and sends `Orders` with each step. Each worker's (worker.py) copies its own shard. Each
instance talks to the host tier from a thread of its own.

- A look-up pins the pages that it finds. The step waits briefly for the answer, and otherwise vLLM asks again later.
- A load is asynchronous, so it costs its request one step. It cannot be synchronous: vLLM runs the model on a failed
  synchronous load, leaves those blocks in its prefix cache, and cannot recover at all if the model has several groups.
- A store starts in the step after the one that fills the block, so a preempted request finds its blocks.
- Each shard has keys of its own, and a hit needs them all. Workers with the same bytes, as under MLA, store them once.
"""

from kvtide_service.connectors.vllm.connector import KVTideConnector

__all__ = ["KVTideConnector"]
