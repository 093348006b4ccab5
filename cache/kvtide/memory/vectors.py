"""Reading and writing many pages with one system call, straight from and to their slots."""

from collections.abc import Callable, Sequence

from xxhash import xxh3_128

CHECKSUM_BYTES = 16


def checksum(key: bytes, page: memoryview) -> bytes:
    """Return the checksum of a page and its key, so that an intact page under the wrong key fails too."""
    digest = xxh3_128(key)
    digest.update(page)
    return digest.digest()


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
