"""What a mover verifies first. The copies themselves use raw addresses, and would write anywhere."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvtide.core.packing import PackedFormat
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


def checked(copy: Copy, pools: Sequence[Tensor], arena: PinnedArena) -> Copy:
    """The same copy without its empty parts, and with each part in slot order. Raises ValueError if it is unsound."""
    parts = (_checked(part, copy.direction == "offload", pools, arena) for part in copy.parts)
    return copy._replace(parts=tuple(part for part in parts if len(part.pages)))


def _checked(part: Part, offload: bool, pools: Sequence[Tensor], arena: PinnedArena) -> Part:
    group, pages, offsets, packed_bytes, fallbacks = part
    if not 0 <= group < len(pools):
        raise ValueError(f"there is no group {group} among {len(pools)}")
    if pages.ndim != 1 or pages.shape != offsets.shape:
        raise ValueError(f"group {group} has {pages.shape} pages for {offsets.shape} slots")
    if not len(pages):
        return part
    if fallbacks.shape != (pages.shape if offload and packed_bytes else (0,)):
        raise ValueError(f"group {group} has {fallbacks.shape} fallbacks: only a packed offload has them, one a page")
    pool_pages, fragments, fragment_bytes = pools[group].shape
    page_bytes = fragments * fragment_bytes
    ascending = np.sort(pages)
    if ascending[0] < 0 or ascending[-1] >= pool_pages:
        raise ValueError(f"pages {ascending[0]} to {ascending[-1]} are not all among group {group}'s {pool_pages}")
    if packed_bytes and not ((form := PackedFormat.of(page_bytes)) and form.size_bytes == packed_bytes):
        raise ValueError(f"a page of {page_bytes} bytes does not pack into {packed_bytes}")
    starts = np.concatenate((offsets, fallbacks))
    order = starts.argsort()
    starts, is_slot = starts[order], order < len(pages)
    if starts[0] < 0 or starts[-1] >= len(arena.bytes):
        raise ValueError(f"offsets {starts[0]} to {starts[-1]} are not all in {len(arena.bytes)} bytes of arena")
    lasts = starts + np.where(is_slot, (packed_bytes or page_bytes) - 1, page_bytes - 1)
    if np.count_nonzero(starts // arena.slab_bytes != lasts // arena.slab_bytes):
        raise ValueError(f"a slot of group {group} runs past the end of its slab of {arena.slab_bytes} bytes")
    if np.count_nonzero(lasts[:-1] >= starts[1:] if offload else ascending[:-1] == ascending[1:]):
        raise ValueError(f"the copy would write some of group {group}'s bytes twice")
    return part.select(order[is_slot])
