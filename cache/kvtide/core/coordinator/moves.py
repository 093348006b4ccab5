"""Which sequences move to another node, where to, and when: off a node that drains, or off one that has no room."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import islice, takewhile
from typing import TYPE_CHECKING

from kvtide.core.coordinator.cluster import SHORTLIST, NodeView, RankView
from kvtide.core.coordinator.move import MOVES, Move, piece_bytes
from kvtide.core.coordinator.outputs import CacheTask
from kvtide.core.coordinator.remote_fetch import fetch_s
from kvtide.core.coordinator.request_state import RESUMING, RequestState
from kvtide.core.protocol.rank import ReportProgress

if TYPE_CHECKING:
    from kvtide.core.coordinator.config import Shared
    from kvtide.core.coordinator.served_model import ServedModel

PLAN_S = 0.1  # between looks for sequences to move, unless a move has ended
MAX_MOVES = 32  # from one node at a time
MAX_MOVING_BYTES = 4 << 30  # likewise. The others keep running meanwhile, and do not pause for the network
TRANSIT_SHARE = 4  # this part of a host tier is left for the pieces on their way
MAX_FAILED_MOVES = 3  # after which a sequence stays where it is
SPARE_ROOM = 1.25  # times its size, that a sequence must find on another node to leave one that does not drain
LEAST_WAIT_S = 0.2  # for room on its own node, before that


class Moves:
    """The moves of one served model. A sequence keeps running on a draining node until another rank has room for it.

    That rank takes no new request meanwhile. Once half of the drain's time has passed, room in a host tier is enough.
    """

    def __init__(self, model: "ServedModel", shared: "Shared") -> None:
        self.open: dict[RequestState, Move] = {}
        self._model = model
        self._shared = shared
        self.plan_at_s = 0.0
        self._keeping: list[RankView] = []  # the ranks that have `kept_bytes`
        self._asked: dict[RankView, CacheTask] = {}  # for the lengths of its sequences
        self._answered: set[RankView] = set()  # at least once in this drain
        self._claimed = Counter[RankView]()  # bytes of a pool, for the sequences that resume there before the next one

    def poll(self, now_s: float) -> None:
        if self.open:
            self._advance(list(self.open.values()), now_s)
        if now_s >= self.plan_at_s:
            self.plan_at_s = now_s + PLAN_S
            self._plan(now_s)

    def _advance(self, moves: list[Move], now_s: float) -> None:
        for move in moves:
            if not move.advance(now_s):
                del self.open[move.entry]
                self.plan_at_s = now_s

    def _plan(self, now_s: float) -> None:
        while self._keeping:
            self._keeping.pop().kept_bytes = 0
        for move in self.open.values():
            self._keep(move.target, move.device_bytes)
        nodes = self._shared.cluster.nodes.values()
        if len(nodes) < 2:
            return
        if any(node.draining for node in nodes):
            self._empty_draining_nodes(now_s)
        else:
            self._asked.clear()
            self._answered.clear()
            self._relieve_full_nodes(now_s)

    def _empty_draining_nodes(self, now_s: float) -> None:
        """Start moves off the draining nodes. Suspended sequences go first, since they already wait. Then by ticket."""
        started = [entry for entry in self._model.entries.values() if entry.started and not entry.lease_ttl_s]
        targets = self._targets(self._model.ranks.all.values(), now_s)
        self._count_claims(started)
        self._ask_for_lengths()
        here = {rank.index for rank in self._answered}
        leaving = [entry for entry in started if entry.rank in here or entry.suspended_on in here]
        # Room only shrinks during a plan, so what has been found impossible is not tried again.
        busy: set[RankView] = set()  # that can send no more
        unplaced_bytes: dict[tuple[RankView, str, bool], int] = {}  # the least size of its kind that had to stay
        for entry in sorted(leaving, key=lambda entry: (entry.state == "running", entry.ticket)):
            if not (source := self._source_of(entry)) or source not in self._answered or source in busy:
                continue
            kind, size_bytes = (source, entry.state, entry.pause), self._size_bytes(entry)
            if size_bytes >= unplaced_bytes.get(kind, math.inf):
                continue
            peak_tokens = self._peak_tokens(entry)
            if not (fitting := [rank for rank in targets if peak_tokens <= rank.max_tokens]):
                continue
            if not self._can_send(source, fitting[0]):
                busy.add(source)
            elif not self._leave(entry, source, fitting, now_s) and len(fitting) == len(targets):
                unplaced_bytes[kind] = size_bytes

    def _ask_for_lengths(self) -> None:
        """Ask the draining ranks for their sequences' lengths, since generated tokens do not pass through here."""
        ranks = [rank for rank in self._model.ranks.all.values() if rank.node.draining and rank.is_hosted]
        self._asked = {rank: self._asked[rank] for rank in ranks if rank in self._asked}
        self._answered.intersection_update(ranks)
        for rank in ranks:
            if (task := self._asked.get(rank)) and task.waiting:
                continue
            if task:
                self._answered.add(rank)
            if rank.state.running or not task:
                self._asked[rank] = self._shared.cache_ops.ask(MOVES, ReportProgress(0), rank.index)

    def _leave(self, entry: RequestState, source: RankView, ranks: list[RankView], now_s: float) -> bool:
        """Begin a sequence's move, or keep a rank's room for it. Returns False if it can do neither."""
        size_bytes = self._size_bytes(entry)
        with_room = [rank for rank in ranks if self._room_bytes(rank) >= size_bytes]
        if with_room:
            target = min(with_room, key=lambda rank: (not self._can_hold(rank.node, size_bytes), self._load(rank)))
            self._begin(entry, source, target, now_s)
            return True
        can_wait = entry.state == "running" and now_s < source.node.hurry_at_s
        if not can_wait and (holding := [rank for rank in ranks if self._can_hold(rank.node, size_bytes)]):
            self._begin(entry, source, min(holding, key=self._load), now_s)
        elif not entry.pause and (still_open := [rank for rank in ranks if not rank.awaits_move]):
            self._keep(max(still_open, key=self._room_bytes), math.inf)
        else:
            return False
        return True

    def _relieve_full_nodes(self, now_s: float) -> None:
        """Move a suspended sequence once it has waited for as long as that would take, if another node has room."""
        queue = self._model.queue
        resuming = [entry for _, entry in islice(takewhile(lambda item: item[1].resumes_first, queue), MAX_MOVES)]
        if not resuming:
            return
        self._count_claims(resuming)
        ranks = self._model.ranks
        candidates = self._targets(ranks.shortlist(now_s) if len(ranks) > SHORTLIST else ranks.all.values(), now_s)
        for entry in resuming:
            if not (source := self._source_of(entry)) or entry.scheduling.failed_moves:
                continue
            size_bytes, since_s = self._size_bytes(entry), entry.timing.waiting_since_s
            targets = [
                rank
                for rank in candidates
                if not (rank.decline or rank.state.suspended)
                and self._room_bytes(rank) >= SPARE_ROOM * size_bytes
                and self._peak_tokens(entry) <= rank.max_tokens
                # One that has run short since would soon suspend it again, so new requests go first there.
                and (rank.ran_short_s < since_s or not queue.has_new_entries())
            ]
            if not targets or any(rank.node is source.node for rank in targets):
                continue
            target = min(targets, key=self._load)
            waited_s = now_s - max(since_s, entry.scheduling.moved_s)
            if waited_s >= LEAST_WAIT_S + fetch_s(target.node, size_bytes) and self._can_send(source, target):
                self._begin(entry, source, target, now_s)

    def _begin(self, entry: RequestState, source: RankView, target: RankView, now_s: float) -> None:
        size_bytes = self._size_bytes(entry)
        to_device = not self._can_hold(target.node, size_bytes)
        move = self.open[entry] = Move(entry, source, target, size_bytes, to_device, self._model, self._shared)
        entry.scheduling.moved_s = now_s
        self._keep(target, move.device_bytes)
        self._claimed[target] += move.device_bytes
        self._advance([move], now_s)

    def _keep(self, rank: RankView, size_bytes: float) -> None:
        """Keep this much of a rank's room from new requests, until the next plan."""
        rank.kept_bytes += size_bytes
        self._keeping.append(rank)

    def _source_of(self, entry: RequestState) -> RankView | None:
        """Return the rank that has a sequence's KV, if the sequence may begin to move now."""
        if entry in self.open or entry.state == "offered" or entry.is_suspect:
            return None
        index = entry.rank if entry.state == "running" else entry.suspended_on
        if index is None or entry.scheduling.failed_moves >= MAX_FAILED_MOVES:
            return None
        rank = self._model.ranks.all[index]
        return rank if _has_host_tier(rank) else None

    def _targets(self, ranks: Iterable[RankView], now_s: float) -> list[RankView]:
        return [rank for rank in ranks if _has_host_tier(rank) and not rank.node.draining and rank.takes_offers(now_s)]

    def _can_send(self, source: RankView, target: RankView) -> bool:
        """Whether the source's node can take on one more move."""
        sizes = [move.size_bytes for move in self.open.values() if move.source.node is source.node]
        most_bytes = piece_bytes(source, target)
        in_transit_bytes = sum(min(size_bytes, most_bytes) for size_bytes in sizes)
        smaller_bytes = min(source.node.state.host.total, target.node.state.host.total)
        has_room = TRANSIT_SHARE * in_transit_bytes < smaller_bytes
        return has_room and len(sizes) < MAX_MOVES and sum(sizes) < MAX_MOVING_BYTES

    def _can_hold(self, node: NodeView, size_bytes: int) -> bool:
        """Whether a node's host tier can hold a sequence, beside those that it holds and those on their way."""
        coming = (move.size_bytes for move in self.open.values() if move.target.node is node and not move.to_device)
        usable_bytes = node.state.grant_bytes * len(node.ranks)  # less than the total, if pages differ in size
        return node.state.host.held + sum(coming) + size_bytes <= usable_bytes - usable_bytes // TRANSIT_SHARE

    def _count_claims(self, entries: list[RequestState]) -> None:
        self._claimed.clear()
        for move in self.open.values():
            self._claimed[move.target] += move.device_bytes
        for entry in entries:
            if entry.suspended_on is not None and not entry.pause and entry not in self.open:
                self._claimed[self._model.ranks.all[entry.suspended_on]] += self._size_bytes(entry)

    def _room_bytes(self, rank: RankView) -> float:
        """Return a pool's room for one more sequence. There is none while the rank has declined to resume one."""
        if rank.decline and rank.state.suspended and rank.decline.order[0] == RESUMING:
            return -math.inf
        return rank.state.room_bytes - self._claimed[rank]

    def _load(self, rank: RankView) -> int:
        return rank.load + rank.footprint.layout.tokens_in(self._claimed[rank])

    def _peak_tokens(self, entry: RequestState) -> int:
        return entry.request.peak_tokens(self._model.footprint.layout)

    def _size_bytes(self, entry: RequestState) -> int:
        """Return a sequence's size as last reported."""
        request = entry.request
        tokens = len(request.tokens) + entry.generated - request.generated
        return self._model.footprint.sequence_bytes(min(tokens, self._peak_tokens(entry)))


def _has_host_tier(rank: RankView) -> bool:
    return rank.is_hosted and rank.state.grant_bytes > 0 and rank.node.state.host.total > 0
