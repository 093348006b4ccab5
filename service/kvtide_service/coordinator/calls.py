"""A request as its caller sees it, and the way back to that caller."""

import asyncio
import time
from array import array
from dataclasses import dataclass, field

from kvtide.core.queue import Entry
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError


class Outlet:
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
    outlet: Outlet
    tenant: str
    number: int = 0  # on a multiplexed stream
    request_id: str = ""
    lease_id: int = 0  # set if it asks only for a lease
    arrival_s: float = field(default_factory=time.monotonic)
    entry: Entry | None = None  # while it is open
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
