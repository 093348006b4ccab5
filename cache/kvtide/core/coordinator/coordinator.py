"""The core of the coordinator: the life of each request, from the queue to its end. All of it is soft state."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Literal, NamedTuple

from kvtide.core.coordinator.cache_ops import CacheOpTracker, Target
from kvtide.core.coordinator.dispatch import Dispatcher
from kvtide.core.coordinator.epochs import Epochs
from kvtide.core.coordinator.fair_queue import FairQueue
from kvtide.core.coordinator.hit_stats import HitStats, cache_blocks
from kvtide.core.coordinator.key_state import KeyStates
from kvtide.core.coordinator.placement import NodeView, RankView
from kvtide.core.coordinator.prefix_directory import Directory, cached_tokens
from kvtide.core.coordinator.queue import Queue, RequestState
from kvtide.core.coordinator.remote_fetch import RemoteFetcher
from kvtide.core.pages.arrays import Tokens
from kvtide.core.pages.eviction import SHORT_ANSWER
from kvtide.core.pages.footprint import Footprint
from kvtide.core.policy.eviction_policies import new_eviction_policy
from kvtide.core.protocol.host import NO_KEY_STATE, HostReport, HostState, KeyState, ToNode
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import (
    Accepted,
    Cancel,
    Declined,
    Event,
    Failed,
    Finished,
    Outcome,
    Pause,
    Portable,
    Prefilled,
    Progress,
    RankReport,
    Ready,
    Suspended,
    ToRank,
)
from kvtide.core.protocol.request import TRIAL_TOKENS, WaitReason, carried_on, check_fits
from kvtide.core.protocol.shifts import SHIFTED_KV_LOST

MAX_LEASE_AGE_S = 3600.0
MAX_LOSSES = 5  # a request that kills ranks must not go round them for ever
RANKS_DIED = "one rank after another died while running this request. See the service's log."
MAX_UNFIT_S = 600.0  # for how long a request waits for a rank that is large enough: time for one to restart
FIT_CHECK_S = 10.0
ONE_TENANT = {"": 1.0}

EndReason = Literal["length", "stop", "cancelled", "deadline", "failed", "no_rank"]


class Refusal(NamedTuple):
    kind: Literal["too_large", "queue_full", "no_ranks", "no_lease", "beyond_lease", "kv_lost"]
    message: str


class Started(NamedTuple):
    """A request has been admitted, for the first time or again."""

    entry: RequestState
    rank: int


class Ended(NamedTuple):
    entry: RequestState
    reason: EndReason
    cause: str = ""  # of a failure


class Coordinator:
    """The coordinator offers, and the rank decides. Tokens do not pass through here: the shell hands them on."""

    def __init__(
        self,
        footprint: Footprint,
        incarnation: int,
        max_queue: int,
        eviction: str = "learned",
        weights: Mapping[str, float] = ONE_TENANT,
        epochs: Epochs | None = None,
    ) -> None:
        self.shares = {tenant: weight / sum(weights.values()) for tenant, weight in weights.items()}
        self.footprint, self.max_queue = footprint, max_queue
        self.ranks: dict[int, RankView] = {}
        self.nodes: dict[str, NodeView] = {}
        self.entries: dict[int, RequestState] = {}
        self.queue = FairQueue(self.shares) if len(weights) > 1 else Queue()
        self.notices: list[Started | Ended] = []
        self.counters: Counter[str] = Counter()
        self.handles = count(incarnation)
        self.forecast = new_eviction_policy(eviction, footprint.block_size)
        self.hit_stats = HitStats(self.forecast, footprint.block_size)
        self.epochs = epochs or Epochs(weights, incarnation, footprint.block_size)
        self.key_states, self._fetcher = (
            KeyStates(self.epochs, self.nodes, incarnation),
            RemoteFetcher(footprint, self.nodes),
        )
        self.control = CacheOpTracker(
            footprint, self.shares, self.epochs, self.key_states, self.ranks, self.entries, self.handles
        )
        self._dispatcher = Dispatcher(
            footprint, self.ranks, self.queue, self.forecast, self.epochs, self._fetcher, self.entries, incarnation
        )
        self._turns, self._check_fit_at_s = self._dispatcher.turns, 0.0
        self._redeeming: list[RequestState] = []
        self._deadlines: list[tuple[float, int]] = []  # a heap, with stale items

    def add_rank(self, index: int, incarnation: int, node: str, max_tokens: int) -> None:
        self.ranks[index] = RankView(index, incarnation, self.nodes.setdefault(node, NodeView(node)), max_tokens)
        self.control.rank_added(index)

    def add_host(
        self, node: str, incarnation: int, holder: str = "", key_state: KeyState = NO_KEY_STATE, address: object = None
    ) -> None:
        """A node has a new host tier, or none if `incarnation` is 0."""
        view = self.nodes.setdefault(node, NodeView(node))
        view.incarnation, view.state, view.directory, view.disk = incarnation, HostState(), Directory(), Directory()
        view.holder, view.key_state, view.address, view.stages = holder, key_state, address, {}
        self.control.lost(node)
        self.control.holders_changed()

    def begin(self) -> bool:
        """Call it once the host tiers are there, before the first request. Returns whether the cache is warm."""
        tenants, warm = self.epochs.tenants, self.key_states.begin()
        if self.epochs.tenants != tenants:  # the ranks have been told the shares by other numbers
            for index in self.ranks:
                self.control.rank_added(index)
        self.control.holders_changed()
        return warm

    def submit(self, entry: RequestState) -> Refusal | None:
        if not self.ranks:
            return Refusal("no_ranks", "no rank is running")
        if entry.request.discarded:
            return Refusal("kv_lost", SHIFTED_KV_LOST)
        largest = max(self.ranks.values(), key=lambda rank: (not rank.node.draining, rank.max_tokens))
        if entry.lease is not None:
            lease = self.entries.get(entry.lease)
            if lease is None or not lease.lease_s or lease.state != "running" or lease.rank is None:
                return Refusal("no_lease", "the lease has expired, or has been released or used")
            asked, leased = (some.request.peak_tokens(self.footprint.layout) for some in (entry, lease))
            if asked > leased:
                message = f"the request may reach {asked:,} tokens, and its lease is for {leased:,}. Take a larger one."
                return Refusal("beyond_lease", message)
            largest, entry.pinned = self.ranks[lease.rank], lease.rank
        if problem := check_fits(entry.request, self.footprint.layout, largest.index, largest.max_tokens):
            self.counters["refused"] += 1
            return Refusal("too_large", problem)
        if entry.lease is not None:
            entry.paid_tokens = self.entries.pop(entry.lease).paid_tokens
            self._redeeming.append(entry)
        elif not entry.request.generated and self.queue.is_full(entry, self.max_queue):  # one that is resent goes on
            self.counters["refused"] += 1
            return Refusal(
                "queue_full", f"{len(self.queue):,} requests are waiting, which is --max-queue. Try again later."
            )
        self.entries[entry.handle], entry.waiting_since_s = entry, entry.arrival_s
        entry.generated = entry.request.generated
        self.queue.add(entry)
        self._set_deadline(entry, entry.deadline_s)
        return None

    def cancel(self, handle: int, reason: EndReason = "cancelled") -> None:
        if entry := self.entries.get(handle):
            self._tell(entry, Cancel(handle))
            self._end(entry, reason)

    def renew(self, handle: int, now_s: float) -> float | None:
        """Give a lease its term again, up to its maximum age. Returns when it ends, or None if it already has."""
        entry = self.entries.get(handle)
        if entry is None or not entry.lease_s or entry.state != "running":
            return None
        granted_s = entry.arrival_s + entry.queued_s
        self._set_deadline(entry, min(now_s + entry.lease_s, granted_s + MAX_LEASE_AGE_S))
        return entry.deadline_s

    def pause(self, handle: int) -> None:
        entry = self.entries[handle]
        entry.pause = True
        self._tell(entry, Pause(handle))
        if entry.state == "waiting":
            self.queue.remove(entry)
            self._wait(entry)

    def resume(self, handle: int) -> None:
        entry = self.entries[handle]
        entry.pause = False
        if entry.state == "paused":
            self._wait(entry)

    def rank_report(self, index: int, report: RankReport, now_s: float) -> None:
        rank = self.ranks.get(index)
        if rank is None or rank.incarnation != report.incarnation:
            return
        rank.state = report.state
        self.forecast.catch_up(report.state.clock)
        rank.directory.apply(report.changes)
        for event in report.events:
            if isinstance(event, Ready):
                rank.refusal = None
            elif isinstance(event, Outcome):
                self.control.answered(index, event)
            elif isinstance(event, Progress):
                for handle, generated in zip(event.handles.tolist(), event.generated.tolist(), strict=True):
                    if entry := self.entries.get(handle):
                        self._progressed(entry, generated)
            elif entry := self.entries.get(event.handle):
                self._on_event(rank, entry, event, now_s)

    def host_report(self, node: str, report: HostReport) -> None:
        view = self.nodes[node]
        if view.incarnation == report.incarnation:
            view.state = report.state
            view.directory.apply(report.changes)
            view.disk.apply(list(report.disk_changes))
            for outcome in report.outcomes:
                view.stages.pop(outcome.handle, None)
                self.control.answered(node, outcome)

    def rank_lost(self, index: int, now_s: float, generated: Callable[[int], Tokens]) -> None:
        """Put a dead rank's requests back in the queue. `generated` gives all the tokens that a handle has yielded."""
        rank = self.ranks[index]
        for entry in list(self.entries.values()):
            if index not in (entry.rank, entry.home, entry.pinned):
                continue
            if entry.state == "waiting":
                self.queue.remove(entry)
            if entry.home == index:
                entry.home = None
            if entry.pinned == index:
                entry.pinned = entry.lease = None
            if entry.rank == index and entry.state == "offered":
                entry.losses += 1
                if entry.losses >= MAX_LOSSES:
                    self._end(entry, "failed", cause=RANKS_DIED)
                    continue
                self._dispatcher.answered(entry, rank)
            elif entry.rank == index:
                tokens = generated(entry.handle)
                self._progressed(entry, len(tokens))
                entry.losses += 1
                entry.request = carried_on(entry.request, tokens, self.footprint.layout)
                entry.waiting_since_s = now_s
                if entry.request.stopped or not entry.request.left:
                    self._end(entry, "stop" if entry.request.stopped else "length")
                    continue
                if entry.lease_s or entry.losses >= MAX_LOSSES or entry.request.discarded:
                    self._end(entry, "failed", cause=SHIFTED_KV_LOST if entry.request.discarded else RANKS_DIED)
                    continue
            if entry.rank in (index, None):
                self._wait(entry)
        del self.ranks[index]
        self.control.lost(index)

    def decide(self, now_s: float) -> list[tuple[Target, ToRank | ToNode]]:
        """Act on the time and on all that has happened. Returns the messages to send, by rank or node."""
        while self._deadlines and self._deadlines[0][0] <= now_s:
            deadline_s, handle = heapq.heappop(self._deadlines)
            if (entry := self.entries.get(handle)) and entry.deadline_s == deadline_s:
                self.cancel(handle, "deadline")
        if now_s >= self._check_fit_at_s:
            self._check_fit(now_s)
        if self.queue:
            self.forecast.resize(cache_blocks(self.footprint.layout, self.ranks.values(), self.nodes.values()))
            self._dispatcher.run(now_s)
        while self._redeeming:
            # A lease that has been used no longer expires, so it must not hold room while its request waits.
            entry = self._redeeming.pop()
            if entry.state != "offered" and entry.lease is not None and entry.pinned is not None:
                self._dispatcher.outbox.append((entry.pinned, Cancel(entry.lease)))
        messages, self._dispatcher.outbox = self._dispatcher.outbox, []
        stages, self._fetcher.outbox = self._fetcher.outbox, []
        return [*self.control.decide(now_s), *stages, *messages]  # a purge goes ahead of the next epoch's offers

    def is_idle(self, node: str) -> bool:
        """Whether no request runs there, is suspended there, or has a lease there."""
        here = {index for index, rank in self.ranks.items() if rank.node.name == node}
        return all(here.isdisjoint((entry.rank, entry.home, entry.pinned)) for entry in self.entries.values())

    def next_deadline_s(self) -> float:
        return self._deadlines[0][0] if self._deadlines else math.inf

    def waits(self) -> Iterator[tuple[RequestState, WaitReason]]:
        """Every request that is not running, in order, and what it waits for."""
        for entry in self.entries.values():
            if entry.state == "offered":
                yield entry, entry.wait or WaitReason("rank")
            elif entry.state == "paused":
                yield entry, WaitReason("paused")
        largest_tokens = self._largest_tokens()
        for ahead, (order, entry) in enumerate(self.queue):
            if wait := self._unfit(entry, largest_tokens):
                yield entry, wait
                continue
            # A rank keeps the numbers for the earliest request that it has declined up to date.
            fresh = (r.state.wait for r in self.ranks.values() if r.refusal and r.refusal.order == order)
            yield (
                entry,
                next(filter(None, fresh), None) or entry.wait or WaitReason("queue" if ahead else "rank", ahead),
            )

    def blocked(self) -> list[RequestState]:
        """The requests that have been first in line and found no room."""
        return [*self._turns.passed, *(rank.reserved_for for rank in self.ranks.values() if rank.reserved_for)]

    def _largest_tokens(self) -> int:
        return max((rank.max_tokens for rank in self.ranks.values() if not rank.node.draining), default=0)

    def _unfit(self, entry: RequestState, largest_tokens: int) -> WaitReason | None:
        """What a request waits for, if every rank that could hold it has been lost or drained."""
        tokens = entry.request.peak_tokens(self.footprint.layout)
        unfit = tokens > largest_tokens and entry.home is None and entry.pinned is None
        return WaitReason("rank", tokens, largest_tokens) if unfit else None

    def _check_fit(self, now_s: float) -> None:
        self._check_fit_at_s, largest_tokens = now_s + FIT_CHECK_S, self._largest_tokens()
        for entry in list(self.entries.values()):
            if entry.state != "waiting" or not (wait := self._unfit(entry, largest_tokens)):
                entry.unfit_s = None
            elif entry.unfit_s is None:
                entry.unfit_s = now_s
            elif now_s - entry.unfit_s >= MAX_UNFIT_S:
                self._end(entry, "no_rank", cause=f"the request has waited for {MAX_UNFIT_S:.0f} s: {wait.explain()}.")

    def _progressed(self, entry: RequestState, generated: int) -> None:
        if generated >= entry.request.generated + TRIAL_TOKENS:
            entry.losses = 0
        entry.generated = max(entry.generated, generated)
        self.queue.charge(entry)

    def _on_event(self, rank: RankView, entry: RequestState, event: Event, now_s: float) -> None:
        match event:
            case Accepted():
                self._accepted(rank, entry, event, now_s)
            case Declined(wait=wait):
                self._dispatcher.answered(entry, rank)
                if stall := self._turns.passed.get(entry):
                    entry.wait, stall.declined_s[rank.index] = wait, now_s
                elif wait.cause != "paused":
                    entry.wait = wait
                    rank.declined(entry.order, entry.request.demand, wait)
                    self._prefetch(rank, entry)
                self._wait(entry)
            case Prefilled():
                self.hit_stats.prefilled(entry)
                self._dispatcher.unlead(entry)
            case Suspended(request, wait, load_failed, preempted):
                self._progressed(entry, request.generated)
                entry.requeued_s = now_s if preempted else None
                entry.request, entry.skip_host, entry.waiting_since_s = request, load_failed, now_s
                entry.home, entry.portable, entry.flushing = rank.index, False, False
                entry.suspensions += not load_failed
                if load_failed and not request.computed:
                    entry.failed_tokens = entry.hit_tokens
                if wait:
                    entry.wait, rank.ran_short_s = wait, now_s
                    rank.declined(entry.order, 0, wait)
                self._wait(entry)
            case Portable() if entry.home == rank.index:
                entry.portable = True
            case Finished(reason=reason, generated=generated):
                entry.generated = generated
                self._end(entry, reason, generated)
            case Failed(cause=cause, generated=generated):
                entry.generated = generated
                self._end(entry, "failed", cause=cause)

    def _accepted(self, rank: RankView, entry: RequestState, event: Accepted, now_s: float) -> None:
        self._dispatcher.answered(entry, rank)
        self._dispatcher.unreserve(entry)
        rank.accepted()
        if entry.home not in (None, rank.index):
            self.counters["migrations"] += 1
            self._dispatcher.outbox.append((entry.home or 0, Cancel(entry.handle)))
        if entry.suspensions:
            entry.suspended_s += now_s - entry.waiting_since_s
        else:
            entry.queued_s += now_s - entry.waiting_since_s
            if not entry.request.generated:
                entry.found(rank.node.name, event.device_tokens, event.host_tokens)
        self.queue.charge(entry)
        entry.state, entry.started, entry.requeued_s = "running", True, None
        entry.home = entry.lease = entry.pinned = entry.wait = None
        if entry.lease_s:
            self.renew(entry.handle, now_s)
        self.notices.append(Started(entry, rank.index))

    def _prefetch(self, rank: RankView, entry: RequestState) -> None:
        """A rank's next request may wait only for its turn. Then there is room to load its prefix meanwhile."""
        refusal, request = rank.refusal, entry.request
        if entry.prefetched or entry.stale or not refusal or refusal.order != entry.order:
            return
        if refusal.wait.cause in ("batch", "pace"):
            device, host, _ = cached_tokens(Prefix.of(request, self.footprint), self.footprint, rank.tiers)
            if host > device:
                entry.prefetched = True
                self.control.prefetch(entry.scope, request.keys[: host // self.footprint.block_size], rank)

    def _wait(self, entry: RequestState) -> None:
        self._dispatcher.unlead(entry)
        if entry.pause:
            self._dispatcher.unreserve(entry)
            entry.state, entry.rank = "paused", None
        else:
            self.queue.add(entry)

    def _tell(self, entry: RequestState, message: Cancel | Pause) -> None:
        self._dispatcher.outbox += [(index, message) for index in {entry.rank, entry.home} if index is not None]

    def _end(self, entry: RequestState, reason: EndReason, generated: int = SHORT_ANSWER, cause: str = "") -> None:
        if entry.state == "waiting":
            self.queue.remove(entry)
        elif entry.state == "offered" and entry.rank is not None:
            self._dispatcher.answered(entry, self.ranks[entry.rank])
        self._dispatcher.unlead(entry)
        self._dispatcher.unreserve(entry)
        del self.entries[entry.handle]
        entry.losses = 0  # its rank may take the next suspect
        self.queue.settle(entry)
        self.control.retention.released(entry)
        if entry.access:
            self.forecast.end(entry.access, generated)
        self.counters[f"ended_{reason}"] += 1
        self.notices.append(Ended(entry, reason, cause))

    def _set_deadline(self, entry: RequestState, deadline_s: float) -> None:
        entry.deadline_s = deadline_s
        if len(self._deadlines) > 2 * len(self.entries) + 64:
            self._deadlines = sorted((e.deadline_s, e.handle) for e in self.entries.values() if e.deadline_s < math.inf)
        if deadline_s < math.inf:
            heapq.heappush(self._deadlines, (deadline_s, entry.handle))
