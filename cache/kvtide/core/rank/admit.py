"""A rank's answers to the coordinator's offers."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import Ints, appended, total
from kvtide.core.policy.admission import Admission, Declines, Demand, Occupancy, Projection
from kvtide.core.policy.peak import GrowthPlan
from kvtide.core.protocol.rank import Accepted, Declined, Event, Offer
from kvtide.core.protocol.request import Request, WaitReason
from kvtide.core.rank.active import NO_STOP, ActiveSequences
from kvtide.core.rank.cache_manager import CacheManager
from kvtide.core.rank.onboard import Onboarding

RECHECK_STEPS = 8  # between retries of a request that the projection has declined
RARE_STEPS = 64  # between retries of any declined request, at most
REFIT_STEPS = 16  # between updates of the output length model


class Candidate(NamedTuple):
    offer: Offer
    onboarding: Onboarding
    first_tokens: int  # that it must reserve in order to start
    final_tokens: int  # the most that it will need pages for
    is_lease: bool
    may_share: bool  # pages with the running sequences
    is_retry: bool = False  # it was declined, so its search is out of date


@dataclass(eq=False)
class Admitter:
    """Answers offers in order, and sends `Ready` once a request that it has declined could start.

    `Admission.decide` makes the decision, from what `occupancy`, `demand`, `room_bytes` and `projection` return.
    """

    _config: RankConfig
    _admission: Admission
    _cache: CacheManager
    _active: ActiveSequences
    _events: list[Event]

    def __post_init__(self) -> None:
        self.leases: dict[int, int] = {}  # reserved bytes, by handle
        self.pending: deque[Candidate] = deque()  # offers that have no answer yet
        self.declines = Declines[Candidate](self._events)
        self.recheck_at = self._refit_at = 0  # in steps

    def offer(self, offer: Offer) -> None:
        if offer.started:
            self._cache.offloader.set_paused(offer.request.handle, False)
        self.pending.append(self._candidate(offer))

    def cancel(self, handle: int) -> None:
        """Drop a request's unanswered offer, or its lease."""
        self._withdraw(lambda request: request.handle == handle)
        self.leases.pop(handle, None)
        self.on_room_freed()

    def decline_pending(self, chosen: Callable[[Request], bool]) -> None:
        """Decline these unanswered offers. The coordinator offers them again at once, unless they are paused."""
        self._events += [Declined(handle, WaitReason("paused")) for handle in self._withdraw(chosen)]

    def on_room_freed(self) -> None:
        self.recheck_at = 0

    def on_suspended(self, request: Request, ticket: int) -> WaitReason:
        """Treat a sequence that was suspended for lack of room as declined. Returns what it waits for."""
        config = self._config
        needed_bytes = config.footprint.sequence_bytes(len(request.tokens) + config.headroom_tokens)
        room_bytes = config.capacity_bytes - self._active.demand_bytes(config.headroom_tokens)
        wait = WaitReason("device", needed_bytes, max(0, room_bytes))
        self._watch(self._candidate(Offer(request, ticket, started=True)), wait)
        return wait

    def next_admission(self) -> Candidate | None:
        """Answer offers until one may start, and return that. The caller must admit it before the next call."""
        while self.pending and self.pending[0].onboarding.search():
            candidate = self.pending.popleft()
            offer = candidate.offer
            self.leases.pop(offer.lease or 0, None)  # even if it is declined: nothing may hold room while it waits
            verdict = self._admission.decide(self, candidate)
            if isinstance(verdict, WaitReason):
                self._events.append(Declined(offer.request.handle, verdict))
                self._watch(candidate, verdict)
            else:
                self._admission.admitted(verdict)
                if not candidate.is_lease:
                    return candidate
                self.leases[offer.request.handle] = verdict.needed_bytes
                self._events.append(Accepted(offer.request.handle, candidate.onboarding.tokens))
            candidate.onboarding.close()
        for waiting in self.pending:  # the first waits for the host tier, so let the others ask it meanwhile
            if waiting.offer.expected_tokens and not waiting.onboarding.look_ups:
                waiting.onboarding.search()
        if self.declines.wait and (self._cache.counters["steps"] >= self.recheck_at or not len(self._active.running)):
            self.declines.recheck(partial(self._admission.decide, self))
            self._schedule_recheck()
        return None

    def occupancy(self, candidate: Candidate) -> Occupancy:
        offer = candidate.offer
        running = len(self._active.admitted)
        ahead = self._cache.offloader.count_ahead(offer.ticket)
        return Occupancy(running + len(self.leases), running, ahead, paced=not offer.started and offer.lease is None)

    def demand(self, candidate: Candidate) -> Demand:
        if self._active.stop_width:
            self._refit()
        sequence_bytes = self._config.footprint.sequence_bytes
        final = candidate.final_tokens
        needed_bytes = sequence_bytes(min(candidate.first_tokens + self._config.headroom_tokens, final))
        if candidate.is_retry and candidate.may_share:
            candidate.onboarding.search_device()
        if shared := self._shared(candidate):
            needed_bytes -= shared[0]
        return Demand(needed_bytes, self._active.worst_bytes + sequence_bytes(final) + sum(self.leases.values()))

    def room_bytes(self) -> int:
        config = self._config
        return config.capacity_bytes - self._active.demand_bytes(config.headroom_tokens) - sum(self.leases.values())

    def projection(self, candidate: Candidate) -> Projection:
        sharing = self._cache.tables.sharing
        shared_bytes, gains = self._shared(candidate) or (0, np.zeros(len(sharing.by_row), np.int64))
        shared = appended((sharing.by_row + gains)[self._active.admitted], shared_bytes)
        plan = self._growth_plan(candidate, shared)
        paused_bytes = sum(other.size_bytes for other in self._cache.offloader.suspended.values() if other.paused)
        # A lease's room must be on the device when it is used.
        grant_bytes = 0 if candidate.is_lease else max(0, self._cache.host_client.grant_bytes - paused_bytes)
        return Projection(plan, sharing.shared_bytes + total(gains) + sum(self.leases.values()), grant_bytes)

    def _withdraw(self, chosen: Callable[[Request], bool]) -> list[int]:
        """Drop these unanswered offers, and return their handles."""
        withdrawn = [candidate for candidate in self.pending if chosen(candidate.offer.request)]
        if withdrawn:
            self.pending = deque(candidate for candidate in self.pending if not chosen(candidate.offer.request))
        for candidate in withdrawn:
            candidate.onboarding.close()
            self.leases.pop(candidate.offer.lease or 0, None)
        return [candidate.offer.request.handle for candidate in withdrawn]

    def _candidate(self, offer: Offer) -> Candidate:
        request = offer.request
        is_lease = offer.lease == request.handle
        final = request.peak_tokens(self._config.layout) - 1  # its last token is sampled and never run
        first = final if is_lease else min(len(request.tokens) + self._config.draft_tokens, final)
        may_share = request.keep is None and request.private_from > 0 and not is_lease
        return Candidate(offer, self._cache.look_up(request, offer.expected_tokens), first, final, is_lease, may_share)

    def _watch(self, candidate: Candidate, wait: WaitReason) -> None:
        self.declines.add(candidate.offer, candidate._replace(is_retry=True), wait)
        self._schedule_recheck()

    def _schedule_recheck(self) -> None:
        """Schedule the next retry of declined requests. Waits for pacing and projection clear as steps pass, so they
        are retried soon. The others need memory to be freed, so they are retried rarely."""
        if wait := self.declines.wait:
            soon = {"pace": wait.needed, "projection": RECHECK_STEPS}
            self.recheck_at = self._cache.counters["steps"] + min(soon.get(wait.cause, RARE_STEPS), RARE_STEPS)

    def _shared(self, candidate: Candidate) -> tuple[int, Ints] | None:
        """Return the bytes that the candidate would share with running rows, and how many more each row would share."""
        tables = self._cache.tables
        if candidate.may_share and candidate.onboarding.tokens and tables.by_row:
            return tables.preview_sharing(candidate.onboarding.device_pages())
        return None

    def _refit(self) -> None:
        """Tell the output length model how far the sequences with stop tokens have got."""
        active = self._active
        if self._cache.counters["steps"] >= self._refit_at and len(active.admitted):
            rows = active.admitted[active.stop_tokens[0][active.admitted] != NO_STOP]
            if len(rows):
                self._refit_at = self._cache.counters["steps"] + REFIT_STEPS
                caps = active.max_new_tokens[rows]
                self._admission.lengths.refit(caps - active.remaining[rows], caps)

    def _growth_plan(self, candidate: Candidate, shared_bytes: Ints) -> GrowthPlan:
        """Return how the admitted sequences would grow, with the candidate as the last entry of each array."""
        config = self._config
        active = self._active
        tables = self._cache.tables
        rows = active.admitted
        request = candidate.offer.request
        remaining = appended(active.remaining[rows], request.left)
        generated = appended(active.max_new_tokens[rows] - active.remaining[rows], request.generated)
        may_stop = appended(active.stop_tokens[0][rows] != NO_STOP, bool(request.stop_tokens))
        tickets = appended(active.ticket[rows], candidate.offer.ticket)
        steps = self._admission.steps_left(generated, remaining, tickets, may_stop)
        reserved = (tables.reserved[rows] - 1) * config.layout.block_size + 1
        now = appended(np.maximum(tables.length[rows] + config.draft_tokens, reserved), candidate.first_tokens)
        final = np.minimum(appended(active.final_length[rows], candidate.final_tokens), now + steps)
        # A sequence ends later by the time that it takes to load and prefill, while the others grow on.
        backlog = appended(tables.length[rows] - tables.computed[rows], len(request.tokens)) - 1
        for row in active.loading:
            backlog[:-1][rows == row] += 1
        delay = np.where(backlog > 0, backlog.cumsum() // config.max_prefill_tokens + 1, 0)
        return GrowthPlan(now, final, steps + delay, shared_bytes)
