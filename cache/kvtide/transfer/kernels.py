"""The Triton kernel that gathers pages from a strided pool, or scatters them into it."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_WARPS = 16
_STEP_UNITS = 2048  # four 16-byte accesses in flight for each thread


@triton.jit(do_not_specialize=["start", "stop"])  # type: ignore[untyped-decorator]
def move_units(
    pool: tl.tensor,
    pages: tl.tensor,
    outside: tl.tensor,
    start: tl.int64,
    stop: tl.int64,
    PAGE_STRIDE: tl.constexpr,
    FRAGMENT_STRIDE: tl.constexpr,
    FRAGMENTS: tl.constexpr,
    FRAGMENT_UNITS: tl.constexpr,
    UNIT: tl.constexpr,
    STEP: tl.constexpr,
    TO_POOL: tl.constexpr,
    DIRECT: tl.constexpr,
) -> None:
    """Move units [start, stop) of the listed pages laid end to end. A unit is UNIT bytes, and strides are in bytes.

    `outside` is a buffer that holds exactly those units or, if DIRECT, the address of each page's slot.
    """
    lanes = tl.arange(0, UNIT)[None, :]
    first = start + tl.program_id(0).to(tl.int64) * STEP
    while first < stop:
        unit = first + tl.arange(0, STEP)
        live = unit < stop
        nth = unit // (FRAGMENTS * FRAGMENT_UNITS)
        within = unit - nth * (FRAGMENTS * FRAGMENT_UNITS)
        fragment = within // FRAGMENT_UNITS
        page = tl.load(pages + nth, mask=live, other=0)
        inner = pool + page * PAGE_STRIDE + fragment * FRAGMENT_STRIDE + (within - fragment * FRAGMENT_UNITS) * UNIT
        if DIRECT:
            slot = tl.load(outside + nth, mask=live, other=0).to(tl.pointer_type(tl.uint8))
            outer = slot + within * UNIT
        else:
            outer = outside + (unit - start) * UNIT
        # The compiler cannot prove the alignment of a loaded address, and without it would move single bytes.
        inner = tl.multiple_of(inner, UNIT)
        outer = tl.multiple_of(outer, UNIT)
        if TO_POOL:
            tl.store(inner[:, None] + lanes, tl.load(outer[:, None] + lanes, mask=live[:, None]), mask=live[:, None])
        else:
            tl.store(outer[:, None] + lanes, tl.load(inner[:, None] + lanes, mask=live[:, None]), mask=live[:, None])
        first += tl.num_programs(0).to(tl.int64) * STEP


class PageKernel(NamedTuple):
    """`move_units` for one pool and one direction. A pool's shape is compiled in, so that dividing by it is cheap."""

    pool: Tensor  # uint8 [pages, fragments, fragment_bytes]
    to_pool: bool

    @property
    def page_bytes(self) -> int:
        return self.pool.shape[1] * self.pool.shape[2]

    @property
    def unit_bytes(self) -> int:
        """The widest access that is aligned in every fragment."""
        pool = self.pool
        return math.gcd(16, pool.data_ptr(), pool.shape[2], pool.stride(0), pool.stride(1))

    def options(self, direct: bool) -> dict[str, int]:
        """What the kernel is compiled for."""
        return {
            "PAGE_STRIDE": self.pool.stride(0),
            "FRAGMENT_STRIDE": self.pool.stride(1),
            "FRAGMENTS": self.pool.shape[1],
            "FRAGMENT_UNITS": self.pool.shape[2] // self.unit_bytes,
            "UNIT": self.unit_bytes,
            "STEP": _STEP_UNITS,
            "TO_POOL": self.to_pool,
            "DIRECT": direct,
            "num_warps": _WARPS,
            "enable_fp_fusion": False,  # there is no arithmetic to fuse, but Triton 3.9 warns unless it is told
        }

    def staged(self, pages: Tensor, piece: Tensor, start_byte: int, stop_byte: int) -> None:
        """Move a range of `pages` (int64 [n]), laid end to end, to or from `piece` (uint8 [bytes])."""
        self._launch(pages, piece, start_byte, stop_byte, direct=False, most_programs=528)

    def direct(self, pages: Tensor, slots: Tensor) -> None:
        """Move `pages` (int64 [n]) to or from host memory at the addresses `slots` (int64 [n]), aligned to a unit."""
        # These programs wait on the link for as long as the copy lasts. Sixteen fill it, and leave compute the rest.
        self._launch(pages, slots, 0, len(pages) * self.page_bytes, direct=True, most_programs=16)

    def compile(self, numbers: Tensor, piece: Tensor) -> None:
        """Launch both variants with nothing to move, given any int64 and any uint8 tensor on the device."""
        self._launch(numbers, piece, 0, 0, direct=False, most_programs=1)
        self._launch(numbers, numbers, 0, 0, direct=True, most_programs=1)

    def _launch(
        self, pages: Tensor, outside: Tensor, start_byte: int, stop_byte: int, direct: bool, most_programs: int
    ) -> None:
        start, stop = start_byte // self.unit_bytes, stop_byte // self.unit_bytes
        programs = max(1, min(most_programs, math.ceil((stop - start) / _STEP_UNITS)))
        move_units[(programs,)](self.pool, pages, outside, start, stop, **self.options(direct))
