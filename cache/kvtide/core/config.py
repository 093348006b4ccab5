"""The settings of a rank's scheduler and pool."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.pool import PagePool
from kvtide.core.pages.slabs import Geometry, pool_geometry
from kvtide.core.pages.uniform_pool import UniformPool
from kvtide.errors import InputError
from kvtide.layout.groups import Layout

Policy = Literal["max_utilization", "guaranteed_no_evict"]

OFFLOAD_STEPS = 4  # an offload takes a step to get its slots, and one or two to be copied and reported
FREE_SHARE = 16  # cached pages are offloaded until one part in this many of the pool is free


def spare_bytes(pool_bytes: int, grant_bytes: int) -> int:
    """Return how much of its pool a rank keeps free, if it has this much of a host tier to offload to."""
    return min(pool_bytes // FREE_SHARE, grant_bytes)


def pool_bytes_for(layout: Layout, tokens: int) -> int:
    """Return the size of a pool that holds every whole block of this many tokens, however its slabs are cut.

    They may be cached, or be one running sequence, which needs two whole snapshots of any recurrent state.
    """
    whole = tokens - tokens % layout.block_size
    needed_bytes = max(layout.bytes_for(whole), Footprint(layout).sequence_bytes(whole))
    pool_bytes = max(layout.bytes_for(tokens), needed_bytes)
    while (geometry := pool_geometry(layout.page_bytes, pool_bytes)).capacity_bytes(layout.page_bytes) < needed_bytes:
        pool_bytes = geometry.size_bytes + geometry.slab_bytes
    return pool_bytes


@dataclass(frozen=True)
class RankConfig:
    layout: Layout
    pool_bytes: int
    policy: Policy = "max_utilization"
    max_batch_size: int = 256
    max_prefill_tokens: int = 8192  # in one step
    draft_tokens: int = 0
    async_scheduling: bool = False  # the driver may schedule a step before it has committed the last

    def __post_init__(self) -> None:
        if self.max_tokens < 2:
            least = self.footprint.sequence_bytes(2)
            cut = f", cut into slabs of {self.geometry.slab_bytes:,}," if least <= self.pool_bytes else ""
            raise InputError(
                f"a pool of {self.pool_bytes:,} bytes{cut} cannot hold one block, which takes {least:,}. "
                "Raise --device-tokens or lower --block-size."
            )
        if self.draft_tokens and self.layout.state_bytes:
            raise InputError("recurrent state cannot roll back a rejected draft. Leave out --draft-tokens.")

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.layout, self.draft_tokens)

    @cached_property
    def capacity_bytes(self) -> int:
        """The bytes of the pool that any mix of page sizes can use."""
        return min(self.pool_bytes, self.geometry.capacity_bytes(self.layout.page_bytes))

    @cached_property
    def geometry(self) -> Geometry:
        return pool_geometry(self.layout.page_bytes, self.pool_bytes)

    @cached_property
    def max_tokens(self) -> int:
        """The longest sequence that fits."""
        return self.footprint.longest_sequence(self.capacity_bytes)

    @cached_property
    def preallocated_tokens(self) -> int:
        """How many tokens beyond a step get pages with it. A sliding window's reservation has no room for any."""
        return 0 if self.footprint.sliding else min(8 * (self.draft_tokens + 1), self.layout.block_size // 2)

    @cached_property
    def lookahead_tokens(self) -> int:
        """How many tokens before the pool overflows a sequence is suspended, so that its offload ends in time."""
        return self.preallocated_tokens + OFFLOAD_STEPS * (self.draft_tokens + 1)

    @cached_property
    def headroom_tokens(self) -> int:
        """How many more tokens of each sequence must fit to admit another, so that it is not suspended at once."""
        return self.lookahead_tokens + OFFLOAD_STEPS * (self.draft_tokens + 1)

    def pool(self) -> PagePool:
        slab_bytes = self.geometry.slab_bytes
        pool = UniformPool(slab_bytes) if set(self.layout.page_bytes) == {slab_bytes} else PagePool(slab_bytes)
        pool.grow(self.geometry.slabs, self.capacity_bytes)
        return pool
