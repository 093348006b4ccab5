"""The rank of an engine that is behind a connector and schedules for itself. It grants leases by the engine's load."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import Ints, total
from kvtide.core.pages.pool import Change, Usage
from kvtide.core.policy.admission import Admission, Approval, Declines, Demand, Occupancy, Projection
from kvtide.core.policy.peak import GrowthPlan
from kvtide.core.protocol import rank as messages
from kvtide.core.protocol.connector import HEARTBEAT_S, EngineReport, Load, RequestFinished
from kvtide.core.protocol.request import Request

SILENT_S = 4 * HEARTBEAT_S
STALLED_S = 30.0  # with requests and without a step
PAUSED = "it is paused"


class ExternalRank:
    """Leases are matched to the engine's requests by the length of the prompt, and a matched one reserves nothing.

    Admission counts the unmatched leases and all of the engine's requests, also those that came without a lease.
    """

    def __init__(self, config: RankConfig, incarnation: int, now_s: float) -> None:
        self.leases: dict[int, Request] = {}
        self._config = config
        self._incarnation = incarnation
        self._admission = Admission(config)
        self._events: list[messages.Event] = []
        self._declines = Declines[Request](self._events)
        self._load = Load()
        self._counters: dict[str, int] = {}
        self._unused: dict[int, Request] = {}  # the leases whose requests the engine has not reported
        self._heard_s = self._stepped_s = now_s
        self._recheck = False

    def handle(self, message: object) -> None:
        """Take in what the coordinator has for a rank."""
        match message:
            case messages.Offer():
                self._offer(message)
            case messages.Backlog():
                backlog = message._replace(exact=np.full_like(message.left, self._lease_has_fixed_length))
                self._admission.observe(backlog, len(self._load.prompts) + len(self._unused), 0)
            case messages.Cancel(handle):
                self.leases.pop(handle, None)
                self._unused.pop(handle, None)
                self._recheck = True
            case messages.Purge() | messages.Prefetch() | messages.EvictionConfig() if message.handle:
                # These concern only its host tier.
                self._events.append(messages.Outcome(message.handle))

    def engine_report(self, report: EngineReport, now_s: float) -> None:
        load, last = report.load, self._load
        self._admission.stepped(load.steps - last.steps)
        if load.steps != last.steps or load.paused or not len(last.prompts):
            self._stepped_s = now_s
        self._load = load
        self._counters = report.counters
        self._heard_s = now_s
        self._recheck = True
        generated = self._match_leases()
        if generated and load.steps // messages.PROGRESS_STEPS != last.steps // messages.PROGRESS_STEPS:
            self._events.append(messages.Progress(np.array(list(generated)), np.array(list(generated.values()))))
        may_stop = load.exact == 0
        self._admission.lengths.refit(load.generated[may_stop], (load.generated + load.left)[may_stop])

    def finished(self, event: RequestFinished, max_tokens: int) -> None:
        if event.could_stop:
            self._admission.lengths.record(event.generated, max_tokens)

    def report(self, now_s: float, changes: Sequence[Change] = (), unavailable: str = "") -> messages.RankReport:
        """Return what has happened since the last call. `unavailable` is a cause that only the registry knows."""
        if self._recheck:
            self._recheck = False
            self._declines.recheck(lambda request: self._admission.decide(self, request))
        events = self._events.copy()
        self._events.clear()
        return messages.RankReport(self._incarnation, events, self._state(now_s, unavailable), list(changes))

    def _state(self, now_s: float, unavailable: str) -> messages.RankState:
        load, capacity = self._load, self._config.capacity_bytes
        silent_s = now_s - self._heard_s
        stalled_s = self._heard_s - self._stepped_s
        if silent_s >= SILENT_S:
            unavailable = unavailable or "it has stopped reporting"
        elif stalled_s >= STALLED_S:
            unavailable = "it has requests, and takes no step"
        elif load.paused:
            unavailable = PAUSED
        context_tokens = total(load.prompts + load.generated) + sum(len(one.tokens) for one in self._unused.values())
        prefill_tokens = max(0, context_tokens - total(load.computed))
        held_bytes = min(capacity, load.held_bytes)
        free_bytes = max(0, capacity - held_bytes - load.cached_bytes)
        return messages.RankState(
            device=Usage(free_bytes, capacity - free_bytes - held_bytes, held_bytes, 0, capacity),
            running=len(load.prompts),
            leases=len(self.leases),
            context_tokens=context_tokens,
            prefill_tokens=prefill_tokens,
            room_bytes=max(0, capacity - load.held_bytes - self._config.footprint.sequence_bytes(prefill_tokens)),
            counters=self._counters,
            wait=self._declines.wait,
            stuck_s=max(silent_s, stalled_s),
            unavailable=unavailable,
        )

    def _offer(self, offer: messages.Offer) -> None:
        request = offer.request
        decision = self._admission.decide(self, request)
        if isinstance(decision, Approval):
            self._admission.admitted(decision)
            self.leases[request.handle] = self._unused[request.handle] = request
            self._events.append(messages.Accepted(request.handle, *offer.estimate))
        else:
            self._declines.add(offer, request, decision)
            self._events.append(messages.Declined(request.handle, decision))

    @property
    def _lease_has_fixed_length(self) -> bool:
        """A lease does not say whether a token may stop its request. It is taken to be like those that run."""
        return bool(self._load.exact.all())

    def _match_leases(self) -> dict[int, int]:
        """Find the unused leases. Returns what the others' requests have generated, for which tenants are charged."""
        by_prompt = defaultdict[int, list[int]](list)
        for prompt, count in sorted(zip(self._load.prompts.tolist(), self._load.generated.tolist(), strict=True)):
            by_prompt[prompt].append(count)
        generated = {
            handle: min(request.left, counts.pop())  # the oldest lease has the request that is furthest on
            for handle, request in self.leases.items()
            if (counts := by_prompt[len(request.tokens)])
        }
        self._unused = {handle: request for handle, request in self._unused.items() if handle not in generated}
        return generated

    # The `RankFacts` that admission asks for.

    def occupancy(self, candidate: Request) -> Occupancy:
        requests = len(self._load.prompts) + len(self._unused)
        return Occupancy(requests, requests, 0, paced=True)

    def demand(self, candidate: Request) -> Demand:
        prompts, generated, left = self._batch(candidate)
        needed_bytes = self._config.footprint.sequence_bytes(len(candidate.tokens))
        return Demand(needed_bytes, total(self._bytes(prompts + generated + left - 1)))

    def room_bytes(self) -> int:
        prompts, generated, _ = self._batch()
        return self._config.capacity_bytes - total(self._bytes(prompts + generated)) + total(self._shared_bytes())

    def projection(self, candidate: Request) -> Projection:
        """An engine recomputes what overflows its pool, so no grant is counted."""
        prompts, generated, left = self._batch(candidate)
        zeros = np.zeros(len(self._unused) + 1, np.int64)
        may_stop = np.append(self._load.exact, zeros + self._lease_has_fixed_length) == 0
        steps = self._admission.steps_left(generated, left, np.arange(len(left)), may_stop)
        tokens = prompts + generated
        return Projection(GrowthPlan(tokens, tokens + steps, steps, np.append(self._shared_bytes(), zeros)), 0, 0)

    def _batch(self, *more: Request) -> Ints:
        """Return the prompt lengths, generated tokens and tokens left of the requests and the unused leases."""
        coming = [(len(request.tokens), 0, request.left) for request in (*self._unused.values(), *more)]
        return np.hstack([self._load[:3], np.array(coming, np.int64).reshape(-1, 3).T])

    def _bytes(self, tokens: Ints) -> Ints:
        return self._config.footprint.bytes_for(self._config.footprint.blocks(tokens))

    def _shared_bytes(self) -> Ints:
        """The engine does not say who shares pages, so what sharing saves is spread over all that hold any."""
        holding = self._bytes(self._load.computed)
        shared: Ints = (holding * max(0, 1 - self._load.held_bytes / max(1, total(holding)))).astype(np.int64)
        return shared
