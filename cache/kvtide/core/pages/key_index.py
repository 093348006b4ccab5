"""A map from keys to page ids, and back."""

from collections import deque
from itertools import repeat, takewhile

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Ints
from kvtide.core.pages.keys import Key

ABSENT = 0  # no page has this id


class KeyIndex:
    """Its loops run inside `map`, which is several times faster than Python's own."""

    def __init__(self) -> None:
        self._pages: dict[Key, int] = {}
        self._keys = np.empty(1, object)  # by page

    def resize(self, ids: int) -> None:
        """Make room for the page ids below this."""
        self._keys = np.concatenate([self._keys, np.empty(ids - len(self._keys), object)])

    def keys_of(self, pages: Ints) -> list[Key]:
        keys: list[Key] = self._keys[pages].tolist()
        return keys

    def find(self, keys: list[Key]) -> Ints:
        """Return the page of each key, or ABSENT."""
        return np.fromiter(map(self._pages.get, keys, repeat(ABSENT)), np.int64, len(keys))

    def find_leading(self, keys: list[Key]) -> Ints:
        """Return the pages of the keys before the first that has none."""
        if not keys or keys[0] not in self._pages:
            return NO_INTS
        return np.fromiter(takewhile(bool, map(self._pages.get, keys)), np.int64)

    def add(self, keys: list[Key], pages: Ints) -> Ints:
        """Map each key to the page beside it, unless it has one. Returns the page that each key has now."""
        ids = pages.tolist()
        winners = list(map(self._pages.setdefault, keys, ids))
        if winners != ids:
            pages = np.array(winners, np.int64)
        self._keys[pages] = np.fromiter(keys, object, len(keys))
        return pages

    def remove(self, pages: Ints) -> list[Key]:
        """Remove these pages' keys, and return them."""
        keys: list[Key] = self._keys[pages].tolist()
        deque(map(self._pages.pop, keys), 0)
        return keys
