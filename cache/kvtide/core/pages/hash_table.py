"""A hash table made of arrays, so that a block costs no Python object."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kvtide.core.pages.arrays import Count, Ints, widen
from kvtide.core.pages.keys import fingerprints

ABSENT = 0  # no page has this id, so a zeroed table is an empty one
BUCKETS_PER_ID = 2  # at least, and at most twice that
FEW = 8  # lists that are quicker to walk one by one than together
# It differs between processes, so that nobody can craft prompts that fill one bucket. No result depends on it.
SECRET = hash(b"kvtide")

Items = NDArray[Any]  # padded keys, or their fingerprints


class Index:
    """The id under which each item is listed. The caller chooses the ids, from 1 up.

    Each bucket is a doubly linked list, the newest first. A call deals with the front of all its buckets in a few
    vector operations, and walks the few lists that are longer.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self.items: Items = np.zeros(1, dtype)  # by id
        self._links = np.zeros(2, np.int32)  # by id, the next one; and by bucket, counted from the end, the first
        self._before = np.zeros(1, np.int32)  # by id: the place in `_links` that names it, or 0 if it is not listed
        self._buckets = 1

    def cover(self, ids: int) -> None:
        """Make room for the ids below this."""
        old, links = len(self.items), self._links
        self.items, self._before = widen(self.items, ids), widen(self._before, ids)
        if self._buckets >= BUCKETS_PER_ID * ids:
            self._links = np.concatenate([widen(links[:old], ids), links[old:]])
            return
        self._buckets = 2 * BUCKETS_PER_ID * ids - 1 - SECRET % ids | 1
        self._links = np.zeros(ids + self._buckets, np.int32)
        listed = np.flatnonzero(self._before[1:]) + 1
        buckets = self._bucket_of(fingerprints(self.items[listed]))
        while len(listed):
            crowded = self._list(listed, buckets)
            listed, buckets = listed[crowded], buckets[crowded]

    def has(self, fingerprint: int) -> bool:
        """In an index of fingerprints. It makes no array, each of which would cost as much as all of this."""
        return self._walk(self._links.item(self._bucket_of(fingerprint)), fingerprint) != ABSENT

    def find(self, items: Items) -> Ints:
        """The id of each, or ABSENT."""
        return self._find(items, self._bucket_of(fingerprints(items)))

    def add(self, items: Items, ids: Ints) -> Ints:
        """List each item under the id beside it, unless it has one. Returns the id that each has now."""
        buckets = self._bucket_of(fingerprints(items))
        if np.count_nonzero(named := self._find(items, buckets)):
            new = named == ABSENT
            named[new] = self.add(items[new], ids[new])
            return named
        named, self.items[ids] = ids.copy(), items
        if len(crowded := self._list(ids, buckets)) > FEW:
            self._before[ids[crowded]] = 0
            named[crowded] = self.add(items[crowded], ids[crowded])
            return named
        for at in crowded.tolist():
            if twin := self._walk(self._links.item(buckets[at]), items.item(at)):  # it came twice in this call
                named[at], self._before[ids[at]] = twin, 0
            else:
                self._push(ids.item(at), buckets.item(at))
        return named

    def remove(self, ids: Ints) -> None:
        """Each must be listed. Neighbours that leave together name each other at first, and take further rounds."""
        while True:
            before, after = self._before[ids], self._links[ids]
            self._links.put(before, after)
            self._before.put(after, before)
            if self._links[ids].tobytes() == after.tobytes():
                break
        self._before[ids] = 0

    def _bucket_of(self, prints: Count) -> Count:
        return ~(prints % self._buckets)

    def _find(self, items: Items, buckets: Ints) -> Ints:
        ids: Ints = self._links[buckets].astype(np.int64)
        wrong = (self.items[ids] != items).nonzero()[0]
        while len(wrong):
            ids[wrong] = following = self._links[ids[wrong]].astype(np.int64)
            if len(wrong := wrong[following.nonzero()]) <= FEW:
                break
            wrong = wrong[self.items[ids[wrong]] != items[wrong]]
        for at in wrong.tolist():
            ids[at] = self._walk(ids.item(at), items.item(at))
        return ids

    def _walk(self, at: int, item: object) -> int:
        while at and self.items.item(at) != item:
            at = self._links.item(at)
        return at

    def _list(self, ids: Ints, buckets: Ints) -> Ints:
        """List the first of these ids for each bucket. Returns where the others are among them."""
        self._push(ids[::-1], buckets[::-1])  # of several writes to one place, the last stays
        return np.not_equal(self._links[buckets], ids).nonzero()[0]

    def _push(self, ids: Count, buckets: Count) -> None:
        firsts = self._links[buckets]
        self._links[ids] = firsts
        self._links.put(buckets, ids)
        self._before.put(firsts, ids)
        self._before.put(ids, buckets)
