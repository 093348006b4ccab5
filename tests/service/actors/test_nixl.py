"""Fetches by real NIXL, over UCX's TCP transport on loopback."""

import ast
import asyncio
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from host_tiers import empty, held, host_tier, put, settled, stage
from kvtide.core.host import peer as peer_source
from kvtide.errors import InputError
from kvtide_service.actors.host import peers
from kvtide_service.net import nixl_agent, nixl_stream

PAGE, SIZE = 4096, 1 << 20
PAGES = {bytes([n]) * 32: np.random.default_rng(n).bytes(PAGE) for n in range(50)}
KEYS = list(PAGES)


@pytest.fixture(autouse=True)
def _small_batches_and_an_own_environment(monkeypatch):
    monkeypatch.setattr(nixl_stream, "BATCH_BYTES", 4 * PAGE)
    monkeypatch.setattr(peer_source, "FETCH_S", 60)
    monkeypatch.setattr(peers, "FETCH_S", 60)
    for name in "UCX_TLS", "UCX_NET_DEVICES", "UCX_RCACHE_ENABLE":
        monkeypatch.setenv(name, "")  # so that it is restored
        monkeypatch.delenv(name)


def run(test):
    def plain(monkeypatch):
        asyncio.run(test(monkeypatch))

    plain.__name__ = test.__name__
    return plain


def tier(transport="nixl_tcp", size=SIZE):
    return host_tier(PAGE, size, transport=transport)


def fetched(server):
    """The pages that have come from peers, and those of them that came by NIXL."""
    return server.tier.counters["fetched_bytes"] // PAGE, server.tier.counters["nixl_fetched_bytes"] // PAGE


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize(
    ("reader", "owner", "by_nixl"), [("nixl_tcp", "nixl_tcp", 40), ("nixl_tcp", "tcp", 0), ("tcp", "nixl_tcp", 0)]
)
def test_pages_come_by_nixl_if_both_ends_have_it_and_otherwise_by_tcp(reader, owner, by_nixl):
    async def main():
        async with tier(reader) as near, tier(owner) as far:
            await put(far, dict(reversed(PAGES.items())))
            await put(near, {key: PAGES[key] for key in KEYS[::5]})
            await stage(near, [*KEYS, b"x" * 32], far.peer_address)
            assert held(near, KEYS) == PAGES and fetched(near) == (40, by_nixl)
            await stage(near, [b"x" * 32], far.peer_address)
            await asyncio.gather(settled(near), settled(far))
            assert not near.tier.counters["failed_fetches"]

    asyncio.run(main())


@run
async def test_of_a_prefix_that_is_larger_than_the_tier_the_start_is_kept(monkeypatch):
    async with tier(size=32 * PAGE) as near, tier() as far:
        await put(far, PAGES)
        await stage(near, KEYS, far.peer_address)
        assert held(near, KEYS) == {key: PAGES[key] for key in KEYS[:32]}
        await settled(far)


@run
async def test_a_page_from_the_wrong_address_is_a_miss(monkeypatch):
    def swapped(self, pages):
        regions = describe(self, pages)
        regions.addresses[[5, 6]] = regions.addresses[[6, 5]]
        return regions

    describe = nixl_agent.NixlAgent.describe
    monkeypatch.setattr(nixl_agent.NixlAgent, "describe", swapped)
    async with tier() as near, tier() as far:
        await put(far, PAGES)
        await stage(near, KEYS, far.peer_address)
        found = held(near, KEYS)
        assert found.items() <= PAGES.items() and KEYS[4] in found and found.keys().isdisjoint(KEYS[5:7])
        assert near.tier.counters["failed_fetches"] == 1


@run
async def test_registration_follows_arenas_that_shrink_and_grow_again(monkeypatch):
    def registered(server):
        """NIXL's metadata has an entry for each slab."""
        return len(server.memory._agent.getLocalMD())

    async with tier() as near, tier() as far:
        for turn in range(1, 4):
            await put(far, PAGES)
            await stage(near, KEYS, far.peer_address)
            assert held(near, KEYS) == PAGES and fetched(near) == (50 * turn, 50 * turn)
            for server in near, far:
                await settled(server)
                empty(server)
                whole = registered(server)
                server.memory.release(1)
                assert server.arena.committed_bytes() == server.arena.slab_bytes and registered(server) < whole / 5
                assert all(map(server.memory.try_commit, range(server.arena.slabs))) and registered(server) == whole


