"""Real host tiers on a store: what they write, how they group it, and when they wait for it."""

import asyncio
import threading
from contextlib import asynccontextmanager

import numpy as np
import pytest

from host_tiers import empty, held, settled
from kvtide.core.host import store as store_module
from kvtide.core.host import store_writer
from kvtide.core.host.tier import Tick
from kvtide.core.pages.keys import digest, page_keys
from kvtide.core.protocol.connector import Attach
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.host import COORDINATOR, KeyState
from kvtide.core.protocol.store import StoreLease
from kvtide.memory.store.bucket import ObjectStore
from kvtide.memory.store.pages import StorePages
from kvtide_service.connectors.identity import KeyContext
from stores import eventually, finish, load, share, store_tier

KIB, MIB = 1 << 10, 1 << 20
ENGINE = 7


@pytest.fixture(autouse=True)
def no_gathering(monkeypatch):
    monkeypatch.setattr(store_writer, "GATHER_S", 0.001)


class Slow(ObjectStore):
    """By its own clock, each read of pages takes `read_s`. While `open` is clear, reads and writes hang."""

    def __init__(self, url, read_s=0):
        super().__init__(url)
        self.read_s, self.now_s, self.open = read_s, 0, threading.Event()
        self.open.set()

    def monotonic_s(self):
        return self.now_s

    def read_into(self, name, start, buffers):
        self.open.wait()
        self.now_s += self.read_s
        return super().read_into(name, start, buffers)

    def put(self, name, data):
        self.open.wait()
        super().put(name, data)


def prompt(seed, blocks, page_bytes, groups=1):
    """Block after block, as a rank has them."""
    keys = [digest(b"%d %d" % (seed, block)) for block in range(blocks)]
    data = memoryview(np.random.default_rng(seed).bytes(blocks * groups * page_bytes))
    pages = (page_keys([key], group)[0] for key in keys for group in range(groups))
    return {key: data[at * page_bytes :][:page_bytes] for at, key in enumerate(pages)}


def counters(server):
    return server.tier.state().counters


@asynccontextmanager
async def tier_that_lost_a_prompt(folder, read_s=0):
    """Yields a host tier on a `Slow` bucket, that bucket, and the pages, which only the store has."""
    pages, bucket = prompt(0, 8, KIB), Slow(folder.as_uri(), read_s)
    async with store_tier(folder.as_uri(), KIB, MIB, StorePages(bucket, 3600)) as server:
        await share(server, pages)
        empty(server)
        yield server, bucket, pages


def test_only_what_a_second_request_has_used_is_copied_and_written(tmp_path):
    async def run():
        system, question, other = prompt(0, 8, KIB), prompt(1, 4, KIB), prompt(2, 4, KIB)
        async with store_tier(tmp_path.as_uri(), KIB, MIB) as writer:
            finish(writer, system | question)
            assert not writer.tier.pool.used_bytes
            finish(writer, system | other)
            await eventually(lambda: counters(writer)["store_writes"])
            await share(writer, system)
            assert counters(writer)["store_writes"] == 1
        async with store_tier(tmp_path.as_uri(), KIB, MIB) as reader:
            await load(reader, [*system, *question, *other])
            assert held(reader, [*system, *question, *other]) == system

    asyncio.run(run())


