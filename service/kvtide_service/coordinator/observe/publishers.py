"""The two ways out for KV events: vLLM's ZMQ sockets, and Watch."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

import msgpack
import zmq
import zmq.asyncio

from kvtide.errors import InputError
from kvtide.memory.vectors import batches
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.coordinator.observe.kv_events import Events, KVEvent
from kvtide_service.net.addresses import split_address
from kvtide_service.settings.config import Settings

log = logging.getLogger(__name__)

REPLAY_BATCHES, REPLAY_BYTES = 10_000, 16 << 20  # for each rank
WATCH_BATCHES = 1024  # a watcher that is further behind starts again from a snapshot
MESSAGE_TOKENS = 1 << 19
END = (-1).to_bytes(8, signed=True)


class Publisher:
    """One rank's PUB socket, and its ROUTER for replays."""

    def __init__(self, context: zmq.asyncio.Context, settings: Settings, events: Events, rank: int) -> None:
        self._events, self._rank, self._topic = events, rank, settings.events_topic.encode()
        self._kept: deque[tuple[int, bytes]] = deque()
        self._kept_bytes = 0
        self._socket = _bind(context, zmq.PUB, "--events-listen", settings.events_listen or "", rank)
        if replay := settings.events_replay_listen:
            router = _bind(context, zmq.ROUTER, "--events-replay-listen", replay, rank)
            self._replaying = asyncio.create_task(self._replay(router))

    def send(self, number: int, events: list[KVEvent]) -> None:
        payload = self._encode(events)
        self._socket.send_multipart([self._topic, number.to_bytes(8), payload])
        self._kept.append((number, payload))
        self._kept_bytes += len(payload)
        while len(self._kept) > REPLAY_BATCHES or self._kept_bytes > REPLAY_BYTES:
            self._kept_bytes -= len(self._kept.popleft()[1])

    def _encode(self, events: list[KVEvent]) -> bytes:
        return bytes(msgpack.packb([time.time(), events, self._rank]))

    async def _replay(self, router: zmq.asyncio.Socket) -> None:
        """A gap that reaches further back than what is kept is closed with a snapshot, under the latest number."""
        while True:
            match await router.recv_multipart():
                case [client, b"", start] if len(start) == 8:
                    first, end = int.from_bytes(start), self._events.numbers[self._rank]
                    missed = [batch for batch in self._kept if batch[0] >= first]
                    if len(missed) < end - first:
                        missed = [(end - 1, self._encode(self._events.snapshot(self._rank)))]
                    for number, payload in missed:
                        await router.send_multipart([client, b"", self._topic, number.to_bytes(8), payload])
                    await router.send_multipart([client, b"", b"", END, b""])
            await asyncio.sleep(0)


@contextmanager
def publishing(settings: Settings, events: Events, faults: dict[tuple[str, str], str]) -> Iterator[None]:
    context, publishers = zmq.asyncio.Context(), dict[int, Publisher | None]()

    def send(rank: int, number: int, batch: list[KVEvent]) -> None:
        if rank not in publishers:
            publishers[rank] = None
            try:
                publishers[rank] = Publisher(context, settings, events, rank)
            except InputError as error:
                log.error("rank %d publishes no events: %s", rank, error)
                faults["events", str(rank)] = str(error)
        if publisher := publishers[rank]:
            publisher.send(number, batch)

    try:
        publishers |= {rank: Publisher(context, settings, events, rank) for rank in range(settings.ranks or 1)}
        events.listeners.append(send)
        yield
    finally:
        events.listeners.clear()
        context.destroy(linger=0)


async def watch(events: Events) -> AsyncGenerator[pb.KVEventBatch, None]:
    """A snapshot of every rank, and then their changes."""
    due, woken, behind = deque[tuple[int, int, list[KVEvent]]](), asyncio.Event(), True

    def listen(rank: int, number: int, batch: list[KVEvent]) -> None:
        nonlocal behind
        if not (behind := behind or len(due) >= WATCH_BATCHES + len(events.numbers)):
            due.append((rank, number, batch))
        woken.set()

    events.listeners.append(listen)
    try:
        while True:
            if behind:
                due.clear()
                due += ((rank, count - 1, events.snapshot(rank)) for rank, count in sorted(events.numbers.items()))
                behind = False
            if due:
                rank, number, batch = due.popleft()
                sizes = (len(event.get("token_ids", ())) + len(event.get("block_hashes", ())) for event in batch)
                for some in batches(sizes, MESSAGE_TOKENS):
                    yield pb.KVEventBatch(rank=rank, sequence=number, events=map(_message, batch[some]))
            else:
                woken.clear()
                await woken.wait()
    finally:
        if listen in events.listeners:
            events.listeners.remove(listen)


def _message(event: KVEvent) -> pb.KVEvent:
    salt = event["extra_keys"][0][-1] if "extra_keys" in event else None
    return pb.KVEvent(salt=salt, **{name: event[name] for name in event.keys() - {"extra_keys", "lora_id"}})


def _bind(context: zmq.asyncio.Context, kind: int, flag: str, address: str, rank: int) -> zmq.asyncio.Socket:
    (host, port), sock = split_address(address), context.socket(kind)
    sock.sndhwm, sock.maxmsgsize, sock.ipv6 = 2 * REPLAY_BATCHES, 1024, ":" in host
    try:
        sock.bind(f"tcp://{address.rpartition(':')[0].replace('localhost', '127.0.0.1')}:{port + rank}")
    except zmq.ZMQError as error:
        sock.close()
        raise InputError(f"cannot listen on port {port + rank} of {host}: {error.strerror}. Change {flag}.") from None
    return sock
