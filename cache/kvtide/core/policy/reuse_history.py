"""Records which request last used each block. Like ARC's ghost lists, it remembers blocks that have been evicted."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import Ints, Tokens
from kvtide.core.pages.keys import Key

# For each block of the cache: 12 x 8 bytes of table and 4 x 20 bytes of spans, 176 in all.
SETS, WAYS, SPANS = 3, 4, 4
MAX_BLOCKS = 1 << 18  # for a larger cache, only a sample of the keys is recorded
MAX_SERIAL = (1 << 32) - (1 << 24)  # of a span; a history that reaches it must be replaced
RUNNING = 1 << 62  # the end time of a span whose request has not finished


class HistoryLookup(NamedTuple):
    """What the history has for each sampled block of a prompt."""

    blocks: Ints  # its position in the prompt
    serials: Tokens  # of the span that last had each, or 0
    slots: Ints  # where in the table to record it
    tags: Tokens


class ReuseHistory:
    """A ring buffer of spans, and a set-associative table from each key to the latest span that had it.

    A span is a range of one request's blocks. Both structures drop their oldest entries first. The table keeps only 32
    bits of a key, so it is used for statistics and never to find KV.
    """

    def __init__(self, cache_blocks: int) -> None:
        self.cache_blocks = cache_blocks
        self.one_in = -(-cache_blocks // MAX_BLOCKS)
        blocks = cache_blocks // self.one_in
        self.last_serial = 0  # the latest span's serial
        self._tags = np.zeros((SETS * blocks, WAYS), np.uint32)
        self._serials = np.zeros_like(self._tags)
        # By span.
        self.ended = np.zeros(SPANS * blocks, np.int64)
        self.waiting = np.zeros(SPANS * blocks, np.int32)  # its sampled blocks that have not been reused
        self.prompt_blocks = np.zeros(SPANS * blocks, np.int32)
        self.turns = np.zeros(SPANS * blocks, np.uint8)
        self.sample_buckets = np.zeros(SPANS * blocks, np.uint8)
        self.classes = np.zeros(SPANS * blocks, np.int16)

    def look_up(self, keys: list[Key]) -> HistoryLookup:
        words = np.frombuffer(b"".join(keys), np.uint32).reshape(-1, 8)
        blocks = np.arange(len(keys))
        if self.one_in > 1:
            blocks = blocks[words[:, 2] % self.one_in == 0]
            words = words[blocks]
        sets = (words[:, 0] % len(self._tags)).astype(np.int64)
        tags = words[:, 1]
        others = self._tags.take(sets, axis=0) != words[:, 1:2]
        slots = sets * WAYS + (self._serials.take(sets, axis=0) * others).argmin(axis=1)  # its own, or else the oldest
        return HistoryLookup(blocks, self._serials.take(slots) * (self._tags.take(slots) == tags), slots, tags)

    def matches(self, lookup: HistoryLookup) -> Iterator[tuple[int, int, int]]:
        """The ranges of sampled blocks that the history has, in order: start, end, and the span that last had them."""
        serials = lookup.serials
        forgotten = max(0, self.last_serial - len(self.ended))
        if len(serials):
            for start, end in pairwise([-1, *(serials[1:] != serials[:-1]).nonzero()[0].tolist(), len(serials) - 1]):
                if (serial := serials.item(end)) > forgotten:
                    yield start + 1, end + 1, serial % len(self.ended)

    def seen_blocks(self, keys: list[Key]) -> int:
        """The length of the longest prefix that an earlier prompt had."""
        lookup = self.look_up(keys)
        return max((lookup.blocks.item(end - 1) + 1 for _, end, _ in self.matches(lookup)), default=0)

    def add(self, lookup: HistoryLookup, part: slice, prompt_blocks: int, turn: int, bucket: int, class_: int) -> int:
        """Record a part of a prompt as a new span, and return its serial."""
        self.last_serial += 1
        slots = lookup.slots[part]
        span = self.last_serial % len(self.ended)
        self._tags.put(slots, lookup.tags[part])
        self._serials.put(slots, self.last_serial)
        self.ended[span] = RUNNING
        self.waiting[span] = len(slots)
        self.prompt_blocks[span] = prompt_blocks
        self.turns[span] = min(turn, 255)
        self.sample_buckets[span] = bucket
        self.classes[span] = class_
        return self.last_serial

    def finish(self, serial: int, now: int, class_: int, added_blocks: int) -> None:
        """Set a span's end time and final class, and add blocks without keys, unless the ring has dropped it."""
        if self.last_serial - serial < len(self.ended):
            span = serial % len(self.ended)
            self.ended[span] = now
            self.classes[span] = class_
            if added_blocks:
                self.waiting[span] += added_blocks // self.one_in
