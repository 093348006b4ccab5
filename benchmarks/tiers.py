"""One rank's `Transfers`, a mover and a `HostTier` in one process, over a pool of any strides."""

import threading
from collections import Counter
from collections.abc import Callable
from itertools import count

import numpy as np
from torch import Tensor

from kvtide.core.arrays import Ints
from kvtide.core.host import HostTier
from kvtide.core.keys import Key
from kvtide.core.ledger import Ledger
from kvtide.core.messages import Grant
from kvtide.core.packing import Packing
from kvtide.core.transfers import Transfers
from kvtide.memory.arena import Arena
from kvtide.memory.moves import apply_moves
from kvtide.transfer.background import BackgroundMover

OpenMover = Callable[[list[Tensor], Arena, Callable[[], None]], BackgroundMover]


class Tiers:
    def __init__(self, pool: Tensor, budget_bytes: int, packing: Packing, open_mover: OpenMover) -> None:
        """`pool` is uint8 [pages, fragments, fragment_bytes]. The tier is empty until `grow`."""
        self.page_bytes = size = pool[0].numel()
        self.host = HostTier(1, packing.geometry([size], budget_bytes), [size], 1, packing)
        self.arena, self._woken = Arena.create(*self.host.geometry), threading.Event()
        self.mover = open_mover([pool], self.arena, self._woken.set)
        self._device = Ledger(size)
        self._device.grow(len(pool), len(pool) * size)
        ids = self._device.claim({size: len(pool)}, evict=False)[size]
        self._ids = ids[self._device.offsets[ids].argsort()]  # by page number
        self._transfers, self._keys = Transfers(self._device, (size,), 0, Counter()), count()
        self.host.join(0)

    def grow(self) -> None:
        """Commit the whole budget, and wait for the mover to pin it."""
        for slab in range(self.arena.slabs):
            self.arena.commit(slab)
            self.host.committed(slab + 1)
            self._settle()
        self.mover.arena.wait(range(self.arena.slabs))

    def store(self, pages: Ints) -> list[Key]:
        """Offload these page numbers under new keys."""
        keys, ids = [next(self._keys).to_bytes(16) for _ in pages], self._ids[pages]
        self._device.publish(keys, ids)
        self._transfers.offload(ids, None, _require)
        self._settle()
        self._device.unpublish(ids)
        return keys

    def load(self, keys: list[Key], pages: Ints) -> None:
        ask = self._transfers.look_up(keys)
        self._exchange()
        _require(len(ask.answer.offsets) == len(keys))
        self._transfers.onboard(ask, 0 * pages, self._ids[pages], ask.answer.offsets, _require)
        self._settle()

    def churn(self, next_pages: Callable[[], Ints], random: np.random.Generator) -> dict[Key, int]:
        """Store twice the budget, and use the cached pages in random order, so that eviction frees scattered slots.

        Returns the page that was stored under each key.
        """
        ledger, written = self.host.ledger, {}
        while len(written) * self.page_bytes < 2 * ledger.total_bytes:
            pages = next_pages()
            written.update(zip(self.store(pages), pages.tolist(), strict=True))
            cached = random.permutation(np.flatnonzero(ledger.keyed))
            ledger.hold(cached)
            ledger.release(cached)
        return written

    def close(self) -> None:
        self.mover.close()
        self.arena.close()

    def _exchange(self) -> None:
        host, transfers = self.host, self._transfers
        while transfers.to_host:
            host.handle(0, transfers.to_host.pop(0))
        apply_moves(self.arena.bytes, host.ledger.take_effects())
        while host.outbox:
            _, message = host.outbox.pop(0)
            if isinstance(message, Grant):
                self.mover.grow(message.slabs)
            transfers.handle(message)

    def _settle(self) -> None:
        self._exchange()
        while self._transfers.copies:
            self._woken.clear()
            self.mover.submit(self._transfers.copies.pop())
            self._woken.wait()
            self._transfers.copy_done(*self.mover.poll()[0])
            self._exchange()


def _require(ok: bool) -> None:
    if not ok:
        raise RuntimeError("the host tier refused, lost or failed to copy some pages")
