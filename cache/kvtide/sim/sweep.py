"""Hit rate against memory, quickly: a trace through the real eviction policy and one page pool, a request at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Ints
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key, root_key
from kvtide.core.pages.pool import ABSENT, PagePool, Shortfall
from kvtide.core.pages.slabs import pool_geometry
from kvtide.core.policy.eviction import EvictionPolicy
from kvtide.core.policy.eviction_policies import new_eviction_policy
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.request import Request
from kvtide.core.rank.block_tables import BlockTables
from kvtide.layout.groups import Layout
from kvtide.sim.traces import TraceRequest

POINTS = 9
PROMPT_SNAPSHOTS = 3  # the most that one prompt adds


class KeyedRequest(NamedTuple):
    keys: list[Key]
    prompt_tokens: int
    output_tokens: int


class Point(NamedTuple):
    cache_tokens: int
    learned: float
    lru: float


def keyed(requests: Sequence[TraceRequest], block_size: int) -> list[KeyedRequest]:
    """Each request's keys. Equal ones are one object, since agents' traces repeat theirs hundreds of times."""
    known: dict[Key, Key] = {}
    each = (request.keys(block_size) for request in requests)
    return [
        KeyedRequest(list(map(known.setdefault, keys, keys)), request.prompt_tokens, request.output_tokens)
        for request, keys in zip(requests, each, strict=True)
    ]


def hit_tokens(requests: Sequence[KeyedRequest], policy: EvictionPolicy, block_size: int, cache_blocks: int) -> Ints:
    """What each request finds cached. Running takes no time here, so all of the memory is cache."""
    pool = PagePool(1)
    hits = []
    root = root_key(b"")
    pool.grow(cache_blocks, cache_blocks)
    for keys, _, output_tokens in requests:
        access = policy.begin(Request(0, NO_INTS.astype(np.uint32), output_tokens, root, keys))
        pages = pool.find(keys := keys[:cache_blocks])
        lacking = np.flatnonzero(pages == ABSENT)
        hits.append(block_size * (int(lacking[0]) if len(lacking) else len(keys)))
        policy.found(access, hits[-1])
        pool.hold(pages[pages != ABSENT])
        if len(lacking) and not isinstance(claimed := pool.claim({1: len(lacking)}, evict=True), Shortfall):
            pages[lacking] = pool.publish([keys[block] for block in lacking.tolist()], claimed[1])
        bonus = access.eviction_bonus
        pool.raise_evict_order(pages, bonus.evict_order(bonus.clock, 0, len(pages), output_tokens))
        pool.release(pages)
        policy.end(access, output_tokens)
        pool.take_changes()
        pool.take_effects()
    return np.array(hits)


def hit_tokens_with_state(
    requests: Sequence[KeyedRequest], policy: EvictionPolicy, layout: Layout, cache_bytes: int
) -> Ints:
    """Like `hit_tokens`, for a model with recurrent state. A rank's block tables decide which snapshots stay."""
    footprint = Footprint(layout)
    geometry = pool_geometry(layout.page_bytes, cache_bytes)
    pool = PagePool(geometry.slab_bytes)
    pool.grow(geometry.slabs, min(cache_bytes, geometry.capacity_bytes(layout.page_bytes)))
    tables = BlockTables(footprint, pool, 1)
    root = root_key(b"")
    hits = []
    for keys, prompt_tokens, output_tokens in requests:
        request = Request(0, np.zeros(prompt_tokens, np.uint32), output_tokens, root, keys)
        access = policy.begin(request)
        prefix = Prefix.of(request, footprint)
        pages = prefix.find(pool)
        hits.append(prefix.longest_hit(pages != ABSENT, footprint))
        policy.found(access, hits[-1])
        request = request._replace(eviction_bonus=access.eviction_bonus)
        sequence = tables.open(request, prompt_tokens + output_tokens)
        rows = np.array([sequence.row])
        tables.attach(sequence.row, pages, hits[-1])
        for edge in *tables.snapshot_plan(sequence.row).edges, len(keys):
            if tables.grow(rows, edge - tables.allocated[rows], evict=True):
                break
            tables.advance_row(sequence.row, edge * layout.block_size)
        tables.append(rows, np.array([output_tokens]), np.zeros(output_tokens, np.uint32))
        tables.close(sequence)
        policy.end(access, output_tokens)
        pool.take_changes()
        pool.take_effects()
    return np.array(hits)


def sweep_sizes(requests: Sequence[KeyedRequest], layout: Layout) -> list[int]:
    """Doubling sizes in tokens, the last of which holds every block and every snapshot of the trace."""
    block_size = layout.block_size
    blocks = len({key for request in requests for key in request.keys})
    blocks += PROMPT_SNAPSHOTS * len(requests) * layout.state_bytes // layout.cached_block_bytes
    top = max(0, blocks - 1).bit_length()
    return [block_size << power for power in range(max(0, top + 1 - POINTS), top + 1)]


def sweep_point(requests: Sequence[KeyedRequest], layout: Layout, cache_tokens: int) -> Point:
    block_size = layout.block_size
    blocks = max(1, cache_tokens // block_size)
    total = sum(request.prompt_tokens for request in requests)

    def rate(eviction: str) -> float:
        policy = new_eviction_policy(eviction, block_size, blocks)
        if layout.state_bytes:
            return int(hit_tokens_with_state(requests, policy, layout, layout.bytes_for(cache_tokens)).sum()) / total
        return int(hit_tokens(requests, policy, block_size, blocks).sum()) / total

    return Point(cache_tokens, rate("learned"), rate("lru"))
