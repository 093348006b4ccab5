"""Choosing the pages that are worth writing to the store, and gathering them into objects."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from kvtide.core.host.arena_io import PIECE_PAGES, ArenaIO
from kvtide.core.host.batches import batches
from kvtide.core.host.failures import FailureLog
from kvtide.core.host.interfaces import Store
from kvtide.core.host.lower import BACKLOG_SHARE
from kvtide.core.host.tasks import Job, OpenJobs, Tasks, until
from kvtide.core.pages.keys import Key, group_of
from kvtide.core.pages.labels import DEAD

OBJECT_BYTES = 32 << 20
RUN_BYTES = 4 << 20  # a prefix is written again if loading it would take more than one request for so many bytes
GATHER_S = 2.0  # for how long pages wait for others to fill their object
UPLOADS = 4  # at a time. Each has a copy of its pages, beside the host budget
UPLOAD_S = 20.0
MAX_WANTED = 1 << 17
SEEN_KEYS = 1 << 22  # how many keys are remembered, at 4 bytes each


class Waiting(NamedTuple):
    """Pages that are pinned until they have been copied into an object."""

    keys: list[Key]
    size_bytes: int
    pin: ExitStack


class StoreWriter:
    """A page is worth writing once a second request has used it. Most pages are never used again.

    `key in writer` is False only for a page that it wants. `SlotManager` asks the lower tiers in the same way.
    """

    def __init__(self, store: Store, arena: ArenaIO, tasks: Tasks, failures: FailureLog) -> None:
        self.tenants: Sequence[str] = ()
        self.failure = ""  # why the last upload failed
        self._store = store
        self._arena = arena
        self._tasks = tasks
        self._failures = failures
        self._counters = arena.slots.counters
        self._seen = np.zeros(SEEN_KEYS, np.uint32)  # a hash table with 32 bits of each key, and no chaining
        self._wanted: set[Key] = set()  # worth writing, and not in the host tier yet
        self._backlog: deque[Waiting] = deque()
        self._backlog_bytes = 0
        self._unwritten: set[Key] = set()  # in the backlog, or being uploaded
        self._uploads = OpenJobs()
        tasks.spawn(self._write_backlog())

    def __contains__(self, key: Any) -> bool:
        return key not in self._wanted

    @property
    def unwritten(self) -> int:
        return len(self._unwritten)

    def used(self, keys: list[Key]) -> None:
        """Record that a request has these pages. Those that an earlier request also had become wanted."""
        self.reused(list(compress(keys, self.see(keys))))

    def hit(self, keys: list[Key]) -> None:
        """Record a look-up. The pages that it has found in the host tier become wanted, and are written."""
        self.reused(found := list(compress(keys, self._arena.slots.pool.find(keys).tolist())))
        self.stored(found)

    def see(self, keys: list[Key]) -> list[bool]:
        """Remember these keys. Returns which of them were remembered already."""
        words = np.frombuffer(b"".join([key[:8].ljust(8) for key in keys]), "<u4").reshape(-1, 2)
        groups = np.fromiter(map(group_of, keys), np.uint32, len(keys))
        places, marks = (words[:, 0] + groups) % SEEN_KEYS, words[:, 1] | 1
        seen: list[bool] = (self._seen[places] == marks).tolist()
        self._seen[places] = marks
        return seen

    def reused(self, keys: list[Key]) -> None:
        """Mark a prefix's pages as wanted if the store lacks them, or has them scattered over many small runs."""
        keys = [key for key in keys if key not in self._unwritten]
        if not (due := set(self._store.due(keys))):
            return
        pages = self._store.find([key for key in keys if key not in due], ())
        runs = self._store.runs(pages)
        if len(runs) > sum(page.size for page in pages) // RUN_BYTES:
            due.update(page.key for run in runs if sum(page.size for page in run) < RUN_BYTES for page in run)
        if len(self._wanted) > MAX_WANTED:
            self._wanted.clear()
        self._wanted |= due

    def stored(self, keys: list[Key]) -> None:
        """Pin the wanted ones of these pages, which the host tier has, and write them in the background."""
        if not (keys := [key for key in keys if key in self._wanted]):
            return
        self._wanted.difference_update(keys)
        slots = self._arena.slots
        sizes = slots.pool.sizes[slots.pool.find(keys)]
        room_bytes = 0 if self._uploads.is_stuck else slots.total_bytes // BACKLOG_SHARE - self._backlog_bytes
        taken = int(sizes.cumsum().searchsorted(room_bytes, "right"))
        self._counters["store_skipped_pages"] += len(keys) - taken
        # Keep each KV group's pages together, since a hit needs only the last few pages of a sliding window.
        pages = sorted(zip(keys[:taken], sizes.tolist(), strict=False), key=lambda page: group_of(page[0]))
        for batch in batches((size for _, size in pages), OBJECT_BYTES, PIECE_PAGES):
            waiting = Waiting([key for key, _ in pages[batch]], sum(size for _, size in pages[batch]), ExitStack())
            waiting.pin.enter_context(self._arena.pinned(waiting.keys))
            self._backlog.append(waiting)
            self._backlog_bytes += waiting.size_bytes
            self._unwritten.update(waiting.keys)

    async def _write_backlog(self) -> None:
        while True:
            await until(lambda: self._backlog)
            if not self._is_full():
                timer = self._tasks.timer(GATHER_S)
                await until(lambda: timer.done or self._is_full())  # noqa: B023
            await until(lambda: len(self._uploads) < UPLOADS or self._uploads.is_stuck)
            await self._write(self._take_object())

    def _is_full(self) -> bool:
        return self._backlog_bytes >= min(OBJECT_BYTES, self._arena.slots.total_bytes // BACKLOG_SHARE // 2)

    def _take_object(self) -> list[Waiting]:
        taken: list[Waiting] = []
        size_bytes = pages = 0
        while self._backlog and size_bytes < OBJECT_BYTES * 3 // 4 and pages < PIECE_PAGES:
            taken.append(self._backlog.popleft())
            size_bytes += taken[-1].size_bytes
            pages += len(taken[-1].keys)
        return taken

    async def _write(self, taken: list[Waiting]) -> None:
        """Copy pages into an object, and unpin them. So no slot stays pinned for an upload."""
        keys = [key for waiting in taken for key in waiting.keys]
        pages = [page for page in self._arena.pages(keys) if page.label != DEAD]
        if pages and len(self._uploads) < UPLOADS:
            packed = await self._tasks.call(self._store.pack, pages, self.tenants)
            job = self._uploads.add(Job(partial(self._store.upload, packed), timeout_s=UPLOAD_S))
            self._tasks.spawn(self._uploaded(self._tasks.submit(job), keys))
        else:
            self._counters["store_skipped_pages"] += len(pages)
            self._unwritten.difference_update(keys)
        for waiting in taken:
            self._backlog_bytes -= waiting.size_bytes
            waiting.pin.close()

    async def _uploaded(self, job: Job[None], keys: list[Key]) -> None:
        try:
            await job.result()
        except OSError as error:
            self.failure = f"cannot write to it: {error.strerror or error}"
            self._failures.count("write to", error)
        await until(lambda: job.done)
        if job.value is None:
            self.failure = ""
        else:
            self._counters["store_skipped_pages"] += len(keys)
        self._unwritten.difference_update(keys)
