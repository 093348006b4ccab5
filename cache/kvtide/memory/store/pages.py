"""Reading and writing the store's pages, for one host tier."""

import math
import secrets
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kvtide.core.host.arena_io import PIECE_BYTES
from kvtide.core.host.interfaces import Page, StoredPage
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import TENANT, TENANT_SHIFT
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.store import STORE_COUNTERS
from kvtide.memory.store.bucket import Bucket
from kvtide.memory.store.catalog import Catalog, Map
from kvtide.memory.store.objects import Header, pack

READ_BYTES = 8 << 20  # a longer run of pages is read in equal parts of at least about this size
GAP_BYTES = 1 << 20  # reading this many unwanted bytes is cheaper than another request
READERS = 32
HEADER_READERS = 16
SAMPLES = 32  # the latest reads, from which the next one's time is estimated
EVIDENCE_S = 1.0  # until reads have taken so long in all, there is no estimate


class Location(NamedTuple):
    header: Header
    row: int
    start: int  # the page's offset in its object


class StorePages:
    """Implements `Store` on a bucket. The simulator passes `run_all`, so that no threads are started."""

    def __init__(self, bucket: Bucket, ttl_s: float, run_all: Map | None = None, writer: int | None = None) -> None:
        self.counters = Counter(dict.fromkeys(STORE_COUNTERS, 0))
        self._bucket = bucket
        self._ttl_s = ttl_s
        self._read_all = run_all or ThreadPoolExecutor(READERS, "kvtide-store-read").map
        in_background = run_all or ThreadPoolExecutor(HEADER_READERS, "kvtide-store-list").map
        self._catalog = Catalog(bucket, ttl_s, self.counters, in_background)
        self._serials = count(secrets.randbits(63) if writer is None else writer)
        self._gap = np.empty(GAP_BYTES, np.uint8).data  # takes the bytes between pages, which nobody reads
        self._samples: deque[tuple[float, int]] = deque(maxlen=SAMPLES)  # seconds and bytes
        self._read_s = 0.0
        self._lock = threading.Lock()  # guards the samples, `_read_s` and the counters of reads and writes

    def wall_s(self) -> float:
        return self._bucket.wall_s()

    def monotonic_s(self) -> float:
        return self._bucket.monotonic_s()

    def usage(self) -> tuple[int, int]:
        """Return how many pages the store is known to have, and the bytes of their objects."""
        return len(self._catalog), self._catalog.size_bytes

    def take_changes(self, *, everything: bool = False) -> list[Change]:
        """Return the keys that have come and gone since the last call, or else all that the store has."""
        return self._catalog.take_changes(everything=everything)

    def refresh(self, *, deletes: bool) -> bool:
        """Catch up with other writers. Returns whether more is left to do."""
        return self._catalog.refresh(deletes=deletes)

    def find(self, keys: Sequence[Key], tenants: Sequence[str]) -> list[StoredPage]:
        """Return those of these pages that the store has, with labels by this numbering of the tenants."""
        pages = []
        numbers = {name: number for number, name in enumerate(tenants)}
        for header, row in filter(None, map(self._catalog.find, keys)):
            label, start = header.labels[row], header.offsets[row]
            label = numbers.get(header.tenants[(label & TENANT) >> TENANT_SHIFT], 0) << TENANT_SHIFT | label & ~TENANT
            size = header.offsets[row + 1] - start
            pages.append(StoredPage(header.keys[row], size, label, Location(header, row, start)))
        return pages

    def due(self, keys: Sequence[Key]) -> list[Key]:
        """Return the keys that the store lacks, or whose objects are past half of their time to live."""
        now_s = self.wall_s()
        found = zip(keys, map(self._catalog.find, keys), strict=True)
        return [key for key, at in found if at is None or at[0].name.expires_s - at[0].name.ttl_s / 2 < now_s]

    def runs(self, pages: Sequence[StoredPage]) -> list[list[StoredPage]]:
        """Group pages into the runs that one request could read."""
        by_object: dict[str, list[StoredPage]] = defaultdict(list)
        for page in pages:
            by_object[page.location.header.name.text].append(page)
        runs: list[list[StoredPage]] = []
        for some in by_object.values():
            end = -math.inf
            for page in sorted(some, key=attrgetter("location.start")):
                if page.location.start - end > GAP_BYTES:
                    runs.append([])
                runs[-1].append(page)
                end = page.location.start + page.size
        return runs

    def estimate_s(self, size_bytes: int) -> float | None:
        """Return how long a load would take, or None while too little is known.

        The quickest of the latest reads is taken as the latency. A load pays that for each piece, one after another.
        """
        with self._lock:
            if self._read_s < EVIDENCE_S:
                return None
            seconds, sizes = zip(*self._samples, strict=True)
        latency_s = min(seconds)
        byte_s: float = (sum(seconds) - latency_s * len(seconds)) / max(1, sum(sizes))
        return float(latency_s * math.ceil(size_bytes / PIECE_BYTES) + size_bytes * byte_s)

    def read(self, pages: Sequence[StoredPage], slots: Sequence[memoryview | None]) -> list[bool]:
        """Read each page that has a slot into it. Returns which are intact; a damaged one's object is forgotten."""
        began_s = self.monotonic_s()
        slot_of = {page.key: slot for page, slot in zip(pages, slots, strict=True) if slot}
        wanted = [page for page in pages if page.key in slot_of]
        parts = [part for run in self.runs(wanted) for part in _split(run)]
        # Every part must have ended before this does, so they return their errors and do not raise them.
        results = list(self._read_all(lambda part: self._read_part(part, slot_of), parts))
        with self._lock:
            if wanted:
                self._samples.append((self.monotonic_s() - began_s, sum(page.size for page in wanted)))
                self._read_s += self._samples[-1][0]
        lost = set[Key]()
        for result in results:
            if isinstance(result, OSError):
                raise result
            lost.update(result)
        return [page.key not in lost for page in pages]

    def pack(self, pages: Sequence[Page], tenants: Sequence[str]) -> tuple[Header, memoryview]:
        """Copy pages into an object, for `upload`."""
        return pack(pages, tenants, self.wall_s(), self._ttl_s, f"{next(self._serials):016x}")

    def upload(self, packed: tuple[Header, memoryview]) -> None:
        header, data = packed
        self._bucket.put(header.name.text, data)
        self._catalog.add(header)
        with self._lock:
            self.counters.update(store_writes=1, store_written_bytes=len(data))

    def _read_part(self, pages: list[StoredPage], slot_of: dict[Key, memoryview]) -> list[Key] | OSError:
        """Read pages of one object with one request. Returns the keys of those that are damaged."""
        header, start = pages[0].location.header, pages[0].location.start
        buffers, end = [], start
        for page in pages:
            if gap_bytes := page.location.start - end:
                buffers.append(self._gap[:gap_bytes])
            buffers.append(slot_of[page.key])
            end += gap_bytes + page.size
        try:
            is_whole = self._bucket.read_into(header.name.text, start, buffers)
        except FileNotFoundError:
            is_whole = False
        except OSError as error:
            return error
        damaged = [
            page.key for page in pages if not (is_whole and header.is_intact(page.location.row, slot_of[page.key]))
        ]
        if damaged:
            self._catalog.damaged(header.name)
        with self._lock:
            self.counters.update(store_reads=1, store_read_bytes=end - start if is_whole else 0)
        return damaged


def _split(run: list[StoredPage]) -> list[list[StoredPage]]:
    parts = min(len(run), max(1, sum(page.size for page in run) // READ_BYTES))
    return [run[start:end] for start, end in pairwise(len(run) * part // parts for part in range(parts + 1))]
