"""The asyncio client."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Self, Unpack

import grpc

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.base import UNARY_METHODS, BaseClient, R, unchanged
from kvtide_service.client.calls import CLOSED, HUNG_UP, REDIAL_S, Calls, Deadline, needs_own_stream, unwrap
from kvtide_service.client.channel import Access
from kvtide_service.client.errors import KVTideError, closed, from_rpc, guarded, translated
from kvtide_service.client.leases import LEASE_METHODS, LeaseStream
from kvtide_service.client.readiness import POLL_S, Readiness
from kvtide_service.client.results import Event


class AsyncInbox:
    """One call's events, for one reader. With `asyncio.Queue` a streamed token costs half as much again."""

    def __init__(self) -> None:
        self._items: deque[Event | KVTideError] = deque()
        self._new_future = asyncio.get_running_loop().create_future
        self._arrived = self._new_future()

    def put(self, item: Event | KVTideError) -> None:
        self._items.append(item)
        if not self._arrived.done():
            self._arrived.set_result(None)

    async def get(self) -> Event:
        if not self._items:
            self._arrived = self._new_future()
            await self._arrived
        return unwrap(self._items.popleft())


class AsyncClient(BaseClient):
    """`Client`, for one event loop: the loop in which it is first used."""

    _grpc = grpc.aio

    def __init__(self, address: str | None = None, **access: Unpack[Access]) -> None:
        super().__init__(address, **access)
        self._stream: tuple[Calls, asyncio.Event, asyncio.Task[None]] | None = None
        self._lease_streams: list[LeaseStream] = []  # the last takes new calls, and the others finish theirs

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._closed = True
        if self._stream:
            calls, _, reader = self._stream
            calls.fail(CLOSED)
            reader.cancel()
        for stream in self._lease_streams:
            stream.fail(CLOSED)
            stream.reader.cancel()
        for channel, _ in self._channels:
            await channel.close(None)

    async def wait_ready(self, timeout: float = 60) -> None:
        readiness = Readiness(self.address, timeout)
        while True:
            self._check_open()
            with self._translated(), readiness.attempt():
                readiness.record(await readiness.check(self._channel))
            if readiness.ready:
                return
            await asyncio.sleep(POLL_S)

    async def import_kv(self, parts: AsyncIterable[pb.KVPart] | Iterable[pb.KVPart]) -> int:
        """As `Client.import_kv`, and it also takes an async iterable."""
        with guarded(parts) as feed:
            return await self._call("Import", feed, lambda response: int(response.tokens), None)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """Closing a channel cancels its calls, which must not look as if the caller's own task was cancelled."""
        try:
            with translated():
                yield
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._closed and task and not task.cancelling():
                raise closed() from None
            raise

    async def _call(  # type: ignore[override]
        self, rpc: str, request: Any, convert: Callable[[Any], R] = unchanged, timeout: float | None = 30
    ) -> R:
        is_lease_call = rpc in LEASE_METHODS
        if is_lease_call:  # `_start` does this for the others
            self._check_open()
            self._tokenizer.name_in(request)
        if is_lease_call and not needs_own_stream(request):
            response = await self._lease_stream().call(rpc, request, timeout)
        else:
            with self._translated():
                response = await self._start(rpc, request, timeout)
        self._tokenizer.learn(response, request)
        return convert(response)

    def _lease_stream(self) -> LeaseStream:
        """Return the stream for a new call. A new token or certificate needs a new stream."""
        streams, stub, metadata = self._lease_streams, self._stub, self._target.metadata
        if not streams or streams[-1].error or streams[-1].stub is not stub or streams[-1].metadata != metadata:
            for stream in streams:
                stream.retire()
            streams[:] = [stream for stream in streams if not stream.error]
            streams.append(LeaseStream(stub, metadata))
        return streams[-1]

    async def _stream_call(self, rpc: str, request: object) -> Any:
        call = self._start(rpc, request)
        try:
            with self._translated():
                async for message in call:
                    yield message
        finally:
            call.cancel()

    async def _generate(self, messages: list[pb.GenerateRequest], convert: Any) -> Any:  # type: ignore[override]
        with ExitStack() as stack:
            inboxes = [stack.enter_context(self._open(message, every_event=False)) for message in messages]
            return convert([result for inbox in inboxes if (result := (await inbox.get()).result)])

    async def _stream_events(self, make_request: Callable[[], pb.GenerateRequest]) -> Any:
        with self._open(make_request(), every_event=True) as inbox:
            while (event := await inbox.get()).result is None:
                yield event
            yield event

    @contextmanager
    def _open(self, request: pb.GenerateRequest, *, every_event: bool) -> Iterator[AsyncInbox]:
        self._check_open()
        alone = needs_own_stream(request)
        if alone or (stream := self._stream) is None or stream[0].error:
            calls = Calls(self._target.reconnect_s, self._tokenizer)
            changed = asyncio.Event()
            stream = calls, changed, asyncio.create_task(self._run_stream(calls, changed))
            self._stream = self._stream if alone else stream
        calls, changed, reader = stream
        inbox = AsyncInbox()
        number = calls.open(request, inbox.put, every_event=every_event)
        changed.set()
        left_s = Deadline(request).left_s
        timer = None if left_s is None else asyncio.get_running_loop().call_later(left_s, inbox.put, Deadline.error())
        try:
            yield inbox
        finally:
            if timer:
                timer.cancel()
            calls.cancel(number)
            changed.set()
            if alone:
                reader.cancel()

    async def _messages(self, calls: Calls, changed: asyncio.Event, attempt: int) -> AsyncIterator[pb.MultiplexRequest]:
        while not calls.error and calls.attempt == attempt:
            if (message := calls.next_message()) is not None:
                yield message
            else:
                changed.clear()
                await changed.wait()

    async def _run_stream(self, calls: Calls, changed: asyncio.Event) -> None:
        try:
            while calls.should_reconnect(await self._read(calls, changed)):
                changed.set()
                await asyncio.sleep(REDIAL_S)
        finally:
            calls.fail(CLOSED)
            changed.set()

    async def _read(self, calls: Calls, changed: asyncio.Event) -> KVTideError:
        messages = self._messages(calls, changed, calls.attempt)
        try:
            async for response in self._stub.Multiplex(messages, metadata=self._target.metadata):
                if calls.receive(response):
                    changed.set()
        except grpc.RpcError as broken:
            return from_rpc(broken)
        except grpc.aio.UsageError:  # the channel was closed just now
            return CLOSED
        return HUNG_UP


def _as_coroutine(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a shared method a coroutine function, which checks its arguments when it is awaited."""

    @wraps(method)
    async def coroutine(*arguments: Any, **options: Any) -> Any:
        return await method(*arguments, **options)

    return coroutine


for _method in UNARY_METHODS:
    setattr(AsyncClient, _method.__name__, _as_coroutine(_method))
