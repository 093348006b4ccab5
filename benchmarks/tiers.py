"""One rank's `HostClient`, a mover and a `SlotManager` in one process, over a pool of any strides."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from torch import Tensor

from kvtide.core.host.slots import SlotManager
from kvtide.core.packing import Packing
from kvtide.core.pages.arrays import Ints
from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import PagePool
from kvtide.core.protocol.host import FromHost, Grant
from kvtide.core.rank.host_client import HostClient, PendingOp
from kvtide.memory.arena import Arena
from kvtide.memory.moves import apply_moves
from kvtide.transfer.background import BackgroundMover

OpenMover = Callable[[list[Tensor], Arena, Callable[[], None]], BackgroundMover]
Job = Iterator[None]  # starts a transfer, and yields until it has ended


class Tiers:
    def __init__(self, pool: Tensor, budget_bytes: int, packing: Packing, open_mover: OpenMover) -> None:
        """`pool` is uint8 [pages, fragments, fragment_bytes]. The tier is empty until `grow`."""
        self.page_bytes = size = pool[0].numel()
        self._answers: list[FromHost] = []
        geometry = packing.geometry([size], budget_bytes)
        self.host = SlotManager(1, geometry, [size], 1, packing, lambda _, answer: self._answers.append(answer))
        self.arena, self._woken = Arena.create(*self.host.geometry), threading.Event()
        self.mover = open_mover([pool], self.arena, self._woken.set)
        self._device = PagePool(size)
        self._device.grow(len(pool), len(pool) * size)
        ids = self._device.claim({size: len(pool)}, evict=False)[size]
        self._ids = ids[self._device.offsets[ids].argsort()]  # by page number
        self._host_client, self._random = HostClient(self._device, (size,), 0, Counter()), np.random.default_rng(0)
        self.host.join(0)

    def grow(self) -> None:
        """Commit the whole budget, and wait for the mover to pin it."""
        for slab in range(self.arena.slabs):
            self.arena.commit(slab)
            self.host.committed(slab + 1)
            self._exchange()
        self.mover.arena.wait(range(self.arena.slabs))

    def store(self, pages: Ints, keys: list[Key]) -> Job:
        """Offload these page numbers under new keys, which take the place of `keys`."""
        keys[:], ids = np.frombuffer(self._random.bytes(32 * len(pages)), "V32").tolist(), self._ids[pages]
        self._device.publish(keys, ids)
        yield from self._finish(self._host_client.offload(ids))
        self._device.unpublish(ids)

    def load(self, pages: Ints, keys: list[Key]) -> Job:
        op = self._host_client.look_up(keys)
        self._exchange()
        _require(len(op.answer.offsets) == len(keys))
        self._host_client.onboard(op, 0 * pages, self._ids[pages], op.answer.offsets)
        yield from self._finish(op)

    def run(self, jobs: Iterable[Job]) -> None:
        """All at once, until the host tier has heard of the last one's end."""
        while jobs := [job for job in jobs if self._advance(job)]:
            _require(self._host_client.busy)
            self._woken.wait()
            self._woken.clear()
            for report in self.mover.poll():
                self._host_client.handle(report)

    def churn(self, next_stores: Callable[[], Iterable[Ints]], random: np.random.Generator) -> dict[Key, int]:
        """Store twice the budget, and use the cached pages in random order, so that eviction frees scattered slots.

        `next_stores` gives the pages of stores that run at once. Returns the page that was stored under each key.
        """
        page_pool, written = self.host.pool, {}
        while len(written) * self.page_bytes < 2 * page_pool.total_bytes:
            stores = [(pages, []) for pages in next_stores()]
            self.run([self.store(*store) for store in stores])
            for pages, keys in stores:
                written.update(zip(keys, pages.tolist(), strict=True))
            cached = random.permutation(np.flatnonzero(page_pool.keyed))
            page_pool.hold(cached)
            page_pool.release(cached)
        return written

    def close(self) -> None:
        self.mover.close()
        self.arena.close()

    def _exchange(self) -> None:
        """Pass messages and start copies until the host client has no more of either."""
        host = self.host
        while True:
            copies, to_host = self._host_client.take_output()
            for message in to_host:
                host.handle(0, message)
            apply_moves(self.arena.bytes, host.pool.take_effects())
            for copy in copies:
                self.mover.submit(copy)
            if not self._answers:
                return
            while self._answers:
                message = self._answers.pop(0)
                if isinstance(message, Grant):
                    self.mover.grow(message.slabs)
                self._host_client.handle(message)

    def _advance(self, job: Job) -> bool:
        """Returns whether it is still under way."""
        waits = next(job, True) is None
        self._exchange()
        return waits

    def _finish(self, op: PendingOp) -> Job:
        while op.ok is None:
            yield
        self._host_client.release(op)
        _require(op.ok)


def _require(ok: bool) -> None:
    if not ok:
        raise RuntimeError("the host tier refused, lost or failed to copy some pages")
