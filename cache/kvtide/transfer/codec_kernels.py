"""The Triton kernels that pack pages as they gather them, and unpack them as they scatter them.

A program does one tile. Tiles run over a page's fragments laid end to end, so a page may have any shape.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.core import packing
from kvtide.core.packing import PackedFormat

TILE, ESCAPE = tl.constexpr(packing.TILE), tl.constexpr(packing.ESCAPE)
NEAR, FAR = tl.constexpr(packing.NEAR), tl.constexpr(packing.FAR)


@triton.jit  # type: ignore[untyped-decorator]
def code_of(exponent: tl.tensor, top: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.where(live, tl.minimum((top - exponent) & 0xFF, ESCAPE), 0)


@triton.jit(do_not_specialize=["first"])  # type: ignore[untyped-decorator]
def code_tiles(
    pool: tl.tensor,
    pages: tl.tensor,
    piece: tl.tensor,
    overflows: tl.tensor,
    first: tl.int64,
    PAGE_STRIDE: tl.constexpr,
    FRAGMENT_STRIDE: tl.constexpr,
    FRAGMENT_VALUES: tl.constexpr,
    VALUES: tl.constexpr,
    CODES: tl.constexpr,
    TILES: tl.constexpr,
    COUNT_AT: tl.constexpr,
    EXCEPTIONS: tl.constexpr,
    SIZE_BYTES: tl.constexpr,
    TO_POOL: tl.constexpr,
) -> None:
    """Move `pages[first:]` to or from `piece`, where they lie packed, end to end. Strides are in values.

    Packing sets `overflows[n]` if the nth page has too many exceptions, and needs each page's count to be zero.
    """
    tile, nth = tl.program_id(0) % ((VALUES + TILE - 1) // TILE), tl.program_id(0) // ((VALUES + TILE - 1) // TILE)
    at, pair_at = tile * TILE + tl.arange(0, TILE), tile * (TILE // 2) + tl.arange(0, TILE // 2)
    live = at < VALUES
    page = pool + tl.load(pages + first + nth) * PAGE_STRIDE
    values = page + (at // FRAGMENT_VALUES).to(tl.int64) * FRAGMENT_STRIDE + at % FRAGMENT_VALUES
    slot = piece + nth * SIZE_BYTES
    header = (slot + TILES).to(tl.pointer_type(tl.int32)) + tile
    if TO_POOL:
        low = tl.load(slot + at, mask=at < CODES, other=0).to(tl.int32)
        pair = tl.load(slot + CODES + pair_at, mask=pair_at < CODES // 2, other=0).to(tl.int32)
        code, word = tl.interleave(pair & 15, pair >> 4), tl.load(header)
        place = EXCEPTIONS + (word >> 8 & 0xFFFFFF) + tl.cumsum((code == ESCAPE).to(tl.int32), 0) - 1
        rare = tl.load(slot + place, mask=(code == ESCAPE) & (place < SIZE_BYTES), other=0).to(tl.int32)
        exponent = tl.where(code == ESCAPE, rare, (word - code) & 0xFF)
        tl.store(values, ((low & 0x80) << 8 | exponent << 7 | low & 0x7F).to(tl.int16), mask=live)
    else:
        bits = tl.load(values, mask=live, other=0).to(tl.int32)
        exponent = bits >> 7 & 0xFF
        largest, mean = tl.max(exponent, 0), tl.sum(exponent, 0) // tl.minimum(VALUES - tile * TILE, TILE)
        near, far = tl.minimum(largest, mean + NEAR), tl.minimum(largest, mean + FAR)
        near_count = tl.sum((code_of(exponent, near, live) == ESCAPE).to(tl.int32), 0)
        far_count = tl.sum((code_of(exponent, far, live) == ESCAPE).to(tl.int32), 0)
        top, count = tl.where(far_count < near_count, far, near), tl.minimum(near_count, far_count)
        code = code_of(exponent, top, live)
        start = tl.atomic_add((slot + COUNT_AT).to(tl.pointer_type(tl.int32)), count, sem="relaxed")
        even, odd = tl.split(tl.reshape(code, (TILE // 2, 2)))
        tl.store(slot + at, (bits >> 8 & 0x80 | bits & 0x7F).to(tl.uint8), mask=at < CODES)
        tl.store(slot + CODES + pair_at, (even | odd << 4).to(tl.uint8), mask=pair_at < CODES // 2)
        tl.store(header, start << 8 | top)
        place = EXCEPTIONS + start + tl.cumsum((code == ESCAPE).to(tl.int32), 0) - 1
        tl.store(slot + place, exponent.to(tl.uint8), mask=(code == ESCAPE) & (place < SIZE_BYTES))
        # Only the tile that crosses the end says so, since the flag lies across the link.
        room = SIZE_BYTES - EXCEPTIONS - start
        tl.store(overflows + nth, 1, mask=(room >= 0) & (room < count))


class CodecKernel(NamedTuple):
    """`code_tiles` for one pool and one direction."""

    pool: Tensor  # uint8 [pages, fragments, fragment_bytes], aligned to its values
    form: PackedFormat
    to_pool: bool

    def options(self) -> dict[str, int]:
        """What the kernel is compiled for."""
        return {
            "PAGE_STRIDE": self.pool.stride(0) // 2,
            "FRAGMENT_STRIDE": self.pool.stride(1) // 2,
            "FRAGMENT_VALUES": self.pool.shape[2] // 2,
            **{name.upper(): value for name, value in self.form._asdict().items()},
            "TO_POOL": self.to_pool,
            "enable_fp_fusion": False,
        }

    def staged(self, pages: Tensor, piece: Tensor, overflows: Tensor, first: int, count: int) -> None:
        """Move `count` of `pages` (int64 [n]) to or from `piece` (uint8 [bytes]). With none, it only compiles."""
        form = self.form
        if not self.to_pool:  # beside the counts, this clears what other pages left in the room for exceptions
            piece[: count * form.size_bytes].view(count, form.size_bytes)[:, form.count_at :].zero_()
        grid = (count * -(-form.values // packing.TILE),)
        code_tiles[grid](self.pool.view(torch.int16), pages, piece, overflows, first, **self.options())
