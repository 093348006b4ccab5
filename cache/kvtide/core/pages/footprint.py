"""Which blocks each group keeps, and so how many bytes a sequence takes."""

from bisect import bisect_right

import numpy as np

from kvtide.core.pages.arrays import Count, Flags, Ints
from kvtide.layout.groups import Group, Layout

UNBOUNDED = 1 << 40


def _window(group: Group) -> int | None:
    """Return how many tokens a token attends to, itself included. Recurrent state needs only the previous token's."""
    return 2 if group.kind == "state" else group.window


def _at_least(values: Count, floor: int) -> Count:
    return max(values, floor) if isinstance(values, int) else np.maximum(values, floor)


def _at_most(values: Count, ceiling: int) -> Count:
    return min(values, ceiling) if isinstance(values, int) else np.minimum(values, ceiling)


def first_visible(group: Group, positions: Count) -> Count:
    """Return the earliest position, sinks aside, that a token at each of these attends to."""
    window = _window(group)
    if window is None:
        return positions * 0
    if group.kind == "chunked":
        return positions - positions % window
    return _at_least(positions - (window - 1), 0)


def visible(group: Group, positions: Ints, queries: Count) -> Flags:
    """Return whether the token at each query position attends to the earlier position beside it."""
    return (positions >= first_visible(group, queries)) | (positions < group.sinks)


def in_view(group: Group, query: int, end: int) -> Ints:
    """Return the positions that the token at `query` attends to, and then all up to `end`."""
    first = first_visible(group, query)
    return np.concatenate([np.arange(min(group.sinks, first)), np.arange(first, end)])


class Footprint:
    """A group keeps its sink blocks, and the blocks from `first_live` on. For full attention that is all of them."""

    def __init__(self, layout: Layout, draft_tokens: int = 0) -> None:
        self.layout = layout
        self.block_size = layout.block_size
        self.page_bytes = layout.page_bytes
        self.sizes: Ints = np.array(layout.page_bytes)
        self.sink_blocks = [self.blocks(group.sinks) for group in layout.groups]
        # A step's tokens and the window behind them need not start at a block's edge, hence one more block.
        self.max_pages = [
            UNBOUNDED if (window := _window(group)) is None else sinks + self.blocks(window + draft_tokens - 1) + 1
            for group, sinks in zip(layout.groups, self.sink_blocks, strict=True)
        ]
        self.sliding = [group for group, most in enumerate(self.max_pages) if most < UNBOUNDED]  # these drop old blocks
        self.states = [group for group in self.sliding if layout.groups[group].kind == "state"]
        self.windows = [group for group in self.sliding if group not in self.states]
        self.attention = [group for group in range(len(layout.groups)) if group not in self.states]
        self.is_plain = len(layout.groups) == 1 and not self.sliding  # one group, which keeps every block
        # A block's bytes in some of the groups.
        self.attention_bytes = sum(self.page_bytes[group] for group in self.attention)
        self.window_bytes = sum(self.page_bytes[group] for group in self.windows)
        self.lasting_bytes = self.attention_bytes - self.window_bytes  # in those that keep all

    def blocks(self, tokens: Count) -> Count:
        return (tokens + (self.block_size - 1)) // self.block_size

    def bytes_for(self, blocks: Count) -> Count:
        """Return the most bytes that a sequence needs while it grows to this many blocks."""
        total = blocks * self.lasting_bytes
        for group in self.sliding:
            total += _at_most(blocks, self.max_pages[group]) * self.page_bytes[group]
        return total

    def growth_bytes(self, blocks: Ints) -> Ints:
        """Return the bytes that each sequence takes to add this many blocks in a step. Only the last has a state."""
        if not self.states:
            return blocks * self.attention_bytes
        grows: Ints = np.minimum(blocks, 1)
        return blocks * self.attention_bytes + grows * self.layout.state_bytes

    def sequence_bytes(self, tokens: int) -> int:
        blocks = -(-tokens // self.block_size)
        return int(self.bytes_for(blocks) if self.sliding else blocks * self.lasting_bytes)

    def longest_sequence(self, capacity_bytes: int) -> int:
        """Return the most tokens that one sequence can reach in a pool of this size."""
        return bisect_right(range(1, self.layout.max_seq_len + 1), capacity_bytes, key=self.sequence_bytes)

    def first_live(self, group: int, computed: Count) -> Count:
        """Return the first block after the sinks that the token at position `computed` can see."""
        first = first_visible(self.layout.groups[group], computed)
        return _at_least(first // self.block_size, self.sink_blocks[group])

    def live(self, computed: int) -> Flags:
        """Return [groups, blocks]: the pages that a sequence needs in order to go on from `computed` tokens."""
        live = ~np.zeros((len(self.page_bytes), self.blocks(computed)), np.bool_)
        for group in self.sliding:
            live[group, self.sink_blocks[group] : self.first_live(group, computed)] = False
        return live

    def longest_hit(self, present: Flags, tokens: int) -> int:
        """Return the most tokens from which a sequence can continue: a multiple of the block size, or `tokens`.

        `present` is [groups, blocks of `tokens`], and says which pages are cached.
        """
        groups, blocks = present.shape
        if not self.sliding:
            gap = present.T.tobytes().find(0)
            return tokens if gap < 0 else gap // groups * self.block_size
        counts = np.arange(blocks + 1)
        ends = np.minimum(counts * self.block_size, tokens)
        usable = np.ones(blocks + 1, np.bool_)
        for group, row in enumerate(present):
            gaps = np.append(0, (~row).cumsum())  # gaps[n]: absent pages among the first n
            usable &= gaps[np.minimum(counts, self.sink_blocks[group])] == 0
            usable &= gaps == gaps[np.minimum(counts, self.first_live(group, ends))]
        return int(ends[usable][-1])
