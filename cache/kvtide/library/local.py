"""A host tier in its rank's own process."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from threading import Event

from kvtide.core.host.tasks import JobDone
from kvtide.core.host.tier import DRIVER, HostConfig, HostTier
from kvtide.core.packing import default_packing
from kvtide.core.protocol.host import COORDINATOR, FromHost, SetSlabs, ToHost, Unpin
from kvtide.core.rank.cache_manager import Actions
from kvtide.engines.runner import CacheDriver
from kvtide.memory.arena import Arena
from kvtide.memory.host_driver import HostDriver, JobThreads
from kvtide.memory.moves import apply_moves
from kvtide.memory.pool import Pool
from kvtide.transfer.open import open_mover

RANK = 0


class LocalHost:
    """Gives a driver a mover, and passes messages between its rank and the tier.

    Only the copies and the committing of slabs go on in the background.
    """

    def __init__(self, driver: CacheDriver, pool: Pool, budget_bytes: int) -> None:
        page_bytes = pool.layout.page_bytes
        packing = default_packing(pool.layout, pool.device.type)
        geometry = packing.geometry(page_bytes, budget_bytes)
        self.arena = Arena.create(*geometry)
        self.tier = HostTier(1, HostConfig(geometry, page_bytes, 1, packing), self.arena)
        self._driver = driver
        self._reported = Event()
        self._threads = JobThreads()
        self._ended: deque[Future[JobDone]] = deque()
        self._answers: list[FromHost | Unpin] = []
        self.host_driver = HostDriver(
            self.tier,
            lambda effects: apply_moves(self.arena.bytes, effects),
            lambda job: self._threads.submit(job).add_done_callback(self._job_ended),
        )
        self.attach(pool)
        self.host_driver.connect(RANK, self._answers.extend)
        self.plan()

    def close(self) -> None:
        self._threads.close()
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
        return bool(self._driver.core.pool.in_flight_bytes or self.tier.resizer.busy)

    def shrink(self, budget_bytes: int) -> None:
        """Lower the budget, and hand the memory back. `drain` and `detach` first."""
        slots = self.tier.slots
        self.host_driver.receive(
            COORDINATOR, [SetSlabs(min(slots.budget_slabs, budget_bytes // slots.geometry.slab_bytes))]
        )
        while self.tier.resizer.busy:
            self._reported.clear()
            if not self._exchange([]):
                self._reported.wait()

    def _exchange(self, ops: list[ToHost]) -> bool:
        """Give the tier these ops and the ended jobs, and the rank its answers. Returns whether either has news."""
        if ops:
            self.host_driver.receive(RANK, ops)
        if ended := [self._ended.popleft().result() for _ in range(len(self._ended))]:
            self.host_driver.receive(DRIVER, ended)
        if self._answers and self._driver.mover:
            self._mover.grow(self.tier.pool.slabs.count)
        for message in self._answers:
            if isinstance(message, Unpin):  # the tier shrinks only while the mover is detached
                self.host_driver.receive(RANK, [message])
            else:
                self._driver.core.handle(message)
        news = bool(ended or self._answers)
        self._answers.clear()
        return news

    def _job_ended(self, job: Future[JobDone]) -> None:
        self._ended.append(job)
        self._reported.set()
