"""The pages of one tier: their reference counts, their keys and their offsets."""

from collections import Counter
from collections.abc import Mapping
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.core.pages.arrays import NO_INTS, Flags, Ints, Stack, joined, total, widen
from kvtide.core.pages.eviction import EVICT_FIRST, Evictor, HeapEvictor
from kvtide.core.pages.key_index import ABSENT as ABSENT
from kvtide.core.pages.key_index import KeyIndex
from kvtide.core.pages.keys import Key, page_keys
from kvtide.core.pages.labels import DEAD, bytes_by_tenant
from kvtide.core.pages.slabs import Slabs

# For a pool with `any_sizes`.
EVICT_STEPS = 16  # a slab's worth is evicted in this many steps, since a size class often finds room sooner
SURE_ROUNDS = 8  # for this many rounds, an eviction pops no more pages than it is sure to need

# numpy takes twice as long over a Python int as over an array with no axes.
_ONE = np.array(1, np.int32)
_DEAD = np.array(DEAD, np.int64)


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
    """These keys were stored in a tier, or removed from it."""

    stored: bool
    keys: list[Key]


class Freed(NamedTuple):
    """The bytes at these offsets are no longer in use."""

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


Effect = Freed | Moved | Spliced  # what the owner of the tier's memory must do to it


