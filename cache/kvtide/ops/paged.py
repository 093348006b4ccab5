"""The inside of a page: reading, writing and moving tokens' KV."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvtide.core.pages.arrays import Ints
from kvtide.errors import InputError
from kvtide.layout.groups import vector_bytes
from kvtide.memory.pool import Pool
from kvtide.ops.formats import FORMATS
from kvtide.ops.rope import Rope

Index = Ints | Tensor
Scales = Mapping[int, Sequence[float]]  # layer -> one for each plane; a value is its fp8 code times the scale

SPLICE_BYTES = 16 << 20  # of fp32 values in one batch of a splice


class _Plane(NamedTuple):
    """One layer's K, V or latent."""

    rows: Tensor  # [rows, kv_heads, width] the pool from this plane's start in page 0, so one index fits all planes
    scale: float


class PagedKV:
    """The pool seen as tokens. A page is [layers, planes, block_size, kv_heads, width].

    Layers are numbered as in the model, and one that shares another's KV stands for its owner. `pages` and `places`
    are as `Batch.locate` gives them. `scales` matter only to fp8, and are 1 unless given.
    """

    def __init__(self, pool: Pool, scales: Scales | None = None, rope: Rope | None = None) -> None:
        self.pool = pool
        self.layout = layout = pool.layout
        self.scales = scales
        self.rope = rope
        self.format = FORMATS[layout.kv_dtype]
        self.group_of: dict[int, int] = {}  # attention layer -> group
        self._planes: dict[int, list[_Plane]] = {}
        self._views: dict[tuple[int, int], tuple[Tensor, ...]] = {}  # a kernel asks for each layer's at every step
        for number, group in enumerate(layout.groups):
            if group.state or group.indexer:
                continue
            rows = self._pages(number).flatten(0, 3)
            for index, layer in enumerate(group.layers):
                factors = scales[layer] if scales and self.format.scaled else [1.0] * group.planes
                self.group_of[layer] = number
                self._planes[layer] = [
                    _Plane(rows[(index * group.planes + plane) * layout.block_size :], factors[plane])
                    for plane in range(group.planes)
                ]
        for reader, owner in layout.shared_layers:
            self.group_of[reader] = self.group_of[owner]
            self._planes[reader] = self._planes[owner]

    def view(self, layer: int, group: int | None = None) -> tuple[Tensor, ...]:
        """Return K and V, or MLA's latent, in place: each [pages, block_size, kv_heads, head_dim].

        In fp8, q8_0 and q4_0 the last axis is the vector's bytes, as uint8. A `group` picks the layer's indexer.
        """
        group = self.group_of[layer] if group is None else group
        if (layer, group) not in self._views:
            owner = dict(self.layout.shared_layers).get(layer, layer)
            self._views[layer, group] = self._pages(group)[:, self.layout.groups[group].layers.index(owner)].unbind(1)
        return self._views[layer, group]

    def state(self, layer: int) -> tuple[Tensor, Tensor]:
        """Return a recurrent layer's snapshots in place: [pages, recurrent_elements] and [pages, conv_elements]."""
        for number, group in enumerate(self.layout.groups):
            if (state := group.state) and layer in group.layers:
                own = self.pool.pages(number)[:, 0].narrow(1, group.layers.index(layer) * state.bytes, state.bytes)
                recurrent, conv = own.tensor_split([vector_bytes(state.recurrent_dtype, state.recurrent_elements)], -1)
                kinds = FORMATS[state.recurrent_dtype].storage, FORMATS[state.conv_dtype].storage
                return recurrent.view(kinds[0]), conv.view(kinds[1])
        raise InputError(f"layer {layer} has no recurrent state. Its groups are in the layout.")

    def write(self, layer: int, pages: Index, places: Index, k: Tensor, v: Tensor | None = None) -> None:
        """Store k and v, each [tokens, kv_heads, head_dim]. For MLA, k is the latent and then its rotary part."""
        self.scatter(layer, self.index(self.group_of[layer], pages, places), (k,) if v is None else (k, v))

    def read(self, layer: int, pages: Index, places: Index, dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
        """Return copies of K and V, or of MLA's latent: each [*pages.shape, kv_heads, head_dim]."""
        return self.gather(layer, self.index(self.group_of[layer], pages, places), dtype)

    def index(self, group: int, pages: Index, places: Index) -> Tensor:
        """Return the tokens' index on the device, for `scatter` and `gather` in any of the group's layers."""
        spec = self.layout.groups[group]
        rows_per_page = len(spec.layers) * spec.planes * self.layout.block_size
        return torch.as_tensor(pages * rows_per_page + places, dtype=torch.int64, device=self.pool.device)

    def scatter(self, layer: int, index: Tensor, values: Sequence[Tensor]) -> None:
        """Like `write`, with an index [tokens]."""
        for plane, value in zip(self._planes[layer], values, strict=True):
            plane.rows.index_copy_(0, index, self._encode(value, plane.scale))

    def gather(self, layer: int, index: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Like `read`, with an index of any shape."""
        flat = index.flatten()
        planes = (self._decode(plane.rows.index_select(0, flat), plane.scale) for plane in self._planes[layer])
        return tuple(torch.unflatten(plane.to(dtype), 0, index.shape) for plane in planes)

    def splice(self, group: int, source: tuple[Index, Index], target: tuple[Index, Index], shift: int = 0) -> None:
        """Copy tokens, in all of a group's layers, and rotate their K as if `shift` were added to their positions.

        Source and target must be disjoint, or else move tokens down within one sequence, in ascending order. V, and
        the K of layers without RoPE, keep their bytes.
        """
        spec = self.layout.groups[group]
        if spec.state:
            raise InputError("recurrent state is kept by the block, so its tokens cannot be moved. Copy whole pages.")
        if shift:
            self.check_shift(group)
        rows = self._pages(group).flatten(0, 3).view(torch.uint8)
        planes = torch.arange(len(spec.layers) * spec.planes, device=rows.device)[:, None] * self.layout.block_size
        sources = self.index(group, *source)
        targets = self.index(group, *target)
        size = max(1, SPLICE_BYTES // (4 * spec.elements_per_token))
        # A batch is read whole before it is written, and lands only on tokens that were read already.
        for start in range(0, len(sources), size):
            moved = rows.index_select(0, (planes + sources[start : start + size]).flatten())
            if shift and self.rope:
                keys = torch.unflatten(moved.view(self.format.storage), 0, (len(spec.layers), spec.planes, -1))[:, 0]
                for layer, stored in zip(spec.layers, keys, strict=True):
                    if self.rope.rotates(layer):
                        scale = self._planes[layer][0].scale
                        stored.copy_(self._encode(self.rope.rotate(layer, self._decode(stored, scale), shift), scale))
            rows.index_copy_(0, (planes + targets[start : start + size]).flatten(), moved)

    def check_shift(self, group: int) -> None:
        spec = self.layout.groups[group]
        # `rope` lists only the main model's layers, so a draft layer that is missing from it may still use RoPE.
        if self.rope is None or spec.indexer or (spec.draft and not all(map(self.rope.rotates, spec.layers))):
            raise InputError("cannot shift these keys: their RoPE is not known. Recompute them at the new positions.")

    def _pages(self, group: int) -> Tensor:
        """[pages, layers, planes, block_size, kv_heads, width]"""
        spec = self.layout.groups[group]
        shape = (len(spec.layers), spec.planes, self.layout.block_size, spec.kv_heads, -1)
        return torch.unflatten(self.pool.pages(group)[:, 0].view(self.format.storage), 1, shape)

    def _encode(self, values: Tensor, scale: float) -> Tensor:
        return self.format.encode(values if scale == 1 else values.float() / scale)

    def _decode(self, stored: Tensor, scale: float) -> Tensor:
        values = self.format.decode(stored)
        return values if scale == 1 else values * scale
