"""A segment of the disk tier: a file of pages, and a file that indexes them.

`N.pages` has the pages end to end. Each write begins at a multiple of 4,096. `N.keys` has a row for each page, which is
added once the page is on the disk. Of two rows for a key, the later one counts. A row's numbers are little-endian:

    bytes  0-47   the key's length, and the key
          48-55   the page's offset
          56-63   its size. A page that is smaller than its group's page size is packed
          64-71   its label: tenant, adapter and salt
          72-87   the XXH3-128 of the key and then the page, big-endian
          88-91   the CRC-32 of the bytes before

An invalidation removes rows at once, and deletes a segment that has none left.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from kvtide.core.pages.keys import Key
from kvtide.memory.vectors import ALIGN, aligned, checksum, exhaust, read_direct

FIELDS = struct.Struct("<48pQQq16s")
ROW_BYTES = FIELDS.size + 4  # with the CRC-32 of the fields
MAX_KEY_BYTES = 47
KEY_OF_ROW = struct.Struct(f"48p{ROW_BYTES - 48}x")


class Row(NamedTuple):
    key: Key
    offset: int
    size: int
    label: int
    checksum: bytes

    def pack(self) -> bytes:
        fields = FIELDS.pack(*self)
        return fields + crc32(fields).to_bytes(4, "little")


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    """Open a file without blocking, or a FIFO in a file's place would hang whoever opens it."""
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    try:
        yield fd
    finally:
        os.close(fd)


def write_at(fd: int, offset: int, buffers: Sequence[memoryview]) -> None:
    exhaust(lambda left, done: os.pwritev(fd, left, offset + done), buffers)


class Segment:
    """Both files only grow, and pages go before their rows. So a crash leaves at worst pages that no row names."""

    def __init__(self, folder: Path, number: int) -> None:
        self.number = number
        self.rows = bytearray()
        self.page_bytes = 0  # the length of the file of pages
        self._pages, self._keys = folder / f"{number:010d}.pages", folder / f"{number:010d}.keys"
        self.file_names = {self._pages.name, self._keys.name}

    def __len__(self) -> int:
        return len(self.rows) // ROW_BYTES

    @property
    def size_bytes(self) -> int:
        """The size of both files, with a block for the file system's metadata."""
        return aligned(self.page_bytes) + aligned(len(self.rows)) + ALIGN

    def is_whole(self) -> bool:
        """Return whether its files are there, and as long as they were."""
        with suppress(OSError):
            return self._keys.exists() and self._pages.lstat().st_size >= self.page_bytes
        return False

    def row(self, at: int) -> Row:
        return Row._make(FIELDS.unpack_from(self.rows, at * ROW_BYTES))

    def keys(self) -> list[Key]:
        """Return each row's key."""
        return [key for (key,) in KEY_OF_ROW.iter_unpack(bytes(self.rows))]

    def load(self) -> int:
        """Read the rows, and return how many are damaged. Raises OSError if a file is missing."""
        self.page_bytes = self._pages.lstat().st_size
        with opened(self._keys, os.O_RDONLY) as fd:
            stored = os.read(fd, os.fstat(fd).st_size)
        for start in range(0, len(stored) - ROW_BYTES + 1, ROW_BYTES):
            row = stored[start : start + ROW_BYTES]
            if crc32(row[:-4]) == int.from_bytes(row[-4:], "little"):
                self.rows += row
        if len(self.rows) < len(stored):
            self.rewrite(bytes(self.rows))
        return -(-(len(stored) - len(self.rows)) // ROW_BYTES)

    def append(self, rows: Sequence[Row], pages: Sequence[memoryview]) -> None:
        """Append pages whose offsets begin at `page_bytes`. They leave the page cache, which would duplicate them."""
        start, end = self.page_bytes, rows[-1].offset + rows[-1].size
        self.page_bytes, known = aligned(end), len(self.rows)
        self.rows += b"".join(row.pack() for row in rows)
        with opened(self._pages, os.O_WRONLY | os.O_CREAT) as fd:
            write_at(fd, start, [*pages, memoryview(bytes(self.page_bytes - end))])
            os.fdatasync(fd)
            os.posix_fadvise(fd, start, 0, os.POSIX_FADV_DONTNEED)
        with opened(self._keys, os.O_WRONLY | os.O_CREAT) as fd:
            write_at(fd, known, [memoryview(self.rows[known:])])

    def read(self, rows: Sequence[Row], slots: Sequence[memoryview]) -> list[bool]:
        """Read pages that lie end to end. Returns which of them are as they were written."""
        filled = 0
        with suppress(OSError), opened(self._pages, os.O_RDONLY) as fd:
            filled = read_direct(fd, rows[0].offset, slots)
        return [at < filled and checksum(row.key, slots[at]) == row.checksum for at, row in enumerate(rows)]

    def rewrite(self, rows: bytes) -> None:
        """Replace the rows on disk with fewer."""
        with opened(self._keys, os.O_WRONLY | os.O_TRUNC) as fd:
            write_at(fd, 0, [memoryview(rows)])

    def delete(self) -> None:
        """Truncate and delete the files. Otherwise a read in progress would keep their bytes beyond the quota."""
        for path in self._keys, self._pages:
            with suppress(OSError), opened(path, os.O_WRONLY | os.O_TRUNC):
                pass
            path.unlink(missing_ok=True)
