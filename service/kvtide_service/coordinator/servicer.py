"""The gRPC methods."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import wraps
from typing import Any, TypeVar

from grpc import StatusCode

from kvtide.core.directory import cached_tokens
from kvtide.core.keys import page_keys
from kvtide.core.prefix import Prefix
from kvtide.core.queue import Entry
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError, error_for
from kvtide_service.coordinator.calls import Call, Outlet
from kvtide_service.coordinator.hub import Hub, cached_of
from kvtide_service.coordinator.status import status_of
from kvtide_service.coordinator.validation import within
from kvtide_service.limits import DEFAULT_LEASE_S, MAX_CALLS_PER_STREAM, MAX_LEASE_S, MAX_PRIORITY

Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])


def _rpc(method: Method) -> Method:
    """Turns a KVTideError into the call's status."""

    @wraps(method)
    async def handle(self: "Servicer", request: Any, context: Any) -> Any:
        try:
            return await method(self, request, context)
        except KVTideError as error:
            await context.abort(error.code, str(error))

    return handle  # type: ignore[return-value]


class Servicer:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    @_rpc
    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        call = Call(Outlet())
        self._open(call, request)
        try:
            while True:
                await call.outlet.take()
                end, tokens = call.end, call.unsent()
                if tokens or isinstance(end, pb.Summary):
                    await context.write(
                        pb.GenerateEvent(token_ids=tokens, summary=end if isinstance(end, pb.Summary) else None)
                    )
                if isinstance(end, KVTideError):
                    raise end
                if end:
                    return
        finally:
            self._hub.cancel(call)

    @_rpc
    async def Multiplex(self, requests: AsyncIterator[pb.MultiplexRequest], context: Any) -> None:
        outlet, calls = Outlet(), dict[int, Call]()
        reader = asyncio.create_task(self._read(requests, outlet, calls))
        reader.add_done_callback(lambda _: outlet.woken.set())
        try:
            while not reader.done() or (reader.result() is None and calls):
                if due := await outlet.take():
                    await context.write(_response(due, calls))
        finally:
            reader.cancel()
            for call in calls.values():
                self._hub.cancel(call)

    @_rpc
    async def Admit(self, request: pb.AdmitRequest, context: Any) -> pb.Lease:
        hub, call = self._hub, Call(Outlet())
        within("ttl_s", request.ttl_s, 0, MAX_LEASE_S)
        within("priority", request.priority, -MAX_PRIORITY, MAX_PRIORITY)
        asked = hub.rules.request(next(hub.core.handles), request.prompt, request.max_new_tokens)
        hub.submit(
            call, entry := Entry(asked, time.monotonic(), request.priority, lease_s=request.ttl_s or DEFAULT_LEASE_S)
        )
        try:
            await call.outlet.take()
        except asyncio.CancelledError:
            hub.cancel(call)
            raise
        if isinstance(call.end, KVTideError):
            raise call.end
        return _lease(entry)

    @_rpc
    async def Renew(self, request: pb.LeaseId, context: Any) -> pb.Lease:
        if self._hub.core.renew(request.lease_id, time.monotonic()) is None:
            raise error_for(StatusCode.NOT_FOUND, "the lease has expired, or has been released or used")
        return _lease(self._hub.core.entries[request.lease_id])

    @_rpc
    async def Release(self, request: pb.LeaseId, context: Any) -> pb.Empty:
        if (call := self._hub.calls.get(request.lease_id)) and call.entry and call.entry.lease_s and call.entry.started:
            self._hub.cancel(call)
        return pb.Empty()

    @_rpc
    async def Suspend(self, request: pb.RequestId, context: Any) -> pb.Empty:
        self._hub.core.pause(self._handle_of(request.request_id))
        self._hub.poke()
        return pb.Empty()

    @_rpc
    async def Resume(self, request: pb.RequestId, context: Any) -> pb.Empty:
        self._hub.core.resume(self._handle_of(request.request_id))
        self._hub.poke()
        return pb.Empty()

    @_rpc
    async def Lookup(self, request: pb.LookupRequest, context: Any) -> pb.LookupResponse:
        footprint, keys = self._hub.core.footprint, self._hub.rules.request(0, request.prompt, 1).keys
        prefix = Prefix(
            len(keys) * footprint.block_size, [page_keys(keys, group) for group in range(len(footprint.sizes))]
        )
        response = pb.LookupResponse()
        for index, rank in sorted(self._hub.core.ranks.items()):
            device, cached = cached_tokens(prefix, footprint, [rank.directory, rank.node.directory])
            response.hits.add(rank=index, cached=pb.CachedTokens(device=device, host=cached - device))
        return response

    @_rpc
    async def Status(self, request: pb.Empty, context: Any) -> pb.StatusResponse:
        return status_of(self._hub)

    def _handle_of(self, request_id: str) -> int:
        if (call := self._hub.by_id.get(request_id)) and call.entry:
            return call.entry.handle
        raise error_for(StatusCode.NOT_FOUND, "no open request has this id")

    def _open(self, call: Call, message: pb.GenerateRequest) -> None:
        hub, now_s = self._hub, time.monotonic()
        call.request_id = message.request_id or secrets.token_hex(12)
        within("priority", message.priority, -MAX_PRIORITY, MAX_PRIORITY)
        request = hub.rules.generation(next(hub.core.handles), message, call.request_id)
        if earlier := hub.by_id.get(call.request_id):
            if not message.resend:
                raise error_for(StatusCode.ALREADY_EXISTS, "an open request has this id. Use another, or set resend.")
            hub.cancel(earlier, error_for(StatusCode.CANCELLED, "the request was sent again"))
        call.tokens, call.sent = list(message.received), len(message.received)
        if request.stopped or not request.left:
            reason = pb.FINISH_REASON_STOP if request.stopped else pb.FINISH_REASON_LENGTH
            call.finish(pb.Summary(request_id=call.request_id, finish_reason=reason))
        else:
            deadline_s = now_s + (message.timeout_s or math.inf)
            hub.submit(call, Entry(request, now_s, message.priority, deadline_s, lease=message.lease_id or None))

    async def _read(self, requests: AsyncIterator[pb.MultiplexRequest], outlet: Outlet, calls: dict[int, Call]) -> None:
        async for message in requests:
            for opening in message.open:
                if opening.call in calls:
                    raise error_for(StatusCode.INVALID_ARGUMENT, f"call {opening.call} is open already")
                if len(calls) >= MAX_CALLS_PER_STREAM:
                    raise error_for(
                        StatusCode.RESOURCE_EXHAUSTED, f"a stream carries at most {MAX_CALLS_PER_STREAM:,} calls"
                    )
                call = calls[opening.call] = Call(outlet, opening.call)
                try:
                    self._open(call, opening.request)
                except KVTideError as error:
                    call.finish(error.with_traceback(None))
            for number in message.cancel:
                if cancelled := calls.pop(number, None):
                    self._hub.cancel(cancelled)
                    outlet.due.pop(cancelled, None)


def _response(due: dict[Call, None], calls: dict[int, Call]) -> pb.MultiplexResponse:
    numbers, counts, tokens, ends = [], [], list[int](), []
    for call in due:
        if new := call.unsent():
            numbers.append(call.number)
            counts.append(len(new))
            tokens += new
        if isinstance(call.end, KVTideError):
            ends.append(pb.MultiplexResponse.End(call=call.number, code=call.end.code.value[0], message=str(call.end)))
        elif call.end:
            ends.append(pb.MultiplexResponse.End(call=call.number, summary=call.end))
    for end in ends:
        del calls[end.call]
    return pb.MultiplexResponse(calls=numbers, counts=counts, token_ids=tokens, ends=ends)


def _lease(entry: Entry) -> pb.Lease:
    expires_in_s = entry.deadline_s - time.monotonic()
    return pb.Lease(lease_id=entry.handle, rank=entry.rank, cached=cached_of(entry), expires_in_s=expires_in_s)
