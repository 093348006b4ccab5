"""Fetches between two Ray nodes in network namespaces of their own: by NIXL, beside NIXL's plain read, and by TCP.

A real host tier fetches 512 MiB over a veth pair, checksums and bookkeeping included. The plain read is one request
through NIXL's own API, with nothing checked. Figures are medians of seven rounds.
"""

import argparse
import asyncio
import os
import statistics
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from tables import arguments_for, print_table

from kvtide_service.cluster import ray_session
from namespaces import NODES, isolate, namespaced_nodes

FULL = {"size": 512 << 20, "pages": (96 << 10, 720 << 10, 4 << 20), "rounds": 7, "idle_s": 10}
TOY = {"size": 1 << 20, "pages": (96 << 10,), "rounds": 1, "idle_s": 0.1}


class End:
    """One node's side: a real host tier for each transport, and a plain buffer."""

    async def open(self, ip, page_bytes, size, has_pages):
        from host_tiers import host_tier, put

        self._stack, self._page_bytes = AsyncExitStack(), page_bytes
        self._plain = np.frombuffer(np.random.default_rng(0).bytes(size - size % page_bytes), np.uint8).copy()
        pages = {
            at.to_bytes(32): self._plain.data[at : at + page_bytes] for at in range(0, len(self._plain), page_bytes)
        }
        self._keys, self._tiers = list(pages), {}
        for transport in "nixl_tcp", "tcp":
            tier = host_tier(page_bytes, size + size // 8, transport=transport, host=ip)
            self._tiers[transport] = await self._stack.enter_async_context(tier)
            if has_pages:
                await put(self._tiers[transport], pages)
        return {transport: tier.peer_address for transport, tier in self._tiers.items()}

    async def fetch(self, transport, address):
        from host_tiers import empty, stage

        empty(tier := self._tiers[transport])
        before, began_s = tier.tier.counters["nixl_fetched_bytes"], time.perf_counter()
        await stage(tier, self._keys, address)
        took_s = time.perf_counter() - began_s
        assert tier.tier.pool.find(self._keys).all()
        assert tier.tier.counters["nixl_fetched_bytes"] - before == (0 if transport == "tcp" else len(self._plain))
        return took_s

    async def open_plain(self, progress_thread):
        """NIXL's public API, with the same settings of UCX. Its progress thread spins, so it lives for one read."""
        from nixl_cu12 import nixl_agent, nixl_agent_config

        self._agent = nixl_agent(os.urandom(8).hex(), nixl_agent_config(enable_prog_thread=progress_thread))
        self._registered = self._agent.register_memory([(self._plain.ctypes.data, len(self._plain), 0, "")], "DRAM")
        return self._agent.get_agent_metadata(), self._plain.ctypes.data

    async def close_plain(self):
        self._agent.deregister_memory(self._registered)
        del self._agent

    async def read_plain(self, metadata, base):
        """All pages in one request, over a connection that is open already, with nothing checked."""
        agent, offsets = self._agent, np.arange(0, len(self._plain), self._page_bytes)
        peer = agent.add_remote_agent(metadata)
        for some in offsets[:1], offsets:
            began_s = time.perf_counter()
            sides = (
                [(int(start + at), self._page_bytes, 0) for at in some] for start in (self._plain.ctypes.data, base)
            )
            read = agent.initialize_xfer("READ", *(agent.get_xfer_descs(side, "DRAM") for side in sides), peer)
            state = agent.transfer(read)
            while state == "PROC":
                state = agent.check_xfer_state(read)
            took_s = time.perf_counter() - began_s
            assert state == "DONE"
            read.release()
        agent.remove_remote_agent(peer)
        return took_s

    async def idle_share(self, idle_s):
        began_s = time.process_time()
        await asyncio.sleep(idle_s)
        return (time.process_time() - began_s) / idle_s


def fetch(arguments):
    import ray

    def plain_s():
        place, _ = ray.get([owner.open_plain.remote(True), reader.open_plain.remote(False)])
        took_s = ray.get(reader.read_plain.remote(*place))
        ray.get([end.close_plain.remote() for end in ends])
        return took_s

    yield "page, KiB", "NIXL's plain read, GB/s", "kvtide by NIXL, GB/s", "ratio", "kvtide by TCP, GB/s", "idle CPU"
    for page_bytes in arguments.pages:
        owner, reader = ends = [ray.remote(End).options(resources={f"node:{ip}": 0.1}).remote() for ip in NODES]
        opened = [
            end.open.remote(ip, page_bytes, arguments.size, end is owner) for end, ip in zip(ends, NODES, strict=True)
        ]
        addresses, _ = ray.get(opened)
        rounds = [
            (plain_s(), *(ray.get(reader.fetch.remote(*way)) for way in addresses.items()))
            for _ in range(1 + arguments.rounds)
        ][1:]
        size = arguments.size - arguments.size % page_bytes
        plain, nixl, tcp = (f"{size / statistics.median(column) / 1e9:.2f}" for column in zip(*rounds, strict=True))
        ratio = statistics.median(plain_s / nixl_s for plain_s, nixl_s, _ in rounds)
        idle = ray.get(owner.idle_share.remote(arguments.idle_s))
        yield page_bytes >> 10, plain, nixl, f"{ratio:.0%}", tcp, f"{idle:.1%}"
        for end in ends:
            ray.kill(end)


if __name__ == "__main__":
    arguments = arguments_for(argparse.ArgumentParser(description=__doc__), {"fetch": fetch}, FULL, TOY)
    isolate()
    path = os.pathsep.join(filter(None, (str(Path(__file__).parent.parent / "tests"), os.environ.get("PYTHONPATH"))))
    with namespaced_nodes(PYTHONPATH=path, NIXL_LOG_LEVEL="ERROR") as cluster:
        os.environ.update(cluster.env)
        with ray_session(cluster.address):
            print_table("fetch", fetch(arguments))
