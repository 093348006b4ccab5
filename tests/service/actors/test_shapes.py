"""Pages of any sizes between real host tiers behind connectors, and their disks."""

import asyncio
import secrets
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np

from host_tiers import RANK, empty, held, listener, settled, stage
from kvtide.core.packing import RAW
from kvtide.core.pages.slabs import shared_geometry
from kvtide.core.protocol.connector import Attach
from kvtide.core.protocol.host import COORDINATOR, Complete, PrepareStore, Slots
from kvtide.memory.disk import Disk
from kvtide_service.actors.host.server import HostPlan, HostServer
from kvtide_service.net.stream import engine_endpoint

SIZES = 1024, 100_001, 3 << 20, 20 << 20


@asynccontextmanager
async def shared_tier(size_bytes, disk=None):
    geometry, endpoint = shared_geometry(size_bytes), engine_endpoint(f"kvtide-test-{secrets.token_hex(6)}")
    server = HostServer(HostPlan(geometry, (), 0, RAW, endpoint), geometry.slabs, disk)
    running = asyncio.create_task(server.run(listener(), listener()))
    await asyncio.sleep(0)
    server.outcomes = asyncio.Queue()
    server.driver.connect(COORDINATOR, lambda reports: list(map(server.outcomes.put_nowait, reports[0].outcomes)))
    try:
        yield server
    finally:
        running.cancel()
        await asyncio.wait([running])
        server.arena.close()


async def store_and_leave(server, pages):
    heard, sizes = asyncio.Queue(), tuple(map(len, pages.values()))
    server.driver.connect(RANK, lambda messages: list(map(heard.put_nowait, messages)))
    server.driver.receive(RANK, [Attach(sizes), PrepareStore(1, list(pages), np.array(sizes), None)])
    while not isinstance(slots := await heard.get(), Slots):
        pass
    for offset, content in zip(slots.offsets, pages.values(), strict=True):
        server.arena.bytes.data[offset : offset + len(content)] = content
    server.driver.receive(RANK, [Complete(1, written=True)])
    server.driver.disconnect(RANK)
    await settled(server)


def test_a_disk_of_the_first_release_takes_other_shapes_and_a_peer_with_other_slabs_fetches_them_all(tmp_path):
    async def main():
        async with shared_tier(640 << 20, Disk(tmp_path, 512 << 20)) as first, shared_tier(700 << 20) as second:
            for key, content in new.items():
                await store_and_leave(first, {key: content})
            empty(first)
            await stage(first, list(old | new))
            assert held(first, list(old | new)) == old | new
            empty(first)
            await stage(second, list(old | new), first.peer_address)  # no engine has attached to it
            assert held(second, list(old | new)) == old | new

    shutil.copytree(Path(__file__).parents[2] / "memory/disk_format_1", tmp_path / "kvtide-1")
    (tmp_path / "kvtide-1").chmod(0o700)
    rng = np.random.default_rng(0)
    old = {bytes([n]) * (31 + n): bytes([n]) * 100 for n in (1, 2)}
    new = {rng.bytes(32): rng.bytes(size) for size in SIZES}
    asyncio.run(main())
