"""A request as its caller sees it, and the way back to that caller."""

import asyncio
import time
from array import array
from collections import Counter
from dataclasses import dataclass, field

from grpc import StatusCode

from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.protocol.request import Request
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError, error_for

CALL_BYTES, KEY_BYTES = 4096, 88  # what Python takes for an open call, and for each key of its prompt


class ResponseStream:
    """One gRPC stream's calls that have news. A slow reader gets fewer, larger messages, and holds up no rank."""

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


@dataclass(slots=True, eq=False)
class Call:
    stream: ResponseStream
    tenant: str
    number: int = 0  # on a multiplexed stream
    request_id: str = ""
    lease_id: int = 0  # set if it asks only for a lease
    arrival_s: float = field(default_factory=time.monotonic)
    entry: RequestState | None = None  # while it is open
    cost_bytes: int = 0  # its part of --max-request-memory
    rank: int | None = None  # once it has started
    tokens: "array[int]" = field(default_factory=lambda: array("I"))  # all that it has generated
    sent: int = 0
    end: pb.Summary | KVTideError | None = None

    @property
    def name(self) -> tuple[str, str | int]:
        """By which its tenant, and no other, can reach it."""
        return self.tenant, self.lease_id or self.request_id

    def unsent(self) -> list[int]:
        tokens, self.sent = self.tokens[self.sent :].tolist(), len(self.tokens)
        return tokens


class OpenCalls:
    """--max-queue counts neither a prompt's size nor suspended requests, so their memory has a limit of its own."""

    def __init__(self, limit_bytes: int) -> None:
        self.by_handle: dict[int, Call] = {}
        self.by_name: dict[tuple[str, str | int], Call] = {}
        self.used_bytes: Counter[str] = Counter()  # by tenant
        self._limit_bytes = limit_bytes

    def check_room(self, tenant: str, share: float, request: Request) -> None:
        """A tenant can always have its share of the limit, whatever the others have taken."""
        used, cost = self.used_bytes.total(), _cost_bytes(request)
        if used and used + cost > self._limit_bytes and self.used_bytes[tenant] + cost > self._limit_bytes * share:
            raise error_for(
                StatusCode.RESOURCE_EXHAUSTED,
                f"open requests take {used:,} bytes, and --max-request-memory has no room for "
                f"{cost:,} more. Try again later.",
            )

    def add(self, call: Call, entry: RequestState) -> None:
        call.entry, call.cost_bytes = entry, _cost_bytes(entry.request)
        self.by_handle[entry.handle] = self.by_name[call.name] = call
        self.used_bytes[call.tenant] += call.cost_bytes

    def remove(self, handle: int) -> None:
        call = self.by_handle.pop(handle)
        del self.by_name[call.name]
        self.used_bytes[call.tenant] -= call.cost_bytes
        call.entry = None  # a caller that has stopped reading must not keep the prompt alive


def _cost_bytes(request: Request) -> int:
    tokens = len(request.tokens) + request.generated  # the call keeps those that it was sent again with
    return CALL_BYTES + request.tokens.itemsize * tokens + KEY_BYTES * len(request.keys)
