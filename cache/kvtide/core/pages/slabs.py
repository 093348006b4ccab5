"""Where pages lie: memory cut into slabs, each lent to one size class."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Ints, Stack, widen

HOST_SLAB_BYTES = 64 << 20  # pinning this much delays other CUDA calls by a few milliseconds at most
OS_PAGE_BYTES = 4096
POOL_EXCESS_BYTES = 16 << 20  # a pool may exceed what was asked for by this, or by 1% if that is more


class Geometry(NamedTuple):
    """How a pool or an arena is cut up."""

    slab_bytes: int
    slabs: int

    @property
    def size_bytes(self) -> int:
        return self.slab_bytes * self.slabs

    def capacity_bytes(self, page_bytes: Sequence[int]) -> int:
        """The bytes that are sure to fit, in any mix of these sizes."""
        usable = min(self.slab_bytes - self.slab_bytes % size for size in page_bytes)
        return max(0, self.slabs - _spare_slabs(self.slab_bytes, page_bytes)) * usable


def _spare_slabs(slab_bytes: int, page_bytes: Sequence[int]) -> int:
    """Each class with several pages to a slab may leave one slab part empty."""
    return max(0, sum(slab_bytes // size > 1 for size in set(page_bytes)) - 1)


def pool_geometry(page_bytes: Sequence[int], pool_bytes: int) -> Geometry:
    """Slabs that every page size divides, so that each group can see the whole pool as one array of its pages.

    They hold `pool_bytes` in any mix if that takes only a little more. Otherwise the capacity gives way.
    """
    slab_bytes = math.lcm(*page_bytes)
    if len(set(page_bytes)) == 1:
        return Geometry(slab_bytes, pool_bytes // slab_bytes)
    enough = -(-pool_bytes // slab_bytes) + _spare_slabs(slab_bytes, page_bytes)
    return Geometry(slab_bytes, min(enough, (pool_bytes + max(pool_bytes // 100, POOL_EXCESS_BYTES)) // slab_bytes))


def arena_geometry(page_bytes: Sequence[int], budget_bytes: int) -> Geometry:
    """Slabs that waste little on the largest page, and that are small beside the budget. They never exceed it."""
    largest = max(page_bytes)
    pages = max(1, min(HOST_SLAB_BYTES, budget_bytes // 64) // largest)
    slab_bytes = -(-pages * largest // OS_PAGE_BYTES) * OS_PAGE_BYTES
    return Geometry(slab_bytes, budget_bytes // slab_bytes)


class Slabs:
    """Hands out offsets by size. A class takes a slab when it is full, and gives slabs up when another class asks."""

    def __init__(self, slab_bytes: int) -> None:
        self.slab_bytes = slab_bytes
        self.count = 0
        self.only_size = 0  # while all the pages that have been taken were of one size
        self._unlent = Stack()
        self._class_of = NO_INTS  # by slab: the size that it is lent to, or 0
        self._free: dict[int, Stack] = defaultdict(Stack)
        self._used: dict[int, int] = defaultdict(int)

    def grow(self, count: int) -> None:
        self._unlent.push(np.arange(count - 1, self.count - 1, -1))
        if count > len(self._class_of):
            self._class_of = widen(self._class_of, max(count, 2 * len(self._class_of)))
        self.count = count

    def shrink(self, count: int, homeless: Mapping[int, int]) -> None:
        """Forget the slabs from `count` on. The caller must `take` room for the `homeless[size]` pages in them."""
        for stack, end in [(self._unlent, count), *((free, count * self.slab_bytes) for free in self._free.values())]:
            values = stack.pop(len(stack))
            stack.push(values[values < end][::-1])
        for size, pages in homeless.items():
            self._used[size] -= pages
        self._class_of[count:] = 0
        self.count = count

    def fewest(self, sizes: Ints, fixed_offsets: Ints) -> int:
        """The fewest slabs, from the bottom, that could hold pages of these sizes. The fixed ones are among them."""
        fixed = np.unique(fixed_offsets // self.slab_bytes)
        classes, pages = np.unique(sizes, return_counts=True)
        stuck = (self._class_of[fixed] == classes[:, None]).sum(axis=1)
        return int(max(np.maximum(-(-pages // (self.slab_bytes // classes)), stuck).sum(), fixed.max(initial=-1) + 1))

    def needed(self, wants: Mapping[int, int]) -> int:
        """The fewest slabs that hold what is here and `wants[size]` more pages of each size."""
        return sum(
            -(-(self._used[size] + wants.get(size, 0)) // (self.slab_bytes // size)) for size in {*self._used, *wants}
        )

    def lacking(self, wants: Mapping[int, int]) -> int:
        """How many slabs must be taken back from their classes before `take` can serve these wants."""
        slabs = -len(self._unlent)
        for size, count in wants.items():
            slabs += max(0, -self.surplus(size, count))
        return slabs

    def surplus(self, size: int, wanted: int) -> int:
        """The whole slabs that a class could give up, if it were packed, after `wanted` more pages."""
        return (len(self._free[size]) - wanted) // (self.slab_bytes // size)

    def sizes(self) -> list[int]:
        return list(self._free)

    def take(self, size: int, count: int) -> Ints:
        free = self._free[size]
        if count > len(free):
            slabs = self._unlent.pop(-self.surplus(size, count))
            self._class_of[slabs], self.only_size = size, size * (len(self._free) == 1)
            within = np.arange(self.slab_bytes // size) * size
            free.push((slabs[:, None] * self.slab_bytes + within).ravel()[::-1])
        self._used[size] += count
        return free.pop(count)

    def give(self, size: int, offsets: Ints) -> None:
        self._used[size] -= len(offsets)
        self._free[size].push(offsets)

    def take_back(self, size: int, count: int, fixed_offsets: Ints) -> Ints:
        """Take up to `count` of a class's emptiest slabs from it, none with a fixed page. Returns those slabs.

        The caller must `rehouse` the pages that lie in them.
        """
        free = self._free[size].pop(len(self._free[size]))
        room = np.bincount(free // self.slab_bytes, minlength=self.count)
        eligible = self._class_of[: self.count] == size
        eligible[fixed_offsets // self.slab_bytes] = False
        slabs = np.flatnonzero(eligible)
        slabs = slabs[np.argsort(-room[slabs], kind="stable")[:count]]
        self._class_of[slabs] = 0
        self._unlent.push(slabs)
        self._free[size].push(free[self._class_of[free // self.slab_bytes] == size])
        return slabs

    def rehouse(self, size: int, count: int) -> Ints:
        """New offsets for pages whose slab was taken back."""
        return self._free[size].pop(count)
