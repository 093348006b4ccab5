"""Another node's host tier, as a source of pages."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from kvtide.core.host.interfaces import PeerStream, StoredPage
from kvtide.core.host.tasks import Job, Tasks
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import Fetch

FETCH_S = 5.0  # for a peer to answer, and for each piece


class PeerSource:
    """A `PageSource` for one load, over a connection of its own. `dial` blocks."""

    def __init__(self, dial: Callable[[], PeerStream], tasks: Tasks, counters: Counter[str]) -> None:
        self._dial = dial
        self._tasks = tasks
        self._counters = counters
        self._stream: PeerStream | None = None

    async def find(self, keys: list[Key]) -> list[StoredPage]:
        stream = self._stream = await self._tasks.call(self._dial)
        await self._tasks.call(stream.send_message, Fetch(keys))
        sizes = await self._tasks.call(stream.receive_sizes, keys)
        return [StoredPage(key, size, 0) for key, size in zip(keys, sizes, strict=True) if size]

    def read_job(self, pages: Sequence[StoredPage], slots: list[memoryview | None]) -> Job[list[bool]]:
        assert self._stream
        return receive_job(self._stream, pages, slots)

    def load_ended(self, loaded: Sequence[StoredPage], error: OSError | None) -> None:
        if error:
            self._tasks.log("warning", f"cannot fetch from another node's host tier: {error!r}")
            self._counters["failed_fetches"] += 1
        if self._stream:
            if not error:
                self._counters.update(fetched_bytes=sum(page.size for page in loaded), fetch_ns=self._stream.age_ns())
                self._counters.update(nixl_fetched_bytes=self._stream.nixl_bytes)
            self._tasks.submit(Job(self._stream.close))


def receive_job(stream: PeerStream, pages: Sequence[StoredPage], slots: list[memoryview | None]) -> Job[list[bool]]:
    keys = [page.key for page in pages]
    return Job(partial(stream.receive_pages, keys, [page.size for page in pages], slots), timeout_s=FETCH_S)
