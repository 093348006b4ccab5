"""A map from keys to page ids, and back."""

from bisect import bisect_left
from collections import deque
from itertools import repeat, takewhile

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Ints, joined, widen
from kvtide.core.pages.keys import Key

ABSENT = 0  # no page has this id
MIN_RUN = 8  # pages. Fewer are quicker to look up one by one


class KeyIndex:
    """A dict, whose loops run inside `map`, since that is several times faster than Python's own.

    The dict takes about 100 bytes a page more than a hash table made of arrays, but such a table costs every call tens
    of microseconds. Each look-up misses the CPU's cache, so the index also remembers runs: pages that got consecutive
    keys of one prompt together. Keys are chained, so a prompt that has one key of a run has all those before it.
    """

    def __init__(self) -> None:
        self._pages: dict[Key, int] = {}
        # By page.
        self._keys = np.empty(1, object)
        self._runs = np.empty(1, object)  # the pages of the run that it starts, or None
        self._run_starts = np.zeros(1, np.int32)  # the first page of the run that it is still in, or ABSENT

    def resize(self, ids: int) -> None:
        """Make room for the page ids below this."""
        added = np.empty(ids - len(self._keys), object)
        self._keys = np.concatenate([self._keys, added])
        self._runs = np.concatenate([self._runs, added])
        self._run_starts = widen(self._run_starts, ids)

    def keys_of(self, pages: Ints) -> list[Key]:
        keys: list[Key] = self._keys[pages].tolist()
        return keys

    def find(self, keys: list[Key]) -> Ints:
        """Return the page of each key, or ABSENT."""
        return np.fromiter(map(self._pages.get, keys, repeat(ABSENT)), np.int64, len(keys))

    def find_leading(self, keys: list[Key]) -> Ints:
        """Return the pages of a prompt's keys, up to the first key that has none. Do not write to the result."""
        parts = []
        found = 0
        while found < len(keys) and (page := self._pages.get(keys[found])):
            if self._run_starts.item(page) != page:
                parts.append(np.fromiter(takewhile(bool, map(self._pages.get, keys[found:])), np.int64))
                break
            parts.append(self._match_run(page, keys, found))
            found += len(parts[-1])
        return joined(parts) if parts else NO_INTS

    def add(self, keys: list[Key], pages: Ints, *, consecutive: bool = False) -> Ints:
        """Map each key to the page beside it, unless it has one. Returns the page that each key has now.

        Set `consecutive` if each key is the parent of the next.
        """
        ids = pages.tolist()
        winners = list(map(self._pages.setdefault, keys, ids))
        if winners != ids:
            pages = np.array(winners, np.int64)
        elif consecutive and len(ids) >= MIN_RUN:
            self._runs[ids[0]] = pages.copy()
            self._run_starts[pages] = ids[0]
        self._keys[pages] = np.fromiter(keys, object, len(keys))
        return pages

    def remove(self, pages: Ints) -> list[Key]:
        """Remove these pages' keys, and return them."""
        keys: list[Key] = self._keys[pages].tolist()
        deque(map(self._pages.pop, keys), 0)
        self._runs[pages] = None
        self._run_starts[pages] = ABSENT
        return keys

    def _match_run(self, page: int, keys: list[Key], start: int) -> Ints:
        """Return as much of the run that `page` starts as is still indexed and has the keys from `start` on."""
        run: Ints = self._runs[page][: len(keys) - start]
        if (gap := (self._run_starts[run] != page).tobytes().find(1)) >= 0:
            run = run[:gap]

        def differs(at: int) -> bool:
            return bool(self._keys[run.item(at)] != keys[start + at])

        return run[: bisect_left(range(len(run)), True, key=differs)] if differs(len(run) - 1) else run
