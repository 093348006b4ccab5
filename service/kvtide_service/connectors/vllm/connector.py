"""vLLM's connector interface. Each call goes to the scheduler's or the worker's half, whichever this process has."""

from contextlib import suppress
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvtide.errors import InputError
from kvtide_service.connectors.options import Options
from kvtide_service.connectors.vllm.hooks import EngineHooks, reserve_staging_memory
from kvtide_service.connectors.vllm.messages import Orders, Progress, Shard
from kvtide_service.connectors.vllm.metrics import PromMetrics, Stats
from kvtide_service.connectors.vllm.scheduler import SchedulerSide
from kvtide_service.connectors.vllm.worker import WorkerSide


class KVTideConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    _cache_hit_source = CacheHitSource.HOST

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        parallel = vllm_config.parallel_config
        if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
            raise InputError(
                "kvtide's connector cannot serve the executor external_launcher with several workers: each must "
                "schedule alike, and a look-up may be answered sooner for one than for another. Use mp or ray."
            )
        self._options = Options.of(self._kv_transfer_config.kv_connector_extra_config)
        self._halves: list[SchedulerSide | WorkerSide] = []

    def shutdown(self) -> None:
        for half in self._halves:
            half.close()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        """vLLM 0.36 then notices the end of a load while a step runs, and starts its request a step sooner."""
        return True

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        """A window's block is stored only if vLLM has hashed it by the step that fills it."""
        return False

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """A worker asks this before it sizes its pool."""
        reserve_staging_memory()
        return super().kv_cache_access(kv_transfer_config)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> PromMetrics:
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler's process.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        """Ask the workers for their shards directly, since 0.33's MultiConnector has one handshake for all."""
        super().bind_kv_cache_manager(kv_cache_manager)
        self._hooks = EngineHooks()
        if self._hooks.found:
            self._start(self._hooks.ask_workers("hello"))

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Shard]) -> None:
        if not self._halves:
            self._start(list(metadata.values()))
        elif not self._hooks.found:  # vLLM shakes hands again when it wakes from sleep
            self._hooks.touch()

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.orders(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.loaded(connector_output.finished_recving or (), connector_output.failed_recving)
        if progress := connector_output.kv_connector_worker_meta:
            self._scheduler.progressed(progress)

    def get_kv_connector_stats(self) -> Stats | None:
        stats = hasattr(self, "_scheduler") and self._scheduler.take_stats()
        return Stats(stats) if stats else None

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.finished(request)
        return False, None

    request_finished_all_groups = request_finished

    def reset_cache(self) -> bool:
        """KV of other weights has other keys, so nothing needs to be dropped."""
        self._hooks.touch()
        return True

    def _start(self, shards: list[Shard]) -> None:
        parts = self._vllm_config, self._kv_cache_config, self._kv_cache_manager
        self._scheduler = SchedulerSide(*parts, shards, self._hooks, self._options)
        self._halves.append(self._scheduler)

    # In each worker's process.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker = WorkerSide(self._vllm_config, self._kv_cache_config, kv_caches, self._options)
        self._halves.append(self._worker)

    def get_handshake_metadata(self) -> Shard | None:
        return None if self._worker.weights else self._worker.hello()

    def build_connector_worker_meta(self) -> Progress | None:
        return self._worker.progress()

    def unregister_kv_caches(self) -> None:
        self._worker.close()

    def restore_kv_caches(self) -> None:
        self._worker.open()

    def handle_preemptions(self, kv_connector_metadata: Orders) -> None:
        self._worker.before_step(kv_connector_metadata)

    def wait_for_save(self) -> None:
        self._worker.after_step(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = self._worker.ended_loads()
        failed = {request for request, arrived in ended.items() if not arrived}
        return KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Do nothing. No forward pass waits for a load, so loads start in `wait_for_save`."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Whole blocks are moved, and never a layer's part of them."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Whole blocks are stored, after the step."""


# In the API server, a MultiConnector finds the class for each connector's stats by its registered name alone.
with suppress(ValueError):  # the user has registered it already
    KVConnectorFactory.register_connector(KVTideConnector.__name__, __name__, KVTideConnector.__name__)
