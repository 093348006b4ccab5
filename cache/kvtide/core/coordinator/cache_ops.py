"""The coordinator's side of Invalidate, Prefetch, Offload and Retain."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from kvtide.core.coordinator.epochs import Epochs
from kvtide.core.coordinator.key_state import KeyStates
from kvtide.core.coordinator.placement import NodeView, RankView
from kvtide.core.coordinator.prefix_directory import cached_tokens
from kvtide.core.coordinator.queue import RequestState, Scope
from kvtide.core.coordinator.retention import Retention
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import Stage, ToNode
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import CacheOp, EvictionConfig, Offload, Outcome, Prefetch, Purge, ToRank

MAX_CACHE_OPS = 64  # of one tenant at one rank. A rank with so many unanswered is sent no more
VACANT_SHARE = 1e-9  # of a tenant that has been removed, so that its pages are evicted first
EVERYONE = "*"  # in whose name changes of priority are sent

Target = int | str  # a rank's index, or a node's name


@dataclass
class Task:
    """An errand's way to some ranks or nodes and back. The shell may set `then`, to hear when the last is done."""

    tenant: str
    waiting: set[Target]
    skipped: set[Target]
    outcomes: dict[Target, Outcome]
    then: Callable[[], None] = lambda: None

    @property
    def unanswered(self) -> list[int]:
        return sorted(rank for rank in self.waiting | self.skipped if isinstance(rank, int))

    @property
    def recorded(self) -> bool:
        """By every host tier, of which there must be one."""
        nodes = [node for node in (*self.waiting, *self.skipped, *self.outcomes) if isinstance(node, str)]
        return bool(nodes) and all(node in self.outcomes and self.outcomes[node].recorded for node in nodes)

    @property
    def disk_bytes(self) -> int:
        return sum(outcome.disk_bytes for outcome in self.outcomes.values())

    @property
    def device_bytes(self) -> int:
        return sum(outcome.device_bytes for outcome in self.outcomes.values())

    @property
    def host_bytes(self) -> int:
        return sum(outcome.host_bytes for outcome in self.outcomes.values())


class CacheOpTracker:
    def __init__(
        self,
        footprint: Footprint,
        shares: Mapping[str, float],
        epochs: Epochs,
        key_states: KeyStates,
        ranks: dict[int, RankView],
        entries: dict[int, RequestState],
        handles: Iterator[int],
    ) -> None:
        self.retention = Retention(footprint.block_size, entries)
        self.tasks: dict[int, Task] = {}
        self._footprint, self._shares, self._epochs = footprint, shares, epochs
        self._key_states, self._ranks, self._entries, self._handles = key_states, ranks, entries, handles
        self._outbox: list[tuple[Target, ToRank | ToNode]] = []
        self._behind: set[Target] = set()  # ranks that were not sent some change of priority
        self._open: Counter[tuple[str, Target]] = Counter()  # by tenant and target

    def invalidate(self, scope: Scope, mask: int, now_s: float) -> Task:
        """From now on no request can hit what the scopes under this mask have stored. The task only frees the room."""
        label = self._epochs.label(scope)
        self._epochs.begin(label, mask, now_s)
        purge = Purge(next(self._handles), mask, label & mask)
        for entry in self._entries.values():
            entry.stale |= purge.covers(entry.request.label)
        self.retention.purge(purge)
        nodes, key_state = [node.name for node in self._key_states.holders], self._key_states.next()
        self._outbox += [(node, key_state) for node in nodes if self._open[scope.tenant, node] < MAX_CACHE_OPS]
        return self._send(scope.tenant, purge, [*self._ranks, *nodes])

    def richest(self, keys: list[Key]) -> tuple[RankView | None, int]:
        """The rank that can have the most of a prompt, and of those the one that has it nearest; and its tokens."""
        prefix = Prefix.whole(keys, self._footprint)
        hits = {rank: cached_tokens(prefix, self._footprint, rank.tiers)[::-1] for rank in self._ranks.values()}
        best = max(hits, key=lambda rank: (hits[rank], not rank.node.draining, -rank.load), default=None)
        return best, hits[best][0] if best else 0

    def prefetch(self, scope: Scope, keys: list[Key], rank: RankView | None = None) -> Task:
        rank, prefetch = rank or self.richest(keys)[0], Prefetch(next(self._handles), keys, self._epochs.label(scope))
        return self._send(scope.tenant, prefetch, [rank.index] if rank and self._ranks.get(rank.index) is rank else [])

    def offload(self, scope: Scope, keys: list[Key]) -> Task:
        return self._send(scope.tenant, Offload(next(self._handles), keys), self._ranks)

    def copy_out(self, scope: Scope, keys: list[Key], rank: RankView) -> Task:
        return self._send(scope.tenant, Offload(next(self._handles), keys, copy=True), [rank.index])

    def stage(self, scope: Scope, keys: list[Key], node: NodeView) -> Task:
        """From the node's own disk."""
        pages = Prefix.whole(keys, self._footprint)
        wanted = pages.select(np.ones((len(pages.keys), len(keys)), np.bool_))
        return self._send(scope.tenant, Stage(next(self._handles), wanted, self._epochs.label(scope)), [node.name])

    def holders_changed(self) -> None:
        if self._key_states.begun:
            key_state = self._key_states.next()
            self._outbox += [(node.name, key_state) for node in self._key_states.holders]

    def rank_added(self, index: int) -> None:
        self._behind.discard(index)
        shares = [VACANT_SHARE] * len(self._epochs.tenants)
        for tenant, share in self._shares.items():
            shares[self._epochs.number_of(tenant)] = share
        self._outbox.append((index, EvictionConfig(self.retention.priorities(), tuple(shares))))

    def lost(self, target: Target) -> None:
        """Its pages are gone, and so is whatever it was asked to do with them."""
        self._outbox = [(other, message) for other, message in self._outbox if other != target]
        for handle in list(self.tasks):
            self.answered(target, Outcome(handle))

    def answered(self, target: Target, outcome: Outcome) -> None:
        if (task := self.tasks.get(outcome.handle)) and target in task.waiting:
            task.waiting.remove(target)
            task.outcomes[target] = outcome
            self._open[task.tenant, target] -= 1
            if not task.waiting:
                self.tasks.pop(outcome.handle).then()

    def decide(self, now_s: float) -> list[tuple[Target, ToRank | ToNode]]:
        if changes := self.retention.take_changes(now_s):
            self._behind |= self._send(
                EVERYONE, EvictionConfig(changes, handle=next(self._handles)), self._ranks
            ).skipped
        for index in self._ranks.keys() & self._behind:
            if not self._open[EVERYONE, index]:
                self.rank_added(index)
        messages, self._outbox = self._outbox, []
        return messages

    def _send(self, tenant: str, cache_op: CacheOp | EvictionConfig | Stage, targets: Iterable[Target]) -> Task:
        task = Task(tenant, set(), set(), {})
        for target in targets:
            if self._open[tenant, target] >= MAX_CACHE_OPS:
                task.skipped.add(target)
                continue
            self._open[tenant, target] += 1
            self._outbox.append((target, cache_op))
            task.waiting.add(target)
            self.tasks[cache_op.handle] = task
        return task
