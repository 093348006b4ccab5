"""Tenants' quotas and Retain's priorities, laid over a tier's order of eviction."""

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Flags, Floats, Ints, widen
from kvtide.core.pages.eviction import EVICT_FIRST, Eviction
from kvtide.core.pages.keys import Key, page_keys
from kvtide.core.pages.labels import bytes_by_tenant, tenants_of
from kvtide.core.pages.pool import ABSENT, PagePool
from kvtide.core.protocol.host import PrepareStore
from kvtide.core.protocol.rank import EvictionConfig

USUAL_PRIORITY, TOP_PRIORITY = 35, 100
LEVELS = TOP_PRIORITY + 2  # level 0 is for spare copies, and each priority is one higher
BITES = 256  # who is to give way is decided afresh after this part of the tier


class QuotaEviction(Eviction):
    """One heap for each tenant and priority. A tier with one tenant that has retained nothing does not use it.

    Whatever is below the usual priority goes first. After that the victim is of a tenant over its quota, or else of the
    one nearest to it: times choose among those tenants, and priorities among the pages of the one that is chosen.
    """

    def __init__(self, pool: PagePool, groups: int) -> None:
        super().__init__()
        self._priorities: dict[Key, int] = {}  # by block, of those that do not have the usual one
        self.pools: dict[int, Ints] = {}  # for a host tier, by rank: each tenant's bytes on the device
        self._pool, self._groups = pool, groups
        self._shares = np.ones(1)
        self._heaps: dict[int, list[tuple[int, int, Ints, Ints]]] = {}  # by shelf: tenant x LEVELS + level
        self._shelf_of = NO_INTS  # by page
        self._bytes = np.zeros(LEVELS, np.int64)  # by shelf
        self._busy: Ints | int = 0  # a host tier's bytes that are held or about to be, by tenant
        self._in_use = False

    @property
    def eviction_config(self) -> EvictionConfig:
        return EvictionConfig(self._priorities, tuple(self._shares.tolist()))

    def configure(self, eviction_config: EvictionConfig) -> None:
        if not (self._in_use or eviction_config.priorities or len(eviction_config.shares) > 1):
            return
        pool, changed = self._pool, list(eviction_config.priorities)
        if eviction_config.shares or not self._in_use:
            pages = np.flatnonzero(pool.keyed)
        else:
            pages = pool.find([key for group in range(self._groups) for key in page_keys(changed, group)])
            pages = pages[pages != ABSENT]
        pool.hold(pages)
        if eviction_config.shares:
            self._shares, self._priorities, self.pools, self._busy = np.array(eviction_config.shares), {}, {}, 0
            self._bytes = np.zeros(len(eviction_config.shares) * LEVELS, np.int64)
            pool.count_tenants(len(eviction_config.shares))
        for key, priority in eviction_config.priorities.items():
            self._priorities[key] = priority
            if priority == USUAL_PRIORITY:
                del self._priorities[key]
        pool.set_eviction(self)
        self._in_use = True
        pool.release(pages)

    def quota_left_bytes(self, labels: Ints, reserved_bytes: Ints) -> Floats:
        """For a pool with these sequences: the bytes that each tenant can add before its own pages give way."""
        used = self._bytes.reshape(-1, LEVELS).sum(axis=1) + bytes_by_tenant(labels, reserved_bytes, len(self._shares))
        left: Floats = np.maximum(self._shares * self._pool.total_bytes - used, 0)
        return left

    def count_rank(self, rank: int, reserve: PrepareStore) -> None:
        """A quota is of the whole node. So a tenant whose sequences fill the devices keeps less in the host tier."""
        if len(reserve.tenant_bytes) == len(self._shares):
            self.pools[rank] = reserve.tenant_bytes

    def forget_rank(self, rank: int) -> None:
        self.pools.pop(rank, None)

    def within_quota(self, reserve: PrepareStore) -> Flags:
        """Which of a store's pages a host tier should take.

        Slots cannot be evicted while they are copied. So a tenant may hold only what its quota allows, or what the
        others do not need for theirs: their pages on the devices may be on their way here too.
        """
        pool, tenants = self._pool, len(self._shares)
        if tenants == 1 or not len(reserve.labels):
            return np.ones(len(reserve.keys), np.bool_)
        by_level, above = self._bytes.reshape(-1, LEVELS), self._above()
        held = pool.tenant_bytes - by_level.sum(axis=1)
        self._busy = busy = held + bytes_by_tenant(reserve.labels, reserve.sizes, tenants)
        quotas = self._shares * (pool.total_bytes + above.sum())
        owed = np.minimum(quotas, by_level[:, USUAL_PRIORITY + 1 :].sum(axis=1) + busy + above)
        fits: Flags = (busy + above <= quotas) | (busy + owed.sum() - owed <= pool.total_bytes)
        return fits[tenants_of(reserve.labels, tenants)] | (reserve.owner is not None)

    def add(self, pages: Ints, until: Ints) -> None:
        pool = self._pool
        levels: Ints | int = USUAL_PRIORITY + 1
        if priorities := self._priorities:
            levels = np.array([priorities.get(key[:32], USUAL_PRIORITY) for key in pool.keys_of(pages)]) + 1
        shelves = tenants_of(pool.labels[pages], len(self._shares)) * LEVELS + levels * (until != EVICT_FIRST)
        if len(self._shelf_of) < len(pool.sizes):
            self._shelf_of = widen(self._shelf_of, len(pool.sizes))
        self._shelf_of[pages] = shelves
        self._book(pages, 1)
        for shelf in set(shelves.tolist()):
            self._heap = self._heaps.setdefault(shelf, [])
            super().add(pages[shelves == shelf], until[shelves == shelf])

    def remove(self, pages: Ints) -> None:
        super().remove(pages)
        self._book(pages, -1)

    def pop(self, count: int) -> Ints:
        self._heap = self._heaps[self._next_shelf()]
        victims = super().pop(min(count, len(self._shelf_of) // BITES + 1))
        self._book(victims, -1)
        return victims

    def _next_shelf(self) -> int:
        by_level = self._bytes.reshape(-1, LEVELS)
        if (low := by_level[:, : USUAL_PRIORITY + 1]).any():
            levels, tenants = np.nonzero(low.T)
            return int(tenants[0] * LEVELS + levels[0])
        cached, above = by_level.sum(axis=1), self._above()
        fill = (cached + self._busy + above) / self._shares * (cached > 0)
        over = np.flatnonzero((fill > self._pool.total_bytes + above.sum()) | (fill == fill.max())).tolist()
        stocked = [(tenant * LEVELS + np.flatnonzero(by_level[tenant])).tolist() for tenant in over]
        shelves: list[int] = min(stocked, key=lambda shelves: min(self._heaps[shelf][0][:2] for shelf in shelves))
        return shelves[0]

    def _above(self) -> Ints:
        return sum(self.pools.values(), np.zeros(len(self._shares), np.int64))

    def _book(self, pages: Ints, sign: int) -> None:
        np.add.at(self._bytes, self._shelf_of[pages], sign * self._pool.sizes[pages])

    def _sweep(self) -> None:
        current, queued = self._heap, 0
        for heap in self._heaps.values():
            self._heap = heap
            super()._sweep()
            heap[:] = self._heap
            queued += self._queued
        self._heap, self._queued = current, queued
