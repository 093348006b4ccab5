"""A host tier in its rank's own process."""

import logging
from contextlib import suppress
from threading import Event

from kvtide.core.batch import Batch
from kvtide.core.host import HostTier
from kvtide.core.messages import Grant
from kvtide.core.packing import default_packing
from kvtide.engines.runner import Runner
from kvtide.memory.arena import Arena
from kvtide.memory.budget import read_memory, room_to_grow
from kvtide.memory.moves import apply_moves
from kvtide.memory.pool import Pool
from kvtide.transfer.open import open_mover

log = logging.getLogger(__name__)

RANK = 0


class LocalHost:
    """Gives a runner a mover, and passes messages between its rank and the tier. Only the copies are asynchronous."""

    def __init__(self, runner: Runner, pool: Pool, budget_bytes: int) -> None:
        page_bytes, packing = pool.layout.page_bytes, default_packing(pool.layout, pool.device.type)
        self.tier = HostTier(1, packing.geometry(page_bytes, budget_bytes), page_bytes, 1, packing)
        self.arena = Arena.create(*self.tier.geometry)
        self._runner, self._transfers = runner, runner.rank.transfers
        self._reported = Event()
        self.attach(pool)
        self.tier.join(RANK)
        self.plan()

    def attach(self, pool: Pool) -> None:
        pools = [pool.pages(group) for group in range(len(pool.layout.groups))]
        self._runner.mover = self._mover = open_mover(pools, self.arena, self._reported.set)
        self._mover.grow(self.tier.ledger.slabs.count)

    def detach(self) -> None:
        """Let go of the pool, and unpin the arena. `drain` first, so that no report is lost."""
        self._mover.close()
        self._runner.mover = None
        del self._mover

    def plan(self) -> Batch | None:
        """`Runner.plan`, until there is a batch or nothing more to say. It waits for no copy."""
        self._exchange()
        # Time stands still: a tier in the same process cannot fall silent, so no ask should ever be given up.
        while (batch := self._runner.plan(0.0)) is None and self._exchange():
            pass
        return batch

    def drain(self) -> None:
        """Wait until no copy is under way. For a rank with nothing to run."""
        while True:
            self._reported.clear()
            self.plan()
            if not self._runner.rank.ledger.in_flight_bytes:
                return
            self._reported.wait()

    def shrink(self, budget_bytes: int) -> None:
        """Lower the budget, and hand the memory back. `drain` and `detach` first."""
        tier = self.tier
        tier.set_budget(min(tier.budget_slabs, budget_bytes // tier.geometry.slab_bytes))
        tier.shrink(tier.ledger.slabs.count)
        apply_moves(self.arena.bytes, tier.ledger.take_effects())
        self.arena.release(tier.ledger.slabs.count)

    def _exchange(self) -> bool:
        """Returns whether the rank has heard anything."""
        tier, transfers = self.tier, self._transfers
        while transfers.to_host:
            tier.handle(RANK, transfers.to_host.pop(0))
        while tier.ledger.slabs.count < tier.wanted_slabs():
            self._grow()
        apply_moves(self.arena.bytes, tier.ledger.take_effects())
        answers, tier.outbox = tier.outbox, []
        for _, message in answers:
            if isinstance(message, Grant):
                self._mover.grow(message.slabs)
            transfers.handle(message)
        return bool(answers)

    def _grow(self) -> None:
        slab = self.tier.ledger.slabs.count
        with suppress(OSError):
            if room_to_grow(read_memory()) >= self.arena.slab_bytes:
                self.arena.commit(slab)
                self.tier.committed(slab + 1)
                return
        log.warning("memory is short, so the host tier stays at %s bytes", f"{self.tier.ledger.total_bytes:,}")
        self.tier.limit(slab)
