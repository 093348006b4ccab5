"""What Retain has asked for, and until when. The tiers have no clock: they are told each block's priority."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.pages.keys import Key
from kvtide.core.policy.quotas import USUAL_PRIORITY
from kvtide.core.protocol.rank import Purge
from kvtide.core.protocol.request import Request

MAX_RANGES, MAX_BLOCKS = 4096, 1 << 17  # for each tenant. A block counts once for each range that it is in
RECHECK_S = 1.0  # at least, between looks at a range that a request is using


class Range(NamedTuple):
    start: int  # tokens
    end: int
    priority: int
    duration_s: float


@dataclass(slots=True, eq=False)
class RetainedRange:
    """A priority for some blocks. It is known by the key of the last, and that is the block at `depth`."""

    tenant: str
    label: int
    keys: list[Key]
    depth: int
    priority: int
    duration_s: float
    until_s: float


class Retention:
    """A block has the highest priority of the ranges that it is in.

    A block is of no use without those before it. So a high range reaches back to the start of the prompt, and a low
    one is no lower than whatever follows it. A range replaces an earlier one that ends at the same block.
    """

    def __init__(self, entries: Callable[[], Iterable[RequestState]]) -> None:
        self.ranges: dict[Key, RetainedRange] = {}
        self.blocks: Counter[str] = Counter()  # by tenant
        self.is_used = False  # whether anything has ever been retained
        self._entries = entries
        self._counts: Counter[str] = Counter()
        self._by_block: dict[Key, list[int]] = defaultdict(list)  # the priorities of its ranges
        self._changed: set[Key] = set()
        self._released: list[RetainedRange] = []
        self._due: list[tuple[float, Key]] = []  # a heap, with stale items

    def retain(self, tenant: str, request: Request, ranges: Sequence[Range], size: int, now_s: float) -> int | str:
        """Take all the ranges or none, for blocks of this size. Returns how many blocks they name, or why not."""
        keys, retained = request.keys, {}
        named = following = 0  # `following` is the highest priority of the blocks after this range, up to the usual
        edge = len(keys)  # where the next range begins
        for start, end, priority, duration_s in sorted(ranges, reverse=True):
            first, stop = -(-start // size), min(-(-end // size), len(keys))  # a block goes by its first token
            if first >= stop:
                continue
            following = max(following, min(priority, USUAL_PRIORITY), USUAL_PRIORITY * (stop < edge))
            if priority <= USUAL_PRIORITY:
                priority = following
            blocks = keys[0 if priority > USUAL_PRIORITY else first : stop]
            retained[blocks[-1]] = RetainedRange(
                tenant, request.label, blocks, stop - 1, priority, duration_s, now_s + duration_s
            )
            named, edge = named + stop - first, first

        old = [self.ranges[key] for key in retained if key in self.ranges]
        new = [one for one in retained.values() if one.priority != USUAL_PRIORITY]
        count = self._counts[tenant] + len(new) - len(old)
        total = self.blocks[tenant] + sum(len(one.keys) for one in new) - sum(len(one.keys) for one in old)
        if count > MAX_RANGES or total > MAX_BLOCKS:
            return (
                f"this would retain {count:,} ranges with {total:,} blocks, and a tenant's limits are {MAX_RANGES:,} "
                f"and {MAX_BLOCKS:,}. Let some expire, or set them to priority {USUAL_PRIORITY}."
            )
        for one in old:
            self._remove(one)
        for one in new:
            self._add(one)
        return named

    def released(self, entry: RequestState) -> None:
        """A request has ended, so the durations of the ranges that it used begin again."""
        if self.ranges and entry.started and self.blocks[entry.scope.tenant]:
            self._released += map(self.ranges.__getitem__, self.ranges.keys() & entry.request.keys)

    def purge(self, purge: Purge) -> None:
        for one in [one for one in self.ranges.values() if purge.covers(one.label)]:
            self._remove(one)

    def priorities(self) -> dict[Key, int]:
        return {key: max(priorities) for key, priorities in self._by_block.items()}

    def take_changes(self, now_s: float) -> dict[Key, int]:
        """Return the priorities that have changed since the last call, with those that have now expired."""
        while self._released:
            one = self._released.pop()
            one.until_s = now_s + one.duration_s
        while self._due and self._due[0][0] <= now_s:
            _, key = heapq.heappop(self._due)
            if (due := self.ranges.get(key)) is None:
                continue
            if due.until_s > now_s or self._in_use(due):
                heapq.heappush(self._due, (due.until_s if due.until_s > now_s else now_s + RECHECK_S, key))
            else:
                self._remove(due)
        if not self._changed:
            return {}
        changed, self._changed = self._changed, set()
        return {key: max(self._by_block.get(key, [USUAL_PRIORITY])) for key in sorted(changed)}

    def _in_use(self, one: RetainedRange) -> bool:
        last = one.keys[-1:]
        return any(e.started and e.request.keys[one.depth : one.depth + 1] == last for e in self._entries())

    def _add(self, one: RetainedRange) -> None:
        if len(self._due) > 2 * len(self.ranges) + 64:
            self._due = sorted((other.until_s, key) for key, other in self.ranges.items())
        heapq.heappush(self._due, (one.until_s, one.keys[-1]))
        self.is_used = True
        self.ranges[one.keys[-1]] = one
        self._count(one, 1)
        for key in one.keys:
            self._by_block[key].append(one.priority)

    def _remove(self, one: RetainedRange) -> None:
        del self.ranges[one.keys[-1]]
        self._count(one, -1)
        for key in one.keys:
            self._by_block[key].remove(one.priority)
            if not self._by_block[key]:
                del self._by_block[key]

    def _count(self, one: RetainedRange, sign: int) -> None:
        self._counts[one.tenant] += sign
        self.blocks[one.tenant] += sign * len(one.keys)
        self._changed.update(one.keys)
