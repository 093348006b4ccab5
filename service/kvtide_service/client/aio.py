"""The asyncio client."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Self, Unpack

import grpc

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import CoordinatorStub
from kvtide_service.client import requests
from kvtide_service.client.calls import CLOSED, HUNG_UP, REDIAL_S, Calls, Deadline, travels_alone, unwrap
from kvtide_service.client.channel import Access, Target
from kvtide_service.client.errors import KVTideError, Source, closed, from_rpc, translated
from kvtide_service.client.readiness import POLL_S, Readiness
from kvtide_service.client.requests import Options, Range, TokenIds
from kvtide_service.client.results import Event, Hit, Lease, Result, hits_of
from kvtide_service.client.tokenizer import KnownTokenizer
from kvtide_service.net.addresses import DEFAULT_ADDRESS


class Inbox:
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


class AsyncClient:
    """`Client`, for one event loop: the loop in which it is first used."""

    def __init__(self, address: str = DEFAULT_ADDRESS, **access: Unpack[Access]) -> None:
        self.address, self._target = address, Target(address, **access)
        self._tokenizer = KnownTokenizer()
        self._closed = False
        self._stream: tuple[Calls, asyncio.Event, asyncio.Task[None]] | None = None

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
        await self._channel.close(None)

    async def wait_ready(self, timeout: float = 60) -> None:
        self._check_open()
        readiness = Readiness(self._channel, self.address, timeout)
        while True:
            with self._translated(), readiness.attempt():
                readiness.hear(await readiness.ask())
            if readiness.ready:
                return
            await asyncio.sleep(POLL_S)
            self._check_open()

    async def generate(self, token_ids: TokenIds, max_new_tokens: int = 64, **options: Unpack[Options]) -> Result:
        return (await self._results([requests.generate_request(token_ids, max_new_tokens, **options)]))[0]

    async def generate_n(
        self, token_ids: TokenIds, n: int, max_new_tokens: int = 64, **options: Unpack[Options]
    ) -> list[Result]:
        return await self._results(
            requests.siblings(requests.generate_request(token_ids, max_new_tokens, **options), n)
        )

    async def stream(
        self, token_ids: TokenIds, max_new_tokens: int = 64, **options: Unpack[Options]
    ) -> AsyncGenerator[Event, None]:
        with self._call(requests.generate_request(token_ids, max_new_tokens, **options), every_event=True) as inbox:
            while (event := await inbox.get()).result is None:
                yield event
            yield event

    async def admit(
        self,
        token_ids: TokenIds,
        max_new_tokens: int,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        priority: int = 0,
        ttl: float = 0,
        timeout: float | None = None,
    ) -> Lease:
        request = requests.admit_request(requests.prompt(token_ids, salt, adapter), max_new_tokens, priority, ttl)
        return Lease.of(await self._ask("Admit", request, timeout))

    async def renew(self, lease: Lease) -> Lease:
        return lease.renewed(await self._ask("Renew", pb.LeaseId(lease_id=lease.id)))

    async def release(self, lease: Lease) -> None:
        await self._ask("Release", pb.LeaseId(lease_id=lease.id))

    async def suspend(self, request_id: str) -> None:
        await self._ask("Suspend", pb.RequestId(request_id=request_id))

    async def resume(self, request_id: str) -> None:
        await self._ask("Resume", pb.RequestId(request_id=request_id))

    async def lookup(self, token_ids: TokenIds, *, salt: str | None = None, adapter: str | None = None) -> list[Hit]:
        return hits_of(await self._ask("Lookup", pb.LookupRequest(prompt=requests.prompt(token_ids, salt, adapter))))

    async def prefetch(
        self, token_ids: TokenIds, *, salt: str | None = None, adapter: str | None = None
    ) -> pb.PrefetchResponse:
        request = pb.PromptRequest(prompt=requests.prompt(token_ids, salt, adapter))
        response: pb.PrefetchResponse = await self._ask("Prefetch", request)
        return response

    async def offload(
        self, token_ids: TokenIds, *, salt: str | None = None, adapter: str | None = None
    ) -> pb.OffloadResponse:
        request = pb.PromptRequest(prompt=requests.prompt(token_ids, salt, adapter))
        response: pb.OffloadResponse = await self._ask("Offload", request)
        return response

    async def retain(
        self, token_ids: TokenIds, ranges: Iterable[Range], *, salt: str | None = None, adapter: str | None = None
    ) -> int:
        request = requests.retain_request(requests.prompt(token_ids, salt, adapter), ranges)
        return int((await self._ask("Retain", request)).blocks)

    async def invalidate(
        self, *, salt: str | None = None, adapter: str | None = None, model: str | None = None
    ) -> pb.InvalidateResponse:
        request = requests.invalidate_request(salt=salt, adapter=adapter, model=model)
        response: pb.InvalidateResponse = await self._ask("Invalidate", request)
        return response

    def export_kv(
        self, token_ids: TokenIds, *, salt: str | None = None, adapter: str | None = None
    ) -> AsyncGenerator[pb.KVPart, None]:
        return self._stream_of("Export", pb.PromptRequest(prompt=requests.prompt(token_ids, salt, adapter)))

    async def import_kv(self, parts: AsyncIterable[pb.KVPart] | Iterable[pb.KVPart]) -> int:
        with Source() as source:
            guarded = source.guard(parts) if isinstance(parts, Iterable) else source.guard_async(parts)
            return int((await self._ask("Import", guarded, None)).tokens)

    def watch(self) -> AsyncGenerator[pb.KVEventBatch, None]:
        return self._stream_of("Watch", pb.Empty())

    async def drain(self, node: str, *, undo: bool = False) -> pb.StatusResponse:
        status: pb.StatusResponse = await self._ask("Drain", pb.DrainRequest(node=node, undo=undo))
        return status

    async def describe(self) -> pb.Description:
        description: pb.Description = await self._ask("Describe", pb.Empty())
        return description

    async def set_budget(self, size_bytes: int, *, node: str = "") -> pb.StatusResponse:
        status: pb.StatusResponse = await self._ask("SetBudget", requests.budget_request(size_bytes, node))
        return status

    async def status(self, timeout: float = 30) -> pb.StatusResponse:
        status: pb.StatusResponse = await self._ask("Status", pb.Empty(), timeout)
        return status

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        channel: grpc.aio.Channel = self._target.channel(grpc.aio)
        return channel

    @cached_property
    def _stub(self) -> Any:
        return CoordinatorStub(self._channel)  # type: ignore[no-untyped-call]

    def _check_open(self) -> None:
        if self._closed:
            raise closed()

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

    async def _ask(self, method: str, request: object, timeout: float | None = 30) -> Any:
        self._check_open()
        self._tokenizer.name_in(request)
        with self._translated():
            response = await getattr(self._stub, method)(request, timeout=timeout, metadata=self._target.metadata)
        self._tokenizer.learn(response)
        return response

    async def _stream_of(self, method: str, request: object) -> AsyncGenerator[Any, None]:
        self._check_open()
        self._tokenizer.name_in(request)
        call = getattr(self._stub, method)(request, metadata=self._target.metadata)
        try:
            with self._translated():
                async for message in call:
                    yield message
        finally:
            call.cancel()

    async def _results(self, messages: list[pb.GenerateRequest]) -> list[Result]:
        with ExitStack() as stack:
            inboxes = [stack.enter_context(self._call(message, every_event=False)) for message in messages]
            return [result for inbox in inboxes if (result := (await inbox.get()).result)]

    @contextmanager
    def _call(self, request: pb.GenerateRequest, *, every_event: bool) -> Iterator[Inbox]:
        self._check_open()
        alone = travels_alone(request)
        if alone or (stream := self._stream) is None or stream[0].error:
            calls, changed = Calls(self._target.reconnect_s, self._tokenizer), asyncio.Event()
            stream = calls, changed, asyncio.create_task(self._carry(calls, changed))
            self._stream = self._stream if alone else stream
        (calls, changed, reader), inbox = stream, Inbox()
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

    async def _carry(self, calls: Calls, changed: asyncio.Event) -> None:
        try:
            while calls.broke(await self._read(calls, changed)):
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
