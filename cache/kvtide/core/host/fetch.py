"""Bringing missing pages into a host tier from its sources, and serving pages to peers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kvtide.core.host.arena_io import ArenaIO
from kvtide.core.host.interfaces import PeerStream, StoredPage
from kvtide.core.host.peer import PeerSource, receive_job
from kvtide.core.host.source import PageSource
from kvtide.core.host.tasks import Job, Tasks, until
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import Fetch, Found, Put


class PageFetcher:
    """Loads pages into the host tier. `local` are the node's own sources, and only those are read to serve a peer."""

    def __init__(
        self, arena: ArenaIO, local: Sequence[PageSource], dial: Callable[[Any], PeerStream] | None, tasks: Tasks
    ) -> None:
        self._arena = arena
        self._local = local
        self._dial = dial
        self._tasks = tasks
        self._staging: set[Key] = set()  # the first missing page of each `stage` under way

    async def stage(
        self,
        keys: list[Key],
        label: int | None = None,
        peer: object = None,
        store: PageSource | None = None,
        *,
        private: bool = False,
    ) -> None:
        """Load the pages that the host tier lacks: from the local sources, then the peer, and then the store.

        They get this label, or else the one that their source has for them. A failure is a miss.
        """
        while (missing := self._arena.missing(keys)) and missing[0] in self._staging:
            await until(lambda: missing[0] not in self._staging)
        if not missing:
            return
        sources = list(self._local)
        if peer and self._dial:
            sources.append(PeerSource(partial(self._dial, peer), self._tasks, self._arena.slots.counters))
        if store:
            sources.append(store)
        self._staging.add(missing[0])
        await self._load(sources, keys, label, private=private)
        self._staging.remove(missing[0])

    async def serve(self, stream: PeerStream) -> None:
        """Answer a peer's requests until it hangs up or fails."""
        received = 0
        with suppress(OSError):
            while True:
                match await self._tasks.call(stream.receive_request):
                    case Fetch(keys):
                        await self._send(stream, keys)
                    case Put(keys, sizes, label):
                        pages = [StoredPage(key, size, label) for key, size in zip(keys, sizes, strict=True)]
                        stored = await self._arena.fill(pages, partial(receive_job, stream), received)
                        received += len(keys)
                        await self._tasks.call(stream.send_message, stored)
                        if stored < len(keys):  # some of its pages may be unread
                            break
        self._tasks.submit(Job(stream.close))

    async def _load(
        self, sources: Sequence[PageSource], keys: list[Key], label: int | None, *, private: bool = False
    ) -> None:
        """Read from each source in turn what the earlier ones have left missing."""
        for source in sources:
            if not (missing := self._arena.missing(keys)):
                return
            with self._arena.pinned(keys):
                try:
                    pages = await source.find(missing)
                    stored = await self._arena.fill(pages, source.read_job, label=label, private=private)
                except OSError as error:
                    source.load_ended([], error)
                else:
                    source.load_ended(pages[:stored], None)

    async def _send(self, stream: PeerStream, keys: list[Key]) -> None:
        await self._load(self._local, keys, None)
        with self._arena.pinned(keys):
            data = {page.key: page.data for page in self._arena.pages(keys)}
            await self._tasks.call(stream.send_message, Found([len(data.get(key, b"")) for key in keys]))
            await self._tasks.call(stream.send_pages, list(data), list(data.values()))
