"""A host tier's dealings with its disk and with other nodes, when it lacks pages or they do."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import compress
from socket import socket
from typing import TypeVar

from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import ABSENT
from kvtide.core.protocol.host import Fetch, Found, Put
from kvtide_service.actors.host.disk import DiskTier
from kvtide_service.actors.host.local_client import LocalClient
from kvtide_service.net.page_stream import PageStream, check_request, found_check
from kvtide_service.net.stream import Endpoint

log = logging.getLogger(__name__)

T = TypeVar("T")
FETCH_S = 5.0  # for a peer to answer, and for each 64 MiB
SERVE_S = 15.0  # for one who has called us to read, or to ask again
THREADS = 128


class PageFetcher:
    def __init__(self, local_client: LocalClient, disk: DiskTier | None) -> None:
        self._local_client, self._disk, self._tier = local_client, disk, local_client.tier
        self._threads = ThreadPoolExecutor(THREADS, "kvtide-peer")
        self._staging: dict[Key, asyncio.Event] = {}  # by the first page that each lacks

    async def stage(self, keys: list[Key], label: int | None = None, peer: Endpoint | None = None) -> None:
        """Bring what the tier lacks of these pages from the disk, and then from the peer. Failures are only misses."""
        while (lacking := self._lacking(keys)) and (other := self._staging.get(lacking[0])):
            await other.wait()
        if not lacking:
            return
        done = self._staging[lacking[0]] = asyncio.Event()
        try:
            with ExitStack() as holds:
                holds.enter_context(self._local_client.holding(keys))
                if self._disk:
                    await self._disk.load(lacking, label)
                if peer and (rest := self._lacking(lacking)):
                    holds.enter_context(self._local_client.holding(lacking))
                    await self._fetch(peer, rest, label or 0)
        finally:
            del self._staging[lacking[0]]
            done.set()

    async def serve(self, sock: socket) -> None:
        with suppress(OSError):
            pages, first = PageStream(sock, SERVE_S), 0
            while True:
                match await self._run(pages.hear, check_request):
                    case Fetch(keys):
                        await self._give(pages, keys)
                    case Put(keys, sizes, label):
                        stored, first = await self._take(pages, keys, sizes, label, first), first + len(keys)
                        await self._run(pages.say, stored)
                        if stored < len(keys):  # some of its pages may be unread
                            return

    async def _give(self, pages: PageStream, keys: list[Key]) -> None:
        if self._disk and (lacking := self._lacking(keys)):
            with self._local_client.holding(keys):
                await self._disk.load(lacking, None)
        with self._local_client.reading(keys) as held:
            await self._run(pages.say, Found([len(held[key].data) if key in held else 0 for key in keys]))
            await self._run(pages.send, list(held), [page.data for page in held.values()])

    async def _fetch(self, peer: Endpoint, keys: list[Key], label: int) -> None:
        began_ns = time.perf_counter_ns()
        try:
            with ExitStack() as stack:
                pages = await self._run(stack.enter_context, PageStream.to(peer, FETCH_S))
                await self._run(pages.say, Fetch(keys))
                found: Found = await self._run(pages.hear, found_check(keys))
                keys, sizes = list(compress(keys, found.sizes)), list(filter(None, found.sizes))
                stored = await self._take(pages, keys, sizes, label)
        except OSError as error:
            log.warning("cannot fetch from the host tier at %s: %r", peer.address, error)
            self._tier.counters["failed_fetches"] += 1
            return
        self._tier.counters.update(fetched_bytes=sum(sizes[:stored]), fetch_ns=time.perf_counter_ns() - began_ns)

    async def _take(self, pages: PageStream, keys: list[Key], sizes: Sequence[int], label: int, first: int = 0) -> int:
        async def read(piece: slice, slots: list[memoryview | None]) -> list[bool]:
            whole = [False] * len(slots)
            with suppress(OSError):
                whole = await self._run(pages.receive, keys[piece], sizes[piece], slots)
            self._tier.counters["failed_fetches"] += not all(whole)
            return whole

        return await self._local_client.fill(keys, sizes, [label] * len(keys), read, FETCH_S, first)

    def _lacking(self, keys: list[Key]) -> list[Key]:
        return list(compress(keys, (self._tier.pool.find(keys) == ABSENT).tolist()))

    async def _run(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
