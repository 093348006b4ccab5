"""Cutting a list of pages into batches for I/O."""

from collections.abc import Iterable, Iterator

MOST_PAGES = 512  # Linux takes 1,024 buffers in a call, and a page may have its checksum in another


def batches(sizes: Iterable[int], most_bytes: int, most_pages: int = MOST_PAGES) -> Iterator[slice]:
    """Cut pages of these sizes into batches. Each batch has at least one page."""
    start = end = total = 0
    for size in sizes:
        if end > start and (total + size > most_bytes or end - start == most_pages):
            yield slice(start, end)
            start, total = end, 0
        end, total = end + 1, total + size
    if end > start:
        yield slice(start, end)
