"""A map from keys to page ids, as a hash table made of arrays.

A dict would be shorter, but in a large pool it waits for memory once for each key, where a gather overlaps those
waits. For a prompt of several hundred blocks that makes a whole request a fifth slower.
"""

import numpy as np
from numpy.typing import NDArray

from kvtide.core.pages.arrays import Ints, widen
from kvtide.core.pages.keys import Key

ABSENT = 0  # no page has this id, so a zeroed table is an empty one
BUCKETS_PER_ID = 2  # at least, and at most twice that
FEW = 8  # so few chains are quicker to walk one by one than together
# It differs between processes, so that nobody can craft prompts that fill one bucket. No result depends on it.
SECRET = hash(b"kvtide")

Padded = NDArray[np.bytes_]
_PADDED = np.dtype("S40")  # a block's key, then the group even if that is 0, then zeros
_PARTS = np.dtype([("block", "V32"), ("group", np.int64)])
_WORDS = np.dtype((np.int64, 5))
_ONES = np.ones(5, np.int64)


class KeyIndex:
    """Each bucket is a doubly linked chain of pages, the newest first.

    A call handles the heads of all its buckets in a few vector operations, and then walks the longer chains.
    """

    def __init__(self) -> None:
        self._keys: Padded = np.zeros(1, _PADDED)  # by page
        self._next = np.zeros(2, np.int32)  # by page, the next in its chain; and by bucket, from the end, the head
        self._previous = np.zeros(1, np.int32)  # by page: the place in `_next` that names it, or 0 if it has no key
        self._buckets = 1

    def resize(self, ids: int) -> None:
        """Make room for the page ids below this."""
        old = len(self._keys)
        self._keys = widen(self._keys, ids)
        self._previous = widen(self._previous, ids)
        if self._buckets >= BUCKETS_PER_ID * ids:
            self._next = np.concatenate([widen(self._next[:old], ids), self._next[old:]])
            return
        self._buckets = 2 * BUCKETS_PER_ID * ids - 1 - SECRET % ids | 1
        self._next = np.zeros(ids + self._buckets, np.int32)
        pages = np.flatnonzero(self._previous[1:]) + 1
        while len(pages):
            pages = pages[self._link_firsts(pages, self._bucket_of(self._keys[pages]))]

    def keys_of(self, pages: Ints) -> list[Key]:
        parts = self._keys[pages].view(_PARTS)
        if np.count_nonzero(parts["group"]):
            return [key[: 33 if key[32] else 32] for key in parts.view("V40").tolist()]
        keys: list[Key] = parts["block"].tolist()
        return keys

    def find(self, keys: list[Key]) -> Ints:
        """Return the page of each key, or ABSENT."""
        padded = np.fromiter(keys, _PADDED, len(keys))
        return self._find(padded, self._bucket_of(padded))

    def add(self, keys: list[Key], pages: Ints) -> Ints:
        """Map each key to the page beside it, unless it has one. Returns the page that each key has now."""
        return self._add(np.fromiter(keys, _PADDED, len(keys)), pages)

    def remove(self, pages: Ints) -> None:
        """Remove these pages' keys. Neighbours in a chain that leave together take a further round."""
        while True:
            before = self._previous[pages]
            after = self._next[pages]
            self._next.put(before, after)
            self._previous.put(after, before)
            if self._next[pages].tobytes() == after.tobytes():
                break
        self._previous[pages] = 0

    def _bucket_of(self, keys: Padded) -> Ints:
        buckets: Ints = ~(keys.view(_WORDS).dot(_ONES) % self._buckets)  # the dot product is the fastest sum of words
        return buckets

    def _find(self, keys: Padded, buckets: Ints) -> Ints:
        pages: Ints = self._next[buckets].astype(np.int64)
        wrong = (self._keys[pages] != keys).nonzero()[0]
        while len(wrong):
            pages[wrong] = following = self._next[pages[wrong]].astype(np.int64)
            if len(wrong := wrong[following.nonzero()]) <= FEW:
                break
            wrong = wrong[self._keys[pages[wrong]] != keys[wrong]]
        for at in wrong.tolist():
            pages[at] = self._walk(pages.item(at), keys.item(at))
        return pages

    def _add(self, keys: Padded, pages: Ints) -> Ints:
        buckets = self._bucket_of(keys)
        if np.count_nonzero(found := self._find(keys, buckets)):
            new = found == ABSENT
            found[new] = self._add(keys[new], pages[new])
            return found
        self._keys[pages] = keys
        winners = pages.copy()
        if len(later := self._link_firsts(pages, buckets)):
            self._previous[pages[later]] = 0
            winners[later] = self._add(keys[later], pages[later])  # which also finds a key that came twice in this call
        return winners

    def _walk(self, page: int, key: object) -> int:
        while page and self._keys.item(page) != key:
            page = self._next.item(page)
        return page

    def _link_firsts(self, pages: Ints, buckets: Ints) -> Ints:
        """Put the first of these pages for each bucket at its head. Returns the positions of the other pages."""
        heads = self._next[buckets]
        self._next[pages] = heads
        self._next.put(buckets[::-1], pages[::-1])  # of several writes to one place, the last stays
        self._previous.put(heads[::-1], pages[::-1])
        self._previous.put(pages, buckets)
        return np.not_equal(self._next[buckets], pages).nonzero()[0]
