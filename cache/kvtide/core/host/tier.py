"""The books of a node's host tier: one copy of each block, and a share of the budget for each rank."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, filterfalse

import numpy as np

from kvtide.core.packing import RAW, Packing
from kvtide.core.pages.arrays import NO_INTS, Ints, total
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
    HostReport,
    HostState,
    PrepareLoad,
    PrepareStore,
    ReleaseSuspended,
    Slots,
    ToHost,
)
from kvtide.core.protocol.rank import EvictionConfig, Purge

SLABS_AHEAD = 2  # committed beyond what is in use
LANDING_SHARE = 64  # a tier that packs leaves this part of itself free, for the raw slots of stores under way


@dataclass
class OpenOp:
    """Slots that a rank may be reading or writing. Only its word, or its exit, releases them."""

    slots: Ints
    keys: list[Key] = field(default_factory=list)  # to give the slots once they are written
    owner: int | None = None
    targets: Ints | None = None  # of a store: each page's packed slot, or its raw one again if it has none
    cache: bool = False  # it was never a suspended sequence's, so none of its pages is private

    def in_flight(self) -> Ints:
        """Every slot once. A page's two lie side by side, so that the ones that stay are cached in order."""
        if self.targets is None:
            return self.slots
        pairs = np.stack([self.slots, np.where(self.targets == self.slots, ABSENT, self.targets)], axis=1)
        slots: Ints = pairs[pairs != ABSENT]
        return slots


@dataclass
class Client:
    ops: dict[int, OpenOp] = field(default_factory=dict)
    suspended: dict[int, list[Ints]] = field(default_factory=dict)  # slots held for each suspended sequence
    suspended_bytes: int = 0  # those being written included


