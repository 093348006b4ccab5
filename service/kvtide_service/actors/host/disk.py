"""The disk under a host tier. Threads do its I/O, and nothing waits for one beyond a deadline."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import DEAD
from kvtide.core.protocol.host import KeyState
from kvtide.core.protocol.rank import Purge
from kvtide.memory.disk import Disk, Place, runs
from kvtide.memory.segments import MAX_KEY_BYTES
from kvtide.memory.vectors import batches
from kvtide_service.actors.host.local_client import PIECE_BYTES, PIECE_PAGES, LocalClient

log = logging.getLogger(__name__)

T = TypeVar("T")
READERS = 4
DEADLINE_S = 5.0  # for each piece
BACKLOG_SHARE = 4  # pages that wait to be written may hold this part of the host tier. More than that are left out
MAX_CHORES = 1024
REPAIR_S = 1.0


class DiskTier:
    def __init__(self, disk: Disk, local_client: LocalClient, spawn: Callable[..., object]) -> None:
        self.disk, self._local_client, self._spawn = disk, local_client, spawn
        self._counters = local_client.tier.counters
        self._readers = ThreadPoolExecutor(READERS, "kvtide-disk-read")
        self._writer = ThreadPoolExecutor(1, "kvtide-disk-write")
        self._turn = asyncio.Lock()
        self._writing: set[Key] = set()
        self._backlog_bytes = self._chores = 0
        self._reads = 0  # under way
        self._reads_stuck = self._writes_stuck = False
        local_client.tier.on_disk = disk

    @property
    def failure(self) -> str:
        """Why the disk does not work, while it does not."""
        if self._reads_stuck or self._writes_stuck:
            return f"a {'read' if self._reads_stuck else 'write'} has taken over {DEADLINE_S:g} s, and has not ended"
        return self.disk.folder_failure or self.disk.write_failure

    async def watch(self, flush: Callable[[], None]) -> None:
        """Have the folder repaired, even while it is idle, and log each time that the disk fails or works again."""
        logged = ""
        repairing = self._in_writer(self._repair)
        while True:
            _, late = await asyncio.wait([repairing], timeout=DEADLINE_S)
            self._writes_stuck |= bool(late)
            if (failure := self.failure) != logged:
                if failure:
                    log.error("the disk tier has failed: %s", failure)
                else:
                    log.info("the disk tier works again")
                logged = failure
            flush()
            await asyncio.sleep(REPAIR_S)
            if repairing.done():
                repairing = self._in_writer(self._repair)

    def store(self, keys: list[Key]) -> None:
        """Hold these pages at once, and write them in the background."""
        tier, keys = (
            self._local_client.tier,
            [key for key in keys if key not in self._writing and len(key) <= MAX_KEY_BYTES],
        )
        if (
            self._writes_stuck
            or self.disk.folder_failure
            or self._backlog_bytes > tier.state().host.total // BACKLOG_SHARE
        ):
            self._counters["disk_skipped_pages"] += len(keys)
        elif keys:
            self._writing.update(keys)
            sizes, hold = tier.pool.sizes[tier.pool.find(keys)].tolist(), ExitStack()
            self._backlog_bytes += sum(sizes)
            hold.enter_context(self._local_client.holding(keys))
            self._spawn(self._write(keys, sizes, hold))

    async def load(self, keys: list[Key], label: int | None) -> None:
        """Bring those of these pages that the disk has into the host tier, under this label or their own."""
        places = list(filter(None, map(self.disk.find, keys)))
        if self._reads_stuck or not places:
            return
        rows = [place.row for place in places]
        labels = [row.label if label is None else label for row in rows]
        try:
            keys, sizes = [row.key for row in rows], [row.size for row in rows]
            await self._local_client.fill(keys, sizes, labels, partial(self._read, places), DEADLINE_S)
        except TimeoutError:
            self._reads_stuck = self._reads > 0
            self._failed("a read has taken over %g s, so the disk is skipped until it ends", DEADLINE_S)

    async def remember(self, key_state: KeyState) -> bool:
        return await self._chore(self.disk.remember, key_state) is not False

    async def purge(self, purge: Purge) -> int:
        return await self._chore(self.disk.purge, purge) or 0

    def _repair(self) -> None:
        with suppress(OSError):  # the disk keeps the cause
            self.disk.repair()

    async def _read(self, places: list[Place], piece: slice, slots: list[memoryview | None]) -> list[bool]:
        wanted = [(at, place, slot) for at, (place, slot) in enumerate(zip(places[piece], slots, strict=True)) if slot]
        whole, loop = [True] * len(slots), asyncio.get_running_loop()

        async def read(run: list[int]) -> None:
            indices, some, views = zip(*(wanted[at] for at in run), strict=True)
            results = await loop.run_in_executor(self._readers, self.disk.read, some, views)
            for index, result in zip(indices, results, strict=True):
                whole[index] = result

        self._reads += 1
        await asyncio.gather(*map(read, runs([place for _, place, _ in wanted])))
        self._reads -= 1
        self._reads_stuck &= self._reads > 0
        return whole

    async def _write(self, keys: list[Key], sizes: list[int], hold: ExitStack) -> None:
        """The thread gets one piece at a time, so that a memo or a purge waits for no more than that."""
        with hold:
            async with self._turn:
                for piece in batches(sizes, PIECE_BYTES, PIECE_PAGES):
                    if self._writes_stuck:
                        self._counters["disk_skipped_pages"] += len(keys[piece])
                    else:
                        await self._write_piece(keys[piece])
            self._backlog_bytes -= sum(sizes)
            self._writing.difference_update(keys)

    async def _write_piece(self, keys: list[Key]) -> None:
        with self._local_client.reading(keys) as pages:
            held, live = True, [page for page in pages.values() if page.label != DEAD]
            _, late = await asyncio.wait([self._in_writer(self.disk.write, live, lambda: held)], timeout=DEADLINE_S)
            held = False
        if late:
            self._writes_stuck = self._chores > 0
            self._failed("a write has taken over %g s, so the disk is skipped until it ends", DEADLINE_S)

    async def _chore(self, work: Callable[[T], int | None], argument: T) -> int | None:
        """False if it fails, or takes too long."""
        if self._chores < MAX_CHORES:
            with suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.shield(self._in_writer(work, argument)), DEADLINE_S)
        return False

    def _in_writer(self, work: Callable[..., int | None], *arguments: object) -> "asyncio.Task[int | None]":
        started = asyncio.get_running_loop().run_in_executor(self._writer, work, *arguments)
        self._chores += 1

        async def finish() -> int | None:
            try:
                return await started
            except OSError as error:
                self._failed("cannot write to the disk: %s", error.strerror)
                return False
            finally:
                self._chores -= 1
                self._writes_stuck &= self._chores > 0

        return asyncio.create_task(finish())

    def _failed(self, message: str, *arguments: object) -> None:
        self._counters["disk_errors"] += 1
        if self._counters["disk_errors"].bit_count() == 1:  # ever more seldom, as a full disk fails again and again
            log.warning(message, *arguments)
