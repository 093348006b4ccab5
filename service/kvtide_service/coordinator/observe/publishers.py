"""Sends KV events to routers: over ZMQ as vLLM does, and through the Watch call."""

import asyncio
import logging
import re
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from itertools import chain

import msgpack
import zmq
import zmq.asyncio

from kvtide.core.host.batches import batches
from kvtide.errors import InputError
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.coordinator.observe.kv_events import CLEARED, Events, KVEvent
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.net.addresses import split_address

log = logging.getLogger(__name__)

REPLAY_BATCHES, REPLAY_BYTES = 10_000, 16 << 20  # kept for each rank
LONGEST_REPLAY = 50_000  # batches, including empty ones
WATCH_BATCHES = 1024  # a watcher that is further behind starts again from a snapshot
MESSAGE_TOKENS = 1 << 19
END = (-1).to_bytes(8, signed=True)


def _frames(topic: bytes, rank: int, number: int, events: list[KVEvent]) -> list[bytes]:
    return [topic, number.to_bytes(8), msgpack.packb([time.time(), events, rank])]


class BoundPublisher:
    """One rank's sockets for `--events-listen`: a PUB socket, and a ROUTER for replays."""

    def __init__(self, context: zmq.asyncio.Context, runtime: Runtime, events: Events, rank: int) -> None:
        self._events = events
        self._rank = rank
        self._topic = b""
        self._kept: deque[list[bytes]] = deque()  # the latest batches, with consecutive numbers
        self._kept_bytes = 0
        self._socket = _open(context, zmq.PUB, "--events-listen", runtime.settings.events_listen or "", rank)
        if replay := runtime.settings.events_replay_listen:
            router = _open(context, zmq.ROUTER, "--events-replay-listen", replay, rank)
            self._replaying = asyncio.create_task(self._serve_replays(router))

    def send(self, topic: bytes, number: int, events: list[KVEvent]) -> None:
        self._topic = topic
        frames = _frames(topic, self._rank, number, events)
        self._socket.send_multipart(frames)
        self._kept.append(frames)
        self._kept_bytes += len(frames[-1])
        while len(self._kept) > min(REPLAY_BATCHES, number + 1) or self._kept_bytes > REPLAY_BYTES:
            self._kept_bytes -= len(self._kept.popleft()[-1])

    async def _serve_replays(self, router: zmq.asyncio.Socket) -> None:
        while True:
            match await router.recv_multipart():
                case [client, b"", start] if len(start) == 8:
                    for sent, frames in enumerate(chain(self._replay(int.from_bytes(start)), [[b"", END, b""]])):
                        await router.send_multipart([client, b"", *frames])
                        if sent % 256 == 255:
                            await asyncio.sleep(0)
            await asyncio.sleep(0)

    def _replay(self, first: int) -> Iterator[list[bytes]]:
        """The batches from number `first` on, with no number left out, since llm-d rejects any other replay.

        If some are no longer kept, the first is a snapshot and the rest are empty. If that would be too many, the
        rank's numbers start again from zero, which a router takes for a restart.
        """
        if self._events.numbers.get(self._rank, 0) - first > LONGEST_REPLAY:
            self._events.restart_numbers(self._rank)
        end = self._events.numbers.get(self._rank, 0)
        if end - first <= len(self._kept):
            yield from list(self._kept)[len(self._kept) - (end - first) :]
            return
        topic = self._topic
        yield _frames(topic, self._rank, first, self._events.snapshot(self._rank))
        yield from (_frames(topic, self._rank, number, []) for number in range(first + 1, end))


class ConnectedPublisher:
    """The socket for `--events-connect`, which sends all ranks' events to a router that has bound its own.

    Such a router asks for no replays. So it gets a snapshot whenever it subscribes, as it does after a restart.
    """

    def __init__(self, context: zmq.asyncio.Context, address: str, events: Events) -> None:
        self._events = events
        self._topics: dict[int, bytes] = {}
        self._socket = _open(context, zmq.XPUB, "--events-connect", address)
        self._serving = asyncio.create_task(self._serve_subscriptions())

    def send(self, topic: bytes, rank: int, number: int, events: list[KVEvent]) -> None:
        self._topics[rank] = topic
        if events[0] is CLEARED:
            # llm-d clears all blocks of the topic's pod, so the other ranks of that pod must announce theirs again.
            self._send_snapshots([other for other in self._topics if self._topics[other] == topic])
        else:
            self._socket.send_multipart(_frames(topic, rank, number, events))

    async def _serve_subscriptions(self) -> None:
        while True:
            if (await self._socket.recv()).startswith(b"\x01"):
                self._send_snapshots(list(self._topics))
            await asyncio.sleep(0)

    def _send_snapshots(self, ranks: list[int]) -> None:
        """Clear all of these ranks before announcing the blocks of any."""
        cleared = [(rank, [CLEARED]) for rank in ranks]
        for rank, events in chain(cleared, ((rank, self._events.snapshot(rank)[1:]) for rank in ranks)):
            self._socket.send_multipart(_frames(self._topics[rank], rank, self._events.numbers[rank] - 1, events))


