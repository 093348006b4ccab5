"""Copies between a pool in host memory and the arena."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from kvtide.core.arrays import Ints
from kvtide.core.copies import Copy
from kvtide.memory.pinning import PinnedArena

# Only a huge memcpy bypasses the cache. Any other reads the lines that it is about to overwrite, and gets half as far
# on one core, so a part of this size or more is shared with a second thread.
_SHARED_BYTES = 8 << 20
# A smaller page costs more in Python than in copying, so several go at once, through a buffer that stays in the cache.
_SMALL_PAGE_BYTES = 64 << 10
_BUFFER_BYTES = 256 << 10


class CpuCopier:
    """A copy is over when `start` returns. numpy moves the bytes, without the GIL."""

    def __init__(self, pools: Sequence[Tensor], arena: PinnedArena) -> None:
        """`pools[g]` is uint8 [pages, fragments, fragment_bytes]."""
        self._pools = [pool.numpy() for pool in pools]
        self._arena = arena

    def fence(self) -> None:
        """On a CPU, compute has finished by the time its call returns."""

    def start(self, copy: Copy, after: None) -> tuple[()]:
        offload = copy.direction == "offload"
        for group, pages, offsets in copy.parts:
            if len(pages) * self._pools[group][0].size < _SHARED_BYTES:
                self._move(group, pages, offsets, offload)
                continue
            half = len(pages) // 2
            with ThreadPoolExecutor(1, "kvtide-copy") as second:
                other_half = second.submit(self._move, group, pages[half:], offsets[half:], offload)
                self._move(group, pages[:half], offsets[:half], offload)
                other_half.result()
        return ()

    def _move(self, group: int, pages: Ints, offsets: Ints, offload: bool) -> None:
        pool = self._pools[group]
        page_bytes = pool[0].size
        # The slot at every offset, shaped as a page.
        slots = sliding_window_view(self._arena.bytes, page_bytes, writeable=True).reshape(-1, *pool.shape[1:])
        order = pages.argsort()  # in a pool of one tensor per layer, neighbouring pages are then read as one stream
        ends = [(pool, pages[order]), (slots, offsets[order])]
        (source, there), (target, here) = ends if offload else ends[::-1]
        step = _BUFFER_BYTES // page_bytes
        small = page_bytes < _SMALL_PAGE_BYTES
        for at in (np.s_[i : i + step] for i in range(0, len(pages), step)) if small else range(len(pages)):
            target[here[at]] = source[there[at]]
