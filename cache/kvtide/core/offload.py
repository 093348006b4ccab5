"""Making room on the device: cold pages go first, then the pages of suspended sequences."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvtide.core.arrays import Flags, Ints, nonzero
from kvtide.core.keys import Key
from kvtide.core.messages import Request, Unpark
from kvtide.core.prefix import Prefix
from kvtide.core.sequences import Sequence, Sequences
from kvtide.core.transfers import How, Then, Transfers

FREE_SHARE = 16  # cold pages are written out until this part of the pool is free


@dataclass
class Parked:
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
    def __init__(self, sequences: Sequences, transfers: Transfers) -> None:
        self.parked: dict[int, Parked] = {}
        self.touched: set[int] = set()  # handles that may have become portable; the caller empties it
        self._sequences, self._ledger, self._transfers = sequences, sequences.ledger, transfers
        self._resident: list[Parked] = []  # those that may have pages to give, in order

    @property
    def evicts(self) -> bool:
        """Whether claims should evict cached pages, there being nowhere to write them."""
        return self._transfers.grant_bytes == 0

    def park(self, sequence: Sequence, ticket: int) -> Request:
        """Take a sequence out of its row. Returns the request from which any rank of the node can resume it."""
        sequences, row = self._sequences, sequence.row
        request = sequences.snapshot(sequence)
        prefix, live = Prefix.of(request, sequences.footprint), sequences.footprint.live(request.computed)
        table = sequences.tables[:, row, : live.shape[1]]
        sequences.publish_prefix(row, prefix, live & ~self._ledger.keyed[table])
        pages = table.T[live.T]
        self._ledger.hold(pages)
        sequences.close(sequence)
        public_blocks = min(request.private_from, request.computed // sequences.footprint.block_size)
        private_keys = prefix.keys_from(public_blocks) if request.computed else []
        self.remember(request.handle, ticket, pages, np.nonzero(live.T)[0] < public_blocks, private_keys)
        return request

    def remember(self, handle: int, ticket: int, pages: Ints, public: Flags, private_keys: list[Key]) -> None:
        resident, size_bytes = np.ones(len(pages), np.bool_), self._ledger.bytes_of(pages)
        self.parked[handle] = Parked(handle, ticket, pages, resident, public, private_keys, size_bytes)
        self._list(self.parked[handle])
        self.touched.add(handle)

    def pause(self, parked: Parked, *, paused: bool) -> None:
        self._unlist(parked)
        parked.paused = paused
        self._list(parked)

    def unpark(self, handle: int) -> Parked | None:
        """Let go of a sequence's pages on the device. The host tier keeps its slots until `forget`."""
        if parked := self.parked.pop(handle, None):
            self._unlist(parked)
            self._ledger.release(parked.pages[parked.resident & ~parked.public], keep=False)
            self._ledger.release(parked.pages[parked.resident & parked.public][::-1])
        return parked

    def forget(self, handle: int, private_keys: list[Key]) -> None:
        self._transfers.tell(Unpark(handle, private_keys))

    def discard(self, handle: int) -> None:
        """A sequence will not be resumed."""
        if parked := self.unpark(handle):
            self.forget(handle, parked.private_keys)

    def flush(self, parked: Parked) -> None:
        if not self.evicts and not parked.refused and parked.resident.any():
            self._offload(parked, np.flatnonzero(parked.resident))

    def write_out(self, keys: list[Key], how: How, then: Then | None = None) -> Ints:
        """Write these blocks' pages to the host tier, from the first, as far as the grant goes. Returns the pages.

        A move leaves out those that are held. `then` is called only if there are any.
        """
        ledger = self._ledger
        pages = nonzero(Prefix.whole(keys, self._sequences.footprint).find(ledger).T.ravel())
        if how == "move":
            pages = pages[ledger.holders[pages] == 0]
        if len(pages := pages[ledger.sizes[pages].cumsum() <= self._transfers.grant_bytes]):
            self._transfers.offload(pages, None, then, how)
        return pages

    def make_room(self, now_bytes: int, soon_bytes: int) -> None:
        """Start to free `soon_bytes`. Only `now_bytes` may cost KV."""
        ledger, grant_bytes = self._ledger, self._transfers.grant_bytes
        if grant_bytes and ledger.cached_bytes:
            floor = min(ledger.total_bytes // FREE_SHARE, grant_bytes)
            if self._short(soon_bytes + floor // 2) > 0:
                while ledger.cached_bytes and (short := self._short(soon_bytes + floor)) > 0:
                    cold = ledger.hold_coldest(min(short, grant_bytes))
                    self._transfers.offload(cold, None)
                    ledger.release(cold)
        for place in reversed(range(len(self._resident))):
            if self._short(soon_bytes if grant_bytes else now_bytes) <= 0:
                return
            parked = self._resident[place]
            if grant_bytes and not parked.refused:
                # From the start, so that what the host tier takes is a prefix. Shared pages free nothing: they go last.
                at = np.flatnonzero(parked.resident)
                at = at[np.argsort(ledger.holders[parked.pages[at]] > 1, kind="stable")]
                if len(at):
                    self._offload(parked, self._first(parked, at, self._short(soon_bytes)))
            else:
                self.drop(parked, now_bytes)
            if not parked.resident.any():
                del self._resident[place]

    def _list(self, parked: Parked) -> None:
        self._unlist(parked)
        insort(self._resident, parked, key=Parked.order)

    def _unlist(self, parked: Parked) -> None:
        place = bisect_left(self._resident, parked.order(), key=Parked.order)
        if place < len(self._resident) and self._resident[place] is parked:
            del self._resident[place]

    def _short(self, wanted_bytes: int) -> int:
        return wanted_bytes - self._ledger.room_bytes(evict=self.evicts) - self._transfers.leaving_bytes

    def _first(self, parked: Parked, at: Ints, size_bytes: int) -> Ints:
        return at[: self._ledger.sizes[parked.pages[at]].cumsum().searchsorted(size_bytes) + 1]

    def drop(self, parked: Parked, wanted_bytes: int) -> None:
        """Give up pages from the end, to be recomputed."""
        while (short := self._short(wanted_bytes)) > 0 and parked.resident.any():
            at = self._first(parked, np.flatnonzero(parked.resident)[::-1], short)
            parked.resident[at] = False
            self._ledger.release(parked.pages[at], keep=False)
            self.touched.add(parked.handle)

    def _offload(self, parked: Parked, at: Ints) -> None:
        parked.resident[at] = False
        parked.offloads += 1
        self._transfers.offload(parked.pages[at], parked.handle, partial(self._offloaded, parked, at))
        self._ledger.release(parked.pages[at])

    def _offloaded(self, parked: Parked, at: Ints, ok: bool) -> None:
        parked.offloads -= 1
        if self.parked.get(parked.handle) is not parked:
            return
        self.touched.add(parked.handle)
        if not ok:
            self._ledger.hold(parked.pages[at])
            parked.resident[at], parked.refused = True, True
            self._list(parked)
