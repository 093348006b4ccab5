"""The pages of one tier: who holds them, what they contain, and where they lie."""

from collections.abc import Mapping
from operator import mul
from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Flags, Ints, Stack, joined, total, widen
from kvtide.core.pages.eviction import EVICT_FIRST, Eviction
from kvtide.core.pages.hash_table import ABSENT as ABSENT
from kvtide.core.pages.hash_table import Index
from kvtide.core.pages.keys import PADDED, Key, padded, unpadded
from kvtide.core.pages.labels import DEAD, bytes_by_tenant
from kvtide.core.pages.slabs import Slabs

ONE = np.array(1, np.int32)  # numpy takes as long to convert a Python int as to add it to a request's pages


class Usage(NamedTuple):
    """A tier's bytes. The first four add up to the total."""

    free: int = 0
    cached: int = 0
    held: int = 0
    in_flight: int = 0
    total: int = 0


class Shortfall(NamedTuple):
    needed_bytes: int
    available_bytes: int


class Change(NamedTuple):
    """These keys have come to a tier, or have left it."""

    stored: bool
    keys: list[Key]


class Freed(NamedTuple):
    """These pages' contents are no longer wanted."""

    size: int
    offsets: Ints


class Moved(NamedTuple):
    """These pages must be copied within their tier, before anything else is done to it."""

    size: int
    sources: Ints
    targets: Ints


class Spliced(NamedTuple):
    """These tokens' KV must be copied, in ascending order, with K rotated by `shift` positions."""

    group: int
    source: tuple[Ints, Ints]  # page numbers, and places in them
    target: tuple[Ints, Ints]
    shift: int


Effect = Freed | Moved | Spliced


