"""Bringing missing pages into a host tier from its lower tiers and its peers, and serving pages to peers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from kvtide.core.host.arena_io import ArenaIO
from kvtide.core.host.interfaces import PeerStream, StoredPage
from kvtide.core.host.lower import LowerTierManager
from kvtide.core.host.tasks import Job, Tasks, until
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import Fetch, Found, Put

T = TypeVar("T")
FETCH_S = 5.0  # for a peer to answer, and for each piece


class PageFetcher:
    def __init__(
        self, arena: ArenaIO, lower: Sequence[LowerTierManager], dial: Callable[[Any], PeerStream] | None, tasks: Tasks
    ) -> None:
        self._arena = arena
        self._lower = lower
        self._dial = dial
        self._tasks = tasks
        self._counters = arena.slots.counters
        self._staging: set[Key] = set()  # the first missing page of each `stage` under way

    async def stage(self, keys: list[Key], label: int | None = None, peer: object = None) -> None:
        """Bring the missing ones of these pages from the lower tiers, and then from the peer. A failure is a miss."""
        while (missing := self._arena.missing(keys)) and missing[0] in self._staging:
            await until(lambda: missing[0] not in self._staging)
        if not missing:
            return
        self._staging.add(missing[0])
        await self._load(keys, label)
        if peer and self._dial and (rest := self._arena.missing(missing)):
            with self._arena.pinned(keys):
                try:
                    await self._fetch(await self._call(self._dial, peer), rest, label or 0)
                except OSError as error:
                    self._tasks.log("warning", f"cannot fetch from another node's host tier: {error!r}")
                    self._counters["failed_fetches"] += 1
        self._staging.remove(missing[0])

    async def serve(self, stream: PeerStream) -> None:
        """Answer a peer's requests until it hangs up or fails."""
        received = 0
        with suppress(OSError):
            while True:
                match await self._call(stream.receive_request):
                    case Fetch(keys):
                        await self._send(stream, keys)
                    case Put(keys, sizes, label):
                        pages = [StoredPage(key, size, label) for key, size in zip(keys, sizes, strict=True)]
                        stored = await self._arena.fill(pages, partial(_receive_job, stream), received)
                        received += len(keys)
                        await self._call(stream.send_message, stored)
                        if stored < len(keys):  # some of its pages may be unread
                            break
        self._tasks.submit(Job(stream.close))

    async def _load(self, keys: list[Key], label: int | None) -> None:
        for lower in self._lower:
            if missing := self._arena.missing(keys):
                with self._arena.pinned(keys):
                    await lower.load(missing, label)

    async def _send(self, stream: PeerStream, keys: list[Key]) -> None:
        await self._load(keys, None)
        with self._arena.pinned(keys):
            data = {page.key: page.data for page in self._arena.pages(keys)}
            await self._call(stream.send_message, Found([len(data.get(key, b"")) for key in keys]))
            await self._call(stream.send_pages, list(data), list(data.values()))

    async def _fetch(self, stream: PeerStream, keys: list[Key], label: int) -> None:
        try:
            await self._call(stream.send_message, Fetch(keys))
            sizes = await self._call(stream.receive_sizes, keys)
            pages = [StoredPage(key, size, label) for key, size in zip(keys, sizes, strict=True) if size]
            stored = await self._arena.fill(pages, partial(_receive_job, stream))
            self._counters.update(fetched_bytes=sum(page.size for page in pages[:stored]), fetch_ns=stream.age_ns())
        finally:
            self._tasks.submit(Job(stream.close))

    async def _call(self, call: Callable[..., T], *arguments: object) -> T:
        return await self._tasks.submit(Job(partial(call, *arguments))).result()


def _receive_job(stream: PeerStream, pages: Sequence[StoredPage], slots: list[memoryview | None]) -> Job[list[bool]]:
    keys = [page.key for page in pages]
    return Job(partial(stream.receive_pages, keys, [page.size for page in pages], slots), timeout_s=FETCH_S)
