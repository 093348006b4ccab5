"""`--order conversation`: a request is deferred while its KV would evict that of conversations under way."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from kvtide.core.coordinator.cluster import Cluster, RanksByLoad, RankView
from kvtide.core.coordinator.dispatch import SCAN_DEPTH
from kvtide.core.coordinator.order.arrival import ArrivalOrder
from kvtide.core.coordinator.order.conversations import Conversation, Conversations
from kvtide.core.coordinator.order.prefetch import DiskPrefetcher
from kvtide.core.coordinator.order.timings import Timings
from kvtide.core.coordinator.order.wait_limits import WaitLimits
from kvtide.core.coordinator.order.working_set import WorkingSet
from kvtide.core.coordinator.queue import Queue
from kvtide.core.coordinator.request_state import Order, RequestState
from kvtide.core.coordinator.stalls import StallBreaker
from kvtide.core.pages.footprint import Footprint
from kvtide.core.protocol.rank import RankState
from kvtide.core.protocol.request import WaitReason

REVIEW_S = 0.25  # between looks at every member and every deferred request
SMALL = 4  # a request this many times smaller than the first deferred one is not deferred,
SMALL_SHARE = 16  # while all such requests take less than one part in this many of the cache
PATIENCE = 4  # times `Timings.miss_s`, for which smaller turns fill the room that the first in line cannot use

TenantPlace = tuple[float, Order, str]  # its use of its share, the order of its first deferred request, and its name


@dataclass(eq=False)
class ConversationOrder(ArrivalOrder):
    """Only the working set's requests are offered. Nothing is deferred until the queue backs up and that set is full.

    A deferred request is released when it fits, when a rank would stand idle, when its priority or its tenant's share
    calls for that, or when it has waited for its limit. If the set is then too large, others are demoted.
    """

    _footprint: Footprint
    _cluster: Cluster
    _ranks: RanksByLoad
    _queue: Queue
    _stalls: StallBreaker
    _members: WorkingSet
    _prefetcher: DiskPrefetcher
    _counters: Counter[str]
    _max_wait_s: float | None

    def __post_init__(self) -> None:
        self._conversations = Conversations()
        self._timings = Timings()
        self._limits = WaitLimits(self._timings, self._ranks, self._max_wait_s)
        self._open: dict[RequestState, Conversation] = {}
        self._cold: dict[RequestState, None] = {}  # members that have no KV yet, and may still be deferred
        self._released_s: dict[RequestState, float] = {}  # until it starts
        self._small: dict[RequestState, int] = {}  # the blocks of the requests that have passed deferred ones
        self._small_blocks = 0
        self._next_tenants: list[TenantPlace] = []  # a heap of those with deferred requests, with stale items
        self._is_short = False  # of memory: requests are deferred, or are about to be
        self._now_s = self._review_at_s = 0.0

    @property
    def wake_at_s(self) -> float:
        return max(self._prefetcher.next_s, self._review_at_s)

    @property
    def _ahead(self) -> int:
        """The requests that one would wait behind in arrival order. Turns are slower there, so fewer agents think."""
        return len(self._queue) - 1 + len(self._members.idle) // 2

    def wait_reason(self, entry: RequestState) -> WaitReason:
        blocks = self._members.count.own_blocks(self._open[entry]), max(0, int(self._members.room_blocks))
        return WaitReason("conversations", *(count * self._footprint.block_size for count in blocks))

    def arrived(self, entry: RequestState, lease: RequestState | None) -> None:
        members = self._members
        if lease:
            conversation = self._open[entry] = self._open.pop(lease)
            conversation.entry = entry
            self._small_blocks -= self._small.pop(lease, 0)
            return
        earlier = self._conversations.continued_by(entry)
        earlier_keys = earlier.keys if earlier else []
        conversation = self._open[entry] = self._conversations.begin_turn(entry, earlier)
        conversation.blocks = self._blocks(len(entry.request.tokens))
        self._prefetcher.forget(conversation)
        if conversation in members:
            members.turn_began(conversation, earlier_keys)
        elif entry.request.generated or (not conversation.demoted and self._is_cached(entry)):
            members.join(conversation)
        elif not self._queue.deferred:
            members.join(conversation)
            self._cold[entry] = None
            return
        elif self._is_small(conversation):
            self._small[entry] = members.count.own_blocks(conversation)
            self._small_blocks += self._small[entry]
            members.join(conversation)
        elif self._can_wait(entry):
            self._defer(entry)
            return
        else:
            members.join(conversation)
        if self._is_short:
            members.keep(conversation)

    def started(self, entry: RequestState, rank: RankView, now_s: float) -> None:
        conversation = self._open[entry]
        self._timings.started(entry, rank, now_s - self._released_s.pop(entry, entry.arrival_s))
        self._cold.pop(entry, None)
        conversation.rank = rank
        if entry.request.keys[-1:] != conversation.keys[-1:]:  # after an invalidation, or on a rank with other weights
            conversation.expected_blocks = 0
            if entry.scope == conversation.scope:
                conversation.keys = entry.request.keys
        hit_blocks = max(entry.hit.tokens, entry.hit.best_tokens) // self._footprint.block_size
        if self._is_short or entry.timing.queued_s > self._timings.miss_s:
            self._members.found(conversation, hit_blocks)
        if not conversation.turns:
            conversation.base_blocks = hit_blocks

    def ended(self, entry: RequestState) -> None:
        conversation, members = self._open.pop(entry), self._members
        self._cold.pop(entry, None)
        self._released_s.pop(entry, None)
        self._small_blocks -= self._small.pop(entry, 0)
        self._limits.forget(entry)
        conversation.entry = None
        if entry.started:
            self._timings.ended(entry, self._now_s)
        if entry.ends_session or not entry.started:
            members.leave(conversation, give_up=entry.ends_session)
        elif self._conversations.end_turn(conversation, self._now_s):
            conversation.blocks = self._blocks(len(entry.request.tokens) - entry.request.generated + entry.generated)
            members.turn_ended(conversation)
            self._prefetcher.expect(conversation, self._conversations.next_think_s(conversation))
            if self._is_short:
                members.keep(conversation)
        else:
            members.leave(conversation)

    def end_session(self, tenant: str, session: str, salt: str | None) -> None:
        if conversation := self._conversations.of_session(tenant, session, salt):
            self._conversations.forget(conversation)
            self._members.leave(conversation, give_up=True)

    def weights_changed(self) -> None:
        for conversation in list(self._members.idle):
            self._members.leave(conversation)

    def rank_reported(self, rank: RankView, previous: RankState, now_s: float) -> None:
        self._now_s = now_s
        self._timings.rank_reported(rank, previous, now_s)

    def poll(self, now_s: float) -> None:
        self._now_s = now_s
        if now_s >= self._review_at_s:
            self._review_at_s = now_s + REVIEW_S
            self._review()
        if self._is_short:
            self._defer_cold()
            while (entry := self._first_deferred()) and self._has_room_for(self._open[entry]):
                self._release(entry)

    def release_for_idle_ranks(self, now_s: float) -> bool:
        if not self._queue.deferred or not any(_is_idle(rank, now_s) for rank in self._ranks.shortlist(now_s)):
            return False
        # If those that were released have not been offered to it, it will not take the next either.
        if sum(entry.state == "waiting" for entry in self._released_s) >= len(self._ranks):
            return False
        if entry := self._first_deferred():
            self._release(entry)
        return True

    def _review(self) -> None:
        members, now_s = self._members, self._now_s
        self._conversations.refit()
        members.forget_size()
        self._next_tenants.clear()
        members.growth_blocks = self._conversations.growth_blocks
        members.expire(now_s - self._conversations.late_s)
        self._prefetcher.poll(now_s, self._queue.offerable)
        first = self._queue.new_entries(1)
        is_backed_up = bool(first) and now_s - first[0].arrival_s > self._timings.miss_s
        self._is_short = bool(self._queue.deferred) or (is_backed_up and members.is_full)
        self._stalls.extra_patience_s = PATIENCE * self._timings.miss_s if self._is_short else 0.0
        if not self._is_short:
            return
        self._defer_cold()
        for entry in self._limits.due(self._queue.deferred_entries(), now_s):
            self._release(entry)
        least_priorities = members.least_priorities()
        for tenant, items in list(self._queue.deferred.items()):
            higher = [entry for _, entry in items if entry.priority > least_priorities.get(tenant, math.inf)]
            for entry in sorted(higher, key=lambda entry: -entry.priority)[:SCAN_DEPTH]:
                if members.outranks(self._open[entry]):
                    self._release(entry)
        while (owed := self._first_deferred()) and self._is_owed_room(self._open[owed]):
            self._release(owed)
        self._backfill()
        for victim in members.demote(self._can_wait):
            self._counters["demotions"] += 1
            if victim.entry:
                self._defer(victim.entry)
        members.keep_all()

    def _defer_cold(self) -> None:
        """Defer the latest of the requests that have no KV to lose, until the others fit."""
        while self._cold and self._members.is_full:
            entry, _ = self._cold.popitem()
            if self._can_wait(entry):
                self._members.leave(self._open[entry])
                self._defer(entry)

    def _has_room_for(self, conversation: Conversation) -> bool:
        """Whether a conversation may join. It gets the room for the members' growth only to keep a rank full."""
        members = self._members
        return members.will_fit(conversation) or (members.fits(conversation) and self._could_start(conversation))

    def _is_owed_room(self, conversation: Conversation) -> bool:
        """Whether it may take the room of other tenants, or of members that are not about to return."""
        members = self._members
        if members.is_within_share(conversation):
            return True
        if not self._could_start(conversation):
            return False
        pool_tokens = members.size.pool * self._footprint.block_size / len(self._ranks)
        soon_s = self._conversations.soon_s(pool_tokens * self._timings.prefill_token_s)
        return members.make_room(conversation, self._now_s - soon_s)

    def _backfill(self) -> None:
        """Release a later request that a rank has room for, if the first is too large for that."""
        if not self._queue.offerable and all(entry.pause for entry in self._released_s):
            for _, entry in islice(self._queue, SCAN_DEPTH):
                if self._could_start(self._open[entry]) and self._members.fits(self._open[entry]):
                    self._release(entry)
                    return

    def _could_start(self, conversation: Conversation) -> bool:
        """Whether a rank has room for it now, which no other request is about to take."""
        if self._queue.offerable:
            return False
        size_bytes = self._footprint.sequence_bytes(conversation.blocks * self._footprint.block_size)
        ranks = self._ranks.shortlist(self._now_s)
        return any(_is_open(rank, self._now_s) and rank.state.room_bytes >= size_bytes for rank in ranks)

    def _first_deferred(self) -> RequestState | None:
        """Return the first deferred request of the tenant that uses the least of its share."""
        deferred, heap = self._queue.deferred, self._next_tenants
        if heap:
            for tenant in self._members.count.take_changed_tenants():
                if tenant in deferred:
                    heapq.heappush(heap, self._place_of(tenant))
        while heap or deferred:
            if not heap:
                heap += sorted(map(self._place_of, deferred))
            tenant = heap[0][-1]
            if tenant not in deferred:
                heapq.heappop(heap)
            elif (place := self._place_of(tenant)) != heap[0]:
                heapq.heapreplace(heap, place)
            else:
                return deferred[tenant][0][1]
        return None

    def _place_of(self, tenant: str) -> TenantPlace:
        return self._members.use_of_share(tenant), self._queue.deferred[tenant][0][0], tenant

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._footprint.block_size)

    def _is_cached(self, entry: RequestState) -> bool:
        keys = entry.request.keys
        return bool(keys and self._cluster.directory.tiers_of(keys[len(keys) * 3 // 4]))

    def _is_small(self, conversation: Conversation) -> bool:
        blocks, first = self._members.count.own_blocks(conversation), self._first_deferred()
        has_room = (self._small_blocks + blocks) * SMALL_SHARE <= self._members.capacity_blocks
        return has_room and first is not None and blocks * SMALL <= self._open[first].blocks

    def _can_wait(self, entry: RequestState) -> bool:
        is_new = entry.state == "waiting" and not (entry.started or entry.request.generated or entry.lease)
        return is_new and self._limits.due_s(entry, self._ahead) > max(self._now_s, entry.arrival_s) + REVIEW_S

    def _defer(self, entry: RequestState) -> None:
        self._counters["deferred"] += 1
        self._limits.deferred(entry, self._ahead)
        self._queue.defer(entry)
        if self._next_tenants:
            heapq.heappush(self._next_tenants, self._place_of(entry.scope.tenant))
        entry.deferral_changed(self._now_s)
        self._stalls.forget(entry)

    def _release(self, entry: RequestState) -> None:
        self._queue.release(entry)
        entry.deferral_changed(self._now_s)
        self._limits.released(entry, self._now_s)
        self._released_s[entry] = self._now_s
        self._members.join(conversation := self._open[entry])
        if conversation.is_worth_keeping:
            self._members.keep(conversation)


def _is_open(rank: RankView, now_s: float) -> bool:
    return not (rank.offers or rank.node.draining or rank.kept_bytes) and rank.takes_offers(now_s)


def _is_idle(rank: RankView, now_s: float) -> bool:
    return _is_open(rank, now_s) and not (rank.state.running or rank.state.leases or rank.decline)
