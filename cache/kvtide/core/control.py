"""The coordinator's side of Invalidate, Prefetch, Offload and Retain."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from kvtide.core.directory import cached_tokens
from kvtide.core.epochs import Epochs
from kvtide.core.footprint import Footprint
from kvtide.core.keys import Key
from kvtide.core.messages import Errand, Offload, Outcome, Prefetch, Purge, Terms, ToRank
from kvtide.core.placement import RankView
from kvtide.core.prefix import Prefix
from kvtide.core.queue import Entry, Scope
from kvtide.core.retention import Retention

MAX_ERRANDS = 64  # of one tenant at one rank. A rank with so many unanswered is sent no more
EVERYONE = "*"  # in whose name changes of priority are sent


@dataclass
class Task:
    """An errand's way to some ranks and back. The shell may set `then`, to hear when the last of them is done."""

    tenant: str
    waiting: set[int]
    skipped: set[int]
    outcomes: dict[int, Outcome]
    then: Callable[[], None] = lambda: None

    @property
    def unanswered(self) -> list[int]:
        return sorted(self.waiting | self.skipped)

    @property
    def device_bytes(self) -> int:
        return sum(outcome.device_bytes for outcome in self.outcomes.values())

    @property
    def host_bytes(self) -> int:
        return sum(outcome.host_bytes for outcome in self.outcomes.values())


class Control:
    def __init__(
        self,
        footprint: Footprint,
        shares: Mapping[str, float],
        epochs: Epochs,
        ranks: dict[int, RankView],
        entries: dict[int, Entry],
        handles: Iterator[int],
    ) -> None:
        self.retention = Retention(footprint.block_size, entries)
        self.tasks: dict[int, Task] = {}
        self._footprint, self._shares, self._epochs = footprint, tuple(shares.values()), epochs
        self._ranks, self._entries, self._handles = ranks, entries, handles
        self._outbox: list[tuple[int, ToRank]] = []
        self._behind: set[int] = set()  # ranks that were not sent some change of priority
        self._open: Counter[tuple[str, int]] = Counter()  # by tenant and rank

    def invalidate(self, scope: Scope, mask: int, now_s: float) -> Task:
        """From now on no request can hit what the scopes under this mask have stored. The task only frees the room."""
        label = self._epochs.label(scope)
        self._epochs.begin(label, mask, now_s)
        purge = Purge(next(self._handles), mask, label & mask)
        for entry in self._entries.values():
            entry.stale |= purge.covers(entry.request.label)
        self.retention.purge(purge)
        return self._send(scope.tenant, purge, self._ranks)

    def prefetch(self, scope: Scope, keys: list[Key]) -> Task:
        """On the rank that can have the most of the prompt, and of those the one that has the most already."""
        prefix = Prefix.whole(keys, self._footprint)

        def merit(rank: RankView) -> tuple[int, int, int]:
            device, cached = cached_tokens(prefix, self._footprint, [rank.directory, rank.node.directory])
            return cached, device, -rank.load

        best = [rank.index for rank in sorted(self._ranks.values(), key=merit, reverse=True)[:1]]
        return self._send(scope.tenant, Prefetch(next(self._handles), keys, self._epochs.label(scope)), best)

    def offload(self, scope: Scope, keys: list[Key]) -> Task:
        return self._send(scope.tenant, Offload(next(self._handles), keys), self._ranks)

    def rank_added(self, index: int) -> None:
        self._behind.discard(index)
        self._outbox.append((index, Terms(self.retention.priorities(), self._shares)))

    def rank_lost(self, index: int) -> None:
        """Its pages are gone, and so is whatever it was asked to do with them."""
        self._outbox = [(rank, message) for rank, message in self._outbox if rank != index]
        for handle in list(self.tasks):
            self.answered(index, Outcome(handle))

    def answered(self, index: int, outcome: Outcome) -> None:
        if (task := self.tasks.get(outcome.handle)) and index in task.waiting:
            task.waiting.remove(index)
            task.outcomes[index] = outcome
            self._open[task.tenant, index] -= 1
            if not task.waiting:
                self.tasks.pop(outcome.handle).then()

    def decide(self, now_s: float) -> list[tuple[int, ToRank]]:
        if changes := self.retention.take_changes(now_s):
            self._behind |= self._send(EVERYONE, Terms(changes, handle=next(self._handles)), self._ranks).skipped
        for index in [index for index in self._behind if index in self._ranks and not self._open[EVERYONE, index]]:
            self.rank_added(index)
        messages, self._outbox = self._outbox, []
        return messages

    def _send(self, tenant: str, errand: Errand | Terms, ranks: Iterable[int]) -> Task:
        task = Task(tenant, set(), set(), {})
        for index in ranks:
            if self._open[tenant, index] >= MAX_ERRANDS:
                task.skipped.add(index)
                continue
            self._open[tenant, index] += 1
            self._outbox.append((index, errand))
            task.waiting.add(index)
            self.tasks[errand.handle] = task
        return task
