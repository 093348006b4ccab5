"""Eviction under tenants' quotas and Retain's priorities."""

from bisect import bisect_left

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Flags, Floats, Ints, nonzero, widen
from kvtide.core.pages.eviction import EVICT_FIRST, HeapEvictor, Queues
from kvtide.core.pages.keys import Key, page_keys
from kvtide.core.pages.labels import bytes_by_tenant, tenants_of
from kvtide.core.pages.pool import PagePool
from kvtide.core.protocol.host import PrepareStore
from kvtide.core.protocol.rank import EvictionConfig

USUAL_PRIORITY = 35
TOP_PRIORITY = 100
LEVELS = TOP_PRIORITY + 2  # a page's level is its priority + 1, or 0 if its order is EVICT_FIRST
USUAL_LEVEL = USUAL_PRIORITY + 1
POP_DIVISOR = 256  # the tenant to evict from is chosen again after this fraction of the tier


class QuotaEviction:
    """An `Evictor` with a queue for each tenant and level. It is installed once there are tenants or priorities.

    Pages below the usual priority go first. After that the victim is of a tenant that is over its quota, or else of
    the one nearest to it. Eviction order chooses among those tenants, and priority among the chosen tenant's pages.

    A quota is a share of a node's pools and host tier together, so a tenant that goes quiet keeps its blocks up to
    that. Reserved room and slots that are being copied count as their tenant's.
    """

    def __init__(self, pool: PagePool, groups: int, queues: Queues | None = None) -> None:
        self.groups = groups
        self._pool = pool
        self._installed = False
        self._priorities: dict[Key, int] = {}  # by block, where it is not the usual one
        self._shares = np.ones(1)  # by tenant: its quota, as a fraction
        self._queues = queues or HeapEvictor()  # a queue's number is tenant x LEVELS + level
        self._queue_of = NO_INTS  # by page
        self._cached_bytes = np.zeros((1, LEVELS), np.int64)  # [tenants, levels]
        self._levels = [0, USUAL_LEVEL]  # the few that a page may have, ascending
        # Only for a host tier, whose quotas cover the whole node.
        self._rank_bytes: dict[int, Ints] = {}  # by rank: each tenant's bytes on its device
        self._held_bytes: Ints | int = 0  # by tenant: slots that are held, or are about to be

    @property
    def eviction_config(self) -> EvictionConfig:
        return EvictionConfig(self._priorities, tuple(self._shares.tolist()))

    def configure(self, config: EvictionConfig) -> None:
        """Add the config's priorities. A config with shares replaces all that came before."""
        if not (self._installed or config.priorities or len(config.shares) > 1):
            return
        pool = self._pool
        if config.shares:
            self._rank_bytes = {}
            self._held_bytes = 0
            if self._installed and len(config.shares) == len(self._shares) and config.priorities == self._priorities:
                self._shares = np.array(config.shares)  # every page stays in its queue
                return
        if config.shares or not self._installed:
            pages = np.flatnonzero(pool.keyed)
        else:
            changed = list(config.priorities)
            pages = nonzero(pool.find([key for group in range(self.groups) for key in page_keys(changed, group)]))
        pool.hold(pages)  # so that the release puts each in its new queue
        if config.shares:
            self._shares = np.array(config.shares)
            self._priorities = {}
            self._cached_bytes = np.zeros((len(config.shares), LEVELS), np.int64)
            self._levels = [0, USUAL_LEVEL]
            pool.count_tenants(len(config.shares))
        self._levels = sorted({*self._levels, *(priority + 1 for priority in config.priorities.values())})
        for key, priority in config.priorities.items():
            self._priorities[key] = priority
            if priority == USUAL_PRIORITY:
                del self._priorities[key]
        pool.set_eviction(self)
        self._installed = True
        pool.release(pages)

    def quota_left_bytes(self, labels: Ints, reserved_bytes: Ints) -> Floats:
        """Return what each tenant can add to a device before its own pages are evicted, given the running sequences."""
        used = self._cached() + bytes_by_tenant(labels, reserved_bytes, len(self._shares))
        left: Floats = np.maximum(self._shares * self._pool.total_bytes - used, 0)
        return left

    def count_rank(self, rank: int, store: PrepareStore) -> None:
        """Note each tenant's bytes on a rank's device. A tenant that fills the devices keeps less in the host tier."""
        if len(store.tenant_bytes) == len(self._shares):
            self._rank_bytes[rank] = store.tenant_bytes

    def forget_rank(self, rank: int) -> None:
        self._rank_bytes.pop(rank, None)

    def within_quota(self, store: PrepareStore) -> Flags:
        """Return which of a store's pages a host tier should accept.

        Slots cannot be evicted while they are copied. So a tenant may hold only what its quota allows, or what the
        other tenants do not need for their quotas: their pages on the devices may be offloaded soon too.
        """
        pool = self._pool
        tenants = len(self._shares)
        if tenants == 1 or not len(store.labels):
            return np.ones(len(store.keys), np.bool_)
        on_devices = self._device_bytes()
        held = pool.tenant_bytes - self._cached() + bytes_by_tenant(store.labels, store.sizes, tenants)
        self._held_bytes = held
        quotas = self._shares * (pool.total_bytes + on_devices.sum())
        needed = np.minimum(quotas, self._cached(USUAL_LEVEL) + held + on_devices)
        fits: Flags = (held + on_devices <= quotas) | (held + needed.sum() - needed <= pool.total_bytes)
        return fits[tenants_of(store.labels, tenants)] | (store.owner is not None)

    def add(self, pages: Ints, order: Ints) -> None:
        pool = self._pool
        levels: Ints | int = USUAL_LEVEL
        if self._priorities:
            levels = np.array([self._priorities.get(key[:32], USUAL_PRIORITY) for key in pool.keys_of(pages)]) + 1
        queues = tenants_of(pool.labels[pages], len(self._shares)) * LEVELS + np.where(order == EVICT_FIRST, 0, levels)
        if len(self._queue_of) < len(pool.sizes):
            self._queue_of = widen(self._queue_of, len(pool.sizes))
        self._queue_of[pages] = queues
        self._count(pages, 1)
        if len(distinct := set(queues.tolist())) == 1:
            self._queues.add(pages, order, distinct.pop())
            return
        by_queue = queues.argsort(kind="stable")
        ascending = queues[by_queue]
        for queue in distinct:
            chosen = by_queue[slice(*ascending.searchsorted([queue, queue + 1]))]
            self._queues.add(pages[chosen], order[chosen], queue)

    def remove(self, pages: Ints) -> None:
        self._queues.remove(pages)
        self._count(pages, -1)

    def pop(self, count: int) -> Ints:
        victims = self._queues.pop(min(count, len(self._queue_of) // POP_DIVISOR + 1), self._victim_queue())
        self._count(victims, -1)
        return victims

    def _victim_queue(self) -> int:
        for level in self._levels[: self._levels.index(USUAL_LEVEL)]:
            if len(tenants := self._cached_bytes[:, level].nonzero()[0]):
                return int(tenants[0] * LEVELS + level)
        cached = self._cached()
        on_devices = self._device_bytes()
        # By tenant: the total size at which its use would be exactly its quota.
        use = np.where(cached > 0, (cached + self._held_bytes + on_devices) / self._shares, 0)
        over = np.flatnonzero((use > self._pool.total_bytes + on_devices.sum()) | (use == use.max()))
        queues = (over[:, None] * LEVELS + self._levels).ravel()
        with_pages: list[int] = queues[self._cached_bytes.ravel()[queues] > 0].tolist()
        coldest = min(with_pages, key=self._queues.peek)
        return with_pages[bisect_left(with_pages, coldest - coldest % LEVELS)]  # that tenant's lowest level

    def _cached(self, least_level: int = 0) -> Ints:
        """Return each tenant's cached bytes from this level up."""
        cached: Ints = self._cached_bytes[:, [level for level in self._levels if level >= least_level]].sum(axis=1)
        return cached

    def _device_bytes(self) -> Ints:
        return sum(self._rank_bytes.values(), np.zeros(len(self._shares), np.int64))

    def _count(self, pages: Ints, sign: int) -> None:
        np.add.at(self._cached_bytes.ravel(), self._queue_of[pages], sign * self._pool.sizes[pages])
