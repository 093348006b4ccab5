"""Carrying out the core's edits on a pool, in order, on the compute stream."""

import torch

from kvtide.core.pages.pool import Effect, Freed, Moved, Spliced
from kvtide.memory.pool import Pool
from kvtide.ops.paged import PagedKV

MOVE_BYTES = 64 << 20  # the most that a move holds outside the pool


@torch.inference_mode()
def apply_effect(kv: PagedKV, effect: Effect) -> None:
    if isinstance(effect, Spliced):
        kv.splice(*effect)
    else:
        move_pages(kv.pool, effect)


@torch.inference_mode()
def move_pages(pool: Pool, effect: Effect) -> None:
    """Carry out a `Moved`, whatever the pages' format. An engine that cannot shift needs no other effect."""
    if isinstance(effect, Moved):
        size, sources, targets = effect
        pages = pool.pages(pool.layout.page_bytes.index(size))
        # Without `non_blocking`, sending the numbers would wait for a step in flight.
        ends = (torch.from_numpy(offsets // size).to(pages.device, non_blocking=True) for offsets in (sources, targets))
        for source, target in zip(*(torch.split(end, max(1, MOVE_BYTES // size)) for end in ends), strict=True):
            pages.index_copy_(0, target, pages.index_select(0, source))


@torch.inference_mode()
def zero_pages(pool: Pool, freed: Freed) -> None:
    pages = pool.pages(pool.layout.page_bytes.index(freed.size))
    pages.index_fill_(0, torch.from_numpy(freed.offsets // freed.size).to(pages.device, non_blocking=True), 0)
