"""Copying the hottest cached prefixes of a draining node to another node, once its sequences have left."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from functools import reduce
from operator import or_

from kvtide.core.coordinator.cache_ops import CacheOps
from kvtide.core.coordinator.cluster import Cluster, NodeView
from kvtide.core.coordinator.move import ANSWER_S, MOVES
from kvtide.core.coordinator.outputs import CacheTask
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import ListHottest, Stage
from kvtide.core.protocol.rank import OffloadAll

PARTS = 16  # in which the pages are sent, hottest first


class Handovers:
    """Begins a node's `Handover` when it has no sequence left, or when half of its drain's time has passed."""

    def __init__(self, cluster: Cluster, cache_ops: CacheOps, entries: Callable[[], Iterable[RequestState]]) -> None:
        self.pending: dict[NodeView, Handover | None] = {}  # None until it begins
        self._cluster = cluster
        self._cache_ops = cache_ops
        self._entries = entries

    def drain_changed(self, node: NodeView) -> None:
        if node.draining:
            self.pending.setdefault(node)
        else:
            self.pending.pop(node, None)

    def poll(self, now_s: float) -> None:
        for node, handover in list(self.pending.items()):
            if handover is None and (now_s >= node.hurry_at_s or not self._has_sequences(node)):
                handover = self.pending[node] = Handover(node, self._cluster, self._cache_ops)
            if handover and not handover.advance(now_s):
                del self.pending[node]

    def _has_sequences(self, node: NodeView) -> bool:
        here = {rank.index for rank in node.ranks}
        sequences = (entry for entry in self._entries() if not entry.lease_ttl_s)
        return any(entry.rank in here or entry.suspended_on in here for entry in sequences)


class Handover:
    """All go to one node, so that a prefix stays whole. They may fill its free room, or else half of its host tier."""

    def __init__(self, node: NodeView, cluster: Cluster, cache_ops: CacheOps) -> None:
        self._node = node
        self._cluster = cluster
        self._cache_ops = cache_ops
        self._steps = self._run()
        self._tasks: list[CacheTask] = []  # that it waits for
        self._limit_s = 0.0

    def advance(self, now_s: float) -> bool:
        """Do what can be done now. Returns whether it goes on, which it does not if a process fails to answer."""
        while not any(task.waiting for task in self._tasks):
            self._tasks = next(self._steps, [])
            self._limit_s = now_s + ANSWER_S
            if not self._tasks:
                return False
        return now_s < min(self._limit_s, self._node.drained_by_s)

    def _run(self) -> Generator[list[CacheTask], None, None]:
        node, ask = self._node, self._cache_ops.ask
        others = [other for other in self._cluster.nodes.values() if other.state.host.total and not other.draining]
        if not (others and node.state.host.total):
            return
        if hosted := [rank for rank in node.ranks if rank.is_hosted]:
            yield [ask(MOVES, OffloadAll(0), rank.index) for rank in hosted]
        target = max(others, key=lambda other: (bool(other.ranks), _room_bytes(other)))
        listing = ask(MOVES, ListHottest(0, _room_bytes(target)), node.name)
        yield [listing]
        if not (hottest := listing.outcomes.get(node.name)):
            return
        pages = list(zip(hottest.keys, hottest.labels.tolist(), strict=True))
        count = len(pages) // PARTS + 1
        for start in range(0, len(pages), count):
            theirs = reduce(or_, (rank.tier for rank in target.ranks), target.host_tier)
            by_label = defaultdict[int, list[Key]](list)
            for key, label in pages[start : start + count]:
                if not self._cluster.directory.tiers_of(key) & theirs:
                    by_label[label].append(key)
            for label, keys in by_label.items():
                if target.draining or not (target.incarnation and node.incarnation):
                    return
                yield [ask(MOVES, Stage(0, keys, label, node.address), target.name)]


def _room_bytes(node: NodeView) -> int:
    host = node.state.host
    return max(host.free, (host.free + host.cached) // 2)
