"""The Triton kernel that gathers pages from a strided pool, or scatters them into it."""

import math

import triton
import triton.language as tl
from torch import Tensor

from kvtide.transfer.device import Kernel, Launch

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


class PageKernel:
    """`move_units` for one pool and one direction. A pool's shape is compiled in, so that dividing by it is cheap."""

    def __init__(self, pool: Tensor, to_pool: bool) -> None:
        """`pool` is uint8 [pages, fragments, fragment_bytes]."""
        self._pool = pool
        self.page_bytes = pool.shape[1] * pool.shape[2]
        # The widest access that is aligned in every fragment.
        self.unit_bytes = math.gcd(16, pool.data_ptr(), pool.shape[2], pool.stride(0), pool.stride(1))
        options = {
            "PAGE_STRIDE": pool.stride(0),
            "FRAGMENT_STRIDE": pool.stride(1),
            "FRAGMENTS": pool.shape[1],
            "FRAGMENT_UNITS": pool.shape[2] // self.unit_bytes,
            "UNIT": self.unit_bytes,
            "STEP": _STEP_UNITS,
            "TO_POOL": to_pool,
            "num_warps": _WARPS,
            "enable_fp_fusion": False,  # there is no arithmetic to fuse, but Triton 3.9 warns unless it is told
        }
        self._staged, self._direct = (Kernel(move_units, options | {"DIRECT": direct}) for direct in (False, True))

    def staged(self, pages: Tensor, start_byte: int, stop_byte: int, piece: Tensor) -> Launch:
        """Move a range of `pages` (int64 [n]), laid end to end, to or from `piece` (uint8 [bytes])."""
        return self._launch(self._staged, pages, piece, start_byte, stop_byte, most_programs=528)

    def direct(self, pages: Tensor, count: int, slots: Tensor) -> Launch:
        """Move `count` of `pages` to or from host memory at the addresses `slots` (int64 [n]), aligned to a unit."""
        # These programs wait on the link for as long as the copy lasts. Sixteen fill it, and leave compute the rest.
        return self._launch(self._direct, pages, slots, 0, count * self.page_bytes, most_programs=16)

    def _launch(
        self, kernel: Kernel, pages: Tensor, outside: Tensor, start_byte: int, stop_byte: int, most_programs: int
    ) -> Launch:
        start, stop = start_byte // self.unit_bytes, stop_byte // self.unit_bytes
        programs = min(most_programs, math.ceil((stop - start) / _STEP_UNITS))
        return Launch(kernel, programs, (self._pool, pages, outside, start, stop))
