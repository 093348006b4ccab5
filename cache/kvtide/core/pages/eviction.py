"""Which cached page is evicted first.

Each page has an eviction order, an integer, and the lowest goes first. Its high bits are an LRU timestamp, counted in
requests, plus any bonus. Its low `DEPTH_BITS` fall along a sequence, so that a block goes before its prefix does.

The tiers act as one cache. A page keeps its order when it is offloaded, the host tier's copy of a page that is on a
device goes first, and a full host tier with no disk, quotas or priorities refuses a page that is colder than its own.
"""

import heapq
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Ints, all_true, joined, widen

SHORT_ANSWER = 32  # tokens
DEPTH_BITS = 24
EVICT_FIRST = -(1 << 62)  # the order of a page that was never given one, or that a faster tier also has


class EvictionBonus(NamedTuple):
    """A bonus, in requests, that is added to the LRU timestamp of a request's blocks.

    Each pair is (after a long output, after a short output).
    """

    clock: int = 0  # the count of requests when this one started
    known_blocks: int = 0  # how many of its leading blocks earlier requests also had
    known: tuple[int, int] = (0, 0)  # for those blocks. Never less than `new`, so that no block outlasts its prefix
    new: tuple[int, int] = (0, 0)  # for the other blocks
    lifetime: int = 0  # for how many requests the cache keeps a block that has no bonus

    def at_least(self, requests: int) -> "EvictionBonus":
        known, new = ((max(long, requests), max(short, requests)) for long, short in (self.known, self.new))
        return self._replace(known=known, new=new)

    def evict_order(self, now: int, start: int, end: int, generated: int) -> Ints:
        """Return the eviction order of blocks `start .. end`, if they are released when the clock is at `now`."""
        which = 1 if generated < SHORT_ANSWER else 0
        first_block = ((now + self.new[which] + 1) << DEPTH_BITS) - 1
        order = np.arange(first_block - start, first_block - end, -1)
        if self.known_blocks > start and self.known[which] != self.new[which]:
            order[: self.known_blocks - start] += (self.known[which] - self.new[which]) << DEPTH_BITS
        return order


class Evictor(Protocol):
    """Chooses a pool's victims. To add one, write these methods and pass it to `PagePool.set_eviction`."""

    def add(self, pages: Ints, order: Ints) -> None:
        """Note that these pages, at least one, have become cached, each with the eviction order beside it."""

    def remove(self, pages: Ints) -> None:
        """Note that these cached pages are held again."""

    def pop(self, count: int) -> Ints:
        """Remove and return up to `count` victims. The pool calls again until it has enough."""


class Queues(Protocol):
    """An evictor that keeps pages apart in numbered queues, as `HeapEvictor` describes them."""

    def add(self, pages: Ints, order: Ints, queue: int) -> None: ...
    def remove(self, pages: Ints) -> None: ...
    def pop(self, count: int, queue: int) -> Ints: ...
    def peek(self, queue: int) -> tuple[int, int]: ...


class Front(NamedTuple):
    """The run of pages that is next in a queue. Of two, the lesser is evicted first."""

    order: int
    serial: int
    page: int  # one of them


class HeapEvictor:
    """The default `Evictor`: the lowest order goes first, and of equal orders the one that was added first.

    A heap entry is a run of pages that were added together with one timestamp, so a request costs one push. Removing
    a page only clears its serial, and `pop` skips it later. A caller may keep pages apart in numbered queues.
    """

    def __init__(self) -> None:
        # By queue. A run is (its first order, its serial, its pages, their orders).
        self._heaps: dict[int, list[tuple[int, int, Ints, Ints]]] = defaultdict(list)
        self._serials = NO_INTS  # by page: the number of the `add` that last queued it, or 0 once it is removed
        self._serial = 0
        self._queued = 0  # pages in the heaps, removed ones included

    def add(self, pages: Ints, order: Ints, queue: int = 0) -> None:
        if self._queued > 2 * len(self._serials):
            self._drop_removed()
        self._serial += 1
        try:
            self._serials[pages] = self._serial
        except IndexError:  # the pool has added page ids
            top = int(pages.max())
            self._serials = widen(self._serials, top + top // 16 + 1)
            self._serials[pages] = self._serial
        ascending = order.argsort(kind="stable")
        pages = pages[ascending]
        order = order[ascending]
        if order.item(0) >> DEPTH_BITS == order.item(-1) >> DEPTH_BITS:
            self._push(queue, self._serial, pages, order)
            return
        for start, end in pairwise([0, *(np.diff(order >> DEPTH_BITS).nonzero()[0] + 1).tolist(), len(pages)]):
            self._push(queue, self._serial, pages[start:end], order[start:end])

    def remove(self, pages: Ints) -> None:
        self._serials[pages] = 0

    def pop(self, count: int, queue: int = 0) -> Ints:
        heap = self._heaps[queue]
        runs = []
        while count and heap:
            _, serial, pages, order = heapq.heappop(heap)
            self._queued -= len(pages)
            victims = pages[:count]
            if all_true(self._serials[victims] == serial):
                runs.append(victims)
                if len(pages) > count:
                    self._push(queue, serial, pages[count:], order[count:])
                count -= len(victims)
            elif np.count_nonzero(cached := self._serials[pages] == serial):
                # Drop all its removed pages at once. The rest may now come after another run.
                self._push(queue, serial, pages[cached], order[cached])
        return joined(runs)

    def peek(self, queue: int) -> tuple[int, int]:
        """Return the order and the serial at the front of a queue that has pages."""
        return self._heaps[queue][0][:2]

    def front(self, queue: int) -> Front | None:
        """As `peek`, but past the runs whose pages have all been removed. Returns None if the queue has no pages."""
        heap = self._heaps[queue]
        while heap:
            order, serial, pages, _ = heap[0]
            if len(cached := pages[self._serials[pages] == serial]):
                return Front(order, serial, cached.item(0))
            heapq.heappop(heap)
            self._queued -= len(pages)
        return None

    def _push(self, queue: int, serial: int, pages: Ints, order: Ints) -> None:
        heapq.heappush(self._heaps[queue], (order.item(0), serial, pages, order))
        self._queued += len(pages)

    def _drop_removed(self) -> None:
        heaps, self._heaps = self._heaps, defaultdict(list)
        self._queued = 0
        for queue, runs in heaps.items():
            for _, serial, pages, order in runs:
                if np.count_nonzero(cached := self._serials[pages] == serial):
                    self._push(queue, serial, pages[cached], order[cached])