@contextmanager
def publishing(runtime: Runtime, events: Events) -> Iterator[None]:
    """Publish the events over ZMQ, on the sockets that the settings name."""
    settings = runtime.settings
    context = zmq.asyncio.Context()
    bound: dict[int, BoundPublisher | None] = {}  # None if the rank's port could not be opened
    topics: dict[int, bytes] = {}

    def send(rank: int, number: int, batch: list[KVEvent]) -> None:
        # A rank that has gone has no address, and is cleared under its last topic.
        if rank not in topics or (batch[0] is CLEARED and events.has_rank(rank)):
            topics[rank] = _topic(runtime, rank)
        if connected:
            connected.send(topics[rank], rank, number, batch)
        if settings.events_listen and rank not in bound:
            bound[rank] = None
            try:
                bound[rank] = BoundPublisher(context, runtime, events, rank)
            except InputError as error:
                log.error("rank %d publishes no events: %s", rank, error)
                runtime.faults["events", str(rank)] = str(error)
        if publisher := bound.get(rank):
            publisher.send(topics[rank], number, batch)

    try:
        connected = ConnectedPublisher(context, settings.events_connect, events) if settings.events_connect else None
        if settings.events_listen:
            bound |= {rank: BoundPublisher(context, runtime, events, rank) for rank in range(settings.ranks or 1)}
        events.listeners.append(send)
        for rank in list(events.numbers):
            events.restart_numbers(rank)  # an engine that registered first has had events that nobody sent
        yield
    finally:
        events.listeners.clear()
        context.destroy(linger=0)


def _topic(runtime: Runtime, rank: int) -> bytes:
    """`--events-topic`, filled in. llm-d names a pod by HOST:PORT, so only that part of an engine's URL is used."""
    view = runtime.core.cluster.ranks.get(rank)
    address = re.sub(r"^\w+://([^/]*@)?|/.*", "", view.address if view else "") or f"rank-{rank}"
    fields = {"{address}": address, "{model}": view.served_name if view else runtime.settings.model}
    return re.sub(r"{address}|{model}", lambda field: fields[field[0]], runtime.settings.events_topic).encode()


async def watch(events: Events) -> AsyncGenerator[pb.KVEventBatch, None]:
    """A snapshot of every rank, and then their changes."""
    due: deque[tuple[int, int, str, list[KVEvent]]] = deque()
    woken = asyncio.Event()
    behind = True

    def listen(rank: int, number: int, batch: list[KVEvent]) -> None:
        nonlocal behind
        if not (behind := behind or len(due) >= WATCH_BATCHES + len(events.numbers)):
            due.append((rank, number, events.model_of(rank), batch))
        woken.set()

    events.listeners.append(listen)
    try:
        while True:
            if behind:
                due.clear()
                for rank, count in sorted(events.numbers.items()):
                    due.append((rank, count - 1, events.model_of(rank), events.snapshot(rank)))
                behind = False
            if due:
                rank, number, model, batch = due.popleft()
                sizes = (len(event.get("token_ids", ())) + len(event.get("block_hashes", ())) for event in batch)
                for some in batches(sizes, MESSAGE_TOKENS):
                    yield pb.KVEventBatch(rank=rank, sequence=number, model=model, events=map(_message, batch[some]))
            else:
                woken.clear()
                await woken.wait()
    finally:
        if listen in events.listeners:
            events.listeners.remove(listen)


def _message(event: KVEvent) -> pb.KVEvent:
    salt = event["extra_keys"][0][-1] if "extra_keys" in event else None
    return pb.KVEvent(salt=salt, **{name: event[name] for name in event.keys() - {"extra_keys", "lora_id"}})


def _open(context: zmq.asyncio.Context, kind: int, flag: str, address: str, rank: int = 0) -> zmq.asyncio.Socket:
    """An XPUB socket is connected to the address. Any other is bound to its port plus the rank."""
    host, port = split_address(address)
    endpoint = f"tcp://{'127.0.0.1' if host == 'localhost' else address.rpartition(':')[0]}:{port + rank}"
    sock = context.socket(kind)
    sock.sndhwm = 2 * (LONGEST_REPLAY + 1 if kind == zmq.ROUTER else REPLAY_BATCHES)  # ZMQ may count half of it late
    sock.maxmsgsize = 1024
    sock.ipv6 = ":" in host
    try:
        if kind == zmq.XPUB:
            sock.xpub_verbose = True  # a router that reconnects repeats its subscription
            sock.connect(endpoint)
        else:
            sock.bind(endpoint)
    except zmq.ZMQError as error:
        sock.close()
        raise InputError(f"cannot use port {port + rank} of {host}: {error.strerror}. Change {flag}.") from None
    return sock
