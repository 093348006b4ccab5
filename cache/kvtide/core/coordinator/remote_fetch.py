"""Staging a waiting request's prefix: bringing it into a node's host tier, from its disk, another node or the store."""

import math
from collections import Counter
from typing import NamedTuple

from kvtide.core.coordinator.cache_ops import CacheOps
from kvtide.core.coordinator.cluster import Cluster, NodeView, RankView
from kvtide.core.coordinator.outputs import CacheTask, Messages
from kvtide.core.coordinator.placement import WORTH_WAITING
from kvtide.core.coordinator.prefix_directory import Match
from kvtide.core.coordinator.request_state import RequestState, Staged
from kvtide.core.protocol.host import Stage
from kvtide.core.protocol.rank import CopyOut
from kvtide.core.protocol.request import WaitReason

STAGE_S = 10.0  # the most that a request waits for it. A host tier that takes longer gets no more until it answers
MAX_STAGES = 32  # at one node at a time
HOST_SHARE = 0.5  # of a host tier, for prefixes that are staged and not yet used
EVIDENCE_BYTES = 64 << 20  # until a node has fetched this much, fetching is taken to beat recomputing
RETRY_EVERY = 16  # fetches that seem too slow, of which one is made anyway, to keep the measure fresh
COPY_OUT_S = 2.0  # for a rank to copy a prefix to its host tier. After that the fetch takes what is there


class AwaitedCopy(NamedTuple):
    """A Stage that is sent once a rank of the peer has copied the prefix from its device."""

    task: CacheTask
    limit_s: float
    node: NodeView
    stage: Stage


def fetch_s(node: NodeView, size_bytes: int) -> float:
    """Return how long a node would take to fetch so much, at its rate so far. That is 0 until it has a rate."""
    counters = Counter(node.state.counters)
    if counters["fetched_bytes"] < EVIDENCE_BYTES:
        return 0.0
    return size_bytes * counters["fetch_ns"] / counters["fetched_bytes"] / 1e9


def _prefill_s(rank: RankView, tokens: int) -> float:
    """Return how long a rank would take for so many tokens, at its rate so far. Infinity until it has a rate."""
    counters = Counter(rank.state.counters)
    return (
        tokens * counters["prefill_ns"] / counters["prefill_tokens"] / 1e9 if counters["prefill_tokens"] else math.inf
    )