class HostTier:
    """Suspended sequences hold slots, and cached blocks fill the rest and give way first.

    A rank's grant is an equal share, and is never taken from it. Beyond that it borrows whatever is idle, and loses
    it when another rank needs its own share. Ranks are known by their incarnations.

    A store always gets a raw slot for each page, and only those count against the grant. Where there is room it also
    gets a packed one. The slot that was written stays, and the other is freed.
    """

    def __init__(
        self, incarnation: int, geometry: Geometry, page_bytes: Sequence[int], ranks: int, packing: Packing = RAW
    ) -> None:
        self.incarnation = incarnation
        self.geometry = geometry
        self.pool = PagePool(geometry.slab_bytes)
        self.outbox: list[tuple[int, FromHost]] = []
        self.counters: Counter[str] = Counter()
        self.limit_slabs = self.budget_slabs = geometry.slabs
        self.grant_bytes = 0
        self.on_disk: Container[Key] | None = None  # with a disk: the pages that need not be written to it again
        self.for_disk: list[Key] = []  # the others, as they come. The shell must hold them before the next message
        self._slot_bytes, self._ranks, self._packing = [*page_bytes, *packing.slot_bytes.values()], ranks, packing
        self._quotas = QuotaEviction(self.pool, len(page_bytes))
        self.clients: dict[int, Client] = {}
        self._waiting: list[tuple[int, PrepareStore]] = []
        self._announce()

    def join(self, rank: int) -> None:
        self.clients[rank] = Client()
        self._announce()

    def leave(self, rank: int) -> None:
        """The rank's process has exited, so nothing more can be written to its slots."""
        client = self.clients[rank]
        self._waiting = [entry for entry in self._waiting if entry[0] != rank]
        for op in list(client.ops):
            self._done(rank, Complete(op))
        for owner in list(client.suspended):
            self._release_suspended(client, owner)
        del self.clients[rank]
        self._quotas.forget_rank(rank)
        self._serve_waiting()

    def handle(self, rank: int, message: ToHost) -> None:
        match message:
            case PrepareStore():
                self._quotas.count_rank(rank, message)
                if not self._reserve(rank, message):
                    self._waiting.append((rank, message))
                return
            case PrepareLoad():
                self._acquire(rank, message)
            case Complete():
                self._done(rank, message)
            case ReleaseSuspended():
                self._forget(rank, message)
            case Purge():
                self._purge(rank, message)
            case EvictionConfig():
                self._quotas.configure(message)
        self._serve_waiting()

    def is_open(self, rank: int, op: int) -> bool:
        """Whether the rank has made this ask, and has neither ended it nor been refused."""
        waiting = ((other, reserve.op) for other, reserve in self._waiting)
        return op in self.clients[rank].ops or (rank, op) in waiting

    def wanted_slabs(self) -> int:
        """How many slabs the shell should have committed by now."""
        sizes = [reserve.sizes for _, reserve in self._waiting]
        wants = _wants(*sizes, *map(self._packing.sizes, sizes))
        return min(self.limit_slabs, self.pool.slabs.needed(wants) + SLABS_AHEAD + len(self._slot_bytes))

    def committed(self, slabs: int) -> None:
        self.pool.grow(slabs, slabs * self.geometry.slab_bytes)
        self._announce()
        self._serve_waiting()

    def limit(self, slabs: int) -> None:
        """Grow no further than this, for now. The grants follow."""
        self.limit_slabs = min(self.budget_slabs, max(self.pool.slabs.count, slabs))
        self._announce()
        self._serve_waiting()

    def set_budget(self, slabs: int) -> None:
        """The grants follow at once. What is committed beyond the budget stays in use until `shrink` gives it up."""
        self.budget_slabs = min(slabs, self.geometry.slabs)
        self.limit(slabs)

    def shrink(self, most_slabs: int) -> None:
        """Give up some of the slabs beyond the budget, unless a copy is using the top one."""
        clients, granted_bytes = self.clients.values(), self.grant_bytes * self._ranks
        while sum(client.suspended_bytes for client in clients) > granted_bytes and self._reclaim():
            pass
        self.pool.shrink(max(self.budget_slabs, self.pool.slabs.count - most_slabs))
        self._announce()
        self._serve_waiting()

    def state(self) -> HostState:
        usage = self.pool.usage()
        total_bytes = max(self.limit_slabs, self.pool.slabs.count) * self.geometry.slab_bytes
        borrowed = sum(max(0, client.suspended_bytes - self.grant_bytes) for client in self.clients.values())
        usage = usage._replace(free=total_bytes - self.pool.used_bytes, total=total_bytes)
        return HostState(usage, self.pool.total_bytes, self.grant_bytes, borrowed, dict(self.counters))

    def report(self) -> HostReport:
        return HostReport(self.incarnation, self.state(), self.pool.take_changes())

    def _announce(self) -> None:
        self.grant_bytes = (
            self.geometry._replace(slabs=self.limit_slabs).capacity_bytes(self._slot_bytes) // self._ranks
        )
        grant = Grant(self.incarnation, self.grant_bytes, self.pool.slabs.count, self.on_disk is not None)
        self.outbox += [(rank, grant) for rank in self.clients]

    def _answer(self, rank: int, op: int, indices: Ints, slots: Ints, fallbacks: Ints = NO_INTS) -> None:
        offsets, sizes, until = self.pool.offsets, self.pool.sizes[slots], self.pool.evict_order[slots]
        answer = Slots(self.incarnation, op, True, indices, offsets[slots], sizes, offsets[fallbacks], until)
        self.outbox.append((rank, answer))

    def _refuse(self, rank: int, op: int) -> None:
        self.outbox.append((rank, Slots(self.incarnation, op, False)))

    def _acquire(self, rank: int, acquire: PrepareLoad) -> None:
        found = self.pool.find(acquire.keys)
        indices = np.flatnonzero(found != ABSENT)
        self.pool.begin_copy(found[indices])
        self.clients[rank].ops[acquire.op] = OpenOp(found[indices][::-1])
        self._answer(rank, acquire.op, indices, found[indices])

    def _reserve(self, rank: int, reserve: PrepareStore) -> bool:
        """Answer the ask, unless room for it is on its way. Returns whether it was answered."""
        pool, client = self.pool, self.clients[rank]
        growing = pool.slabs.count < self.limit_slabs
        welcome = self._quotas.within_quota(reserve) | growing
        if len(welcome) and not welcome.any():
            return self._turn_down(rank, reserve)
        found = pool.find(reserve.keys)
        there, lacking = found != ABSENT, (found == ABSENT) & welcome
        if reserve.backup and self.on_disk is not None:
            lacking &= ~np.fromiter(map(self.on_disk.__contains__, reserve.keys), np.bool_, len(found))
        present, sizes = found[there], reserve.sizes[lacking]
        entitled = reserve.owner is not None and client.suspended_bytes + total(reserve.sizes) <= self.grant_bytes

        until = reserve.evict_order if len(reserve.evict_order) else np.zeros_like(found)
        if reserve.backup:
            until = np.full_like(found, EVICT_FIRST)
        pool.hold(present)
        pool.raise_evict_order(present, until[there])
        both = self._claim(sizes, pack=not reserve.as_they_are, growing=growing, entitled=entitled)
        if isinstance(both, Shortfall):
            pool.release(present)
            if growing or (entitled and pool.in_flight_bytes) or self._only_stores_block(both):
                return False
            return self._turn_down(rank, reserve)

        slots, packed = both
        targets = np.where(packed == ABSENT, slots, packed)
        pool.raise_evict_order(both, until[lacking])
        pool.set_labels(both, reserve.labels[lacking] if len(reserve.labels) else 0)
        cache = reserve.owner is None and not reserve.orphaned
        opened = OpenOp(slots, list(compress(reserve.keys, lacking.tolist())), reserve.owner, targets, cache)
        client.ops[reserve.op] = opened
        pool.begin_copy(in_flight := opened.in_flight())
        pool.release(in_flight)
        if cache:
            self._pass_down(compress(reserve.keys, there.tolist()))
        if reserve.owner is None:
            pool.release(present)
        else:
            client.suspended.setdefault(reserve.owner, []).append(present)
            client.suspended_bytes += pool.bytes_of(present) + pool.bytes_of(slots)
        self._answer(rank, reserve.op, np.flatnonzero(lacking), targets, slots)
        return True

    def _turn_down(self, rank: int, reserve: PrepareStore) -> bool:
        self.counters["refusals"] += 1
        self._refuse(rank, reserve.op)
        return True

    def _claim(self, sizes: Ints, *, pack: bool, growing: bool, entitled: bool) -> Ints | Shortfall:
        """[2, pages] Each page's raw slot, and its packed one or ABSENT. A tier that can still grow evicts nothing."""
        pool, both_sizes = self.pool, np.stack([sizes, self._packing.sizes(sizes) * pack])
        if optional := both_sizes[1].any() and not growing:  # while the tier grows, a store waits for its packed slots
            self._keep_landing(*both_sizes.sum(axis=1).tolist())
        claimed = pool.claim(_wants(*both_sizes), evict=not growing)
        if isinstance(claimed, Shortfall) and optional:
            both_sizes[1] = 0
            claimed = pool.claim(_wants(sizes), evict=True)
        while isinstance(claimed, Shortfall) and entitled and not growing and self._reclaim():
            claimed = pool.claim(_wants(sizes), evict=True)
        if isinstance(claimed, Shortfall):
            return claimed
        both = np.full_like(both_sizes, ABSENT)
        for size, pages in claimed.items():
            both[both_sizes == size] = pages
        return both

    def _only_stores_block(self, shortfall: Shortfall) -> bool:
        """Whether the room is there, in slabs that stores under way keep from being cleared. They will end."""
        ops = (op for client in self.clients.values() for op in client.ops.values())
        return shortfall.needed_bytes <= shortfall.available_bytes and any(op.targets is not None for op in ops)

    def _keep_landing(self, raw_bytes: int, packed_bytes: int) -> None:
        """Make packed slots take the place of cached pages, and not the room that raw slots have come back to.

        Otherwise each store that is larger than the last would need slabs back, and pages moved out of them.
        """
        pool = self.pool
        if raw_bytes + packed_bytes <= pool.free_bytes + pool.cached_bytes:
            pool.evict(min(packed_bytes, packed_bytes + pool.total_bytes // LANDING_SHARE - pool.free_bytes))

    def _done(self, rank: int, done: Complete) -> None:
        pool, client = self.pool, self.clients[rank]
        if (opened := client.ops.pop(done.op, None)) is None:
            # It was refused, or the rank has given up on it. Any answer tells the rank that the tier is alive.
            self._waiting = [(r, reserve) for r, reserve in self._waiting if (r, reserve.op) != (rank, done.op)]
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
                whole = ~np.isin(pool.offsets[written], done.spoiled)
                keys, written = list(compress(keys, whole.tolist())), written[whole]
            named = pool.publish(keys, written)
            if len(beaten := np.flatnonzero(named != written)):
                pool.hold(named[beaten])
                pool.raise_evict_order(named[beaten], pool.evict_order[written[beaten]])
                pool.release(named[beaten])
            self.counters["stored_bytes"] += pool.bytes_of(named[named == written])
            if opened.cache:
                self._pass_down(keys)
            if opened.owner is not None:
                pool.hold(named)
                client.suspended[opened.owner].append(named)
                client.suspended_bytes += pool.bytes_of(named)
        if len(done.read):  # the device has these now, and their times: the second copy gives way to anything
            pool.set_evict_order(opened.slots[np.isin(pool.offsets[opened.slots], done.read)], EVICT_FIRST)
        pool.end_copy(opened.in_flight())

    def _pass_down(self, keys: Iterable[Key]) -> None:
        if self.on_disk is not None:
            self.for_disk += filterfalse(self.on_disk.__contains__, keys)

    def _forget(self, rank: int, release_suspended: ReleaseSuspended) -> None:
        self._release_suspended(self.clients[rank], release_suspended.owner)
        self._waiting = [
            (
                r,
                reserve._replace(owner=None, orphaned=True)
                if (r, reserve.owner) == (rank, release_suspended.owner)
                else reserve,
            )
            for r, reserve in self._waiting
        ]
        slots = self.pool.find(release_suspended.discard)
        slots = slots[slots != ABSENT]
        self.pool.hold(slots)
        self.pool.release(slots, keep=False)

    def _purge(self, rank: int, purge: Purge) -> None:
        freed_bytes = self.pool.purge(purge.mask, purge.bits)
        self.outbox.append((rank, Slots(self.incarnation, purge.handle, True, sizes=np.array([freed_bytes]))))
        self._waiting = [
            (r, reserve._replace(labels=np.where(reserve.labels & purge.mask == purge.bits, DEAD, reserve.labels)))
            for r, reserve in self._waiting
        ]

    def _release_suspended(self, client: Client, owner: int) -> None:
        for opened in client.ops.values():
            if opened.owner == owner:
                opened.owner = None
                client.suspended_bytes -= self.pool.bytes_of(opened.slots)
        for slots in reversed(client.suspended.pop(owner, [])):
            client.suspended_bytes -= self.pool.bytes_of(slots)
            self.pool.release(slots[::-1])

    def _reclaim(self) -> bool:
        """Turn the greatest borrower's latest sequence into cached blocks. False if no rank has borrowed."""
        borrower = max(self.clients.values(), key=lambda client: client.suspended_bytes)
        if borrower.suspended_bytes <= self.grant_bytes:
            return False
        self._release_suspended(borrower, next(reversed(borrower.suspended)))
        self.counters["reclaims"] += 1
        return True

    def _serve_waiting(self) -> None:
        self._waiting = [(rank, reserve) for rank, reserve in self._waiting if not self._reserve(rank, reserve)]


def _wants(*sizes: Ints) -> Counter[int]:
    """How many slots of each size these are. A size of 0 stands for no slot."""
    return Counter(chain.from_iterable(some[some > 0].tolist() for some in sizes))
