"""The rank of an engine that is behind a connector and schedules for itself. It grants leases by the engine's load."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.coordinator.cluster import NodeView
from kvtide.core.coordinator.external_leases import Lease, Leases
from kvtide.core.pages.arrays import NO_INTS, Ints, total
from kvtide.core.pages.pool import Change, Usage
from kvtide.core.policy.admission import Admission, Approval, Declines, Demand, Occupancy, Projection
from kvtide.core.policy.peak import GrowthPlan
from kvtide.core.protocol import rank as messages
from kvtide.core.protocol.connector import HEARTBEAT_S, STALLED_S, EngineReport, Load, RequestFinished, RequestStarted
from kvtide.core.protocol.request import WaitReason

SILENT_S = 4 * HEARTBEAT_S
PAUSED = "it is paused"
# Of the pool, that leases may ask for beyond its room. Their requests wait in the engine, and start in the very step in
# which there is room, where one that is leased only then would still have to come from its frontend.
QUEUE_SHARE = 1 / 16


class Batch(NamedTuple):
    """Requests, whether they run, wait, have been preempted or have yet to reach the engine."""

    tokens: Ints = NO_INTS  # of the prompt, and generated
    generated: Ints = NO_INTS
    left: Ints = NO_INTS
    exact: Ints = NO_INTS
    shared_bytes: Ints = NO_INTS  # of its pages, that are counted for another request

    @property
    def final_tokens(self) -> Ints:
        """The most that each needs pages for. Its last token is never run."""
        return self.tokens + self.left - 1


class ExternalRank:
    """Admission counts the unused leases and all of the engine's requests, also those that came without a lease.

    It also counts the grant of the host tier on `node`, which is None if the engine keeps no preempted KV there.
    """

    def __init__(self, config: RankConfig, node: NodeView | None, incarnation: int, now_s: float) -> None:
        self.leases = Leases()
        self._config = config
        self._node = node
        self._incarnation = incarnation
        self._admission = Admission(config)
        self._events: list[messages.Event] = []
        self._declines = Declines[Lease](self._events)
        self._load = Load()
        self._prefill_tokens = 0  # that the requests of that load have yet to compute
        self._set_running(Batch())
        # A lease does not say whether a token may stop its request, so it is taken to be like the last that ran.
        self._lengths_are_exact = True
        self._counters: dict[str, int] = {}
        self._heard_s = self._stepped_s = now_s
        self._recheck = False

    def handle(self, message: object) -> None:
        """Take in what the coordinator has for a rank."""
        match message:
            case messages.Offer():
                self._offer(message)
            case messages.Backlog():
                if len(message.left):
                    message = message._replace(exact=np.full_like(message.left, self._lengths_are_exact))
                self._admission.observe(message, self._requests(), self._grant_bytes)
            case messages.Cancel(handle):
                self._release(handle)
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
        self.leases.match(load, [event for event in report.events if isinstance(event, RequestStarted)])
        tokens = load.prompts + load.generated
        self._prefill_tokens = max(0, total(tokens - load.computed))
        self._set_running(Batch(tokens, load.generated, load.left, load.exact, self._shared_bytes(load)))
        if load.steps // messages.PROGRESS_STEPS != last.steps // messages.PROGRESS_STEPS:
            self._report_progress(load)
        if len(load.exact):
            self._lengths_are_exact = bool(load.exact.all())
        may_stop = load.exact == 0
        self._admission.lengths.refit(load.generated[may_stop], (load.generated + load.left)[may_stop])

    def finished(self, event: RequestFinished, max_tokens: int) -> None:
        if event.could_stop:
            self._admission.lengths.record(event.generated, max_tokens)

    def report(self, now_s: float, changes: Sequence[Change] = (), unavailable: str = "") -> messages.RankReport:
        """Return what has happened since the last call. `unavailable` is a cause that only the registry knows."""
        if self._recheck:
            self._recheck = False
            self._declines.recheck(self._decide)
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
        unused_tokens = self.leases.unused_tokens
        prefill_tokens = self._prefill_tokens + unused_tokens
        held_bytes = min(capacity, load.held_bytes)
        free_bytes = max(0, capacity - held_bytes - load.cached_bytes)
        return messages.RankState(
            device=Usage(free_bytes, capacity - free_bytes - held_bytes, held_bytes, 0, capacity),
            running=len(load.prompts),
            leases=len(self.leases),
            context_tokens=self._running_tokens + unused_tokens,
            prefill_tokens=prefill_tokens,
            room_bytes=max(0, capacity - load.held_bytes - self._config.footprint.sequence_bytes(prefill_tokens)),
            grant_bytes=self._grant_bytes,
            counters=self._counters,
            wait=self._declines.wait,
            stuck_s=max(silent_s, stalled_s),
            unavailable=unavailable,
        )

    def _offer(self, offer: messages.Offer) -> None:
        request, config = offer.request, self._config
        # The engine runs the rest when there is room. Counting them all could make a lease wait for ever.
        most = config.capacity_bytes // config.footprint.sequence_bytes(len(request.tokens) + request.left)
        sequences = max(1, min(offer.sequences, config.max_batch_size, most))
        final_bytes = config.footprint.sequence_bytes(len(request.tokens) + request.left - 1)
        lease = Lease(request, offer.lease_tag, sequences, sequences * final_bytes)
        decision = self._decide(lease)
        if isinstance(decision, Approval):
            self._admission.admitted(decision)
            self.leases.add(lease)
            self._events.append(messages.Accepted(request.handle, *offer.estimate))
        else:
            self._declines.add(offer, lease, decision)
            self._events.append(messages.Declined(request.handle, decision))

    def _decide(self, lease: Lease) -> Approval | WaitReason:
        lease.shared_blocks = self.leases.shared_blocks(lease.request.keys)
        return self._admission.decide(self, lease)

    def _release(self, handle: int) -> None:
        """End a lease, and stop counting its requests. They have ended, though the engine may not have said so yet."""
        if (lease := self.leases.remove(handle)) and lease.tag_seen:
            others = [row for row, owner in enumerate(self.leases.owners) if owner is not lease]
            self.leases.owners = [self.leases.owners[row] for row in others]
            rows = np.array(others, np.int64)
            self._set_running(Batch(*(column[rows] for column in self._running)))
        self._recheck = True

    def _set_running(self, batch: Batch) -> None:
        """Take the engine's last load, less the requests whose leases have been released since."""
        self._running = batch
        self._running_tokens = total(batch.tokens)
        self._running_worst_bytes: int | None = None  # worked out for the first offer

    def _report_progress(self, load: Load) -> None:
        """Report the tokens that each lease's requests have generated, for which their tenants are charged."""
        generated = Counter[int]()
        for lease, count in zip(self.leases.owners, load.generated.tolist(), strict=True):
            if lease:
                generated[lease.request.handle] += min(count, lease.request.left)
        if generated:
            self._events.append(messages.Progress(np.array(list(generated)), np.array(list(generated.values()))))

    def _shared_bytes(self, load: Load) -> Ints:
        """Estimate each request's shared bytes. The engine does not say who shares, so the saving is spread evenly."""
        holding = self._bytes(load.computed)
        spread = (holding * max(0, 1 - load.held_bytes / max(1, total(holding)))).astype(np.int64)
        expected = np.array([lease.shared_blocks if lease else 0 for lease in self.leases.owners], np.int64)
        return np.where(holding > 0, spread, expected * self._config.footprint.lasting_bytes)

    # The `RankFacts` that admission asks for. A candidate may stand for several sequences.

    def occupancy(self, candidate: Lease) -> Occupancy:
        requests = self._requests()
        return Occupancy(requests + candidate.sequences - 1, requests, 0, paced=True)

    def demand(self, candidate: Lease) -> Demand:
        if self._running_worst_bytes is None:
            self._running_worst_bytes = total(self._bytes(self._running.final_tokens))
        footprint = self._config.footprint
        prompt_bytes = footprint.sequence_bytes(len(candidate.request.tokens))
        return Demand(
            candidate.sequences * (prompt_bytes - candidate.shared_blocks * footprint.lasting_bytes),
            self._running_worst_bytes + self.leases.unused_worst_bytes + candidate.worst_bytes,
        )

    def room_bytes(self) -> int:
        batch = self._batch()
        needed_bytes = total(self._bytes(batch.tokens) - batch.shared_bytes)
        return int((1 + QUEUE_SHARE) * self._config.capacity_bytes) - needed_bytes

    def projection(self, candidate: Lease) -> Projection:
        batch = self._batch(candidate)
        steps = self._admission.steps_left(batch.generated, batch.left, np.arange(len(batch.left)), batch.exact == 0)
        return Projection(
            GrowthPlan(batch.tokens, batch.tokens + steps, steps, batch.shared_bytes), 0, self._grant_bytes
        )

    @property
    def _grant_bytes(self) -> int:
        return self._node.state.grant_bytes if self._node else 0

    def _requests(self) -> int:
        return len(self._running.tokens) + self.leases.unused_sequences

    def _batch(self, *more: Lease) -> Batch:
        """Return the engine's requests, and then those that are to come."""
        expected = self._expected([*self.leases.unused.values(), *more])
        return Batch(*map(np.concatenate, zip(self._running, expected, strict=True)))

    def _expected(self, leases: list[Lease]) -> Batch:
        block_bytes = self._config.footprint.lasting_bytes
        rows = [
            (
                len(lease.request.tokens),
                0,
                lease.request.left,
                self._lengths_are_exact,
                lease.shared_blocks * block_bytes,
            )
            for lease in leases
            for _ in range(lease.sequences)
        ]
        return Batch(*np.array(rows, np.int64).reshape(-1, len(Batch._fields)).T)

    def _bytes(self, tokens: Ints) -> Ints:
        return self._config.footprint.bytes_for(self._config.footprint.blocks(tokens))
