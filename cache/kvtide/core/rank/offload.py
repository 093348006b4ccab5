"""Making room on the device: cold pages go first, then the pages of suspended sequences."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvtide.core.pages.arrays import Flags, Ints, nonzero
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import ReleaseSuspended
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.request import Request
from kvtide.core.rank.block_tables import BlockTables, Sequence
from kvtide.core.rank.host_client import HostClient, How, Then

FREE_SHARE = 16  # cold pages are written out until this part of the pool is free


@dataclass
class SuspendedSequence:
    """A suspended sequence. Its pages have keys, so to resume it is to look it up. They leave as room is needed."""

    handle: int
    ticket: int
    pages: Ints  # block after block
    resident: Flags  # whether it still holds each page
    public: Flags
    private_keys: list[Key]
    size_bytes: int
    paused: bool = False  # set through `Offloader.pause`
    refused: bool = False  # the host tier could not take some of it
    offloads: int = 0

    @property
    def portable(self) -> bool:
        return not self.offloads and not self.resident.any()

    def order(self) -> tuple[bool, int, int]:
        """The last in this order is the first to give up its pages."""
        return self.paused, self.ticket, self.handle


class Offloader:
    def __init__(self, sequences: BlockTables, host_client: HostClient) -> None:
        self.suspended: dict[int, SuspendedSequence] = {}
        self.touched: set[int] = set()  # handles that may have become portable; the caller empties it
        self._sequences, self._pool, self._host_client = sequences, sequences.pool, host_client
        self._resident: list[SuspendedSequence] = []  # those that may have pages to give, in order

    @property
    def evicts(self) -> bool:
        """Whether claims should evict cached pages, there being nowhere to write them."""
        return self._host_client.grant_bytes == 0

    def suspend(self, sequence: Sequence, ticket: int) -> Request:
        """Take a sequence out of its row. Returns the request from which any rank of the node can resume it."""
        sequences, row = self._sequences, sequence.row
        request = sequences.snapshot(sequence)
        prefix, live = Prefix.of(request, sequences.footprint), sequences.footprint.live(request.computed)
        table = sequences.tables[:, row, : live.shape[1]]
        sequences.publish_prefix(row, prefix, live & ~self._pool.keyed[table])
        pages = table.T[live.T]
        self._pool.hold(pages)
        sequences.close(sequence)
        public_blocks = min(request.private_from, request.computed // sequences.footprint.block_size)
        private_keys = prefix.keys_from(public_blocks) if request.computed else []
        self.remember(request.handle, ticket, pages, np.nonzero(live.T)[0] < public_blocks, private_keys)
        return request

    def remember(self, handle: int, ticket: int, pages: Ints, public: Flags, private_keys: list[Key]) -> None:
        resident, size_bytes = np.ones(len(pages), np.bool_), self._pool.bytes_of(pages)
        self.suspended[handle] = SuspendedSequence(handle, ticket, pages, resident, public, private_keys, size_bytes)
        self._list(self.suspended[handle])
        self.touched.add(handle)

    def pause(self, suspended: SuspendedSequence, *, paused: bool) -> None:
        self._unlist(suspended)
        suspended.paused = paused
        self._list(suspended)

    def release_suspended(self, handle: int) -> SuspendedSequence | None:
        """Let go of a sequence's pages on the device. The host tier keeps its slots until `forget`."""
        if suspended := self.suspended.pop(handle, None):
            self._unlist(suspended)
            self._pool.release(suspended.pages[suspended.resident & ~suspended.public], keep=False)
            self._pool.release(suspended.pages[suspended.resident & suspended.public][::-1])
        return suspended

    def forget(self, handle: int, private_keys: list[Key]) -> None:
        self._host_client.tell(ReleaseSuspended(handle, private_keys))

    def discard(self, handle: int) -> None:
        """A sequence will not be resumed."""
        if suspended := self.release_suspended(handle):
            self.forget(handle, suspended.private_keys)

    def flush(self, suspended: SuspendedSequence) -> None:
        if not self.evicts and not suspended.refused and suspended.resident.any():
            self._offload(suspended, np.flatnonzero(suspended.resident))

    def write_out(self, keys: list[Key], how: How, then: Then | None = None) -> Ints:
        """Write these blocks' pages to the host tier, from the first, as far as the grant goes. Returns the pages.

        A move leaves out those that are held. `then` is called only if there are any.
        """
        pool = self._pool
        pages = nonzero(Prefix.whole(keys, self._sequences.footprint).find(pool).T.ravel())
        if how == "move":
            pages = pages[pool.ref_counts[pages] == 0]
        if len(pages := pages[pool.sizes[pages].cumsum() <= self._host_client.grant_bytes]):
            self._host_client.offload(pages, None, then, how)
        return pages

    def make_room(self, now_bytes: int, soon_bytes: int) -> None:
        """Start to free `soon_bytes`. Only `now_bytes` may cost KV."""
        pool, grant_bytes = self._pool, self._host_client.grant_bytes
        if grant_bytes and pool.cached_bytes:
            floor = min(pool.total_bytes // FREE_SHARE, grant_bytes)
            if self._short(soon_bytes + floor // 2) > 0:
                while pool.cached_bytes and (short := self._short(soon_bytes + floor)) > 0:
                    cold = pool.hold_coldest(min(short, grant_bytes))
                    self._host_client.offload(cold, None)
                    pool.release(cold)
        for place in reversed(range(len(self._resident))):
            if self._short(soon_bytes if grant_bytes else now_bytes) <= 0:
                return
            suspended = self._resident[place]
            if grant_bytes and not suspended.refused:
                # From the start, so that what the host tier takes is a prefix. Shared pages free nothing: they go last.
                at = np.flatnonzero(suspended.resident)
                at = at[np.argsort(pool.ref_counts[suspended.pages[at]] > 1, kind="stable")]
                if len(at):
                    self._offload(suspended, self._first(suspended, at, self._short(soon_bytes)))
            else:
                self.drop(suspended, now_bytes)
            if not suspended.resident.any():
                del self._resident[place]

    def _list(self, suspended: SuspendedSequence) -> None:
        self._unlist(suspended)
        insort(self._resident, suspended, key=SuspendedSequence.order)

    def _unlist(self, suspended: SuspendedSequence) -> None:
        place = bisect_left(self._resident, suspended.order(), key=SuspendedSequence.order)
        if place < len(self._resident) and self._resident[place] is suspended:
            del self._resident[place]

    def _short(self, wanted_bytes: int) -> int:
        return wanted_bytes - self._pool.room_bytes(evict=self.evicts) - self._host_client.leaving_bytes

    def _first(self, suspended: SuspendedSequence, at: Ints, size_bytes: int) -> Ints:
        return at[: self._pool.sizes[suspended.pages[at]].cumsum().searchsorted(size_bytes) + 1]

    def drop(self, suspended: SuspendedSequence, wanted_bytes: int) -> None:
        """Give up pages from the end, to be recomputed."""
        while (short := self._short(wanted_bytes)) > 0 and suspended.resident.any():
            at = self._first(suspended, np.flatnonzero(suspended.resident)[::-1], short)
            suspended.resident[at] = False
            self._pool.release(suspended.pages[at], keep=False)
            self.touched.add(suspended.handle)

    def _offload(self, suspended: SuspendedSequence, at: Ints) -> None:
        suspended.resident[at] = False
        suspended.offloads += 1
        self._host_client.offload(suspended.pages[at], suspended.handle, partial(self._offloaded, suspended, at))
        self._pool.release(suspended.pages[at])

    def _offloaded(self, suspended: SuspendedSequence, at: Ints, ok: bool) -> None:
        suspended.offloads -= 1
        if self.suspended.get(suspended.handle) is not suspended:
            return
        self.touched.add(suspended.handle)
        if not ok:
            self._pool.hold(suspended.pages[at])
            suspended.resident[at], suspended.refused = True, True
            self._list(suspended)
