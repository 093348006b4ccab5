"""One served name: its ranks, its queue, and the life of each of its requests."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Literal, NamedTuple

from kvtide.core.coordinator.cluster import RanksByLoad, RankView
from kvtide.core.coordinator.config import Shared
from kvtide.core.coordinator.dispatch import Dispatcher
from kvtide.core.coordinator.fit import FitChecker
from kvtide.core.coordinator.hit_stats import HitStats
from kvtide.core.coordinator.moves import Moves
from kvtide.core.coordinator.order.arrival import ArrivalOrder
from kvtide.core.coordinator.order.by_conversation import ConversationOrder
from kvtide.core.coordinator.order.keeper import BlockKeeper
from kvtide.core.coordinator.order.prefetch import DiskPrefetcher
from kvtide.core.coordinator.order.working_set import WorkingSet
from kvtide.core.coordinator.outputs import Ended, EndReason, Started
from kvtide.core.coordinator.queue import FairQueue, Queue
from kvtide.core.coordinator.remote_fetch import RemoteFetcher
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.stalls import StallBreaker
from kvtide.core.pages.arrays import Tokens
from kvtide.core.pages.eviction import SHORT_ANSWER
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key
from kvtide.core.policy.eviction import EvictionPolicy
from kvtide.core.policy.eviction_policies import new_eviction_policy
from kvtide.core.protocol import rank as messages
from kvtide.core.protocol.connector import ModelInfo
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.request import WaitReason, check_fits
from kvtide.core.protocol.shifts import SHIFTED_KV_LOST
from kvtide.layout.groups import Layout

MAX_LEASE_AGE_S = 3600.0
MAX_LOSSES = 5  # a request that kills ranks must not go round them for ever
RANKS_DIED = "one rank after another died while running this request. See the service's log."
NO_LEASE = "the lease has expired, or has been released or used"
RESIZE_S = 0.5  # between counts of the blocks in all tiers, for the eviction policy
RANK_EVENTS = messages.Ready, messages.Outcome, messages.Progress  # every other event is about one request


class Refusal(NamedTuple):
    kind: Literal["too_large", "queue_full", "no_ranks", "no_lease", "beyond_lease", "kv_lost"]
    message: str


class Shape(NamedTuple):
    """What the versions of a model with the same pages and context have in common. It is all counted in blocks."""

    footprint: Footprint
    eviction: EvictionPolicy
    hit_stats: HitStats


class ServedModel:
    """The coordinator offers a request to a rank, and the rank decides. Generated tokens do not pass through here.

    Behind connectors its ranks may run several versions. A new prompt is hashed for the one that has the most ranks,
    and again for any other when a rank of that one is considered.
    """

    def __init__(self, name: str, footprint: Footprint, shared: Shared) -> None:
        self.name = name
        self.versions: dict[ModelInfo, list[RankView]] = {}  # an engine that only uses the cache has no rank
        self.version: ModelInfo | None = None  # the one with the most ranks, or the last that had any
        self.model_key: Key = b""  # under which new prompts are hashed
        self.tokenizer = b""  # a digest of their vocabulary
        self.vocab_size = footprint.layout.vocab_size  # the largest so far: a frontend may lag behind an upgrade
        self.tokens: Counter[str] = Counter()  # of all its prompts, by the tier of the hit or the reason for the miss
        self.adapters: dict[str, bytes] = {}  # the digest that an engine has last reported for each name
        self.no_ranks = ""  # if set, why none of its ranks can take a request
        self.entries: dict[int, RequestState] = {}
        self.ranks = RanksByLoad()
        config = shared.config
        self.queue = FairQueue(shared.shares) if config.tenants_change or len(shared.shares) > 1 else Queue()
        self.stalls = StallBreaker(self.ranks, self.queue, self.entries)
        self._shared = shared
        self._outbox = shared.outbox
        self._tickets = count(shared.incarnation)
        self._shapes: dict[Layout, Shape] = {}
        self._version_tokens: list[int] = []  # the most that a request can have on each version, ascending
        self._fetcher = RemoteFetcher(shared.cluster, shared.cache_ops)
        self._schedule_for(self.shape_of(footprint))
        self.moves = Moves(self, shared)
        self._leases_and_paused: set[int] = set()  # these wait for nothing
        self._with_lease: list[RequestState] = []  # submitted since the last poll
        self._deadlines: list[tuple[float, int]] = []  # a heap, with stale items
        self._fit = FitChecker(self.ranks)
        self._resize_at_s = 0.0

    @property
    def has_work(self) -> bool:
        return len(self.entries) > len(self._leases_and_paused)

    @property
    def next_deadline_s(self) -> float:
        return self._deadlines[0][0] if self._deadlines else math.inf

    # Its versions.

    def shape_of(self, footprint: Footprint) -> Shape:
        if footprint.layout not in self._shapes:
            shared, size = self._shared, footprint.block_size
            eviction = new_eviction_policy(shared.config.eviction, size)
            hit_stats = HitStats(eviction, shared.epochs, shared.cache_ops.prefix_breaks, shared.outbox, size)
            hit_stats.tokens = self.tokens
            if shared.store:
                hit_stats.count_store = partial(shared.store.started, footprint=footprint)
            self._shapes[footprint.layout] = Shape(footprint, eviction, hit_stats)
        return self._shapes[footprint.layout]

    def set_versions(self, versions: dict[ModelInfo, list[RankView]]) -> None:
        """Record the versions that its engines run. With no engine, prompts are still hashed for the last version."""
        self.versions = versions
        self._version_tokens = sorted(max(rank.max_tokens for rank in ranks) for ranks in versions.values() if ranks)
        self._fit.check_soon()
        if not versions:
            return
        version = self.version = max(versions, key=lambda one: (len(versions[one]), one.model_key == self.model_key))
        self.tokenizer = next((one.tokenizer for one in (version, *versions) if one.tokenizer), b"")
        self.vocab_size = max(self.vocab_size, *(one.paging.vocab_size for one in versions))
        if version.model_key != self.model_key:
            self.model_key = version.model_key
            self.order.weights_changed()
        if (layout := version.paging.layout()) != self.footprint.layout:
            self._change_shape(self.shape_of(Footprint(layout)))
        in_use = {one.paging.layout() for one in versions}
        self._shapes = {layout: shape for layout, shape in self._shapes.items() if layout in in_use}
        for entry in self.entries.values():
            if entry.avoided:
                self._stop_avoiding_if_no_other(entry)
            if entry.may_shorten and not entry.started:
                self._shorten(entry)

    def _schedule_for(self, shape: Shape) -> None:
        self.footprint, self.eviction, self.hit_stats = shape
        shared, config = self._shared, self._shared.config
        parts = shared.cluster, self.ranks, self.queue, self.stalls, self.hit_stats, shared.epochs, config.placement
        self._dispatcher = Dispatcher(self.footprint, *parts, self._tickets, config.expert_parallel, self._fetcher)
        self.order = self._conversation_order() if config.order == "conversation" else ArrivalOrder()

    def _change_shape(self, shape: Shape) -> None:
        """Switch to another page layout. The order counts in blocks, so it is built again from the open requests."""
        for entry in [entry for entry in self.entries.values() if entry.scheduling.deferred]:
            self.queue.release(entry)
        self._schedule_for(shape)
        self.tiers_resized()
        for entry in self.entries.values():
            if entry.state == "waiting":
                entry.rekey_for(self.model_key, self._shared.epochs, self.footprint.block_size)
            self.order.arrived(entry, None)

    def _shorten(self, entry: RequestState) -> None:
        """Lower a request's cap on its answer, so that it fits every version whose context holds its prompt."""
        if fitting := [tokens for tokens in self._version_tokens if tokens > len(entry.request.tokens)]:
            entry.shorten(fitting[0])

    def _stop_avoiding_if_no_other(self, entry: RequestState) -> None:
        if all(rank.address in entry.avoided for rank in self.ranks.all.values()):
            entry.avoid(frozenset())

    # From callers.

    def submit(self, entry: RequestState) -> Refusal | None:
        lease = None if entry.lease is None else self.entries.get(entry.lease)
        if entry.avoided:
            self._stop_avoiding_if_no_other(entry)
        if entry.may_shorten:
            self._shorten(entry)
        if refusal := self._check(entry, lease):
            if refusal.kind in ("too_large", "queue_full"):
                self._shared.counters["refused"] += 1
            return refusal
        if lease:
            del self.entries[lease.handle]
            self._leases_and_paused.remove(lease.handle)
            self._with_lease.append(entry)
        entry.submitted(lease, self.footprint.block_size)
        self.entries[entry.handle] = entry
        self.queue.add(entry)
        self.order.arrived(entry, lease)
        if entry.deadline_s < math.inf:
            self._watch_deadline(entry)
        return None

    def cancel(self, handle: int, reason: EndReason = "cancelled") -> None:
        if entry := self.entries.get(handle):
            self._tell_ranks(entry, messages.Cancel(handle))
            self._end(entry, reason)

    def renew(self, handle: int, now_s: float) -> float | None:
        """Give a lease its term again, up to its maximum age. Returns when it ends, or None if it already has."""
        entry = self.entries.get(handle)
        if entry is None or not entry.lease_ttl_s or entry.state != "running":
            return None
        granted_s = entry.arrival_s + entry.timing.queued_s
        entry.renewed(min(now_s + entry.lease_ttl_s, granted_s + MAX_LEASE_AGE_S))
        self._watch_deadline(entry)
        return entry.deadline_s

    def pause(self, handle: int) -> None:
        if (entry := self.entries.get(handle)) is None:
            return
        entry.set_pause(pause=True)
        self._tell_ranks(entry, messages.Pause(handle))
        if entry.state == "waiting":
            self.queue.remove(entry)
            self._wait(entry)

    def resume(self, handle: int) -> None:
        if (entry := self.entries.get(handle)) is None:
            return
        entry.set_pause(pause=False)
        if entry.state == "paused":
            self._leases_and_paused.remove(handle)
            self._wait(entry)

    def end_session(self, tenant: str, session: str, salt: str | None = None) -> None:
        """Note that no further turn of this session will come. With `salt`, a session of another salt is left alone."""
        for entry in self.entries.values():
            if entry.session == session and entry.scope.tenant == tenant and salt in (None, entry.scope.salt):
                entry.session_ended()
        self.order.end_session(tenant, session, salt)

    def best_hit(self, keys: list[Key]) -> tuple[RankView | None, int]:
        """Return the rank that can load the most of a prompt, from the nearest tier if several can, and its tokens."""
        match = self._shared.cluster.directory.match(Prefix.whole(keys, self.footprint), self.footprint)
        hits = {rank: rank.cached_tokens(match)[::-1] for rank in self.ranks.all.values()}
        best = max(hits, key=lambda rank: (hits[rank], not rank.node.draining, -rank.load), default=None)
        return best, hits[best][0] if best else 0

    def waits(self) -> Iterator[tuple[RequestState, WaitReason]]:
        """Yield every request that is not running, in order, with what it waits for."""
        for entry in self.entries.values():
            if entry.state == "offered":
                yield entry, entry.wait or WaitReason("rank")
            elif entry.state == "paused":
                yield entry, WaitReason("paused")
        # A rank keeps the numbers up to date for the earliest request that it has declined.
        fresh = {rank.decline.order: rank.state.wait for rank in self.ranks.all.values() if rank.decline}
        for ahead, (order, entry) in enumerate(self.queue):
            known = (
                self.order.wait_reason(entry)
                if entry.scheduling.deferred
                else self._fit.wait_reason(entry, self.footprint.layout) or fresh.get(order) or entry.wait
            )
            yield entry, known or (WaitReason("queue", ahead) if ahead else WaitReason("rank"))

    # From the coordinator.

    def handle(self, rank: RankView, event: messages.Event, now_s: float) -> None:
        if not isinstance(event, RANK_EVENTS):
            if entry := self.entries.get(event.handle):
                self._request_event(rank, entry, event, now_s)
        elif isinstance(event, messages.Ready):
            rank.decline = None
        elif isinstance(event, messages.Outcome):
            self._shared.cache_ops.answered(rank.index, event)
        else:
            for handle, generated in zip(event.handles.tolist(), event.generated.tolist(), strict=True):
                if entry := self.entries.get(handle):
                    self._progressed(entry, generated)

    def rank_lost(self, rank: RankView, now_s: float, generated: Callable[[int], Tokens]) -> None:
        """Put a dead rank's requests back in the queue. `generated` returns all that a handle has yielded."""
        index = rank.index
        for entry in [
            entry for entry in self.entries.values() if index in (entry.rank, entry.suspended_on, entry.pinned_rank)
        ]:
            if entry.state == "waiting":
                self.queue.remove(entry)
            was_running = entry.rank == index and entry.state == "running"
            if was_running:
                tokens = generated(entry.handle)
                self._progressed(entry, len(tokens))
                entry.restart_from(tokens, self.footprint.layout, now_s)
            entry.rank_lost(index)
            request = entry.request
            if was_running and (request.stopped or not request.left):
                self._end(entry, "stop" if request.stopped else "length")
            elif was_running and request.discarded:
                self._end(entry, "failed", cause=SHIFTED_KV_LOST)
            elif entry.losses >= MAX_LOSSES or (was_running and entry.lease_ttl_s):
                self._end(entry, "failed", cause=RANKS_DIED)
            elif entry.rank in (index, None):
                self._wait(entry)
        self.stalls.rank_lost(rank)
        self.ranks.remove(rank)
        self._fit.rank_lost(rank, now_s)
        self.tiers_resized()

    def tiers_resized(self) -> None:
        self._resize_at_s = 0.0

    def resize_eviction(self, now_s: float) -> None:
        if now_s >= self._resize_at_s:
            self._resize_at_s = now_s + RESIZE_S
            cluster, ranks = self._shared.cluster, self.ranks.all.values()
            for layout, shape in self._shapes.items():
                occupied_blocks = cluster.occupied_blocks(layout, ranks, self.ranks.host_share)
                shape.eviction.resize(cluster.cache_blocks(layout, ranks), occupied_blocks)

    def poll(self, now_s: float) -> None:
        while self._deadlines and self._deadlines[0][0] <= now_s:
            deadline_s, handle = heapq.heappop(self._deadlines)
            if (entry := self.entries.get(handle)) and entry.deadline_s == deadline_s:
                self.cancel(handle, "deadline")
        if now_s >= self._fit.check_at_s:
            for entry, cause in self._fit.take_hopeless(self.entries.values(), self.footprint.layout, now_s).items():
                self._end(entry, "no_rank", cause=cause)
        if self.moves.open or now_s >= self.moves.plan_at_s:
            self.moves.poll(now_s)
        if self._fetcher.awaited_copies:
            self._outbox.messages += self._fetcher.take_stages(now_s)
        self.order.poll(now_s)
        if now_s >= self._resize_at_s and self.has_work:
            self.resize_eviction(now_s)
        if self.queue:
            self._outbox.messages += self._dispatcher.run(now_s)
            while self.order.release_for_idle_ranks(now_s):
                self._outbox.messages += self._dispatcher.run(now_s)
        while self._with_lease:
            # Release the lease of a request that was not offered just now. Nothing else would ever end it.
            entry = self._with_lease.pop()
            if entry.state != "offered" and entry.lease is not None and entry.pinned_rank is not None:
                self._outbox.send(entry.pinned_rank, messages.Cancel(entry.lease))

    def _conversation_order(self) -> ArrivalOrder:
        config, cluster = self._shared.config, self._shared.cluster
        keeper = BlockKeeper(cluster, self.eviction, self._outbox)
        members = WorkingSet(self.footprint, self._shared.shares, cluster, self.ranks, keeper)
        prefetcher = DiskPrefetcher(cluster, members, self._shared.cache_ops)
        parts = cluster, self.ranks, self.queue, self.stalls, members, prefetcher, self._shared.counters
        return ConversationOrder(self.footprint, *parts, config.max_wait_s)

    def _check(self, entry: RequestState, lease: RequestState | None) -> Refusal | None:
        rank, layout = self._fit.largest_for(entry), self.footprint.layout
        if rank is None or self.no_ranks:
            return Refusal("no_ranks", self.no_ranks or "no rank is running")
        if entry.request.discarded:
            return Refusal("kv_lost", SHIFTED_KV_LOST)
        if entry.lease is not None:
            if lease is None or not lease.lease_ttl_s or lease.state != "running" or lease.rank is None:
                return Refusal("no_lease", NO_LEASE)
            asked, leased = entry.request.peak_tokens(layout), lease.request.peak_tokens(layout)
            if asked > leased:
                message = f"the request may reach {asked:,} tokens, and its lease is for {leased:,}. Take a larger one."
                return Refusal("beyond_lease", message)
            rank = self.ranks.all[lease.rank]
        if problem := check_fits(entry.request, rank.footprint.layout, rank.index, rank.max_tokens):
            if self._fit.fits_lost_rank(entry, layout):
                return Refusal("no_ranks", "the rank that is large enough for this request is down. Try again later.")
            return Refusal("too_large", problem)
        is_new = not (lease or entry.request.generated)  # a resent request skips the limit
        if is_new and self.queue.is_full(entry, self._shared.config.max_queue):
            waiting = len(self.queue)
            return Refusal("queue_full", f"{waiting:,} requests are waiting, which is --max-queue. Try again later.")
        return None

    def _request_event(self, rank: RankView, entry: RequestState, event: messages.Event, now_s: float) -> None:
        match event:
            case messages.Accepted():
                self._accepted(rank, entry, event, now_s)
            case messages.Prefilled():
                self.hit_stats.prefilled(entry)
                self._dispatcher.stopped_computing(entry)
            case messages.Finished():
                self._end(entry, event.reason, event.generated)
            case messages.Declined(wait=wait):
                if self.stalls.declined(entry, rank, now_s):
                    entry.waits_for(wait, now_s)
                elif wait.cause != "paused":
                    entry.waits_for(wait, now_s)
                    rank.declined(entry.order, entry.request.demand, wait)
                    self._prefetch(rank, entry)
                self._wait(entry)
            case messages.Suspended(request, wait):
                self._progressed(entry, request.generated)
                entry.suspended(event, rank.index, now_s)
                if wait:
                    rank.ran_short_s = now_s
                    rank.declined(entry.order, 0, wait)
                self._wait(entry)
            case messages.Portable() if entry.suspended_on == rank.index:
                entry.became_portable()
            case messages.Failed(cause=cause, generated=generated):
                self._end(entry, "failed", generated, cause)

    def _accepted(self, rank: RankView, entry: RequestState, event: messages.Accepted, now_s: float) -> None:
        self._offer_answered(entry)
        self.stalls.forget(entry)
        rank.accepted()
        if entry.suspension and entry.suspension.rank != rank.index:
            self._shared.counters["migrations"] += 1
            self._outbox.send(entry.suspension.rank, messages.Cancel(entry.handle))
        self.queue.charge(entry)
        is_first = not entry.started
        entry.accepted(event, rank.node.name, now_s)
        if is_first:
            self.order.started(entry, rank, now_s)
            if not entry.request.generated:
                shape = self if rank.footprint is self.footprint else self.shape_of(rank.footprint)
                shape.hit_stats.started(entry)
        if entry.lease_ttl_s:
            self._leases_and_paused.add(entry.handle)
            self.renew(entry.handle, now_s)
        self._outbox.notices.append(Started(entry, rank.index))

    def _progressed(self, entry: RequestState, generated: int) -> None:
        entry.progressed(generated)
        self.queue.charge(entry)

    def _prefetch(self, rank: RankView, entry: RequestState) -> None:
        """Load the prefix of a rank's next request, if that request waits only for its turn and not for room."""
        decline, request = rank.decline, entry.request
        if entry.scheduling.prefetched or entry.stale or not decline or decline.order != entry.order:
            return
        if decline.wait.cause in ("batch", "pace"):
            match = self._shared.cluster.directory.match(Prefix.of(request, rank.footprint), rank.footprint)
            device_tokens, memory_tokens, _ = rank.cached_tokens(match)
            if memory_tokens > device_tokens:
                entry.scheduling.prefetched = True
                keys = request.keys[: memory_tokens // entry.block_size]
                self._shared.cache_ops.prefetch(entry.scope, keys, rank)

    def _offer_answered(self, entry: RequestState) -> None:
        if entry.state == "offered" and entry.rank is not None:
            rank = self.ranks.all[entry.rank]
            rank.answered(entry)
            self.ranks.changed(rank)

    def _wait(self, entry: RequestState) -> None:
        self._offer_answered(entry)
        self._dispatcher.stopped_computing(entry)
        entry.wait_again()
        if entry.pause:
            self.stalls.forget(entry)
            self._leases_and_paused.add(entry.handle)
        else:
            self.queue.add(entry)

    def _tell_ranks(self, entry: RequestState, message: messages.Cancel | messages.Pause) -> None:
        for index in {entry.rank, entry.suspended_on}:
            if index is not None:
                self._outbox.send(index, message)

    def _end(self, entry: RequestState, reason: EndReason, generated: int | None = None, cause: str = "") -> None:
        if entry.state == "waiting":
            self.queue.remove(entry)
        self._offer_answered(entry)
        self._dispatcher.stopped_computing(entry)
        self.stalls.forget(entry)
        del self.entries[entry.handle]
        self._leases_and_paused.discard(entry.handle)
        entry.ended(generated)
        self.queue.settle(entry)
        self.order.ended(entry)
        self._shared.cache_ops.retention.released(entry)
        if entry.hit.access:
            self.eviction.end(entry.hit.access, SHORT_ANSWER if generated is None or cause else generated)
        self._shared.counters[f"ended_{reason}"] += 1
        self._outbox.notices.append(Ended(entry, reason, cause))

    def _watch_deadline(self, entry: RequestState) -> None:
        if len(self._deadlines) > 2 * len(self.entries) + 64:
            self._deadlines = sorted((e.deadline_s, e.handle) for e in self.entries.values() if e.deadline_s < math.inf)
        heapq.heappush(self._deadlines, (entry.deadline_s, entry.handle))