class PagePool:
    """Every page is free, cached (keyed, with no reference), held, or in flight (held by a copy).

    Only cached pages can be evicted, and pages in flight never move. A page's id stays the same when it moves.
    No method takes the same page twice in one call. Anyone may read the arrays, and only the pool writes them.
    """

    def __init__(self, slab_bytes: int) -> None:
        self.slabs = Slabs(slab_bytes)
        self.any_sizes = False  # whether pages may be thousands of times smaller than a slab, or than each other
        self.total_bytes = 0
        self.used_bytes = 0
        self.cached_bytes = 0
        self.in_flight_bytes = 0
        self.tenant_bytes = NO_INTS  # each tenant's used bytes; empty unless there are several tenants
        self.max_evict_order = 0  # the highest that any page has had
        # By page id.
        self.offsets = np.zeros(1, np.int64)
        self.sizes = np.zeros(1, np.int64)  # 0 for a free id
        self.ref_counts = np.zeros(1, np.int32)
        self.copies = np.zeros(1, np.int32)  # how many of the references are copies in flight
        self.keyed = np.zeros(1, np.bool_)
        self.evict_order = np.zeros(1, np.int64)  # see eviction.py
        self.labels = np.zeros(1, np.int64)  # see labels.py
        self._index = KeyIndex()
        self._free_ids = Stack()
        self._evictor: Evictor = HeapEvictor()
        self._effects: list[Effect] = []
        self._changes: list[Change] = []

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.used_bytes

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    def room_bytes(self, *, evict: bool) -> int:
        """Return the most that a claim can get."""
        return self.total_bytes - self.used_bytes + (self.cached_bytes if evict else 0)

    def usage(self) -> Usage:
        held = self.used_bytes - self.cached_bytes - self.in_flight_bytes
        return Usage(self.free_bytes, self.cached_bytes, held, self.in_flight_bytes, self.total_bytes)

    def add_effect(self, effect: Effect) -> None:
        self._effects.append(effect)

    def take_effects(self) -> list[Effect]:
        """Return the effects since the last call. The caller must carry them out in order."""
        effects, self._effects = self._effects, []
        return effects

    def take_changes(self) -> list[Change]:
        """Return the keys that were stored and removed since the last call, in order."""
        changes, self._changes = self._changes, []
        return changes

    def report_all_keys(self) -> None:
        """Make the next `take_changes` list every key as stored, for a coordinator that knows of none."""
        self._changes = [Change(True, self.keys_of(np.flatnonzero(self.keyed)))]

    def grow(self, slabs: int, total_bytes: int) -> None:
        self.slabs.grow(slabs)
        self.total_bytes = total_bytes

    def shrink(self, slabs: int) -> int:
        """Give up the top slabs, and their bytes, down to this many. Returns how many are left.

        Pages are evicted until the rest fit, and those that lie too high are moved down. It stops short where held
        pages need the room, or at a page in flight. The top is unused once the effects are carried out.
        """
        slab_bytes = self.slabs.slab_bytes
        slabs = max(slabs, self._fewest_slabs(self.ref_counts > 0))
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
            self._move(size, pages, self.slabs.allocate(size, len(pages)))
        return slabs

    def pack(self) -> int:
        """Move the pages down, evicting none. Returns how many slabs, from the bottom, they then lie in."""
        whole = self.slabs.count, self.total_bytes
        slabs = self.shrink(self._fewest_slabs(self.sizes > 0))
        self.grow(*whole)
        return slabs

    def bytes_of(self, pages: Ints) -> int:
        """Return the pages' total size. ABSENT counts as nothing."""
        if size := self.slabs.only_size:
            return size * int(np.count_nonzero(pages))
        return total(self.sizes[pages])

    def by_size(self, pages: Ints) -> list[tuple[int, Ints]]:
        """Group pages that are in use by their size."""
        if len(pages) and self.slabs.only_size:
            return [(self.slabs.only_size, pages)]
        sizes = self.sizes[pages]
        return [(size, some) for size in self.slabs.sizes() if len(some := pages[sizes == size])]

    def by_tenant(self, pages: Ints) -> Ints:
        """Return each tenant's bytes among these pages."""
        return bytes_by_tenant(self.labels[pages], self.sizes[pages], len(self.tenant_bytes))

    def find(self, keys: list[Key]) -> Ints:
        """Return the page of each key, or ABSENT."""
        return self._index.find(keys)

    def find_leading(self, keys: list[Key]) -> Ints:
        """Return the pages of a prompt's keys, up to the first key that has none. Do not write to the result."""
        return self._index.find_leading(keys)

    def keys_of(self, pages: Ints) -> list[Key]:
        return self._index.keys_of(pages)

    def claim(self, wants: Mapping[int, int], *, evict: bool) -> dict[int, Ints] | Shortfall:
        """Allocate and hold `wants[size]` pages of each size, all or none. The caller then calls `set_labels`."""
        needed = sum(map(mul, wants, wants.values()))
        if needed > self.free_bytes:
            if needed > (available := self.room_bytes(evict=evict)):
                return Shortfall(needed, available)
            self.evict(needed - self.free_bytes)
        while self.slabs.missing(wants) > 0 and not self._compact(wants):
            # If the pages would fit, copies keep their slabs from being cleared, and no eviction changes that.
            if not (evict and self.cached_bytes) or self.slabs.needed(wants) <= self.slabs.count:
                return Shortfall(needed, self.free_bytes)
            slab_bytes = self.slabs.slab_bytes
            self.evict(min(slab_bytes, max(needed, slab_bytes // EVICT_STEPS)) if self.any_sizes else slab_bytes)
        return {size: self._hold_new(size, self._place(size, count)) for size, count in wants.items()}

    def claim_size(self, size: int, count: int, *, evict: bool) -> Ints | Shortfall:
        """As `claim`, for pages of one size."""
        claimed = self.claim({size: count}, evict=evict)
        return claimed if isinstance(claimed, Shortfall) else claimed[size]

    def claim_each(self, sizes: Ints, *, evict: bool) -> Ints | Shortfall:
        """As `claim`, but returns one page for each of these sizes, in their order."""
        claimed = self.claim(Counter(sizes.tolist()), evict=evict)
        if isinstance(claimed, Shortfall):
            return claimed
        pages = np.zeros_like(sizes)
        for size, some in claimed.items():
            pages[sizes == size] = some
        return pages

    def vacate(self, wants: Mapping[int, int]) -> None:
        """Prepare to retry a claim that failed because pages in flight lie in the slabs that it needs.

        This moves all other pages out of those slabs, so that they are empty once the current copies have ended.
        """
        missing = self.slabs.missing(wants)
        for size in self.slabs.sizes():
            if (slabs := min(missing, self.slabs.surplus(size, wants.get(size, 0)))) > 0:
                missing -= slabs
                movable = np.flatnonzero((self.sizes == size) & (self.copies == 0))
                moved, targets = self.slabs.vacate(size, slabs, self.offsets[movable])
                if len(moved):
                    self._move(size, movable[moved], targets)

    def set_labels(self, pages: Ints, labels: Ints | int) -> None:
        """Record the owners of pages that have just been claimed."""
        self.labels[pages] = labels
        if len(self.tenant_bytes):
            self.tenant_bytes += self.by_tenant(pages.ravel())

    def count_tenants(self, tenants: int) -> None:
        """Count `tenant_bytes` afresh for this many tenants, and keep it current from now on."""
        self.tenant_bytes = bytes_by_tenant(self.labels, self.sizes, tenants) if tenants > 1 else NO_INTS

    def hold(self, pages: Ints) -> bool:
        """Add a reference to each page. Returns whether any had one already."""
        ref_counts = self.ref_counts[pages]
        self.ref_counts[pages] = ref_counts + _ONE
        cached = _unused(pages, ref_counts)
        if len(cached):
            self._evictor.remove(cached)
            self.cached_bytes -= self._used_bytes_of(cached)
        return len(cached) < len(pages)

    def release(self, pages: Ints, *, keep: bool = True) -> None:
        """Drop a reference to each page. One with none left is cached if `keep` is set and it has a key, or freed."""
        self.ref_counts[pages] = ref_counts = self.ref_counts[pages] - _ONE
        unused = _unused(pages, ref_counts)
        if keep and len(unused):
            valid = self.keyed[unused] & (self.labels[unused] != _DEAD)
            cached = unused[valid]
            if len(cached):
                self._evictor.add(cached, self.evict_order[cached])
                self.cached_bytes += self._used_bytes_of(cached)
            if len(cached) == len(unused):
                return
            unused = unused[~valid]
        if len(unused):
            self._free(unused)

    def raise_evict_order(self, pages: Ints, order: Ints) -> None:
        """Raise held pages' eviction order to at least this. It never falls, so a prefix outlasts what follows it."""
        self.evict_order[pages] = np.maximum(self.evict_order[pages], order)
        if len(order):
            self.max_evict_order = max(self.max_evict_order, order.item(order.argmax()))

    def set_evict_order(self, pages: Ints, order: Ints | int) -> None:
        """Set held pages' eviction order, even if that lowers it."""
        self.evict_order[pages] = order

    def touch(self, blocks: list[Key], groups: int, order: Ints, known_blocks: int) -> None:
        """Set the eviction order of those of these blocks that the pool has. That of the known blocks only rises.

        A page that a faster tier also has stays first to be evicted.
        """
        for group in range(groups):
            found = self.find(page_keys(blocks, group))
            indices = np.flatnonzero((found != ABSENT) & (self.evict_order[found] != EVICT_FIRST))
            self.hold(pages := found[indices])
            new = indices >= known_blocks
            self.set_evict_order(pages[new], order[indices[new]])
            self.raise_evict_order(pages, order[indices])
            self.release(pages)

    def begin_copy(self, pages: Ints) -> None:
        """Hold the pages for a copy, and keep them where they are until `end_copy`."""
        self.hold(pages)
        self.hand_to_copy(pages)

    def hand_to_copy(self, pages: Ints) -> None:
        """As `begin_copy`, but the copy takes over a reference that the caller has."""
        copies = self.copies[pages]
        self.copies[pages] = copies + _ONE
        self.in_flight_bytes += self._used_bytes_of(_unused(pages, copies))

    def end_copy(self, pages: Ints, *, keep: bool = True) -> None:
        self.copies[pages] = copies = self.copies[pages] - _ONE
        self.in_flight_bytes -= self._used_bytes_of(_unused(pages, copies))
        self.release(pages, keep=keep)

    def publish(self, keys: list[Key], pages: Ints, *, consecutive: bool = False) -> Ints:
        """Give held pages their keys. Returns the page that has each key now: another one, if it was there first.

        If every page has got its key, the result is `pages` itself.
        A page that has a key may be given only that one again.
        Set `consecutive` if each key is the parent of the next, which makes `find_leading` quicker.
        """
        winners = self._index.add(keys, pages, consecutive=consecutive)
        self.keyed[winners] = True
        self._changes.append(Change(True, keys))
        return winners

    def unpublish(self, pages: Ints) -> None:
        """Remove the keys of held pages, which are about to be written to or freed."""
        if len(pages := pages[self.keyed[pages]]):
            self._changes.append(Change(False, self._index.remove(pages)))
            self.keyed[pages] = False

    def coldest_order(self) -> int:
        """Return a lower bound on the next victim's order. Only the default evictor goes by that order alone."""
        return self._evictor.peek(0)[0] if self.cached_bytes and isinstance(self._evictor, HeapEvictor) else EVICT_FIRST

    def hold_coldest(self, size_bytes: int) -> Ints:
        """Hold and return the pages that `evict` would free, so that they can be offloaded first."""
        pages = self._pop_victims(size_bytes)
        self.ref_counts[pages] = 1
        return pages

    def evict(self, size_bytes: int) -> None:
        """Free cached pages, up to the first that brings them to `size_bytes`."""
        self._free(self._pop_victims(size_bytes))

    def set_eviction(self, evictor: Evictor) -> None:
        """Let this evictor choose the victims. Another one can take over only while no page is cached."""
        self._evictor = evictor

    def purge(self, mask: int, bits: int) -> int:
        """Invalidate the pages whose labels have these bits. Returns the bytes that this frees at once."""
        return self.mark_dead(np.flatnonzero((self.labels & mask == bits) & (self.sizes > 0)))

    def mark_dead(self, pages: Ints) -> int:
        """Invalidate pages: each is freed with its last reference. Returns the bytes that this frees at once."""
        used_bytes = self.used_bytes
        self.hold(pages)
        self.labels[pages] = DEAD
        self.count_tenants(len(self.tenant_bytes))
        self.release(pages)
        return used_bytes - self.used_bytes

    def _used_bytes_of(self, pages: Ints) -> int:
        """As `bytes_of`, but quicker, for pages of which none is ABSENT."""
        return self.slabs.only_size * len(pages) or total(self.sizes[pages])

    def _pop_victims(self, size_bytes: int) -> Ints:
        victims: list[Ints] = []
        largest = self.slabs.only_size or max(self.slabs.sizes(), default=1)
        while size_bytes > 0 and self.cached_bytes:
            count = max(1, size_bytes // largest)
            if not self.any_sizes or len(victims) < SURE_ROUNDS or self.slabs.only_size:
                victims.append(self._evictor.pop(count))
            else:  # the victims are far smaller than the largest page, so double their number. This reorders ties
                victims.append(self._pop_up_to(max(count, sum(map(len, victims))), size_bytes))
            taken = self._used_bytes_of(victims[-1])
            self.cached_bytes -= taken
            size_bytes -= taken
        return joined(victims)

    def _pop_up_to(self, count: int, size_bytes: int) -> Ints:
        """Pop up to `count` victims, and put back those after the first that brings them to `size_bytes`."""
        pages = self._evictor.pop(count)
        enough = self.sizes[pages].cumsum().searchsorted(size_bytes) + 1
        if len(spared := pages[enough:]):
            self._evictor.add(spared, self.evict_order[spared])
        return pages[:enough]

    def _place(self, size: int, count: int) -> Ints:
        """Return free page ids, each with an offset. The slabs must have the room."""
        if count > len(self._free_ids):
            self._add_ids(count, self.free_bytes // size)
        pages = self._free_ids.take(count)
        self.offsets[pages] = self.slabs.allocate(size, count)
        return pages

    def _hold_new(self, size: int, pages: Ints) -> Ints:
        self.sizes[pages] = size
        self.evict_order[pages] = EVICT_FIRST
        self.ref_counts[pages] = _ONE
        self.used_bytes += size * len(pages)
        return pages

    def _add_ids(self, count: int, room: int) -> None:
        """Add at least `count` page ids. An id costs memory, so add few beyond the pages that there is `room` for."""
        old = len(self.sizes)
        new = old + max(count, min(old // 8, max(room, old // 64)))
        for name in "offsets", "sizes", "ref_counts", "copies", "keyed", "evict_order", "labels":
            setattr(self, name, widen(getattr(self, name), new))
        self._index.resize(new)
        self._free_ids.push(np.arange(new - 1, old - 1, -1))

    def _free(self, pages: Ints) -> None:
        self.unpublish(pages)
        if len(self.tenant_bytes):
            self.tenant_bytes -= self.by_tenant(pages)
        self._give_back(pages)
        self.sizes[pages] = 0

    def _give_back(self, pages: Ints) -> None:
        """Make the ids and the offsets of these pages available to the next claim."""
        for size, some in self.by_size(pages):
            offsets = self.offsets[some]
            self.slabs.free(size, offsets)
            self._effects.append(Freed(size, offsets))
            self.used_bytes -= size * len(some)
        self._free_ids.push(pages)

    def _fewest_slabs(self, chosen: Flags) -> int:
        """Return the slabs that these pages need, with the spare bytes that let the total fit in any mix of sizes."""
        sizes = self.sizes[chosen]
        by_bytes = self.slabs.count - (self.total_bytes - int(sizes.sum())) // self.slabs.slab_bytes
        return max(by_bytes, self.slabs.fewest(sizes, self.offsets[self.copies > 0]))

    def _compact(self, wants: Mapping[int, int]) -> bool:
        """Pack the size classes that have room to spare, to free slabs for the others. True if `wants` then fits."""
        if self.slabs.needed(wants) > self.slabs.count:
            return False
        fixed = self.offsets[self.copies > 0]
        for size in self.slabs.sizes():
            surplus = self.slabs.surplus(size, wants.get(size, 0))
            missing = self.slabs.missing(wants)
            if surplus <= 0 or missing <= 0:
                continue
            # This scans the whole tier, so take enough that the next scan is far off.
            slabs = self.slabs.reclaim(size, min(surplus, max(missing, surplus // 2)), fixed)
            pages = np.flatnonzero((self.sizes == size) & np.isin(self.offsets // self.slabs.slab_bytes, slabs))
            if len(pages):
                self._move(size, pages, self.slabs.relocate(size, len(pages)))
        return self.slabs.missing(wants) <= 0

    def _move(self, size: int, pages: Ints, targets: Ints) -> None:
        sources = self.offsets[pages]
        self.offsets[pages] = targets
        self._effects += [Moved(size, sources, targets), Freed(size, sources)]


def _unused(pages: Ints, ref_counts: NDArray[np.int32]) -> Ints:
    """Return the pages whose count is 0. Mostly that is all of them."""
    return pages if ref_counts.tobytes() == bytes(ref_counts.nbytes) else pages[np.logical_not(ref_counts)]
