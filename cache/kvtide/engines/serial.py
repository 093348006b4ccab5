"""Running a model one sequence at a time, with its own attention and the pool as its cache.

This is for models that cannot be packed: ALiBi, attention outside transformers' interface, masks of their own.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from kvtide.core.batch import Batch
from kvtide.core.pages.arrays import Ints, Tokens
from kvtide.core.pages.footprint import first_visible
from kvtide.engines.model import LoadedModel
from kvtide.ops.paged import PagedKV

PIECE_TOKENS = 256  # eager attention builds [heads, piece, context] scores


def run_serial(model: LoadedModel, kv: PagedKV, batch: Batch, tokens: Tokens, wanted: Ints) -> Tensor:
    """Write the KV of the batch's `tokens`, and return the logits [wanted, vocab] at those places among them."""
    positions = batch.positions()
    logits = []
    for row, count, end in zip(batch.rows, batch.counts, batch.counts.cumsum(), strict=True):
        for low in range(end - count, end, PIECE_TOKENS):
            high = min(low + PIECE_TOKENS, end)
            cache = _Sequence(kv, batch, row, positions[low:high])
            keep = wanted[(low <= wanted) & (wanted < high)] - low
            logits.append(model.logits("eager", tokens[low:high], positions[low:high], keep, cache))
    return torch.cat(logits)


class _Sequence(Cache):
    """A sequence's pages, shown as a cache of its whole length."""

    def __init__(self, kv: PagedKV, batch: Batch, row: Ints, positions: Ints) -> None:
        super().__init__(layers=[])
        self._kv = kv
        self._start = int(positions[0])
        self._context = {}
        for group in set(kv.group_of.values()):
            # The model masks what has slid out of its window. Those pages may be freed, so read a live token there.
            first = first_visible(batch.layout.groups[group], positions[:1])
            live = np.maximum(np.arange(positions[-1] + 1), first)
            self._context[group] = kv.index(group, *batch.locate(group, row, live))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._start

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._start + query_length, 0

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """Store the new tokens' KV [1, kv_heads, tokens, head_dim], and return that of the whole context."""
        group = self._kv.group_of[layer_idx]
        latent = self._kv.layout.groups[group].kind == "mla"
        new = [torch.cat((key_states, value_states), -1)] if latent else [key_states, value_states]
        self._kv.scatter(layer_idx, self._context[group][self._start :], [plane[0].transpose(0, 1) for plane in new])
        planes = [p.transpose(0, 1)[None] for p in self._kv.gather(layer_idx, self._context[group], key_states.dtype)]
        return planes[0].tensor_split([key_states.shape[-1]], -1) if latent else tuple(planes)
