"""A slab allocator: memory is cut into equal slabs, and each slab holds pages of one size class."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Ints, Stack, widen

HOST_SLAB_BYTES = 64 << 20  # pinning this much delays other CUDA calls by a few milliseconds at most
SHARED_SLAB_BYTES = 256 << 20  # for pages of any size. It is pinned in pieces of the size above
SHARED_SLABS = 32  # at least, so that the slabs that lie part empty are a small part of the budget
OS_PAGE_BYTES = 4096
POOL_EXCESS_BYTES = 16 << 20  # a pool may exceed what was asked for by this, or by 1% if that is more


class Geometry(NamedTuple):
    """The size and the number of the slabs in a pool or an arena."""

    slab_bytes: int
    slabs: int

    @property
    def size_bytes(self) -> int:
        return self.slab_bytes * self.slabs

    def capacity_bytes(self, page_bytes: Sequence[int]) -> int:
        """Return the bytes that are sure to fit, in any mix of these sizes."""
        usable = self.slab_bytes - max((self.slab_bytes % size for size in page_bytes), default=0)
        return max(0, self.slabs - _spare_slabs(self.slab_bytes, page_bytes)) * usable


def _spare_slabs(slab_bytes: int, page_bytes: Sequence[int]) -> int:
    """Return the slabs that a mix of sizes can waste: a class with several pages to a slab may half fill one."""
    return max(0, sum(slab_bytes // size > 1 for size in set(page_bytes)) - 1)


def pool_geometry(page_bytes: Sequence[int], pool_bytes: int) -> Geometry:
    """Choose slabs that every page size divides, so that each group can see the pool as one array of its pages.

    They hold `pool_bytes` in any mix if that takes only a little more. Otherwise the capacity is lower.
    """
    slab_bytes = math.lcm(*page_bytes)
    if len(set(page_bytes)) == 1:
        return Geometry(slab_bytes, pool_bytes // slab_bytes)
    enough = -(-pool_bytes // slab_bytes) + _spare_slabs(slab_bytes, page_bytes)
    return Geometry(slab_bytes, min(enough, (pool_bytes + max(pool_bytes // 100, POOL_EXCESS_BYTES)) // slab_bytes))


def arena_geometry(page_bytes: Sequence[int], budget_bytes: int) -> Geometry:
    """Choose slabs that waste little on the largest page and are small beside the budget, which they never exceed."""
    largest = max(page_bytes)
    pages = max(1, min(HOST_SLAB_BYTES, budget_bytes // 64) // largest)
    slab_bytes = -(-pages * largest // OS_PAGE_BYTES) * OS_PAGE_BYTES
    return Geometry(slab_bytes, budget_bytes // slab_bytes)


def shared_geometry(budget_bytes: int) -> Geometry:
    """Choose slabs for pages whose sizes are not known yet. A slab wastes less than one page, so they are large."""
    slabs = max(SHARED_SLABS, -(-budget_bytes // SHARED_SLAB_BYTES))
    slab_bytes = max(1, budget_bytes // slabs // OS_PAGE_BYTES) * OS_PAGE_BYTES
    return Geometry(slab_bytes, budget_bytes // slab_bytes)


class Slabs:
    """Allocates offsets by size. A class takes a slab when it is full, and keeps it until another class needs it."""

    def __init__(self, slab_bytes: int) -> None:
        self.slab_bytes = slab_bytes
        self.count = 0
        self.only_size = 0  # the size of every page, or 0 if there may be several sizes
        self._unassigned = Stack()
        self._class_of = NO_INTS  # by slab: its size class, or 0
        self._free: dict[int, Stack] = defaultdict(Stack)  # by size: offsets
        self._used: dict[int, int] = defaultdict(int)  # by size: how many pages

    def grow(self, count: int) -> None:
        self._unassigned.push(np.arange(count - 1, self.count - 1, -1))
        if count > len(self._class_of):
            self._class_of = widen(self._class_of, max(count, 2 * len(self._class_of)))
        self.count = count

    def shrink(self, count: int, displaced: Mapping[int, int]) -> None:
        """Forget the slabs from `count` on. The caller must `allocate` the `displaced[size]` pages in them anew."""
        ends = [(self._unassigned, count), *((free, count * self.slab_bytes) for free in self._free.values())]
        for stack, end in ends:
            values = stack.take(len(stack))
            stack.push(values[values < end][::-1])
        for size, pages in displaced.items():
            self._used[size] -= pages
        self._class_of[count:] = 0
        self.count = count

    def fewest(self, sizes: Ints, fixed_offsets: Ints) -> int:
        """Return the fewest slabs, from the bottom, that could hold pages of these sizes if the fixed ones stay put."""
        fixed = np.unique(fixed_offsets // self.slab_bytes)
        classes, pages = np.unique(sizes, return_counts=True)
        stuck = (self._class_of[fixed] == classes[:, None]).sum(axis=1)
        return int(max(np.maximum(-(-pages // (self.slab_bytes // classes)), stuck).sum(), fixed.max(initial=-1) + 1))

    def needed(self, wants: Mapping[int, int]) -> int:
        """Return the fewest slabs that hold the present pages and `wants[size]` more pages of each size."""
        return sum(
            -(-(self._used[size] + wants.get(size, 0)) // (self.slab_bytes // size)) for size in {*self._used, *wants}
        )

    def missing(self, wants: Mapping[int, int]) -> int:
        """Return how many slabs must be reclaimed before `wants[size]` pages of each size can be allocated."""
        slabs = -len(self._unassigned)
        for size, count in wants.items():
            slabs += max(0, -self.surplus(size, count))
        return slabs

    def surplus(self, size: int, wanted: int) -> int:
        """Return the whole slabs that a class could give up, if it were packed, after `wanted` more pages."""
        return (len(self._free[size]) - wanted) // (self.slab_bytes // size)

    def sizes(self) -> list[int]:
        return list(self._free)

    def wasted_bytes(self) -> int:
        """Return the bytes at the ends of slabs that are too few for one more page."""
        return sum(
            (self._used[size] + len(free)) // (self.slab_bytes // size) * (self.slab_bytes % size)
            for size, free in self._free.items()
        )

    def allocate(self, size: int, count: int) -> Ints:
        free = self._free[size]
        if count > len(free):
            slabs = self._unassigned.take(-self.surplus(size, count))
            self._class_of[slabs] = size
            for other in self.sizes():
                if other != size and not (self._free[other] or self._used[other]):
                    del self._free[other], self._used[other]
            self.only_size = size if len(self._free) == 1 else 0
            within = np.arange(self.slab_bytes // size) * size
            free.push((slabs[:, None] * self.slab_bytes + within).ravel()[::-1])
        self._used[size] += count
        return free.take(count)

    def free(self, size: int, offsets: Ints) -> None:
        self._used[size] -= len(offsets)
        self._free[size].push(offsets)

    def reclaim(self, size: int, count: int, fixed_offsets: Ints) -> Ints:
        """Take up to `count` of a class's emptiest slabs from it, none with a fixed page. Returns those slabs.

        The caller must `relocate` the pages that lie in them.
        """
        free = self._free[size].take(len(self._free[size]))
        slabs = self._emptiest(size, count, free, fixed_offsets)
        self._class_of[slabs] = 0
        self._unassigned.push(slabs)
        self._free[size].push(free[self._class_of[free // self.slab_bytes] == size])
        return slabs

    def relocate(self, size: int, count: int) -> Ints:
        """Return new offsets for pages whose slab was reclaimed."""
        return self._free[size].take(count)

    def vacate(self, size: int, count: int, movable_offsets: Ints) -> tuple[Ints, Ints]:
        """Find room elsewhere for those of these pages that lie in the class's `count` emptiest slabs.

        Returns their indices and their new offsets. The class keeps those slabs, and fills them last. `count` must be
        within its surplus.
        """
        free = self._free[size].take(len(self._free[size]))
        slabs = self._emptiest(size, count, free, NO_INTS)
        moved = np.flatnonzero(np.isin(movable_offsets // self.slab_bytes, slabs))
        within = np.isin(free // self.slab_bytes, slabs)
        self._free[size].push(np.concatenate([movable_offsets[moved], free[within], free[~within][::-1]]))
        return moved, self.relocate(size, len(moved))

    def _emptiest(self, size: int, count: int, free_offsets: Ints, fixed_offsets: Ints) -> Ints:
        room = np.bincount(free_offsets // self.slab_bytes, minlength=self.count)
        eligible = self._class_of[: self.count] == size
        eligible[fixed_offsets // self.slab_bytes] = False
        slabs = np.flatnonzero(eligible)
        return slabs[np.argsort(-room[slabs], kind="stable")[:count]]
