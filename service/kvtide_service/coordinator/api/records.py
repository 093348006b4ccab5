"""The gRPC methods that list, explain and cancel requests. The operator reaches every tenant's, a tenant its own."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Iterable
from contextlib import aclosing
from itertools import islice
from typing import TypeVar

from grpc import StatusCode

from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.protocol.lease import LEASE_TOKEN
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import error_for, invalid
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.streams import Call
from kvtide_service.coordinator.api.tenants import OPERATOR
from kvtide_service.coordinator.api.validation import check_name, within
from kvtide_service.coordinator.observe.history import KEPT_RECORDS
from kvtide_service.coordinator.observe.records import OPEN_STATES, Record, open_record, state_of
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.limits import DEFAULT_LISTED, MAX_EXPLAINED, MAX_LISTED
from kvtide_service.logs import fields

log = logging.getLogger(__name__)

ROWS_PER_TURN = 128  # of a list, between which other calls are served
# What may follow the id that a caller knows: the number of one of its samples, or the token that Admit has added.
ID_SUFFIX = re.compile(rf"|/\d+|{LEASE_TOKEN.pattern}")

T = TypeVar("T", Call, Record)


class RecordMethods:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def ListRequests(self, request: pb.RequestFilter, caller: Caller) -> pb.RequestList:
        within("limit", request.limit, 0, MAX_LISTED)
        within("min_age_s", request.min_age_s, 0, math.inf)
        if (state := request.state) and state not in OPEN_STATES:
            raise invalid(f"state cannot be {state[:64]!r}: it should be one of {', '.join(OPEN_STATES)}.")
        model, latest_s = request.model, time.monotonic() - request.min_age_s
        calls = [
            call
            for call in self._open_calls(self._tenant(request.tenant, caller))
            if call.arrival_s <= latest_s
            and (not model or call.model.name == model)
            and (not state or (call.entry and state_of(call.entry) == state))
        ]
        answer = pb.RequestList(total=len(calls))
        for number, call in enumerate(calls[: request.limit or DEFAULT_LISTED], 1):
            if call.entry:
                answer.requests.add(**open_record(call, call.entry, time.monotonic()).facts())
            else:  # it has ended since the list was begun
                answer.total -= 1
            if number % ROWS_PER_TURN == 0:
                await asyncio.sleep(0)
        if caller.tenant == OPERATOR:
            engines = self._runtime.core.registry.engines.values()
            answer.without_lease = sum(engine.rank.leases.owners.count(None) for engine in engines)
        return answer

    async def Explain(self, request: pb.ExplainRequest, caller: Caller) -> pb.RequestList:
        tenant, now_s = self._tenant(request.tenant, caller), time.monotonic()
        calls = _with_id(self._open_calls(tenant), request.request_id)
        ended = _with_id(reversed(self._runtime.request_log.history.records), request.request_id)
        ended = [record for record in ended if tenant in ("", record.tenant)]
        if not (calls or ended):
            where = f"among those that are open and the last {KEPT_RECORDS:,} that have ended"
            raise error_for(StatusCode.NOT_FOUND, f"no request has this id, {where}.")
        answer = pb.RequestList(total=len(calls) + len(ended))
        shown = {call.entry: call for call in calls[:MAX_EXPLAINED] if call.entry}
        explanations = self._explanations(shown) if caller.tenant == OPERATOR else {}
        for entry, call in shown.items():
            answer.requests.add(**open_record(call, entry, now_s).facts(), explanation=explanations.get(entry))
        for record in islice(ended, MAX_EXPLAINED - len(shown)):
            answer.requests.add(**record.facts())
        return answer

    async def Cancel(self, request: pb.CancelRequest, caller: Caller) -> pb.CancelResponse:
        check_name("reason", request.reason)
        tenant = self._tenant(request.tenant, caller)
        if request.all and not request.tenant:
            raise invalid("all is set, and tenant is not. Name the tenant whose requests are to end.")
        calls = self._open_calls(tenant) if request.all else self._one_tenants(tenant, request.request_id)
        tenant = tenant or calls[0].tenant
        who = "the operator" if caller.tenant == OPERATOR else "its tenant"
        message = f"the request was cancelled by {who}" + (f": {request.reason}" if request.reason else ".")
        runtime, error = self._runtime, error_for(StatusCode.ABORTED, message)
        for call in reversed(calls):  # it is quicker to take from the end of the queue
            runtime.cancel(call, error)
        lease_ids = [call.lease_id for call in calls if call.lease_id]
        runtime.calls.cancelled.add(tenant, [call.request_id for call in calls], lease_ids, message)
        if caller.tenant == OPERATOR:
            facts = {"tenant": tenant, "request_id": request.request_id or None, "reason": request.reason}
            log.info("the operator has cancelled requests", extra=fields(count=len(calls), **facts))
        leases = sum(call.run is not None for call in calls)
        return pb.CancelResponse(cancelled=len(calls), engine_leases=leases)

    async def WatchCancels(self, request: pb.Empty, caller: Caller) -> None:
        async with aclosing(self._runtime.calls.cancelled.watch(caller.tenant)) as cancels:
            async for leases in cancels:
                await caller.write(leases)

    def _tenant(self, named: str, caller: Caller) -> str:
        """Return the tenant whose requests a call is about. For the operator it is empty if all are meant."""
        if caller.tenant != OPERATOR:
            if named not in ("", caller.tenant):
                raise error_for(StatusCode.PERMISSION_DENIED, "another tenant's requests need the operator's token.")
            return caller.tenant
        if named and named not in self._runtime.core.shares and not self._open_calls(named):
            raise error_for(StatusCode.NOT_FOUND, f"no tenant is called {named[:64]!r}.")
        return named

    def _open_calls(self, tenant: str) -> list[Call]:
        """The oldest comes first."""
        calls = self._runtime.calls.by_handle.values()
        return [call for call in calls if call.tenant == tenant] if tenant else list(calls)

    def _one_tenants(self, tenant: str, request_id: str) -> list[Call]:
        """Return the open calls with this id. Clients choose their ids, so the id alone may not say whose is meant."""
        calls = _with_id(self._open_calls(tenant), request_id)
        if not calls:
            raise error_for(StatusCode.NOT_FOUND, "no open request has this id.")
        if len(tenants := sorted({call.tenant for call in calls})) > 1:
            raise invalid(f"several tenants have a request with this id: {', '.join(tenants[:16])}. Name the tenant.")
        return calls

    def _explanations(self, entries: Iterable[RequestState]) -> dict[RequestState, str]:
        """Say what each waits for, with numbers. They show other tenants' load, as Status does."""
        waiting = {entry for entry in entries if entry.state != "running"}
        models = self._runtime.core.models if waiting else []
        return {entry: wait.explain() for model in models for entry, wait in model.waits() if entry in waiting}


def _with_id(items: Iterable[T], request_id: str) -> list[T]:
    check_name("request_id", request_id)
    if not request_id:
        raise invalid("request_id is empty.")
    begin_so = [item for item in items if item.request_id.startswith(request_id)]
    return [item for item in begin_so if ID_SUFFIX.fullmatch(item.request_id, len(request_id))]
