"""A rank's answers to the coordinator's offers."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import Ints, appended, total
from kvtide.core.policy.admission import Admission, Approval, Demand, Occupancy, Projection
from kvtide.core.policy.declines import Declines
from kvtide.core.policy.peak import GrowthPlan
from kvtide.core.protocol.rank import Accepted, Backlog, Declined, Event, Offer
from kvtide.core.protocol.request import Request, WaitReason
from kvtide.core.rank.active import NO_STOP, ActiveSequences
from kvtide.core.rank.block_tables import BlockTables
from kvtide.core.rank.host_client import HostClient
from kvtide.core.rank.offload import Offloader
from kvtide.core.rank.onboard import Onboarding

RECHECK_STEPS = 8  # between looks at what was declined, when nothing has ended
REFIT_STEPS = 16


class Candidate(NamedTuple):
    offer: Offer
    onboarding: Onboarding

    @property
    def is_lease(self) -> bool:
        return self.offer.lease == self.offer.request.handle


class Admitter:
    """Answers offers in order, and says Ready once any that it has declined could start."""

    def __init__(
        self,
        config: RankConfig,
        admission: Admission,
        sequences: BlockTables,
        active: ActiveSequences,
        offloader: Offloader,
        host_client: HostClient,
        events: list[Event],
    ) -> None:
        self.leases: dict[int, int] = {}  # bytes that are set aside, by handle
        self.pending: deque[Candidate] = deque()
        self.lengths = admission.lengths
        self.declines = Declines[Candidate](events)
        self._config, self._admission, self._sequences, self._active = config, admission, sequences, active
        self._offloader, self._host_client, self._events = offloader, host_client, events
        self._steps = self._recheck_at = self._refit_at = 0

    def offer(self, offer: Offer) -> None:
        if offer.started and (suspended := self._offloader.suspended.get(offer.request.handle)):
            self._offloader.pause(suspended, paused=False)
        self.pending.append(
            Candidate(offer, Onboarding(offer.request, offer.expected_tokens, self._sequences, self._host_client))
        )

    def withdraw(self, handle: int) -> bool:
        """Drop an offer that has not been answered. Returns whether there was one."""
        for at, candidate in enumerate(self.pending):
            if candidate.offer.request.handle == handle:
                candidate.onboarding.abandon()
                del self.pending[at]
                self.leases.pop(candidate.offer.lease or 0, None)
                return True
        return False

    def backlog(self, backlog: Backlog) -> None:
        self._admission.observe(backlog, len(self._active.admitted), self._host_client.grant_bytes)

    def stepped(self, tokens_each: float) -> None:
        self._steps += 1
        self._admission.stepped(tokens_each)

    def changed(self) -> None:
        """Room has come free."""
        self._recheck_at = self._steps

    def answer(self) -> Iterator[Candidate]:
        """Yields the offers that may start. The caller admits each before it takes the next."""
        for candidate in islice(self.pending, 1, None):
            if candidate.offer.expected_tokens:
                candidate.onboarding.search()  # so that they wait for the host tier together
        while self.pending and self.pending[0].onboarding.search():
            candidate = self.pending.popleft()
            # Even if it is declined: nothing may hold room while it waits for more.
            self.leases.pop(candidate.offer.lease or 0, None)
            offer, verdict = candidate.offer, self._admission.decide(self, candidate)
            if isinstance(verdict, WaitReason):
                candidate.onboarding.abandon()
                self._events.append(Declined(offer.request.handle, verdict))
                self._watch(candidate, verdict)
                continue
            self._admission.admitted(verdict)
            if candidate.is_lease:
                self.leases[offer.request.handle] = verdict.needed_bytes
                self._events.append(Accepted(offer.request.handle, candidate.onboarding.tokens))
                candidate.onboarding.abandon()
            else:
                yield candidate
        if self.declines.wait and (self._steps >= self._recheck_at or not len(self._active.running)):
            self.declines.recheck(self._decide_again)
            self._put_off_recheck()

    def turned_out(self, request: Request, ticket: int) -> WaitReason:
        """Treat a sequence that has just been suspended as declined. Returns what it waits for."""
        room = self._config.capacity_bytes - self._active.demand_bytes(self._config.headroom_tokens)
        wait = WaitReason(
            "device",
            self._config.footprint.sequence_bytes(len(request.tokens) + self._config.headroom_tokens),
            max(0, room),
        )
        self._watch(
            Candidate(Offer(request, ticket, started=True), Onboarding(request, 0, self._sequences, self._host_client)),
            wait,
        )
        return wait

    def _watch(self, candidate: Candidate, wait: WaitReason) -> None:
        self.declines.add(candidate.offer, candidate, wait)
        self._put_off_recheck()

    def _put_off_recheck(self) -> None:
        """Time alone brings a turn round, and moves the projection, but it seldom makes room."""
        match self.declines.wait:
            case WaitReason("pace", needed):
                self._recheck_at = self._steps + min(needed, 8 * RECHECK_STEPS)
            case WaitReason(cause):
                self._recheck_at = self._steps + RECHECK_STEPS * (1 if cause == "projection" else 8)

    def occupancy(self, candidate: Candidate) -> Occupancy:
        offer, running = candidate.offer, len(self._active.admitted)
        ahead = sum(other.ticket < offer.ticket and not other.paused for other in self._offloader.suspended.values())
        return Occupancy(running + len(self.leases), running, ahead, paced=not offer.started and offer.lease is None)

    def demand(self, candidate: Candidate) -> Demand:
        if self._active.stop_width:
            self._refit()
        sequence_bytes = self._config.footprint.sequence_bytes
        final = self._active.final_tokens(candidate.offer.request)
        tokens = min(self._first_tokens(candidate) + self._config.headroom_tokens, final)
        worst_bytes = self._active.worst_bytes + sequence_bytes(final) + sum(self.leases.values())
        return Demand(sequence_bytes(tokens) - self._shared(candidate)[0], worst_bytes)

    def room_bytes(self) -> int:
        config = self._config
        return config.capacity_bytes - self._active.demand_bytes(config.headroom_tokens) - sum(self.leases.values())

    def projection(self, candidate: Candidate) -> Projection:
        sharing = self._sequences.sharing
        shared_bytes, gains = self._shared(candidate)
        shared = appended((sharing.by_row + gains)[self._active.admitted], shared_bytes)
        plan = self._growth_plan(candidate, self._first_tokens(candidate), shared)
        paused_bytes = sum(other.size_bytes for other in self._offloader.suspended.values() if other.paused)
        # A lease's room must be on the device when it is used.
        grant_bytes = 0 if candidate.is_lease else max(0, self._host_client.grant_bytes - paused_bytes)
        return Projection(plan, sharing.shared_bytes + total(gains) + sum(self.leases.values()), grant_bytes)

    def _decide_again(self, candidate: Candidate) -> Approval | WaitReason:
        candidate.onboarding.refresh()
        return self._admission.decide(self, candidate)

    def _first_tokens(self, candidate: Candidate) -> int:
        request = candidate.offer.request
        return self._active.final_tokens(request) if candidate.is_lease else self._active.next_tokens(request)

    def _shared(self, candidate: Candidate) -> tuple[int, Ints]:
        sharing = self._sequences.sharing
        if candidate.onboarding.tokens and candidate.offer.request.keep is None and not candidate.is_lease:
            return sharing.preview(candidate.onboarding.device_pages())
        return 0, np.zeros(len(sharing.by_row), np.int64)

    def _refit(self) -> None:
        active, rows = self._active, self._active.admitted
        if self._steps >= self._refit_at and len(rows) and len(loose := rows[active.stops[rows, 0] != NO_STOP]):
            self._refit_at = self._steps + REFIT_STEPS
            self.lengths.refit(active.cap[loose] - active.left[loose], active.cap[loose])

    def _growth_plan(self, candidate: Candidate, tokens: int, shared_bytes: Ints) -> GrowthPlan:
        config, active, sequences, rows = self._config, self._active, self._sequences, self._active.admitted
        request = candidate.offer.request
        left = appended(active.left[rows], request.left)
        generated = appended(active.cap[rows] - active.left[rows], request.generated)
        loose = appended(active.stops[rows, 0] != NO_STOP, bool(request.stop_tokens))
        steps = self._admission.steps_left(
            generated, left, appended(active.ticket[rows], candidate.offer.ticket), loose
        )
        reserved = (sequences.reserved[rows] - 1) * config.layout.block_size + 1
        now = appended(np.maximum(sequences.length[rows] + config.draft_tokens, reserved), tokens)
        final = np.minimum(appended(active.final[rows], active.final_tokens(request)), now + steps)
        # A sequence ends later by the time that it takes to load and prefill, while the others grow on.
        backlog = appended(sequences.length[rows] - sequences.computed[rows], len(request.tokens)) - 1
        for row in active.loading:
            backlog[:-1] += rows == row
        steps = steps + (backlog > 0) * (backlog.cumsum() // config.max_prefill_tokens + 1)
        return GrowthPlan(now, final, steps, shared_bytes)