class RemoteFetcher:
    """The request stays in the queue meanwhile, and others pass it, so no rank ever waits for a disk or a network."""

    def __init__(self, cluster: Cluster, cache_ops: CacheOps) -> None:
        self.awaited_copies: list[AwaitedCopy] = []
        self._cluster = cluster
        self._cache_ops = cache_ops
        self._skipped = 0

    @property
    def has_sources(self) -> bool:
        nodes = self._cluster.nodes
        return len(nodes) > 1 or bool(self._cluster.store_tier) or any(node.state.disk.total for node in nodes.values())

    def is_staging(self, entry: RequestState, now_s: float) -> bool:
        node = self._cluster.nodes.get(entry.hit.staged[-1].node) if entry.hit.staged else None
        return node is not None and now_s < node.stages.get(entry.handle, -STAGE_S) + STAGE_S

    def take_stages(self, now_s: float) -> Messages:
        """Return the stages whose copies have ended or are overdue, unless their host tier has been lost meanwhile."""
        waiting, self.awaited_copies = self.awaited_copies, []
        messages: Messages = []
        for one in waiting:
            if one.task.waiting and now_s < one.limit_s:
                self.awaited_copies.append(one)
            elif one.stage.handle in one.node.stages:
                messages.append((one.node.name, one.stage))
        return messages

    def begin(
        self, entry: RequestState, rank: RankView, match: Match, ahead_bytes: int, now_s: float
    ) -> list[Stage] | None:
        """Stage for this rank, if that would lengthen the hit. `ahead_bytes` are staged there for earlier requests.

        Returns None if the request need not wait, and otherwise what to send to the node, if it can take more now.
        """
        node = rank.node
        if entry.suspension and entry.suspension.kv_dropped:
            return None
        # What was staged before a rank had room may have been evicted since, so that time does not count.
        again = entry.scheduling.staged_ahead and len(entry.hit.staged) == 1
        if entry.request.computed or not node.state.host.total or (entry.hit.staged_at(node.name) and not again):
            return None
        if now_s - next(iter(node.stages.values()), now_s) >= STAGE_S:
            return None
        _, memory_tokens, with_disk_tokens = rank.cached_tokens(match)
        peer, peer_tokens = self._best_peer(match, rank, with_disk_tokens, entry.handle)
        tokens = max(peer_tokens, self._with_store(match, rank, peer))
        if tokens == memory_tokens:
            return None
        entry.waits_for(WaitReason("staging"), now_s)
        would_evict = (
            ahead_bytes and ahead_bytes + rank.footprint.sequence_bytes(tokens) > HOST_SHARE * node.state.host.total
        )
        if would_evict or len(node.stages) >= MAX_STAGES:
            return []
        wanted = match.prefix.select(rank.footprint.live(tokens))
        keys = [key for key in wanted if not self._cluster.directory.tiers_of(key) & rank.tier]
        entry.staged(Staged(node.name, memory_tokens, with_disk_tokens, tokens))
        node.stages[entry.handle] = now_s
        stage = Stage(entry.handle, keys, entry.request.label)
        if tokens > peer_tokens:
            stage = stage._replace(recompute_s=_prefill_s(rank, tokens - memory_tokens))
        if isinstance(peer, RankView):
            blocks = match.prefix.keys[0][: rank.footprint.blocks(peer_tokens)]
            task = self._cache_ops.ask(entry.scope.tenant, CopyOut(0, blocks), peer.index)
            stage = stage._replace(peer=peer.node.address)
            self.awaited_copies.append(AwaitedCopy(task, now_s + COPY_OUT_S, node, stage))
            return []
        return [stage._replace(peer=peer and peer.address)]

    def _with_store(self, match: Match, rank: RankView, peer: NodeView | RankView | None) -> int:
        """Return the hit with the store too. Its host tier decides whether that is worth the wait."""
        if not (tiers := self._cluster.store_tier):
            return 0
        for owner in filter(None, (rank, peer)):
            node = owner if isinstance(owner, NodeView) else owner.node
            tiers |= node.host_tier | node.disk_tier | (owner.tier if isinstance(owner, RankView) else 0)
        return match.tokens(tiers)

    def _best_peer(
        self, match: Match, rank: RankView, own_tokens: int, seed: int
    ) -> tuple[NodeView | RankView | None, int]:
        """Return the node to fetch from, or the rank of it that must copy from its device first, and the hit then."""
        own = rank.tier | rank.node.host_tier | rank.node.disk_tier
        owners = self._cluster.longest_hits(match, seed) if own_tokens < match.prefix.tokens else []
        best: NodeView | RankView | None = None
        best_tokens, best_worth = own_tokens, float(own_tokens)
        for owner in owners:
            peer = owner if isinstance(owner, NodeView) else owner.node
            if peer is rank.node or not peer.incarnation:
                continue
            tiers = own | peer.host_tier | peer.disk_tier
            if (tokens := match.tokens(tiers)) > best_worth:
                best, best_tokens, best_worth = peer, tokens, tokens
            if isinstance(owner, RankView) and owner.is_hosted and owner.state.grant_bytes:
                tokens = match.tokens(tiers | owner.tier)
                worth = tokens - WORTH_WAITING * match.prefix.tokens  # the request also waits for that rank's steps
                if worth > best_worth:
                    best, best_tokens, best_worth = owner, tokens, worth
        if best and self._beats_recomputing(rank, best_tokens - own_tokens):
            return best, best_tokens
        return None, own_tokens

    def _beats_recomputing(self, rank: RankView, tokens: int) -> bool:
        """Compare the rate at which this node has fetched with the rate at which this rank has prefilled."""
        if fetch_s(rank.node, rank.footprint.sequence_bytes(tokens)) < _prefill_s(rank, tokens):
            return True
        self._skipped += 1
        return self._skipped % RETRY_EVERY == 0
