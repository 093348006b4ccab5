"""The answer to Status."""

import time

from kvtide.core.ledger import Usage
from kvtide.core.payoff import MISSES, TIERS
from kvtide.core.placement import RankView
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.coordinator.faults import faults_of
from kvtide_service.coordinator.hub import Hub


def status_of(hub: Hub) -> pb.StatusResponse:
    core, layout, now_s = hub.core, hub.core.footprint.layout, time.monotonic()
    waiting = (
        pb.Waiting(
            request_id=hub.calls.by_handle[entry.handle].request_id,
            tenant=hub.calls.by_handle[entry.handle].tenant,
            waited_s=now_s - entry.waiting_since_s,
            explanation=wait.explain(),
            **wait._asdict(),
        )
        for entry, wait in core.waits()
    )
    up = set(hub.watchdog.ranks_up(now_s))
    return pb.StatusResponse(
        ready=hub.ready,
        model=hub.model,
        policy=hub.settings.policy,
        block_size=layout.block_size,
        bytes_per_token=layout.bytes_per_token,
        incarnation=hub.incarnation,
        ranks=[_rank(hub, rank, index in up) for index, rank in sorted(core.ranks.items())],
        nodes=[_node(hub, node) for node in sorted(hub.budgets.keys() & core.nodes)],
        drained_nodes=sorted(hub.drains.keys() - hub.budgets.keys()),
        waiting=waiting,
        stalled_s=hub.watchdog.stalled_s(now_s),
        counters=core.counters,
        cache=_cache(hub),
        faults=faults_of(hub),
    )


def _cache(hub: Hub) -> pb.CacheStatus:
    payoff = hub.core.payoff
    return pb.CacheStatus(
        eviction=hub.settings.eviction,
        hit_rate=payoff.hit_rate,
        hit_tokens={tier: payoff.tokens[tier] for tier in TIERS},
        missed_tokens={reason: payoff.tokens[reason] for reason in MISSES},
        estimates=[pb.Estimate(size_ratio=size, hit_rate=rate) for size, rate in payoff.estimates().items()],
    )


def _usage(usage: Usage) -> pb.Usage:
    return pb.Usage(**usage._asdict())


def _rank(hub: Hub, rank: RankView, up: bool) -> pb.RankStatus:
    return pb.RankStatus(
        rank=rank.index,
        node=rank.node.name,
        incarnation=rank.incarnation,
        pid=hub.pids[rank.index],
        device=_usage(rank.state.device),
        max_tokens=rank.max_tokens,
        running=rank.state.running,
        suspended=rank.state.suspended,
        leases=rank.state.leases,
        grant_bytes=rank.state.grant_bytes,
        counters=rank.state.counters,
        up=up,
        weights=hub.weights_of(rank.index),
        address=hub.address_of(rank.index)[0],
    )


def _node(hub: Hub, name: str) -> pb.NodeStatus:
    node, budget = hub.core.nodes[name], hub.budgets[name].budget
    explanation = hub.budgets[name].explain(node.state.committed_bytes)
    return pb.NodeStatus(
        node=name,
        incarnation=node.incarnation,
        pid=hub.pids.get(name),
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
