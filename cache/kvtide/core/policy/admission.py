"""Deciding whether a request may start on a rank, for every kind of rank. docs/admission.md has the reasoning."""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import Flags, Ints
from kvtide.core.policy.output_lengths import OutputLengths
from kvtide.core.policy.peak import GrowthPlan, memory_time, peak_bytes, size_skew
from kvtide.core.protocol.rank import Backlog, Event, Offer, Ready
from kvtide.core.protocol.request import WaitReason

GRANT_SHARE = 0.95  # of the grant that the projection counts: suspension starts early, and moves pages in batches
PACE = 0.995  # of the pool's byte-steps (bytes held x steps). At 1.0 no delay could ever be made up
LOW_FILL = 0.75  # requests that would fill less of the pool than this if they started together are paced

Candidate_contra = TypeVar("Candidate_contra", contravariant=True)
Candidate = TypeVar("Candidate")  # whatever a rank needs in order to decide on an offer


class Occupancy(NamedTuple):
    batch_size: int  # sequences and leases
    running: int
    suspended_ahead: int  # sequences that must resume before the candidate starts
    paced: bool  # whether pacing applies to the candidate


class Demand(NamedTuple):
    needed_bytes: int  # for the candidate to start
    worst_bytes: int  # for it and all the others to reach their full lengths at once


class Projection(NamedTuple):
    """The rank as it would be with the candidate, which is the last sequence of the plan."""

    growth_plan: GrowthPlan
    fixed_bytes: int  # shared pages and leases, whose end is not known
    grant_bytes: int  # in the host tier, for sequences that overflow the pool


class RankFacts(Protocol[Candidate_contra]):
    """What admission needs to know of a rank, in rising order of cost. It asks only as far as it has to."""

    def occupancy(self, candidate: Candidate_contra) -> Occupancy: ...

    def demand(self, candidate: Candidate_contra) -> Demand: ...

    def room_bytes(self) -> int: ...

    def projection(self, candidate: Candidate_contra) -> Projection: ...


class Approval(NamedTuple):
    needed_bytes: int
    pacing_cost: float = 0.0  # in byte-steps


