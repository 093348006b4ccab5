"""A host tier's use of the store: keeping up with what it has, and loading from it when that beats recomputing."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from kvtide.core.host.arena_io import ArenaIO
from kvtide.core.host.failures import FailureLog
from kvtide.core.host.fetch import PageFetcher
from kvtide.core.host.interfaces import Store, StoredPage
from kvtide.core.host.store_writer import StoreWriter
from kvtide.core.host.tasks import Job, OpenJobs, Tasks, until
from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.epochs import EVERYTHING
from kvtide.core.protocol.host import NO_KEY_STATE, KeyState
from kvtide.core.protocol.store import SERIAL_STEP, STORE_COUNTERS, StoreLease, StoreState

REFRESH_S = 1.5  # at least, between listings of the store's new objects
LIST_S = 10.0
READ_S = 5.0  # for each piece
RETRY_EVERY = 16  # one in so many loads that seem too slow is made in the background, to keep the estimate fresh


class StoreManager:
    """The `PageSource` for the store. It also keeps the store's catalog fresh.

    `broadcast` sends a KeyState to the engines behind connectors. Engines go on serving while the coordinator is away,
    and would then miss other services' invalidations. So they get the coordinator's KeyState only while its StoreLease
    lasts. After that they get a KeyState whose keys match no cached page.
    """

    def __init__(self, store: Store, arena: ArenaIO, tasks: Tasks, broadcast: Callable[[KeyState], None]) -> None:
        self._failures = FailureLog("the store", "store_errors", arena.slots.counters, tasks)
        self.writer = StoreWriter(store, arena, tasks, self._failures)
        self.engine_key_state = NO_KEY_STATE
        self._store = store
        self._arena = arena
        self._tasks = tasks
        self._broadcast = broadcast
        self._counters = arena.slots.counters
        self._fetcher = PageFetcher(arena, [], None, tasks)  # its own, so that no disk load waits for the store
        self._key_state = NO_KEY_STATE
        self._lease = StoreLease(0, shared=False, leads=False)
        self._lease_ends_s = -math.inf
        self._has_reported = False  # whether the coordinator has been told of every key since this tier began to lead
        self._loaded: list[Key] = []
        self._reads = OpenJobs()
        self._too_slow = 0
        self._listed = False
        self._list_failure = ""
        self._refresh_at_s = math.inf
        tasks.spawn(self._refresh())

    @property
    def failure(self) -> str:
        return self._read_failure or self.writer.failure

    def counters(self) -> dict[str, int]:
        return {name: self._counters[name] + self._store.counters[name] for name in STORE_COUNTERS}

    def state(self) -> StoreState:
        pages, size_bytes = self._store.usage()
        return StoreState(pages, size_bytes, self.writer.unwritten, self._listed, self._lease.leads, self.failure)

    def take_report(self) -> tuple[list[Change], list[Key]]:
        """Return the changes to the store's keys if this tier leads, and the pages that it has loaded."""
        changes = self._store.take_changes(everything=self._lease.leads and not self._has_reported)
        self._has_reported = self._lease.leads
        loaded, self._loaded = self._loaded, []
        return changes if self._lease.leads else [], loaded

    def coordinator_changed(self) -> None:
        self._lease = self._lease._replace(leads=False)
        self._has_reported = False

    def key_state_changed(self, key_state: KeyState) -> None:
        self._key_state = key_state
        self.writer.tenants = key_state.tenants
        self._follow_lease()

    def leased(self, lease: StoreLease) -> None:
        self._has_reported &= lease.leads
        self._lease = lease if lease.valid_s else self._lease._replace(leads=lease.leads)
        if lease.valid_s:
            self._lease_ends_s = self._store.monotonic_s() + lease.valid_s
        self._follow_lease()

    def check(self) -> None:
        """Check the lease, list the store if that is due, and log its failures. Call it about once a second."""
        self._follow_lease()
        if self._store.monotonic_s() >= self._refresh_at_s:
            self._refresh_at_s = math.inf
            self._tasks.spawn(self._refresh())
        self._failures.update(self.failure)

    async def load(self, keys: list[Key], label: int | None, recompute_s: float, wait_s: float = math.inf) -> None:
        """Load those of these pages that the host tier lacks, if that should be faster than recomputing them.

        `recompute_s` is the time to recompute all of the pages. This returns when recomputing would have ended, or
        after `wait_s`, at the latest. The load then goes on in the background.
        """
        if not (self._lease.shared and recompute_s > 0 and wait_s > 0):
            return
        if not (pages := await self.find(self._arena.missing(keys))):
            return
        load_s = self._store.estimate_s(sum(page.size for page in pages))
        recompute_s = math.inf if load_s is None else recompute_s * len(pages) / len(keys)
        if not self._read_failure and (load_s or 0) < recompute_s:
            await self._load_within(keys, label, min(wait_s, recompute_s))
        elif not self._read_failure:
            self._too_slow += 1
            if self._too_slow % RETRY_EVERY == 0:
                self._tasks.spawn(self._fetcher.stage(keys, label, store=self))
        self._counters["store_missed_pages"] += len(self._arena.missing([page.key for page in pages]))

    async def find(self, keys: list[Key]) -> list[StoredPage]:
        return self._store.find(keys, self._key_state.tenants)

    def read_job(self, pages: Sequence[StoredPage], slots: list[memoryview | None]) -> Job[list[bool]]:
        job = self._reads.add(Job(partial(self._store.read, pages, slots), timeout_s=READ_S))
        self._tasks.spawn(self._count_read(job, [page for page, slot in zip(pages, slots, strict=True) if slot]))
        return job

    def load_ended(self, loaded: Sequence[StoredPage], error: OSError | None) -> None:
        """Do nothing. `_count_read` counts each piece, since a request may use only some of the pieces."""

    @property
    def _read_failure(self) -> str:
        if self._reads.is_stuck:
            return f"a read has taken over {READ_S:g} s, and has not ended"
        return self._list_failure

    async def _load_within(self, keys: list[Key], label: int | None, wait_s: float) -> None:
        ended = False

        async def stage() -> None:
            nonlocal ended
            await self._fetcher.stage(keys, label, store=self)
            ended = True

        self._tasks.spawn(stage())
        timer = self._tasks.timer(wait_s) if wait_s < math.inf else None
        await until(lambda: ended or (timer and timer.done))

    async def _count_read(self, job: Job[list[bool]], pages: list[StoredPage]) -> None:
        try:
            if all(await job.result()):
                self._counters["store_loaded_pages"] += len(pages)
                self._loaded += [page.key for page in pages]
        except OSError as error:
            self._failures.count("read from", error)

    async def _refresh(self) -> None:
        more = True
        while more:
            job = self._tasks.submit(Job(partial(self._store.refresh, deletes=self._lease.leads), timeout_s=LIST_S))
            try:
                more = await job.result()
                self._list_failure = ""
            except OSError as error:
                more = False
                self._list_failure = f"cannot list it, or delete what has expired: {error.strerror or error}"
                self._counters["store_errors"] += 1
            self._listed = True
            await until(lambda: job.done)  # noqa: B023
        self._refresh_at_s = self._store.monotonic_s() + REFRESH_S

    def _follow_lease(self) -> None:
        key_state = self.engine_key_state
        if self._store.monotonic_s() < self._lease_ends_s:
            key_state = self._key_state
        elif key_state.version > 0:
            self._tasks.log(
                "warning", "the engines get no cache hits until the coordinator has read the store's invalidations"
            )
            self._lease = self._lease._replace(shared=False)
            key_state = _with_private_epoch(key_state, int(self._store.wall_s() * 1e9))
        if key_state is not self.engine_key_state:
            self.engine_key_state = key_state
            self._broadcast(key_state)


def _with_private_epoch(key_state: KeyState, now_ns: int) -> KeyState:
    """Return a KeyState whose roots are all new. Its version is negative, which no coordinator's is."""
    rows = key_state.epochs.reshape(-1, 3).copy()
    rows[rows[:, 0] == EVERYTHING, 2] = max(now_ns, int(np.max(rows[:, 2])) + SERIAL_STEP // 2)
    return key_state._replace(version=-key_state.version, epochs=rows.ravel())
