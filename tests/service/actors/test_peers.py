"""A host tier's disk and peers, when they are slow, damaged or gone."""

import asyncio
import errno
import os
import shutil
import socket
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from host_tiers import RANK, empty, held, host_tier, outcome, put, settled, stage
from kvtide.core.host import lower
from kvtide.core.protocol.host import NO_KEY_STATE, Fetch, KeyState, Put
from kvtide.core.protocol.rank import Purge
from kvtide.memory.disk import Disk
from kvtide_service.actors.host import peers
from kvtide_service.actors.host import server as host_server
from kvtide_service.net import page_stream as wire
from kvtide_service.net.stream import Endpoint

PAGE, SIZE = 4096, 1 << 20
PAGES = {bytes([n]) * 32: np.random.default_rng(n).bytes(PAGE) for n in range(50)}
KEYS = list(PAGES)


def run(test):
    def plain(tmp_path, monkeypatch):
        asyncio.run(test(tmp_path, monkeypatch))

    plain.__name__ = test.__name__
    return plain


async def saves(server, key_state):
    return (await outcome(server, key_state, Purge(0, 1, 1))).recorded


def hang(monkeypatch, name):
    real, over = getattr(os, name), threading.Event()
    monkeypatch.setattr(os, name, lambda *arguments: over.wait(60) and real(*arguments))
    monkeypatch.setattr(lower, "DEADLINE_S", 0.05)
    return over


@run
async def test_pages_come_from_the_own_disk_and_the_rest_from_a_peers_memory_and_disk(tmp_path, monkeypatch):
    async with (
        host_tier(PAGE, SIZE, Disk(tmp_path / "near", 4 * SIZE)) as near,
        host_tier(PAGE, SIZE, Disk(tmp_path / "far", 4 * SIZE)) as far,
    ):
        for server, keys in (near, KEYS[:10]), (far, KEYS[10:30]):
            await put(server, {key: PAGES[key] for key in keys})
            await settled(server)
            empty(server)
        await put(far, {key: PAGES[key] for key in KEYS[30:]})
        await asyncio.gather(*(stage(near, KEYS, far.for_peers) for _ in range(3)))
        assert held(near, KEYS) == PAGES
        assert near.tier.counters["fetched_bytes"] == 40 * PAGE
        await asyncio.gather(settled(near), settled(far))


@run
async def test_an_invalidation_counts_the_disks_bytes_also_when_a_rank_passes_it_on_first(tmp_path, monkeypatch):
    async with host_tier(PAGE, SIZE, Disk(tmp_path, 4 * SIZE)) as server:
        await put(server, PAGES)
        await settled(server)
        server.driver.receive(RANK, [Purge(1, 0, 0)])
        assert (await outcome(server, Purge(2, 0, 0))).disk_bytes == len(PAGES) * PAGE
        assert (await outcome(server, Purge(3, 0, 0))).disk_bytes == 0


@run
async def test_a_read_that_hangs_is_a_miss_and_its_slots_stay_held_until_it_ends(tmp_path, monkeypatch):
    async with host_tier(PAGE, SIZE, Disk(tmp_path, 4 * SIZE)) as server:
        await put(server, PAGES)
        await settled(server)
        empty(server)
        over = hang(monkeypatch, "preadv")
        await stage(server, KEYS)
        stuck = server.tier.pool.in_flight_bytes
        await stage(server, KEYS)
        assert not held(server, KEYS) and server.tier.pool.in_flight_bytes == stuck > 0
        monkeypatch.setattr(lower, "DEADLINE_S", 60)
        over.set()
        await settled(server)
        await stage(server, KEYS)
        assert held(server, KEYS) == PAGES


@run
async def test_a_full_queue_of_writes_is_logged_as_that_and_not_as_a_timeout(tmp_path, monkeypatch):
    async with host_tier(PAGE, SIZE, Disk(tmp_path, 4 * SIZE)) as server:
        monkeypatch.setattr(lower, "MAX_WRITES", 2)
        for handle in range(3):
            server.tier.handle(RANK, Purge(handle, 0, 0))
        level, text = server.tier.poll().logs[0]
        assert (level, text) == ("warning", "cannot write to the disk tier: its queue is full, with 2 writes waiting")


@run
async def test_a_write_that_hangs_holds_no_slot_beyond_its_deadline(tmp_path, monkeypatch):
    async with host_tier(PAGE, SIZE, disk := Disk(tmp_path, 4 * SIZE)) as server:
        over = hang(monkeypatch, "pwritev")
        await put(server, PAGES)
        await settled(server)
        empty(server)
        await put(server, {key[:-1] + b"x": bytes(PAGE) for key in KEYS})  # into the same slots
        assert not server.tier.pool.in_flight_bytes and server.tier.counters["disk_skipped_pages"] >= 50
        monkeypatch.setattr(lower, "DEADLINE_S", 60)
        over.set()
        while not disk.counters["disk_written_bytes"]:
            await asyncio.sleep(0.01)
        await stage(server, KEYS)
        assert held(server, KEYS).items() <= PAGES.items()


