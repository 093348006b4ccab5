"""Remembers which block followed which, so that a cached block that matches a prompt in part can be found."""

import sys

import numpy as np

from kvtide.core.pages.arrays import Blocks, Tokens, as_blocks
from kvtide.core.pages.keys import Key

SUCCESSOR_BYTES = 12  # of the table, for each block of the pool
MIN_SUCCESSORS = 1024


class Successors:
    """The tokens of the block that last followed each key.

    The table is small, and an entry may be another key's. That is safe, since the guess is hashed and looked up.
    """

    def __init__(self, block_size: int, blocks: int) -> None:
        entries = max(MIN_SUCCESSORS, SUCCESSOR_BYTES * blocks // (4 * block_size))
        self._tokens = np.zeros((entries, block_size), np.uint32)
        self._blocks = as_blocks(self._tokens.ravel(), block_size)
        self._entries = np.array(entries, np.int64)

    def record(self, parents: list[Key], blocks: Blocks) -> None:
        first_words = np.frombuffer(b"".join(parents), np.uint32)[::8]
        self._blocks.put(first_words % self._entries, blocks)

    def guess(self, parent: Key, first_token: int) -> Tokens | None:
        """Return the tokens that followed this key, if they start with `first_token`."""
        entry = int.from_bytes(parent[:4], sys.byteorder) % len(self._tokens)
        return self._tokens[entry] if self._tokens.item(entry, 0) == first_token else None