class PagePool:
    """Every page is free, cached (keyed, with no holder), held, or in flight (held by a copy).

    Only cached pages can be evicted, and pages in flight never move. A page's id stays the same when it moves.
    No method takes the same page twice in one call.
    """

    def __init__(self, slab_bytes: int) -> None:
        self.slabs = Slabs(slab_bytes)
        self.total_bytes = 0
        self.used_bytes = 0
        self.cached_bytes = 0
        self.in_flight_bytes = 0
        self.tenant_bytes = NO_INTS  # of the pages in use, once there are several tenants to count
        self.max_evict_order = 0  # of all the times until which pages have been kept
        self.effects: list[Effect] = []  # for the shell to carry out, in order
        self._changes: list[Change] = []  # since the shell last looked, in order
        # By page id.
        self.offsets = np.zeros(1, np.int64)
        self.sizes = np.zeros(1, np.int64)
        self.ref_counts = np.zeros(1, np.int32)
        self.copies = np.zeros(1, np.int32)
        self.keyed = np.zeros(1, np.bool_)
        self.evict_order = np.zeros(1, np.int64)  # once cached, the page with the earliest time goes first
        self.labels = np.zeros(1, np.int64)  # whoever claims a page sets its label, with `label`
        self._spare_ids = Stack()
        self._index = Index(PADDED)
        self._eviction = Eviction()

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.used_bytes

    def room_bytes(self, *, evict: bool) -> int:
        """The most that a claim can have."""
        return self.free_bytes + self.cached_bytes * evict

    def take_effects(self) -> list[Effect]:
        effects, self.effects = self.effects, []
        return effects

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    def take_changes(self) -> list[Change]:
        """Return the keys that were stored and removed since the last call, in order."""
        changes, self._changes = self._changes, []
        return changes

    def report_all_keys(self) -> None:
        """List every key as new, for a listener that knows of none."""
        self._changes = [Change(True, self.keys_of(np.flatnonzero(self.keyed)))]

    def usage(self) -> Usage:
        held = self.used_bytes - self.cached_bytes - self.in_flight_bytes
        return Usage(self.free_bytes, self.cached_bytes, held, self.in_flight_bytes, self.total_bytes)

    def grow(self, slabs: int, total_bytes: int) -> None:
        self.slabs.grow(slabs)
        self.total_bytes = total_bytes

    def shrink(self, slabs: int) -> int:
        """Give up the top slabs, and their bytes, down to this many. Returns how many are left.

        The coldest pages are evicted until the rest fit, and those that lie too high are moved down. It stops short
        where held pages need the room, or at a page in flight. The top is unused once the effects are carried out.
        """
        slab_bytes, slabs = self.slabs.slab_bytes, max(slabs, self._fewest_slabs(self.ref_counts > 0))
        if slabs >= self.slabs.count:
            return self.slabs.count
        while (excess := self._fewest_slabs(self.sizes > 0) - slabs) > 0:
            self.evict(max((excess - 1) * slab_bytes, slab_bytes // 16 + 1))
        high = dict(self.by_size(np.flatnonzero((self.offsets >= slabs * slab_bytes) & (self.sizes > 0))))
        wants = {size: len(pages) for size, pages in high.items()}
        self.total_bytes -= (self.slabs.count - slabs) * slab_bytes
        self.slabs.shrink(slabs, wants)
        self._compact(wants)
        for size, pages in high.items():
            self._move(size, pages, self.slabs.take(size, len(pages)))
        return slabs

    def pack(self) -> int:
        """Move the pages down, evicting none. Returns the slabs that they then lie in, at most."""
        whole = self.slabs.count, self.total_bytes
        slabs = self.shrink(self._fewest_slabs(self.sizes > 0))
        self.grow(*whole)
        return slabs

    def bytes_of(self, pages: Ints) -> int:
        if size := self.slabs.only_size:
            return size * int(np.count_nonzero(pages))
        return total(self.sizes[pages])

    def find(self, keys: list[Key]) -> Ints:
        """The page of each key, or ABSENT."""
        return self._index.find(padded(keys))

    def keys_of(self, pages: Ints) -> list[Key]:
        return unpadded(self._index.items[pages])

    def claim(self, wants: Mapping[int, int], *, evict: bool) -> dict[int, Ints] | Shortfall:
        """Hold `wants[size]` blank pages of each size. Takes all of them or none."""
        needed, free = sum(map(mul, wants, wants.values())), self.free_bytes
        if needed > (available := self.room_bytes(evict=evict)):
            return Shortfall(needed, available)
        if needed > free:
            self.evict(needed - free)
        while self.slabs.lacking(wants) > 0 and not self._compact(wants):
            # If the pages would fit, copies keep their slabs from being cleared, and no eviction changes that.
            if not (evict and self.cached_bytes) or self.slabs.needed(wants) <= self.slabs.count:
                return Shortfall(needed, self.free_bytes)
            self.evict(self.slabs.slab_bytes)
        return {size: self._allocate(size, count) for size, count in wants.items()}

    def set_labels(self, pages: Ints, labels: Ints | int) -> None:
        """Say whose the pages are that have just been claimed."""
        self.labels[pages] = labels
        if len(self.tenant_bytes):
            self.tenant_bytes += self.by_tenant(pages.ravel())

    def count_tenants(self, tenants: int) -> None:
        self.tenant_bytes = bytes_by_tenant(self.labels, self.sizes, tenants) if tenants > 1 else NO_INTS

    def by_tenant(self, pages: Ints) -> Ints:
        return bytes_by_tenant(self.labels[pages], self.sizes[pages], len(self.tenant_bytes))

    def hold(self, pages: Ints) -> None:
        ref_counts = self.ref_counts[pages]
        self.ref_counts[pages] = ref_counts + ONE
        if len(woken := pages[np.logical_not(ref_counts)]):
            self._eviction.remove(woken)
            self.cached_bytes -= self.bytes_of(woken)

    def release(self, pages: Ints, *, keep: bool = True) -> None:
        """Drop one hold on each page. One that nobody holds stays cached if `keep` is set and it has a live key."""
        self.ref_counts[pages] = ref_counts = self.ref_counts[pages] - ONE
        idle = pages[np.logical_not(ref_counts)]
        if keep:
            keyed = self.keyed[idle] & (self.labels[idle] != DEAD)
            cached, idle = idle[keyed], idle[~keyed]
            if len(cached):
                self._eviction.add(cached, self.evict_order[cached])
                self.cached_bytes += self.bytes_of(cached)
        if len(idle):
            self._free(idle)

    def raise_evict_order(self, pages: Ints, until: Ints) -> None:
        """Keep held pages until these times at least. They never fall, so a prefix outlasts all that follows it."""
        self.evict_order[pages] = np.maximum(self.evict_order[pages], until)
        if len(until):
            self.max_evict_order = max(self.max_evict_order, until.item(until.argmax()))

    def set_evict_order(self, pages: Ints, order: Ints | int) -> None:
        """Set the eviction order of held pages, even if that lowers it."""
        self.evict_order[pages] = order

    def begin_copy(self, pages: Ints) -> None:
        """Hold the pages for a copy, and keep them where they are."""
        self.hold(pages)
        copies = self.copies[pages]
        self.copies[pages] = copies + 1
        self.in_flight_bytes += self.bytes_of(pages[copies == 0])

    def end_copy(self, pages: Ints, *, keep: bool = True) -> None:
        copies = self.copies[pages] - 1
        self.copies[pages] = copies
        self.in_flight_bytes -= self.bytes_of(pages[copies == 0])
        self.release(pages, keep=keep)

    def publish(self, keys: list[Key], pages: Ints) -> Ints:
        """Give held pages their keys. Returns the page that has each key now: another one, if it was there first.

        A page that has a key may be given only that one again.
        """
        named = self._index.add(padded(keys), pages)
        self.keyed[named] = True
        self._changes.append(Change(True, keys))
        return named

    def unpublish(self, pages: Ints) -> None:
        """Take the keys from held pages, which are about to change or to go."""
        if not len(pages := pages[self.keyed[pages]]):
            return
        self._changes.append(Change(False, self.keys_of(pages)))
        self._index.remove(pages)
        self.keyed[pages] = False

    def hold_coldest(self, size_bytes: int) -> Ints:
        """Hold the next victims, up to the first that brings them to `size_bytes`."""
        pages = self._take_coldest(size_bytes)
        self.ref_counts[pages] = 1
        return pages

    def evict(self, size_bytes: int) -> None:
        self._free(self._take_coldest(size_bytes))

    def set_eviction(self, eviction: Eviction) -> None:
        """Another order can take over only while no page is cached."""
        self._eviction = eviction

    def purge(self, mask: int, bits: int) -> int:
        """Mark the pages whose labels have these bits as dead. Returns the bytes that this frees at once."""
        return self.mark_dead(np.flatnonzero((self.labels & mask == bits) & (self.sizes > 0)))

    def mark_dead(self, pages: Ints) -> int:
        """Free these pages, each once nobody holds it. Returns the bytes that this frees at once."""
        used_bytes = self.used_bytes
        self.hold(pages)
        self.labels[pages] = DEAD
        self.count_tenants(len(self.tenant_bytes))
        self.release(pages)
        return used_bytes - self.used_bytes

    def by_size(self, pages: Ints) -> list[tuple[int, Ints]]:
        """Of pages that are in use."""
        if len(pages) and self.slabs.only_size:
            return [(self.slabs.only_size, pages)]
        sizes = self.sizes[pages]
        return [(size, some) for size in self.slabs.sizes() if len(some := pages[sizes == size])]

    def _take_coldest(self, size_bytes: int) -> Ints:
        victims, largest = [], max(self.slabs.sizes(), default=1)
        while size_bytes > 0 and self.cached_bytes:
            victims.append(self._eviction.pop(max(1, size_bytes // largest)))
            taken = self.bytes_of(victims[-1])
            self.cached_bytes -= taken
            size_bytes -= taken
        return joined(victims)

    def _allocate(self, size: int, count: int) -> Ints:
        if count > len(self._spare_ids):
            self._add_ids(count, self.free_bytes // size)
        pages = self._spare_ids.pop(count)
        self.offsets[pages] = self.slabs.take(size, count)
        self.sizes[pages] = size
        self.evict_order[pages] = EVICT_FIRST
        self.ref_counts[pages] = 1
        self.used_bytes += size * count
        return pages

    def _add_ids(self, count: int, room: int) -> None:
        """An id costs memory, so add few beyond the pages that there is `room` for."""
        old = len(self.sizes)
        new = old + max(count, min(old // 8, max(room, old // 64)))
        self.offsets, self.sizes = widen(self.offsets, new), widen(self.sizes, new)
        self.ref_counts, self.copies = widen(self.ref_counts, new), widen(self.copies, new)
        self.keyed = widen(self.keyed, new)
        self.evict_order, self.labels = widen(self.evict_order, new), widen(self.labels, new)
        self._index.cover(new)
        self._spare_ids.push(np.arange(new - 1, old - 1, -1))

    def _free(self, pages: Ints) -> None:
        self.unpublish(pages)
        if len(self.tenant_bytes):
            self.tenant_bytes -= self.by_tenant(pages)
        for size, some in self.by_size(pages):
            offsets = self.offsets[some]
            self.slabs.give(size, offsets)
            self.effects.append(Freed(size, offsets))
            self.used_bytes -= size * len(some)
        self.sizes[pages] = 0
        self._spare_ids.push(pages)

    def _fewest_slabs(self, chosen: Flags) -> int:
        """To hold these pages, and the spare bytes that let the total be had in any mix of sizes."""
        sizes, slabs = self.sizes[chosen], self.slabs
        by_bytes = slabs.count - (self.total_bytes - int(sizes.sum())) // slabs.slab_bytes
        return max(by_bytes, slabs.fewest(sizes, self.offsets[self.copies > 0]))

    def _compact(self, wants: Mapping[int, int]) -> bool:
        """Pack the classes that have room to spare, so that the others can have their slabs. True if that is enough."""
        if self.slabs.needed(wants) > self.slabs.count:
            return False
        fixed = self.offsets[self.copies > 0]
        for size in self.slabs.sizes():
            surplus, lacking = self.slabs.surplus(size, wants.get(size, 0)), self.slabs.lacking(wants)
            if surplus <= 0 or lacking <= 0:
                continue
            # This scans the whole tier, so take enough that the next scan is far off.
            slabs = self.slabs.take_back(size, min(surplus, max(lacking, surplus // 2)), fixed)
            pages = np.flatnonzero((self.sizes == size) & np.isin(self.offsets // self.slabs.slab_bytes, slabs))
            if len(pages):
                self._move(size, pages, self.slabs.rehouse(size, len(pages)))
        return self.slabs.lacking(wants) <= 0

    def _move(self, size: int, pages: Ints, targets: Ints) -> None:
        sources = self.offsets[pages]
        self.offsets[pages] = targets
        self.effects += [Moved(size, sources, targets), Freed(size, sources)]
