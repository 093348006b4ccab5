"""Reserving a rank for a request that cannot start, and limiting for how long. docs/admission.md has the rules."""

import math
from dataclasses import dataclass, field

from kvtide.core.coordinator.cluster import RanksByLoad, RankView
from kvtide.core.coordinator.outputs import Messages
from kvtide.core.coordinator.queue import Queue
from kvtide.core.coordinator.request_state import Order, RequestState
from kvtide.core.protocol.rank import Pause, Preempt

PATIENCE_S = 2.0  # for how long the first in line may be passed, before a rank is reserved for it
STALL_S = 3.0  # for how long a rank stays reserved while nothing on it ends. It doubles each time for the same request
RETRY_S = 0.5  # between offers to one rank of a request that others may pass
PASSABLE = "device", "projection"  # the causes of a wait beside which a smaller request may fit
IDLE_SHARE = 8  # a rank that cannot find this part of its pool for a request is full, and not idle


@dataclass
class Stall:
    """The wait of one request for which a rank is reserved."""

    limit_s: float = STALL_S
    rank: int | None = None
    fewest: float = math.inf  # sequences and leases that the rank has had meanwhile
    since_s: float = 0.0  # when it came down to that many
    blockers: list[RequestState] = field(default_factory=list)  # what ran there when others were let pass
    declined_s: dict[int, float] = field(default_factory=dict)  # by rank, while others may pass


