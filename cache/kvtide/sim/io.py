"""A simulated disk and network under the real host tier. The world says what they keep of a page."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvtide.core.host.interfaces import Page, StoredPage
from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change, Usage
from kvtide.core.protocol.host import NO_KEY_STATE, KeyState
from kvtide.core.protocol.rank import Purge
from kvtide.sim.world import World


class _Location(NamedTuple):
    offset: int  # in the log of all that has been written
    saved: bytes


class SimDisk:
    """A simulated disk tier, which implements `LowerTier` and survives a restart of the host tier.

    Like `Disk`, it evicts the oldest page, and wants a page in its older half written again when it is used.
    """

    open_failure = write_failure = ""

    def __init__(self, world: World, size_bytes: int) -> None:
        self.key_state = NO_KEY_STATE
        self.counters: Counter[str] = Counter()
        self.busy_until_s = 0.0  # when it will have moved the bytes of all the calls so far
        self._world = world
        self._size_bytes = size_bytes
        self._used_bytes = 0
        self._pages: OrderedDict[Key, StoredPage] = OrderedDict()  # oldest first, each with a `_Location`
        self._changes: list[Change] = []

    def __contains__(self, key: Any) -> bool:
        page = self._pages.get(key)
        return page is not None and 2 * (self.counters["disk_written_bytes"] - page.location.offset) <= self._size_bytes

    def find(self, key: Key) -> StoredPage | None:
        return self._pages.get(key)

    def usage(self) -> Usage:
        return Usage(self._size_bytes - self._used_bytes, self._used_bytes, total=self._size_bytes)

    def take_changes(self, *, everything: bool = False) -> list[Change]:
        changes = self._changes
        self._changes = []
        return [Change(True, list(self._pages))] if everything else changes

    def read(self, pages: Sequence[StoredPage], slots: Sequence[memoryview | None]) -> list[bool]:
        intact = [self._world.restore_page(page.location.saved, slot) for page, slot in zip(pages, slots, strict=True)]
        self._move("disk_read_bytes", sum(len(slot) for slot in slots if slot))
        self._drop([page.key for page, good in zip(pages, intact, strict=True) if not good])
        return intact

    def write(self, pages: Sequence[Page], still_pinned: Callable[[], bool]) -> None:
        if still_pinned():
            for key, label, data in pages:
                self._forget(key)
                location = _Location(self.counters["disk_written_bytes"], self._world.save_page(data))
                self._pages[key] = StoredPage(key, len(data), label, location)
                self._used_bytes += len(data)
                self._move("disk_written_bytes", len(data))
            self._changes.append(Change(True, [page.key for page in pages]))
        while self._used_bytes > self._size_bytes:
            self._drop([next(iter(self._pages))])

    def purge(self, purge: Purge) -> int:
        return self._drop([page.key for page in self._pages.values() if purge.covers(page.label)])

    def save_key_state(self, key_state: KeyState) -> None:
        self.key_state = key_state

    def repair(self) -> None:
        pass

    def _drop(self, keys: list[Key]) -> int:
        self._changes.append(Change(False, keys))
        return sum(map(self._forget, keys))

    def _forget(self, key: Key) -> int:
        """Remove a page if it is there. Returns the bytes that this frees."""
        size_bytes = self._pages.pop(key).size if key in self._pages else 0
        self._used_bytes -= size_bytes
        return size_bytes

    def _move(self, counter: str, size_bytes: int) -> None:
        self.counters[counter] += size_bytes
        start_s = max(self.busy_until_s, self._world.clock.now_s)
        self.busy_until_s = start_s + size_bytes / self._world.cost.disk_bytes_per_s


class SimStream:
    """One end of a `PeerStream`. Where a real one would block it raises BlockingIOError, and is called again later."""

    nixl_bytes = 0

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
        self.other._received.extend(map(self._world.save_page, pages))

    def receive_request(self) -> Any:
        return self._take(1)[0]

    def receive_sizes(self, keys: list[Key]) -> Any:
        return self._take(1)[0].sizes

    def receive_pages(
        self, keys: Sequence[Key], sizes: Sequence[int], slots: Sequence[memoryview | None]
    ) -> list[bool]:
        return [self._world.restore_page(data, slot) for data, slot in zip(self._take(len(keys)), slots, strict=True)]

    def _take(self, count: int) -> list[Any]:
        if self._closed:
            raise ConnectionResetError
        if len(self._received) < count:
            raise BlockingIOError
        return [self._received.popleft() for _ in range(count)]
