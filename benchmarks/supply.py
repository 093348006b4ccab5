"""A host tier's loads from its disk and from another node, beside a plain read and a plain socket.

A real host tier loads 512 MiB, checksums and bookkeeping included. The disk is read past the page cache, and the other
node is a process on loopback. Figures are medians of seven rounds.
"""

import argparse
import asyncio
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from tables import arguments_for, print_table

from host_tiers import empty, host_tier, put, settled, stage
from kvtide.core.host.interfaces import Page
from kvtide.memory.disk import Disk
from kvtide.memory.vectors import IO_BYTES

FULL = {"size": 512 << 20, "pages": (96 << 10, 720 << 10, 4 << 20), "rounds": 7, "blocks": 100_000}
TOY = {"size": 1 << 20, "pages": (96 << 10,), "rounds": 1, "blocks": 100}


def contents(page_bytes, size):
    data = memoryview(np.random.default_rng(0).bytes(size))
    return {at.to_bytes(32): data[at : at + page_bytes] for at in range(0, size - page_bytes + 1, page_bytes)}


def uncache(folder):
    for path in Path(folder).rglob("*.*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def compare(arguments, plain, server, keys, peer=None):
    """Each in turn. Both fill the same amount of memory, which has been written to before."""
    times = []
    for _ in range(arguments.rounds):
        empty(server)
        plain_s, began_s = plain(), time.perf_counter()
        await stage(server, keys, peer)
        times.append((plain_s, time.perf_counter() - began_s))
        size = server.tier.pool.used_bytes
        assert server.tier.pool.find(keys).all()
    rates = (f"{size / statistics.median(column) / 1e9:.2f}" for column in zip(*times, strict=True))
    return *rates, f"{statistics.median(plain_s / ours_s for plain_s, ours_s in times):.0%}"


async def from_disk(arguments, page_bytes):
    def plain():
        uncache(folder)
        began_s = time.perf_counter()
        with Path(folder, "plain.bin").open("rb", buffering=0) as file:
            for at in range(0, len(target), IO_BYTES):
                file.readinto(target[at : at + IO_BYTES])
        return time.perf_counter() - began_s

    pages = contents(page_bytes, arguments.size)
    target = np.ones(len(pages) * page_bytes, np.uint8).data
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        Path(folder, "plain.bin").write_bytes(b"".join(pages.values()))
        disk = Disk(Path(folder), 8 * arguments.size)
        disk.write([Page(key, 0, data) for key, data in pages.items()])
        async with host_tier(page_bytes, 2 * arguments.size, disk) as server:
            return await compare(arguments, plain, server, list(pages))


def other_node(pipe, page_bytes, size):
    def send_plainly():
        while True:
            with listener.accept()[0] as sock:
                sock.sendall(whole)

    async def main():
        async with host_tier(page_bytes, 2 * size) as server:
            await put(server, pages)
            await settled(server)
            pipe.send((server.for_peers, listener.getsockname(), list(pages)))
            await asyncio.to_thread(send_plainly)

    pages, listener = contents(page_bytes, size), socket.create_server(("127.0.0.1", 0))
    whole = b"".join(pages.values())
    asyncio.run(main())


async def from_peer(arguments, page_bytes):
    def plain():
        began_s, at = time.perf_counter(), 0
        with socket.create_connection(address) as sock:
            while at < len(target):
                at += sock.recv_into(target[at:])
        return time.perf_counter() - began_s

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=other_node, args=(theirs, page_bytes, arguments.size))
    process.start()
    try:
        peer, address, keys = ours.recv()
        target = np.ones(len(keys) * page_bytes, np.uint8).data
        async with host_tier(page_bytes, 2 * arguments.size) as server:
            return await compare(arguments, plain, server, keys, peer)
    finally:
        process.kill()


def rates(measure, plain):
    def table(arguments):
        yield "page, KiB", f"{plain}, GB/s", "kvtide, GB/s", "ratio"
        for page_bytes in arguments.pages:
            yield page_bytes >> 10, *asyncio.run(measure(arguments, page_bytes))

    return table


def reopen(arguments):
    yield "pages", "seconds to reopen"
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        disk, data = Disk(Path(folder), 1 << 30), memoryview(bytes(4096))
        disk.write([Page(os.urandom(32), 0, data) for _ in range(arguments.blocks)])
        disk.folder.close()
        uncache(folder)
        began_s = time.perf_counter()
        found = Disk(Path(folder), 1 << 30).take_changes(everything=True)[0].keys
        yield f"{len(found):,}", f"{time.perf_counter() - began_s:.2f}"


TABLES = {"disk": rates(from_disk, "plain read"), "fetch": rates(from_peer, "plain socket"), "reopen": reopen}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary folder")
    arguments = arguments_for(parser, TABLES, FULL, TOY)
    for name in arguments.tables:
        print_table(name, TABLES[name](arguments))
