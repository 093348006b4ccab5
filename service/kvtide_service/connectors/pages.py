"""Loading and storing an engine's pages, in the client's thread, and viewing the engine's tensors as pools of pages."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtide.core.pages.arrays import Flags, Ints
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import Complete, PrepareLoad, PrepareStore
from kvtide.errors import InputError
from kvtide_service.connectors.copier import Fence
from kvtide_service.connectors.session import Session

PIECE_BYTES = 256 << 20
PIECES = 4  # a PrepareStore is all or none, so one is at most this part of the tier


class Pages(NamedTuple):
    keys: list[Key]
    pools: Ints  # which of the client's pools each lies in
    numbers: Ints  # each page's index in that pool
    depths: Ints  # each block's position in its sequence
    labels: Ints

    def select(self, at: Ints) -> "Pages":
        return Pages([self.keys[n] for n in at.tolist()], *(column[at] for column in self[1:]))


def evict_order(depths: Ints) -> Ints:
    """Return the eviction order of blocks released now, relative to the tier's clock. Deeper blocks go first."""
    order: Ints = EvictionBonus().evict_order(0, 0, 1, 0) - depths
    return order


async def load(session: Session, pages: Pages, after: Fence) -> Flags:
    """Copy the pages that the tier has into the pools. Returns which have arrived. The others may hold anything."""
    arrived = np.zeros(len(pages.keys), np.bool_)
    if (slots := await session.request(PrepareLoad(0, pages.keys))) is None:
        return arrived
    try:
        if session.copier:
            at = slots.indices
            report = await session.copier.copy("onboard", pages.pools[at], pages.numbers[at], slots, after)
            arrived[at] = report.ok and not session.link.closed.is_set()
    finally:
        session.ops.complete(Complete(slots.op))
    return arrived


async def store(session: Session, pages: Pages, after: Fence, intact: Callable[[Ints], Flags]) -> bool:
    """Write those pages that the tier lacks. Returns whether it had room for all.

    The engine does not wait for this, and may reuse a page at any time. Given indices into `pages`, `intact` says which
    it has not reused. A copy is published only if all its pages are still intact once it has ended.
    """
    remaining = np.arange(len(pages.keys))
    while (copier := session.copier) and len(remaining := remaining[intact(remaining)]):
        sizes = np.array(copier.page_bytes)[pages.pools[remaining]]
        count = max(1, int(sizes.cumsum().searchsorted(min(PIECE_BYTES, session.ops.grant.bytes // PIECES), "right")))
        piece = pages.select(remaining[:count])
        prepare = PrepareStore(0, piece.keys, sizes[:count], None, evict_order(piece.depths), piece.labels)
        slots = await session.request(prepare)
        if slots is None or session.copier is None:
            return False
        done = Complete(slots.op)
        at = slots.indices
        try:
            if len(at):
                report = await copier.copy("offload", piece.pools[at], piece.numbers[at], slots, after)
                if not report.ok:
                    return False
                if not intact(remaining[at]).all():
                    continue
                done = Complete(slots.op, True, report.unpacked)
        finally:
            session.ops.complete(done)
        remaining = remaining[count:]
    return not len(remaining)


def as_pool(tensor: Tensor, pages: int, page_stride: int, page: Iterable[tuple[int, int]]) -> Tensor:
    """Return a view as uint8 [pages, fragments, fragment_bytes], which starts where `tensor` starts.

    `page` has the length and stride of each of one page's dimensions. Strides count elements of `tensor`.
    """
    size = tensor.element_size()
    given = sorted((stride, length) for length, stride in page if length > 1)
    runs = [(1, size)]  # stride and length in bytes, innermost first
    for stride, length in given:
        if stride * size == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0], runs[-1][1] * length
        else:
            runs.append((stride * size, length))
    if len(runs) > 2:
        raise InputError(
            f"kvtide cannot move pages with the strides and lengths {given}: their pieces are not evenly spaced. "
            "Choose another KV layout."
        )
    (_, fragment_bytes), (fragment_stride, fragments) = [*runs, (runs[0][1], 1)][:2]
    shape = pages, fragments, fragment_bytes
    strides = page_stride * size, fragment_stride, 1
    pool = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return pool.set_(tensor.untyped_storage(), int(tensor.storage_offset()) * size, shape, strides)
