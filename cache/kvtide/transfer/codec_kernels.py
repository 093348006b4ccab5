"""The Triton kernels that pack pages as they gather them, and unpack them as they scatter them.

A program does one tile. Tiles run over a page's fragments laid end to end, so a page may have any shape.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.core import packing
from kvtide.core.packing import PackedFormat
from kvtide.transfer.device import Kernel, Launch

TILE, ESCAPE = tl.constexpr(packing.TILE), tl.constexpr(packing.ESCAPE)
NEAR, FAR = tl.constexpr(packing.NEAR), tl.constexpr(packing.FAR)
ROW = tl.constexpr(16)  # the values of a tile that one thread holds
NOTHING = tl.constexpr(1 << 30)


@triton.jit  # type: ignore[untyped-decorator]
def code_of(exponent: tl.tensor, top: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.where(live, tl.minimum((top - exponent) & 0xFF, ESCAPE), 0)


@triton.jit  # type: ignore[untyped-decorator]
def list_exceptions(target: tl.tensor, exponent: tl.tensor, escaped: tl.tensor) -> None:
    """Store a tile's escaped exponents in order. Few threads have any, so each round takes every thread's next one."""
    rare = tl.reshape(tl.where(escaped, tl.arange(0, TILE) % ROW << 8 | exponent, NOTHING), (TILE // ROW, ROW))
    counts = tl.sum((rare != NOTHING).to(tl.int32), 1)
    place, rounds = tl.cumsum(counts, 0) - counts, tl.max(counts, 0)
    while rounds > 0:
        first = tl.min(rare, 1)
        tl.store(target + place, first.to(tl.uint8), mask=first != NOTHING)
        rare = tl.where(rare == first[:, None], NOTHING, rare)
        place += 1
        rounds -= 1


@triton.jit  # type: ignore[untyped-decorator]
def code_tiles(
    pool: tl.tensor,
    pages: tl.tensor,
    piece: tl.tensor,
    tallies: tl.tensor,
    overflows: tl.tensor,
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
    """Move `pages` to or from `piece`, where they lie packed, end to end. Strides are in values.

    Packing writes to `overflows[n]` whether the nth page has too many exceptions. Meanwhile `tallies[n]` counts that
    page's tiles in its upper half and their exceptions in its lower. It is zero before and after.
    """
    tiles: tl.constexpr = (VALUES + TILE - 1) // TILE
    tile, nth = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    at, pair_at = tile * TILE + tl.arange(0, TILE), tile * (TILE // 2) + tl.arange(0, TILE // 2)
    live = at < VALUES
    page = pool + tl.load(pages + nth) * PAGE_STRIDE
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
        near_code, far_code = code_of(exponent, near, live), code_of(exponent, far, live)
        both = tl.sum(tl.where(near_code == ESCAPE, 1, 0) + tl.where(far_code == ESCAPE, 1 << 16, 0), 0)
        wide = both >> 16 < both & 0xFFFF
        code, count = tl.where(wide, far_code, near_code), tl.minimum(both >> 16, both & 0xFFFF)
        tally = tl.atomic_add(tallies + nth, count.to(tl.int64) | 1 << 32, sem="relaxed")
        start = tally.to(tl.int32)
        end = EXCEPTIONS + start + count
        even, odd = tl.split(tl.reshape(code, (TILE // 2, 2)))
        tl.store(slot + at, (bits >> 8 & 0x80 | bits & 0x7F).to(tl.uint8), mask=at < CODES)
        tl.store(slot + CODES + pair_at, (even | odd << 4).to(tl.uint8), mask=pair_at < CODES // 2)
        tl.store(header, start << 8 | tl.where(wide, far, near))
        if (count > 0) & (end <= SIZE_BYTES):
            list_exceptions(slot + EXCEPTIONS + start, exponent, code == ESCAPE)
        if tally >> 32 == tiles - 1:  # the last to be counted knows the page's total
            tl.store(tallies + nth, 0)
            tl.store(overflows + nth, (end > SIZE_BYTES).to(tl.uint8))
            tl.store((slot + COUNT_AT).to(tl.pointer_type(tl.int32)), start + count)
            while end < SIZE_BYTES:  # other pages have been here
                unused = end + tl.arange(0, TILE // 4)
                tl.store(slot + unused, 0, mask=unused < SIZE_BYTES)
                end += TILE // 4


class CodecKernel:
    """`code_tiles` for one pool and one direction."""

    def __init__(self, pool: Tensor, form: PackedFormat, to_pool: bool) -> None:
        """`pool` is uint8 [pages, fragments, fragment_bytes], aligned to its values."""
        self._values, self._tiles = pool.view(torch.int16), -(-form.values // packing.TILE)
        options = {
            "PAGE_STRIDE": self._values.stride(0),
            "FRAGMENT_STRIDE": self._values.stride(1),
            "FRAGMENT_VALUES": self._values.shape[2],
            **{name.upper(): value for name, value in form._asdict().items()},
            "TO_POOL": to_pool,
            "enable_fp_fusion": False,
        }
        self._kernel = Kernel(code_tiles, options)

    def staged(self, pages: Tensor, count: int, tallies: Tensor, overflows: Tensor, piece: Tensor) -> Launch:
        """Move `count` of `pages` (int64 [n]) to or from `piece` (uint8 [bytes])."""
        return Launch(self._kernel, count * self._tiles, (self._values, pages, piece, tallies, overflows))
