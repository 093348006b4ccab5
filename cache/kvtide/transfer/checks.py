"""What a mover checks before it moves bytes. It uses raw addresses, and would otherwise write anywhere."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvtide.core.packing import PackedFormat
from kvtide.core.pages.arrays import NO_INTS, Ints
from kvtide.core.protocol.copy import Copy, Part
from kvtide.memory.pinning import PinnedArena


def check_pools(pools: Sequence[Tensor]) -> None:
    """Raise ValueError unless each pool is uint8 [pages, fragments, fragment_bytes], and all are on one device."""
    if len({pool.device for pool in pools}) != 1:
        raise ValueError(f"a mover needs pools on one device, not on {[str(pool.device) for pool in pools]}")
    for group, pool in enumerate(pools):
        if pool.dtype != torch.uint8 or pool.dim() != 3 or 0 in pool.shape[1:]:
            raise ValueError(f"pool {group} is {pool.dtype} {list(pool.shape)}, not uint8 [pages, fragments, bytes]")
        if pool.stride(2) != 1 and pool.shape[2] > 1:
            raise ValueError(f"the bytes of a fragment must be adjacent, but pool {group} has strides {pool.stride()}")


class CopyChecker:
    """Its time counts before a lone copy's first launch, so it sorts and looks at the ends where it could reduce."""

    def __init__(self, pools: Sequence[Tensor], arena: PinnedArena) -> None:
        self._pages = [len(pool) for pool in pools]
        self._page_bytes = [pool.shape[1] * pool.shape[2] for pool in pools]
        self._packed_bytes = [form and form.size_bytes for form in map(PackedFormat.of, self._page_bytes)]
        self._arena_bytes = len(arena.bytes)
        self._slab_bytes = arena.slab_bytes

    def check(self, copy: Copy) -> tuple[Copy, int]:
        """Return the copy and the highest offset among its slots. Raises ValueError if it is unsound.

        The result has arrays of its own, so what was checked is what gets copied. Its parts are not empty, and each is
        in slot order.
        """
        parts = []
        highest = 0
        for part in copy.parts:
            group, pages, offsets, _, _ = part
            if not 0 <= group < len(self._pages):
                raise ValueError(f"there is no group {group} among {len(self._pages)}")
            if pages.ndim != 1 or pages.shape != offsets.shape:
                raise ValueError(f"group {group} has {pages.shape} pages for {offsets.shape} slots")
            if len(pages):
                checked, last = self._check_part(part, copy.direction == "offload")
                parts.append(checked)
                highest = max(highest, last)
        return Copy(copy.id, copy.direction, tuple(parts), copy.background), highest

    def _check_part(self, part: Part, offload: bool) -> tuple[Part, int]:
        group, pages, offsets, packed_bytes, fallbacks = part
        page_bytes = self._page_bytes[group]
        if fallbacks.shape != (pages.shape if offload and packed_bytes else (0,)):
            raise ValueError(f"group {group} has {fallbacks.shape} fallbacks: only a packed offload has one a page")
        if packed_bytes and packed_bytes != self._packed_bytes[group]:
            raise ValueError(f"a page of {page_bytes} bytes does not pack into {packed_bytes}")
        order = offsets.argsort()
        pages = _in_order(pages, order)
        offsets = _in_order(offsets, order)
        self._check_pages(group, pages, written=not offload)
        starts = offsets
        lasts = offsets + ((packed_bytes or page_bytes) - 1)
        if len(fallbacks):
            fallbacks = _in_order(fallbacks, order)
            # Ranges are apart just if their starts and their ends, each sorted, alternate.
            starts = np.concatenate((starts, fallbacks))
            lasts = np.concatenate((lasts, fallbacks + (page_bytes - 1)))
            starts.sort()
            lasts.sort()
        first, last = starts.item(0), starts.item(-1)
        if first < 0 or last >= self._arena_bytes:
            raise ValueError(f"offsets {first} to {last} are not all in {self._arena_bytes} bytes of arena")
        if offload and np.count_nonzero(lasts[:-1] >= starts[1:]):
            raise ValueError(f"the copy would write some of group {group}'s bytes twice")
        if (starts // self._slab_bytes).tobytes() != (lasts // self._slab_bytes).tobytes():
            raise ValueError(f"a slot of group {group} runs past the end of its slab of {self._slab_bytes} bytes")
        return Part(group, pages, offsets, packed_bytes, fallbacks if len(fallbacks) else NO_INTS), last

    def _check_pages(self, group: int, pages: Ints, *, written: bool) -> None:
        ascending = pages.copy()
        ascending.sort()
        first, last = ascending.item(0), ascending.item(-1)
        if first < 0 or last >= self._pages[group]:
            raise ValueError(f"pages {first} to {last} are not all among group {group}'s {self._pages[group]}")
        if written and np.count_nonzero(ascending[:-1] == ascending[1:]):
            raise ValueError(f"the copy would write some of group {group}'s bytes twice")


def _in_order(numbers: Ints, order: Ints) -> Ints:
    return numbers[order].astype(np.int64, casting="same_kind", copy=False)
