"""Which pages the store has, and where. It is kept in memory, so that no request waits for a listing."""

import heapq
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change
from kvtide.memory.store.bucket import Bucket
from kvtide.memory.store.objects import FOLDER_S, PAGES, Header, Name, first_name_at, folder_at

MAX_PAGES = 1 << 21  # beyond this many, at about 300 bytes each, those that expire first are left out
OBJECT_PAGES = 4  # an object's own memory, counted as so many pages
MAX_UNREAD = 1 << 18  # objects whose headers wait to be read
SKEW_S = 60.0  # for a writer's clock to be wrong, and its upload to end
SWEEP_S = 600.0  # between listings of the whole store
RELIST_S = 2.0  # between listings of the new objects, while the catalog is working through a backlog
NAMES_AT_A_TIME = 4096
HEADERS_AT_A_TIME = 512

# Calls a function for each item, side by side.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class Catalog:
    """One thread at a time may `refresh`. Any number may call the other methods meanwhile."""

    def __init__(self, bucket: Bucket, ttl_s: float, counters: Counter[str], run_all: Map) -> None:
        self.size_bytes = 0
        self._bucket = bucket
        self._counters = counters
        self._run_all = run_all
        self._sweep_s = min(SWEEP_S, ttl_s / 2)
        self._index: dict[Key, tuple[Header, int]] = {}  # with the row. Of two objects, the one that expires later
        self._objects: dict[Name, Header] = {}  # a damaged one has no pages, and stays so that it is not read again
        self._by_expiry: list[Name] = []  # a heap, with stale items
        self._rows = 0
        self._changes: list[Change] = []
        self._lock = threading.Lock()  # guards the five fields above
        self._unread: dict[Name, None] = {}  # objects whose headers are yet to be read, newest last
        self._dropped_s = 0.0  # objects that expire by then are left out, for lack of room
        self._listed_s = bucket.wall_s()
        self._sweep: Iterator[str] | None = None  # the listing of the whole store, while one is under way
        self._unlisted: set[Name] = set()  # known objects that this listing has not reached
        self._sweep_at_s = 0.0

    def __len__(self) -> int:
        return len(self._index)

    def find(self, key: Key) -> tuple[Header, int] | None:
        return self._index.get(key)

    def take_changes(self, *, everything: bool = False) -> list[Change]:
        with self._lock:
            changes, self._changes = [Change(True, list(self._index))] if everything else self._changes, []
        return changes

    def add(self, header: Header) -> None:
        with self._lock:
            if header.name in self._objects:
                return
            self._objects[header.name] = header
            heapq.heappush(self._by_expiry, header.name)
            self._rows += len(header.keys) + OBJECT_PAGES
            self.size_bytes += header.offsets[-1] if header.keys else 0
            if new := [key for key in header.keys if key not in self._index]:
                self._changes.append(Change(True, new))
            for row, key in enumerate(header.keys):
                if (known := self._index.get(key)) is None or known[0].name < header.name:
                    self._index[key] = header, row
            while self._rows > MAX_PAGES:
                self._dropped_s = max(self._dropped_s, self._by_expiry[0].expires_s)
                self._drop(heapq.heappop(self._by_expiry))

    def damaged(self, name: Name) -> None:
        """Forget an object's pages, so that they are written again when they are next used."""
        with self._lock:
            if name in self._objects and not self._objects[name].keys:
                return
            self._drop(name)
            self._counters["store_bad_objects"] += 1
        self.add(Header(name))

    def refresh(self, *, deletes: bool) -> bool:
        """Catch up with other writers, and with `deletes` delete expired objects. Returns whether more is left to do.

        New objects are found by their names, which begin with the time. A sweep finds whatever that misses.
        """
        now_s = self._bucket.wall_s()
        with self._lock:
            while self._by_expiry and self._by_expiry[0].expires_s <= now_s:
                self._drop(heapq.heappop(self._by_expiry))
        if not (self._is_behind and 0 <= now_s - self._listed_s < RELIST_S):
            self._list_new(now_s)
        expired = self._go_on_sweeping(now_s)
        newest = list(islice(reversed(self._unread), HEADERS_AT_A_TIME))
        for header in self._run_all(self._read_header, [name for name in newest if self._is_wanted(name, now_s)]):
            self.add(header)
        for _ in newest:
            self._unread.popitem()
        if deletes:
            self._counters["store_expired_objects"] += len(list(self._run_all(self._bucket.delete, expired)))
        return self._is_behind

    @property
    def _is_behind(self) -> bool:
        return bool(self._unread or self._sweep)

    def _list_new(self, now_s: float) -> None:
        since_s = max(min(self._listed_s, now_s), now_s - SWEEP_S) - SKEW_S
        for time_s in range(int(since_s - since_s % FOLDER_S), int(now_s + SKEW_S) + 1, FOLDER_S):
            after = first_name_at(since_s) if time_s < since_s else None
            self._note(self._bucket.names(folder_at(time_s), after), now_s)
        self._listed_s = now_s

    def _go_on_sweeping(self, now_s: float) -> list[str]:
        """List some more of the whole store, if that is due. Returns the objects that may be deleted."""
        sweep, self._sweep = self._sweep, None  # if the listing fails, it begins again
        if sweep is None:
            if self._bucket.monotonic_s() < self._sweep_at_s:
                return []
            with self._lock:
                self._unlisted = set(self._objects)
            sweep = self._bucket.names(PAGES)
        texts = list(islice(sweep, NAMES_AT_A_TIME))
        names = self._note(texts, now_s)
        self._unlisted.difference_update(names)
        if len(texts) == NAMES_AT_A_TIME:
            self._sweep = sweep
        else:
            self._sweep_at_s = self._bucket.monotonic_s() + self._sweep_s
            while self._unlisted:
                with self._lock:
                    self._drop(self._unlisted.pop())
        return [name.text for name in names if name.expires_s + min(SKEW_S, name.ttl_s / 2) <= now_s]

    def _note(self, texts: Iterable[str], now_s: float) -> list[Name]:
        names = list(filter(None, map(Name.parse, texts)))
        if new := [name for name in names if name not in self._unread and self._is_wanted(name, now_s)]:
            self._unread = dict.fromkeys(sorted([*self._unread, *new])[-MAX_UNREAD:])
        return names

    def _is_wanted(self, name: Name, now_s: float) -> bool:
        return name not in self._objects and name.expires_s > max(now_s, self._dropped_s)

    def _read_header(self, name: Name) -> Header:
        try:
            header = Header.parse(name, self._bucket.get(name.text, range(name.header_bytes)))
        except FileNotFoundError:
            return Header(name)
        if header is None:
            with self._lock:
                self._counters["store_bad_objects"] += 1
        return header or Header(name)

    def _drop(self, name: Name) -> None:
        if header := self._objects.pop(name, None):
            self._rows -= len(header.keys) + OBJECT_PAGES
            self.size_bytes -= header.offsets[-1] if header.keys else 0
            index = self._index
            if gone := [key for key in header.keys if key in index and index[key][0] is header and index.pop(key)]:
                self._changes.append(Change(False, gone))
