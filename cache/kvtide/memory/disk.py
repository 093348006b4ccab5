"""The disk tier: a log of pages within a hard quota, whose oldest segment is deleted first. See docs/disk.md."""

import errno
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, compress, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvtide.core.host.batches import batches
from kvtide.core.host.interfaces import Page, StoredPage
from kvtide.core.pages.arrays import Flags
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import DEAD
from kvtide.core.pages.pool import Change, Usage
from kvtide.core.protocol.host import KeyState
from kvtide.core.protocol.rank import Purge
from kvtide.errors import InputError
from kvtide.memory.folder import Folder, key_state_files
from kvtide.memory.segments import MAX_KEY_BYTES, ROW_BYTES, Row, Segment
from kvtide.memory.vectors import ALIGN, IO_BYTES, aligned, checksum

log = logging.getLogger(__name__)

FULL = (errno.ENOSPC, errno.EDQUOT)
MAX_PAGES = 1 << 22  # the index is in memory, at about 250 bytes a page
SEGMENTS = 16  # a segment is 1/16 of the quota
SEGMENT_BYTES = 256 << 20  # or this much, if that is less
READERS = 4
ROW_BITS = 24
ROWS = np.dtype({"names": ["size", "label"], "formats": ["<u8", "<i8"], "offsets": [56, 64], "itemsize": ROW_BYTES})


class Location(NamedTuple):
    segment: Segment
    row: Row


Read = tuple[Location, memoryview]  # a page, and the slot that it is read into


