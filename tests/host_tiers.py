"""Real host tiers in this process, with no ranks and no Ray."""

import asyncio
import secrets
from contextlib import asynccontextmanager
from itertools import count

import numpy as np

from kvtide.core.packing import RAW
from kvtide.core.pages.slabs import arena_geometry
from kvtide.core.protocol.host import COORDINATOR, Complete, PrepareStore, Stage
from kvtide_service.actors.host.server import HostPlan, HostServer
from kvtide_service.net.listeners import listen
from kvtide_service.net.stream import Endpoint

RANK, IDS = 1000, count()


def listener(host="127.0.0.1"):
    sock = listen((host, 0))
    return sock, Endpoint(sock.getsockname(), secrets.token_bytes(32))


@asynccontextmanager
async def host_tier(page_bytes, size_bytes, disk=None, transport="tcp", host="127.0.0.1", store=None):
    """Its memory is committed. `for_peers` is added to it, and this process stands for its rank and coordinator."""
    geometry, for_ranks = arena_geometry([page_bytes], size_bytes), Endpoint(f"\0{secrets.token_hex(8)}", b"")
    plan = HostPlan(geometry, (page_bytes,), 1, RAW, for_ranks, peer_transport=transport)
    server, peers = HostServer(plan, geometry.slabs, disk, host, store), listener(host)
    running = asyncio.create_task(server.run(listener(), peers))
    await asyncio.sleep(0)
    server.for_peers, server.to_rank, server.outcomes = peers[1], [], asyncio.Queue()
    server.driver.connect(RANK, server.to_rank.extend)
    server.driver.connect(COORDINATOR, lambda reports: list(map(server.outcomes.put_nowait, reports[0].outcomes)))
    while server.tier.resizer.busy:
        await asyncio.sleep(0.001)
    for slab in range(geometry.slabs):
        assert server.memory.try_commit(slab)
    server.tier.slots.committed(geometry.slabs)
    try:
        yield server
    finally:
        if running.done():
            running.result()
        running.cancel()
        await asyncio.wait([running])
        server.arena.close()


async def put(server, pages):
    """`pages` has each key's bytes."""
    contents, op = list(pages.values()), next(IDS)
    server.driver.receive(RANK, [PrepareStore(op, list(pages), np.array(list(map(len, contents))), None)])
    slots = server.to_rank.pop()
    for index, offset in zip(slots.indices, slots.offsets, strict=True):
        server.arena.bytes.data[offset : offset + len(contents[index])] = contents[index]
    server.driver.receive(RANK, [Complete(op, written=True)])


async def outcome(server, *messages):
    server.driver.receive(COORDINATOR, messages)
    return await server.outcomes.get()


async def stage(server, keys, peer=None):
    await outcome(server, Stage(next(IDS), keys, 0, peer))


def held(server, keys):
    pool = server.tier.pool
    slots = {key: slot for key, slot in zip(keys, pool.find(keys), strict=True) if slot}
    return {key: bytes(server.arena.bytes[pool.offsets[slot] :][: pool.sizes[slot]]) for key, slot in slots.items()}


def empty(server):
    server.tier.pool.evict(server.tier.pool.cached_bytes)


async def settled(server):
    async with asyncio.timeout(120):
        while server.tier.pool.in_flight_bytes:
            await asyncio.sleep(0.005)
