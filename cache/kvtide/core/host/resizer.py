"""Growing and shrinking the arena, within the budget and the memory that the node really has."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile

from kvtide.core.host.interfaces import HostMemory
from kvtide.core.host.slots import SlotManager
from kvtide.core.host.tasks import Job, Tasks, until
from kvtide.core.protocol.host import Unpin

REGROW_S = 5.0  # after memory has run short, how often the tier looks whether it can grow again
SHRINK_BYTES = 256 << 20  # at a time, since moving pages down delays the answers to the clients
SHRINK_PAUSE_S = 0.05


class ArenaResizer:
    """Commits nothing until every rank has connected.

    Until then a rank may still map the arena of a host tier that died, which the kernel frees only with its last user.
    """

    def __init__(
        self, slots: SlotManager, memory: HostMemory, ranks: int, tasks: Tasks, send: Callable[[int, Unpin], None]
    ) -> None:
        self.backed_slabs = 0  # those with memory behind them: during a shrink, more than the pool has
        self.awaited_ranks = ranks  # 0 once they have all connected
        self.busy = False
        self._slots = slots
        self._memory = memory
        self._tasks = tasks
        self._send = send
        self._clients: set[int] = set()
        self._unpin = Unpin(0, 0)  # the latest
        self._pinning: set[int] = set()  # the clients that have not answered it
        self._short_of_memory = False
        self.set_budget(slots.geometry.slabs)
        tasks.spawn(self._resize())

    def set_budget(self, slabs: int) -> None:
        self._budget_slabs = slabs
        self._slots.set_budget(0 if self.awaited_ranks else slabs)

    def joined(self, client: int) -> None:
        self._clients.add(client)
        if 0 < self.awaited_ranks <= len(self._clients):
            self.awaited_ranks = 0
            self.set_budget(self._budget_slabs)

    def left(self, client: int) -> None:
        self._clients.remove(client)
        self._pinning.discard(client)

    def unpinned(self, client: int, answer: Unpin) -> None:
        if answer == self._unpin:
            self._pinning.discard(client)

    async def _resize(self) -> None:
        """One task does all of it, so that no slab is committed while it is being released."""
        while True:
            self.busy = bool(self._pinning)
            await until(lambda: self._can_release() or self._over_budget() or self._wants_more())
            self.busy = True
            slabs = self._slots.pool.slabs.count
            if self._can_release():
                await self._tasks.submit(Job(partial(self._memory.release, slabs), self._memory)).result()
                self.backed_slabs = slabs
            elif self._over_budget():
                await self._shrink(slabs)
            else:
                await self._grow(range(slabs, self._slots.wanted_slabs()))

    def _can_release(self) -> bool:
        """A device keeps pinned memory even once it is released, so every client must first unpin it or exit."""
        return self._slots.pool.slabs.count < self.backed_slabs and not self._pinning

    def _over_budget(self) -> bool:
        return self._slots.pool.slabs.count > self._slots.budget_slabs

    def _wants_more(self) -> bool:
        slabs = self._slots.pool.slabs.count
        return slabs < self._slots.limit_slabs and slabs < self._slots.wanted_slabs()

    async def _shrink(self, slabs: int) -> None:
        self._slots.shrink(max(1, SHRINK_BYTES // self._slots.geometry.slab_bytes))
        if (remaining := self._slots.pool.slabs.count) < slabs:
            self._unpin = Unpin(self._unpin.serial + 1, remaining)
            self._pinning = set(self._clients)
            for client in self._clients:
                self._send(client, self._unpin)
        pause = self._tasks.timer(SHRINK_PAUSE_S)
        await until(lambda: pause.done or self._can_release())

    async def _grow(self, slabs: range) -> None:
        """Each slab is a job, so that it can be used while the next is committed. None is tried after a failure."""
        commits = takewhile(bool, map(self._memory.try_commit, slabs))
        jobs = [self._tasks.submit(Job(partial(next, commits, False), self._memory)) for _ in slabs]
        for slab, job in zip(slabs, jobs, strict=True):
            if not await job.result():
                size = self._slots.pool.total_bytes
                self._tasks.log("warning", f"memory is short, so the host tier stays at {size:,} bytes for now")
                self._slots.limit(slab)
                self._tasks.spawn(self._regrow())
                return
            self.backed_slabs = max(self.backed_slabs, slab + 1)
            self._slots.committed(slab + 1)

    async def _regrow(self) -> None:
        if not self._short_of_memory:
            self._short_of_memory = True
            while not await self._tasks.submit(Job(self._memory.has_room, delay_s=REGROW_S)).result():
                pass
            self._short_of_memory = False
            self._slots.limit(self._slots.budget_slabs)
