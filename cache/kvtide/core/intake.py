"""A rank's answers to the coordinator's offers."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from kvtide.core.admission import Admission, Case
from kvtide.core.arrays import Flags, Ints, appended, total
from kvtide.core.config import RankConfig
from kvtide.core.declines import Declines
from kvtide.core.lengths import Lengths
from kvtide.core.messages import Accepted, Backlog, Declined, Event, Offer, Request, Wait
from kvtide.core.offload import Offloader
from kvtide.core.onboard import Onboarding
from kvtide.core.projection import NOBODY, Outlook
from kvtide.core.roster import NO_STOP, Roster
from kvtide.core.sequences import Sequences
from kvtide.core.transfers import Transfers

RECHECK_STEPS = 8  # between looks at what was declined, when nothing has ended
REFIT_STEPS = 16


class Candidate(NamedTuple):
    offer: Offer
    onboarding: Onboarding

    @property
    def is_lease(self) -> bool:
        return self.offer.lease == self.offer.request.handle


class Intake:
    """Answers offers in order, and says Ready once any that it has declined could start."""

    def __init__(
        self,
        config: RankConfig,
        admission: Admission,
        sequences: Sequences,
        roster: Roster,
        offloader: Offloader,
        transfers: Transfers,
        events: list[Event],
    ) -> None:
        self.leases: dict[int, int] = {}  # bytes that are set aside, by handle
        self.pending: deque[Candidate] = deque()
        self.lengths = Lengths()
        self.declines = Declines[Candidate](events)
        self._config, self._admission, self._sequences, self._roster = config, admission, sequences, roster
        self._offloader, self._transfers, self._events = offloader, transfers, events
        self._steps = self._recheck_at = self._refit_at = 0

    def offer(self, offer: Offer) -> None:
        if offer.started and (parked := self._offloader.parked.get(offer.request.handle)):
            self._offloader.pause(parked, paused=False)
        self.pending.append(
            Candidate(offer, Onboarding(offer.request, offer.expected_tokens, self._sequences, self._transfers))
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
            sample = Outlook(backlog.lengths, final, steps, 0 * steps)
        self._admission.observe(backlog.requests, sample, len(self._roster.admitted), self._transfers.grant_bytes)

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
            if isinstance(verdict, Wait):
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
        if self.declines.wait and (self._steps >= self._recheck_at or not len(self._roster.running)):
            self.declines.recheck(partial(self._judge, stale=True))
            self._put_off_recheck()

    def turned_out(self, request: Request, ticket: int) -> Wait:
        """Treat a sequence that has just been suspended as declined. Returns what it waits for."""
        room = self._config.capacity_bytes - self._roster.demand_bytes(self._config.headroom_tokens)
        wait = Wait(
            "device",
            self._config.footprint.sequence_bytes(len(request.tokens) + self._config.headroom_tokens),
            max(0, room),
        )
        self._watch(
            Candidate(Offer(request, ticket, started=True), Onboarding(request, 0, self._sequences, self._transfers)),
            wait,
        )
        return wait

    def _watch(self, candidate: Candidate, wait: Wait) -> None:
        self.declines.add(candidate.offer, candidate, wait)
        self._put_off_recheck()

    def _put_off_recheck(self) -> None:
        """Time alone brings a turn round, and moves the projection, but it seldom makes room."""
        match self.declines.wait:
            case Wait("pace", needed):
                self._recheck_at = self._steps + min(needed, 8 * RECHECK_STEPS)
            case Wait(cause):
                self._recheck_at = self._steps + RECHECK_STEPS * (1 if cause == "projection" else 8)

    def _judge(self, candidate: Candidate, *, stale: bool = False) -> Case | Wait:
        config, roster, offer = self._config, self._roster, candidate.offer
        leases, parked = self.leases, self._offloader.parked.values()
        if len(roster.admitted) + len(leases) >= config.max_batch_size:
            return Wait("batch", 1, config.max_batch_size)
        if earlier := sum(other.ticket < offer.ticket and not other.paused for other in parked):
            return Wait("suspended", earlier)
        paced = not offer.started and offer.lease is None
        if paced and len(roster.admitted) and (wait := self._admission.pace_wait()):
            return wait

        request, sharing = offer.request, self._sequences.sharing
        if stale:
            candidate.onboarding.refresh()
        shared_bytes, gains = 0, np.zeros(len(sharing.by_row), np.int64)
        if candidate.onboarding.tokens and request.keep is None and not candidate.is_lease:
            shared_bytes, gains = sharing.preview(candidate.onboarding.device_pages())
        ahead, final = self._config.headroom_tokens, roster.final_tokens(request)
        tokens = final if candidate.is_lease else roster.next_tokens(request)
        needed = config.footprint.sequence_bytes(min(tokens + ahead, final)) - shared_bytes
        leased = sum(leases.values())
        roomy = self._admission.has_room_for(roster.worst_bytes + config.footprint.sequence_bytes(final) + leased)
        if not roomy and needed > (room := config.capacity_bytes - roster.demand_bytes(ahead) - leased):
            return Wait("device", needed, max(0, room))
        if roster.stop_width:
            self._refit()
        if roomy:
            return Case(NOBODY, 0, needed, 0, paced=False)
        grant = max(0, self._transfers.grant_bytes - sum(other.size_bytes for other in parked if other.paused))
        grant *= not candidate.is_lease  # its room must be on the device when it is used
        fixed = sharing.shared_bytes + total(gains) + leased
        shared = appended((sharing.by_row + gains)[roster.admitted], shared_bytes)
        case = Case(self._outlook(candidate, tokens, shared), fixed, needed, grant, paced)
        return self._admission.check(case) or case

    def _refit(self) -> None:
        roster, rows = self._roster, self._roster.admitted
        if self._steps >= self._refit_at and len(rows) and len(loose := rows[roster.stops[rows, 0] != NO_STOP]):
            self._refit_at = self._steps + REFIT_STEPS
            self.lengths.refit(roster.cap[loose] - roster.left[loose], roster.cap[loose])

    def _outlook(self, candidate: Candidate, tokens: int, shared_bytes: Ints) -> Outlook:
        config, roster, sequences, rows = self._config, self._roster, self._sequences, self._roster.admitted
        request = candidate.offer.request
        left = appended(roster.left[rows], request.left)
        generated = appended(roster.cap[rows] - roster.left[rows], request.generated)
        loose = appended(roster.stops[rows, 0] != NO_STOP, bool(request.stop_tokens))
        steps = self._steps_left(generated, left, appended(roster.ticket[rows], candidate.offer.ticket), loose)
        promised = (sequences.promised[rows] - 1) * config.layout.block_size + 1
        now = appended(np.maximum(sequences.length[rows] + config.draft_tokens, promised), tokens)
        final = np.minimum(appended(roster.final[rows], roster.final_tokens(request)), now + steps)
        # A sequence ends later by the time that it takes to load and prefill, while the others grow on.
        backlog = appended(sequences.length[rows] - sequences.computed[rows], len(request.tokens)) - 1
        for row in roster.loading:
            backlog[:-1] += rows == row
        steps = steps + (backlog > 0) * (backlog.cumsum() // config.max_prefill_tokens + 1)
        return Outlook(now, final, steps, shared_bytes)

    def _steps_left(self, generated: Ints, left: Ints, tickets: Ints, loose: Flags) -> Ints:
        """Under `guaranteed_no_evict` a cap must be believed."""
        if self._config.policy == "max_utilization" and np.count_nonzero(loose):
            left = np.where(loose, self.lengths.predict(generated, left, tickets), left)
        return left - 1
