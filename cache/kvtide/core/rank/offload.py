"""Making room on the device: cached pages leave first, then the pages of suspended sequences."""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass

import numpy as np

from kvtide.core.config import spare_bytes
from kvtide.core.pages.arrays import NO_INTS, Flags, Ints, nonzero, total
from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import ABSENT
from kvtide.core.protocol.host import ReleaseSuspended
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.request import Request
from kvtide.core.rank.block_tables import BlockTables, Sequence
from kvtide.core.rank.host_client import HostClient, PendingOp, StoreMode


@dataclass
class SuspendedSequence:
    """A sequence without a row. Its pages have keys, so resuming it is a prefix look-up."""

    handle: int
    ticket: int
    pages: Ints  # block after block
    resident: Flags  # whether it still holds each page
    public: Flags  # whether other requests can hit each page
    private_keys: list[Key]
    size_bytes: int
    paused: bool = False  # later tickets may be admitted before it
    adopted: bool = False  # it came from another node. Those arrive in any order, so later tickets may pass it too
    refused: bool = False  # the host tier could not take some of it
    offloads: int = 0  # in flight

    @property
    def resumes_first(self) -> bool:
        return not (self.paused or self.adopted)

    def order(self) -> tuple[bool, int, int]:
        """Return its sort key. The last sequence in this order is the first to give up its pages."""
        return self.paused, self.ticket, self.handle