@run
async def test_a_tier_whose_memory_cannot_be_registered_grows_all_the_same_and_uses_tcp(monkeypatch):
    def refuse(self, slabs):
        raise RuntimeError("NIXL_ERR_BACKEND")

    slabs = nixl_agent.NixlAgent._slabs
    async with tier() as near:
        monkeypatch.setattr(nixl_agent.NixlAgent, "_slabs", refuse)
        async with tier() as far:
            monkeypatch.setattr(nixl_agent.NixlAgent, "_slabs", slabs)
            await put(far, PAGES)
            await stage(near, KEYS, far.peer_address)
            await settled(far)
            empty(far)
            await stage(far, KEYS, near.peer_address)
            assert held(far, KEYS) == PAGES and fetched(near) == fetched(far) == (50, 0)


@run
async def test_after_nixl_has_failed_with_a_peer_its_pages_come_by_tcp(monkeypatch):
    def unregistered(self, pages):
        return describe(self, pages)._replace(addresses=np.full(len(pages), PAGE))

    describe = nixl_agent.NixlAgent.describe
    monkeypatch.setattr(nixl_agent.NixlAgent, "describe", unregistered)
    async with tier() as near, tier() as far:
        await put(far, PAGES)
        await stage(near, KEYS, far.peer_address)
        assert not held(near, KEYS) and near.tier.counters["failed_fetches"] == 1
        await stage(near, KEYS, far.peer_address)
        assert held(near, KEYS) == PAGES and fetched(near) == (50, 0)


@run
async def test_a_peer_with_another_secret_learns_no_address(monkeypatch):
    described = []
    monkeypatch.setattr(nixl_agent.NixlAgent, "describe", lambda self, pages: described.append(pages))
    async with tier() as near, tier() as far:
        await put(far, PAGES)
        await stage(near, KEYS, peers.PeerAddress(*far.peer_address)._replace(secret=bytes(32)))
        assert not described and not held(near, KEYS)
        await stage(near, KEYS, far.peer_address)
        assert described


def listening():
    return {one.laddr for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN}


@pytest.mark.skipif(Path("/dev/infiniband").exists(), reason="this machine has an RDMA device")
def test_only_nixl_tcp_opens_a_port_of_ucx_whatever_the_environment_says(monkeypatch, caplog):
    async def opened(transport):
        monkeypatch.setenv("UCX_TLS", "all")
        monkeypatch.setenv("UCX_NET_DEVICES", "all")
        before = listening()
        async with tier(transport) as server:
            return listening() - before, server.peer_address[2]

    plain, _ = asyncio.run(opened("tcp"))
    ports, nixl_port = asyncio.run(opened("nixl"))
    assert (len(ports), nixl_port) == (len(plain), 0) and "fetches by TCP, as NIXL cannot start" in caplog.text
    ports, nixl_port = asyncio.run(opened("nixl_tcp"))
    assert len(ports) == len(plain) + 2 and {port.ip for port in ports} == {"127.0.0.1"}


def test_a_tier_does_not_take_the_telemetry_port_of_the_engines_beside_it(monkeypatch):
    async def ports():
        async with tier():
            return {address.port for address in listening()}

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name, value in {"ENABLE": "y", "EXPORTER": "prometheus", "PROMETHEUS_LOCAL": "y"}.items():
        monkeypatch.setenv(f"NIXL_TELEMETRY_{name}", value)
    monkeypatch.setenv("NIXL_TELEMETRY_PROMETHEUS_PORT", str(port))
    assert port not in asyncio.run(ports())


@pytest.mark.parametrize("name", ["NIXL_ETCD_ENDPOINTS", "NIXL_TCPSTORE_ENDPOINT"])
def test_a_tier_does_not_call_the_metadata_server_of_the_engines_beside_it(monkeypatch, name):
    async def fetch():
        async with tier() as near, tier() as far:
            await put(far, PAGES)
            await stage(near, KEYS, far.peer_address)
            assert near.tier.counters["nixl_fetched_bytes"] == len(KEYS) * PAGE

    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv(name, f"127.0.0.1:{server.getsockname()[1]}")
        asyncio.run(fetch())
        assert not select.select([server], [], [], 0)[0]


