"""Bringing a waiting request's prefix into a node's host tier, from that node's disk or from another node."""

from collections import Counter

from kvtide.core.coordinator.placement import NodeView, RankView
from kvtide.core.coordinator.prefix_directory import cached_tokens
from kvtide.core.coordinator.queue import RequestState, Staged
from kvtide.core.pages.footprint import Footprint
from kvtide.core.protocol.host import Stage
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.request import WaitReason

STAGE_S = 10.0  # the most that a request waits for it. A host tier that takes longer is asked no more until it answers
MAX_STAGES = 32  # at one node at a time
EVIDENCE_BYTES = 64 << 20  # until a node has fetched this much, fetching is taken to beat recomputing
RETRY_EVERY = 16  # fetches that seem too slow, of which one is made anyway, to keep the measure fresh


class RemoteFetcher:
    """The request stays in the queue meanwhile, and others pass it, so no rank ever waits for a disk or a network."""

    def __init__(self, footprint: Footprint, nodes: dict[str, NodeView]) -> None:
        self.outbox: list[tuple[str, Stage]] = []
        self._footprint, self._nodes = footprint, nodes
        self._passed_up = 0

    @property
    def has_sources(self) -> bool:
        return len(self._nodes) > 1 or any(node.state.disk.total for node in self._nodes.values())

    def waits(self, entry: RequestState, now_s: float) -> bool:
        if not entry.staged or (node := self._nodes.get(entry.staged[-1].node)) is None:
            return False
        return now_s < node.stages.get(entry.handle, -STAGE_S) + STAGE_S

    def begin(self, entry: RequestState, rank: RankView, now_s: float) -> bool:
        """Stage for this rank, once for each node, if that would lengthen the hit. Returns whether it must wait."""
        node, request = rank.node, entry.request
        if request.computed or entry.skip_host or not node.state.host.total or entry.staged_at(node.name):
            return False
        if now_s - next(iter(node.stages.values()), now_s) >= STAGE_S:
            return False
        prefix = Prefix.of(request, self._footprint)
        _, near, with_disk = cached_tokens(prefix, self._footprint, rank.tiers)
        peer, reach = self._best_peer(prefix, rank, with_disk)
        if reach == near:
            return False
        entry.wait = WaitReason("staging")
        if len(node.stages) < MAX_STAGES:
            wanted = prefix.select(self._footprint.live(reach))
            keys = [key for key in wanted if key not in rank.directory.keys]
            self.outbox.append((node.name, Stage(entry.handle, keys, request.label, peer and peer.address)))
            entry.staged += (Staged(node.name, near, with_disk, reach),)
            node.stages[entry.handle] = now_s
        return True

    def _best_peer(self, prefix: Prefix, rank: RankView, own_tokens: int) -> tuple[NodeView | None, int]:
        best, reach = None, own_tokens
        for node in self._nodes.values():
            if node is not rank.node and node.incarnation and reach < prefix.tokens:
                tokens = cached_tokens(prefix, self._footprint, [*rank.tiers, node.directory, node.disk])[-1]
                if tokens > reach:
                    best, reach = node, tokens
        return (best, reach) if best and self._beats_recomputing(rank, reach - own_tokens) else (None, own_tokens)

    def _beats_recomputing(self, rank: RankView, tokens: int) -> bool:
        """By the rates that this node has fetched at, and this rank has prefilled at."""
        fetched, computed = Counter(rank.node.state.counters), Counter(rank.state.counters)
        if fetched["fetched_bytes"] < EVIDENCE_BYTES or not computed["prefill_tokens"]:
            return True
        fetch_ns = self._footprint.sequence_bytes(tokens) * fetched["fetch_ns"] / fetched["fetched_bytes"]
        if fetch_ns < tokens * computed["prefill_ns"] / computed["prefill_tokens"]:
            return True
        self._passed_up += 1
        return self._passed_up % RETRY_EVERY == 0
