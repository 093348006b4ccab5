"""What a `KVCache` hands to an engine: its sequences, and the tensors of a step."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtide.core.batch import Batch
from kvtide.core.pages.arrays import NO_INTS, Ints, Tokens
from kvtide.core.policy.eviction import PromptAccess
from kvtide.core.protocol.request import Request
from kvtide.core.rank.block_tables import BlockTables, Sequence
from kvtide.library.states import snapshot_indices

State = Literal["running", "suspended", "closed"]


class Cached(NamedTuple):
    """The tokens that were found when a sequence was last opened or resumed."""

    device: int = 0
    host: int = 0


class Handle:
    """One sequence. Its first `computed` tokens have KV, and the next step runs the rest.

    `cached` says how many of those were found on the device and in the host tier.
    """

    def __init__(self, tables: BlockTables, request: Request, gaps: Ints = NO_INTS) -> None:
        self.state: State = "suspended"
        self.cached = Cached()
        # Only the cache uses the rest.
        self.tables = tables
        self.request = request  # up to date unless it is running
        self.sequence: Sequence | None = None
        self.access: PromptAccess | None = None
        self.gaps = gaps  # for each position that `remove` has left unused, the index of the token after it

    @property
    def tokens(self) -> list[int]:
        tokens: list[int] = self._tokens.tolist()
        return tokens

    @property
    def length(self) -> int:
        """The same as `len(tokens)`, without making the list."""
        return len(self._tokens)

    @property
    def computed(self) -> int:
        return int(self.tables.computed[self.sequence.row]) if self.sequence else self.request.computed

    @property
    def _tokens(self) -> Tokens:
        if self.sequence is None:
            return self.request.tokens
        return self.tables.token_ids[self.sequence.row, : self.tables.length[self.sequence.row]]

    def positions(self, indices: Ints) -> Ints:
        """Return the position of the token at each index. The two differ only after a `remove`."""
        return indices + self.gaps.searchsorted(indices, "right")

    def move_to(self, state: State, sequence: Sequence | None = None) -> None:
        self.state = state
        self.sequence = sequence

    def note_roll_back(self, end: int) -> None:
        self.gaps = self.gaps[self.gaps <= end]

    def note_cut(self, start: int, end: int, *, keep_positions: bool) -> None:
        moved = np.where(self.gaps > start, np.maximum(self.gaps - (end - start), start), self.gaps)
        self.gaps = np.sort(np.append(moved, np.full(end - start if keep_positions else 0, start)))


@dataclass(frozen=True, eq=False)
class Step:
    """The new tokens of `n` sequences, end to end, and their pages. Tensors are on the cache's device.

    Attributes:
        tokens, positions: int64 [tokens]. What to run.
        query_starts: int32 [n + 1]. Where each sequence's tokens begin.
        lengths: int32 [n]. Each sequence's context, with its new tokens.
        block_tables: For each group, int32 [n, blocks] of page numbers. An unused entry names the sequence's last page.
        slot_mappings: For each group, int64 [tokens]. The page number * block_size + the place in the page.
        starts, counts: numpy [n]. The tokens that had KV before, and the new ones.
        snapshots: Indices into `tokens`. See `KVCache.state`.
    """

    sequences: tuple[Handle, ...]
    starts: Ints
    counts: Ints
    tokens: Tensor
    positions: Tensor
    query_starts: Tensor
    lengths: Tensor
    block_tables: tuple[Tensor, ...]
    slot_mappings: tuple[Tensor, ...]
    snapshots: Ints

    @cached_property
    def count_of(self) -> dict[Handle, int]:
        return dict(zip(self.sequences, self.counts.tolist(), strict=True))

    @classmethod
    def of(cls, handles: tuple[Handle, ...], batch: Batch, device: torch.device) -> "Step":
        size = batch.layout.block_size
        indices = batch.positions()
        edges = np.append(0, batch.counts.cumsum())
        lengths = batch.starts + batch.counts
        positions = indices.copy()
        for at, handle in enumerate(handles):
            if len(handle.gaps):
                positions[edges[at] : edges[at + 1]] = handle.positions(indices[edges[at] : edges[at + 1]])
        tables = np.stack([batch.block_table(group) for group in range(len(batch.tables))])
        slots = tables[:, np.arange(len(handles)).repeat(batch.counts), indices // size] * size + indices % size
        tokens, where, *mappings = torch.as_tensor(np.vstack([batch.input_ids(), positions, slots]), device=device)
        narrow = (torch.as_tensor(values.astype(np.int32), device=device) for values in (edges, lengths, tables))
        query_starts, ends, block_tables = narrow
        tensors = tokens, where, query_starts, ends, tuple(block_tables), tuple(mappings)
        return cls(handles, batch.starts, batch.counts, *tensors, snapshot_indices(batch))
