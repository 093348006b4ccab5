"""The gRPC methods of leases, one call at a time or many on a stream. auth.py says who may call each method."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial

from grpc import StatusCode

from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.served_model import NO_LEASE
from kvtide.core.protocol.lease import LEASE_TOKEN, LEASE_TOKEN_PREFIX, lease_tag
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError, error_for, invalid
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.multiplex import Multiplexer
from kvtide_service.coordinator.api.streams import Call, ResponseStream
from kvtide_service.coordinator.api.validation import check_name, trace_of, within
from kvtide_service.coordinator.runtime import Runtime, cached_of, prefix_break_of
from kvtide_service.limits import (
    DEFAULT_LEASE_S,
    MAX_AVOIDED_ENGINES,
    MAX_LEASE_ID,
    MAX_LEASE_S,
    MAX_LEASE_SEQUENCES,
    MAX_PRIORITY,
)


class LeaseMethods:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def Admit(self, request: pb.AdmitRequest, caller: Caller) -> pb.Lease:
        call = Call(ResponseStream(), caller.tenant)
        if self._runtime.exports_spans:
            call.trace = trace_of(request.trace, caller.context.invocation_metadata())
        self._submit(call, request, caller.left_s)
        del request
        try:
            await call.stream.take()
        except asyncio.CancelledError:
            self._runtime.cancel(call)
            raise
        if isinstance(call.end, KVTideError):
            raise call.end
        return self._granted(call)

    async def Renew(self, request: pb.LeaseId, caller: Caller) -> pb.Lease:
        return self._renew(caller.tenant, request)

    async def Release(self, request: pb.LeaseId, caller: Caller) -> pb.Empty:
        self._release(caller.tenant, request)
        return pb.Empty()

    async def MultiplexLeases(self, batches: AsyncIterator[pb.LeaseCalls], caller: Caller) -> None:
        await caller.write(pb.LeaseAnswers())
        multiplexer = Multiplexer(self._runtime, caller)
        await multiplexer.serve(batches, self._open, partial(self._answers, multiplexer.calls))

    def _open(self, call: Call, opening: pb.LeaseCalls.Open) -> None:
        try:
            match opening.WhichOneof("method"):
                case "admit":
                    within("timeout_s", opening.timeout_s, 0, math.inf)
                    if self._runtime.exports_spans:
                        call.trace = trace_of(opening.admit.trace)
                    self._submit(call, opening.admit, opening.timeout_s or math.inf)
                    return  # the runtime notifies the stream when a rank grants the lease
                case "renew":
                    call.renewed = self._renew(call.tenant, opening.renew)
                case "release":
                    self._release(call.tenant, opening.release)
                case _:
                    raise invalid("the call has none of admit, renew and release. Set one.")
        except KVTideError as error:
            call.end = error.with_traceback(None)
        call.stream.notify(call)

    def _answers(self, calls: dict[int, Call], due: dict[Call, None]) -> pb.LeaseAnswers | None:
        message = pb.LeaseAnswers()
        add = message.answers.add
        for call in due:
            if calls.get(call.number) is not call:  # its lease was granted earlier, and has now ended
                continue
            del calls[call.number]
            if isinstance(call.end, KVTideError):
                add(call=call.number, code=call.end.code.value[0], message=str(call.end))
            else:
                add(call=call.number, lease=self._granted(call) if call.entry else call.renewed)
        return message if message.answers else None

    def _submit(self, call: Call, request: pb.AdmitRequest, timeout_s: float) -> None:
        runtime = self._runtime
        call.lease_id = 1 + secrets.randbelow(MAX_LEASE_ID)
        call.request_id = _with_token(request.request_id)
        runtime.calls.cancelled.check((call.tenant, call.request_id))  # a frontend that tries another engine
        within("sequences", request.sequences, 0, 1 if runtime.settings.hosts_engine else MAX_LEASE_SEQUENCES)
        within("ttl_s", request.ttl_s, 0, MAX_LEASE_S)
        within("priority", request.priority, -MAX_PRIORITY, MAX_PRIORITY)
        check_name("session", request.session)
        prompt = request.prompt
        rules = runtime.rules(prompt.model)
        scope = rules.scope(call.tenant, prompt)
        any_tokenizer = request.any_tokenizer and not rules.hosted
        tokenizer = b"" if any_tokenizer else rules.tokenizer_named(prompt)
        tokens = rules.tokens(prompt, any_tokenizer=True)
        entry = RequestState(
            rules.request(next(runtime.core.handles), scope, tokens, request.max_new_tokens),
            call.arrival_s,
            request.priority,
            deadline_s=call.arrival_s + timeout_s,
            lease_ttl_s=request.ttl_s or DEFAULT_LEASE_S,
            scope=scope,
            lease_tag=lease_tag(call.request_id, scope.salt),
            sequences=request.sequences or 1,
            tokenizer=tokenizer,
            may_shorten=request.may_shorten,
            session=request.session,
            ends_session=request.ends_session,
        )
        if avoided := request.avoid_engines:
            within("the number of engines to avoid", len(avoided), 0, MAX_AVOIDED_ENGINES)
            # Only known addresses are kept, since --max-request-memory does not count these strings.
            entry.avoid(frozenset(rank.address for rank in rules.model.ranks.all.values()).intersection(avoided))
        try:
            runtime.submit(call, entry, rules.model)
        except KVTideError as error:
            runtime.request_log.ended(call, error)
            raise

    def _renew(self, tenant: str, request: pb.LeaseId) -> pb.Lease:
        call, entry = self._runtime.calls.find(tenant, request.lease_id)
        if call.model.renew(entry.handle, time.monotonic()) is None:
            raise error_for(StatusCode.NOT_FOUND, NO_LEASE)
        return self._lease(call, entry)

    def _release(self, tenant: str, request: pb.LeaseId) -> None:
        check_name("end_session", request.end_session)
        if call := self._runtime.calls.by_name.get((tenant, request.lease_id)):
            self._runtime.cancel(call)
        if request.end_session:
            self._runtime.end_session(tenant, request.end_session)

    def _granted(self, call: Call) -> pb.Lease:
        """Return the answer to an Admit. Unlike that of a Renew, it names the tokenizer."""
        assert call.entry
        lease = self._lease(call, call.entry)
        lease.tokenizer = self._runtime.rules_of(call.model).tokenizer_identity(call.model.ranks.all.get(lease.rank))
        return lease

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


def _with_token(request_id: str) -> str:
    check_name("request_id", request_id)
    return request_id if LEASE_TOKEN.search(request_id) else request_id + LEASE_TOKEN_PREFIX + secrets.token_hex(12)
