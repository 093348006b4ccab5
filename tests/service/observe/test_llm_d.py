"""KV events over real ZMQ sockets, read by the rules of llm-d's router."""

import asyncio
from collections import Counter, defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import msgpack
import pytest
import zmq
import zmq.asyncio

from kvtide.core.coordinator.outputs import TiersReset
from kvtide.core.pages.keys import root_key
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.request import new_request
from kvtide.layout.groups import Group, Layout
from kvtide_service.coordinator.observe import publishers
from kvtide_service.coordinator.observe.kv_events import Events
from kvtide_service.settings.config import Settings
from serving import free_port
from simulated import BLOCK, Sim, tokens

HYBRID = Layout((Group("window", (0,), 1, 8, 2 * BLOCK), Group("full", (1,), 1, 8)), BLOCK, "fp16", 4096, 1000)
ADDRESSES = {0: "http://10.0.0.1:8000/v1", 1: "http://10.0.0.1:8000", 2: "10.0.0.2:8000"}  # only ever text in a topic


class Router:
    """Indexes by the topic's pod, skips groups that it cannot match prefixes in, and counts a pod's repeated stores."""

    def __init__(self):
        self.pods, self.kinds, self._prefixes = defaultdict(Counter), set(), {None: ()}

    def apply(self, topic, number, payload):
        kv, pod, model = topic.decode().split("@")
        assert (kv, model) == ("kv", "org/model")
        for event in msgpack.unpackb(payload)[1]:
            if event["type"] == "AllBlocksCleared":
                self.pods[pod].clear()
            elif event["type"] == "BlockStored":
                self.kinds.add((event["group_idx"], event["kv_cache_spec_kind"], event["kv_cache_spec_sliding_window"]))
                if event["kv_cache_spec_kind"] in ("full_attention", "mla_attention"):
                    prefix = self._prefixes[event["parent_block_hash"]]
                    for at, name in enumerate(event["block_hashes"]):
                        prefix = self._prefixes[name] = (*prefix, *event["token_ids"][at * BLOCK : (at + 1) * BLOCK])
                        self.pods[pod][prefix] += 1

    def blocks(self):
        return {pod: prefixes.total() for pod, prefixes in self.pods.items() if prefixes}

    async def reads(self, socket, blocks):
        async with asyncio.timeout(30):
            while self.blocks() != blocks:
                self.apply(*await socket.recv_multipart())


@contextmanager
def publishing(**flags):
    """Three ranks behind connectors, of which the first two are in one pod."""
    sim = Sim(64 * BLOCK, ranks=3, layout=HYBRID)
    core = sim.coordinator
    events, context = Events(core), zmq.asyncio.Context()
    for rank, address in ADDRESSES.items():
        core.cluster.ranks[rank].address = address
        core.cluster.ranks[rank].served_name = "org/model"
        events.handle(TiersReset(rank))

    def store(rank, seed, blocks):
        request = new_request(seed, tokens(seed, blocks * BLOCK), 1, root_key(b""), BLOCK, reuse=True)
        events.learn(Scope(""), request, core.models[0].footprint)
        window, full = Prefix.whole(request.keys, sim.model.footprint).keys
        events.changed((rank, "GPU"), [Change(True, full + window[-2:])])

    def lose(rank):
        sim.kill_rank(rank)
        events.handle(TiersReset(rank))

    settings = Settings.load({"engine": "none", **flags})
    runtime = SimpleNamespace(settings=settings, faults={}, core=core)
    try:
        with publishers.publishing(runtime, events):
            yield SimpleNamespace(store=store, lose=lose, context=context)
    finally:
        context.destroy(linger=0)


def test_a_router_that_binds_follows_each_pod_although_it_comes_late_and_restarts():
    async def main():
        def bind():
            socket = served.context.socket(zmq.SUB)
            socket.subscribe(b"kv@")
            socket.bind(f"tcp://{address}")
            return socket, Router()

        with publishing(events_connect=address) as served:
            served.store(0, 1, 3)
            served.store(1, 2, 4)
            socket, router = bind()
            await router.reads(socket, {"10.0.0.1:8000": 7})
            served.store(2, 3, 5)
            await router.reads(socket, {"10.0.0.1:8000": 7, "10.0.0.2:8000": 5})
            assert router.kinds == {(0, "sliding_window", 2 * BLOCK), (1, "full_attention", None)}

            served.context.destroy(linger=0)  # which waits until the port is free
            served.context = zmq.asyncio.Context()
            socket, router = bind()
            await router.reads(socket, {"10.0.0.1:8000": 7, "10.0.0.2:8000": 5})
            served.lose(0)
            served.lose(2)
            await router.reads(socket, {"10.0.0.1:8000": 4})
            served.context.destroy(linger=0)

    address = f"127.0.0.1:{free_port()}"
    asyncio.run(main())


@pytest.mark.parametrize(
    ("kept", "longest", "first", "numbers"),
    [(100, 100, 3, range(3, 11)), (2, 100, 0, range(11)), (2, 100, 3, range(3, 11)), (2, 5, 0, range(1))],
    ids=["kept", "dropped", "dropped after a gap", "too long"],
)
def test_a_replay_begins_at_the_number_asked_for_and_leaves_none_out(kept, longest, first, numbers, monkeypatch):
    async def main():
        with publishing(events_listen=f"127.0.0.1:{port}", events_replay_listen=f"127.0.0.1:{port + 3}") as served:
            for seed in range(10):
                served.store(0, seed, 1)
            dealer, router, replayed = served.context.socket(zmq.DEALER), Router(), []
            dealer.connect(f"tcp://127.0.0.1:{port + 3}")
            await dealer.send_multipart([b"", first.to_bytes(8)])
            while (frames := await asyncio.wait_for(dealer.recv_multipart(), 30))[-1]:
                replayed.append(int.from_bytes(frames[2]))
                router.apply(*frames[1:])
            assert replayed == list(numbers)
            assert router.blocks() == {"10.0.0.1:8000": 8 if kept == 100 else 10}

    monkeypatch.setattr(publishers, "REPLAY_BATCHES", kept)
    monkeypatch.setattr(publishers, "LONGEST_REPLAY", longest)
    port = free_port(6)
    asyncio.run(main())