class Admission:
    """Admits a request that fits now if the projected peak fits the tiers. Under a deep backlog it also paces."""

    def __init__(self, config: RankConfig) -> None:
        self.footprint = config.footprint
        self.capacity_bytes = config.capacity_bytes
        self.lengths = OutputLengths()
        self._config = config
        self._may_suspend = config.policy == "max_utilization"
        self._pacing = False
        self._debt = 0.0  # byte-steps by which admissions have run ahead of the pace
        self._backlog_steps = 0.0  # for how long there has been a backlog
        self._most_steps = 0  # that one request is charged for, or a long one would put off every start after it

    def decide(self, rank: RankFacts[Candidate], candidate: Candidate) -> Approval | WaitReason:
        """Return whether the candidate may start now. It changes nothing: call `admitted` if the candidate starts."""
        occupancy = rank.occupancy(candidate)
        if occupancy.batch_size >= self._config.max_batch_size:
            return WaitReason("batch", 1, self._config.max_batch_size)
        if occupancy.suspended_ahead:
            return WaitReason("suspended", occupancy.suspended_ahead)
        paced = self._pacing and occupancy.paced
        if paced and occupancy.running and self._debt > 0:
            return WaitReason("pace", int(self._debt / self.capacity_bytes) + 1)
        demand = rank.demand(candidate)
        if demand.worst_bytes <= self.capacity_bytes and not self._pacing:
            return Approval(demand.needed_bytes)
        room_bytes = rank.room_bytes()
        if demand.needed_bytes > room_bytes:
            return WaitReason("device", demand.needed_bytes, max(0, room_bytes))
        projection = rank.projection(candidate)
        cost = self._pacing_cost(projection.growth_plan) if paced else 0.0
        return self.check_peak(projection) or Approval(demand.needed_bytes, cost)

    def admitted(self, approval: Approval) -> None:
        self._debt += approval.pacing_cost

    def check_peak(self, projection: Projection) -> WaitReason | None:
        peak = projection.fixed_bytes + peak_bytes(self.footprint, projection.growth_plan)
        limit = self.limit_bytes(projection.grant_bytes)
        if self.capacity_bytes < peak <= limit:
            skew = size_skew(self.footprint, projection.growth_plan, self.capacity_bytes / peak)
            limit = self.limit_bytes(projection.grant_bytes, skew)
        return WaitReason("projection", peak, int(limit)) if peak > limit else None

    def steps_left(self, generated: Ints, left: Ints, tickets: Ints, may_stop: Flags) -> Ints:
        """Predict each sequence's steps after the next one. Under `guaranteed_no_evict` every cap is taken as exact."""
        if self._may_suspend and np.count_nonzero(may_stop):
            left = np.where(may_stop, self.lengths.predict(generated, left, tickets), left)
        return left - 1

    def stepped(self, tokens_each: float) -> None:
        # A little credit carries over, for the steps between the end of a pacing wait and the next offer's arrival.
        self._debt = max(self._debt - PACE * self.capacity_bytes * tokens_each, -16.0 * self.capacity_bytes)
        self._backlog_steps += tokens_each

    def observe(self, backlog: Backlog, running: int, grant_bytes: int) -> None:
        """Decide whether to pace, from the number of requests queued for this rank and a sample of them."""
        if backlog.requests <= 1:
            self._pacing = False
            self._backlog_steps = 0.0
            return
        zeros = np.zeros_like(backlog.left)
        steps = self.steps_left(zeros, backlog.left, np.arange(len(zeros)), backlog.exact == 0)
        final = np.minimum(backlog.lengths + steps, self.footprint.layout.max_seq_len)
        sample = GrowthPlan(backlog.lengths, final, steps, zeros)
        cost = float(memory_time(self.footprint, sample).mean())
        lifetime = float(steps.mean()) + 1
        self._most_steps = int(2 * lifetime)
        # Admitted together, this many such requests would grow to the limit, and fill this much of the pool on average.
        together = self.limit_bytes(grant_bytes) / (peak_bytes(self.footprint, sample) / len(steps))
        fill = together * cost / lifetime / self.capacity_bytes
        alike = np.std(steps) < 0.2 * lifetime
        if not alike or fill >= LOW_FILL or together >= min(self._config.max_batch_size, backlog.requests + running):
            self._pacing = False
        elif not self._pacing:
            # Spreading the starts out costs one lifetime. A backlog that has lasted is likely to last.
            work = (backlog.requests + running) * cost / self.capacity_bytes + self._backlog_steps
            self._pacing = work * (1 / fill - 1) > lifetime
            self._debt = 0.0

    def limit_bytes(self, grant_bytes: int, skew: float = 1.0) -> float:
        """Return the highest projected peak that the pool and this grant can absorb.

        Suspended sequences stop growing. So where the projection has reached P, only the share pool / P of its growth
        is real, and the host tier takes pool x ln(P / pool). That is more by `skew` if the largest are suspended first.
        """
        spill = GRANT_SHARE * grant_bytes / self.capacity_bytes if self._may_suspend else 0.0
        return self.capacity_bytes * max(1 + spill, math.exp(min(spill / skew, 20)))

    def _pacing_cost(self, plan: GrowthPlan) -> float:
        """Charge for all the room that the last sequence needs, or the pace would outrun what the other checks admit.

        The pool's use also swings by one whole sequence as each ends.
        """
        margin = self._config.headroom_tokens + self.footprint.block_size // 2
        steps = np.minimum(plan.steps[-1:], self._most_steps)
        last = GrowthPlan(plan.tokens[-1:] + margin, plan.final_tokens[-1:] + margin, steps, plan.shared_bytes[-1:])
        swing = self.footprint.sequence_bytes(plan.final_tokens.item(-1)) / self.capacity_bytes / 2
        return float(memory_time(self.footprint, last)[0] / (1 - swing))


class Declines(Generic[Candidate]):
    """Retries declined offers on the rank, so that the coordinator need not offer them again until one could start.

    It keeps the earliest and the smallest, and adds `Ready` to the rank's events when either may start.
    """

    def __init__(self, events: list[Event]) -> None:
        self.wait: WaitReason | None = None  # why the earliest could not start, when it was last tried
        self._events = events
        self._watched: list[tuple[Offer, Candidate]] = []

    def add(self, offer: Offer, candidate: Candidate, wait: WaitReason) -> None:
        if offer.passed:
            self.ready()  # its earlier refusal must not hold up the requests that pass it
            return
        watched = [*self._watched, (offer, candidate)]
        earliest = min(watched, key=lambda one: one[0].ticket)
        smallest = min(watched, key=lambda one: one[0].request.demand)
        self._watched = [earliest] if earliest is smallest else [earliest, smallest]
        if earliest[0] is offer:
            self.wait = wait

    def recheck(self, decide: Callable[[Candidate], object]) -> None:
        """Report `Ready` if `decide` returns anything but a `WaitReason` for either offer."""
        for _, candidate in reversed(self._watched):
            decision = decide(candidate)
            if not isinstance(decision, WaitReason):
                self.ready()
                return
            self.wait = decision

    def ready(self) -> None:
        if self._watched:
            self._watched = []
            self.wait = None
            self._events.append(Ready())
