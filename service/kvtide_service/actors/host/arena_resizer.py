"""Growing and shrinking an arena, within the budget and the memory that the node really has."""

import asyncio
import logging
from collections.abc import Callable

from kvtide.core.host.tier import HostTier
from kvtide.core.protocol.host import Unpin
from kvtide.memory.arena import Arena
from kvtide_service.net.stream import Link

log = logging.getLogger(__name__)

REGROW_S = 5.0  # after memory has run short, how long until the tier tries to grow again
SHRINK_BYTES = 256 << 20  # at a time, since moving pages down holds up the answers to the ranks
SHRINK_PAUSE_S = 0.05


class ArenaResizer:
    """It commits nothing until every rank has come. Until then one may still map the arena of a host tier that died,
    which the kernel frees only with its last holder."""

    def __init__(
        self, tier: HostTier, arena: Arena, expected: int, ranks: dict[int, Link], flush: Callable[[], None]
    ) -> None:
        self.changed = asyncio.Event()
        self.backed_slabs = 0  # those with memory behind them: after a shrink, more than the ledger has
        self._tier, self._arena, self.awaited, self._ranks, self._flush = tier, arena, expected, ranks, flush
        self._unpin = Unpin(0, 0)  # the latest
        self._pinning: set[int] = set()  # the ranks that have not answered it
        self._short = asyncio.Event()  # of memory

    async def run(self) -> None:
        await asyncio.gather(self._resize(), self._regrow())

    def set_budget(self, slabs: int) -> None:
        self._budget_slabs = slabs
        self._tier.set_budget(0 if self.awaited else slabs)

    def joined(self) -> None:
        if self.awaited and len(self._ranks) >= self.awaited:
            self.awaited = 0
            self.set_budget(self._budget_slabs)

    def left(self, rank: int) -> None:
        self._pinning.discard(rank)

    def unpinned(self, rank: int, answer: Unpin) -> None:
        if answer == self._unpin:
            self._pinning.discard(rank)

    async def _resize(self) -> None:
        """One task does all of it, so that no slab is committed while it is being released."""
        tier = self._tier
        while True:
            if (slabs := tier.pool.slabs.count) < self.backed_slabs and not self._pinning:
                await asyncio.to_thread(self._arena.release, slabs)
                self.backed_slabs = slabs
            elif slabs > tier.budget_slabs:
                await self._shrink(slabs)
            elif slabs < tier.wanted_slabs():
                await self._grow(slabs)
            else:
                self.changed.clear()
                await self.changed.wait()
                continue
            self._flush()

    async def _shrink(self, slabs: int) -> None:
        """A device keeps pinned pages even once they are released, so every rank must first answer or exit."""
        self._tier.shrink(max(1, SHRINK_BYTES // self._arena.slab_bytes))
        self._flush()
        if (left := self._tier.pool.slabs.count) < slabs:
            self._unpin, self._pinning = Unpin(self._unpin.serial + 1, left), set(self._ranks)
            for link in self._ranks.values():
                link.send([self._unpin])
        await asyncio.sleep(SHRINK_PAUSE_S)

    async def _grow(self, slab: int) -> None:
        if await asyncio.to_thread(self._arena.try_commit, slab):
            self.backed_slabs = max(self.backed_slabs, slab + 1)
            self._tier.committed(slab + 1)
        else:
            size = f"{self._tier.pool.total_bytes:,}"
            log.warning("memory is short, so the host tier stays at %s bytes for now", size)
            self._tier.limit(slab)
            self._short.set()

    async def _regrow(self) -> None:
        while await self._short.wait():
            while not self._arena.has_room():
                await asyncio.sleep(REGROW_S)
            await asyncio.sleep(REGROW_S)
            self._short.clear()
            self._tier.limit(self._tier.budget_slabs)
            self._flush()
