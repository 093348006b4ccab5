"""The coordinator's copy of which keys a tier has. It may lag, so it only guides placement."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from kvtide.core.pages.arrays import Flags, Ints, Stack, appended
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.hash_table import ABSENT, Index
from kvtide.core.pages.keys import Key, fingerprints, padded
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.prefix import Prefix


@lru_cache(1)  # placement asks every rank about the same key
def _fingerprint(key: Key) -> int:
    return fingerprints(padded([key])).item()


class KeySet:
    """Knows each key by its fingerprint alone. It never finds KV, so that is enough."""

    def __init__(self) -> None:
        self._index, self._ids, self._spare = Index(np.int64), 1, Stack()

    def __len__(self) -> int:
        return self._ids - 1 - len(self._spare)

    def __contains__(self, key: Key) -> bool:
        return self._index.has(_fingerprint(key))

    def has(self, prints: Ints) -> Flags:
        present: Flags = self._index.find(prints) != ABSENT
        return present

    def run(self, prints: Ints, start: int) -> int:
        """How many it has in a row from `start`. A few probes bound that first, as a rank lacks most of a prompt."""
        end = start
        while end < len(prints) and self._index.has(prints.item(end)):
            end += 3 * (end - start) + 16
        return (self.has(prints[start:end]).tobytes() + b"\0").find(0) if end > start else 0

    def add(self, prints: Ints) -> None:
        if len(prints) > len(self._spare):
            old, self._ids = self._ids, self._ids + max(len(prints), self._ids // 16)
            self._index.cover(self._ids)
            self._spare.push(np.arange(old, self._ids))
        ids = self._spare.pop(len(prints))
        self._spare.push(ids[self._index.add(prints, ids) != ids])

    def discard(self, prints: Ints) -> None:
        ids = appended(self._index.find(prints), ABSENT)
        ids.sort()
        ids = ids[1:][ids[1:] != ids[:-1]]  # not ABSENT, and each once: two keys may look alike
        self._index.remove(ids)
        self._spare.push(ids)


class Directory:
    def __init__(self) -> None:
        self.keys = KeySet()

    def apply(self, changes: list[Change]) -> None:
        """Netted first, because a report has a few keys from each of many steps, and the set's cost is by the call."""
        new, gone = set[Key](), set[Key]()
        for stored, keys in changes:
            if stored:
                new.update(keys)
            else:
                new.difference_update(keys)
                gone.update(keys)
        if gone:
            self.keys.discard(fingerprints(padded(gone)))
        if new:
            self.keys.add(fingerprints(padded(new)))


def cached_tokens(prefix: Prefix, footprint: Footprint, tiers: Sequence[Directory]) -> list[int]:
    """How much of a prefix can be had from the first tier, from the first two together, and so on."""
    if len(prefix.keys) == 1 and not footprint.sliding:
        return _leading(prefix, footprint.block_size, tiers)
    present, hits = np.zeros(prefix.prints.shape, np.bool_), []
    for tier in tiers:
        present |= tier.keys.has(prefix.prints.ravel()).reshape(present.shape)
        hits.append(prefix.longest_hit(present, footprint))
    return hits


def _leading(prefix: Prefix, block_size: int, tiers: Sequence[Directory]) -> list[int]:
    """The same where a hit is a leading run of keys, so that a miss costs one probe of each tier."""
    prints, blocks, hits = prefix.prints[0], 0, []
    for last in range(len(tiers)):
        untried = [tiers[last]]  # those before it lack the next key
        while untried:
            if run := (tier := untried.pop()).keys.run(prints, blocks):
                blocks, untried = blocks + run, [other for other in tiers[: last + 1] if other is not tier]
        hits.append(min(prefix.tokens, blocks * block_size))
    return hits
