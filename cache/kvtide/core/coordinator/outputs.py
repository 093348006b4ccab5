"""What the coordinator returns from `poll`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.connector import Expel
from kvtide.core.protocol.host import ToNode
from kvtide.core.protocol.rank import Outcome, ToRank

Target = int | str  # a rank's index, or a node's name
Message = ToRank | ToNode | Expel
Messages = list[tuple[Target, Message]]
EndReason = Literal["length", "stop", "cancelled", "deadline", "failed", "no_rank"]
Medium = Literal["GPU", "CPU", "STORAGE", "REMOTE"]  # vLLM's names for the tiers. The last is the store


class Started(NamedTuple):
    """A request has been admitted, for the first time or again."""

    entry: RequestState
    rank: int


class Ended(NamedTuple):
    entry: RequestState
    reason: EndReason
    cause: str = ""  # of a failure


@dataclass(eq=False)
class CacheTask:
    """A cache operation that was sent to some ranks or nodes. It becomes a notice when the last has answered."""

    tenant: str
    waiting: set[Target] = field(default_factory=set)
    skipped: set[Target] = field(default_factory=set)  # they had too many open operations of this tenant
    outcomes: dict[Target, Outcome] = field(default_factory=dict)

    @property
    def unanswered(self) -> list[int]:
        return sorted(rank for rank in self.waiting | self.skipped if isinstance(rank, int))

    @property
    def recorded(self) -> bool:
        """Whether every host tier has recorded it, of which there must be one."""
        nodes = [node for node in (*self.waiting, *self.skipped, *self.outcomes) if isinstance(node, str)]
        return bool(nodes) and all(node in self.outcomes and self.outcomes[node].recorded for node in nodes)

    @property
    def disk_bytes(self) -> int:
        return sum(outcome.disk_bytes for outcome in self.outcomes.values())

    @property
    def device_bytes(self) -> int:
        return sum(outcome.device_bytes for outcome in self.outcomes.values())

    @property
    def host_bytes(self) -> int:
        return sum(outcome.host_bytes for outcome in self.outcomes.values())


class TiersReset(NamedTuple):
    """A rank or a host tier has come or gone, so the keys that were reported for it no longer hold."""

    owner: Target


class KeysChanged(NamedTuple):
    owner: Target
    medium: Medium
    changes: Sequence[Change]


class PromptSeen(NamedTuple):
    """An engine behind a connector has started this request."""

    entry: RequestState
    footprint: Footprint


class PrefixBroke(NamedTuple):
    """A request has been prefilled, and its `hit` has a prefix break."""

    entry: RequestState


class LogLine(NamedTuple):
    level: Literal["INFO", "WARNING", "ERROR"]
    text: str
    error: Exception | None = None


KeyNotice = TiersReset | KeysChanged | PromptSeen  # for KV events
Notice = Started | Ended | CacheTask | PrefixBroke | LogLine | KeyNotice


class Outputs(NamedTuple):
    messages: Messages  # to be sent in this order
    notices: list[Notice]
    wake_at_s: float  # when to call `poll` again, if nothing happens before


@dataclass
class Outbox:
    """The parts of the coordinator add to it, and `Coordinator.poll` alone empties it."""

    wants_key_notices: bool
    messages: Messages = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)

    def send(self, target: Target, message: Message) -> None:
        self.messages.append((target, message))

    def keys(self, notice: KeyNotice) -> None:
        if self.wants_key_notices:
            self.notices.append(notice)
