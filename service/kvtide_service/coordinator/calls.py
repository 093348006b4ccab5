"""A request as its caller sees it, and the way back to that caller."""

import asyncio
from dataclasses import dataclass, field

from kvtide.core.queue import Entry
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import KVTideError


class Outlet:
    """One gRPC stream's calls that have news. A slow reader gets fewer, larger messages, and holds up no rank."""

    def __init__(self) -> None:
        self.due: dict[Call, None] = {}
        self.woken = asyncio.Event()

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
    number: int = 0  # on a multiplexed stream
    request_id: str = ""
    entry: Entry | None = None
    rank: int = 0
    tokens: list[int] = field(default_factory=list)  # all that it has generated
    sent: int = 0
    end: pb.Summary | KVTideError | None = None

    def unsent(self) -> list[int]:
        tokens, self.sent = self.tokens[self.sent :], len(self.tokens)
        return tokens

    def finish(self, end: pb.Summary | KVTideError) -> None:
        self.end = end
        self.outlet.notify(self)
