"""Who may start. docs/admission.md has the reasoning."""

import math
from typing import NamedTuple

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import Ints
from kvtide.core.policy.peak import GrowthPlan, lean, memory_time, peak_bytes
from kvtide.core.protocol.request import WaitReason

GRANT_SHARE = 0.95  # of the grant that the projection counts: suspension starts early, and moves pages in batches
PACE = 0.995  # of the pool's byte-steps; at 1.0 any hiccup leaves a gap that the projection then has to wait out
LUMPY = 0.75  # a cohort that fills less of the pool than this, on average, is worth spreading out


class AdmissionQuery(NamedTuple):
    """The rank as it would be with one more sequence, which is the last in the outlook."""

    growth_plan: GrowthPlan
    fixed_bytes: int  # shared pages and leases, whose end is not known
    needed_bytes: int  # the newcomer's promise
    grant_bytes: int
    paced: bool  # false for one that has started before, and for leases


class Admission:
    """Admits a sequence that fits now if the projected peak fits the tiers. Under a deep backlog it also paces."""

    def __init__(self, config: RankConfig) -> None:
        self.footprint, self.capacity_bytes = config.footprint, config.capacity_bytes
        self._policy, self._max_batch_size = config.policy, config.max_batch_size
        self._headroom_tokens = config.headroom_tokens
        self._pacing = False
        self._debt = 0.0  # byte-steps that admissions have run ahead of the pace
        self._backlog_age = 0.0  # steps for which there has been a backlog
        self._most_steps = 0  # that one request is charged for, or a long one would put off every start after it

    def limit_bytes(self, grant_bytes: int, lean: float = 1.0) -> float:
        """The highest projected peak that the pool and this grant can absorb.

        Suspended sequences stop growing. So where the projection has reached P, only the share pool / P of its growth
        is real, and the host tier takes pool x ln(P / pool). That is more by `lean` if the first to go are the large.
        """
        spill = GRANT_SHARE * grant_bytes / self.capacity_bytes * (self._policy == "max_utilization")
        return self.capacity_bytes * max(1 + spill, math.exp(min(spill / lean, 20)))

    def pace_wait(self) -> WaitReason | None:
        return (
            WaitReason("pace", int(self._debt / self.capacity_bytes) + 1) if self._pacing and self._debt > 0 else None
        )

    def has_room_for(self, worst_bytes: int) -> bool:
        """Whether there is nothing to project or to pace, which is most of a decision's cost."""
        return worst_bytes <= self.capacity_bytes and not self._pacing

    def check(self, case: AdmissionQuery) -> WaitReason | None:
        peak, limit = (
            case.fixed_bytes + peak_bytes(self.footprint, case.growth_plan),
            self.limit_bytes(case.grant_bytes),
        )
        if self.capacity_bytes < peak <= limit:
            limit = self.limit_bytes(
                case.grant_bytes, lean(self.footprint, case.growth_plan, self.capacity_bytes / peak)
            )
        return WaitReason("projection", peak, int(limit)) if peak > limit else None

    def admitted(self, case: AdmissionQuery) -> None:
        if self._pacing and case.paced:
            # Charge all the room that it needs, or the pace would outrun what the other checks let in. The pool also
            # swings by one whole sequence as each ends.
            tokens, final, steps, shared = (column[-1:] for column in case.growth_plan)
            steps = np.minimum(steps, self._most_steps)
            margin = self._headroom_tokens + self.footprint.block_size // 2
            cost = memory_time(self.footprint, GrowthPlan(tokens + margin, final + margin, steps, shared))[0]
            self._debt += float(cost / (1 - self.footprint.sequence_bytes(int(final[0])) / self.capacity_bytes / 2))

    def stepped(self, tokens_each: float) -> None:
        # A little credit carries over, for the steps between a turn's coming up and the offer's arrival.
        self._debt = max(self._debt - PACE * self.capacity_bytes * tokens_each, -16.0 * self.capacity_bytes)
        self._backlog_age += tokens_each

    def observe(self, queued: float, sample: GrowthPlan, running: int, grant_bytes: int) -> None:
        """Decide whether to pace, from the number of requests queued for this rank and a sample of them."""
        if queued <= 1:
            self._pacing, self._backlog_age = False, 0.0
            return
        costs: Ints = memory_time(self.footprint, sample)
        lifetime = float(np.mean(sample.steps)) + 1
        self._most_steps = int(2 * lifetime)
        # Admitted together, requests like these would grow to the limit, having held this much on average.
        peak_each = peak_bytes(self.footprint, sample) / len(costs)
        cohort = self.limit_bytes(grant_bytes) / peak_each
        fill = cohort * float(costs.mean()) / lifetime / self.capacity_bytes
        alike = np.std(sample.steps) < 0.2 * lifetime
        if not alike or fill >= LUMPY or cohort >= min(self._max_batch_size, queued + running):
            self._pacing = False
        elif not self._pacing:
            # Spreading the starts out costs one lifetime. A backlog that has lasted is likely to last.
            work = (queued + running) * float(costs.mean()) / self.capacity_bytes + self._backlog_age
            self._pacing, self._debt = work * (1 / fill - 1) > lifetime, 0.0
