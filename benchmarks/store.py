"""A host tier's loads from a store, beside obstore's plain parallel reads of the same objects.

The table `s3` starts SeaweedFS, which must be on the path, and needs a network namespace with only loopback.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import obstore

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from supply import contents
from tables import arguments_for, print_table

from host_tiers import empty, put, settled
from stores import load, s3_environment, seaweedfs, share, store_tier

FULL = {"size": 256 << 20, "pages": (96 << 10, 720 << 10, 4 << 20), "rounds": 5}
TOY = {"size": 1 << 20, "pages": (96 << 10,), "rounds": 1}
PLAIN = list(product((4, 16), (4 << 20, 16 << 20)))  # threads, and bytes in a request. The quickest is the baseline


def plain_s(store, threads, range_bytes):
    """The bytes are dropped as they arrive: unlike kvtide's, they are neither checked nor kept."""
    objects = obstore.list(store, "kvtide/pages").collect()
    ranges = [(one["path"], at) for one in objects for at in range(0, one["size"], range_bytes)]

    def read(path, start):
        return len(obstore.get_range(store, path, start=start, length=range_bytes))

    with ThreadPoolExecutor(threads) as pool:
        began_s = time.perf_counter()
        list(pool.map(read, *zip(*ranges, strict=True)))
        return time.perf_counter() - began_s


async def compare(arguments, url, page_bytes, before):
    """One host tier writes the pages as it does a reused prompt's, and another with an empty arena loads them."""
    pages = contents(page_bytes, arguments.size)
    async with store_tier(url, page_bytes, 5 * arguments.size) as writer:
        await put(writer, pages)
        await share(writer, pages)
    store, times = obstore.store.from_url(url), []
    async with store_tier(url, page_bytes, 2 * arguments.size) as reader:
        for _ in range(arguments.rounds):
            empty(reader)
            plain = [before() or plain_s(store, *way) for way in PLAIN]
            before()
            began_s = time.perf_counter()
            await load(reader, list(pages))
            times.append((*plain, time.perf_counter() - began_s))
            assert reader.tier.pool.find(list(pages)).all()
            await settled(reader)
        counters = reader.tier.state().counters
    *plain, ours = (len(pages) * page_bytes / statistics.median(column) / 1e9 for column in zip(*times, strict=True))
    request_bytes = counters["store_read_bytes"] / counters["store_reads"]
    return f"{max(plain):.2f}", f"{ours:.2f}", f"{ours / max(plain):.0%}", f"{request_bytes / (1 << 20):.1f}"


def rates(arguments, url, before=lambda: None):
    yield "page, KiB", "plain parallel reads, GB/s", "kvtide, GB/s", "ratio", "MiB a request"
    for page_bytes in arguments.pages:
        yield page_bytes >> 10, *asyncio.run(compare(arguments, f"{url}/{page_bytes}", page_bytes, before))


def from_folder(arguments):
    """As another node would read it: none of it is in the page cache."""

    def uncache():
        for path in Path(folder).glob("*/kvtide/pages/*/*"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        yield from rates(arguments, Path(folder).as_uri(), uncache)


def from_page_cache(arguments):
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        yield from rates(arguments, Path(folder).as_uri())


def from_s3(arguments):
    os.environ.update(s3_environment())
    with seaweedfs():
        yield from rates(arguments, "s3://kvtide")


TABLES = {"folder": from_folder, "cached": from_page_cache, "s3": from_s3}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the file system to measure; by default the temporary folder")
    arguments = arguments_for(parser, TABLES, FULL, TOY)
    for name in arguments.tables:
        print_table(name, TABLES[name](arguments))
