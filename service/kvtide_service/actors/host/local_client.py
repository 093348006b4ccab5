"""The host tier's own process as one of its clients, for pages that come and go by disk or network."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count

import numpy as np

from kvtide.core.host.tier import HostTier
from kvtide.core.pages.eviction import DEPTH_BITS, EvictionBonus
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import Complete, FromHost, PrepareLoad, PrepareStore, Slots
from kvtide.memory.arena import Arena
from kvtide.memory.disk import Page
from kvtide.memory.vectors import batches

LOCAL_CLIENT = -1  # its name at the tier
PIECE_BYTES, PIECES = 64 << 20, 8  # it reserves this much at a time, and at most this part of the tier
PIECE_PAGES = 1 << 14

# Fills the slots of some of the pages, and says which are whole. A page that the tier has already has no slot.
Reader = Callable[[slice, list[memoryview | None]], Awaitable[list[bool]]]


class LocalClient:
    def __init__(self, tier: HostTier, arena: Arena, flush: Callable[[], None]) -> None:
        self.tier, self._bytes, self._flush = tier, arena.bytes.data, flush
        self._ops = count()
        self._answers: dict[int, asyncio.Future[Slots]] = {}
        tier.join(LOCAL_CLIENT)

    def hear(self, message: FromHost) -> None:
        if isinstance(message, Slots) and (answer := self._answers.pop(message.op, None)):
            answer.set_result(message)

    @contextmanager
    def holding(self, keys: list[Key]) -> Iterator[None]:
        """Those of these pages that the tier has now neither move nor change within the block."""
        self.tier.handle(LOCAL_CLIENT, PrepareLoad(op := next(self._ops), list(dict.fromkeys(keys))))
        self._flush()
        try:
            yield
        finally:
            self.tier.handle(LOCAL_CLIENT, Complete(op))
            self._flush()

    @contextmanager
    def reading(self, keys: list[Key]) -> Iterator[dict[Key, Page]]:
        """The same, with those pages, in order."""
        pool = self.tier.pool
        with self.holding(keys):
            slots = pool.find(keys)
            columns = (column[slots].tolist() for column in (pool.offsets, pool.sizes, pool.labels))
            rows = zip(keys, *columns, strict=True)
            yield {key: Page(key, label, self._bytes[at : at + size]) for key, at, size, label in rows if size}

    async def fill(
        self, keys: list[Key], sizes: Sequence[int], labels: Sequence[int], read: Reader, piece_s: float, first: int = 0
    ) -> int:
        """Store pages, in order, until there is no room or one is not whole. Returns how many are in the tier.
        `first` pages of the same prefix have come before them, and are to outlast them.

        Raises TimeoutError if a piece takes too long. Its slots stay held until `read` ends, as it may still write.
        """
        if max(sizes, default=0) > self.tier.geometry.slab_bytes:  # a node with a small budget has small slabs
            return 0
        piece_bytes, stored = min(PIECE_BYTES, self.tier.state().host.total // PIECES), 0
        until = EvictionBonus().evict_order(self.tier.pool.max_evict_order >> DEPTH_BITS, first, first + len(keys), 0)
        with ExitStack() as earlier:  # or a prefix that is larger than the tier would push out its own start
            for piece in batches(sizes, piece_bytes, PIECE_PAGES):
                op = next(self._ops)
                answer = self._answers[op] = asyncio.get_running_loop().create_future()
                some = np.array(sizes[piece]), None, until[piece], np.array(labels[piece])
                self.tier.handle(LOCAL_CLIENT, PrepareStore(op, keys[piece], *some, as_they_are=True))
                self._flush()
                if not (slots := await answer).granted:
                    break
                whole = await asyncio.wait_for(asyncio.shield(self._read(slots, piece, read)), piece_s)
                earlier.enter_context(self.holding(keys[piece]))
                stored += int(np.count_nonzero(self.tier.pool.find(keys[piece])))
                if not whole:
                    break
        return stored

    async def _read(self, slots: Slots, piece: slice, read: Reader) -> bool:
        views: list[memoryview | None] = [None] * (piece.stop - piece.start)
        offsets = dict(zip(slots.indices.tolist(), slots.offsets.tolist(), strict=True))
        for (index, offset), size in zip(offsets.items(), slots.sizes.tolist(), strict=True):
            views[index] = self._bytes[offset : offset + size]
        done = Complete(slots.op)
        try:
            whole = await read(piece, views)
            done = Complete(slots.op, True, spoiled=tuple(at for index, at in offsets.items() if not whole[index]))
            return not done.spoiled
        finally:
            self.tier.handle(LOCAL_CLIENT, done)
            self._flush()
