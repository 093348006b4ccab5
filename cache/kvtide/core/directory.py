"""The coordinator's copy of which keys a tier has. It may lag, so it only guides placement."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from kvtide.core.footprint import Footprint
from kvtide.core.keys import Key
from kvtide.core.ledger import Change
from kvtide.core.prefix import Prefix


class Directory:
    def __init__(self) -> None:
        self.keys: set[Key] = set()

    def apply(self, changes: list[Change]) -> None:
        for came, keys in changes:
            (self.keys.update if came else self.keys.difference_update)(keys)


def cached_tokens(prefix: Prefix, footprint: Footprint, tiers: Sequence[Directory]) -> list[int]:
    """How much of a prefix can be had from the first tier, from the first two together, and so on."""
    if len(prefix.keys) == 1 and not footprint.sliding:
        return _leading(prefix, footprint.block_size, tiers)
    present, hits = np.zeros((len(prefix.keys), len(prefix.keys[0])), np.bool_), []
    for tier in tiers:
        present |= np.array([list(map(tier.keys.__contains__, keys)) for keys in prefix.keys], np.bool_)
        hits.append(prefix.longest_hit(present, footprint))
    return hits


def _leading(prefix: Prefix, block_size: int, tiers: Sequence[Directory]) -> list[int]:
    """The same where a hit is a leading run of keys, so that a miss costs one probe of each tier."""
    keys, blocks, hits = prefix.keys[0], 0, []
    for count in range(1, len(tiers) + 1):
        while blocks < len(keys) and (tier := next((t for t in tiers[:count] if keys[blocks] in t.keys), None)):
            blocks += len(list(takewhile(tier.keys.__contains__, keys[blocks:])))
        hits.append(min(prefix.tokens, blocks * block_size))
    return hits
