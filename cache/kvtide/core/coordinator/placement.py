"""Which rank to offer a request to."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvtide.core.coordinator.epochs import Epochs
from kvtide.core.coordinator.prefix_directory import Directory, cached_tokens
from kvtide.core.coordinator.queue import Order, RequestState
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import TENANT_SHIFT
from kvtide.core.protocol.host import NO_KEY_STATE, HostState, KeyState
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import RankState
from kvtide.core.protocol.request import WaitReason

MAX_WINDOW = 64
SMALLER = 0.75  # a request this much smaller than one that was declined is worth an offer
HOST_HIT_WORTH = 0.9  # of a device hit
DISK_HIT_WORTH = 0.5
LOAD_TOLERANCE = 1.1  # ranks within this of the least loaded are level
HIGH = 1.04  # of the mean load
LOAD_COST = 0.5  # prefill tokens that one token of context beyond that is worth
QUOTA_COST = 1.0  # the same of a new token beyond its tenant's share of the pool, which evicts one of its own
SUSPECT_LOSSES = 2  # a rank runs one request at a time under which so many have died, so that the cause is found
WORTH_WAITING = 0.25  # of its prompt, that a busy rank must have beyond the others for a request to wait for it


@dataclass(eq=False)
class NodeView:
    name: str
    incarnation: int = 0  # of its host tier; 0 while there is none
    state: HostState = field(default_factory=HostState)
    directory: Directory = field(default_factory=Directory)
    disk: Directory = field(default_factory=Directory)
    holder: str = ""  # by which a Memo knows its host tier: the disk's name, which outlasts the process
    key_state: KeyState = NO_KEY_STATE  # as the host tier had it when it connected
    address: Any = None  # where other host tiers reach it
    stages: dict[int, float] = field(default_factory=dict)  # unanswered, oldest first: when each was asked for
    draining: bool = False  # it gets no new requests


class Refusal(NamedTuple):
    """What a rank has declined since it last said Ready: the earliest order, and the smallest demand."""

    order: Order
    demand: float
    wait: WaitReason


@dataclass(eq=False)
class RankView:
    index: int
    incarnation: int
    node: NodeView
    max_tokens: int
    model: Key | None = None  # the key of its weights, if they can change while it runs
    state: RankState = field(default_factory=RankState)
    directory: Directory = field(default_factory=Directory)
    offers: dict[int, float] = field(default_factory=dict)  # unanswered, oldest first: when each was made
    offered_tokens: int = 0
    window: int = 8  # the most unanswered offers: it grows with each acceptance, and halves at a refusal
    refusal: Refusal | None = None
    ran_short_s: float = -math.inf  # when it last suspended a sequence for want of room
    reserved_for: RequestState | None = None  # nothing later than this entry is offered here
    suspect: RequestState | None = None  # the last one that it was offered

    @property
    def load(self) -> int:
        return self.state.context_tokens + self.offered_tokens

    @property
    def tiers(self) -> list[Directory]:
        return [self.directory, self.node.directory, self.node.disk]

    @property
    def has_suspect(self) -> bool:
        return self.suspect is not None and self.suspect.rank == self.index and is_suspect(self.suspect)

    def might_take(self, order: Order, demand: int) -> bool:
        if self.reserved_for and order > self.reserved_for.order:
            return False
        return self.refusal is None or order < self.refusal.order or demand < self.refusal.demand * SMALLER

    def declined(self, order: Order, demand: int, wait: WaitReason) -> None:
        new = Refusal(order, demand if wait.cause in ("device", "projection") else 0, wait)
        if old := self.refusal:
            self.refusal = min(old, new)._replace(demand=min(old.demand, new.demand))
        else:
            self.refusal, self.window = new, max(2, self.window // 2)

    def accepted(self) -> None:
        self.window = min(MAX_WINDOW, self.window + 1)


def is_suspect(entry: RequestState) -> bool:
    return entry.losses >= SUSPECT_LOSSES and not entry.lease_s


class Choice(NamedTuple):
    rank: RankView
    cached_tokens: int  # on its device or its node
    best_tokens: int  # the same of the rank that has most
    awaited: RankView | None  # a busy rank that is worth waiting for


def choose(
    entry: RequestState, able: list[RankView], busy: list[RankView], footprint: Footprint, epochs: Epochs
) -> Choice:
    """The able rank where the request costs least: what it must prefill and load, and how loaded the rank is."""
    request, ranks = entry.request, able + busy
    prefixes = {model: Prefix.of(epochs.under(entry, model), footprint) for model in {rank.model for rank in ranks}}
    level = LOAD_TOLERANCE * min(rank.load for rank in able)
    # The fullest rank sets the pace, so a prefix is worth giving up only to relieve one that is above the mean.
    high = max(level, HIGH * sum(rank.load for rank in ranks) / len(ranks))
    cached, saved, by_node = {}, {}, dict[tuple[NodeView, Key | None], list[int]]()
    for rank in ranks:
        prefix = prefixes[rank.model]
        first = not footprint.sliding and prefix.keys[0] and prefix.keys[0][0]
        if request.computed:
            device, host, disk = request.computed * (rank.index == entry.home), request.computed, request.computed
        elif first and first not in rank.directory.keys:  # so it has only what its node has, as most ranks do
            if (place := (rank.node, rank.model)) not in by_node:
                by_node[place] = [0, *cached_tokens(prefix, footprint, rank.tiers[1:])]
            device, host, disk = by_node[place]
        else:
            device, host, disk = cached_tokens(prefix, footprint, rank.tiers)
        cached[rank], saved[rank] = host, device + HOST_HIT_WORTH * (host - device) + DISK_HIT_WORTH * (disk - host)

    best_tokens = max(cached.values())
    # The same for every rank, so that a tenant that is over its share everywhere is placed like any other.
    new_tokens, tenant = len(request.tokens) - best_tokens, max(0, request.label >> TENANT_SHIFT)

    def cost(rank: RankView) -> tuple[float, float, bool, float, int, int]:
        tokens, left = LOAD_COST * max(0, rank.load - high) - saved[rank], math.inf
        if tenant < len(quota := rank.state.quota_tokens):
            left, free = quota[tenant], rank.state.device.free * footprint.block_size // footprint.layout.block_bytes
            tokens += QUOTA_COST * max(0, new_tokens - max(left, free))
        return tokens, max(level, rank.load), len(rank.offers) >= rank.window, -left, rank.load, rank.index

    best = min(able, key=cost)
    richer = [rank for rank in busy if cached[rank] - cached[best] > WORTH_WAITING * len(request.tokens)]
    awaited = min((rank for rank in richer if cost(rank) < cost(best)), key=cost, default=None)
    return Choice(best, cached[best], best_tokens, awaited)
