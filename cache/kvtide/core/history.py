"""Which blocks have been asked for, and by which request last. It outlives the blocks themselves."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kvtide.core.arrays import Ints
from kvtide.core.keys import Key

# For each block of the cache: 16 x 8 bytes of table and 2 x 26 bytes of runs, 180 in all.
SETS, WAYS, RUNS = 4, 4, 2
MAX_BLOCKS = 1 << 18  # a larger cache is known by a sample of its keys
OPEN = 1 << 62  # when a run ended, while its request is still running


class Recall(NamedTuple):
    """What is known of a prompt's sampled blocks, and where each is to be noted."""

    blocks: Ints
    runs: Ints  # the run that last had each, or -1
    slots: Ints
    tags: Ints


class History:
    """A ring of runs, which are stretches of one request's blocks, and a table from each key to its latest run.

    Both forget the oldest first. The table has only 32 bits of a key, so it guides and counts, and never finds KV.
    """

    def __init__(self, cache_blocks: int) -> None:
        self.cache_blocks = cache_blocks
        self.one_in = -(-cache_blocks // MAX_BLOCKS)
        blocks = cache_blocks // self.one_in
        self.opened = 0  # runs, ever
        self._tags = np.zeros((SETS * blocks, WAYS), np.uint32)
        self._serials = np.zeros((SETS * blocks, WAYS), np.uint32)  # of runs; they wrap round
        # By run.
        self.ended = np.zeros(RUNS * blocks, np.int64)
        self.waiting = np.zeros(RUNS * blocks, np.int32)  # its sampled blocks that have not come back
        self.prompt_blocks = np.zeros(RUNS * blocks, np.int32)
        self.roots = np.zeros(RUNS * blocks, np.uint32)
        self.turns = np.zeros(RUNS * blocks, np.uint8)
        self.kinds = np.zeros(RUNS * blocks, np.int32)
        self.invalid = np.zeros(RUNS * blocks, np.bool_)

    def recall(self, keys: list[Key]) -> Recall:
        words = np.frombuffer(b"".join(keys), np.uint32).reshape(-1, 8)
        blocks = np.arange(len(keys))
        if self.one_in > 1:
            blocks = blocks[words[:, 2] % self.one_in == 0]
            words = words[blocks]
        sets, tags = words[:, 0].astype(np.int64) % len(self._tags), words[:, 1:2]
        ages = np.uint32(self.opened & 0xFFFFFFFF) - self._serials.take(sets, axis=0)
        same = self._tags.take(sets, axis=0) == tags
        slots = sets * WAYS + (ages | same * np.uint32(0xFFFFFFFF)).argmax(axis=1)  # its own, or else the oldest
        age = (np.uint32(self.opened & 0xFFFFFFFF) - self._serials.take(slots)).astype(np.int64)
        found = (self._tags.take(slots) == tags[:, 0]) & (age < len(self.ended))
        return Recall(blocks, np.where(found, (self.opened - age) % len(self.ended), -1), slots, tags[:, 0])

    def open(self, recall: Recall, part: slice, root: Key, prompt_blocks: int, turn: int, kind: int) -> int:
        """Note a part of a prompt as a new run. Returns its serial."""
        self.opened += 1
        slots, run = recall.slots[part], self.opened % len(self.ended)
        self._tags.put(slots, recall.tags[part])
        self._serials.put(slots, self.opened & 0xFFFFFFFF)
        self.ended[run], self.waiting[run], self.prompt_blocks[run] = OPEN, len(slots), prompt_blocks
        self.roots[run], self.turns[run], self.kinds[run], self.invalid[run] = _tag(root), min(turn, 255), kind, False
        return self.opened

    def close(self, serial: int, now: int, kind: int) -> None:
        if self.opened - serial < len(self.ended):
            run = serial % len(self.ended)
            self.ended[run], self.kinds[run] = now, kind

    def invalidate(self, roots: Iterable[Key] | None = None) -> None:
        """Later misses of what has been seen under these root keys, or under any, are put down to this."""
        self.invalid |= True if roots is None else np.isin(self.roots, [_tag(root) for root in roots])


def _tag(root: Key) -> int:
    return int.from_bytes(root[:4])
