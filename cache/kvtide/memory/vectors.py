"""Reading and writing many pages with one system call, straight from and to their slots."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from xxhash import xxh3_128

CHECKSUM_BYTES = 16
MOST_PAGES = 512  # Linux takes 1,024 buffers in a call, and a page may have its checksum in another


def checksum(key: bytes, page: memoryview) -> bytes:
    """It covers the key, so a page that is whole but another key's fails too."""
    digest = xxh3_128(key)
    digest.update(page)
    return digest.digest()


def batches(sizes: Iterable[int], most_bytes: int, most_pages: int = MOST_PAGES) -> Iterator[slice]:
    """Cut pages of these sizes into batches, of one page at least."""
    start = end = total = 0
    for size in sizes:
        if end > start and (total + size > most_bytes or end - start == most_pages):
            yield slice(start, end)
            start, total = end, 0
        end, total = end + 1, total + size
    if end > start:
        yield slice(start, end)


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
