"""The metrics that are read off the coordinator's state at each scrape. Those of events are in request_log.py."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from kvtide.core.coordinator.hit_stats import MISSES, TIERS
from kvtide.core.coordinator.registry import Reason
from kvtide.core.coordinator.sharing import host_bytes
from kvtide.core.protocol.request import Cause
from kvtide.core.protocol.store import STORE_COUNTERS
from kvtide_service.coordinator.runtime import Runtime

Series = Iterable[tuple[Mapping[str, object], float]]

STATES = ("free", "cached", "held", "in_flight")
PARTS = ("node", "rank", "host_tier", "disk", "store", "events", "engine", "file")  # that can have a fault
RANK_COUNTERS = {
    "steps": "Engine steps.",
    "generated_tokens": "Tokens generated.",
    "suspensions": "Sequences suspended.",
    "preemptions": "Requests with shift_keep that were suspended to let another request run.",
    "engine_errors": "Engine calls that raised an exception.",
    "failed_requests": "Requests that made the engine raise, or whose shifted KV was lost.",
    "recomputed_tokens": "Tokens of suspended sequences whose KV was lost.",
    "failed_copies": "Copies that the mover reported as failed.",
    "host_timeouts": "Loads and stores that the host tier left unanswered.",
}
HOST_GAUGES = {
    "committed_bytes": "Memory that the host tier has allocated.",
    "borrowed_bytes": "Bytes that suspended sequences hold beyond their ranks' guaranteed shares.",
}
HOST_COUNTERS = {
    "refusals": "Offloads for which the host tier, or their tenant, had no room.",
    "stored_bytes": "Bytes of pages that were stored in the host tier.",
    "reclaims": "Suspended sequences that lost host memory which they held beyond their rank's share.",
    "disk_written_bytes": "Bytes of pages written to the disk.",
    "disk_read_bytes": "Bytes of pages read from the disk.",
    "disk_bad_pages": "Pages on the disk that were damaged, and became misses.",
    "disk_skipped_pages": "Pages left out because the disk was behind.",
    "disk_errors": "Writes to the disk that failed, and reads or writes that ran past their deadline.",
    "rejected_connectors": "Connections of connectors that were closed because of a bad message.",
    "fetched_bytes": "Bytes fetched from other nodes.",
    "nixl_fetched_bytes": "Bytes fetched from other nodes with NIXL.",
    "failed_fetches": "Fetches from other nodes, and imports, that failed.",
    **STORE_COUNTERS,
}


class StateCollector(Collector):
    """Call it on the coordinator's own thread."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> list[Metric]:
        """All are read at one moment, although a scrape lets other calls run between them."""
        return [*self._service(), *self._cache(), *self._models(), *self._ranks(), *self._nodes()]

    def _service(self) -> Iterator[Metric]:
        runtime, core, now_s = self._runtime, self._runtime.core, time.monotonic()
        loads = [rank.state.context_tokens for rank in core.cluster.ranks.values()]
        expected_ranks = runtime.expected_ranks + len(core.registry.engines)
        balance = sum(loads) / len(loads) / max(loads) if any(loads) else 1
        for name, text, value in (
            ("ready", "1 while a request can make progress.", runtime.ready),
            ("ranks_up", "Ranks that are connected and not stuck.", len(runtime.watchdog.ranks_up(now_s))),
            ("ranks_expected", "Ranks that the service started, and did not drain.", expected_ranks),
            ("stalled_seconds", "How long work has waited without any step.", runtime.watchdog.stalled_s(now_s)),
            ("balance_ratio", "Mean over max of the ranks' context tokens.", balance),
            ("queue_limit", "Waiting requests beyond which new ones are refused.", core.config.max_queue),
            ("request_memory_bytes", "The coordinator's memory for open requests.", runtime.calls.used_bytes),
            (
                "retained_blocks",
                "Blocks that count against the limits of Retain.",
                core.cache_ops.retention.blocks.total(),
            ),
            (
                "requests_without_lease_salt_total",
                "Requests that reached an engine without a tenant's cache_salt, where there are tenants.",
                core.counters["requests_without_lease_salt"],
            ),
            ("migrations_total", "Sequences resumed on another rank.", core.counters["migrations"]),
            ("moves_total", "Sequences moved to another node with their KV.", core.counters["moves"]),
            ("failed_moves_total", "Moves between nodes that were abandoned.", core.counters["failed_moves"]),
            ("deferred_total", "Requests delayed to protect active conversations.", core.counters["deferred"]),
            ("demotions_total", "Conversations that yielded their cache to others.", core.counters["demotions"]),
        ):
            yield _metric(name, text, [({}, value)])
        stores = [core.store] if core.store else []
        yield _metric("store_bytes", "Bytes of KV in the shared store.", (({}, one.state.size_bytes) for one in stores))
        text = "0 while the cache is cold because the store's record of invalidations cannot be read."
        yield _metric("store_shares_epochs", text, (({}, one.epochs.is_shared) for one in stores))
        failed = Counter(fault.part for fault in runtime.current_faults())
        yield _metric(
            "faults", "Parts of the service that have failed.", (({"part": part}, failed[part]) for part in PARTS)
        )
        causes = Counter(wait.cause for model in core.models for _, wait in model.waits())
        waits = (({"cause": cause}, causes[cause]) for cause in get_args(Cause))
        yield _metric("waiting_requests", "Requests that are not running, by what they wait for.", waits)
        tiers = [("device", rank.node.name, str(rank.index), rank.state.device) for rank in core.cluster.ranks.values()]
        nodes = core.cluster.nodes.values()
        tiers += [("host", node.name, "", node.state.host) for node in nodes]
        tiers += [("disk", node.name, "", node.state.disk) for node in nodes if node.state.disk.total]
        occupancy = (
            ({"tier": tier, "state": state, "node": node, "rank": rank}, getattr(usage, state))
            for tier, node, rank, usage in tiers
            for state in STATES
        )
        yield _metric("tier_bytes", "The bytes of each tier, by state.", occupancy)

    def _cache(self) -> Iterator[Metric]:
        core = self._runtime.core
        tokens = core.prompt_tokens()
        yield _metric("prompt_tokens_total", "Prompt tokens of prefilled requests.", [({}, tokens.total())])
        yield _metric(
            "hit_tokens_total", "Prompt tokens found in the cache.", (({"tier": t}, tokens[t]) for t in TIERS)
        )
        missed = (({"reason": reason}, tokens[reason]) for reason in MISSES)
        yield _metric("missed_tokens_total", "Prompt tokens that had to be computed, by reason.", missed)
        rates = (({"size": f"{size:g}"}, rate) for size, rate in core.hit_rate_estimates().items())
        yield _metric("estimated_hit_ratio", "The estimated hit rate if all tiers were `size` times as large.", rates)

    def _models(self) -> Iterator[Metric]:
        """A model's series end when it ages out, so there are never more of them than of the models."""
        core = self._runtime.core
        models = [({"model": model.name}, model) for model in core.models]
        yield _metric("model_ranks", "A model's ranks.", ((at, len(model.ranks)) for at, model in models))
        versions = ((at, len(model.versions)) for at, model in models)
        yield _metric("model_versions", "The versions that a model's engines run, behind connectors.", versions)
        queued = ((at, len(model.queue)) for at, model in models)
        yield _metric("model_waiting_requests", "The length of a model's queue.", queued)
        prompts = ((at, model.tokens.total()) for at, model in models)
        yield _metric("model_prompt_tokens_total", "Prompt tokens of a model's prefilled requests.", prompts)
        hits = (({**at, "tier": tier}, model.tokens[tier]) for at, model in models for tier in TIERS)
        yield _metric("model_hit_tokens_total", "A model's prompt tokens that were found in the cache.", hits)
        nodes = core.cluster.nodes.values()
        sizes = ((at, sum(host_bytes(node, model.name) for node in nodes)) for at, model in models if model.version)
        yield _metric("model_host_bytes", "A model's bytes in all host tiers, behind connectors.", sizes)
        ranks = (({"rank": index, "model": rank.served_name}, 1) for index, rank in core.cluster.ranks.items())
        yield _metric("rank_model", "1 for the model that a rank serves.", ranks)
        refused = Counter[str](engine.reason for engine in core.registry.refused.values())
        refused["host_tier"] = sum(len(node.state.refused) for node in nodes)
        reasons = (({"reason": reason}, refused[reason]) for reason in (*get_args(Reason), "host_tier"))
        yield _metric("refused_engines", "Engines that are refused now. `kvtide status` explains each.", reasons)

    def _ranks(self) -> Iterator[Metric]:
        ranks = [({"rank": index}, rank.state) for index, rank in self._runtime.core.cluster.ranks.items()]
        sequences = (
            ({**at, "state": name}, count)
            for at, state in ranks
            for name, count in (("running", state.running), ("suspended", state.suspended), ("leased", state.leases))
        )
        yield _metric("sequences", "A rank's sequences, by state.", sequences)
        yield _metric(
            "context_tokens", "Tokens in a rank's running batch.", ((at, s.context_tokens) for at, s in ranks)
        )
        yield _metric("grant_bytes", "A rank's guaranteed host bytes.", ((at, s.grant_bytes) for at, s in ranks))
        counted = [(at, Counter(state.counters)) for at, state in ranks]
        for name, text in RANK_COUNTERS.items():
            yield _metric(f"{name}_total", text, ((at, counts[name]) for at, counts in counted))
        moved = (
            ({**at, "direction": way}, counts[f"{way}_bytes"])
            for at, counts in counted
            for way in ("offload", "onboard")
        )
        yield _metric("transfer_bytes_total", "Bytes copied between a pool and the host tier.", moved)

    def _nodes(self) -> Iterator[Metric]:
        nodes = [({"node": name}, node) for name, node in self._runtime.core.cluster.nodes.items()]
        budgets = (({"node": name}, node.budget.bytes) for name, node in self._runtime.budgets.items())
        yield _metric("host_budget_bytes", "The host bytes that a node may pin.", budgets)
        yield _metric("host_tier_up", "1 while a tier is connected.", ((at, n.incarnation > 0) for at, n in nodes))
        for name, text in HOST_GAUGES.items():
            yield _metric(f"host_{name}", text, ((at, getattr(node.state, name)) for at, node in nodes))
        for name, text in HOST_COUNTERS.items():
            yield _metric(f"host_{name}_total", text, ((at, Counter(node.state.counters)[name]) for at, node in nodes))


def _metric(name: str, text: str, series: Series) -> Metric:
    metric = Metric(f"kvtide_{name.removesuffix('_total')}", text, "counter" if name.endswith("_total") else "gauge")
    for labels, value in series:
        metric.add_sample(f"kvtide_{name}", {label: str(part) for label, part in labels.items()}, value)
    return metric
