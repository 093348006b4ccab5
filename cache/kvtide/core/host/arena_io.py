"""The host tier's own access to its slots, for pages that come from or go to a lower tier or a peer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress, count

import numpy as np

from kvtide.core.host.batches import batches
from kvtide.core.host.interfaces import HostMemory, Page, StoredPage
from kvtide.core.host.slots import SlotManager
from kvtide.core.host.tasks import Job, Tasks, until
from kvtide.core.pages.eviction import DEPTH_BITS, EvictionBonus
from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import ABSENT
from kvtide.core.protocol.host import Complete, PrepareStore, Slots

SELF = -1  # the client id under which the tier holds its own slots
PIECE_BYTES = 64 << 20  # the most that one job reads or writes
PIECE_PAGES = 1 << 14
PIECES = 8  # a piece that is read takes at most 1/8 of the tier

# Makes the job that reads pages into slots and returns which are intact. A page that the tier has gets no slot.
Reader = Callable[[Sequence[StoredPage], list[memoryview | None]], Job[list[bool]]]


class ArenaIO:
    def __init__(self, slots: SlotManager, memory: HostMemory, tasks: Tasks) -> None:
        self.slots = slots
        self._pool = slots.pool
        self._memory = memory
        self._tasks = tasks
        self._op_ids = count()
        self._answers: dict[int, Slots] = {}

    def answered(self, answer: Slots) -> None:
        self._answers[answer.op] = answer

    def missing(self, keys: list[Key]) -> list[Key]:
        return list(compress(keys, (self._pool.find(keys) == ABSENT).tolist()))

    @contextmanager
    def pinned(self, keys: list[Key]) -> Iterator[None]:
        """Keep those of these pages that the tier has now from being moved or evicted."""
        op = next(self._op_ids)
        self.slots.pin(SELF, op, list(dict.fromkeys(keys)))
        try:
            yield
        finally:
            self.slots.handle(SELF, Complete(op))

    def pages(self, keys: list[Key]) -> list[Page]:
        """Return those of these pages that the tier has, in order. Their data is valid only while they are pinned."""
        pool, data = self._pool, self._memory.bytes.data
        slots = pool.find(keys)
        rows = zip(keys, *(column[slots].tolist() for column in (pool.offsets, pool.sizes, pool.labels)), strict=True)
        return [Page(key, label, data[offset : offset + size]) for key, offset, size, label in rows if size]

    async def fill(
        self,
        pages: Sequence[StoredPage],
        read: Reader,
        first: int = 0,
        *,
        label: int | None = None,
        private: bool = False,
    ) -> int:
        """Read pages into the tier, in order, until it has no room. Returns how many of them it then has.

        Raises OSError if a read fails, is late or finds a damaged page. `first` pages of the same prefix have come
        before these, and are to be evicted after them. A `label` replaces the pages' own. `private` pages are written
        to no lower tier.
        """
        sizes = [page.size for page in pages]
        if not sizes or max(sizes) > self.slots.geometry.slab_bytes:  # a node with a small budget has small slabs
            return 0
        order = EvictionBonus().evict_order(self._pool.max_evict_order >> DEPTH_BITS, first, first + len(pages), 0)
        stored = 0
        with ExitStack() as earlier:  # or a prefix that is larger than the tier would evict its own start
            for piece in batches(sizes, min(PIECE_BYTES, self.slots.total_bytes // PIECES), PIECE_PAGES):
                keys = [page.key for page in pages[piece]]
                labels = np.array([page.label for page in pages[piece]]) if label is None else np.full(len(keys), label)
                op = next(self._op_ids)
                store = PrepareStore(op, keys, np.array(sizes[piece]), None, order[piece], labels, prepacked=True)
                self.slots.handle(SELF, store._replace(orphaned=private))
                await until(lambda: op in self._answers)  # noqa: B023
                if not (answer := self._answers.pop(op)).granted:
                    break
                job = self._tasks.submit(read(pages[piece], self._views(answer, len(keys))))
                self._tasks.spawn(self._publish(answer, job))  # a task of its own, as a late read outlasts this one
                intact = await job.result()
                await until(lambda: not self.slots.is_open(SELF, op))  # noqa: B023
                if not all(map(intact.__getitem__, answer.indices.tolist())):
                    raise OSError("a page is damaged")
                earlier.enter_context(self.pinned(keys))
                stored += len(keys) - len(self.missing(keys))
        return stored

    def _views(self, answer: Slots, pages: int) -> list[memoryview | None]:
        data = self._memory.bytes.data
        views: list[memoryview | None] = [None] * pages
        columns = answer.indices.tolist(), answer.offsets.tolist(), answer.sizes.tolist()
        for index, offset, size in zip(*columns, strict=True):
            views[index] = data[offset : offset + size]
        return views

    async def _publish(self, answer: Slots, job: Job[list[bool]]) -> None:
        """Publish the intact pages when the read ends. A late read may still write, so its slots stay pinned."""
        await until(lambda: job.done)
        if isinstance(job.value, list):
            damaged = answer.offsets[~np.array(job.value)[answer.indices]]
            self.slots.handle(SELF, Complete(answer.op, written=True, spoiled=tuple(damaged.tolist())))
        else:
            self.slots.handle(SELF, Complete(answer.op))
