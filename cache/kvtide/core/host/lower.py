"""Storing to and loading from one tier below the host tier, so that nothing waits for it beyond a deadline."""

import errno
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from kvtide.core.host.arena_io import PIECE_BYTES, PIECE_PAGES, ArenaIO
from kvtide.core.host.batches import batches
from kvtide.core.host.failures import FailureLog
from kvtide.core.host.interfaces import LowerTier, StoredPage
from kvtide.core.host.tasks import Job, OpenJobs, Tasks, until
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import DEAD
from kvtide.core.protocol.host import KeyState
from kvtide.core.protocol.rank import Outcome, Purge

T = TypeVar("T")
DEADLINE_S = 5.0  # for each job
BACKLOG_SHARE = 4  # pages that wait to be written may pin 1/4 of the host tier. Further ones are skipped
MAX_WRITES = 1024  # jobs that may wait in the queue. Further ones fail at once


class LowerTierManager:
    """Writes to a lower tier, and is the `PageSource` for reading from it."""

    def __init__(self, tier: LowerTier, arena: ArenaIO, tasks: Tasks) -> None:
        self._tier = tier
        self._arena = arena
        self._tasks = tasks
        self._counters = arena.slots.counters
        self._backlog: deque[tuple[list[Key], list[int], ExitStack]] = deque()  # pages to write, their sizes and pin
        self._backlog_keys: set[Key] = set()
        self._backlog_bytes = 0
        self._reads = OpenJobs()
        self._writes = OpenJobs()  # including purges, saves and repairs
        self._save: Job[None] | None = None  # of the latest KeyState
        self._unreported = Counter[tuple[int, int]]()  # bytes that ranks' purges have freed, by mask and bits
        self._repair = self._submit_write(tier.repair)
        self._failures = FailureLog("the disk tier", "disk_errors", self._counters, tasks)
        tasks.spawn(self._write_backlog())

    @property
    def failure(self) -> str:
        """Why the tier does not work, or an empty string if it does."""
        for kind, jobs in ("read", self._reads), ("write", self._writes):
            if jobs.is_stuck:
                return f"a {kind} has taken over {DEADLINE_S:g} s, and has not ended"
        return self._tier.open_failure or self._tier.write_failure

    def check(self) -> None:
        """Have the tier repaired even while it is idle, and log each time that it fails or works again."""
        if self._repair.done:
            self._repair = self._submit_write(self._tier.repair)
        self._failures.update(self.failure)

    def store(self, keys: list[Key]) -> None:
        """Pin those of these pages that the tier lacks, and write them in the background."""
        slots = self._arena.slots
        keys = [key for key in keys if key not in self._tier and key not in self._backlog_keys]
        if not keys:
            return
        if self._writes.is_stuck or self._tier.open_failure or self._backlog_bytes > slots.total_bytes // BACKLOG_SHARE:
            self._counters["disk_skipped_pages"] += len(keys)
            return
        sizes = slots.pool.sizes[slots.pool.find(keys)].tolist()
        pin = ExitStack()
        pin.enter_context(self._arena.pinned(keys))
        self._backlog.append((keys, sizes, pin))
        self._backlog_keys.update(keys)
        self._backlog_bytes += sum(sizes)

    async def find(self, keys: list[Key]) -> list[StoredPage]:
        return [] if self._reads.is_stuck else [page for page in map(self._tier.find, keys) if page]

    def read_job(self, pages: Sequence[StoredPage], slots: list[memoryview | None]) -> Job[list[bool]]:
        return self._reads.add(Job(partial(self._tier.read, pages, slots), timeout_s=DEADLINE_S))

    def load_ended(self, loaded: Sequence[StoredPage], error: OSError | None) -> None:
        if isinstance(error, TimeoutError):  # the tier itself counts its damaged pages
            self._failures.count("read from", error)

    def save_key_state(self, key_state: KeyState) -> None:
        self._save = self._submit_write(partial(self._tier.save_key_state, key_state))
        self._tasks.spawn(self._written(self._save))

    async def purge(self, purge: Purge) -> None:
        """Purge the tier, and keep the count of what that frees for `purge_and_report`."""
        if freed_bytes := await self._written(self._submit_write(partial(self._tier.purge, purge))):
            self._unreported[purge.mask, purge.bits] += freed_bytes

    async def purge_and_report(self, purge: Purge) -> Outcome:
        """Purge the tier for the coordinator. The ranks pass the same purge on, and one of them may have been first.

        The outcome also says whether the KeyState that came before the purge has been saved.
        """
        save = self._save
        await self.purge(purge)
        saved = save is not None and save.done and not isinstance(save.value, Exception)
        return Outcome(purge.handle, disk_bytes=self._unreported.pop((purge.mask, purge.bits), 0), recorded=saved)

    async def _write_backlog(self) -> None:
        """Write one piece at a time, so that a save or a purge waits for no more than that."""
        while True:
            await until(lambda: self._backlog)
            keys, sizes, pin = self._backlog.popleft()
            for piece in batches(sizes, PIECE_BYTES, PIECE_PAGES):
                if self._writes.is_stuck:
                    self._counters["disk_skipped_pages"] += len(keys[piece])
                else:
                    await self._write(keys[piece])
            self._backlog_keys.difference_update(keys)
            self._backlog_bytes -= sum(sizes)
            pin.close()

    async def _write(self, keys: list[Key]) -> None:
        with self._arena.pinned(keys):
            pages = [page for page in self._arena.pages(keys) if page.label != DEAD]
            job: Job[None] = self._submit_write(lambda: self._tier.write(pages, lambda: not job.late))
            await self._written(job)

    def _submit_write(self, call: Callable[[], T]) -> Job[T]:
        job = Job(call, lane=self._tier, timeout_s=DEADLINE_S)
        if len(self._writes) < MAX_WRITES:
            self._writes.add(self._tasks.submit(job))
        else:
            job.value = OSError(errno.EBUSY, f"its queue is full, with {MAX_WRITES:,} writes waiting")
            job.done = True
        return job

    async def _written(self, job: Job[T]) -> T | None:
        try:
            return await job.result()
        except OSError as error:
            self._failures.count("write to", error)
            return None
