"""Whatever a connector sends, the real host tier and coordinator go on, and so do the other connectors."""

import asyncio
import random
import secrets
import socket
import time
from contextlib import asynccontextmanager

import numpy as np
import pytest

from host_tiers import listener
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.packing import RAW
from kvtide.core.pages.pool import Change
from kvtide.core.pages.slabs import arena_geometry
from kvtide.core.protocol.connector import (
    Attach,
    Claim,
    EngineHello,
    EngineReport,
    Hint,
    HoldSuspended,
    Load,
    ModelInfo,
    Paging,
    Refused,
    RequestFinished,
    RequestStarted,
)
from kvtide.core.protocol.host import Complete, PrepareLoad, PrepareStore, ReleaseSuspended, Slots, Unpin
from kvtide.core.protocol.rank import Purge, Touch
from kvtide.core.protocol.request import new_request
from kvtide.memory.budget import read_memory
from kvtide.memory.disk import Disk
from kvtide_service.actors.host.server import HostPlan, HostServer
from kvtide_service.coordinator.api.status import status_of
from kvtide_service.coordinator.api.streams import Call, ResponseStream
from kvtide_service.coordinator.cluster.budget import NodeBudget
from kvtide_service.coordinator.observe.metrics import StateCollector
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.net import wire
from kvtide_service.net.stream import Link, dial, engine_endpoint
from kvtide_service.settings.config import Settings

BLOCK, PAGE = 16, 4096
SERVED = ModelInfo("model", b"weights", Paging((("full", None, PAGE),), BLOCK, "fp16", 4096, 1000), "cpu")
HELLO = EngineHello(1, SERVED, "http://here", 0, 100 * PAGE, 8)
REQUEST = new_request(1, np.arange(2 * BLOCK + 1, dtype=np.uint32), 5, bytes(32), BLOCK, reuse=True)
KEYS = REQUEST.keys
LAST_ASK = 1 << 61
HINTS = Hint("retain", "a", 9.0), Hint("invalidate", "a"), Hint("invalidate")


def pair(value):
    return np.array([value, value], np.int64)


LOAD = Load(pair(33), pair(1), pair(4), pair(0), pair(33), pair(0), 6 * PAGE, PAGE, 1)
STORE = PrepareStore(1, KEYS, pair(PAGE), None, pair(7), pair(0))
SESSION = [
    Attach((PAGE,), SERVED),
    HELLO,
    STORE,
    Complete(1, True),
    PrepareLoad(2, KEYS),
    Touch(KEYS, pair(9), 1),
    HoldSuspended(1, KEYS),
    ReleaseSuspended(1, []),
    EngineReport(
        LOAD, [RequestStarted(REQUEST, "", "", 16, 16, 0)], [Change(True, KEYS)], {"poet": bytes(32)}, {"steps": 1}
    ),
    Complete(2),
    EngineReport(LOAD, [RequestFinished(1, 3, True, [b"k" * 32], HINTS)], [Change(False, KEYS)], {}, {}),
    Unpin(0, 0),
]
STRANGE = [None, True, -1, 0, 3, 1 << 27, 1 << 47, (1 << 63) - 1, 1 << 63, 0.5, "", "state", b"", b"k" * 33, [], (), {}]


def mutated(value, rng):
    """The value with one part of it replaced, doubled or left out."""
    if isinstance(value, np.ndarray) and rng.random() < 0.8:
        return rng.choice([value[1:], *(np.full(len(value), n, np.int64) for n in (-1, 0, 1 << 27, 1 << 39, 1 << 62))])
    if isinstance(value, dict) and rng.random() < 0.8:
        return {rng.choice(["steps", b"steps"]): rng.choice(STRANGE)}
    if isinstance(value, tuple | list) and value and rng.random() < 0.9:
        parts, at = list(value), rng.randrange(len(value))
        if hasattr(value, "_make"):
            return value._replace(**{value._fields[at]: mutated(value[at], rng)})
        parts[at : at + 1] = rng.choice([[], [parts[at]] * 2, [mutated(parts[at], rng)], [mutated(parts[at], rng)]])
        return type(value)(parts)
    return rng.choice([n for n in STRANGE if type(n) is type(value)] * 3 + STRANGE)


class Connector:
    @classmethod
    async def of(cls, endpoint):
        self = cls()
        self.heard, self.answered = [], asyncio.Event()
        self.sock, fds = await asyncio.to_thread(dial, endpoint)
        socket.close(fds[0])
        self.link = Link(self.receive)
        self.link.eof_received = lambda: self.answered.set() or True  # it hangs up only when the test says so
        await self.link.open(self.sock)
        return self

    def receive(self, messages):
        self.heard += messages
        if any(isinstance(message, Slots) and message.op == LAST_ASK for message in messages):
            self.answered.set()

    async def say(self, *messages):
        """Returns why it was rejected, or None if it is still served."""
        self.answered.clear()
        for message in *messages, Complete(LAST_ASK):
            self.link._transport.write(message.data if isinstance(message, Raw) else wire.encode(message))
        await asyncio.wait_for(self.answered.wait(), 60)
        return next((message.why for message in self.heard if isinstance(message, Refused)), None)


class Raw:
    def __init__(self, data):
        self.data = data


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


