"""Late binding: going through the queue, and offering each request to a rank that might start it."""

import math
from itertools import count

import numpy as np

from kvtide.core.coordinator.epochs import Epochs
from kvtide.core.coordinator.placement import Choice, RankView, choose, is_suspect
from kvtide.core.coordinator.queue import Queue, RequestState
from kvtide.core.coordinator.remote_fetch import RemoteFetcher
from kvtide.core.coordinator.stalls import StallBreaker
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key
from kvtide.core.policy.eviction import EvictionPolicy
from kvtide.core.protocol.rank import Backlog, Flush, Offer, ToRank
from kvtide.core.protocol.request import WaitReason

SCAN_DEPTH = 64  # how many unplaced requests a smaller one may pass
PATIENCE_S = 2.0  # for how long the first in line may be passed, before a rank is kept for it
LOYALTY_S = 2.0  # for how long a request may wait for the rank that has its prefix, while another is free
SILENT_S = 2.0  # a rank that leaves an offer unanswered for this long gets no more
TIDY_S = 0.5
BACKLOG_SAMPLE = 32
STAGE_AHEAD = 8  # requests at the head of the queue whose prefixes are staged before a rank has room


class Dispatcher:
    def __init__(
        self,
        footprint: Footprint,
        ranks: dict[int, RankView],
        queue: Queue,
        forecast: EvictionPolicy,
        epochs: Epochs,
        fetcher: RemoteFetcher,
        entries: dict[int, RequestState],
        incarnation: int,
    ) -> None:
        self.outbox: list[tuple[int, ToRank]] = []
        self._footprint, self._ranks, self._queue = footprint, ranks, queue
        self._forecast, self._epochs, self._fetcher = forecast, epochs, fetcher
        self._entries, self.turns = entries, StallBreaker(footprint, queue, entries)
        self._tickets = count(incarnation)
        self._tidy_at_s = 0.0
        self._leaders: dict[Key, RequestState] = {}

    def run(self, now_s: float) -> None:
        ranks = [rank for rank in self._ranks.values() if now_s - next(iter(rank.offers.values()), now_s) < SILENT_S]
        if tidy := now_s >= self._tidy_at_s:
            self._tidy_at_s = now_s + TIDY_S
            self._forget_stale(ranks)
        offers: list[tuple[RequestState, RankView, Offer]] = []
        kept_for: dict[RankView, RequestState] = {}  # the suspended sequence that each rank waits to resume
        passed, first, unplaced = 0, True, math.inf  # the least demand that has found no rank open to it
        smaller_tokens = 0  # what the largest rank holds that is too small for all of those
        staging, turns, layout = self._fetcher.has_sources, self.turns, self._footprint.layout
        largest_tokens = max((rank.max_tokens for rank in ranks), default=0)
        for order, entry in self._queue:
            if entry.follows in self._leaders or (entry.staged and self._fetcher.waits(entry, now_s)):
                continue
            if passed >= SCAN_DEPTH:
                ranks = [rank for rank in ranks if rank.max_tokens <= smaller_tokens]
                passed, unplaced, largest_tokens, smaller_tokens = 0, math.inf, smaller_tokens, 0
            if not ranks:
                break
            demand, peak = entry.request.demand, entry.request.peak_tokens(layout)
            if peak > largest_tokens or (turns.passed and turns.is_like_passed(entry)):
                continue
            if demand >= unplaced and peak > smaller_tokens and entry not in turns.passed:
                passed += 1
                continue
            if entry.stale:
                self._epochs.catch_up(entry)
            fitting = [rank for rank in ranks if self._may_go(entry, rank)]
            if entry in turns.passed:
                able = [rank for rank in fitting if turns.is_due(entry, rank, now_s)]
            else:
                able = [rank for rank in fitting if rank.might_take(order, demand)]
            if entry.requeued_s is not None:  # it must not take back the room that it gave up
                able = [rank for rank in able if rank.reserved_for in (None, entry)]
            if any(self._is_open(rank, entry) for rank in able):
                busy = [rank for rank in fitting if rank not in able and not entry.started]
                choice = self._choose(entry, able, busy)
                open_to_it = self._is_open(choice.rank, entry)
                if open_to_it and not self._holds_out(entry, choice, now_s) and not self._follows(entry, choice):
                    if staging and self._fetcher.begin(entry, choice.rank, now_s):
                        passed += 1
                    else:
                        # Ranks with slow steps may decline it one after another, so that it always has one to try.
                        if first and not offers and len(able) < len(fitting) and _was_declined(entry):
                            entry.blocked_s = entry.blocked_s or now_s
                        offers.append((entry, choice.rank, self._offer(entry, choice, now_s)))
                    continue
            elif entry in turns.passed or (not fitting and not entry.resumes_first):
                continue
            elif not entry.started and entry.pinned is None and not is_suspect(entry):
                unplaced = min(unplaced, demand)
                smaller_tokens = max((rank.max_tokens for rank in ranks if rank.max_tokens < peak), default=0)
            passed += not entry.resumes_first and entry.follows not in self._leaders
            self._free_to_move(entry, ranks)
            if entry.home is not None and entry.resumes_first:
                kept_for.setdefault(self._ranks[entry.home], entry)
                ranks = [rank for rank in ranks if rank.index != entry.home]
            elif fitting and not able:
                # A preempted stream must not get ahead of an earlier request that is on offer just now.
                if first and not (entry.requeued_s is not None and entry.blocked_s is None and self._any_new_offer()):
                    self._reserve(entry, fitting, now_s)
                first = False
                # Whatever follows is later still, so only a small request could have a rank that has declined.
                ranks = [
                    rank for rank in ranks if not rank.refusal or rank.refusal.demand or order < rank.refusal.order
                ]

        if fresh := {rank.index for entry, rank, _ in offers if not entry.started}:
            backlog = self._backlog()
            self.outbox += [(index, backlog) for index in sorted(fresh)]
        for entry, rank, offer in offers:
            self._queue.remove(entry)
            entry.state, entry.rank = "offered", rank.index
            self.outbox.append((rank.index, offer))
        if staging:
            self._stage_ahead(now_s)
        if tidy:
            reserved = {rank: rank.reserved_for for rank in self._ranks.values() if rank.reserved_for}
            self.outbox += turns.check(reserved | kept_for, now_s)

    def answered(self, entry: RequestState, rank: RankView) -> None:
        del rank.offers[entry.handle]
        rank.offered_tokens -= len(entry.request.tokens)

    def unlead(self, entry: RequestState) -> None:
        if entry.leads:
            del self._leaders[entry.leads]
            entry.leads = None

    def unreserve(self, entry: RequestState) -> None:
        self.turns.forget(entry)
        if entry.blocked_s is not None:
            entry.blocked_s = None
            for rank in self._ranks.values():
                if rank.reserved_for is entry:
                    rank.reserved_for = None

    def _any_new_offer(self) -> bool:
        return any(not self._entries[handle].started for rank in self._ranks.values() for handle in rank.offers)

    def _choose(self, entry: RequestState, able: list[RankView], busy: list[RankView]) -> Choice:
        choice = choose(entry, able, busy, self._footprint, self._epochs)
        self._epochs.bind(entry, choice.rank.model)
        return choice

    def _stage_ahead(self, now_s: float) -> None:
        for entry in self._queue.new_entries(STAGE_AHEAD):
            if not (entry.looked_ahead or entry.staged or entry.stale):
                entry.looked_ahead = True
                if ranks := [rank for rank in self._ranks.values() if self._may_go(entry, rank)]:
                    self._fetcher.begin(entry, self._choose(entry, ranks, []).rank, now_s)

    def _is_open(self, rank: RankView, entry: RequestState) -> bool:
        """Whether to add to its unanswered offers. One to resume costs a look-up, so it should be likely to fit."""
        if not (entry.started and rank.offers):
            return len(rank.offers) < rank.window
        needed = self._footprint.sequence_bytes(rank.offered_tokens + len(entry.request.tokens))
        return len(rank.offers) < rank.window and needed <= rank.state.room_bytes

    def _may_go(self, entry: RequestState, rank: RankView) -> bool:
        if entry.losses and is_suspect(entry) and rank.has_suspect:
            return False
        if entry.home is not None:
            return rank.index == entry.home or (entry.portable and self._is_refuge(entry, rank))
        allowed = not rank.node.draining if entry.pinned is None else entry.pinned == rank.index
        return allowed and entry.request.peak_tokens(self._footprint.layout) <= rank.max_tokens

    def _is_refuge(self, entry: RequestState, rank: RankView) -> bool:
        """Whether a suspended sequence may move to this rank.

        One that has run short itself since then would soon suspend it again, so new requests are the better use of it.
        """
        if entry.home is None or rank.node is not self._ranks[entry.home].node:
            return False
        calm = rank.ran_short_s < entry.waiting_since_s or not self._queue.has_new_entries()
        return calm and entry.request.peak_tokens(self._footprint.layout) <= rank.max_tokens

    def _holds_out(self, entry: RequestState, choice: Choice, now_s: float) -> bool:
        """Whether to wait for room on a rank that has its prefix."""
        if choice.awaited is None:
            return False
        if entry.loyal_since_s is None:
            entry.loyal_since_s = now_s
        entry.wait = choice.awaited.refusal.wait if choice.awaited.refusal else None
        return now_s - entry.loyal_since_s < LOYALTY_S

    def _follows(self, entry: RequestState, choice: Choice) -> bool:
        """Whether to wait for a request that is computing much of the same new prefix."""
        if entry.started or entry.lease or entry.lease_s or not self._leaders:
            return False
        entry.follows = next(filter(self._leaders.__contains__, self._new_keys(entry, choice)), None)
        if entry.follows:
            entry.wait = WaitReason("prefix")
        return bool(entry.follows)

    def _new_keys(self, entry: RequestState, choice: Choice) -> list[Key]:
        """The blocks that it would compute and another could hit, which the block of its last token never is."""
        size = self._footprint.block_size
        return entry.request.keys[choice.cached_tokens // size : (len(entry.request.tokens) - 1) // size]

    def _forget_stale(self, responsive: list[RankView]) -> None:
        """Wait no longer on a leader whose rank is silent, or on a refusal of a request that has left the queue."""
        for leader in [entry for entry in self._leaders.values() if all(entry.rank != r.index for r in responsive)]:
            self.unlead(leader)
        offered = {self._entries[handle].order for rank in responsive for handle in rank.offers}
        for rank in responsive:
            if (refusal := rank.refusal) and refusal.demand and not rank.offers:
                rank.refusal = refusal if refusal.order in self._queue or refusal.order in offered else None

    def _offer(self, entry: RequestState, choice: Choice, now_s: float) -> Offer:
        request, rank = entry.request, choice.rank
        # A rank guesses an answer's length from its ticket, so repeated offers must not each draw a new one.
        if not (entry.resumes_first or (entry.ticket and entry in self.turns.passed)):
            entry.ticket = next(self._tickets)
        if suspect := is_suspect(entry):
            rank.suspect, entry.rank = entry, rank.index
        if not entry.started:
            entry.best_tokens = choice.best_tokens
            if entry.access is None and not entry.lease_s:
                entry.access = self._epochs.explain(entry, self._forecast.begin(request), now_s)
                entry.request = request = request._replace(eviction_bonus=entry.access.eviction_bonus)
            new_keys = self._new_keys(entry, choice)
            # Others wait for all of its prompt, so they must share a good part of it: the first quarter.
            if new_keys and not entry.lease_s and (key := new_keys[len(new_keys) // 4]) not in self._leaders:
                self._leaders[key], entry.leads = entry, key
        rank.offers[entry.handle] = now_s
        rank.offered_tokens += len(request.tokens)
        expected = 0 if entry.skip_host or entry.lease_s else choice.cached_tokens
        lease = entry.handle if entry.lease_s else entry.lease
        return Offer(request, entry.ticket, expected, entry.resumes_first, lease, entry in self.turns.passed, suspect)

    def _reserve(self, entry: RequestState, ranks: list[RankView], now_s: float) -> None:
        """Keep one of these ranks for it. One with leases or endless streams may not empty, so it is a last choice."""
        if entry.blocked_s is None:
            entry.blocked_s = now_s
        if now_s - entry.blocked_s < PATIENCE_S:
            return

        def cost(rank: RankView) -> tuple[bool, int, bool, bool, int]:
            state = rank.state
            endless, leased = state.endless > 0, state.leases and 1 + (not state.running)
            return endless and not state.preempts, leased, rank.reserved_for is not entry, endless, rank.load

        best = min(ranks, key=cost)
        for rank in self._ranks.values():
            if rank is best or rank.reserved_for is entry:
                rank.reserved_for = entry if rank is best else None

    def _free_to_move(self, entry: RequestState, ranks: list[RankView]) -> None:
        """Have a suspended sequence's last pages written out, if another rank of its node has room for it."""
        if entry.portable or entry.flushing or entry.home is None:
            return
        others = [rank for rank in ranks if rank.index != entry.home and not rank.refusal and not rank.state.suspended]
        for rank in others:
            needed = self._footprint.sequence_bytes(len(entry.request.tokens))
            if self._is_refuge(entry, rank) and rank.state.room_bytes >= 1.25 * needed:
                entry.flushing = True
                self.outbox.append((entry.home, Flush(entry.handle)))
                return

    def _backlog(self) -> Backlog:
        sample = [entry.request for entry in self._queue.new_entries(BACKLOG_SAMPLE)]
        columns = np.array([(len(request.tokens), request.left, not request.stop_tokens) for request in sample]).T
        return Backlog(len(self._queue) / len(self._ranks), *columns)


def _was_declined(entry: RequestState) -> bool:
    return not entry.resumes_first and entry.wait is not None and entry.wait.cause in ("batch", "device", "projection")
