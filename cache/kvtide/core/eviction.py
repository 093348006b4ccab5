"""Which cached page goes first."""

from collections import deque
from typing import Protocol

import numpy as np

from kvtide.core.arrays import NO_INTS, Ints, widen


class Eviction(Protocol):
    """An order over the cached pages of one tier."""

    def add(self, pages: Ints) -> None:
        """These pages have become cached. A sequence's pages come last block first."""

    def remove(self, pages: Ints) -> None:
        """These cached pages are held again, or gone."""

    def pop(self, count: int) -> Ints:
        """Remove and return up to `count` victims, at least one if any page is cached."""


class Lru:
    """Least recently released first.

    Removing a page only clears its stamp. The queue keeps the stale entry and skips it later.
    """

    def __init__(self) -> None:
        self._stamps = NO_INTS  # by page: the `add` that queued it, or 0
        self._queue: deque[tuple[int, Ints]] = deque()
        self._clock = 0
        self._queued = 0

    def add(self, pages: Ints) -> None:
        if (top := int(pages.max())) >= len(self._stamps):
            self._stamps = widen(self._stamps, 2 * top + 1)
        if self._queued > 2 * len(self._stamps):
            self._sweep()
        self._clock += 1
        self._stamps[pages] = self._clock
        self._queue.append((self._clock, pages))
        self._queued += len(pages)

    def remove(self, pages: Ints) -> None:
        self._stamps[pages] = 0

    def pop(self, count: int) -> Ints:
        victims = [NO_INTS]
        while count and self._queue:
            stamp, pages = self._queue.popleft()
            if len(pages) > count:
                self._queue.appendleft((stamp, pages[count:]))
                pages = pages[:count]
            self._queued -= len(pages)
            victims.append(pages[self._stamps[pages] == stamp])
            count -= len(victims[-1])
        found = np.concatenate(victims)
        self._stamps[found] = 0
        return found

    def _sweep(self) -> None:
        live = ((stamp, pages[self._stamps[pages] == stamp]) for stamp, pages in self._queue)
        self._queue = deque(entry for entry in live if len(entry[1]))
        self._queued = sum(len(pages) for _, pages in self._queue)
