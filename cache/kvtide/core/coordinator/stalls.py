"""Limits how long a rank is kept for a request that cannot start. docs/admission.md has the reasoning."""

import math
from dataclasses import dataclass, field

from kvtide.core.coordinator.placement import RankView
from kvtide.core.coordinator.queue import Queue, RequestState
from kvtide.core.pages.footprint import Footprint
from kvtide.core.protocol.rank import Pause, Preempt, ToRank

STALL_S = 3.0  # for how long a rank is kept while nothing on it ends. It doubles each time for the same request
RETRY_S = 0.5  # between offers to one rank of a request that others may pass
PASSABLE = "device", "projection"  # the causes of a wait beside which a smaller request may fit
IDLE_SHARE = 8  # a rank that cannot find this part of its pool for a request is full, and not idle


@dataclass
class Stall:
    """The wait of one request for which a rank is kept."""

    limit_s: float = STALL_S
    rank: int | None = None
    fewest: float = math.inf  # sequences and leases that the rank has had meanwhile
    since_s: float = 0.0  # when it came down to that many
    blockers: list[RequestState] = field(default_factory=list)  # what ran there when others were let pass
    declined_s: dict[int, float] = field(default_factory=dict)  # by rank, while others may pass


class StallBreaker:
    """When a kept rank stops emptying, its endless streams are preempted. If it has none, other requests may pass."""

    def __init__(self, footprint: Footprint, queue: Queue, entries: dict[int, RequestState]) -> None:
        self.passed: dict[RequestState, Stall] = {}  # the requests that hold up no other for now
        self._footprint, self._queue, self._entries = footprint, queue, entries
        self._stalls: dict[RequestState, Stall] = {}

    def check(self, kept_for: dict[RankView, RequestState], now_s: float) -> list[tuple[int, ToRank]]:
        """Act on the ranks that have stalled. Returns the messages to send."""
        for entry, stall in list(self.passed.items()):
            if not all(other.rank == stall.rank and other.handle in self._entries for other in stall.blockers):
                del self.passed[entry]
                self._stalls[entry] = Stall(2 * stall.limit_s)
        messages: list[tuple[int, ToRank]] = []
        for rank, entry in kept_for.items():
            stall, state = self._stalls.setdefault(entry, Stall()), rank.state
            if stall.rank != rank.index or state.running + state.leases < stall.fewest:
                stall.rank, stall.fewest, stall.since_s = rank.index, state.running + state.leases, now_s
            if now_s - stall.since_s < stall.limit_s or entry.state != "waiting" or not rank.refusal:
                continue
            if state.endless and state.preempts:
                stall.fewest = 0  # so that the next one follows without a new wait, if it has to
                messages.append((rank.index, Preempt()))
            elif entry.resumes_first and entry.home is not None:
                if not state.running or state.room_bytes * IDLE_SHARE >= state.device.total:
                    self._queue.remove(entry)
                    entry.requeued_s = entry.arrival_s
                    self._queue.add(entry)
                    messages.append((rank.index, Pause(entry.handle)))
            elif rank.refusal.wait.cause in PASSABLE and (state.leases or self._is_large(entry, rank)):
                running = (other for other in self._entries.values() if other.state == "running")
                stall.blockers = [other for other in running if other.rank == rank.index]
                if stall.blockers:
                    self.passed[entry], rank.reserved_for = stall, None
        return messages

    def is_due(self, entry: RequestState, rank: RankView, now_s: float) -> bool:
        """Whether to offer a passed request again. Its refusals are not kept, since they would hold up others."""
        return now_s - self.passed[entry].declined_s.get(rank.index, -math.inf) >= RETRY_S

    def is_like_passed(self, entry: RequestState) -> bool:
        """Whether a new request is at least as large as an earlier one that is being passed, and so cannot start."""
        if entry.started or entry.lease or entry in self.passed:
            return False
        return any(
            len(entry.request.tokens) >= len(other.request.tokens)
            and entry.request.left >= other.request.left
            and bool(entry.lease_s) == bool(other.lease_s)
            for other in self.passed
            if other.home is None and other.pinned is None and other.order < entry.order
        )

    def forget(self, entry: RequestState) -> None:
        if self._stalls.pop(entry, None):
            self.passed.pop(entry, None)

    def _is_large(self, entry: RequestState, rank: RankView) -> bool:
        peak_bytes = self._footprint.sequence_bytes(entry.request.peak_tokens(self._footprint.layout))
        return peak_bytes * IDLE_SHARE >= rank.state.device.total
