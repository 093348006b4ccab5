"""The gRPC methods of requests and leases. auth.py says who may call each method."""

import asyncio
import logging
import math
import secrets
import time
from array import array
from collections.abc import AsyncIterator, Iterable

from google.protobuf.message import Message
from grpc import StatusCode

from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.served_model import NO_LEASE, ServedModel
from kvtide.core.protocol.lease import LEASE_TOKEN, LEASE_TOKEN_PREFIX, lease_tag
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError, error_for, invalid
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.resends import Resends
from kvtide_service.coordinator.api.streams import Call, OpenCalls, ResponseStream, UnsentLogprobs
from kvtide_service.coordinator.api.validation import check_name, within
from kvtide_service.coordinator.runtime import Runtime, cached_of, prefix_break_of
from kvtide_service.limits import (
    DEFAULT_LEASE_S,
    LOGPROB_MESSAGE_BYTES,
    MAX_CALLS_PER_STREAM,
    MAX_LEASE_ID,
    MAX_LEASE_S,
    MAX_LEASE_SEQUENCES,
    MAX_PRIORITY,
    STALLED_READER_S,
)
from kvtide_service.tracing import TraceContext, trace_context

log = logging.getLogger(__name__)

OPENS_PER_TURN = 64
NOT_READ = f"the stream has not been read for {STALLED_READER_S:g} s"


