"""The answer to Status."""

import time

from kvtide.core.coordinator.hit_stats import MISSES, TIERS
from kvtide.core.coordinator.placement import RankView
from kvtide.core.pages.pool import Usage
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.coordinator.observe.faults import faults_of
from kvtide_service.coordinator.runtime import Runtime


def status_of(runtime: Runtime) -> pb.StatusResponse:
    core, layout, now_s = runtime.core, runtime.core.footprint.layout, time.monotonic()
    waiting = (
        pb.Waiting(
            request_id=runtime.calls.by_handle[entry.handle].request_id,
            tenant=runtime.calls.by_handle[entry.handle].tenant,
            waited_s=now_s - entry.waiting_since_s,
            explanation=wait.explain(),
            **wait._asdict(),
        )
        for entry, wait in core.waits()
    )
    up = set(runtime.watchdog.ranks_up(now_s))
    return pb.StatusResponse(
        ready=runtime.ready,
        model=runtime.model,
        policy=runtime.settings.policy,
        block_size=layout.block_size,
        bytes_per_token=layout.bytes_per_token,
        incarnation=runtime.incarnation,
        ranks=[_rank(runtime, rank, index in up) for index, rank in sorted(core.ranks.items())],
        nodes=[_node(runtime, node) for node in sorted(runtime.budgets.keys() & core.nodes)],
        drained_nodes=sorted(runtime.drains.keys() - runtime.budgets.keys()),
        waiting=waiting,
        stalled_s=runtime.watchdog.stalled_s(now_s),
        counters=core.counters,
        cache=_cache(runtime),
        faults=faults_of(runtime),
    )


def _cache(runtime: Runtime) -> pb.CacheStatus:
    hit_stats = runtime.core.hit_stats
    return pb.CacheStatus(
        eviction=runtime.settings.eviction,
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
        pid=runtime.pids[rank.index],
        device=_usage(rank.state.device),
        max_tokens=rank.max_tokens,
        running=rank.state.running,
        suspended=rank.state.suspended,
        leases=rank.state.leases,
        grant_bytes=rank.state.grant_bytes,
        counters=rank.state.counters,
        up=up,
        weights=runtime.weights_of(rank.index),
        address=runtime.address_of(rank.index)[0],
    )


def _node(runtime: Runtime, name: str) -> pb.NodeStatus:
    node, budget = runtime.core.nodes[name], runtime.budgets[name].budget
    explanation = runtime.budgets[name].explain(node.state.committed_bytes)
    return pb.NodeStatus(
        node=name,
        incarnation=node.incarnation,
        pid=runtime.pids.get(name),
        host=_usage(node.state.host),
        disk=_usage(node.state.disk),
        draining=node.draining,
        host_budget=pb.Budget(
            bytes=budget.bytes, bound_by=budget.bound_by, terms=budget.terms, explanation=explanation
        ),
        committed_bytes=node.state.committed_bytes,
        borrowed_bytes=node.state.borrowed_bytes,
        counters=node.state.counters,
    )
