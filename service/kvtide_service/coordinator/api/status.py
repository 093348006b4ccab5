"""The answer to Status."""

import time
from collections import Counter
from dataclasses import asdict

from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.hit_stats import MISSES, TIERS
from kvtide.core.coordinator.registry import AGE_OUT_S
from kvtide.core.coordinator.served_model import ServedModel
from kvtide.core.coordinator.sharing import host_bytes
from kvtide.core.pages.pool import Usage
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service import __version__
from kvtide_service.coordinator.api.describe import versions_of
from kvtide_service.coordinator.api.validation import short_identity
from kvtide_service.coordinator.runtime import Runtime


def status_of(runtime: Runtime) -> pb.StatusResponse:
    core, now_s = runtime.core, time.monotonic()
    waiting = (
        pb.Waiting(
            request_id=runtime.calls.by_handle[entry.handle].request_id,
            tenant=runtime.calls.by_handle[entry.handle].tenant,
            model=model.name,
            waited_s=now_s - entry.timing.waiting_since_s,
            explanation=wait.explain(),
            **wait._asdict(),
        )
        for model in core.models
        for entry, wait in model.waits()
    )
    up = set(runtime.watchdog.ranks_up(now_s))
    status = pb.StatusResponse(
        ready=runtime.ready,
        version=__version__,
        policy=runtime.settings.policy,
        incarnation=runtime.incarnation,
        ranks=[_rank(runtime, rank, index in up) for index, rank in sorted(core.cluster.ranks.items())],
        nodes=[_node(runtime, node) for node in sorted(runtime.budgets.keys() & core.cluster.nodes)],
        drained_nodes=sorted(runtime.drains.keys() - runtime.budgets.keys()),
        waiting=waiting,
        stalled_s=runtime.watchdog.stalled_s(now_s),
        counters=core.counters,
        cache=_cache(runtime, core.prompt_tokens(), core.hit_rate_estimates()),
        models=[_model(runtime, model, now_s) for model in sorted(core.models, key=lambda model: model.name)],
        faults=runtime.current_faults(),
    )
    if model := runtime.default_model:
        status.model = model.name
        status.block_size = model.footprint.block_size
        status.bytes_per_token = model.footprint.layout.bytes_per_token
    if store := core.store:
        status.store.url = runtime.settings.store or ""
        status.store.pages = store.state.pages
        status.store.size_bytes = store.state.size_bytes
        status.store.unwritten_pages = store.unwritten_pages
        status.store.shares_epochs = store.epochs.is_shared
    return status


def _model(runtime: Runtime, model: ServedModel, now_s: float) -> pb.ModelStatus:
    unused_since_s = runtime.core.registry.unused_since_s.get(model)
    return pb.ModelStatus(
        name=model.name,
        versions=versions_of(model),
        ranks=len(model.ranks),
        waiting=len(model.queue),
        host_bytes=sum(host_bytes(node, model.name) for node in runtime.core.cluster.nodes.values()),
        cache=_cache(runtime, model.tokens, model.hit_stats.estimates()),
        ages_out_in_s=None if unused_since_s is None else max(0, unused_since_s + AGE_OUT_S - now_s),
    )


def _cache(runtime: Runtime, tokens: Counter[str], estimates: dict[float, float]) -> pb.CacheStatus:
    return pb.CacheStatus(
        eviction=runtime.settings.eviction,
        hit_rate=sum(tokens[tier] for tier in TIERS) / max(1, tokens.total()),
        hit_tokens={tier: tokens[tier] for tier in TIERS},
        missed_tokens={reason: tokens[reason] for reason in MISSES},
        estimates=[pb.Estimate(size_ratio=size, hit_rate=rate) for size, rate in estimates.items()],
    )


def _usage(usage: Usage) -> pb.Usage:
    return pb.Usage(**usage._asdict())


def _rank(runtime: Runtime, rank: RankView, up: bool) -> pb.RankStatus:
    hosted = runtime.rules_of(runtime.model_named()) if rank.is_hosted else None
    return pb.RankStatus(
        rank=rank.index,
        node=rank.node.name,
        incarnation=rank.incarnation,
        pid=rank.pid,
        device=_usage(rank.state.device),
        max_tokens=rank.max_tokens,
        running=rank.state.running,
        suspended=rank.state.suspended,
        leases=rank.state.leases,
        grant_bytes=rank.state.grant_bytes,
        counters=rank.state.counters,
        up=up,
        model=rank.served_name,
        weights=hosted.weights_identity() if hosted else short_identity(rank.model_key or b""),
        address=rank.address,
        unavailable=rank.state.unavailable,
    )


def _node(runtime: Runtime, name: str) -> pb.NodeStatus:
    node, budget = runtime.core.cluster.nodes[name], runtime.budgets[name].budget
    explanation = runtime.budgets[name].explain(node.state.committed_bytes)
    return pb.NodeStatus(
        node=name,
        incarnation=node.incarnation,
        pid=node.pid,
        host=_usage(node.state.host),
        disk=_usage(node.state.disk),
        draining=node.draining,
        host_budget=pb.Budget(**asdict(budget), explanation=explanation),
        committed_bytes=node.state.committed_bytes,
        model_bytes={model.name: host_bytes(node, model.name) for model in runtime.core.models if model.version},
        borrowed_bytes=node.state.borrowed_bytes,
        counters=node.state.counters,
    )
