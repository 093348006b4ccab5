"""The slots of a host tier: one copy of each page, and a share of the budget for each rank."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from kvtide.core.packing import RAW, Packing
from kvtide.core.pages.arrays import NO_INTS, Ints, any_true, joined, nonzero, total
from kvtide.core.pages.eviction import EVICT_FIRST
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import DEAD
from kvtide.core.pages.pool import ABSENT, PagePool, Shortfall
from kvtide.core.pages.slabs import Geometry
from kvtide.core.policy.quotas import QuotaEviction
from kvtide.core.protocol.host import (
    Complete,
    FromHost,
    Grant,
    PrepareLoad,
    PrepareStore,
    ReleaseSuspended,
    Slots,
    ToHost,
)
from kvtide.core.protocol.rank import EvictionConfig, Purge

SLABS_AHEAD = 2  # committed beyond what is in use
HEADROOM_DIVISOR = 64  # a tier that packs keeps one part in this many free, for the raw slots of stores under way


class Shape(NamedTuple):
    """The pages of one client."""

    page_bytes: Sequence[int]  # by group
    packing: Packing


@dataclass
class OpenOp:
    """Slots pinned for a client's copy. They are released when it sends Complete or exits, never on a timeout."""

    slots: Ints
    keys: list[Key] = field(default_factory=list)  # to give the slots once they are written
    owner: int | None = None
    targets: Ints | None = None  # of a store: each page's packed slot, or its raw one again if it has none
    cache: bool = False  # the pages may go to lower tiers. A suspended sequence's may not, as some are private

    def in_flight(self) -> Ints:
        """Return each slot once. A page's raw and packed slots are adjacent, so the kept ones are cached in order."""
        if self.targets is None:
            return self.slots
        return nonzero(np.array([self.slots, self.targets * (self.targets != self.slots)]).T.ravel())


@dataclass
class ClientSlots:
    ops: dict[int, OpenOp] = field(default_factory=dict)
    suspended: dict[int, list[Ints]] = field(default_factory=dict)  # slots held for each suspended sequence
    suspended_bytes: int = 0  # those being written included


