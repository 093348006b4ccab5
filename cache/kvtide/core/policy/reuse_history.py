"""Which blocks have been asked for, and by which request last. It outlives the blocks themselves."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import Ints, Tokens
from kvtide.core.pages.keys import Key

# For each block of the cache: 12 x 8 bytes of table and 4 x 20 bytes of runs, 176 in all.
SETS, WAYS, RUNS = 3, 4, 4
MAX_BLOCKS = 1 << 18  # a larger cache is known by a sample of its keys
MAX_SERIAL = (1 << 32) - (1 << 24)  # of a run; a history that comes to it must be replaced
OPEN = 1 << 62  # when a run ended, while its request is still running


class Recall(NamedTuple):
    """What is known of a prompt's sampled blocks, and where each is to be noted."""

    blocks: Ints
    serials: Tokens  # of the run that last had each, or 0
    slots: Ints
    tags: Tokens


class ReuseHistory:
    """A ring of runs, which are stretches of one request's blocks, and a table from each key to its latest run.

    Both forget the oldest first. The table has only 32 bits of a key, so it guides and counts, and never finds KV.
    """

    def __init__(self, cache_blocks: int) -> None:
        self.cache_blocks = cache_blocks
        self.one_in = -(-cache_blocks // MAX_BLOCKS)
        blocks = cache_blocks // self.one_in
        self.opened = 0  # the latest run's serial
        self._tags = np.zeros((SETS * blocks, WAYS), np.uint32)
        self._serials = np.zeros_like(self._tags)
        # By run.
        self.ended = np.zeros(RUNS * blocks, np.int64)
        self.waiting = np.zeros(RUNS * blocks, np.int32)  # its sampled blocks that have not come back
        self.prompt_blocks = np.zeros(RUNS * blocks, np.int32)
        self.turns = np.zeros(RUNS * blocks, np.uint8)
        self.lots = np.zeros(RUNS * blocks, np.uint8)
        self.kinds = np.zeros(RUNS * blocks, np.int16)

    def recall(self, keys: list[Key]) -> Recall:
        words, blocks = np.frombuffer(b"".join(keys), np.uint32).reshape(-1, 8), np.arange(len(keys))
        if self.one_in > 1:
            blocks = blocks[words[:, 2] % self.one_in == 0]
            words = words[blocks]
        sets, tags = (words[:, 0] % len(self._tags)).astype(np.int64), words[:, 1]
        others = self._tags.take(sets, axis=0) != words[:, 1:2]
        slots = sets * WAYS + (self._serials.take(sets, axis=0) * others).argmin(axis=1)  # its own, or else the oldest
        return Recall(blocks, self._serials.take(slots) * (self._tags.take(slots) == tags), slots, tags)

    def stretches(self, recall: Recall) -> Iterator[tuple[int, int, int]]:
        """The known stretches of the sampled blocks, in order: where each starts and ends, and the run that had it."""
        serials, forgotten = recall.serials, max(0, self.opened - len(self.ended))
        if len(serials):
            for start, end in pairwise([-1, *(serials[1:] != serials[:-1]).nonzero()[0].tolist(), len(serials) - 1]):
                if (serial := serials.item(end)) > forgotten:
                    yield start + 1, end + 1, serial % len(self.ended)

    def seen_blocks(self, keys: list[Key]) -> int:
        """How far any earlier request went with this prompt."""
        recall = self.recall(keys)
        return max((recall.blocks.item(end - 1) + 1 for _, end, _ in self.stretches(recall)), default=0)

    def open(self, recall: Recall, part: slice, prompt_blocks: int, turn: int, lot: int, kind: int) -> int:
        """Note a part of a prompt as a new run. Returns its serial."""
        self.opened += 1
        slots, run = recall.slots[part], self.opened % len(self.ended)
        self._tags.put(slots, recall.tags[part])
        self._serials.put(slots, self.opened)
        self.ended[run], self.waiting[run], self.prompt_blocks[run] = OPEN, len(slots), prompt_blocks
        self.turns[run], self.lots[run], self.kinds[run] = min(turn, 255), lot, kind
        return self.opened

    def close(self, serial: int, now: int, kind: int) -> None:
        if self.opened - serial < len(self.ended):
            run = serial % len(self.ended)
            self.ended[run], self.kinds[run] = now, kind
