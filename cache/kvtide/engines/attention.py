"""Attention over the paged pool, for one packed batch.

A sequence's new tokens are cut into tiles, and tiles of about the same shape are padded into one bucket, which is one
gather and one attention call. Padding repeats a tile's own last token, so that nothing is ever read but the
sequence's own, written, live KV: a mask would not stop a NaN.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvtide.core.batch import Batch
from kvtide.core.pages.arrays import Ints, spans
from kvtide.core.pages.footprint import first_visible
from kvtide.ops.paged import PagedKV

TILE_QUERIES = 512  # tokens times the heads that share a KV head
KEPT_MASK_ELEMENTS = 1 << 26  # a step's masks are kept between layers up to this, and rebuilt for each layer beyond
FEW_KEYS = 48  # padding up to here costs less than another bucket


class Limits(NamedTuple):
    spread: float  # the largest ratio between the key counts of two tiles in a bucket
    elements: int  # of a bucket's KV and scores; a single tile may be larger


# On a CPU, gathered KV should still be in the cache when it is read. On a GPU, launches cost more than padding.
CPU_LIMITS = Limits(1.3, 1 << 19)
GPU_LIMITS = Limits(2.0, 1 << 26)


class Bucket(NamedTuple):
    queries: Tensor  # [tiles, tokens] places in the packed batch
    keys: Tensor  # [tiles, keys] for `PagedKV.gather`
    mask: Tensor  # [tiles, 1, tokens * shared heads, keys] 0 or -inf


class Attention:
    """One step's attention in one group. It is planned once, and run for each layer."""

    def __init__(self, kv: PagedKV, batch: Batch, group: int, heads: int, dtype: torch.dtype) -> None:
        self._kv = kv
        self._batch = batch
        self._group = group
        self._dtype = dtype
        self._spec = spec = batch.layout.groups[group]
        self._shared = heads // spec.kv_heads

        size = max(16, TILE_QUERIES // self._shared)
        tiles = -(-batch.counts // size)
        offsets = spans(np.zeros_like(tiles), tiles) * size
        # One entry for each tile. Its keys are `sinks` from position 0, and then those from `firsts` on.
        self._rows = batch.rows.repeat(tiles)
        self._starts = batch.starts.repeat(tiles) + offsets
        self._counts = np.minimum(batch.counts.repeat(tiles) - offsets, size)
        self._packed = self._counts.cumsum() - self._counts
        self._firsts = first_visible(spec, self._starts)
        self._sinks = np.minimum(self._firsts, spec.sinks)
        self._lengths = self._sinks + self._starts + self._counts - self._firsts

        # Largest first, so that each bucket fits in the memory that the one before has freed.
        self._members = list(self._sort_tiles(heads))[::-1]
        widths = np.concatenate([np.full(len(tiles), self._counts[tiles].max()) for tiles in self._members])
        begins = np.empty_like(widths)
        begins[np.concatenate(self._members)] = widths.cumsum() - widths
        self._unpad = self._to_device(spans(begins, self._counts))
        small = (self._counts * self._lengths).sum() * self._shared <= KEPT_MASK_ELEMENTS
        self._kept = list(map(self._bucket, self._members)) if small else None

    def __call__(
        self, layer: int, q: Tensor, scale: float, softcap: float | None = None, sink_logits: Tensor | None = None
    ) -> Tensor:
        """q [tokens, heads, head_dim] -> [tokens, heads, head_dim]. The new tokens' KV must be in the pool.

        `sink_logits` [heads] take a share of the softmax and add no value. MLA's latent serves as both K and V.
        """
        q = torch.unflatten(q, 1, (self._spec.kv_heads, self._shared))
        buckets: Iterable[Bucket] = self._kept or map(self._bucket, self._members)
        outputs = []
        for queries, keys, mask in buckets:
            planes = self._kv.gather(layer, keys, q.dtype)
            k, v = planes[0].transpose(1, 2), planes[-1].transpose(1, 2)  # [tiles, kv_heads, keys, head_dim]
            # Heads that share a KV head go in as more queries, so K and V are never repeated.
            folded = q[queries].transpose(1, 2).flatten(2, 3)
            if softcap is None and sink_logits is None:
                out = scaled_dot_product_attention(folded, k, v, mask, scale=scale)
            else:
                out = self._weights((folded @ k.mT).float() * scale, mask, softcap, sink_logits).to(v.dtype) @ v
            outputs.append(torch.unflatten(out, 2, (-1, self._shared)).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._unpad).flatten(1, 2)

    def _weights(self, scores: Tensor, mask: Tensor, softcap: float | None, sink_logits: Tensor | None) -> Tensor:
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        scores = scores + mask
        total = scores.logsumexp(-1, keepdim=True)
        if sink_logits is not None:
            sinks = sink_logits.float().view(-1, self._shared, 1).repeat(1, scores.shape[2] // self._shared, 1)
            total = total.logaddexp(sinks)
        return (scores - total).exp()

    def _sort_tiles(self, heads: int) -> Iterator[Ints]:
        """Group tiles of similar shape, and yield the indices of each bucket's tiles."""
        spread, max_elements = CPU_LIMITS if self._kv.pool.bytes.is_cpu else GPU_LIMITS
        by_keys = np.log(np.maximum(self._lengths / FEW_KEYS, 1)) // np.log(spread)
        shapes = np.ceil(np.log2(self._counts)) * 1024 + by_keys
        per_key = self._spec.planes * self._spec.kv_heads * self._spec.head_dim
        for shape in np.unique(shapes):
            tiles = np.flatnonzero(shapes == shape)
            elements = self._lengths[tiles].max() * (per_key + self._counts[tiles].max() * heads)
            yield from np.array_split(tiles, min(len(tiles), 1 + len(tiles) * elements // max_elements))

    def _bucket(self, tiles: Ints) -> Bucket:
        counts = self._counts[tiles, None]
        lengths = self._lengths[tiles, None]
        sinks = self._sinks[tiles, None]
        tokens = np.minimum(np.arange(counts.max()), counts - 1)
        # CUDA's fused kernels want the rows of a mask aligned.
        slots = np.arange(-(-lengths.max() // 16) * 16)
        keys = np.where(slots < sinks, slots, slots - sinks + self._firsts[tiles, None])
        readable = np.minimum(keys, self._starts[tiles, None] + counts - 1)
        index = self._kv.index(self._group, *self._batch.locate(self._group, self._rows[tiles, None], readable))

        positions = (self._starts[tiles, None] + tokens).repeat(self._shared, 1)[:, None, :, None]
        key = self._to_device(keys)[:, None, None]
        hidden = key > self._to_device(positions)
        if self._spec.window is not None:
            hidden |= (key < self._to_device(first_visible(self._spec, positions))) & (key >= self._spec.sinks)
        mask = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        return Bucket(self._to_device(self._packed[tiles, None] + tokens), index, mask)

    def _to_device(self, values: Ints) -> Tensor:
        return torch.as_tensor(values, device=self._kv.pool.device)
