"""Late binding: going through the queue, and offering each request to a rank that might start it."""

from itertools import count

import numpy as np

from kvtide.core.footprint import Footprint
from kvtide.core.keys import Key
from kvtide.core.messages import Backlog, Flush, Offer, ToRank, Wait
from kvtide.core.placement import Choice, RankView, choose
from kvtide.core.queue import Entry, Queue

SCAN_DEPTH = 64  # how many unplaced requests a smaller one may pass
PATIENCE_S = 2.0  # for how long the first in line may be passed, before a rank is kept for it
SILENT_S = 2.0  # a rank that leaves an offer unanswered for this long gets no more
BACKLOG_SAMPLE = 32


class Dispatcher:
    def __init__(self, footprint: Footprint, ranks: dict[int, RankView], queue: Queue, incarnation: int) -> None:
        self.outbox: list[tuple[int, ToRank]] = []
        self._footprint, self._ranks, self._queue = footprint, ranks, queue
        self._tickets = count(incarnation)
        self._leaders: dict[Key, Entry] = {}

    def run(self, now_s: float) -> None:
        ranks = [rank for rank in self._ranks.values() if now_s - next(iter(rank.offers.values()), now_s) < SILENT_S]
        offers: list[tuple[Entry, RankView, Offer]] = []
        passed, first = 0, True
        for order, entry in self._queue:
            if passed >= SCAN_DEPTH or not any(len(rank.offers) < rank.window for rank in ranks):
                break
            able = [
                rank for rank in ranks if rank.might_take(order, entry.request.demand) and self._may_go(entry, rank)
            ]
            if able:
                choice = choose(entry, able, self._footprint)
                if len(choice.rank.offers) < choice.rank.window and not self._follows(entry, choice):
                    offers.append((entry, choice.rank, self._offer(entry, choice, now_s)))
                    continue
            passed += not entry.started
            if entry.home is not None:
                self._free_to_move(entry, ranks)
                ranks = [rank for rank in ranks if rank.index != entry.home]
            elif not able:
                if first:
                    self._reserve(entry, now_s)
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

    def answered(self, entry: Entry, rank: RankView) -> None:
        del rank.offers[entry.handle]
        rank.offered_tokens -= len(entry.request.tokens)

    def unlead(self, entry: Entry) -> None:
        if entry.leads:
            del self._leaders[entry.leads]
            entry.leads = None

    def unreserve(self, entry: Entry) -> None:
        if entry.blocked_s is not None:
            entry.blocked_s = None
            for rank in self._ranks.values():
                if rank.reserved_for is entry:
                    rank.reserved_for = None

    def _may_go(self, entry: Entry, rank: RankView) -> bool:
        if entry.home is not None:
            return rank.index == entry.home or (entry.portable and self._is_refuge(entry, rank))
        return (
            entry.pinned in (None, rank.index) and entry.request.peak_tokens(self._footprint.layout) <= rank.max_tokens
        )

    def _is_refuge(self, entry: Entry, rank: RankView) -> bool:
        """Whether a suspended sequence may move to this rank.

        One that has run short itself since then would soon suspend it again, so new requests are the better use of it.
        """
        if entry.home is None or rank.node is not self._ranks[entry.home].node:
            return False
        calm = rank.ran_short_s < entry.waiting_since_s or not self._queue.has_new_entries()
        return calm and entry.request.peak_tokens(self._footprint.layout) <= rank.max_tokens

    def _follows(self, entry: Entry, choice: Choice) -> bool:
        """Whether to wait for a request that is computing much of the same new prefix."""
        new_keys = entry.request.keys[choice.cached_tokens // self._footprint.block_size :]
        if entry.started or entry.lease or entry.lease_s or self._leaders.keys().isdisjoint(new_keys):
            return False
        entry.wait = Wait("prefix")
        return True

    def _offer(self, entry: Entry, choice: Choice, now_s: float) -> Offer:
        request, rank = entry.request, choice.rank
        if not entry.started:
            entry.ticket = next(self._tickets)
            new_keys = request.keys[choice.cached_tokens // self._footprint.block_size :]
            # Others wait for all of its prompt, so they must share a good part of it: the first quarter.
            if new_keys and not entry.lease_s and (key := new_keys[len(new_keys) // 4]) not in self._leaders:
                self._leaders[key], entry.leads = entry, key
        rank.offers[entry.handle] = now_s
        rank.offered_tokens += len(request.tokens)
        expected = 0 if entry.skip_host or entry.lease_s else choice.cached_tokens
        return Offer(request, entry.ticket, expected, entry.started, entry.handle if entry.lease_s else entry.lease)

    def _reserve(self, entry: Entry, now_s: float) -> None:
        if entry.blocked_s is None:
            entry.blocked_s = now_s
        if now_s - entry.blocked_s < PATIENCE_S or any(rank.reserved_for is entry for rank in self._ranks.values()):
            return
        if ranks := [rank for rank in self._ranks.values() if self._may_go(entry, rank)]:
            min(ranks, key=lambda rank: rank.load).reserved_for = entry

    def _free_to_move(self, entry: Entry, ranks: list[RankView]) -> None:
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
