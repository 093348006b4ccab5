"""Turns scattered slots into as few DMA copies as the slabs and the ring allow."""

from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import Ints

_LONG_BYTES = 512 << 10  # copies of this size fill the link as they are


class Runs(NamedTuple):
    """Ranges of the arena which, laid end to end, are a part's slots."""

    offsets: Ints  # in the arena
    edges: Ints  # run i is the bytes [edges[i], edges[i + 1]) of the slots laid end to end

    @property
    def size_bytes(self) -> int:
        return int(self.edges[-1])

    def cut(self, start: int, stop: int) -> "Runs":
        """The runs of the bytes [start, stop), with edges that count from `start`."""
        first, last = int(self.edges.searchsorted(start, "right")) - 1, int(self.edges.searchsorted(stop))
        offsets, edges = self.offsets[first:last].copy(), self.edges[first : last + 1] - start
        offsets[0] -= edges[0]
        edges[0], edges[-1] = 0, stop - start
        return Runs(offsets, edges)


def coalesce(offsets: Ints, slot_bytes: int, slab_bytes: int, places: Ints | None = None) -> Runs:
    """Join slots that follow one another, except across slabs: the driver refuses a copy over two registrations.

    If the other side has gaps, `places` counts where each slot's bytes lie there, and they must follow too.
    """
    if slot_bytes >= _LONG_BYTES:
        return Runs(offsets, np.arange(0, (len(offsets) + 1) * slot_bytes, slot_bytes))
    slabs, begins = offsets // slab_bytes, np.empty(len(offsets) + 1, np.bool_)
    begins[0] = begins[-1] = True
    begins[1:-1] = (offsets[1:] - offsets[:-1] != slot_bytes) | (slabs[1:] != slabs[:-1])
    if places is not None:
        begins[1:-1] |= places[1:] - places[:-1] != 1
    (firsts,) = begins.nonzero()
    return Runs(offsets[firsts[:-1]], firsts * slot_bytes)


def split(offsets: Ints, places: Ints, sizes: Ints, slab_bytes: int, range_bytes: int) -> tuple[Ints, ...]:
    """Cut copies between `offsets` and `places` wherever they would run on into their slab's next pinned range."""
    room = range_bytes - offsets % slab_bytes % range_bytes
    if not (over := sizes > room).any():
        return offsets, places, sizes
    rest = split((offsets + room)[over], (places + room)[over], (sizes - room)[over], slab_bytes, range_bytes)
    return tuple(map(np.append, (offsets, places, np.minimum(sizes, room)), rest))
