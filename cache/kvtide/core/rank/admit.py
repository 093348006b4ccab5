"""A rank's answers to the coordinator's offers."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import Flags, Ints, appended, total
from kvtide.core.policy.admission import Admission, AdmissionQuery
from kvtide.core.policy.declines import Declines
from kvtide.core.policy.output_lengths import OutputLengths
from kvtide.core.policy.peak import NOBODY, GrowthPlan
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
        self.lengths = OutputLengths()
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
        sample = NOBODY
        if backlog.requests > 1:
            tickets = np.arange(len(backlog.left))
            steps = self._steps_left(0 * tickets, backlog.left, tickets, backlog.exact == 0)
            final = np.minimum(backlog.lengths + steps, self._config.layout.max_seq_len)
            sample = GrowthPlan(backlog.lengths, final, steps, 0 * steps)
        self._admission.observe(backlog.requests, sample, len(self._active.admitted), self._host_client.grant_bytes)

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
            offer, verdict = candidate.offer, self._judge(candidate)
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
            self.declines.recheck(partial(self._judge, stale=True))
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

    def _judge(self, candidate: Candidate, *, stale: bool = False) -> AdmissionQuery | WaitReason:
        config, active, offer = self._config, self._active, candidate.offer
        leases, suspended = self.leases, self._offloader.suspended.values()
        if len(active.admitted) + len(leases) >= config.max_batch_size:
            return WaitReason("batch", 1, config.max_batch_size)
        if earlier := sum(other.ticket < offer.ticket and not other.paused for other in suspended):
            return WaitReason("suspended", earlier)
        paced = not offer.started and offer.lease is None
        if paced and len(active.admitted) and (wait := self._admission.pace_wait()):
            return wait

        request, sharing = offer.request, self._sequences.sharing
        if stale:
            candidate.onboarding.refresh()
        shared_bytes, gains = 0, np.zeros(len(sharing.by_row), np.int64)
        if candidate.onboarding.tokens and request.keep is None and not candidate.is_lease:
            shared_bytes, gains = sharing.preview(candidate.onboarding.device_pages())
        ahead, final = self._config.headroom_tokens, active.final_tokens(request)
        tokens = final if candidate.is_lease else active.next_tokens(request)
        needed = config.footprint.sequence_bytes(min(tokens + ahead, final)) - shared_bytes
        leased = sum(leases.values())
        roomy = self._admission.has_room_for(active.worst_bytes + config.footprint.sequence_bytes(final) + leased)
        if not roomy and needed > (room := config.capacity_bytes - active.demand_bytes(ahead) - leased):
            return WaitReason("device", needed, max(0, room))
        if active.stop_width:
            self._refit()
        if roomy:
            return AdmissionQuery(NOBODY, 0, needed, 0, paced=False)
        grant = max(0, self._host_client.grant_bytes - sum(other.size_bytes for other in suspended if other.paused))
        grant *= not candidate.is_lease  # its room must be on the device when it is used
        fixed = sharing.shared_bytes + total(gains) + leased
        shared = appended((sharing.by_row + gains)[active.admitted], shared_bytes)
        case = AdmissionQuery(self._growth_plan(candidate, tokens, shared), fixed, needed, grant, paced)
        return self._admission.check(case) or case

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
        steps = self._steps_left(generated, left, appended(active.ticket[rows], candidate.offer.ticket), loose)
        reserved = (sequences.reserved[rows] - 1) * config.layout.block_size + 1
        now = appended(np.maximum(sequences.length[rows] + config.draft_tokens, reserved), tokens)
        final = np.minimum(appended(active.final[rows], active.final_tokens(request)), now + steps)
        # A sequence ends later by the time that it takes to load and prefill, while the others grow on.
        backlog = appended(sequences.length[rows] - sequences.computed[rows], len(request.tokens)) - 1
        for row in active.loading:
            backlog[:-1] += rows == row
        steps = steps + (backlog > 0) * (backlog.cumsum() // config.max_prefill_tokens + 1)
        return GrowthPlan(now, final, steps, shared_bytes)

    def _steps_left(self, generated: Ints, left: Ints, tickets: Ints, loose: Flags) -> Ints:
        """Under `guaranteed_no_evict` a cap must be believed."""
        if self._config.policy == "max_utilization" and np.count_nonzero(loose):
            left = np.where(loose, self.lengths.predict(generated, left, tickets), left)
        return left - 1
