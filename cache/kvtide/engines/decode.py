"""Decode attention that reads the pages in place, and the rule for when it replaces gathering them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvtide.core.batch import Batch
from kvtide.core.pages.footprint import first_visible
from kvtide.engines.attention import Attention
from kvtide.layout.groups import Layout
from kvtide.ops.formats import FORMATS
from kvtide.ops.paged import PagedKV

Attend = Callable[[int, Tensor, float, float | None, Tensor | None], Tensor]  # as `Attention.__call__`

MAX_TOKENS = 4  # of a sequence's step. Each reads the context by itself, which beats a gather only for a few
MAX_HEAD_DIM = 256  # these two keep a program's tiles within its registers
MAX_SHARED_HEADS = 32

PROGRAMS = 1024  # to aim for: several for each multiprocessor of a large GPU
MIN_SPAN_KEYS = 256
MAX_PARTS = 4096  # queries times spans, which bounds the partial results


def plan_attention(kv: PagedKV, batch: Batch, group: int, heads: int, dtype: torch.dtype) -> Attend:
    """One step's attention in one group: in place for the sequences that allow it, and gathered for the rest."""
    few = batch.counts <= MAX_TOKENS
    if not (few.any() and _has_triton(kv.pool.device) and _fits_kernel(batch.layout, group, heads)):
        return Attention(kv, batch, group, heads, dtype)
    in_place = DecodeAttention(kv, batch.select(few), group, heads)
    if few.all():
        return in_place
    gathered = Attention(kv, batch.select(~few), group, heads, dtype)
    tokens = (np.flatnonzero(some.repeat(batch.counts)) for some in (few, ~few))
    decodes, prefills = (torch.as_tensor(some, device=kv.pool.device) for some in tokens)

    def attend(layer: int, q: Tensor, *settings: Any) -> Tensor:
        out = q.new_empty(q.shape)
        out[decodes], out[prefills] = in_place(layer, q[decodes], *settings), gathered(layer, q[prefills], *settings)
        return out

    return attend


def _has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _fits_kernel(layout: Layout, group: int, heads: int) -> bool:
    spec, plain = layout.groups[group], FORMATS[layout.kv_dtype].storage.is_floating_point
    return plain and spec.kind != "mla" and spec.head_dim <= MAX_HEAD_DIM and heads // spec.kv_heads <= MAX_SHARED_HEADS


class DecodeAttention:
    """Each token's keys are cut into spans, so that a few long sequences still fill the GPU. One launch a layer."""

    def __init__(self, kv: PagedKV, batch: Batch, group: int, heads: int) -> None:
        self._kv, self._heads = kv, heads
        self._spec = spec = batch.layout.groups[group]
        positions = batch.positions()
        firsts = first_visible(spec, positions)
        sinks = np.minimum(firsts, spec.sinks)
        keys = sinks + positions + 1 - firsts
        plan = np.stack([np.arange(len(batch.rows)).repeat(batch.counts), sinks, firsts, keys])
        self._plan, self._table = (
            torch.as_tensor(values.astype(np.int32, order="C"), device=kv.pool.device)
            for values in (plan, batch.block_table(group))
        )
        longest, fair = int(keys.max()), max(MIN_SPAN_KEYS, int(keys.sum()) * spec.kv_heads // PROGRAMS)
        self._spans = max(1, min(-(-longest // fair), MAX_PARTS // len(keys)))
        self._span = -(-longest // self._spans)

    def options(self, layer: int, softcap: float | None, dtype: torch.dtype) -> dict[str, float]:
        """What the kernel is compiled for."""
        spec, shared = self._spec, self._heads // self._spec.kv_heads
        tile_heads, tile_dim = (max(16, 1 << (size - 1).bit_length()) for size in (shared, spec.head_dim))
        return {
            "PAGE_STRIDE": self._kv.view(layer)[0].stride(0),
            "BLOCK_SIZE": self._kv.layout.block_size,
            "KV_HEADS": spec.kv_heads,
            "SHARED": shared,
            "HEAD_DIM": spec.head_dim,
            "SOFTCAP": softcap or 0.0,
            "TILE_HEADS": tile_heads,
            "TILE_DIM": tile_dim,
            "TILE_KEYS": min(64, (16 << 10) // (tile_dim * dtype.itemsize)),
            "enable_fp_fusion": True,
        }

    def __call__(
        self, layer: int, q: Tensor, scale: float, softcap: float | None = None, sink_logits: Tensor | None = None
    ) -> Tensor:
        from kvtide.engines.decode_kernel import attend_span  # a CPU build of torch comes without Triton

        totals = q.new_empty((*q.shape[:2], self._spans), dtype=torch.float32)
        outputs = totals.new_empty((*totals.shape, q.shape[2]))
        tensors = q.contiguous(), *self._kv.view(layer), self._table, self._plan, outputs, totals
        sizes = len(q), self._table.shape[1], self._span
        with torch.cuda.device(q.get_device()):
            grid = len(q), self._spec.kv_heads, self._spans
            attend_span[grid](*tensors, *sizes, scale, **self.options(layer, softcap, q.dtype))
        if sink_logits is not None:
            totals = torch.cat((totals, sink_logits.float().expand(len(q), -1)[..., None]), -1)
        elif self._spans == 1:
            return outputs[:, :, 0].to(q.dtype)
        return (totals.softmax(-1)[..., : self._spans, None] * outputs).sum(2).to(q.dtype)
