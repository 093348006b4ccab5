"""Records which request last used each block. Like ARC's ghost lists, it remembers blocks that have been evicted."""

from array import array
from bisect import bisect_left

import numpy as np

from kvtide.core.pages.keys import Key

CACHES = 12  # it remembers up to this many times the blocks that the cache holds
SPANS = 4  # in the ring, for each block of the cache. Each takes 20 bytes
TAG_BYTES = 4  # of a key, that are kept
SPAN_BYTES = 200  # of the Python objects that hold one span's tags
BLOCK_BYTES, MIN_BYTES = 120, 4 << 20  # the limit on tags and those objects: for each block of the cache, and at least
MAX_BLOCKS = 1 << 18  # for a larger cache, only a sample of the keys is recorded
RUNNING = 1 << 62  # the end time of a span whose request has not finished

Match = tuple[int, int]  # the serial of a span, and how many consecutive sampled blocks of a prompt it has


class ReuseHistory:
    """A radix tree of prompts, whose edges are spans. A span is a range of blocks that one request used last.

    Keys are chained, so a prompt that has any block of a span also has the span's first. A look-up therefore costs one
    dict access for each span, however long the prompt. The oldest spans are dropped first. Only a short tag is kept of
    each key, so the history is used for statistics and never to find KV.
    """

    def __init__(self, cache_blocks: int) -> None:
        self.cache_blocks = cache_blocks
        self.one_in = -(-cache_blocks // MAX_BLOCKS)
        blocks = cache_blocks // self.one_in
        self.spans = SPANS * blocks
        self.last_serial = 0  # the latest span's serial
        self._dropped_serial = 0  # the latest that has been dropped
        self._tags: dict[int, bytes] = {}  # by serial: of the blocks that no later request has used
        self._serials: dict[bytes, int] = {}  # by the first of those tags
        self._tag_bytes = 0
        self._max_tag_bytes = CACHES * TAG_BYTES * blocks
        self._max_bytes = max(MIN_BYTES, BLOCK_BYTES * blocks)
        # The ring, indexed by a serial modulo `spans`. A memoryview gives plain ints, much faster than numpy does.
        self.ended = np.zeros(self.spans, np.int64).data
        self.waiting = np.zeros(self.spans, np.int32).data  # its sampled blocks that have not been reused
        self.prompt_blocks = np.zeros(self.spans, np.int32).data
        self.turns = np.zeros(self.spans, np.uint8).data
        self.sample_buckets = np.zeros(self.spans, np.uint8).data
        self.classes = np.zeros(self.spans, np.int16).data

    def tags_of(self, keys: list[Key]) -> bytes:
        """Return the tags of a prompt's sampled blocks."""
        if self.one_in > 1:
            keys = keys[self._first_sample(keys) :: self.one_in]
        return array("I", b"".join(keys))[::8].tobytes()

    def prefix_blocks(self, keys: list[Key], samples: int) -> int:
        """Return the length of the prefix that ends with the last of so many sampled blocks."""
        return samples and self._first_sample(keys) + (samples - 1) * self.one_in + 1

    def matches(self, tags: bytes) -> list[Match]:
        """Return the spans that have a prompt's leading blocks, in order."""
        matches = []
        at = 0
        while serial := self._serials.get(tags[at : at + TAG_BYTES]):
            own = self._tags[serial]
            samples = len(own) // TAG_BYTES if tags.startswith(own, at) else _common_tags(own, tags, at)
            matches.append((serial, samples))
            at += samples * TAG_BYTES
        return matches

    def seen_blocks(self, keys: list[Key]) -> int:
        """Return the length of the longest prefix that an earlier prompt had."""
        return self.prefix_blocks(keys, sum(samples for _, samples in self.matches(self.tags_of(keys))))

    def take(self, serial: int, samples: int) -> int:
        """Remove a span's first blocks, since another request uses them. Returns the span's index in the ring."""
        if rest := self._unlist(serial)[samples * TAG_BYTES :]:
            self._list(serial, rest)
        span = serial % self.spans
        self.waiting[span] = max(0, self.waiting[span] - samples)
        return span

    def add(self, tags: bytes, prompt_blocks: int, turn: int, bucket: int, class_: int) -> int:
        """Record a part of a prompt as a new span, and return its serial. No other span may have these blocks."""
        serial = self.last_serial = self.last_serial + 1
        self._list(serial, tags)
        while (
            serial - self._dropped_serial > self.spans
            or self._tag_bytes > self._max_tag_bytes
            or self._tag_bytes + SPAN_BYTES * len(self._tags) > self._max_bytes
        ):
            self._dropped_serial += 1
            self._unlist(self._dropped_serial)
        span = serial % self.spans
        self.ended[span] = RUNNING
        self.waiting[span] = len(tags) // TAG_BYTES
        self.prompt_blocks[span] = prompt_blocks
        self.turns[span] = min(turn, 255)
        self.sample_buckets[span] = bucket
        self.classes[span] = class_
        return serial

    def finish(self, serial: int, now: int, class_: int, added_blocks: int) -> None:
        """Set a span's end time and final class, and add blocks without keys, unless the ring has dropped it."""
        if self.last_serial - serial < self.spans:
            span = serial % self.spans
            self.ended[span] = now
            self.classes[span] = class_
            self.waiting[span] += added_blocks // self.one_in

    def _first_sample(self, keys: list[Key]) -> int:
        """Return where sampling starts. That varies, so that prompts shorter than `one_in` blocks get their share."""
        return int.from_bytes(keys[0][-4:]) % self.one_in if self.one_in > 1 and keys else 0

    def _list(self, serial: int, tags: bytes) -> None:
        self._tags[serial] = tags
        self._serials[tags[:TAG_BYTES]] = serial
        self._tag_bytes += len(tags)

    def _unlist(self, serial: int) -> bytes:
        tags = self._tags.pop(serial, b"")
        if self._serials.get(first := tags[:TAG_BYTES]) == serial:  # two keys may have the same tag
            del self._serials[first]
        self._tag_bytes -= len(tags)
        return tags


def _common_tags(span: bytes, prompt: bytes, at: int) -> int:
    """Return how many of a span's tags a prompt has from byte `at` on."""
    starts = range(0, len(span), TAG_BYTES)
    return bisect_left(
        starts, True, key=lambda start: not prompt.startswith(span[start : start + TAG_BYTES], at + start)
    )