def test_asking_for_nixl_without_it_is_an_error_that_says_what_to_install(monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda name: None)
    peers.check_installed("tcp")
    with pytest.raises(InputError, match=r"pip install 'kvtide\[nixl\]'"):
        peers.check_installed("nixl")


def after_first_batch(patch, action):
    """Have the reader act once, when it has the first batch of a fetch."""

    def check(self, keys, slots):
        intact = real(self, keys, slots)
        patch(nixl_stream.NixlStream, "_check", real)
        action()
        return intact

    real = nixl_stream.NixlStream._check
    patch(nixl_stream.NixlStream, "_check", check)


async def be_the_other(owner):
    """Serve the pages or, given their owner's address, fetch them and freeze after the first batch."""
    nixl_stream.BATCH_BYTES = 4 * PAGE
    peer_source.FETCH_S = peers.FETCH_S = 60
    async with tier() as server:
        if owner:
            after_first_batch(setattr, lambda: os.kill(os.getpid(), signal.SIGSTOP))
            await stage(server, KEYS, owner)
        else:
            await put(server, PAGES)
        print((server.peer_address, held(server, KEYS) == PAGES), file=sys.stderr, flush=True)
        await asyncio.Event().wait()


@contextmanager
def other_process(owner=None):
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    command = sys.executable, __file__, repr(owner)
    with psutil.Popen(command, env=os.environ | {"PYTHONPATH": path}, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


async def report_of(process):
    """Return its address, and whether it has all the pages."""
    return ast.literal_eval(await asyncio.to_thread(next, (line for line in process.stderr if line.startswith("(("))))


def is_frozen(process):
    return all(psutil.Process(thread.id).status() == psutil.STATUS_STOPPED for thread in process.threads())


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_while_the_owner_is_frozen_the_fetch_is_a_miss_and_the_readers_slots_stay_pinned(monkeypatch, ending):
    def freeze_and_start(self, *arguments):
        owner.suspend()
        while not is_frozen(owner):
            time.sleep(0.001)
        monkeypatch.setattr(nixl_stream.NixlStream, "_start", start)
        started.set()
        return start(self, *arguments)

    async def main():
        async with tier() as near:
            address, _ = await report_of(owner)
            await stage(near, KEYS[:10], address)
            await settled(near)
            monkeypatch.setattr(nixl_stream.NixlStream, "_start", freeze_and_start)
            monkeypatch.setattr(peer_source, "FETCH_S", 0.05)
            await stage(near, KEYS, address)
            await until(started.is_set)
            assert list(held(near, KEYS)) == KEYS[:10] and near.tier.pool.in_flight_bytes == 32 * PAGE
            others = {number.to_bytes(32): bytes(PAGE) for number in range(1, 1 + SIZE // PAGE - 32)}
            await put(near, others)  # into every other slot
            owner.send_signal(ending)
            await settled(near)
            assert held(near, list(others)) == others
            assert held(near, KEYS).items() <= PAGES.items()

    start, started = nixl_stream.NixlStream._start, threading.Event()
    with other_process() as owner:
        asyncio.run(main())


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_while_the_reader_is_frozen_the_owners_slots_stay_pinned(monkeypatch, ending):
    def without_patience(self):
        self._set_timeout(0.001)  # any timeout that is left in force would end the wait at once
        wait(self)

    async def main():
        async with tier() as far:
            await put(far, PAGES)
            with other_process(far.peer_address) as reader:
                await until(lambda: is_frozen(reader))
                await asyncio.sleep(0.05)
                empty(far)
                assert far.tier.pool.in_flight_bytes == 50 * PAGE
                reader.send_signal(ending)
                if ending == signal.SIGCONT:
                    assert (await report_of(reader))[1]
                await settled(far)
            async with tier() as near:
                await stage(near, KEYS, far.peer_address)
                assert held(near, KEYS) == PAGES and fetched(near) == (50, 50)

    wait = nixl_stream.NixlStream._wait_while_the_peer_lives
    monkeypatch.setattr(nixl_stream.NixlStream, "_wait_while_the_peer_lives", without_patience)
    asyncio.run(main())


if __name__ == "__main__":
    asyncio.run(be_the_other(ast.literal_eval(sys.argv[1])))