@dataclass(eq=False)
class SlotManager:
    """Hands out slots to clients. Suspended sequences hold slots, and cached pages fill the rest and are evicted first.

    A rank's grant is an equal share, and is never taken from it. Beyond that it borrows whatever is idle, and loses
    it when another rank needs its own share.

    A store always gets a raw slot for each page, and only those count against the grant. Where there is room it also
    gets a packed one. The slot that was written is kept, and the other is freed.

    `page_bytes` and `packing` apply to every client that has not given its own to `attach`.

    `write_through` is called with the keys of cached pages as they are stored, before any can be evicted.
    """

    incarnation: int
    geometry: Geometry
    page_bytes: Sequence[int]
    ranks: int
    packing: Packing = RAW
    send: Callable[[int, FromHost], None] = lambda client, message: None
    lower_tiers: Sequence[Container[Key]] = ()
    write_through: Callable[[list[Key]], None] = lambda keys: None

    def __post_init__(self) -> None:
        self.pool = PagePool(self.geometry.slab_bytes)
        self.counters: Counter[str] = Counter()
        self.store: Container[Key] | None = None  # like a lower tier, but it wants few of the pages that it lacks
        self.clients: dict[int, ClientSlots] = {}
        self.limit_slabs = self.budget_slabs = self.geometry.slabs
        self.groups = len(self.page_bytes)  # the most that any client has
        self._usual_shape = Shape(self.page_bytes, self.packing)
        self._shapes: dict[int, Shape] = {}
        self.slot_bytes = [*self.page_bytes, *self.packing.slot_bytes.values()]  # the sizes that are in use
        self._quotas = QuotaEviction(self.pool, self.groups)
        self._waiting: list[tuple[int, PrepareStore]] = []  # stores that wait for room that will come
        self._announce()

    @property
    def total_bytes(self) -> int:
        """The size to which the tier may grow."""
        return max(self.limit_slabs, self.pool.slabs.count) * self.geometry.slab_bytes

    def join(self, rank: int) -> None:
        self.clients[rank] = ClientSlots()
        self._announce()

    def attach(self, rank: int, shape: Shape) -> None:
        self._shapes[rank] = shape
        self._shapes_changed()

    def shape_of(self, rank: int) -> Shape:
        return self._shapes.get(rank, self._usual_shape)

    def leave(self, rank: int) -> None:
        """Release all that a client holds. Its process must have exited."""
        client = self.clients[rank]
        self._waiting = [(other, store) for other, store in self._waiting if other != rank]
        for op in list(client.ops):
            self._complete(rank, Complete(op))
        for owner in list(client.suspended):
            self._release_suspended(client, owner)
        del self.clients[rank]
        self._quotas.forget_rank(rank)
        if self._shapes.pop(rank, None):
            self._shapes_changed()
        self._serve_waiting()

    def handle(self, rank: int, message: ToHost) -> None:
        match message:
            case PrepareStore():
                self._quotas.count_rank(rank, message)
                if not self._try_store(rank, message):
                    self._waiting.append((rank, message))
                return
            case PrepareLoad():
                found = self.pin(rank, message.op, message.keys)
                (indices,) = found.nonzero()
                self._answer(rank, message.op, indices, found[indices])
            case Complete():
                self._complete(rank, message)
            case ReleaseSuspended():
                self._end_suspension(rank, message)
            case Purge():
                self.send(rank, Slots(self.incarnation, message.handle, True, sizes=np.array([self.purge(message)])))
            case EvictionConfig():
                self._quotas.configure(message)
        self._serve_waiting()

    def pin(self, rank: int, op: int, keys: list[Key]) -> Ints:
        """Pin those of these pages that the tier has, until the op's Complete. Returns each key's slot or ABSENT."""
        found = self.pool.find(keys)
        if len(present := nonzero(found)):
            self.pool.begin_copy(present)
        self.clients[rank].ops[op] = OpenOp(present[::-1])
        return found

    def hold(self, rank: int, owner: int, keys: list[Key]) -> list[Key]:
        """Hold the first of these pages for a suspended sequence, within the grant. Returns the absent keys."""
        pool, client = self.pool, self.clients[rank]
        found = pool.find(keys)
        present = found[found != ABSENT]
        held = present[pool.sizes[present].cumsum() <= self.grant_bytes - client.suspended_bytes]
        self.hold_slots(rank, owner, held)
        return list(compress(keys, (found == ABSENT).tolist()))

    def hold_slots(self, rank: int, owner: int, slots: Ints) -> None:
        """Hold slots for a suspended sequence, even beyond the grant."""
        client = self.clients[rank]
        self.pool.hold(slots)
        client.suspended.setdefault(owner, []).append(slots)
        client.suspended_bytes += self.pool.bytes_of(slots)

    def share_among(self, ranks: int) -> None:
        """Set the grants for this many ranks, and take back what any holds beyond its new one."""
        self.ranks = ranks
        self._announce()
        while self._reclaim():
            pass

    def purge(self, purge: Purge) -> int:
        """Drop the pages that a purge covers, those of waiting stores included. Returns the bytes freed."""
        for index, (rank, store) in enumerate(self._waiting):
            labels = np.where(store.labels & purge.mask == purge.bits, DEAD, store.labels)
            self._waiting[index] = rank, store._replace(labels=labels)
        freed_bytes = self.pool.purge(purge.mask, purge.bits)
        self._serve_waiting()
        return freed_bytes

    def is_open(self, rank: int, op: int) -> bool:
        """Return whether the client has begun this operation, and has neither completed it nor been refused."""
        waiting = ((other, store.op) for other, store in self._waiting)
        return op in self.clients[rank].ops or (rank, op) in waiting

    def wanted_slabs(self) -> int:
        """Return how many slabs should be committed by now."""
        sizes = [store.sizes for _, store in self._waiting]
        packed = [self.shape_of(rank).packing.sizes(store.sizes) for rank, store in self._waiting]
        counts = _count_by_size(*sizes, *packed)
        return min(self.limit_slabs, self.pool.slabs.needed(counts) + SLABS_AHEAD + len(self.slot_bytes))

    def committed(self, slabs: int) -> None:
        self.pool.grow(slabs, slabs * self.geometry.slab_bytes)
        self._announce()
        self._serve_waiting()

    def limit(self, slabs: int) -> None:
        """Stop growing at this many slabs for now, and lower the grants to match."""
        self.limit_slabs = min(self.budget_slabs, max(self.pool.slabs.count, slabs))
        self._announce()
        self._serve_waiting()

    def set_budget(self, slabs: int) -> None:
        """Set the budget and the grants. Slabs beyond the budget remain in use until `shrink` gives them up."""
        self.budget_slabs = min(slabs, self.geometry.slabs)
        self.limit(slabs)

    def shrink(self, most_slabs: int) -> None:
        """Give up some of the slabs beyond the budget, unless a copy is using the top one."""
        granted_bytes = self.grant_bytes * self.ranks
        while sum(client.suspended_bytes for client in self.clients.values()) > granted_bytes and self._reclaim():
            pass
        self.pool.shrink(max(self.budget_slabs, self.pool.slabs.count - most_slabs))
        self._announce()
        self._serve_waiting()

    def _shapes_changed(self) -> None:
        """Each size may leave a slab part empty, so the grants follow the sizes that are in use."""
        shapes = self._usual_shape, *self._shapes.values()
        self.groups = max(len(shape.page_bytes) for shape in shapes)
        self._quotas.groups = max(self._quotas.groups, self.groups)  # it also finds the pages of engines that have gone
        sizes = {size for shape in shapes for size in (*shape.page_bytes, *shape.packing.slot_bytes.values())}
        if sizes != set(self.slot_bytes):
            self.slot_bytes = list(sizes)
            self.share_among(self.ranks)

    @property
    def _below(self) -> Sequence[Container[Key]]:
        return self.lower_tiers if self.store is None else [*self.lower_tiers, self.store]

    def _announce(self) -> None:
        capacity_bytes = self.geometry._replace(slabs=self.limit_slabs).capacity_bytes(self.slot_bytes)
        self.grant_bytes = capacity_bytes // self.ranks
        for rank in self.clients:
            self.send(rank, Grant(self.incarnation, self.grant_bytes, self.pool.slabs.count, bool(self._below)))

    def _answer(self, rank: int, op: int, indices: Ints, slots: Ints, fallbacks: Ints = NO_INTS) -> None:
        pool = self.pool
        columns = pool.offsets[slots], pool.sizes[slots], pool.offsets[fallbacks], pool.evict_order[slots]
        self.send(rank, Slots(self.incarnation, op, True, indices, *columns))

    def _refuse(self, rank: int, op: int) -> None:
        self.send(rank, Slots(self.incarnation, op, False))

    def _try_store(self, rank: int, store: PrepareStore) -> bool:
        """Answer the store, unless it should wait for room. Returns whether it was answered."""
        pool, client = self.pool, self.clients[rank]
        growing = pool.slabs.count < self.limit_slabs
        allowed = self._quotas.within_quota(store) | growing
        if len(allowed) and not any_true(allowed):
            return self._refuse_store(rank, store)
        found = pool.find(store.keys)
        there = found != ABSENT
        lacking = ~there & allowed
        if store.backup and self._below:
            lacking &= ~np.all([list(map(tier.__contains__, store.keys)) for tier in self._below], axis=0)
        if store.evicted and not (growing or self.lower_tiers) and total(store.sizes) > pool.free_bytes:
            lacking &= store.evict_order >= pool.coldest_order()  # evict no page for a colder one
        present = found[there]
        sizes = store.sizes[lacking]
        within_grant = store.owner is not None and client.suspended_bytes + total(store.sizes) <= self.grant_bytes

        evict_order = store.evict_order if len(store.evict_order) else np.zeros_like(found)
        if store.backup:
            evict_order = np.full_like(found, EVICT_FIRST)
        if len(present):
            pool.hold(present)
            pool.raise_evict_order(present, evict_order[there])
        packing = RAW if store.prepacked else self.shape_of(rank).packing
        both = self._claim(sizes, packing, growing=growing, within_grant=within_grant)
        if isinstance(both, Shortfall):
            pool.release(present)
            if growing or (within_grant and pool.in_flight_bytes):
                return False
            if self._room_will_come(rank, _count_by_size(sizes), both):
                return False
            return self._refuse_store(rank, store)

        slots, packed = both
        targets = np.where(packed == ABSENT, slots, packed)
        pool.raise_evict_order(both, evict_order[lacking])
        pool.set_labels(both, store.labels[lacking] if len(store.labels) else 0)
        cache = store.owner is None and not store.orphaned
        opened = OpenOp(slots, list(compress(store.keys, lacking.tolist())), store.owner, targets, cache)
        client.ops[store.op] = opened
        pool.hand_to_copy(nonzero(both.ravel()))
        if cache and self._below:
            self.write_through(list(compress(store.keys, there.tolist())))
        if store.owner is not None:
            client.suspended.setdefault(store.owner, []).append(present)
            client.suspended_bytes += pool.bytes_of(present) + pool.bytes_of(slots)
        elif len(present):
            pool.release(present)
        self._answer(rank, store.op, lacking.nonzero()[0], targets, slots)
        return True

    def _refuse_store(self, rank: int, store: PrepareStore) -> bool:
        self.counters["refusals"] += 1
        self._refuse(rank, store.op)
        return True

    def _claim(self, sizes: Ints, packing: Packing, *, growing: bool, within_grant: bool) -> Ints | Shortfall:
        """[2, pages] Each page's raw slot, and its packed one or ABSENT. A tier that can still grow evicts nothing."""
        pool = self.pool
        both_sizes = np.array([sizes, packing.sizes(sizes)])
        if optional := any_true(both_sizes[1]) and not growing:  # while it grows, a store waits for its packed slots
            self._keep_headroom(total(sizes), total(both_sizes[1]))
        claimed = pool.claim(_count_by_size(both_sizes.ravel()), evict=not growing)
        if isinstance(claimed, Shortfall) and optional:
            both_sizes[1] = 0
            claimed = pool.claim(_count_by_size(sizes), evict=True)
        while isinstance(claimed, Shortfall) and within_grant and not growing and self._reclaim():
            claimed = pool.claim(_count_by_size(sizes), evict=True)
        if isinstance(claimed, Shortfall):
            return claimed
        both = np.zeros(both_sizes.shape, np.int64)  # all ABSENT
        for size, pages in claimed.items():
            both[both_sizes == size] = pages
        return both

    def _room_will_come(self, rank: int, wants: Mapping[int, int], shortfall: Shortfall) -> bool:
        """Return whether there is enough room in total, and only stores in flight keep a slab from being freed."""
        ops = (op for client in self.clients.values() for op in client.ops.values())
        return shortfall.needed_bytes <= shortfall.available_bytes and any(op.targets is not None for op in ops)

    def _keep_headroom(self, raw_bytes: int, packed_bytes: int) -> None:
        """Evict cached pages for the packed slots, so that the room of earlier stores' raw slots stays free.

        Otherwise a store that is larger than the last would have to move pages in order to free slabs for raw slots.
        """
        pool = self.pool
        free_bytes = pool.free_bytes - pool.slabs.wasted_bytes()
        if raw_bytes + packed_bytes <= free_bytes + pool.cached_bytes:
            pool.evict(min(packed_bytes, packed_bytes + pool.total_bytes // HEADROOM_DIVISOR - free_bytes))

    def _complete(self, rank: int, done: Complete) -> None:
        pool, client = self.pool, self.clients[rank]
        if (opened := client.ops.pop(done.op, None)) is None:
            # It was refused, or the rank has given up on it. Any answer tells the rank that the tier is alive.
            self._waiting = [(r, store) for r, store in self._waiting if (r, store.op) != (rank, done.op)]
            self._refuse(rank, done.op)
            return
        if opened.owner is not None:
            client.suspended_bytes -= pool.bytes_of(opened.slots)
        if done.written and (written := opened.targets) is not None:
            if done.unpacked:
                written = np.where(np.isin(pool.offsets[written], done.unpacked), opened.slots, written)
            self.counters["packed_pages"] += int(np.count_nonzero(written != opened.slots))
            self.counters["unpackable_pages"] += len(done.unpacked)
            keys = opened.keys
            if done.spoiled:
                intact = ~np.isin(pool.offsets[written], done.spoiled)
                keys, written = list(compress(keys, intact.tolist())), written[intact]
            published = pool.publish(keys, written)
            if len(duplicates := np.flatnonzero(published != written)):
                pool.hold(published[duplicates])
                pool.raise_evict_order(published[duplicates], pool.evict_order[written[duplicates]])
                pool.release(published[duplicates])
            self.counters["stored_bytes"] += pool.bytes_of(published[published == written])
            if opened.cache:
                self.write_through(keys)
            if opened.owner is not None:
                self.hold_slots(rank, opened.owner, published)
        if len(done.read):  # the device has these pages now, so this second copy is evicted first
            read = opened.slots
            if len(done.read) < len(read):
                read = read[np.isin(pool.offsets[read], done.read, assume_unique=True)]
            pool.set_evict_order(read, EVICT_FIRST)
        if len(opened.slots):
            pool.end_copy(opened.in_flight())

    def _end_suspension(self, rank: int, release: ReleaseSuspended) -> None:
        self._release_suspended(self.clients[rank], release.owner)
        for index, (other, store) in enumerate(self._waiting):
            if other == rank and store.owner == release.owner:
                self._waiting[index] = rank, store._replace(owner=None, orphaned=True)
        slots = self.pool.find(release.discard)
        slots = slots[slots != ABSENT]
        self.pool.hold(slots)
        self.pool.release(slots, keep=False)

    def _release_suspended(self, client: ClientSlots, owner: int) -> None:
        for opened in client.ops.values():
            if opened.owner == owner:
                opened.owner = None
                client.suspended_bytes -= self.pool.bytes_of(opened.slots)
        for slots in reversed(client.suspended.pop(owner, [])):
            client.suspended_bytes -= self.pool.bytes_of(slots)
            self.pool.release(slots[::-1])

    def _reclaim(self) -> bool:
        """Release the latest sequence of the rank that is furthest over its grant. Returns False if none is over."""
        borrower = max(self.clients.values(), key=lambda client: client.suspended_bytes)
        if borrower.suspended_bytes <= self.grant_bytes:
            return False
        self._release_suspended(borrower, next(reversed(borrower.suspended)))
        self.counters["reclaims"] += 1
        return True

    def _serve_waiting(self) -> None:
        self._waiting = [(rank, store) for rank, store in self._waiting if not self._try_store(rank, store)]


def _count_by_size(*sizes: Ints) -> dict[int, int]:
    """Count the slots of each size. A size of 0 means no slot."""
    counts, rest = {}, nonzero(joined(list(sizes)))
    while len(rest):  # there are only a few sizes
        others = rest[rest != rest[0]]
        counts[rest.item(0)], rest = len(rest) - len(others), others
    return counts