class Offloader:
    """Keeps the suspended sequences. Their pages leave the device only as the room is needed."""

    def __init__(self, tables: BlockTables, host_client: HostClient) -> None:
        self.suspended: dict[int, SuspendedSequence] = {}  # by handle
        self._tables = tables
        self._pool = tables.pool
        self._host_client = host_client
        self._resident: list[SuspendedSequence] = []  # those that may have pages to give up, in order
        self._due_tickets: list[int] = []  # of those that must resume before later tickets start, ascending
        self._stores: list[tuple[PendingOp, SuspendedSequence, Ints]] = []  # in flight, with indices into `pages`
        self._changed: set[int] = set()  # handles that may have become portable
        self._confirming: deque[tuple[PendingOp | None, SuspendedSequence]] = deque()

    @property
    def evicts(self) -> bool:
        """Whether allocations should evict cached pages, because there is no host tier to write them to."""
        return self._host_client.grant_bytes == 0

    def count_ahead(self, ticket: int) -> int:
        """Return how many suspended sequences must resume before this ticket may start."""
        return bisect_left(self._due_tickets, ticket)

    def suspend(self, sequence: Sequence, ticket: int) -> Request:
        """Take a sequence out of its row. Returns the request from which any rank of the node can resume it."""
        tables = self._tables
        request = tables.snapshot(sequence)
        prefix = Prefix.of(request, tables.footprint)
        live = tables.footprint.live(request.computed)
        table = tables.tables[:, sequence.row, : live.shape[1]]
        tables.publish_prefix(sequence.row, prefix, live & ~self._pool.keyed[table])
        pages = table.T[live.T]
        self._pool.hold(pages)
        tables.close(sequence)
        public_blocks = self._public_blocks(request)
        private_keys = prefix.keys_from(public_blocks) if request.computed else []
        self._add(request.handle, ticket, pages, np.nonzero(live.T)[0] < public_blocks, private_keys)
        return request

    def suspend_without_pages(self, sequence: Sequence, ticket: int, private_keys: list[Key]) -> None:
        """Take a sequence whose pages cannot be trusted out of its row."""
        self._tables.close(sequence)
        self._add(sequence.request.handle, ticket, NO_INTS, NO_INTS > 0, private_keys)

    def adopt(self, request: Request, ticket: int) -> SuspendedSequence:
        """Return the record of a sequence that is coming from another node. At first it has no page here."""
        if request.handle not in self.suspended:
            footprint = self._tables.footprint
            blocks, groups = np.nonzero(footprint.live(request.computed).T)
            public_blocks = self._public_blocks(request)
            private_keys = Prefix.of(request, footprint).keys_from(public_blocks)
            columns = np.full_like(blocks, ABSENT), np.zeros(len(blocks), np.bool_), blocks < public_blocks
            size_bytes = total(footprint.sizes[groups])
            self.suspended[request.handle] = SuspendedSequence(
                request.handle, ticket, *columns, private_keys, size_bytes, paused=True, adopted=True
            )
        return self.suspended[request.handle]

    def hold(self, suspended: SuspendedSequence, pages: Ints) -> None:
        """Give a sequence these pages of the device, which are in the order of its own. Some may be ABSENT."""
        at = np.flatnonzero(pages)
        self._pool.hold(pages[at])
        suspended.pages[at] = pages[at]
        suspended.resident[at] = True
        self._insert_resident(suspended)

    def set_paused(self, handle: int, paused: bool) -> None:
        if suspended := self.suspended.get(handle):
            self._remove_resident(suspended)
            self._remove_ticket(suspended)
            suspended.paused = paused
            self._add_ticket(suspended)
            self._insert_resident(suspended)

    def release_pages(self, handle: int) -> SuspendedSequence | None:
        """Remove a suspended sequence, and release its pages on the device. The host tier keeps its slots."""
        if suspended := self.suspended.pop(handle, None):
            self._remove_resident(suspended)
            self._remove_ticket(suspended)
            self._pool.release(suspended.pages[suspended.resident & ~suspended.public], keep=False)
            self._pool.release(suspended.pages[suspended.resident & suspended.public][::-1])
        return suspended

    def discard(self, handle: int) -> None:
        """Release all that a suspended sequence has, since it will not be resumed."""
        if suspended := self.release_pages(handle):
            self._host_client.send(ReleaseSuspended(handle, suspended.private_keys))

    def flush(self, handle: int) -> None:
        """Start to move all of a suspended sequence's pages to the host tier."""
        suspended = self.suspended.get(handle)
        if suspended and not self.evicts and not suspended.refused and suspended.resident.any():
            self.offload(suspended, np.flatnonzero(suspended.resident))

    def offload(self, suspended: SuspendedSequence, at: Ints) -> None:
        """Start to move a suspended sequence's pages at these indices to the host tier."""
        suspended.resident[at] = False
        suspended.offloads += 1
        self._stores.append((self._host_client.offload(suspended.pages[at], suspended.handle), suspended, at))
        self._pool.release(suspended.pages[at])

    def store_blocks(self, keys: list[Key], mode: StoreMode) -> PendingOp | None:
        """Start to write these blocks to the host tier, as far as the grant goes. A move leaves out held pages."""
        pool = self._pool
        pages = nonzero(Prefix.whole(keys, self._tables.footprint).find(pool).T.ravel())
        if mode == "move":
            pages = pages[pool.ref_counts[pages] == 0]
        pages = pages[pool.sizes[pages].cumsum() <= self._host_client.grant_bytes]
        return self._host_client.offload(pages, mode=mode) if len(pages) else None

    def offload_coldest(self, size_bytes: int) -> PendingOp | None:
        """Start to move this many bytes of the coldest cached pages to the host tier, as far as the grant goes."""
        cold = self._pool.hold_coldest(min(size_bytes, self._host_client.grant_bytes))
        if not len(cold):
            return None
        op = self._host_client.offload(cold, mode="evict")
        self._pool.release(cold)
        return op

    def has_room(self, size_bytes: int) -> bool:
        """Return whether this much can be claimed now, and would leave `make_room` nothing to do."""
        grant_bytes = self._host_client.grant_bytes
        kept_free_bytes = spare_bytes(self._pool.total_bytes, grant_bytes) // 2
        return size_bytes + kept_free_bytes <= self._pool.room_bytes(evict=not grant_bytes)

    def make_room(self, now_bytes: int, soon_bytes: int) -> None:
        """Start to free `soon_bytes`. A suspended sequence's KV is dropped only to free `now_bytes`."""
        grant_bytes = self._host_client.grant_bytes
        if grant_bytes and self._pool.cached_bytes:
            free_bytes = spare_bytes(self._pool.total_bytes, grant_bytes)
            if self._lacking(soon_bytes + free_bytes // 2) > 0:
                while op := self.offload_coldest(self._lacking(soon_bytes + free_bytes)):
                    self._host_client.release(op)
        for place in reversed(range(len(self._resident))):
            if self._lacking(soon_bytes if grant_bytes else now_bytes) <= 0:
                return
            suspended = self._resident[place]
            if grant_bytes and not suspended.refused:
                # From the start, so that what the host tier takes is a prefix. Shared pages free nothing: they go last.
                at = np.flatnonzero(suspended.resident)
                at = at[np.argsort(self._pool.ref_counts[suspended.pages[at]] > 1, kind="stable")]
                if len(at):
                    self.offload(suspended, self._take_bytes(suspended, at, self._lacking(soon_bytes)))
            else:
                self.drop(suspended, now_bytes)
            if not suspended.resident.any():
                del self._resident[place]

    def drop(self, suspended: SuspendedSequence, wanted_bytes: int) -> None:
        """Free pages from the end of a suspended sequence until there is this much room. They will be recomputed."""
        while (lacking := self._lacking(wanted_bytes)) > 0 and suspended.resident.any():
            at = self._take_bytes(suspended, np.flatnonzero(suspended.resident)[::-1], lacking)
            suspended.resident[at] = False
            self._pool.release(suspended.pages[at], keep=False)
            self._changed.add(suspended.handle)

    def poll(self) -> None:
        """Finish the offloads of suspended sequences that have ended. A sequence keeps the pages of one that failed."""
        stores = self._stores
        self._stores = [store for store in stores if store[0].ok is None]
        for op, suspended, at in stores:
            if op.ok is None:
                continue
            suspended.offloads -= 1
            self._changed.add(suspended.handle)
            if not op.ok and self.suspended.get(suspended.handle) is suspended:
                self._pool.hold(op.pages)
                suspended.resident[at] = True
                suspended.refused = True
                self._insert_resident(suspended)
            self._host_client.release(op)

    def take_portable(self) -> list[int]:
        """Return the handles of the sequences whose last page has left the device since the last call.

        A sequence is returned only once the host tier has answered an empty look-up that was sent after its last
        store. Otherwise another rank's look-up could overtake that store's Complete.
        """
        while self._changed:
            suspended = self.suspended.get(self._changed.pop())
            if suspended and not suspended.offloads and not suspended.resident.any():
                self._confirming.append((None if self.evicts else self._host_client.look_up([]), suspended))
        portable = []
        while self._confirming and not ((op := self._confirming[0][0]) and op.answer is None):
            _, suspended = self._confirming.popleft()
            if op:
                self._host_client.release(op)
            if self.suspended.get(suspended.handle) is suspended:
                portable.append(suspended.handle)
        return portable

    def _public_blocks(self, request: Request) -> int:
        """Return how many leading blocks of a suspended request other requests may hit."""
        return min(request.private_from, request.computed // self._tables.footprint.block_size)

    def _add(self, handle: int, ticket: int, pages: Ints, public: Flags, private_keys: list[Key]) -> None:
        resident = np.ones(len(pages), np.bool_)
        suspended = SuspendedSequence(handle, ticket, pages, resident, public, private_keys, self._pool.bytes_of(pages))
        self.suspended[handle] = suspended
        self._add_ticket(suspended)
        self._insert_resident(suspended)
        self._changed.add(handle)

    def _add_ticket(self, suspended: SuspendedSequence) -> None:
        if suspended.resumes_first:
            insort(self._due_tickets, suspended.ticket)

    def _remove_ticket(self, suspended: SuspendedSequence) -> None:
        if suspended.resumes_first:
            del self._due_tickets[bisect_left(self._due_tickets, suspended.ticket)]

    def _insert_resident(self, suspended: SuspendedSequence) -> None:
        self._remove_resident(suspended)
        insort(self._resident, suspended, key=SuspendedSequence.order)

    def _remove_resident(self, suspended: SuspendedSequence) -> None:
        place = bisect_left(self._resident, suspended.order(), key=SuspendedSequence.order)
        if place < len(self._resident) and self._resident[place] is suspended:
            del self._resident[place]

    def _lacking(self, wanted_bytes: int) -> int:
        """Return how many of these bytes will not be free once the offloads in flight have ended."""
        return wanted_bytes - self._pool.room_bytes(evict=self.evicts) - self._host_client.leaving_bytes

    def _take_bytes(self, suspended: SuspendedSequence, at: Ints, size_bytes: int) -> Ints:
        """Return the shortest start of `at` whose pages have this many bytes."""
        return at[: self._pool.sizes[suspended.pages[at]].cumsum().searchsorted(size_bytes) + 1]
