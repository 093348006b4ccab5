"""Choosing the rank to which a request is offered. To add a policy, implement `PlacementPolicy`."""

import math
from dataclasses import dataclass
from typing import Protocol

from kvtide.core.coordinator.cluster import RankView
from kvtide.core.pages.labels import tenant_number
from kvtide.core.protocol.request import Request

HOST_HIT_WORTH = 0.9  # of a device hit
DISK_HIT_WORTH = 0.5
LOAD_TOLERANCE = 1.1  # ranks within this factor of the least loaded count as equally loaded
HIGH_LOAD = 1.04  # of the mean load
LOAD_COST = 0.5  # prefill tokens that one token of context beyond that is worth
QUOTA_COST = 1.0  # the same of a new token beyond its tenant's share of the pool, which evicts one of its own
WORTH_WAITING = 0.25  # of its prompt, that a busy rank must have beyond the others for a request to wait for it


@dataclass(slots=True)
class Option:
    """A rank, and the tokens of the request that it has cached."""

    rank: RankView
    device_tokens: int
    memory_tokens: int  # on its device or in its host tier
    tokens: int  # with the disk too


@dataclass(slots=True)
class Choice:
    best: Option
    awaited: Option | None = None  # a busy rank that is worth waiting for


class PlacementPolicy(Protocol):
    def __call__(self, request: Request, able: list[Option], busy: list[Option], mean_load: float) -> Choice:
        """Choose one of the `able` ranks. The `busy` ones have declined a request like this one."""


def least_cost(request: Request, able: list[Option], busy: list[Option], mean_load: float) -> Choice:
    """Choose by what the rank must prefill and load, how loaded it is, and what the tenant has left of its pool."""
    if len(able) == 1 and not busy:
        return Choice(able[0])
    level = LOAD_TOLERANCE * min([option.rank.load for option in able])
    # The fullest rank sets the pace, so a prefix is worth giving up only to relieve one that is above the mean.
    high = max(level, HIGH_LOAD * mean_load)
    # The same for every rank, so that a tenant that is over its share everywhere is placed like any other.
    new_tokens = len(request.tokens) - max([option.memory_tokens for option in able + busy])
    tenant = tenant_number(request.label)

    def cost(option: Option) -> tuple[float, float, bool, float, int, int]:
        rank, device, memory = option.rank, option.device_tokens, option.memory_tokens
        load = rank.load
        prefill_cost = LOAD_COST * (load - high) if load > high else 0.0
        if option.tokens:
            prefill_cost -= device + HOST_HIT_WORTH * (memory - device) + DISK_HIT_WORTH * (option.tokens - memory)
        quota = math.inf
        if tenant < len(rank.state.quota_tokens):
            quota = rank.state.quota_tokens[tenant]
            free_tokens = rank.footprint.layout.tokens_in(rank.state.device.free)
            prefill_cost += QUOTA_COST * max(0, new_tokens - max(quota, free_tokens))
        return prefill_cost, load if load > level else level, len(rank.offers) >= rank.window, -quota, load, rank.index

    best = min(able, key=cost)
    if not busy:
        return Choice(best)
    better = [one for one in busy if one.memory_tokens - best.memory_tokens > WORTH_WAITING * len(request.tokens)]
    return Choice(best, min((one for one in better if cost(one) < cost(best)), key=cost, default=None))
