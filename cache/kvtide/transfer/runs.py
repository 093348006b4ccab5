"""Turns scattered slots into as few DMA copies as the slabs and the ring allow."""

from typing import NamedTuple

import numpy as np

from kvtide.core.arrays import Ints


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
    begins = np.ones(len(offsets) + 1, np.bool_)
    begins[1:-1] = (np.diff(offsets) != slot_bytes) | (offsets[1:] % slab_bytes == 0)
    if places is not None:
        begins[1:-1] |= np.diff(places) != 1
    firsts = np.flatnonzero(begins)
    return Runs(offsets[firsts[:-1]], firsts * slot_bytes)
