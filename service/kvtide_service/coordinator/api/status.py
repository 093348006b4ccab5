"""The answer to Status."""

import time
from dataclasses import asdict

from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.hit_stats import MISSES, TIERS, HitStats
from kvtide.core.pages.pool import Usage
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.coordinator.runtime import Runtime


def status_of(runtime: Runtime) -> pb.StatusResponse:
    core, now_s = runtime.core, time.monotonic()
    waiting = (
        pb.Waiting(
            request_id=runtime.calls.by_handle[entry.handle].request_id,
            tenant=runtime.calls.by_handle[entry.handle].tenant,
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
        policy=runtime.settings.policy,
        incarnation=runtime.incarnation,
        ranks=[_rank(runtime, rank, index in up) for index, rank in sorted(core.cluster.ranks.items())],
        nodes=[_node(runtime, node) for node in sorted(runtime.budgets.keys() & core.cluster.nodes)],
        drained_nodes=sorted(runtime.drains.keys() - runtime.budgets.keys()),
        waiting=waiting,
        stalled_s=runtime.watchdog.stalled_s(now_s),
        counters=core.counters,
        cache=pb.CacheStatus(eviction=runtime.settings.eviction),
        faults=runtime.current_faults(),
    )
    for model in core.models:
        status.model = model.name
        status.block_size = model.footprint.block_size
        status.bytes_per_token = model.footprint.layout.bytes_per_token
        status.cache.MergeFrom(_cache(model.hit_stats))
    return status


def _cache(hit_stats: HitStats) -> pb.CacheStatus:
    return pb.CacheStatus(
        hit_rate=hit_stats.hit_rate,
        hit_tokens={tier: hit_stats.tokens[tier] for tier in TIERS},
        missed_tokens={reason: hit_stats.tokens[reason] for reason in MISSES},
        estimates=[pb.Estimate(size_ratio=size, hit_rate=rate) for size, rate in hit_stats.estimates().items()],
    )


def _usage(usage: Usage) -> pb.Usage:
    return pb.Usage(**usage._asdict())


def _rank(runtime: Runtime, rank: RankView, up: bool) -> pb.RankStatus:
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
        weights=runtime.known_rules.weights_identity(rank) if runtime.known_rules else "",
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
        borrowed_bytes=node.state.borrowed_bytes,
        counters=node.state.counters,
    )
