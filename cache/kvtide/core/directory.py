"""The coordinator's copy of which keys a tier has. It may lag, so it only guides placement."""

from collections.abc import Sequence

import numpy as np

from kvtide.core.arrays import Flags, Ints, Stack, appended
from kvtide.core.footprint import Footprint
from kvtide.core.index import ABSENT, Index
from kvtide.core.keys import Key, fingerprint, fingerprints, padded
from kvtide.core.ledger import Change
from kvtide.core.prefix import Prefix


class KeySet:
    """Knows each key by its fingerprint alone. It never finds KV, so that is enough."""

    def __init__(self) -> None:
        self._index, self._ids, self._spare = Index(np.int64), 1, Stack()

    def __len__(self) -> int:
        return self._ids - 1 - len(self._spare)

    def __contains__(self, key: Key) -> bool:
        return self._index.has(fingerprint(key))

    def has(self, prints: Ints) -> Flags:
        present: Flags = self._index.find(prints) != ABSENT
        return present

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
        for came, keys in changes:
            if came:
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
    blocks = len(prefix.keys[0]) if footprint.sliding else _reach(prefix.keys[0], tiers)
    if not blocks:
        return [0] * len(tiers)
    tokens = min(prefix.tokens, blocks * footprint.block_size)
    prefix = prefix._replace(tokens=tokens, keys=[keys[:blocks] for keys in prefix.keys])
    prints, hit, hits = fingerprints(padded(prefix.keys_from(0))), 0, []
    present = np.zeros(len(prints), np.bool_)
    for tier in tiers:
        if hit < prefix.tokens and tier.keys:
            present |= tier.keys.has(prints)
            hit = prefix.longest_hit(present.reshape(-1, blocks), footprint)
        hits.append(hit)
    return hits


def _reach(keys: list[Key], tiers: Sequence[Directory]) -> int:
    """A bound on the leading keys that the tiers have, from a few probes. Most ranks lack most of a prompt."""
    at = 0
    while at < len(keys) and any(keys[at] in tier.keys for tier in tiers):
        at = 4 * at + 16
    return min(at, len(keys))
