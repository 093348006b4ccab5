"""What a mover verifies first. The copies themselves use raw addresses, and would write anywhere."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvtide.core.copies import Copy, Part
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
    group, pages, offsets = part
    if not 0 <= group < len(pools):
        raise ValueError(f"there is no group {group} among {len(pools)}")
    if pages.ndim != 1 or pages.shape != offsets.shape:
        raise ValueError(f"group {group} has {pages.shape} pages for {offsets.shape} slots")
    if not len(pages):
        return part
    order = offsets.argsort()
    pages, offsets = pages[order], offsets[order]
    pool_pages, fragments, fragment_bytes = pools[group].shape
    page_bytes = fragments * fragment_bytes
    if pages.min() < 0 or pages.max() >= pool_pages:
        raise ValueError(f"pages {pages.min()} to {pages.max()} are not all among group {group}'s {pool_pages}")
    if offsets[0] < 0 or offsets[-1] >= len(arena.bytes):
        raise ValueError(f"offsets {offsets[0]} to {offsets[-1]} are not all in an arena of {len(arena.bytes)} bytes")
    if (offsets % arena.slab_bytes).max() + page_bytes > arena.slab_bytes:
        raise ValueError(f"a slot of {page_bytes} bytes runs past the end of its slab of {arena.slab_bytes}")
    overlaps = np.diff(offsets) < page_bytes if offload else np.diff(np.sort(pages)) == 0
    if overlaps.any():
        raise ValueError(f"the copy would write some of group {group}'s bytes twice")
    return Part(group, pages, offsets)
