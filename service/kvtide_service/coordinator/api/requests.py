"""The gRPC methods of requests that hosted ranks run. auth.py says who may call each method."""

import math
import secrets
import time
from array import array
from collections.abc import AsyncIterator
from functools import partial

from grpc import StatusCode

from kvtide.core.coordinator.request_state import RequestState
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError, error_for, invalid
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.multiplex import Multiplexer, write_or_abort
from kvtide_service.coordinator.api.resends import Resends
from kvtide_service.coordinator.api.streams import Call, OpenCalls, ResponseStream, UnsentLogprobs
from kvtide_service.coordinator.api.validation import check_name, trace_of, within
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.limits import (
    LOGPROB_MESSAGE_BYTES,
    MAX_PRIORITY,
)


class RequestMethods:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._resends = Resends()

    async def Generate(self, request: pb.GenerateRequest, caller: Caller) -> None:
        self._runtime.check_hosted()
        call = Call(ResponseStream(), caller.tenant)
        if self._runtime.exports_spans:
            call.trace = trace_of(request.trace, caller.context.invocation_metadata())
        self._open(call, request, call.arrival_s + caller.left_s)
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
                    await write_or_abort(self._runtime, caller, event, [call])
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
        multiplexer = Multiplexer(self._runtime, caller)
        respond = partial(_response, calls=multiplexer.calls, open_calls=self._runtime.calls)
        await multiplexer.serve(requests, self._open_multiplexed, respond)

    async def EndSession(self, request: pb.SessionId, caller: Caller) -> pb.Empty:
        check_name("session", request.session)
        if not request.session:
            raise invalid("session is empty. Give the one that the requests had.")
        self._runtime.end_session(caller.tenant, request.session)
        return pb.Empty()

    async def Suspend(self, request: pb.RequestId, caller: Caller) -> pb.Empty:
        call, entry = self._runtime.calls.find(caller.tenant, request.request_id)
        call.model.pause(entry.handle)
        entry.pause_changed(time.monotonic())
        self._runtime.poll_soon()
        return pb.Empty()

    async def Resume(self, request: pb.RequestId, caller: Caller) -> pb.Empty:
        call, entry = self._runtime.calls.find(caller.tenant, request.request_id)
        call.model.resume(entry.handle)
        entry.pause_changed(time.monotonic())
        self._runtime.poll_soon()
        return pb.Empty()

    async def Stop(self, request: pb.RequestId, caller: Caller) -> pb.Empty:
        call, entry = self._runtime.calls.find(caller.tenant, request.request_id)
        call.model.cancel(entry.handle, "stop")
        self._runtime.poll_soon()
        return pb.Empty()

    def _open_multiplexed(self, call: Call, opening: pb.MultiplexRequest.Open) -> None:
        if self._runtime.exports_spans:
            call.trace = trace_of(opening.request.trace)
        self._open(call, opening.request)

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
        lease = runtime.calls.find(call.tenant, message.lease_id)[1] if message.lease_id else None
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
