"""A host tier in its rank's own process."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event

from kvtide.core.host.tier import HostTier
from kvtide.core.packing import default_packing
from kvtide.core.protocol.host import Grant, ToHost
from kvtide.core.rank.cache_manager import Actions
from kvtide.engines.runner import CacheDriver
from kvtide.memory.arena import Arena
from kvtide.memory.moves import apply_moves
from kvtide.memory.pool import Pool
from kvtide.transfer.open import open_mover

log = logging.getLogger(__name__)

RANK = 0


class LocalHost:
    """Gives a driver a mover, and passes messages between its rank and the tier.

    Only the copies and the committing of slabs go on in the background.
    """

    def __init__(self, driver: CacheDriver, pool: Pool, budget_bytes: int) -> None:
        page_bytes, packing = pool.layout.page_bytes, default_packing(pool.layout, pool.device.type)
        self.tier = HostTier(1, packing.geometry(page_bytes, budget_bytes), page_bytes, 1, packing)
        self.arena = Arena.create(*self.tier.geometry)
        self._driver = driver
        self._reported = Event()
        self._committer = ThreadPoolExecutor(1, "kvtide-commit")
        self._growing: Future[int] | None = None
        self._growing_to = 0  # slabs
        self.attach(pool)
        self.tier.join(RANK)
        self._grow()
        self.plan()

    def close(self) -> None:
        self._committer.shutdown()
        self.detach()
        self.arena.close()

    def attach(self, pool: Pool) -> None:
        pools = [pool.pages(group) for group in range(len(pool.layout.groups))]
        self._driver.mover = self._mover = open_mover(pools, self.arena, self._reported.set)
        self._mover.grow(self.tier.pool.slabs.count)

    def detach(self) -> None:
        """Let go of the pool, and unpin the arena. `drain` first, so that no report is lost."""
        self._mover.close()
        self._driver.mover = None
        del self._mover

    def plan(self) -> Actions:
        """Exchange messages until there is a batch, a report or nothing more to send. It waits for no copy."""
        self._exchange([])
        while True:
            # Time stands still: a tier in the same process cannot fall silent, so no op should ever time out.
            actions = self._driver.plan(0.0)
            if not self._exchange(actions.to_host) or actions.batch or actions.report:
                return actions

    def wait(self, done: Callable[[], bool]) -> None:
        """Block until `done`, which may itself start a look-up. Only for a core that has no batch to run."""
        while True:
            self._reported.clear()
            self.plan()
            if done():
                return
            if self._busy():
                self._reported.wait()

    def drain(self) -> None:
        """Wait until no copy or growth is under way."""
        self.wait(lambda: not self._busy())

    def _busy(self) -> bool:
        return bool(self._driver.core.pool.in_flight_bytes or self._growing)

    def shrink(self, budget_bytes: int) -> None:
        """Lower the budget, and hand the memory back. `drain` and `detach` first."""
        tier = self.tier
        tier.set_budget(min(tier.budget_slabs, budget_bytes // tier.geometry.slab_bytes))
        tier.shrink(tier.pool.slabs.count)
        apply_moves(self.arena.bytes, tier.pool.take_effects())
        self.arena.release(tier.pool.slabs.count)

    def _exchange(self, ops: list[ToHost]) -> bool:
        """Returns whether the rank has heard anything."""
        tier = self.tier
        for op in ops:
            tier.handle(RANK, op)
        if ops or self._growing:
            self._grow()
        apply_moves(self.arena.bytes, tier.pool.take_effects())
        answers, tier.outbox = tier.outbox, []
        for _, message in answers:
            if isinstance(message, Grant):
                self._mover.grow(message.slabs)
            self._driver.core.handle(message)
        return bool(answers)

    def _grow(self) -> None:
        """Take in the slabs that have been committed, and start on those that the tier wants next."""
        tier = self.tier
        if self._growing:
            if not self._growing.done():
                return
            slabs, self._growing = self._growing.result(), None
            tier.committed(slabs)
            if slabs < self._growing_to:
                log.warning("memory is short, so the host tier stays at %s bytes", f"{tier.pool.total_bytes:,}")
                tier.limit(slabs)
        self._growing_to = tier.wanted_slabs()
        if self._growing_to > tier.pool.slabs.count:
            self._growing = self._committer.submit(self._commit, tier.pool.slabs.count, self._growing_to)
            self._growing.add_done_callback(lambda _: self._reported.set())

    def _commit(self, slab: int, end: int) -> int:
        """Returns the first slab that is still not committed."""
        while slab < end and self.arena.try_commit(slab):
            slab += 1
        return slab
