"""Late binding: going through the queue, and offering each request to a rank that might start it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, repeat

import numpy as np

from kvtide.core.coordinator.cluster import SHORTLIST, Cluster, NodeView, RanksByLoad, RankView
from kvtide.core.coordinator.hit_stats import HitStats
from kvtide.core.coordinator.outputs import Messages
from kvtide.core.coordinator.placement import Choice, Option, PlacementPolicy
from kvtide.core.coordinator.prefix_directory import Match
from kvtide.core.coordinator.queue import Queue
from kvtide.core.coordinator.remote_fetch import RemoteFetcher
from kvtide.core.coordinator.request_state import Order, RequestState
from kvtide.core.coordinator.stalls import StallBreaker
from kvtide.core.pages.arrays import NO_INTS
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.epochs import Epochs
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import Backlog, Flush, Offer, Offload
from kvtide.core.protocol.request import WaitReason

SCAN_DEPTH = 64  # how many unplaced requests a smaller one may pass
MAX_VISITED = 512  # requests that a scan goes past for any reason, except in a review
PREFIX_WAIT_S = 2.0  # for how long a request may wait for the rank that has its prefix, while another is free
REVIEW_S = 0.5  # between the scans that consider every rank and request, and look for stalls
BACKLOG_SAMPLE = 32
NO_BACKLOG = Backlog(0, NO_INTS, NO_INTS, NO_INTS)
STAGE_AHEAD = 8  # requests at the head of the queue whose prefixes are staged before a rank has room


@dataclass(slots=True)
class Scan:
    """One pass over the queue. A request that cannot start closes ranks to the requests behind it."""

    now_s: float
    every_rank: bool  # or only a shortlist
    is_review: bool = False  # then it goes through the whole queue
    ranks: list[RankView] = field(default_factory=list)  # that are still open
    ranks_changed: bool = False  # so they are listed again, if there is another request
    messages: Messages = field(default_factory=list)
    offers: list[tuple[RequestState, Offer]] = field(default_factory=list)
    resuming: dict[RankView, RequestState] = field(default_factory=dict)  # the suspended sequence that each waits for
    blocked: Order | None = None  # of the latest request that every rank had declined
    staged_bytes: dict[str, int] = field(default_factory=dict)  # by node, for the requests that it has gone past
    largest_tokens: int = 0  # no request that is larger can be placed
    unplaced: int = 0  # new requests that were not placed
    unplaced_demand: float = math.inf  # the smallest `Request.demand` among them
    smaller_tokens: int = 0  # the capacity of the largest rank that is too small for them
    max_tokens: float = math.inf  # larger ranks are closed
    ran_short_s: float = -math.inf  # no open rank takes over a sequence that was suspended before then

    def is_open(self, rank: RankView) -> bool:
        if rank.max_tokens > self.max_tokens or rank in self.resuming or not rank.takes_offers(self.now_s):
            return False
        # Behind a blocked request, skip the ranks that have declined for some other reason than size.
        decline = rank.decline
        return not (self.blocked and decline and not decline.demand and self.blocked >= decline.order)


@dataclass(eq=False)
class Dispatcher:
    _footprint: Footprint
    _cluster: Cluster
    _ranks: RanksByLoad
    _queue: Queue
    _stalls: StallBreaker
    _hit_stats: HitStats
    _epochs: Epochs
    _placement: PlacementPolicy
    _tickets: Iterator[int]
    _expert_parallel: bool
    _fetcher: RemoteFetcher

    def __post_init__(self) -> None:
        self._review_at_s = 0.0
        self._computing: dict[Key, RequestState] = {}  # new prefixes that are being prefilled, by one of their keys

    def run(self, now_s: float) -> Messages:
        """Offer what can be offered. With many ranks, only the occasional review looks at all of them."""
        review = now_s >= self._review_at_s
        if review:
            self._review_at_s = now_s + REVIEW_S
            self._ranks.changed_all()
            self._stalls.forget_old_declines(now_s)
            for entry in list(self._computing.values()):
                if entry.rank is None or not self._ranks.all[entry.rank].takes_offers(now_s):
                    self.stopped_computing(entry)
        scan = self._scan(Scan(now_s, not self._ranks.are_many, review))
        if review and self._ranks.are_many and self._queue.offerable:
            scan = self._scan(Scan(now_s, every_rank=True, is_review=True, messages=scan.messages))
        if self._queue.offerable and self._fetcher.has_sources:
            self._stage_ahead(scan)
        if review:
            scan.messages += self._stalls.check(scan.resuming, now_s)
        return scan.messages

    def stopped_computing(self, entry: RequestState) -> None:
        """Let the requests that wait for this one's prefix go on."""
        if entry.scheduling.computes_key:
            del self._computing[entry.scheduling.computes_key]
            entry.scheduling.computes_key = None

    def _scan(self, scan: Scan) -> Scan:
        self._list_open_ranks(scan)
        scan.largest_tokens = max([rank.max_tokens for rank in scan.ranks], default=0)
        for visited, (order, entry) in enumerate(self._queue.scan()):
            if visited >= MAX_VISITED + len(scan.offers) and not scan.is_review:
                break
            notes = entry.scheduling
            is_staging = entry.hit.staged and self._fetcher.is_staging(entry, scan.now_s)
            if not (notes.moving or is_staging or notes.awaits_key in self._computing):
                self._visit(scan, order, entry)
                if not scan.ranks:
                    break
            if entry.hit.staged:
                self._count_staged(scan, entry)
        if scan.offers:
            self._send_offers(scan)
        return scan

    def _visit(self, scan: Scan, order: Order, entry: RequestState) -> None:
        """Bring the open ranks up to date, and try to place the request unless that is sure to fail."""
        if entry.wait and entry.wait.cause in ("prefix", "staging"):  # that has come, or is no longer awaited
            entry.waits_for(None, scan.now_s)
        if scan.unplaced >= SCAN_DEPTH:  # only ranks that are too small for those requests stay open
            scan.max_tokens = scan.largest_tokens = scan.smaller_tokens
            scan.unplaced = scan.smaller_tokens = 0
            scan.unplaced_demand = math.inf
            scan.ranks_changed = True
        if scan.ranks_changed:
            self._list_open_ranks(scan)
        if entry.suspension and self._waits_for_its_rank(scan, entry, entry.suspension.rank):
            return
        peak_tokens = entry.request.peak_tokens(self._footprint.layout)
        if not scan.ranks or peak_tokens > scan.largest_tokens:
            return
        if self._stalls.passed and self._stalls.is_like_passed(entry):
            return
        hopeless = entry.request.demand >= scan.unplaced_demand and peak_tokens > scan.smaller_tokens
        if hopeless and entry not in self._stalls.passed:
            scan.unplaced += 1
        else:
            self._place(scan, order, entry, peak_tokens)

    def _list_open_ranks(self, scan: Scan) -> None:
        ranks = self._ranks.all.values() if scan.every_rank else self._ranks.shortlist(scan.now_s)
        scan.ranks = list(filter(scan.is_open, ranks))
        scan.ranks_changed = False
        if scan.resuming and scan.every_rank and self._queue.has_new_entries():
            scan.ran_short_s = min([rank.ran_short_s for rank in scan.ranks], default=math.inf)

    def _waits_for_its_rank(self, scan: Scan, entry: RequestState, index: int) -> bool:
        """Whether a suspended sequence is behind another for its own rank, and `_can_migrate_to` no open one.

        Under memory pressure that is true of most of the queue, so it is decided without a look at each rank.
        """
        return entry.timing.waiting_since_s <= scan.ran_short_s and self._ranks.all[index] in scan.resuming

    def _place(self, scan: Scan, order: Order, entry: RequestState, peak_tokens: int) -> None:
        """Offer a request, or have it wait, and then keep later requests from taking what it waits for."""
        if entry.stale:
            entry.refresh_keys(self._epochs)
        matches: dict[Key | None, Match] = {}
        ranks = scan.ranks if scan.every_rank else self._shortlist_for(scan, entry, matches)
        # Of the `eligible` ranks, the `busy` have declined a request like this one, and the `able` have not.
        eligible = [rank for rank in ranks if self._may_go(entry, rank, peak_tokens)]
        able = self._stalls.able_ranks(entry, order, eligible, scan.now_s)
        if any(map(self._can_take_offer, able, repeat(entry))):
            has_busy = len(able) < len(eligible) and not entry.started
            busy = [rank for rank in eligible if rank not in able] if has_busy else []
            if self._try_offer(scan, entry, able, busy, matches):
                return
        elif entry in self._stalls.passed or not (eligible or entry.resumes_first):
            return
        elif not (entry.started or entry.is_suspect) and entry.pinned_rank is None and _all_read(ranks, entry):
            scan.unplaced_demand = min(scan.unplaced_demand, entry.request.demand)
            scan.smaller_tokens = max((rank.max_tokens for rank in ranks if rank.max_tokens < peak_tokens), default=0)

        if not entry.resumes_first and entry.scheduling.awaits_key not in self._computing:
            scan.unplaced += 1
        self._flush_if_useful(scan, entry, ranks)
        if entry.suspended_on is not None and entry.resumes_first:
            its_rank = self._ranks.all[entry.suspended_on]
            if its_rank not in scan.resuming:
                scan.resuming[its_rank] = entry
                scan.ranks_changed = True
        elif eligible and not able:
            if scan.blocked is None and not self._would_overtake_offer(entry):
                self._stalls.reserve(entry, eligible, scan.now_s)
            scan.blocked = order
            scan.ranks_changed = True

    def _would_overtake_offer(self, entry: RequestState) -> bool:
        """Whether this is a preempted stream that would reserve a rank ahead of a new request that is on offer."""
        if entry.requeued_s is None or entry.scheduling.blocked_s is not None:
            return False
        return any(rank.new_offers for rank in self._ranks.all.values())

    def _shortlist_for(self, scan: Scan, entry: RequestState, matches: dict[Key | None, Match]) -> list[RankView]:
        """Return the least loaded ranks, those that the request is tied to, and those with its longest hits."""
        tied = entry.suspended_on, entry.pinned_rank, self._stalls.reserved_rank(entry)
        ranks = [self._ranks.all[index] for index in tied if index in self._ranks.all]
        if entry.suspension:
            ranks += self._ranks.all[entry.suspension.rank].node.ranks[:SHORTLIST]
        else:
            for sample in {rank.model_key: rank for rank in scan.ranks}.values():
                for owner in self._cluster.longest_hits(self._match(entry, sample, matches), entry.handle):
                    near = owner.ranks if isinstance(owner, NodeView) else [owner]
                    near = list(islice((rank for rank in near if rank.model_key == sample.model_key), SHORTLIST))
                    ranks += sorted(near, key=lambda rank: (bool(rank.decline), rank.load))[:1]
        extra = [rank for rank in ranks if rank.index in self._ranks.all and scan.is_open(rank)]
        return list(dict.fromkeys(scan.ranks + extra)) if extra else scan.ranks

    def _match(self, entry: RequestState, rank: RankView, matches: dict[Key | None, Match]) -> Match:
        """Return where the request's blocks are, with the keys that they have in this rank's version of the model."""
        if rank.model_key not in matches:
            footprint = rank.footprint
            request = entry.with_weights(rank.model_key, self._epochs, footprint.block_size)
            matches[rank.model_key] = self._cluster.directory.match(Prefix.of(request, footprint), footprint)
        return matches[rank.model_key]

    def _options(self, entry: RequestState, ranks: list[RankView], matches: dict[Key | None, Match]) -> list[Option]:
        if computed := entry.request.computed:
            return [
                Option(rank, computed if rank.index == entry.suspended_on else 0, computed, computed) for rank in ranks
            ]
        return [
            Option(rank, *rank.cached_tokens(matches.get(rank.model_key) or self._match(entry, rank, matches)))
            for rank in ranks
        ]

    def _choose(
        self, entry: RequestState, able: list[RankView], busy: list[RankView], matches: dict[Key | None, Match]
    ) -> tuple[Choice, int]:
        """Return the placement policy's choice, and the most tokens that any of these ranks has in memory."""
        options = self._options(entry, able + busy, matches)
        if self._ranks.are_many:
            mean_load = self._ranks.total_load / len(self._ranks)
        else:
            mean_load = sum([option.rank.load for option in options]) / len(options)
        choice = self._placement(entry.request, options[: len(able)], options[len(able) :], mean_load)
        entry.rekey_for(choice.best.rank.model_key, self._epochs, choice.best.rank.footprint.block_size)
        return choice, max([option.memory_tokens for option in options])

    def _try_offer(
        self,
        scan: Scan,
        entry: RequestState,
        able: list[RankView],
        busy: list[RankView],
        matches: dict[Key | None, Match],
    ) -> bool:
        """Offer the request to its best rank, or begin to stage its prefix there. Returns False if it does neither."""
        choice, best_tokens = self._choose(entry, able, busy, matches)
        option = choice.best
        if not self._can_take_offer(option.rank, entry):
            return False
        if choice.awaited and self._awaits_rank(scan, entry, choice.awaited, option.rank):
            return False
        if self._computing and self._awaits_prefix(entry, option, scan.now_s):
            return False
        if self._fetcher.has_sources and self._stage(scan, entry, option.rank, matches):
            scan.unplaced += 1
            return True
        # Count it as blocked from now. Ranks with slow steps may never all have declined it at the same time.
        if scan.blocked is None and not scan.offers and (busy or entry.started) and _was_declined(entry):
            self._stalls.blocked(entry, scan.now_s)
        scan.offers.append((entry, self._offer(entry, option, best_tokens, scan.now_s)))
        scan.ranks_changed |= not scan.every_rank
        return True

    def _offer(self, entry: RequestState, option: Option, best_tokens: int, now_s: float) -> Offer:
        rank, passed = option.rank, entry in self._stalls.passed
        entry.scheduling.offered_as_passed = passed
        # A rank predicts an answer's length from its ticket, so repeated offers must not each draw a new one.
        keeps_ticket = entry.resumes_first or (entry.ticket and passed)
        entry.offered(rank.index, entry.ticket if keeps_ticket else next(self._tickets), best_tokens, now_s)
        rank.offered(entry, now_s)
        self._ranks.changed(rank)
        if not (entry.started or entry.lease_ttl_s):
            if entry.hit.access is None:
                self._hit_stats.begin(entry, now_s)
            # Others wait for all of its prompt, so they must share a good part of it: the first quarter.
            new_keys = self._new_keys(entry, option)
            if new_keys and self._computing.setdefault(key := new_keys[len(new_keys) // 4], entry) is entry:
                entry.scheduling.computes_key = key
        skips_host = entry.lease_ttl_s or (entry.suspension and entry.suspension.kv_dropped)
        request = entry.request
        if bonus := entry.scheduling.least_bonus:
            request = request._replace(eviction_bonus=request.eviction_bonus.at_least(bonus))
        return Offer(
            request,
            entry.ticket,
            expected_tokens=0 if skips_host else option.memory_tokens,
            started=entry.resumes_first,
            lease=entry.handle if entry.lease_ttl_s else entry.lease,
            passed=passed,
            suspect=entry.is_suspect,
            estimate=(option.device_tokens, option.memory_tokens - option.device_tokens),
            lease_tag=entry.lease_tag,
            sequences=entry.sequences,
        )

    def _send_offers(self, scan: Scan) -> None:
        """Take the offered requests out of the queue. A rank that is offered a new one is first told the backlog."""
        if ranks := {entry.rank or 0 for entry, _ in scan.offers if not entry.started}:
            backlog = self._backlog()
            scan.messages += [(index, backlog) for index in sorted(ranks)]
        for entry, offer in scan.offers:
            self._queue.remove(entry)
            scan.messages.append((entry.rank or 0, offer))

    def _backlog(self) -> Backlog:
        if self._queue.offerable <= len(self._ranks):
            return NO_BACKLOG
        sample = [entry.request for entry in self._queue.new_entries(BACKLOG_SAMPLE)]
        columns = np.array([(len(request.tokens), request.left, not request.stop_tokens) for request in sample]).T
        return Backlog(self._queue.offerable / len(self._ranks), *columns)

    def _stage(self, scan: Scan, entry: RequestState, rank: RankView, matches: dict[Key | None, Match]) -> bool:
        """Returns whether the request must wait for its prefix to be staged."""
        match = self._match(entry, rank, matches)
        stages = self._fetcher.begin(entry, rank, match, scan.staged_bytes.get(rank.node.name, 0), scan.now_s)
        scan.messages += [(rank.node.name, stage) for stage in stages or ()]
        return stages is not None

    def _stage_ahead(self, scan: Scan) -> None:
        scan.staged_bytes.clear()
        for entry in self._queue.new_entries(STAGE_AHEAD):
            if not (entry.scheduling.staged_ahead or entry.hit.staged or entry.stale):
                matches: dict[Key | None, Match] = {}
                peak_tokens = entry.request.peak_tokens(self._footprint.layout)
                ranks = self._ranks.shortlist(scan.now_s) if self._ranks.are_many else self._ranks.all.values()
                if eligible := [rank for rank in ranks if self._may_go(entry, rank, peak_tokens)]:
                    rank = self._choose(entry, eligible, [], matches)[0].best.rank
                    if self._stage(scan, entry, rank, matches) and not entry.hit.staged:
                        return  # the node can take no more now
                entry.scheduling.staged_ahead = True
            self._count_staged(scan, entry)

    def _count_staged(self, scan: Scan, entry: RequestState) -> None:
        if entry.hit.staged and not entry.started:
            staged = entry.hit.staged[-1]
            size_bytes = self._footprint.sequence_bytes(staged.with_peer_tokens)
            scan.staged_bytes[staged.node] = scan.staged_bytes.get(staged.node, 0) + size_bytes

    def _can_take_offer(self, rank: RankView, entry: RequestState) -> bool:
        """Whether to add to the rank's unanswered offers. A resume costs a look-up, so it must be likely to fit."""
        if entry.lease is None and len(rank.offers) >= rank.window:
            return False
        if not (entry.started and rank.offers):
            return True
        return self._footprint.sequence_bytes(rank.offered_tokens + len(entry.request.tokens)) <= rank.state.room_bytes

    def _may_go(self, entry: RequestState, rank: RankView, peak_tokens: int) -> bool:
        if entry.losses and entry.is_suspect and self._would_share_blame(rank):
            return False
        if suspension := entry.suspension:
            return rank.index == suspension.rank or (suspension.portable and self._can_migrate_to(entry, rank))
        if entry.pinned_rank is not None:
            return entry.pinned_rank == rank.index and peak_tokens <= rank.max_tokens
        if rank.kept_bytes and not rank.has_room_beside_moves(len(entry.request.tokens)):
            return False
        return not rank.node.draining and peak_tokens <= rank.max_tokens and rank.reads(entry)

    def _would_share_blame(self, rank: RankView) -> bool:
        """Whether a suspect runs on this rank, or on one that is lost with it."""
        return any(other.has_suspect for other in (self._ranks.all.values() if self._expert_parallel else [rank]))

    def _can_migrate_to(self, entry: RequestState, rank: RankView) -> bool:
        """Whether a suspended sequence may resume on this rank.

        A rank that has run short since the suspension would soon suspend it again, so new requests go first there.
        """
        if entry.suspended_on is None or rank.node is not self._ranks.all[entry.suspended_on].node:
            return False
        has_room = rank.ran_short_s < entry.timing.waiting_since_s or not self._queue.has_new_entries()
        return has_room and entry.request.peak_tokens(self._footprint.layout) <= rank.max_tokens

    def _flush_if_useful(self, scan: Scan, entry: RequestState, ranks: list[RankView]) -> None:
        """Have a suspended sequence's last pages written out, if another rank of its node has room for it."""
        if not (suspension := entry.suspension) or suspension.portable or suspension.flushing:
            return
        for rank in ranks:
            if rank.index == suspension.rank or rank.decline or rank.state.suspended:
                continue
            needed_bytes = self._footprint.sequence_bytes(len(entry.request.tokens))
            if self._can_migrate_to(entry, rank) and rank.state.room_bytes >= 1.25 * needed_bytes:
                entry.flush_sent()
                scan.messages.append((suspension.rank, Flush(entry.handle)))
                return

    def _awaits_rank(self, scan: Scan, entry: RequestState, awaited: Option, free_rank: RankView) -> bool:
        """Whether to wait for a rank that has its prefix: to find room, or to copy it to a host tier that both use."""
        rank = awaited.rank
        if entry.scheduling.awaits_rank_s is None:
            entry.scheduling.awaits_rank_s = scan.now_s
            if rank.is_hosted and rank.state.grant_bytes and rank.node is free_rank.node:
                keys = entry.request.keys[: awaited.memory_tokens // self._footprint.block_size]
                scan.messages.append((rank.index, Offload(entry.handle, keys, copy=True)))
        entry.waits_for(rank.decline.wait if rank.decline else None, scan.now_s)
        return scan.now_s - entry.scheduling.awaits_rank_s < PREFIX_WAIT_S

    def _awaits_prefix(self, entry: RequestState, option: Option, now_s: float) -> bool:
        """Whether to wait for a request that is computing much of the same new prefix."""
        if entry.started or entry.lease or entry.lease_ttl_s:
            return False
        entry.scheduling.awaits_key = next(filter(self._computing.__contains__, self._new_keys(entry, option)), None)
        if entry.scheduling.awaits_key:
            entry.waits_for(WaitReason("prefix"), now_s)
        return bool(entry.scheduling.awaits_key)

    def _new_keys(self, entry: RequestState, option: Option) -> list[Key]:
        """Return the blocks that it would compute and another could hit. The block of its last token is never hit."""
        size = self._footprint.block_size
        return entry.request.keys[option.memory_tokens // size : (len(entry.request.tokens) - 1) // size]


def _all_read(ranks: list[RankView], entry: RequestState) -> bool:
    return all(rank.reads(entry) for rank in ranks)


def _was_declined(entry: RequestState) -> bool:
    return not entry.resumes_first and entry.wait is not None and entry.wait.cause in ("batch", "device", "projection")
