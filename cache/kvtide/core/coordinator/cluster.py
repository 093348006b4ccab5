"""What the coordinator knows of the nodes and the ranks."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from kvtide.core.config import spare_bytes
from kvtide.core.coordinator.prefix_directory import Match, PrefixDirectory, Tiers, each_tier
from kvtide.core.coordinator.request_state import Order, RequestState
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import NO_KEY_STATE, HostState, KeyState
from kvtide.core.protocol.rank import RankState
from kvtide.core.protocol.request import WaitReason
from kvtide.layout.groups import Layout

MAX_WINDOW = 64
SMALLER = 0.75  # a request this much smaller than one that was declined is worth an offer
OFFER_TIMEOUT_S = 2.0  # a rank that leaves an offer unanswered for this long gets no more
SHORTLIST = 8  # placement scores this many of the least loaded ranks, and as many of those with the longest hits


@dataclass(eq=False)
class NodeView:
    name: str
    host_tier: Tiers
    disk_tier: Tiers
    incarnation: int = 0  # of its host tier; 0 while there is none
    state: HostState = field(default_factory=HostState)
    holder: str = ""  # the id of what stores its KeyState: its disk, or without one its process
    key_state: KeyState = NO_KEY_STATE  # as the host tier had it when it connected
    address: Any = None  # where other host tiers reach it
    pid: int = 0
    ranks: "list[RankView]" = field(default_factory=list)
    stages: dict[int, float] = field(default_factory=dict)  # unanswered, oldest first: when each was sent
    draining: bool = False  # it gets no new requests
    hurry_at_s: float = math.inf  # when half of its drain's time has passed
    drained_by_s: float = math.inf  # when its processes are stopped, whatever they still have

    def host_changed(self, incarnation: int, holder: str, key_state: KeyState, address: object, pid: int) -> None:
        self.incarnation = incarnation
        self.holder = holder
        self.key_state = key_state
        self.address = address
        self.pid = pid
        self.stages = {}


class Decline(NamedTuple):
    """What a rank has declined since it last said Ready: the earliest order, and the smallest demand."""

    order: Order
    demand: float  # a `Request.demand`, or 0 if the cause was not the size
    wait: WaitReason


@dataclass(slots=True, eq=False)
class RankView:
    index: int
    incarnation: int
    node: NodeView
    footprint: Footprint
    max_tokens: int
    tier: Tiers = 0
    model_key: Key | None = None  # of its weights, if they can change while it runs
    served_name: str = ""
    tokenizer: bytes = b""  # a digest of its vocabulary, if its engine has one
    address: str = ""  # where a frontend calls it. A hosted rank is called through the coordinator
    dp_rank: int = 0  # at that address
    engine_gone: bool = False  # it has hung up on a host tier that still runs, and has not come back
    pid: int = 0
    state: RankState = field(default_factory=RankState)
    offers: dict[int, float] = field(default_factory=dict)  # unanswered, oldest first: when each was made
    offered_tokens: int = 0
    new_offers: int = 0  # of requests that have not started
    window: int = 8  # the most unanswered offers: it grows with each acceptance, and halves when one is declined
    decline: Decline | None = None
    ran_short_s: float = -math.inf  # when it last suspended a sequence for want of room
    reserved_for: RequestState | None = None  # no request that is later than this one is offered here
    kept_bytes: float = 0  # of its room, for sequences of other nodes. Infinite while one of them waits for room
    suspect: RequestState | None = None  # the last suspect request that it was offered

    @property
    def load(self) -> int:
        return self.state.context_tokens + self.offered_tokens

    @property
    def is_hosted(self) -> bool:
        """Whether kvtide owns its pool. Only an engine behind a connector has weights that can change."""
        return self.model_key is None

    @property
    def has_suspect(self) -> bool:
        return self.suspect is not None and self.suspect.rank == self.index and self.suspect.is_suspect

    def cached_tokens(self, match: Match) -> tuple[int, int, int]:
        """Return its hit from the device alone, with the host tier, and with the disk too."""
        memory = self.tier | self.node.host_tier
        with_disk = memory | self.node.disk_tier
        if not with_disk & match.present:
            return 0, 0, 0
        return match.tokens(self.tier), match.tokens(memory), match.tokens(with_disk)

    def reads(self, entry: RequestState) -> bool:
        """Whether the caller accepts this rank: it is not avoided, and it has the tokenizer of the request."""
        if self.address in entry.avoided:
            return False
        return entry.tokenizer == self.tokenizer or not (entry.tokenizer and self.tokenizer)

    @property
    def awaits_move(self) -> bool:
        return self.kept_bytes == math.inf

    def has_room_beside_moves(self, tokens: int) -> bool:
        return self.footprint.sequence_bytes(self.offered_tokens + tokens) <= self.state.room_bytes - self.kept_bytes

    def takes_offers(self, now_s: float) -> bool:
        if self.state.unavailable:
            return False
        return not self.offers or now_s - next(iter(self.offers.values())) < OFFER_TIMEOUT_S

    def might_take(self, order: Order, demand: int) -> bool:
        if self.reserved_for and order > self.reserved_for.order:
            return False
        return self.decline is None or order < self.decline.order or demand < self.decline.demand * SMALLER

    def offered(self, entry: RequestState, now_s: float) -> None:
        self.offers[entry.handle] = now_s
        self.offered_tokens += len(entry.request.tokens)
        if not entry.started:
            self.new_offers += 1
        if entry.losses and entry.is_suspect:
            self.suspect = entry

    def answered(self, entry: RequestState) -> None:
        del self.offers[entry.handle]
        self.offered_tokens -= len(entry.request.tokens)
        if not entry.started:
            self.new_offers -= 1

    def accepted(self) -> None:
        if self.window < MAX_WINDOW:
            self.window += 1

    def declined(self, order: Order, demand: int, wait: WaitReason) -> None:
        new = Decline(order, demand if wait.cause in ("device", "projection") else 0, wait)
        if old := self.decline:
            self.decline = min(old, new)._replace(demand=min(old.demand, new.demand))
        else:
            self.decline = new
            self.window = max(2, self.window // 2)


class Cluster:
    """The nodes and ranks of all served models, and the one directory of their keys."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeView] = {}
        self.ranks: dict[int, RankView] = {}
        self.directory = PrefixDirectory()
        self.has_one_layout = True  # so far. Only then does the number of keys in a tier say how full it is
        self.store_tier: Tiers = 0  # it has no owner
        self._owners: dict[Tiers, RankView | NodeView] = {}

    def node(self, name: str) -> NodeView:
        if name not in self.nodes:
            self.nodes[name] = NodeView(name, 0, 0)
            self.forget_keys(self.nodes[name])
        return self.nodes[name]

    def add_rank(self, rank: RankView) -> None:
        self.ranks[rank.index] = rank
        rank.node.ranks.append(rank)
        self.forget_keys(rank)

    def remove_rank(self, rank: RankView) -> None:
        del self.ranks[rank.index]
        rank.node.ranks.remove(rank)
        self._remove_tier(rank.tier)

    def remove_node(self, name: str) -> None:
        if node := self.nodes.pop(name, None):
            self._remove_tier(node.host_tier)
            self._remove_tier(node.disk_tier)

    def forget_keys(self, owner: RankView | NodeView) -> None:
        """Give it empty tiers in the directory, for a process that is about to list all its keys."""
        if isinstance(owner, RankView):
            owner.tier = self._replace_tier(owner.tier, owner)
        else:
            owner.host_tier = self._replace_tier(owner.host_tier, owner)
            owner.disk_tier = self._replace_tier(owner.disk_tier, owner)

    def forget_store_keys(self) -> None:
        if self.store_tier:
            self.directory.remove_tier(self.store_tier)
        self.store_tier = self.directory.add_tier()

    def owners(self, tiers: Tiers, start: int = 0) -> Iterator[tuple[Tiers, RankView | NodeView]]:
        return ((tier, self._owners[tier]) for tier in each_tier(tiers, start) if tier in self._owners)

    def longest_hits(self, match: Match, seed: int) -> list[RankView | NodeView]:
        """Return a few of the ranks and nodes that have the most of a prefix. `seed` chooses among equals."""
        found: dict[RankView | NodeView, None] = {}
        for tiers in islice(match.deepest_first(), SHORTLIST):
            for _, owner in self.owners(tiers, seed % (tiers.bit_length() or 1)):
                found[owner] = None
                if len(found) == SHORTLIST:
                    return list(found)
        return list(found)

    def cache_blocks(self, layout: Layout, ranks: Iterable[RankView]) -> int:
        """Return how many blocks these ranks and all host tiers hold."""
        return pool_blocks(ranks, layout.cached_block_bytes) + self.host_blocks(layout, layout.cached_block_bytes)

    def host_blocks(self, layout: Layout, block_bytes: int) -> int:
        """Return how many blocks all host tiers hold. A tier that compresses has more blocks than its bytes say."""
        if not self.has_one_layout:
            return sum(node.state.host.total for node in self.nodes.values()) // block_bytes
        groups = _keys_per_block(layout)
        return sum(
            max(node.state.host.total // block_bytes, self.directory.sizes[node.host_tier] // groups)
            for node in self.nodes.values()
        )

    def occupied_blocks(self, layout: Layout, ranks: Iterable[RankView], host_share: float = 1.0) -> int:
        """Return how many of `cache_blocks` cannot cache a block now.

        They are held, kept free, second copies, or in the part of the host tiers that other models have.
        """
        hosts = [node.state.host for node in self.nodes.values()]
        occupied_bytes = int(sum(host_share * host.held + (1 - host_share) * host.total for host in hosts))
        rank_keys = 0
        for rank in ranks:
            device = rank.state.device
            occupied_bytes += device.held + device.in_flight + spare_bytes(device.total, rank.state.grant_bytes)
            rank_keys += self.directory.sizes[rank.tier]
        # Keys that only a disk or the store has hide some copies, so this errs on the low side.
        disk_keys = sum(self.directory.sizes[node.disk_tier] for node in self.nodes.values())
        disk_keys += self.directory.sizes.get(self.store_tier, 0)
        copies = max(0, sum(self.directory.sizes.values()) - disk_keys - self.directory.distinct_keys)
        if host_share < 1 or not self.has_one_layout:  # the rest are other models'
            copies = min(copies, rank_keys)
        return occupied_bytes // layout.cached_block_bytes + copies // _keys_per_block(layout)

    def _replace_tier(self, old: Tiers, owner: RankView | NodeView) -> Tiers:
        self._remove_tier(old)
        tier = self.directory.add_tier()
        self._owners[tier] = owner
        return tier

    def _remove_tier(self, tier: Tiers) -> None:
        if self._owners.pop(tier, None):
            self.directory.remove_tier(tier)


def pool_blocks(ranks: Iterable[RankView], block_bytes: int) -> int:
    return sum(rank.state.device.total for rank in ranks) // block_bytes


def _keys_per_block(layout: Layout) -> int:
    return sum(group.kind != "state" for group in layout.groups) or 1  # few blocks have a state


Place = tuple[int, int, int]  # of a rank in `RanksByLoad`: how far it is from taking an offer, its load and its index


def _place_of(rank: RankView, now_s: float) -> Place:
    is_full = rank.decline or rank.reserved_for or len(rank.offers) >= rank.window
    if rank.node.draining or rank.kept_bytes == math.inf or not rank.takes_offers(now_s):
        return 3 if is_full else 2, rank.load, rank.index
    return 1 if is_full else 0, rank.load, rank.index


class RanksByLoad:
    """The ranks of one served model, kept in order so that a request need not look at all of them."""

    def __init__(self) -> None:
        self.all: dict[int, RankView] = {}
        self.largest: RankView | None = None  # of those that are not draining, if there are any such
        self.are_many = False  # then placement considers only a shortlist
        self.host_share = 1.0  # the part of all host tiers and disks that other models leave to theirs
        self.total_load = 0  # as of the last `shortlist`
        self._sorted: list[Place] = []
        self._places: dict[int, Place] = {}  # by rank
        self._changed: set[int] = set()

    def __len__(self) -> int:
        return len(self.all)

    def add(self, rank: RankView) -> None:
        self.all[rank.index] = rank
        self.changed_all()

    def remove(self, rank: RankView) -> None:
        del self.all[rank.index]
        self.changed(rank)
        self.changed_all()

    def changed(self, rank: RankView) -> None:
        self._changed.add(rank.index)

    def changed_all(self) -> None:
        self._changed.update(self.all)
        self.are_many = len(self.all) > 2 * SHORTLIST
        self.largest = max(self.all.values(), key=lambda rank: (not rank.node.draining, rank.max_tokens), default=None)

    def shortlist(self, now_s: float) -> list[RankView]:
        """Return the least loaded ranks, those that can take an offer first, and the largest."""
        for index in self._changed:
            old = self._places.get(index)
            new = _place_of(self.all[index], now_s) if index in self.all else None
            if new == old:
                continue
            if old:
                del self._sorted[bisect_left(self._sorted, old)]
                del self._places[index]
                self.total_load -= old[1]
            if new:
                insort(self._sorted, new)
                self._places[index] = new
                self.total_load += new[1]
        self._changed.clear()
        ranks = [self.all[index] for _, _, index in self._sorted[:SHORTLIST]]
        return ranks if self.largest is None or self.largest in ranks else [*ranks, self.largest]
