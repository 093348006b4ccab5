"""The open calls, and the streams on which their tokens and results are sent."""

import asyncio
import time
from array import array
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from grpc import StatusCode

from kvtide.core.batch import LOGPROB
from kvtide.core.coordinator.engine_runs import EngineRun
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.served_model import NO_LEASE, ServedModel
from kvtide.core.protocol.request import Request
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError, error_for
from kvtide_service.coordinator.api.cancelled import RecentCancels
from kvtide_service.limits import RESERVED_LOGPROB_TOKENS
from kvtide_service.tracing import TraceContext

CALL_BYTES, KEY_BYTES = 4096, 88  # what Python takes for an open call, and for each key of its prompt


class ResponseStream:
    """The calls that have something to send on one gRPC stream. A slow reader gets larger messages."""

    def __init__(self) -> None:
        self.due: dict[Call, None] = {}
        self.woken = asyncio.Event()
        self.broken: KVTideError | None = None  # the whole stream must end with this, and its calls may be sent again

    def notify(self, call: "Call") -> None:
        if not self.due:
            self.woken.set()
        self.due[call] = None

    async def take(self) -> "dict[Call, None]":
        await self.woken.wait()
        self.woken.clear()
        due, self.due = self.due, {}
        return due


@dataclass(slots=True)
class UnsentLogprobs:
    """The logprobs of a call's unsent tokens, as the ranks have packed them. Those that are sent are not kept."""

    top: int
    data: bytearray = field(default_factory=bytearray)

    @property
    def token_bytes(self) -> int:
        return _logprob_bytes(self.top)

    def pop(self, tokens: int) -> pb.Logprobs:
        size = tokens * self.token_bytes
        logprobs = np.frombuffer(self.data[:size], LOGPROB).reshape(tokens, 1 + self.top)
        del self.data[:size]
        return pb.Logprobs(
            values=logprobs["logprob"][:, 0].tolist(),
            top_token_ids=logprobs["token"][:, 1:].ravel().tolist(),
            top_values=logprobs["logprob"][:, 1:].ravel().tolist(),
        )


@dataclass(slots=True, eq=False)
class Call:
    stream: ResponseStream
    tenant: str
    number: int = 0  # on a multiplexed stream
    request_id: str = ""
    lease_id: int = 0  # set if it asks only for a lease
    arrival_s: float = field(default_factory=time.monotonic)
    entry: RequestState | None = None  # while it is open
    model: ServedModel = field(init=False)  # once it has been submitted
    cost_bytes: int = 0  # its part of --max-request-memory
    rank: int | None = None  # once it has started
    tokens: "array[int]" = field(default_factory=lambda: array("I"))  # all that it has generated
    sent: int = 0
    logprobs: UnsentLogprobs | None = None  # if it asks for them
    end: pb.Summary | KVTideError | None = None
    renewed: pb.Lease | None = None  # the answer, if it is a Renew on a multiplexed stream
    first_token_s: float | None = None
    run: EngineRun | None = None  # of a lease on an engine behind a connector, once it is granted
    trace: TraceContext | None = None  # its caller's, if spans are exported

    @property
    def name(self) -> tuple[str, str | int]:
        """The key by which its tenant, and no other tenant, can find it."""
        return self.tenant, self.lease_id or self.request_id

    @property
    def behind(self) -> int:
        """How many of its tokens have yet to be sent."""
        return len(self.tokens) - self.sent

    def unsent(self) -> list[int]:
        tokens, self.sent = self.tokens[self.sent :].tolist(), len(self.tokens)
        return tokens


class OpenCalls:
    """All open calls, within --max-request-memory. --max-queue counts neither prompt sizes nor suspended requests."""

    def __init__(self, limit_bytes: int) -> None:
        self.by_handle: dict[int, Call] = {}
        self.by_name: dict[tuple[str, str | int], Call] = {}
        self.cancelled = RecentCancels()
        self.used_bytes = 0
        self._tenant_bytes: Counter[str] = Counter()
        self._limit_bytes = limit_bytes

    def find(self, tenant: str, name: str | int) -> tuple[Call, RequestState]:
        """Find a request by its id or its lease's. Another tenant's gets the same answer as one that does not exist."""
        if (call := self.by_name.get((tenant, name))) and call.entry:
            return call, call.entry
        if isinstance(name, int):
            self.cancelled.check((tenant, name))
        raise error_for(StatusCode.NOT_FOUND, NO_LEASE if isinstance(name, int) else "no open request has this id")

    def has_room(self, tenant: str, share: float, cost: int = 0) -> bool:
        """A tenant can always have its share of the limit, whatever the others have taken."""
        limit = self._limit_bytes
        return self.used_bytes + cost <= limit or self._tenant_bytes[tenant] + cost <= limit * share

    def check_room(self, tenant: str, share: float, request: Request) -> None:
        used, cost = self.used_bytes, _cost_bytes(request)
        if used and not self.has_room(tenant, share, cost):
            raise error_for(
                StatusCode.RESOURCE_EXHAUSTED,
                f"open requests take {used:,} bytes, and --max-request-memory has no room for "
                f"{cost:,} more. Try again later.",
            )

    def add(self, call: Call, entry: RequestState) -> None:
        call.entry, call.cost_bytes = entry, _cost_bytes(entry.request)
        self.by_handle[entry.handle] = self.by_name[call.name] = call
        self._count(call, call.cost_bytes)

    def remove(self, handle: int) -> None:
        call = self.by_handle.pop(handle)
        del self.by_name[call.name]
        self._count(call, -call.cost_bytes)
        call.entry = None  # a caller that has stopped reading must not keep the prompt alive

    def add_logprobs(self, call: Call, data: bytes) -> bool:
        """Keep the logprobs of a call's newest tokens, and count them until they are sent, even after its end.

        Returns whether each of its unsent tokens now has its own.
        """
        if not (unsent := call.logprobs):
            return False
        unsent.data += data
        self._count(call, len(data))
        return len(unsent.data) == call.behind * unsent.token_bytes

    def take_with_logprobs(self, call: Call, room_bytes: int) -> tuple[list[int], pb.Logprobs | None]:
        """Return as many of a call's unsent tokens as there is room for the logprobs of. With more, it stays due."""
        if not (unsent := call.logprobs):
            return call.unsent(), None
        count = min(call.behind, room_bytes // unsent.token_bytes)
        tokens = call.tokens[call.sent : call.sent + count].tolist()
        call.sent += count
        self._count(call, -count * unsent.token_bytes)
        if call.behind:
            call.stream.notify(call)
        return tokens, unsent.pop(count) if count else None

    def drop_unsent(self, call: Call) -> bool:
        """Drop a call's unsent logprobs, and their tokens with them. Returns whether there were any."""
        if not (call.logprobs and call.behind):
            return False
        self._count(call, -len(call.logprobs.data))
        call.logprobs.data.clear()
        del call.tokens[call.sent :]
        return True

    def _count(self, call: Call, more_bytes: int) -> None:
        self.used_bytes += more_bytes
        self._tenant_bytes[call.tenant] += more_bytes


def _logprob_bytes(top: int) -> int:
    return LOGPROB.itemsize * (1 + top)


def _cost_bytes(request: Request) -> int:
    tokens = len(request.tokens) + request.generated  # the call keeps those that it was sent again with
    cost = CALL_BYTES + request.tokens.itemsize * tokens + KEY_BYTES * len(request.keys)
    if request.sampling.logprobs is not None:
        cost += min(request.left, RESERVED_LOGPROB_TOKENS) * _logprob_bytes(request.sampling.logprobs)
    return cost