class RequestMethods:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._resends = Resends()

    async def Generate(self, request: pb.GenerateRequest, caller: Caller) -> None:
        self._runtime.check_hosted()
        call = Call(ResponseStream(), caller.tenant)
        if self._runtime.exports_spans:
            call.trace = _trace_of(request.trace, caller)
        self._open(call, request, _deadline_s(call, caller))
        weights = self._runtime.rules_of(call.model).weights_identity() if call.entry else ""
        del request  # it may be far larger than the prompt, which is all that is counted
        try:
            while True:
                await call.stream.take()
                tokens, logprobs = self._runtime.calls.take_with_logprobs(call, LOGPROB_MESSAGE_BYTES)
                end = None if logprobs and call.behind else call.end
                if tokens or isinstance(end, pb.Summary):
                    summary = end if isinstance(end, pb.Summary) else None
                    event = pb.GenerateEvent(token_ids=tokens, logprobs=logprobs, summary=summary, weights=weights)
                    weights = ""
                    await self._write(caller, event, [call])
                if isinstance(end, KVTideError):
                    raise end
                if end:
                    return
        finally:
            self._runtime.cancel(call)

    async def Multiplex(self, requests: AsyncIterator[pb.MultiplexRequest], caller: Caller) -> None:
        self._runtime.check_hosted()
        rules = self._runtime.rules()
        if not self._runtime.core.cluster.ranks:
            raise error_for(StatusCode.UNAVAILABLE, "no rank is running")
        await caller.write(pb.MultiplexResponse(weights=rules.weights_identity(), tokenizer=rules.tokenizer_identity()))
        stream, calls, writing = ResponseStream(), dict[int, Call](), asyncio.Lock()
        reader = asyncio.create_task(self._read(requests, caller.tenant, stream, calls, writing))
        reader.add_done_callback(lambda _: stream.woken.set())
        try:
            while not reader.done() or (reader.result() is None and calls):
                if due := await stream.take():
                    response = _response(due, calls, self._runtime.calls)
                    async with writing:
                        await self._write(caller, response, calls.values())
                if stream.broken and not stream.due:
                    raise stream.broken
        finally:
            reader.cancel()
            for call in calls.values():
                self._runtime.cancel(call)

    async def Admit(self, request: pb.AdmitRequest, caller: Caller) -> pb.Lease:
        runtime = self._runtime
        call = Call(ResponseStream(), caller.tenant, lease_id=1 + secrets.randbelow(MAX_LEASE_ID))
        call.request_id = _with_token(request.request_id)
        runtime.calls.cancelled.check((call.tenant, call.request_id))  # a frontend that tries another engine
        if runtime.exports_spans:
            call.trace = _trace_of(request.trace, caller)
        within("sequences", request.sequences, 0, 1 if runtime.settings.hosts_engine else MAX_LEASE_SEQUENCES)
        within("ttl_s", request.ttl_s, 0, MAX_LEASE_S)
        within("priority", request.priority, -MAX_PRIORITY, MAX_PRIORITY)
        check_name("session", request.session)
        rules = runtime.rules(request.prompt.model)
        scope = rules.scope(caller.tenant, request.prompt)
        any_tokenizer = request.any_tokenizer and not rules.hosted
        tokens = rules.tokens(request.prompt, any_tokenizer=any_tokenizer)
        asked = rules.request(next(runtime.core.handles), scope, tokens, request.max_new_tokens)
        entry = RequestState(
            asked,
            call.arrival_s,
            request.priority,
            deadline_s=_deadline_s(call, caller),
            lease_ttl_s=request.ttl_s or DEFAULT_LEASE_S,
            scope=scope,
            lease_tag=lease_tag(call.request_id, scope.salt),
            sequences=request.sequences or 1,
            tokenizer=b"" if any_tokenizer else rules.tokenizer_named(request.prompt),
            may_shorten=request.may_shorten,
            session=request.session,
            ends_session=request.ends_session,
        )
        try:
            runtime.submit(call, entry, rules.model)
        except KVTideError as error:
            runtime.request_log.ended(call, error)
            raise
        del request
        try:
            await call.stream.take()
        except asyncio.CancelledError:
            runtime.cancel(call)
            raise
        if isinstance(call.end, KVTideError):
            raise call.end
        lease = self._lease(call, entry)
        lease.tokenizer = rules.tokenizer_identity(rules.model.ranks.all.get(lease.rank))
        return lease

    async def Renew(self, request: pb.LeaseId, caller: Caller) -> pb.Lease:
        model, entry = self._find(caller.tenant, request.lease_id)
        if model.renew(entry.handle, time.monotonic()) is None:
            raise error_for(StatusCode.NOT_FOUND, NO_LEASE)
        return self._lease(self._runtime.calls.by_handle[entry.handle], entry)

    async def Release(self, request: pb.LeaseId, caller: Caller) -> pb.Empty:
        check_name("end_session", request.end_session)
        if call := self._runtime.calls.by_name.get((caller.tenant, request.lease_id)):
            self._runtime.cancel(call)
        if request.end_session:
            self._end_session(caller.tenant, request.end_session)
        return pb.Empty()

    async def EndSession(self, request: pb.SessionId, caller: Caller) -> pb.Empty:
        check_name("session", request.session)
        if not request.session:
            raise invalid("session is empty. Give the one that the requests had.")
        self._end_session(caller.tenant, request.session)
        return pb.Empty()

    async def Suspend(self, request: pb.RequestId, caller: Caller) -> pb.Empty:
        model, entry = self._find(caller.tenant, request.request_id)
        model.pause(entry.handle)
        entry.pause_changed(time.monotonic())
        self._runtime.poll_soon()
        return pb.Empty()

    async def Resume(self, request: pb.RequestId, caller: Caller) -> pb.Empty:
        model, entry = self._find(caller.tenant, request.request_id)
        model.resume(entry.handle)
        entry.pause_changed(time.monotonic())
        self._runtime.poll_soon()
        return pb.Empty()

    async def Stop(self, request: pb.RequestId, caller: Caller) -> pb.Empty:
        model, entry = self._find(caller.tenant, request.request_id)
        model.cancel(entry.handle, "stop")
        self._runtime.poll_soon()
        return pb.Empty()

    async def _write(self, caller: Caller, message: Message, calls: Iterable[Call]) -> None:
        timer = asyncio.get_running_loop().call_later(STALLED_READER_S, self._runtime.abort_for_retry, calls, NOT_READ)
        try:
            await caller.write(message)
        finally:
            timer.cancel()

    def _end_session(self, tenant: str, session: str) -> None:
        for model in self._runtime.core.models:
            model.end_session(tenant, session)
        self._runtime.poll_soon()

    def _lease(self, call: Call, entry: RequestState) -> pb.Lease:
        lease = pb.Lease(
            lease_id=call.lease_id,
            request_id=call.request_id,
            rank=entry.rank,
            cached=cached_of(entry),
            session=entry.session,
            prefix_break=prefix_break_of(entry),
        )
        lease.expires_in_s = entry.deadline_s - time.monotonic()
        if rank := self._runtime.core.cluster.ranks.get(lease.rank):
            lease.address = rank.address
            lease.dp_rank = rank.dp_rank
            lease.stalled_s = rank.state.stuck_s
            lease.engine_gone = rank.engine_gone
        lease.cache_salt = "" if self._runtime.settings.hosts_engine else entry.scope.salt
        return lease

    def _find(self, tenant: str, name: str | int) -> tuple[ServedModel, RequestState]:
        """Find a request by its id or its lease's. Another tenant's gets the same answer as one that does not exist."""
        if (call := self._runtime.calls.by_name.get((tenant, name))) and call.entry:
            return call.model, call.entry
        if isinstance(name, int):
            self._runtime.calls.cancelled.check((tenant, name))
        raise error_for(StatusCode.NOT_FOUND, NO_LEASE if isinstance(name, int) else "no open request has this id")

    def _open(self, call: Call, message: pb.GenerateRequest, deadline_s: float = math.inf) -> None:
        try:
            self._submit(call, message, deadline_s)
        except KVTideError as error:
            self._runtime.finish(call, error.with_traceback(None))

    def _submit(self, call: Call, message: pb.GenerateRequest, deadline_s: float) -> None:
        runtime = self._runtime
        check_name("request_id", message.request_id)
        check_name("session", message.session)
        call.request_id = message.request_id or secrets.token_hex(12)
        if message.resend:
            runtime.calls.cancelled.check(call.name)
        else:
            runtime.calls.cancelled.forget(call.name)
        within("priority", message.priority, -MAX_PRIORITY, MAX_PRIORITY)
        rules = runtime.rules(message.prompt.model)
        scope = rules.scope(call.tenant, message.prompt)
        self._resends.check(call.tenant, message, rules.weights_identity())
        request = rules.generation(next(runtime.core.handles), scope, message, call.request_id)
        if earlier := runtime.calls.by_name.get(call.name):
            if not message.resend:
                raise error_for(StatusCode.ALREADY_EXISTS, "an open request has this id. Use another, or set resend.")
            runtime.cancel(earlier, error_for(StatusCode.CANCELLED, "the request was sent again"))
        if request.stopped or not request.left:
            reason = pb.FINISH_REASON_STOP if request.stopped else pb.FINISH_REASON_LENGTH
            runtime.finish(call, pb.Summary(request_id=call.request_id, finish_reason=reason))
            return
        lease = self._find(call.tenant, message.lease_id)[1] if message.lease_id else None
        start_timeout_s = 0.0 if message.received else message.start_timeout_s
        entry = RequestState(
            request,
            call.arrival_s,
            message.priority,
            deadline_s=min(deadline_s, call.arrival_s + (message.timeout_s or start_timeout_s or math.inf)),
            deadline_is_for_start=bool(start_timeout_s),
            lease=lease.handle if lease else None,
            scope=scope,
            session=message.session or (lease.session if lease else ""),
            ends_session=message.ends_session or bool(lease and lease.ends_session),
        )
        runtime.submit(call, entry, rules.model)
        self._resends.remember(call.tenant, call.request_id)
        call.tokens, call.sent = array("I", message.received), len(message.received)
        if request.sampling.logprobs is not None:
            call.logprobs = UnsentLogprobs(request.sampling.logprobs)

    async def _read(
        self,
        requests: AsyncIterator[pb.MultiplexRequest],
        tenant: str,
        stream: ResponseStream,
        calls: dict[int, Call],
        writing: asyncio.Lock,
    ) -> None:
        opened = 0
        async for message in requests:
            if max(len(message.open), len(message.cancel)) > MAX_CALLS_PER_STREAM:
                raise invalid(f"a message opens and cancels at most {MAX_CALLS_PER_STREAM:,} calls.")
            for opening in message.open:
                if opening.call in calls:
                    raise invalid(f"call {opening.call} is open already")
                if len(calls) >= MAX_CALLS_PER_STREAM:
                    raise error_for(
                        StatusCode.RESOURCE_EXHAUSTED, f"a stream carries at most {MAX_CALLS_PER_STREAM:,} calls"
                    )
                calls[opening.call] = Call(stream, tenant, opening.call)
                if self._runtime.exports_spans:
                    calls[opening.call].trace = _trace_of(opening.request.trace)
                self._open(calls[opening.call], opening.request)
                if (opened := opened + 1) % OPENS_PER_TURN == 0:
                    # Other streams get a turn, and a client that does not read its answers is not read either.
                    async with writing:
                        await asyncio.sleep(0)
            for number in message.cancel:
                if cancelled := calls.pop(number, None):
                    self._runtime.cancel(cancelled)
                    stream.due.pop(cancelled, None)