@asynccontextmanager
async def service(disk=None):
    """A host tier, its coordinator and one sound engine. An error that would end a process fails the test."""
    errors, endpoint = [], engine_endpoint(f"kvtide-test-{secrets.token_hex(6)}")
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    runtime = Runtime(Settings(engine="none", events=True), {"": 1.0})
    budget = runtime.budgets["node"] = NodeBudget(
        read_memory(), 0, 64 * PAGE, lambda size: arena_geometry([PAGE], size)
    )
    server = HostServer(HostPlan(budget.arena, (PAGE,), 0, RAW, endpoint), budget.slabs, disk)
    for_coordinator = listener()
    tasks = [asyncio.create_task(server.run(for_coordinator, listener()))]
    sock, _ = await asyncio.to_thread(dial, for_coordinator[1])
    tasks.append(asyncio.create_task(runtime.serve_host("node", sock)))
    await runtime.all_connected(0)
    runtime.begin()
    runtime.state = "serving"
    sound = await Connector.of(endpoint)
    await sound.say(HELLO._replace(address="sound", incarnation=99), EngineReport(Load(), [], [], {}, {}))
    await eventually(lambda: runtime.core.cluster.ranks)
    incarnation = runtime.core.cluster.ranks[0].incarnation
    try:
        yield runtime, server, endpoint
        assert await sound.say(PrepareLoad(1, KEYS), Complete(1)) is None
        assert runtime.core.cluster.ranks[0].incarnation == incarnation
        await eventually(lambda: len(server.tier.slots.clients) == 2 and not server.tier.pool.in_flight_bytes)
        assert not server.tier.pool.ref_counts.any()
    finally:
        assert not errors and not any(task.done() for task in tasks), (errors, tasks)
        sound.link.close()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        server.arena.close()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (Raw(b"\xc1"), "cannot be decoded"),
        (Raw(b"\x91\xc7\x00\x7d"), "cannot be decoded"),
        (Raw(b"\xdd\xff\xff\xff\xff"), "cannot be decoded"),
        (Purge(1, 0, 0), "tag 'Purge'"),
        (PrepareLoad(2, [KEYS[0]] * 2), "names a page twice"),
        (PrepareLoad(2, [KEYS[0], KEYS[0] + b"\0"]), "a key has 32 bytes"),
        (PrepareLoad(1, KEYS), "open already"),
        (PrepareLoad("2", KEYS), "'PrepareLoad.op': Input should be a valid integer"),
        (STORE._replace(op=2, sizes=pair(PAGE + 1)), "has no slots for"),
        (STORE._replace(op=2, evict_order=pair(1)[1:]), "an eviction order and a label for each"),
        (EngineReport(LOAD._replace(left=pair(-1)), [], [], {}, {}), "'EngineReport.load.left': -1 is not from"),
    ],
)
def test_a_bad_message_ends_its_link_and_its_slots_stay_held_until_the_connector_hangs_up(bad, cause, tmp_path, caplog):
    async def main():
        async with service(disk) as (runtime, server, endpoint):
            connector = await Connector.of(endpoint)
            assert await connector.say(HELLO, STORE) is None
            await eventually(lambda: len(runtime.core.cluster.ranks) == 2 and server.tier.pool.in_flight_bytes)
            assert cause in await connector.say(bad)
            await eventually(lambda: len(runtime.core.cluster.ranks) == 1)
            await eventually(lambda: status_of(runtime).nodes[0].counters["rejected_connectors"] == 1)
            assert server.tier.pool.in_flight_bytes == 2 * PAGE
            connector.link.close()

    disk = Disk(tmp_path, 1 << 20)
    asyncio.run(main())
    assert cause in caplog.text


def test_an_error_in_the_coordinator_ends_only_the_link_whose_message_caused_it(monkeypatch):
    async def main():
        async with service() as (runtime, _, endpoint):
            monkeypatch.setattr(runtime.core.key_states, "claim", lambda *_: 1 / 0)
            connector = await Connector.of(endpoint)
            await connector.say(HELLO, Claim(KEYS[0], KEYS[1]))
            await eventually(lambda: isinstance(connector.heard[-1], Refused))
            assert "ZeroDivisionError" in connector.heard[-1].why
            connector.link.close()

    asyncio.run(main())


def test_an_engine_that_is_not_taken_as_a_rank_shows_in_status_with_the_cause():
    async def main():
        async with service() as (runtime, _, endpoint):
            connector = await Connector.of(endpoint)
            await connector.say(HELLO._replace(pool_bytes=1))
            await eventually(lambda: status_of(runtime).faults)
            assert "cannot hold one block" in status_of(runtime).faults[0].cause
            connector.link.close()
            await eventually(lambda: not status_of(runtime).faults)

    asyncio.run(main())


def test_no_change_to_any_part_of_any_message_reaches_beyond_its_link():
    async def main():
        rng, rejected = random.Random(0), 0
        async with service() as (runtime, _, endpoint):
            for _ in range(tries):
                session, at = list(SESSION), rng.choice([*range(len(SESSION)), 6, 6, 6, 8])
                session[at] = mutated(session[at], rng)
                connector = await Connector.of(endpoint)
                rejected += await connector.say(*session) is not None
                calls = [Call(ResponseStream(), "", lease_id=number) for number in (1, 2)]
                for call in calls:
                    asked = REQUEST._replace(handle=next(runtime.core.handles))
                    runtime.submit(call, RequestState(asked, time.monotonic(), lease_ttl_s=60), runtime.core.models[0])
                await asyncio.sleep(0.001)
                assert status_of(runtime).ready and list(StateCollector(runtime).collect())
                for call in calls:
                    runtime.cancel(call)
                connector.link.close()
                await eventually(lambda: len(runtime.core.cluster.ranks) == 1)
        assert tries / 2 < rejected < tries

    tries = 400
    asyncio.run(main())