@pytest.mark.parametrize("groups", [1, 2])
def test_a_conversation_that_grew_in_small_turns_takes_at_most_a_request_for_each_4_mib(url, groups, request):
    async def run():
        pages = prompt(0, 192 // groups, 128 * KIB, groups)
        async with store_tier(url, 128 * KIB, 128 * MIB) as writer:
            for end in range(6, len(pages) + 1, 6):
                await share(writer, dict(list(pages.items())[:end]))
            assert counters(writer)["store_written_bytes"] < 5 * 24 * MIB
        async with store_tier(url, 128 * KIB, 256 * MIB) as reader:
            await load(reader, list(pages))
            assert held(reader, list(pages)) == pages
            assert counters(reader)["store_reads"] <= 24 // 4
            return counters(reader)["store_reads"]

    reads = asyncio.run(run())
    if url.startswith("s3"):  # the reader has asked for each header once, and for nothing else but those reads
        paths = [path for method, path in request.getfixturevalue("proxy").requests if method == "GET"]
        assert sum("?" not in path for path in paths) == len(list(ObjectStore(url).names("pages"))) + reads


def test_a_request_waits_only_for_a_store_that_is_quicker_than_recomputing(tmp_path):
    async def run():
        async with tier_that_lost_a_prompt(tmp_path, read_s=50) as (server, bucket, pages):
            for recompute_s, loads in (1e-9, True), (40, False), (60, True):  # at first nothing is known of it
                empty(server)
                await load(server, list(pages), recompute_s)
                await settled(server)
                assert held(server, list(pages)) == (pages if loads else {})
            assert (counters(server)["store_missed_pages"], counters(server)["store_reads"]) == (8, 2)
            bucket.read_s = 0.001
            for _ in range(store_module.RETRY_EVERY):  # one of them is made, with nobody waiting
                empty(server)
                await load(server, list(pages), 40)
                await settled(server)
            assert held(server, list(pages)) == pages

    asyncio.run(run())


def test_a_request_goes_on_once_it_could_have_recomputed_and_the_load_ends_without_it(tmp_path, monkeypatch):
    monkeypatch.setattr(StorePages, "estimate_s", lambda self, size_bytes: 0.001)
    monkeypatch.setattr(store_module, "READ_S", 1000)

    async def run():
        async with tier_that_lost_a_prompt(tmp_path) as (server, bucket, pages):
            bucket.open.clear()
            await load(server, list(pages), 0.01)
            missed = counters(server)["store_missed_pages"]
            bucket.open.set()
            assert missed == 8
            await eventually(lambda: held(server, list(pages)) == pages)

    asyncio.run(run())


def test_a_store_that_hangs_is_a_counted_miss_and_a_fault_and_pins_nothing_for_writes(tmp_path, monkeypatch):
    async def run():
        async with tier_that_lost_a_prompt(tmp_path) as (server, bucket, pages):
            bucket.open.clear()
            monkeypatch.setattr(store_module, "READ_S", 0.01)
            monkeypatch.setattr(store_writer, "UPLOAD_S", 0.01)
            try:
                for _ in range(2):
                    finish(server, prompt(1, 8, KIB))
                await eventually(lambda: "cannot write" in server.tier.state().store.failure)
                assert not server.tier.pool.in_flight_bytes
                for _ in range(2):
                    await load(server, list(pages))
                assert "a read has taken over" in server.tier.state().store.failure
                assert (counters(server)["store_missed_pages"], counters(server)["store_errors"]) == (16, 2)
            finally:
                bucket.open.set()
            await eventually(lambda: held(server, list(pages)) == pages)
            await eventually(lambda: not server.tier.state().store.failure)

    asyncio.run(run())


def test_engines_have_the_coordinators_keys_only_while_its_lease_lasts(tmp_path):
    async def run():
        bucket, sent = Slow(tmp_path.as_uri()), []
        async with store_tier(tmp_path.as_uri(), KIB, MIB, StorePages(bucket, 3600)) as server:
            server.driver.connect(ENGINE, sent.extend)

            def root(*messages):
                server.driver.receive(COORDINATOR, messages)
                key_state = [message for message in sent if isinstance(message, KeyState)][-1]
                return KeyContext.of(key_state).epochs.root(Scope())

            server.driver.receive(ENGINE, [Attach((KIB,))])
            shared = root(StoreLease(60, shared=True, leads=True))
            bucket.now_s = 59
            assert root(Tick()) == shared
            bucket.now_s = 60
            assert root(Tick()) != shared
            assert root(StoreLease(0, shared=False, leads=True)) != shared  # from a coordinator that is starting
            assert root(StoreLease(60, shared=True, leads=True)) == shared

    asyncio.run(run())
