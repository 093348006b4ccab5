"""Answers the coordinator in place of an engine that owns its pool: it grants leases by what the engine reports."""

from collections import Counter, defaultdict

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import Ints, total
from kvtide.core.pages.pool import Usage
from kvtide.core.policy.admission import Admission, Approval, Demand, Occupancy, Projection
from kvtide.core.policy.declines import Declines
from kvtide.core.policy.peak import GrowthPlan
from kvtide.core.protocol.connector import Load
from kvtide.core.protocol.rank import PROGRESS_STEPS, Accepted, Backlog, Declined, Event, Offer, Progress, RankState
from kvtide.core.protocol.request import Request, WaitReason

SILENT_S = 30.0  # an engine that has work and reports no step for this long gets no more


class ExternalRank:
    """A lease holds room until the engine reports a request with a prompt of the same length, which then counts.

    So a frontend passes nothing on to the engine, and requests that come without a lease are counted too.
    """

    def __init__(self, config: RankConfig) -> None:
        self.events: list[Event] = []  # the caller empties it
        self.leases: dict[int, Request] = {}
        self._config, self._admission = config, Admission(config)
        self.lengths = self._admission.lengths
        self._load, self._heard_s = Load(), 0.0
        self._declines = Declines[Request](self.events)

    def offer(self, offer: Offer, device_tokens: int, cached_tokens: int, now_s: float) -> None:
        verdict = self._judge(offer.request, now_s)
        if isinstance(verdict, WaitReason):
            self._declines.add(offer, offer.request, verdict)
            self.events.append(Declined(offer.request.handle, verdict))
            return
        self._admission.admitted(verdict)
        self.leases[offer.request.handle] = offer.request
        self.events.append(Accepted(offer.request.handle, device_tokens, cached_tokens - device_tokens))

    def backlog(self, backlog: Backlog) -> None:
        self._admission.observe(
            backlog._replace(exact=np.full_like(backlog.left, self._lease_is_exact)),
            len(self._load.prompts) + len(self._unused()),
            0,
        )

    def cancel(self, handle: int, now_s: float) -> None:
        self.leases.pop(handle, None)
        self._recheck(now_s)

    def heard(self, load: Load, now_s: float) -> None:
        self._admission.stepped(load.steps - self._load.steps)
        if self.leases and load.steps // PROGRESS_STEPS != self._load.steps // PROGRESS_STEPS:
            self._report_progress(load)
        self._load, self._heard_s = load, now_s
        loose = load.exact == 0
        self.lengths.refit(load.generated[loose], (load.generated + load.left)[loose])
        self._recheck(now_s)

    def state(self) -> RankState:
        load, unused, capacity = self._load, self._unused(), self._config.capacity_bytes
        leased_tokens = sum(len(request.tokens) for request in unused)
        context_tokens = total(load.prompts + load.generated) + leased_tokens
        prefill_tokens = max(0, context_tokens - total(load.computed))
        held_bytes = min(capacity, load.held_bytes)
        free_bytes = max(0, capacity - held_bytes - load.cached_bytes)
        return RankState(
            device=Usage(free_bytes, capacity - free_bytes - held_bytes, held_bytes, 0, capacity),
            running=len(load.prompts),
            leases=len(self.leases),
            context_tokens=context_tokens,
            prefill_tokens=prefill_tokens,
            room_bytes=max(0, capacity - load.held_bytes - self._config.footprint.sequence_bytes(prefill_tokens)),
            wait=self._declines.wait,
        )

    @property
    def _lease_is_exact(self) -> bool:
        """A lease does not say whether a token may stop its request. It is taken to be like those that run."""
        return bool(self._load.exact.all())

    def _report_progress(self, load: Load) -> None:
        """Tell the coordinator what the leases' requests have generated, for which it charges their tenants."""
        by_prompt = defaultdict[int, list[int]](list)
        for prompt, generated in sorted(zip(load.prompts.tolist(), load.generated.tolist(), strict=True)):
            by_prompt[prompt].append(generated)
        used = {
            handle: min(request.left, counts.pop())  # the oldest lease has the request that is furthest on
            for handle, request in self.leases.items()
            if (counts := by_prompt[len(request.tokens)])
        }
        self.events.append(Progress(np.array(list(used), np.int64), np.array(list(used.values()), np.int64)))

    def _unused(self) -> list[Request]:
        arrived, unused = Counter(self._load.prompts.tolist()), []
        for request in self.leases.values():
            arrived[len(request.tokens)] -= 1
            if arrived[len(request.tokens)] < 0:
                unused.append(request)
        return unused

    def _recheck(self, now_s: float) -> None:
        self._declines.recheck(lambda request: self._judge(request, now_s))

    def _judge(self, request: Request, now_s: float) -> Approval | WaitReason:
        if len(self._load.prompts) and now_s - self._heard_s > SILENT_S:
            return WaitReason("rank")
        return self._admission.decide(self, request)

    def occupancy(self, candidate: Request) -> Occupancy:
        requests = len(self._load.prompts) + len(self._unused())
        return Occupancy(requests, requests, 0, paced=True)

    def demand(self, candidate: Request) -> Demand:
        load, size = self._load, self._config.footprint.sequence_bytes
        worst = sum(size(len(one.tokens) + one.left - 1) for one in (*self._unused(), candidate))
        return Demand(size(len(candidate.tokens)), worst + self._bytes(load.prompts + load.generated + load.left - 1))

    def room_bytes(self) -> int:
        load, size = self._load, self._config.footprint.sequence_bytes
        used = self._bytes(load.prompts + load.generated) - total(self._shared_bytes())
        return self._config.capacity_bytes - used - sum(size(len(one.tokens)) for one in self._unused())

    def projection(self, candidate: Request) -> Projection:
        """An engine recomputes what overflows its pool, so no grant is counted."""
        load, coming = self._load, [*self._unused(), candidate]
        zeros = np.zeros(len(coming), np.int64)
        tokens = np.append(load.prompts + load.generated, [len(one.tokens) for one in coming])
        left = np.append(load.left, [one.left for one in coming])
        may_stop = np.append(load.exact, zeros + self._lease_is_exact) == 0
        steps = self._admission.steps_left(np.append(load.generated, zeros), left, np.arange(len(left)), may_stop)
        return Projection(GrowthPlan(tokens, tokens + steps, steps, np.append(self._shared_bytes(), zeros)), 0, 0)

    def _bytes(self, tokens: Ints) -> int:
        return total(self._config.footprint.bytes_for(self._config.footprint.blocks(tokens)))

    def _shared_bytes(self) -> Ints:
        """The engine does not say who shares pages, so what sharing saves is spread over all that hold any."""
        holding = self._config.footprint.bytes_for(self._config.footprint.blocks(self._load.computed))
        shared: Ints = (holding * max(0, 1 - self._load.held_bytes / max(1, total(holding)))).astype(np.int64)
        return shared
