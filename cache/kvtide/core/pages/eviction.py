"""Which cached page goes first: each is kept until some time, and the earliest time goes."""

import heapq
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Ints, joined, widen

SHORT_ANSWER = 32  # tokens
DEPTH_BITS = 24  # the low bits of a page's time, by which a block goes before those that lead up to it
EVICT_FIRST = -(1 << 62)  # the time of a page that nobody has asked to keep, or that a faster tier has too


class EvictionBonus(NamedTuple):
    """For how much longer than under LRU to keep a request's blocks, after a long answer and after a short one."""

    clock: int = 0  # when it started. Time is counted in requests
    known_blocks: int = 0
    known: tuple[int, int] = (0, 0)  # never less than `new`, so that no block outlasts its prefix
    new: tuple[int, int] = (0, 0)

    def evict_order(self, now: int, start: int, end: int, generated: int) -> Ints:
        """The times of these blocks, if they are released now."""
        short = generated < SHORT_ANSWER
        last = ((now + self.new[short] + 1) << DEPTH_BITS) - 1
        times = np.arange(last - start, last - end, -1)
        if self.known_blocks > start and self.known[short] != self.new[short]:
            times[: self.known_blocks - start] += (self.known[short] - self.new[short]) << DEPTH_BITS
        return times


class Eviction:
    """The cached pages of one tier: a heap of runs, each of pages that were added together with much the same time.

    Of equal times the first added goes first. Removing a page only clears its stamp, and the heap skips it later.
    """

    def __init__(self) -> None:
        self._stamps = NO_INTS  # by page: the `add` that queued it, or 0
        self._heap: list[tuple[int, int, Ints, Ints]] = []  # the first time, the stamp, the pages, their times
        self._clock = 0
        self._queued = 0

    def add(self, pages: Ints, until: Ints) -> None:
        """These pages have become cached."""
        if (top := pages.item(pages.argmax())) >= len(self._stamps):
            self._stamps = widen(self._stamps, top + top // 16 + 1)
        if self._queued > 2 * len(self._stamps):
            self._sweep()
        self._clock += 1
        self._stamps[pages] = self._clock
        self._queued += len(pages)
        order = until.argsort(kind="stable")
        pages, until = pages[order], until[order]
        if until.item(0) >> DEPTH_BITS == until.item(-1) >> DEPTH_BITS:
            self._push(self._clock, pages, until)
            return
        for start, end in pairwise([0, *(np.diff(until >> DEPTH_BITS).nonzero()[0] + 1).tolist(), len(pages)]):
            self._push(self._clock, pages[start:end], until[start:end])

    def remove(self, pages: Ints) -> None:
        """These cached pages are held again, or gone."""
        self._stamps[pages] = 0

    def pop(self, count: int) -> Ints:
        """Remove and return up to `count` victims, at least one if any page is cached."""
        victims = []
        while count and self._heap:
            _, stamp, pages, until = heapq.heappop(self._heap)
            if len(pages) > count:
                self._push(stamp, pages[count:], until[count:])
                pages = pages[:count]
            self._queued -= len(pages)
            victims.append(pages[self._stamps[pages] == stamp])
            count -= len(victims[-1])
        found = joined(victims)
        self._stamps[found] = 0
        return found

    def _push(self, stamp: int, pages: Ints, until: Ints) -> None:
        heapq.heappush(self._heap, (until.item(0), stamp, pages, until))

    def _sweep(self) -> None:
        runs, self._heap, self._queued = self._heap, [], 0
        for _, stamp, pages, until in runs:
            if count := int(np.count_nonzero(live := self._stamps[pages] == stamp)):
                self._push(stamp, pages[live], until[live])
                self._queued += count
