"""The host tier's bookkeeping for moving KV between nodes. `fetch` transfers the pages themselves."""

import numpy as np

from kvtide.core.host.slots import SlotManager
from kvtide.core.pages.labels import DEAD
from kvtide.core.pages.pool import ABSENT, PagePool
from kvtide.core.protocol.host import HoldPages, ListHottest
from kvtide.core.protocol.rank import Outcome


def hold_pages(slots: SlotManager, rank: int, hold: HoldPages) -> None:
    """Hold staged pages for a suspended sequence. What goes beyond the rank's grant is borrowed."""
    pages = slots.pool.find(hold.keys)
    pages = pages[pages != ABSENT]
    slots.hold_slots(rank, hold.owner, pages)
    if hold.label == DEAD:
        slots.pool.mark_dead(pages)


def list_hottest(pool: PagePool, request: ListHottest) -> Outcome:
    """Return the pages that the tier would evict last, in that order. So a block comes after its prefix."""
    pages = np.flatnonzero(pool.keyed & (pool.labels != DEAD))
    pages = pages[np.argsort(-pool.evict_order[pages], kind="stable")]
    pages = pages[pool.sizes[pages].cumsum() <= request.most_bytes]
    return Outcome(request.handle, keys=pool.keys_of(pages), labels=pool.labels[pages])