@run
async def test_a_page_that_is_damaged_on_its_way_is_a_miss(tmp_path, monkeypatch):
    def damaged(self, keys, pages):
        send(self, keys, pages[:5])
        self._sock.sendall(bytes(PAGE) + wire.checksum(keys[5], pages[5]))
        send(self, keys[6:], pages[6:])

    real = wire.PageStream.send_pages

    def send(self, keys, pages):
        real(self, keys[: len(pages)], pages)

    monkeypatch.setattr(wire.PageStream, "send_pages", damaged)
    async with host_tier(PAGE, SIZE) as near, host_tier(PAGE, SIZE) as far:
        await put(far, PAGES)
        await stage(near, KEYS, far.for_peers)
        found = held(near, KEYS)
        assert found.items() <= PAGES.items() and KEYS[4] in found and KEYS[5] not in found
        assert near.tier.counters["failed_fetches"] == 1


@pytest.mark.parametrize("peer", ["has another secret", "is gone", "never answers"])
def test_a_peer_that_does_not_serve_is_a_miss(monkeypatch, peer):
    async def main():
        async with host_tier(PAGE, SIZE) as near, host_tier(PAGE, SIZE) as far:
            await put(far, PAGES)
            with socket.create_server(("127.0.0.1", 0)) as silent:
                endpoint = Endpoint(silent.getsockname(), bytes(32))
                if peer == "is gone":
                    silent.close()
                elif peer == "has another secret":
                    endpoint = far.for_peers._replace(secret=bytes(32))
                await stage(near, KEYS, endpoint)
            assert not near.tier.pool.used_bytes and near.tier.counters["failed_fetches"] == 1

    monkeypatch.setattr(peers, "FETCH_S", 0.5)
    asyncio.run(main())


@run
async def test_of_a_prefix_that_is_larger_than_the_tier_the_start_is_kept(tmp_path, monkeypatch):
    async with host_tier(PAGE, 32 * PAGE) as near, host_tier(PAGE, SIZE) as far:
        await put(far, PAGES)
        await stage(near, KEYS, far.for_peers)
        assert list(held(near, KEYS)) == KEYS[:32]


@run
async def test_a_key_state_goes_ahead_of_the_pages_that_wait_for_a_slow_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fdatasync", lambda fd: time.sleep(0.02))
    async with host_tier(PAGE, SIZE, disk := Disk(tmp_path, 4 * SIZE)) as server:
        for key, data in PAGES.items():
            await put(server, {key: data})
        before = disk.counters["disk_written_bytes"]
        assert await saves(server, NO_KEY_STATE)
        assert disk.counters["disk_written_bytes"] <= before + 3 * PAGE
        await settled(server)
        assert disk.counters["disk_written_bytes"] == len(PAGES) * PAGE


@pytest.mark.parametrize(
    "note", [7, Fetch(None), Fetch([b"short"]), Put([KEYS[0]] * 2, [PAGE] * 2, 0), Put(KEYS, [PAGE], 0)]
)
def test_a_peers_bad_message_ends_its_connection_alone(note):
    def say(endpoint):
        with closing(wire.PageStream.to(endpoint, 60)) as pages, pytest.raises(OSError):
            pages.send_message(note)
            pages.receive_count()

    async def main():
        async with host_tier(PAGE, SIZE) as near, host_tier(PAGE, SIZE) as far:
            await asyncio.to_thread(say, far.for_peers)
            await put(far, PAGES)
            await stage(near, KEYS, far.for_peers)
            assert held(near, KEYS) == PAGES

    asyncio.run(main())


async def reported(server, condition):
    async with asyncio.timeout(60):
        while not condition(server.tier.state()):
            await asyncio.sleep(0.005)


@run
async def test_an_idle_disk_that_is_emptied_shows_no_bytes_and_one_that_fails_says_why(tmp_path, monkeypatch):
    def broken(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(host_server, "TICK_S", 0.005)
    async with host_tier(PAGE, SIZE, Disk(tmp_path / "disk", 4 * SIZE)) as server:
        await put(server, PAGES)
        await settled(server)
        shutil.rmtree(tmp_path / "disk", ignore_errors=True)
        await reported(server, lambda state: state.disk.cached < 10 * PAGE and not state.disk_failure)

        with monkeypatch.context() as patch:
            patch.setattr(os, "pwritev", broken)
            await put(server, {b"x" * 32: bytes(PAGE)})
            await reported(server, lambda state: "Input/output error" in state.disk_failure)
            assert not await saves(server, KeyState(5))
        await reported(server, lambda state: not state.disk_failure and (tmp_path / "disk/kvtide-1/memo").exists())