class Disk:
    """Implements `LowerTier`. One thread at a time may write, purge, save or repair.

    Any number may find and read meanwhile. With `later` it is empty until a `repair` has opened its folder.
    """

    def __init__(self, parent: Path, quota_bytes: int, *, later: bool = False) -> None:
        self.folder = Folder(parent, later=later)
        self.quota_bytes = quota_bytes
        self.open_failure = ""  # why the last repair failed
        self.write_failure = ""  # why the last write of pages failed
        self._key_state = self.folder.key_state  # the latest, which a repair writes again
        self._key_state_is_saved = True
        self.counters = Counter(dict.fromkeys(("disk_written_bytes", "disk_read_bytes", "disk_bad_pages"), 0))
        self._segments: dict[int, Segment] = {}  # oldest first
        self._index: dict[Key, int] = {}  # the segment's number << ROW_BITS, plus the row's
        self._changes: list[Change] = []
        self._lock = threading.Lock()  # guards the index, the changes and the counters
        self._readers = ThreadPoolExecutor(READERS, "kvtide-disk-read")
        self._segment_bytes = 0
        self._fresh_from = 0  # the number of the first segment in the newer half of the log
        self._last: Segment | None = None  # to which pages may be added
        self._next_number = 1
        try:
            if not later:
                self._load_all()
        except OSError as error:
            self.folder.close()
            raise InputError(f"cannot use {self.folder.path}: {error.strerror}.") from None

    def __contains__(self, key: Any) -> bool:
        """Return whether a page need not be written. One in the older half is written again when it is used."""
        return self._index.get(key, 0) >> ROW_BITS >= max(1, self._fresh_from)

    def usage(self) -> Usage:
        used = self._segment_bytes + 2 * self.folder.key_state_bytes + 4 * ALIGN
        return Usage(max(0, self.quota_bytes - used), min(used, self.quota_bytes), total=self.quota_bytes)

    def take_changes(self, *, everything: bool = False) -> list[Change]:
        """Return the keys that were stored and removed since the last call, or else all that are stored."""
        with self._lock:
            changes, self._changes = [Change(True, list(self._index))] if everything else self._changes, []
        return changes

    def find(self, key: Key) -> StoredPage | None:
        number, at = divmod(self._index.get(key, 0), 1 << ROW_BITS)
        if (segment := self._segments.get(number)) is None:
            return None
        row = segment.row(at)
        return StoredPage(key, row.size, row.label, Location(segment, row))

    def read(self, pages: Sequence[StoredPage], slots: Sequence[memoryview | None]) -> list[bool]:
        """Read each page that has a slot into it. Returns which pages are intact; the others are forgotten."""
        wanted = [(page.location, slot) for page, slot in zip(pages, slots, strict=True) if slot]
        damaged = set[Key]().union(*self._readers.map(self._read_run, _runs(wanted)))
        return [page.key not in damaged for page in pages]

    def _read_run(self, run: list[Read]) -> list[Key]:
        locations, slots = zip(*run, strict=True)
        rows = [location.row for location in locations]
        intact = locations[0].segment.read(rows, slots)
        damaged = [row.key for row, good in zip(rows, intact, strict=True) if not good]
        with self._lock:
            self.counters["disk_bad_pages"] += self._forget(locations[0].segment, damaged)
            self.counters["disk_read_bytes"] += sum(row.size for row in compress(rows, intact))
        return damaged

    def write(self, pages: Sequence[Page], still_pinned: Callable[[], bool] = lambda: True) -> None:
        """Append pages to the log. A caller that unpins them early must first make `still_pinned` return False."""
        pages = [page for page in pages if len(page.key) <= MAX_KEY_BYTES]
        if self.open_failure or not self.folder.is_locked() or (self._last and not self._last.is_whole()):
            self.repair()
        most_bytes = min(SEGMENT_BYTES, self.quota_bytes // SEGMENTS)
        for batch in batches((len(page.data) for page in pages), min(IO_BYTES, most_bytes)):
            some = pages[batch]
            checksums = [checksum(page.key, page.data) for page in some]
            size_bytes = aligned(sum(len(page.data) for page in some))
            if not (still_pinned() and self._make_room(size_bytes + aligned(len(some) * ROW_BYTES) + ALIGN)):
                return
            last = self._last
            if last is None or last.page_bytes + size_bytes > most_bytes or len(last) > MAX_PAGES >> 4:
                last = self._last = self._add(Segment(self.folder.path, self._next_number))
                self._next_number += 1
                self._find_newer_half()
            self._append(last, some, checksums)

    def purge(self, purge: Purge) -> int:
        """Forget the pages that it covers, and return their bytes. A segment that is left with none is deleted."""
        self.repair()
        size_bytes = 0
        for segment in list(self._segments.values()):
            rows = np.frombuffer(bytes(segment.rows), ROWS)
            covered = (rows["label"] & purge.mask == purge.bits) & (rows["label"] != DEAD)
            if not covered.any():
                continue
            keys = segment.keys()
            size_bytes += int(rows["size"][covered & self._are_in(segment, keys)].sum())
            with self._lock:
                self._forget(segment, list(compress(keys, covered.tolist())))
            np.frombuffer(segment.rows, ROWS)["label"][covered] = DEAD
            self._last = None if segment is self._last else self._last
            if left := rows.view((np.void, ROW_BYTES))[self._are_in(segment, keys)].tobytes():
                segment.rewrite(left)
            else:
                self._drop(segment)
        return size_bytes

    def save_key_state(self, key_state: KeyState) -> None:
        """Write the key state. If that raises OSError, each repair tries again."""
        self._key_state = key_state
        self._key_state_is_saved = False
        self.repair()

    def repair(self) -> None:
        """Catch up with whatever has been done to the folder, such as emptying it. Raises OSError if it is unusable."""
        try:
            self._repair()
        except OSError as error:
            self.open_failure = f"cannot use {self.folder.path}: {error.strerror}"
            raise
        if self.open_failure:
            self.open_failure = self.write_failure = ""

    def _repair(self) -> None:
        path = self.folder.path
        if not self.folder.is_locked():
            self._open_again()
        names = set(os.listdir(path))  # noqa: PTH208  A Path for each of thousands of files, every second, is too slow
        lost = [segment for segment in self._segments.values() if not segment.file_names <= names]
        if self._last and self._last not in lost and not self._last.is_whole():
            lost.append(self._last)
        if lost:
            log.warning("files have been deleted from %s, so the disk tier goes on without their pages", path)
            pages = sum(map(self._abandon, lost))
            with self._lock:
                self.counters["disk_bad_pages"] += pages
        if not os.access(path, os.W_OK):
            raise OSError(errno.EROFS, "it is read-only")
        for number in _numbers(names.difference(*(segment.file_names for segment in self._segments.values()))):
            if number not in self._segments:
                Segment(path, number).delete()
        if not self._key_state_is_saved or (self._key_state.version and not key_state_files(self._key_state) <= names):
            self._write_key_state()

    def _open_again(self) -> None:
        """Whatever is at the folder's path now may be another folder, so nothing that was known of it is kept."""
        if sum(map(self._abandon, list(self._segments.values()))):
            log.warning("%s has been emptied or replaced, so the disk tier starts again", self.folder.path)
        self._key_state_is_saved &= not self._key_state.version
        self.folder.take_again()
        try:
            self._load_all()
        finally:
            with self._lock:
                self._changes.append(Change(True, list(self._index)))

    def _write_key_state(self) -> None:
        encoded = self.folder.encode(self._key_state)
        size_bytes = max(sum(aligned(len(content)) for content in encoded.values()), self.folder.key_state_bytes)
        if not self._make_room(2 * (size_bytes - self.folder.key_state_bytes)):
            raise OSError(errno.EDQUOT, "--disk-size has no room for the list of invalidations")
        self.folder.key_state_bytes = size_bytes
        try:
            self.folder.replace_key_state(encoded)
        except OSError as error:
            self._free_if_full(error)
            self.folder.replace_key_state(encoded)
        self._key_state_is_saved = True

    def _load_all(self) -> None:
        for number in sorted(_numbers(file.name for file in self.folder.path.iterdir())):
            self._next_number = max(self._next_number, number + 1)
            self._load(Segment(self.folder.path, number))
        self._make_room(0)
        self._fresh_from = 0
        self._find_newer_half()

    def _load(self, segment: Segment) -> None:
        try:
            self.counters["disk_bad_pages"] += segment.load()
        except OSError:
            segment.delete()
            return
        self._add(segment)
        first = segment.number << ROW_BITS
        self._index.update(zip(segment.keys(), range(first, first + len(segment)), strict=True))

    def _add(self, segment: Segment) -> Segment:
        self._segments[segment.number] = segment
        self._segment_bytes += segment.size_bytes
        return segment

    def _find_newer_half(self) -> None:
        newer = list(reversed(self._segments.values()))
        for older, size_bytes in zip(newer, accumulate(one.size_bytes for one in newer), strict=True):
            if size_bytes > self.quota_bytes // 2:
                self._fresh_from = min(older.number + 1, newer[0].number)
                break

    def _append(self, segment: Segment, pages: Sequence[Page], checksums: list[bytes]) -> None:
        offsets = accumulate((len(page.data) for page in pages), initial=segment.page_bytes)
        rows = [Row(p.key, at, len(p.data), p.label, s) for p, at, s in zip(pages, offsets, checksums, strict=False)]
        first = (segment.number << ROW_BITS) + len(segment)
        before = segment.size_bytes
        try:
            try:
                segment.append(rows, [page.data for page in pages])
            finally:
                self._segment_bytes += segment.size_bytes - before
        except OSError as error:
            self._last = None
            if len(segment) == len(rows):
                self._drop(segment)
            if not (error.errno in FULL and self._segments):
                self.write_failure = f"cannot write to {self.folder.path}: {error.strerror}"
            self._free_if_full(error)
            raise
        self.write_failure = ""
        with self._lock:
            self._index.update((row.key, first + at) for at, row in enumerate(rows))
            self._changes.append(Change(True, [row.key for row in rows]))
            self.counters["disk_written_bytes"] += sum(row.size for row in rows)

    def _free_if_full(self, error: OSError) -> None:
        """Delete the oldest segment if the file system has filled before the quota."""
        if error.errno in FULL and self._segments:
            self._drop(next(iter(self._segments.values())))

    def _make_room(self, size_bytes: int) -> bool:
        if size_bytes > self.quota_bytes // 2:
            return False
        while self._segments and (self.usage().free <= size_bytes or len(self._index) > MAX_PAGES):
            self._drop(next(iter(self._segments.values())))
        return self.usage().free > size_bytes

    def _drop(self, segment: Segment) -> None:
        self._abandon(segment)
        try:
            segment.delete()
        except OSError as error:  # its files take room that is no longer counted, so a repair must come before a write
            self.open_failure = f"cannot delete from {self.folder.path}: {error.strerror}"
            raise

    def _abandon(self, segment: Segment) -> int:
        """Forget a segment without touching its files. Returns how many pages that loses."""
        keys = segment.keys()
        with self._lock:
            pages = self._forget(segment, keys)
        del self._segments[segment.number]
        self._segment_bytes -= segment.size_bytes
        self._last = None if segment is self._last else self._last
        return pages

    def _are_in(self, segment: Segment, keys: list[Key]) -> Flags:
        """Return for each key whether the index has it in this segment."""
        in_segment: Flags = np.fromiter(map(self._index.get, keys, repeat(0)), np.int64) >> ROW_BITS == segment.number
        return in_segment

    def _forget(self, segment: Segment, keys: list[Key]) -> int:
        """Remove these keys from the index, unless a later segment has them too. Returns how many it removed."""
        gone = [key for key in compress(keys, self._are_in(segment, keys).tolist()) if self._index.pop(key, 0)]
        self._changes.append(Change(False, gone))
        return len(gone)


def _numbers(names: Iterable[str]) -> set[int]:
    """Return the numbers of the segments that have a file among these."""
    parts = (name.partition(".") for name in names)
    return {int(stem) for stem, _, suffix in parts if stem.isdecimal() and suffix in ("pages", "keys")}


def _runs(wanted: list[Read]) -> Iterator[list[Read]]:
    """Group pages into runs that lie end to end in one segment, and that each take one read."""
    adjacent: list[list[Read]] = []
    end = None
    for read in sorted(wanted, key=lambda read: (read[0].segment.number, read[0].row.offset)):
        segment, row = read[0]
        if (segment, row.offset) != end:
            adjacent.append([])
        adjacent[-1].append(read)
        end = segment, row.offset + row.size
    for reads in adjacent:
        for batch in batches((location.row.size for location, _ in reads), IO_BYTES, len(reads)):
            yield reads[batch]
