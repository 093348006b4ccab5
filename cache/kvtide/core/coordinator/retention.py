"""What Retain has asked for, and until when. The tiers have no clock: they are told each block's priority."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvtide.core.coordinator.queue import RequestState
from kvtide.core.pages.keys import Key
from kvtide.core.policy.quotas import USUAL_PRIORITY
from kvtide.core.protocol.rank import Purge
from kvtide.core.protocol.request import Request

MAX_MARKS, MAX_BLOCKS = 4096, 1 << 17  # for each tenant. A block counts once for each mark that it is in
RECHECK_S = 1.0  # at least, between looks at a mark that a request is using


class Range(NamedTuple):
    start: int  # tokens
    end: int
    priority: int
    duration_s: float


@dataclass(slots=True, eq=False)
class Mark:
    """A priority for some blocks. It is known by the key of the last, and that is the block at `depth`."""

    tenant: str
    label: int
    keys: list[Key]
    depth: int
    priority: int
    duration_s: float
    until_s: float


class Retention:
    """A block has the highest priority of the marks that it is in.

    A block is of no use without those before it. So a high mark reaches back to the start of the prompt, and a low one
    is no lower than whatever follows it.
    """

    def __init__(self, block_size: int, entries: dict[int, RequestState]) -> None:
        self.marks: dict[Key, Mark] = {}
        self.blocks: Counter[str] = Counter()  # by tenant
        self._block_size, self._entries = block_size, entries
        self._counts: Counter[str] = Counter()
        self._by_block: dict[Key, list[int]] = defaultdict(list)  # the priorities of its marks
        self._changed: set[Key] = set()
        self._released: list[Mark] = []
        self._due: list[tuple[float, Key]] = []  # a heap, with stale items

    def retain(self, tenant: str, request: Request, ranges: Sequence[Range], now_s: float) -> int | str:
        """Takes all the ranges, which must not overlap, or none. Returns the blocks that they name, or why not."""
        keys, size = request.keys, self._block_size
        marks, named, following, edge = {}, 0, 0, len(keys)
        for start, end, priority, duration_s in sorted(ranges, reverse=True):
            first, stop = -(-start // size), min(-(-end // size), len(keys))  # a block goes by its first token
            if first >= stop:
                continue
            following = max(following, min(priority, USUAL_PRIORITY), USUAL_PRIORITY * (stop < edge))
            if priority <= USUAL_PRIORITY:
                priority = following
            blocks = keys[0 if priority > USUAL_PRIORITY else first : stop]
            marks[blocks[-1]] = Mark(tenant, request.label, blocks, stop - 1, priority, duration_s, now_s + duration_s)
            named, edge = named + stop - first, first

        old = [self.marks[key] for key in marks if key in self.marks]
        new = [mark for mark in marks.values() if mark.priority != USUAL_PRIORITY]
        count = self._counts[tenant] + len(new) - len(old)
        total = self.blocks[tenant] + sum(len(mark.keys) for mark in new) - sum(len(mark.keys) for mark in old)
        if count > MAX_MARKS or total > MAX_BLOCKS:
            return (
                f"this would retain {count:,} ranges with {total:,} blocks, and a tenant's limits are {MAX_MARKS:,} "
                f"and {MAX_BLOCKS:,}. Let some expire, or set them to priority {USUAL_PRIORITY}."
            )
        for mark in old:
            self._remove(mark)
        for mark in new:
            self._add(mark)
        return named

    def released(self, entry: RequestState) -> None:
        """A request has ended, so the durations of the marks that it used begin again."""
        if entry.started and self.blocks[entry.scope.tenant]:
            self._released += map(self.marks.__getitem__, self.marks.keys() & entry.request.keys)

    def purge(self, purge: Purge) -> None:
        for mark in [mark for mark in self.marks.values() if purge.covers(mark.label)]:
            self._remove(mark)

    def priorities(self) -> dict[Key, int]:
        return {key: max(priorities) for key, priorities in self._by_block.items()}

    def take_changes(self, now_s: float) -> dict[Key, int]:
        """The priorities that have changed since the last call, with those that have now expired."""
        while self._released:
            mark = self._released.pop()
            mark.until_s = now_s + mark.duration_s
        while self._due and self._due[0][0] <= now_s:
            _, key = heapq.heappop(self._due)
            if (due := self.marks.get(key)) is None:
                continue
            if due.until_s > now_s or self._in_use(due):
                heapq.heappush(self._due, (due.until_s if due.until_s > now_s else now_s + RECHECK_S, key))
            else:
                self._remove(due)
        if not self._changed:
            return {}
        changed, self._changed = self._changed, set()
        return {key: max(self._by_block.get(key, [USUAL_PRIORITY])) for key in sorted(changed)}

    def _in_use(self, mark: Mark) -> bool:
        last = mark.keys[-1:]
        return any(e.started and e.request.keys[mark.depth : mark.depth + 1] == last for e in self._entries.values())

    def _add(self, mark: Mark) -> None:
        if len(self._due) > 2 * len(self.marks) + 64:
            self._due = sorted((other.until_s, key) for key, other in self.marks.items())
        heapq.heappush(self._due, (mark.until_s, mark.keys[-1]))
        self.marks[mark.keys[-1]] = mark
        self._book(mark, 1)
        for key in mark.keys:
            self._by_block[key].append(mark.priority)

    def _remove(self, mark: Mark) -> None:
        del self.marks[mark.keys[-1]]
        self._book(mark, -1)
        for key in mark.keys:
            self._by_block[key].remove(mark.priority)
            if not self._by_block[key]:
                del self._by_block[key]

    def _book(self, mark: Mark, sign: int) -> None:
        self._counts[mark.tenant] += sign
        self.blocks[mark.tenant] += sign * len(mark.keys)
        self._changed.update(mark.keys)
