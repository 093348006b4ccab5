"""The coordinator's record of a request, and the one queue."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvtide.core.pages.keys import Key
from kvtide.core.policy.eviction import PromptAccess
from kvtide.core.protocol.request import Request, WaitReason

AGING_S = 1.0  # one point of priority is worth this much waiting, so nothing waits for ever

Order = tuple[int, float, int]


class Scope(NamedTuple):
    """Whose a request is. Two requests share KV only if all of this is equal."""

    tenant: str = ""
    salt: str = ""
    adapter: str = ""
    model: Key = b""
    adapter_digest: bytes = b""  # a request names its adapter, and only the engine knows the content behind that name


PLAIN = Scope()  # of a shell that has one tenant


class Staged(NamedTuple):
    """How far a request's hit reached on a node before it was staged there, with the disk, and with a peer too."""

    node: str
    near_tokens: int
    with_disk_tokens: int
    tokens: int


@dataclass(slots=True, eq=False)
class RequestState:
    request: Request
    arrival_s: float
    priority: int = 0
    deadline_s: float = math.inf
    lease_s: float = 0.0  # if set, it asks only for a lease of this term
    lease: int | None = None  # the lease whose room it takes
    pinned: int | None = None  # the rank that has that lease
    scope: Scope = PLAIN
    stale: bool = False  # its scope has been invalidated since its keys were made
    turn: float | None = None  # its place among the tenants' lines, if there are several
    state: Literal["waiting", "offered", "running", "paused"] = "waiting"
    ticket: int = 0
    started: bool = False  # its ticket is fixed
    requeued_s: float | None = None  # if set, it has given up its ticket, and waits like a request that came then
    rank: int | None = None  # where it is offered or running
    home: int | None = None  # where it is suspended
    portable: bool = False
    flushing: bool = False
    pause: bool = False
    skip_host: bool = False
    leads: Key | None = None  # a key of the new prefix that it is computing
    follows: Key | None = None  # that key of another request, for which it waits
    wait: WaitReason | None = None
    blocked_s: float | None = None  # since when it has been first in line and unplaced
    waiting_since_s: float = 0.0
    queued_s: float = 0.0
    suspended_s: float = 0.0
    suspensions: int = 0
    losses: int = 0  # ranks that have died under it since it last made headway
    unfit_s: float | None = None  # since when no rank that takes requests has been large enough for it
    generated: int = 0  # as last reported
    paid_tokens: int | None = None  # of its answer, that its tenant has been charged for. None until it starts
    device_tokens: int = 0
    host_tokens: int = 0
    disk_tokens: int = 0
    staged: tuple[Staged, ...] = ()
    looked_ahead: bool = False  # it has been considered for staging while no rank had room
    prefetched: bool = False
    best_tokens: int = 0  # the most that any rank had cached, when it was placed
    failed_tokens: int = 0  # the hit that a failed load cost it
    access: PromptAccess | None = None
    other_keys: dict[Key, list[Key]] | None = None  # by root: its keys under the weights of other ranks
    loyal_since_s: float | None = None  # since when it has let a free rank go, for one that has its prefix

    @property
    def handle(self) -> int:
        return self.request.handle

    @property
    def hit_tokens(self) -> int:
        return self.device_tokens + self.host_tokens + self.disk_tokens

    def staged_at(self, node: str) -> Staged | None:
        return next((staged for staged in self.staged if staged.node == node), None)

    def found(self, node: str, device_tokens: int, host_tokens: int) -> None:
        """What was staged from the disk reaches a rank as a host hit."""
        self.device_tokens, self.disk_tokens = device_tokens, 0
        if staged := self.staged_at(node):
            from_disk = min(device_tokens + host_tokens, staged.with_disk_tokens) - staged.near_tokens
            self.disk_tokens = max(0, min(host_tokens, from_disk))
            self.failed_tokens = max(self.failed_tokens, staged.tokens)
        self.host_tokens = host_tokens - self.disk_tokens

    @property
    def aged_s(self) -> float:
        return self.arrival_s - self.priority * AGING_S if self.requeued_s is None else self.requeued_s

    @property
    def resumes_first(self) -> bool:
        return self.started and self.requeued_s is None

    @property
    def order(self) -> Order:
        """Suspended sequences by ticket, then requests with a lease, then the rest by turn or aged priority."""
        if self.resumes_first:
            return 0, 0, self.ticket
        return 1 if self.lease else 2, self.aged_s if self.turn is None else self.turn, self.handle


class Queue:
    """Entries in order. An entry's order must not change while it is in here."""

    def __init__(self) -> None:
        self._items: list[tuple[Order, RequestState]] = []

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, order: Order) -> bool:
        at = bisect_left(self._items, (order,))
        return at < len(self._items) and self._items[at][0] == order

    def __iter__(self) -> Iterator[tuple[Order, RequestState]]:
        return iter(self._items)

    def add(self, entry: RequestState) -> None:
        entry.state, entry.rank = "waiting", None
        insort(self._items, (entry.order, entry))

    def remove(self, entry: RequestState) -> None:
        del self._items[bisect_left(self._items, (entry.order,))]

    def charge(self, entry: RequestState) -> None:
        """Charge its tenant for a request that has started or generated more."""

    def settle(self, entry: RequestState) -> None:
        """Charge or refund a request that has ended, so that its tenant has paid for what it used."""

    def is_full(self, entry: RequestState, limit: int) -> bool:
        return len(self) >= limit

    def has_new_entries(self) -> bool:
        return bool(self._items) and not self._items[-1][1].resumes_first

    def new_entries(self, count: int) -> list[RequestState]:
        """The first few that have no ticket to resume by."""
        at = bisect_left(self._items, ((1,),))
        return [entry for _, entry in self._items[at : at + count]]
