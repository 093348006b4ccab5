"""Decode attention that reads the pages in place, in one kernel launch for each layer.

The kernel needs a GPU of compute capability 8.0 or later, KV in a float format other than fp8, and a group that is not
MLA. For all other sequences, and for prefills, `Attention` gathers the KV first.
"""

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

MAX_TOKENS = 4  # in a sequence's step. Each token reads the whole context, so for more of them a gather is faster
MAX_HEAD_DIM = 256  # these two keep a program's tiles within its registers
MAX_SHARED_HEADS = 32

PROGRAMS = 1024  # to aim for: several for each multiprocessor of a large GPU
MIN_SPAN_KEYS = 256
MAX_PARTS = 4096  # queries times spans, which bounds the partial results


def plan_attention(kv: PagedKV, batch: Batch, group: int, heads: int, dtype: torch.dtype) -> Attend:
    """Plan one step's attention in one group: in place for the sequences that allow it, and gathered for the rest."""
    is_decode = batch.counts <= MAX_TOKENS
    if not (is_decode.any() and _has_triton(kv.pool.device) and _fits_kernel(batch.layout, group, heads)):
        return Attention(kv, batch, group, heads, dtype)
    in_place = DecodeAttention(kv, batch.select(is_decode), group, heads)
    if is_decode.all():
        return in_place
    gathered = Attention(kv, batch.select(~is_decode), group, heads, dtype)
    tokens = (np.flatnonzero(some.repeat(batch.counts)) for some in (is_decode, ~is_decode))
    decodes, prefills = (torch.as_tensor(some, device=kv.pool.device) for some in tokens)

    def attend(layer: int, q: Tensor, *settings: Any) -> Tensor:
        out = q.new_empty(q.shape)
        out[decodes] = in_place(layer, q[decodes], *settings)
        out[prefills] = gathered(layer, q[prefills], *settings)
        return out

    return attend


def _has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _fits_kernel(layout: Layout, group: int, heads: int) -> bool:
    spec = layout.groups[group]
    is_float = FORMATS[layout.kv_dtype].storage.is_floating_point
    is_small = spec.head_dim <= MAX_HEAD_DIM and heads // spec.kv_heads <= MAX_SHARED_HEADS
    return is_float and is_small and spec.kind != "mla"


class DecodeAttention:
    """Each token's keys are cut into spans, so that a few long sequences still fill the GPU. One launch a layer."""

    def __init__(self, kv: PagedKV, batch: Batch, group: int, heads: int) -> None:
        self._kv = kv
        self._heads = heads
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
        longest = int(keys.max())
        keys_per_span = max(MIN_SPAN_KEYS, int(keys.sum()) * spec.kv_heads // PROGRAMS)
        self._spans = max(1, min(-(-longest // keys_per_span), MAX_PARTS // len(keys)))
        self._span = -(-longest // self._spans)

    def options(self, layer: int, softcap: float | None, dtype: torch.dtype) -> dict[str, float]:
        """Return the kernel's compile-time constants."""
        spec = self._spec
        shared = self._heads // spec.kv_heads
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
