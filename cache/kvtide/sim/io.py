"""A simulated disk and network under the real host tier. Both carry real bytes, and sometimes damage a page."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

from kvtide.core.host.interfaces import Page, StoredPage
from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change, Usage
from kvtide.core.protocol.host import NO_KEY_STATE, KeyState
from kvtide.core.protocol.rank import Purge
from kvtide.engines.checking import POISON
from kvtide.sim.world import World

SPOILS = 0.05  # the chance that a page is damaged when it is read or received


def _copy(world: World, data: bytes, slot: memoryview | None) -> bool:
    intact = world.random.random() >= SPOILS
    if slot:
        slot[:] = data if intact else bytes([POISON]) * len(data)
    return intact


class SimDisk:
    """A `LowerTier`. It outlives its node's host tiers."""

    open_failure = write_failure = ""

    def __init__(self, world: World, size_bytes: int) -> None:
        self.key_state = NO_KEY_STATE
        self.counters: Counter[str] = Counter()
        self._world = world
        self._size_bytes = size_bytes
        self._pages: dict[Key, StoredPage] = {}  # oldest first. A page's location is its bytes
        self._changes: list[Change] = []

    def __contains__(self, key: Any) -> bool:
        return key in self._pages

    def find(self, key: Key) -> StoredPage | None:
        return self._pages.get(key)

    def usage(self) -> Usage:
        used = sum(page.size for page in self._pages.values())
        return Usage(self._size_bytes - used, used, total=self._size_bytes)

    def take_changes(self, *, everything: bool = False) -> list[Change]:
        changes, self._changes = self._changes, []
        return [Change(True, list(self._pages))] if everything else changes

    def read(self, pages: Sequence[StoredPage], slots: Sequence[memoryview | None]) -> list[bool]:
        intact = [_copy(self._world, page.location, slot) for page, slot in zip(pages, slots, strict=True)]
        self.counters["disk_read_bytes"] += sum(len(slot) for slot in slots if slot)
        self._drop([page.key for page, good in zip(pages, intact, strict=True) if not good])
        return intact

    def write(self, pages: Sequence[Page], still_pinned: Callable[[], bool]) -> None:
        if still_pinned():
            self._pages |= {key: StoredPage(key, len(data), label, bytes(data)) for key, label, data in pages}
            self._changes.append(Change(True, [page.key for page in pages]))
        while self.usage().free < 0:
            self._drop([next(iter(self._pages))])

    def purge(self, purge: Purge) -> int:
        return self._drop([page.key for page in self._pages.values() if purge.covers(page.label)])

    def save_key_state(self, key_state: KeyState) -> None:
        self.key_state = key_state

    def repair(self) -> None:
        pass

    def _drop(self, keys: list[Key]) -> int:
        self._changes.append(Change(False, keys))
        return sum(self._pages.pop(key).size for key in keys if key in self._pages)


class SimStream:
    """One end of a `PeerStream`. Where a real one would block it raises BlockingIOError, and is called again later."""

    def __init__(self, world: World, other: "SimStream | None" = None) -> None:
        self.other: SimStream = other or SimStream(world, self)
        self._world = world
        self._closed = False
        self._received: deque[Any] = deque()

    def age_ns(self) -> int:
        return 0

    def close(self) -> None:
        self._closed = self.other._closed = True

    def send_message(self, message: object) -> None:
        self.other._received.append(message)

    def send_pages(self, keys: Sequence[Key], pages: Sequence[memoryview]) -> None:
        self.other._received.extend(map(bytes, pages))

    def receive_request(self) -> Any:
        return self._take(1)[0]

    def receive_sizes(self, keys: list[Key]) -> Any:
        return self._take(1)[0].sizes

    def receive_pages(
        self, keys: Sequence[Key], sizes: Sequence[int], slots: Sequence[memoryview | None]
    ) -> list[bool]:
        return [_copy(self._world, data, slot) for data, slot in zip(self._take(len(keys)), slots, strict=True)]

    def _take(self, count: int) -> list[Any]:
        if self._closed:
            raise ConnectionResetError
        if len(self._received) < count:
            raise BlockingIOError
        return [self._received.popleft() for _ in range(count)]
