"""Loading an engine's pages from the host tier, and storing them there. Both run in a client's thread."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import Flags, Ints
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import Complete, PrepareLoad, PrepareStore
from kvtide_service.connectors.copier import Fence
from kvtide_service.connectors.session import Session

PIECE_BYTES = 256 << 20
PIECES = 4  # a Reserve is all or none, so one is at most this part of the tier


class Pages(NamedTuple):
    keys: list[Key]
    pools: Ints  # which of the client's pools each lies in
    numbers: Ints  # and where
    depths: Ints  # its block's place in its sequence
    labels: Ints

    def select(self, at: Ints) -> "Pages":
        return Pages([self.keys[n] for n in at.tolist()], *(column[at] for column in self[1:]))


def times(depths: Ints) -> Ints:
    """For blocks that are let go now, counted from now: a block goes before those that lead up to it."""
    order: Ints = EvictionBonus().evict_order(0, 0, 1, 0) - depths
    return order


async def load(session: Session, pages: Pages, after: Fence) -> Flags:
    """Returns which pages have arrived. The others may hold anything."""
    arrived = np.zeros(len(pages.keys), np.bool_)
    if (slots := await session.request(PrepareLoad(0, pages.keys))) is None:
        return arrived
    try:
        if session.copier:
            at = slots.indices
            report = await session.copier.copy("onboard", pages.pools[at], pages.numbers[at], slots, after)
            arrived[at] = report.ok and not session.link.closed.is_set()
    finally:
        session.send(Complete(slots.op))
    return arrived


async def store(session: Session, pages: Pages, after: Fence, intact: Callable[[Ints], Flags]) -> bool:
    """Write those pages that the tier lacks. Returns whether it had room for all.

    The engine does not wait for this, and may reuse a page at any time. `intact` says which of some places in `pages`
    it has not begun to, and a copy is published only if that is still true of all its pages once it has ended.
    """
    left = np.arange(len(pages.keys))
    while (copier := session.copier) and len(left := left[intact(left)]):
        sizes = np.array(copier.page_bytes)[pages.pools[left]]
        count = max(1, int(sizes.cumsum().searchsorted(min(PIECE_BYTES, session.grant.bytes // PIECES), "right")))
        piece = pages.select(left[:count])
        slots = await session.request(
            PrepareStore(0, piece.keys, sizes[:count], None, times(piece.depths), piece.labels)
        )
        if slots is None or session.copier is None:
            return False
        done, at = Complete(slots.op), slots.indices
        try:
            if len(at):
                report = await copier.copy("offload", piece.pools[at], piece.numbers[at], slots, after)
                if not report.ok:
                    return False
                if not intact(left[at]).all():
                    continue
                done = Complete(slots.op, True, report.unpacked)
        finally:
            session.send(done)
        left = left[count:]
    return not len(left)