class StallBreaker:
    """Reserves a rank for the first request in line, and acts when nothing on that rank ends.

    The rank's endless streams are then preempted. If it has none, later requests may pass the waiting one.
    """

    def __init__(self, ranks: RanksByLoad, queue: Queue, entries: dict[int, RequestState]) -> None:
        self.passed: dict[RequestState, Stall] = {}  # the requests that hold up no other for now
        self.extra_patience_s = 0.0  # set by the model's order, while a full pool matters more than short waits
        self._ranks = ranks
        self._queue = queue
        self._entries = entries
        self._reserved: dict[RequestState, RankView] = {}
        self._stalls: dict[RequestState, Stall] = {}

    @property
    def blocked_entries(self) -> list[RequestState]:
        """The requests that have been first in line for long, and found no room."""
        return [*self.passed, *self._reserved]

    def reserved_rank(self, entry: RequestState) -> int | None:
        return self._reserved[entry].index if entry in self._reserved else None

    def able_ranks(self, entry: RequestState, order: Order, ranks: list[RankView], now_s: float) -> list[RankView]:
        """Return those of the ranks that are worth an offer of this request."""
        if stall := self.passed.get(entry):
            ranks = [rank for rank in ranks if now_s - stall.declined_s.get(rank.index, -math.inf) >= RETRY_S]
        else:
            demand = entry.request.demand
            ranks = [
                rank for rank in ranks if not (rank.decline or rank.reserved_for) or rank.might_take(order, demand)
            ]
        if entry.requeued_s is not None:  # it must not take back the room that it gave up
            return [rank for rank in ranks if rank.reserved_for in (None, entry)]
        return ranks

    def is_like_passed(self, entry: RequestState) -> bool:
        """Whether a new request is at least as large as an earlier one that is being passed, and so cannot start."""
        if not self.passed or entry.started or entry.lease or entry in self.passed:
            return False
        tokens, left = len(entry.request.tokens), entry.request.left
        for other in self.passed:  # a review asks this of the whole queue, so the cheap comparisons come first
            if (
                tokens >= len(other.request.tokens)
                and left >= other.request.left
                and bool(entry.lease_ttl_s) == bool(other.lease_ttl_s)
                and other.suspended_on is None
                and other.pinned_rank is None
                and other.order < entry.order
            ):
                return True
        return False

    def blocked(self, entry: RequestState, now_s: float) -> float:
        """Note that the first request in line has found no room. Returns for how long that has been so."""
        if entry.scheduling.blocked_s is None:
            entry.scheduling.blocked_s = now_s
        return now_s - entry.scheduling.blocked_s

    def reserve(self, entry: RequestState, ranks: list[RankView], now_s: float) -> None:
        """Reserve one of these ranks. One with leases or endless streams may never empty, so it is the last choice."""
        if self.blocked(entry, now_s) < PATIENCE_S + self.extra_patience_s:
            return

        def cost(rank: RankView) -> tuple[bool, bool, bool, bool, bool, int]:
            state = rank.state
            endless, leased = state.endless > 0, state.leases > 0
            only_leased = leased and not state.running
            never_empties = endless and not state.preempts
            return never_empties, leased, only_leased, rank.reserved_for is not entry, endless, rank.load

        best = min(ranks, key=cost)
        self._unreserve(entry)
        if best.reserved_for:
            self._unreserve(best.reserved_for)
        self._reserved[entry] = best
        best.reserved_for = entry
        self._ranks.changed(best)

    def declined(self, entry: RequestState, rank: RankView, now_s: float) -> bool:
        """Returns whether the request is being passed. Then the rank keeps no decline, which would hold up others."""
        if stall := self.passed.get(entry):
            stall.declined_s[rank.index] = now_s
        return stall is not None or entry.scheduling.offered_as_passed  # no Ready would follow such an offer

    def forget(self, entry: RequestState) -> None:
        """Drop the reservation of a request that has started, has been paused or has ended."""
        if self._stalls.pop(entry, None):
            self.passed.pop(entry, None)
        if self._reserved:
            self._unreserve(entry)
        entry.scheduling.blocked_s = None

    def rank_lost(self, rank: RankView) -> None:
        if rank.reserved_for:
            self._unreserve(rank.reserved_for)

    def forget_old_declines(self, now_s: float) -> None:
        """Clear each rank's decline of a request that has since left the queue."""
        if not any(rank.decline for rank in self._ranks.all.values()):
            return
        ranks = [rank for rank in self._ranks.all.values() if rank.takes_offers(now_s)]
        offered = {self._entries[handle].order for rank in ranks for handle in rank.offers}
        for rank in ranks:
            decline = rank.decline
            if rank.offers or not (decline and decline.wait.cause in PASSABLE):
                continue
            if decline.order not in self._queue and decline.order not in offered:
                rank.decline = None

    def check(self, resuming: dict[RankView, RequestState], now_s: float) -> Messages:
        """Act on the reserved ranks that have stalled, and on those that wait to resume a sequence."""
        for entry, stall in list(self.passed.items()):
            if not all(other.rank == stall.rank and other.handle in self._entries for other in stall.blockers):
                del self.passed[entry]
                self._stalls[entry] = Stall(2 * stall.limit_s)
        messages: Messages = []
        for rank, entry in ({rank: entry for entry, rank in self._reserved.items()} | resuming).items():
            stall, state = self._stalls.setdefault(entry, Stall()), rank.state
            if stall.rank != rank.index or state.running + state.leases < stall.fewest:
                stall.rank = rank.index
                stall.fewest = state.running + state.leases
                stall.since_s = now_s
            # It may be on offer to some other rank at every check, so that is no reason to wait.
            if now_s - stall.since_s < stall.limit_s or not rank.decline:
                continue
            if state.endless and state.preempts:
                stall.fewest = 0  # so that the next one follows without a new wait, if it has to
                messages.append((rank.index, Preempt()))
            elif entry.resumes_first and entry.suspended_on is not None:
                is_idle = not state.running or state.room_bytes * IDLE_SHARE >= state.device.total
                if is_idle and entry.state == "waiting":
                    self._queue.remove(entry)
                    entry.gave_up_ticket()
                    self._queue.add(entry)
                    messages.append((rank.index, Pause(entry.handle)))
            elif rank.decline.wait.cause in PASSABLE and (state.leases or _is_large(entry, rank)):
                running = (other for other in self._entries.values() if other.state == "running")
                stall.blockers = [other for other in running if other.rank == rank.index]
                if stall.blockers:
                    self.passed[entry] = stall
                    self._unreserve(entry)
        return messages

    def _unreserve(self, entry: RequestState) -> None:
        if rank := self._reserved.pop(entry, None):
            rank.reserved_for = None
            self._ranks.changed(rank)


def _is_large(entry: RequestState, rank: RankView) -> bool:
    peak_bytes = rank.footprint.sequence_bytes(entry.request.peak_tokens(rank.footprint.layout))
    return peak_bytes * IDLE_SHARE >= rank.state.device.total
