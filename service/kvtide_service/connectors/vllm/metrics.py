"""The connector's bytes and times, in vLLM's own log and in its /metrics."""

from collections import Counter
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

# By the name under which a client counts it: the metric, its help text, and its unit in the client's.
COUNTERS = {
    "onboard_bytes": ("load_bytes", "Bytes of KV loaded from kvtide's host tier.", 1),
    "onboard_ns": ("load_seconds", "Time that loads from kvtide's host tier took, summed over workers.", 1e9),
    "offload_bytes": ("store_bytes", "Bytes of KV stored in kvtide's host tier.", 1),
    "offload_ns": ("store_seconds", "Time that stores in kvtide's host tier took, summed over workers.", 1e9),
    "failed_copies": ("failed_copies", "Loads that were recomputed, and stores that the mover failed.", 1),
    "weight_changes": ("weight_changes", "Times that kvtide found the weights changed.", 1),
}


class Stats(KVConnectorStats):  # type: ignore[misc]
    """`data` has what was counted since the last report."""

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: Self) -> Self:
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, float]:
        return {metric: self.data[name] / unit for name, (metric, _, unit) in COUNTERS.items() if name in self.data}


class PromMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._series = {}
        for metric, text, _ in COUNTERS.values():
            counter = self._counter_cls(name=f"vllm:kvtide_{metric}", documentation=text, labelnames=self._labelnames)
            for engine, labels in self.per_engine_labelvalues.items():
                self._series[metric, engine] = counter.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for metric, value in Stats(transfer_stats_data).reduce().items():
            self._series[metric, engine_idx].inc(value)
