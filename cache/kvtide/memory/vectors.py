"""Checksums of pages, and reading and writing many pages with one system call."""

import fcntl
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from xxhash import xxh3_128

from kvtide.core.host.batches import batches

CHECKSUM_BYTES = 16
ALIGN = 4096
IO_BYTES = 8 << 20  # for one read or write of a file
HUGE_PAGE_BYTES = 2 << 20

_threads = threading.local()


def checksum(key: bytes, page: memoryview) -> bytes:
    """Return the checksum of a page and its key, so that an intact page under the wrong key fails too."""
    digest = xxh3_128(key)
    digest.update(page)
    return digest.digest()


def aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGN


def scatter(data: memoryview, buffers: Sequence[memoryview]) -> int:
    """Copy the data into the buffers, end to end. Returns how many of the buffers it has filled."""
    source, start = np.frombuffer(data, np.uint8), 0
    for filled, buffer in enumerate(buffers):
        if (end := start + len(buffer)) > len(source):
            return filled
        np.frombuffer(buffer, np.uint8)[:] = source[start:end]  # numpy copies without the GIL
        start = end
    return len(buffers)


def read_direct(fd: int, start: int, buffers: Sequence[memoryview]) -> int:
    """Fill the buffers from this offset of a file, bypassing the page cache. Returns how many it has filled.

    Filling the page cache takes three times the CPU of one copy out of an aligned buffer.
    """
    with suppress(OSError):  # not every file system has it
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
    for batch in batches(map(len, buffers), IO_BYTES, len(buffers)):
        end = start + sum(map(len, buffers[batch]))
        skipped = start % ALIGN
        bounce = _aligned_buffer(aligned(end) - start + skipped)
        read_bytes = os.preadv(fd, [bounce], start - skipped)
        filled: int = batch.start + scatter(bounce[skipped:read_bytes], buffers[batch])
        if filled < batch.stop:
            return filled
        start = end
    return len(buffers)


def _aligned_buffer(size_bytes: int) -> memoryview:
    """Return the calling thread's buffer. It has huge pages, so the disk gets few, large requests."""
    if len(getattr(_threads, "buffer", ())) < size_bytes:
        whole = np.empty(size_bytes + 2 * HUGE_PAGE_BYTES, np.uint8)
        _threads.buffer = whole[-whole.ctypes.data % HUGE_PAGE_BYTES :].data
    buffer: memoryview = _threads.buffer[:size_bytes]
    return buffer


def exhaust(call: Callable[[list[memoryview], int], int], buffers: Sequence[memoryview]) -> None:
    """Repeat a vectored read or write until it has covered the buffers. It is also told how many bytes are done."""
    left, done = [buffer for buffer in buffers if len(buffer)], 0
    while left:
        if not (count := call(left, done)):
            raise ConnectionResetError(f"the data ended after {done:,} bytes")
        done, whole = done + count, 0
        while whole < len(left) and count >= len(left[whole]):
            count, whole = count - len(left[whole]), whole + 1
        del left[:whole]
        if count:
            left[0] = left[0][count:]
