"""Where a sequence keeps snapshots of its recurrent state, and for how long. docs/models.md has the reasoning.

A hit has to end at a snapshot, which is as large as the KV of thousands of tokens. An `edge` is a count of full blocks.
"""

from dataclasses import dataclass

import numpy as np

from kvtide.core.pages.arrays import Ints
from kvtide.core.pages.eviction import DEPTH_BITS, EVICT_FIRST, EvictionBonus
from kvtide.layout.groups import SNAPSHOT_TOKENS

REWRITTEN_TOKENS = 512  # at the end of a prompt, which the next may not repeat: a template's suffix, or a question


@dataclass(frozen=True)
class SnapshotPlan:
    """The edges whose snapshots stay cached. So does that of the last edge which the sequence reaches."""

    block_size: int
    edges: tuple[int, ...] = ()  # ascending
    hit: int = 0  # the edge at which the sequence started

    @classmethod
    def of(cls, block_size: int, prompt_tokens: int, hit: int, known_blocks: int) -> "SnapshotPlan":
        """Choose the hit, where the prompt parts from earlier ones, and the prompt's end with and without its tail."""
        last = (prompt_tokens - 1) // block_size  # the same prompt runs its last token again
        edges = hit, min(known_blocks, last), (prompt_tokens - REWRITTEN_TOKENS) // block_size, last
        return cls(block_size, tuple(sorted({edge for edge in edges if edge >= max(hit, 1)})), hit)

    def chunk_end(self, start: int, end: int) -> int:
        """Cut a prefill chunk short, so that the one state that it leaves is all that has to be kept of it.

        It passes no snapshot, and it either stays within a block or runs from edge to edge.
        """
        size = self.block_size
        if start % size or end - start < size:
            return min(end, start - start % size + size)
        return size * min([end // size, *(edge for edge in self.edges if edge * size > start)])

    def evict_order(self, edge: int, bonus: EvictionBonus, now: int, generated: int) -> int:
        """Return a snapshot's eviction order.

        One that has been hit has the lifetime of any block. Another lasts for a share of that time, in proportion to
        the tokens that it saves over the snapshot before it.
        """
        order: int = bonus.evict_order(now, edge - 1, edge, generated).item()
        saved_tokens = self.block_size * (edge - max((other for other in self.edges if other < edge), default=0))
        if edge == self.hit or saved_tokens >= SNAPSHOT_TOKENS:
            return order
        lifetime = max(0, bonus.lifetime + (order >> DEPTH_BITS) - now)
        return order - (lifetime * (SNAPSHOT_TOKENS - saved_tokens) // SNAPSHOT_TOKENS << DEPTH_BITS)

    def block_order(self, end: int, bonus: EvictionBonus, now: int, generated: int) -> Ints:
        """Return the eviction order of the KV in blocks `0 .. end`. It is of no use once the snapshots after it go."""
        order = np.full(end, EVICT_FIRST)
        for edge in *(edge for edge in self.edges if edge < end), end:
            own = self.evict_order(edge, bonus, now, generated) + np.arange(edge - 1, -1, -1)
            order[:edge] = np.maximum(order[:edge], own)
        return order