def _with_token(request_id: str) -> str:
    check_name("request_id", request_id)
    return request_id if LEASE_TOKEN.search(request_id) else request_id + LEASE_TOKEN_PREFIX + secrets.token_hex(12)


def _trace_of(trace: pb.TraceContext, caller: Caller | None = None) -> TraceContext:
    """Return the span that a request names, or else the one in its call's metadata."""
    if caller and not trace.traceparent:
        return trace_context(dict(caller.context.invocation_metadata()))
    return trace_context({"traceparent": trace.traceparent, "tracestate": trace.tracestate})


def _deadline_s(call: Call, caller: Caller) -> float:
    """Return the gRPC deadline, past which the call must not be deferred."""
    left_s: float | None = caller.context.time_remaining()
    return math.inf if left_s is None else call.arrival_s + left_s


def _response(due: dict[Call, None], calls: dict[int, Call], open_calls: OpenCalls) -> pb.MultiplexResponse:
    numbers, counts, tokens, ends = [], [], list[int](), []
    logprobs: dict[int, pb.Logprobs] = {}
    room_bytes = LOGPROB_MESSAGE_BYTES
    for call in due:
        if call.logprobs:
            new, taken = open_calls.take_with_logprobs(call, room_bytes)
            room_bytes -= len(new) * call.logprobs.token_bytes
            if taken:
                logprobs[call.number] = taken
        else:
            new = call.unsent()
        if new:
            numbers.append(call.number)
            counts.append(len(new))
            tokens += new
        # It has not ended (both are None), ends with its stream, or still has logprobs to send.
        if call.end is call.stream.broken or (call.logprobs and call.behind):
            continue
        if isinstance(call.end, KVTideError):
            ends.append(pb.MultiplexResponse.End(call=call.number, code=call.end.code.value[0], message=str(call.end)))
        elif call.end:
            ends.append(pb.MultiplexResponse.End(call=call.number, summary=call.end))
    for end in ends:
        del calls[end.call]
    return pb.MultiplexResponse(calls=numbers, counts=counts, token_ids=tokens, ends=ends, logprobs=logprobs or None)
