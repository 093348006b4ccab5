"""Real host tiers in this process, with no ranks and no Ray."""

import asyncio
import secrets
from contextlib import asynccontextmanager

from kvtide.core.packing import RAW
from kvtide.core.pages.slabs import arena_geometry
from kvtide_service.actors.host.server import HostPlan, HostServer
from kvtide_service.net.listeners import listen
from kvtide_service.net.stream import Endpoint


def listener():
    sock = listen(("127.0.0.1", 0))
    return sock, Endpoint(sock.getsockname(), secrets.token_bytes(32))


@asynccontextmanager
async def host_tier(page_bytes, size_bytes, disk=None):
    """Its memory is committed. `for_peers` is added to it."""
    geometry, for_ranks = arena_geometry([page_bytes], size_bytes), Endpoint(f"\0{secrets.token_hex(8)}", b"")
    server, peers = HostServer(HostPlan(geometry, (page_bytes,), 1, RAW, for_ranks), geometry.slabs, disk), listener()
    for slab in range(geometry.slabs):
        server.arena.commit(slab)
    server._resizer.awaited, server.for_peers = 0, peers[1]
    server._resizer.set_budget(geometry.slabs)
    server.tier.committed(geometry.slabs)
    running = asyncio.create_task(server.run(listener(), peers))
    await asyncio.sleep(0)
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

    async def read(piece, slots):
        for slot, data in zip(slots, contents[piece], strict=True):
            if slot:
                slot[:] = data
        return [True] * len(slots)

    contents = list(pages.values())
    return await server.local_client.fill(list(pages), list(map(len, contents)), [0] * len(pages), read, 60)


def held(server, keys):
    with server.local_client.reading(keys) as pages:
        return {key: bytes(page.data) for key, page in pages.items()}


def empty(server):
    server.tier.pool.evict(server.tier.pool.cached_bytes)


async def settled(server):
    async with asyncio.timeout(120):
        while server.tier.pool.in_flight_bytes:
            await asyncio.sleep(0.005)
