"""What a rank's core needs to know."""

from dataclasses import dataclass
from functools import cached_property

from kvtide.core.admission import Policy
from kvtide.core.footprint import Footprint
from kvtide.core.ledger import Ledger
from kvtide.core.slabs import Geometry, pool_geometry
from kvtide.errors import InputError
from kvtide.layout.groups import Layout


@dataclass(frozen=True)
class RankConfig:
    layout: Layout
    pool_bytes: int
    policy: Policy = "max_utilization"
    max_batch_size: int = 256
    max_prefill_tokens: int = 2048  # in one step
    draft_tokens: int = 0

    def __post_init__(self) -> None:
        if self.max_tokens < 2:
            least = self.footprint.sequence_bytes(2)
            raise InputError(
                f"a pool of {self.pool_bytes:,} bytes cannot hold one block, which takes {least:,}. "
                "Raise --device-tokens or lower --block-size."
            )
        if self.draft_tokens and any(group.state for group in self.layout.groups):
            raise InputError("recurrent state cannot roll back a rejected draft. Leave out --draft-tokens.")

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.layout, self.draft_tokens)

    @cached_property
    def capacity_bytes(self) -> int:
        """The pool, less what no mix of pages could use."""
        sizes = set(self.layout.page_bytes)
        return self.pool_bytes - (self.pool_bytes % min(sizes) if len(sizes) == 1 else 0)

    @cached_property
    def geometry(self) -> Geometry:
        return pool_geometry(self.layout.page_bytes, self.capacity_bytes)

    @cached_property
    def max_tokens(self) -> int:
        """The longest sequence that fits."""
        return self.footprint.longest_sequence(self.capacity_bytes)

    def ledger(self) -> Ledger:
        ledger = Ledger(self.geometry.slab_bytes)
        ledger.grow(self.geometry.slabs, self.capacity_bytes)
        return ledger
