"""KV events from a real service, over ZMQ and gRPC."""

import os
import signal
import threading
from contextlib import suppress

import msgpack
import pytest
import zmq

from kvtide.errors import InputError
from kvtide_service import KVTideError
from kvtide_service.settings.config import Settings
from router import Index
from serving import free_port, prompt, serve_checking, until

RANKS = range(2)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    port = free_port(5)
    sizes = "--ranks", 2, "--device-tokens", 512, "--block-size", 16, "--host-size", "64KiB", "--disk-size", "1MiB"
    events = "--events-listen", f"127.0.0.1:{port}", "--events-replay-listen", f"127.0.0.1:{port + 2}"
    events += "--events-connect", f"127.0.0.1:{port + 4}"
    with serve_checking(
        *sizes, *events, "--events-topic", "kv@x", "--disk-path", tmp_path_factory.mktemp("d")
    ) as served:
        served.port, served.prompts = port, []
        yield served


def converse(served, seeds):
    """Two turns each, of more than the devices and the host tier hold."""
    for seed in seeds:
        tokens = prompt(seed % 3, 40) + prompt(seed, 60)
        for _ in range(2):
            tokens = tokens + served.client.generate(tokens, 40).tokens
        served.prompts.append(tokens)
    served.wait_idle()


class Subscriber:
    def __init__(self, context, port, rank, index):
        self.rank, self.index, self.next, self.payloads = rank, index, 0, []
        self.live, self.replay = context.socket(zmq.SUB), context.socket(zmq.DEALER)
        self.live.subscribe(b"kv@")
        self.live.connect(f"tcp://127.0.0.1:{port + rank}")
        self.replay.connect(f"tcp://127.0.0.1:{port + 2 + rank}")
        self.replay.rcvtimeo = 30_000

    def catch_up(self):
        self.replay.send_multipart([b"", self.next.to_bytes(8)])
        while (frames := self.replay.recv_multipart())[-1]:
            self._apply(*frames[1:])

    def read(self, *, lose=False):
        gaps = 0
        while self.live.poll(50):
            frames = self.live.recv_multipart()
            if lose:
                continue
            if int.from_bytes(frames[1]) > self.next:
                gaps += 1
                self.catch_up()
            self._apply(*frames)
        return gaps

    def _apply(self, topic, number, payload):
        if int.from_bytes(number) >= self.next:
            _, events, rank = msgpack.unpackb(payload)
            assert (topic, rank) == (b"kv@x", self.rank)
            self.next = int.from_bytes(number) + 1
            self.payloads.append(payload)
            for event in events:
                self.index.apply(rank, event)


@pytest.fixture
def subscribers(served):
    context, index = zmq.Context(), Index()
    yield [Subscriber(context, served.port, rank, index) for rank in RANKS]
    context.destroy(linger=0)


def test_an_index_built_from_the_events_equals_lookup_also_after_a_gap_and_a_lost_rank(served, subscribers):
    def agrees():
        gaps.extend(one.read() for one in subscribers)
        return index.agrees_with(served.client, served.prompts)

    index, gaps = subscribers[0].index, []
    converse(served, range(10, 25))
    for one in subscribers:
        one.catch_up()
    until(agrees)
    assert all(any(index.lookup(0, tokens)[tier] for tokens in served.prompts) for tier in range(3))

    converse(served, range(25, 30))
    for one in subscribers:
        one.read(lose=True)
    assert not agrees()
    os.kill(pid := served.client.status().ranks[1].pid, signal.SIGKILL)
    until(lambda: [rank for rank in served.client.status().ranks[1:] if rank.pid != pid and rank.grant_bytes], 90)
    converse(served, range(30, 33))
    until(agrees)
    assert sum(gaps)


def test_a_router_that_binds_its_own_socket_gets_what_was_cached_before_and_what_follows(served):
    def agrees():
        while socket.poll(50):
            _, events, rank = msgpack.unpackb(socket.recv_multipart()[2])
            for event in events:
                index.apply(rank, event)
        return index.agrees_with(served.client, served.prompts)

    index = Index()
    converse(served, [35])
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"kv@")
        socket.bind(f"tcp://127.0.0.1:{served.port + 4}")
        until(agrees)
        converse(served, [36])
        until(agrees)
    assert any(index.stored.values())


def test_watch_begins_with_all_that_is_cached_and_follows_an_invalidation(served):
    def follow():
        with suppress(KVTideError):
            for batch in served.client.watch():
                for event in batch.events:
                    with lock:
                        index.apply(batch.rank, {field.name: value for field, value in event.ListFields()})

    def agrees():
        with lock:
            return index.agrees_with(served.client, served.prompts)

    index, lock = Index(), threading.Lock()
    served.client.invalidate(salt="")
    converse(served, range(40, 44))
    threading.Thread(target=follow, daemon=True).start()
    until(agrees)
    converse(served, range(44, 48))
    until(agrees)
    assert any(index.stored.values())
    served.client.invalidate(salt="")
    until(lambda: not any(index.stored.values()))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"events_listen": "0.0.0.0:5557"}, "every prompt"),
        ({"events_listen": "127.0.0.1:0"}, "fixed port"),
        ({"events_connect": "router.invalid:5557"}, "every prompt"),
        ({"events_replay_listen": "127.0.0.1:5557"}, "needs --events-listen"),
    ],
)
def test_events_are_not_opened_by_mistake(flags, cause):
    with pytest.raises(InputError, match=cause):
        Settings.load({"model": "m", **flags})
