"""Carrying out the core's edits on a pool, in order, on the compute stream."""

import torch

from kvtide.core.pages.pool import Effect, Moved, Spliced
from kvtide.ops.paged import PagedKV

MOVE_BYTES = 64 << 20  # the most that a move holds outside the pool


@torch.inference_mode()
def apply_effect(kv: PagedKV, effect: Effect) -> None:
    match effect:
        case Moved(size, sources, targets):
            pages = kv.pool.pages(kv.layout.page_bytes.index(size))
            ends = (torch.as_tensor(offsets // size, device=pages.device) for offsets in (sources, targets))
            for source, target in zip(*(torch.split(end, max(1, MOVE_BYTES // size)) for end in ends), strict=True):
                pages.index_copy_(0, target, pages.index_select(0, source))
        case Spliced():
            kv.splice(*effect)
