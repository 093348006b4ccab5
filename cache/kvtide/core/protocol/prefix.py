"""Looking up the cached prefix of a request."""

from dataclasses import dataclass
from functools import reduce
from operator import iadd

import numpy as np

from kvtide.core.pages.arrays import Flags, Ints
from kvtide.core.pages.footprint import UNBOUNDED, Footprint
from kvtide.core.pages.keys import Key, page_keys, private_key
from kvtide.core.pages.pool import PagePool
from kvtide.core.protocol.request import Request


@dataclass(slots=True)
class Prefix:
    """The keys under which the KV of a request's first `tokens` tokens may be found."""

    tokens: int
    keys: list[list[Key]]  # [groups][blocks]
    edited_from: int = UNBOUNDED  # the first block that an edit has touched

    @classmethod
    def of(cls, request: Request, footprint: Footprint) -> "Prefix":
        """Return all that a suspended request had computed, or a new one's full blocks before its last token.

        The last token must be run, for its logits.
        """
        size = footprint.block_size
        tokens = request.computed or size * min(len(request.keys), max(0, len(request.tokens) - 1) // size)
        keys = request.keys[: tokens // size]
        if tokens % size:
            tail = request.tokens[len(keys) * size : tokens]
            keys.append(private_key(keys[-1] if keys else request.root, tail, request.handle, request.discarded))
        edited_from = request.private_from if request.discarded else UNBOUNDED
        return cls(tokens, _by_group(keys, footprint), edited_from)

    @classmethod
    def whole(cls, keys: list[Key], footprint: Footprint) -> "Prefix":
        """Return the prefix that consists of all these blocks."""
        return cls(len(keys) * footprint.block_size, _by_group(keys, footprint))

    def longest_hit(self, present: Flags, footprint: Footprint) -> int:
        """Return the tokens that the `present` pages, [groups, blocks], cover."""
        hit = footprint.longest_hit(present, self.tokens)
        # An edit moves only the KV that a window still sees, so edited blocks are of use only all together.
        unedited = self.edited_from * footprint.block_size
        if footprint.sliding and unedited < hit < self.tokens:
            return footprint.longest_hit(present[:, : self.edited_from], unedited)
        return hit

    def find(self, pool: PagePool) -> Ints:
        """Return [groups, blocks]: the id of each page in the pool, or ABSENT."""
        keys = self.keys[0] if len(self.keys) == 1 else self.keys_from(0)
        return pool.find(keys).reshape(len(self.keys), len(self.keys[0]))

    def select(self, chosen: Flags) -> list[Key]:
        """Return the keys where `chosen`, [groups, blocks], is set, block after block."""
        blocks, groups = np.nonzero(chosen.T)
        return [self.keys[group][block] for block, group in zip(blocks.tolist(), groups.tolist(), strict=True)]

    def keys_from(self, block: int) -> list[Key]:
        """Return the keys from this block on, group after group."""
        return reduce(iadd, [keys[block:] for keys in self.keys])


def _by_group(keys: list[Key], footprint: Footprint) -> list[list[Key]]:
    groups = len(footprint.page_bytes)
    return [keys] if groups == 1 else [page_keys(keys, group) for group in range(groups)]
