"""A fetch whose pages NIXL reads from one arena straight into the other. All else goes over the `PageStream`.

    reader                          owner
    Fetch                    ->
                             <-     Found, and then Regions, or None if the pages will follow by TCP
    whether it will read     ->
                             <-     True, or the pages by TCP if it will not
    a count, for each batch  ->
                             <-     the checksums of that many further pages
    hangs up                 ->     unpins the pages

Neither end gives up on a timeout once a read may have begun, because a read cannot be cancelled. The owner's pages
stay pinned until the reader hangs up, and the reader neither hangs up nor frees a slot until NIXL has ended its reads.
"""

import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from kvtide.core.host.batches import batches
from kvtide.core.pages.arrays import Ints
from kvtide.core.pages.keys import Key
from kvtide.memory.vectors import CHECKSUM_BYTES, checksum
from kvtide_service.net.nixl_agent import NixlAgent, Regions, Remote, addresses_of
from kvtide_service.net.page_stream import PageStream
from kvtide_service.net.schema import Schema
from kvtide_service.net.sockets import close_if_unreachable

BATCH_BYTES = 4 << 20  # in one read
READS_AHEAD = 2  # under way while an earlier one's pages are checked
POLL_S = 100e-6, 0.05  # the shortest and the longest interval at which a read is polled
LOST_S = 30  # a reader whose machine has acknowledged nothing for so long counts as gone

_SCHEMA = Schema({}, {})
_check_regions = _SCHEMA.check_of(tuple[str, int, bytes, Ints] | None)
_check_choice = _SCHEMA.check_of(bool)


class _Read(NamedTuple):
    batch: slice
    handle: int | None  # None if no page of the batch is wanted


class NixlStream(PageStream):
    """Serves or makes one Fetch."""

    def __init__(self, sock: socket.socket, timeout_s: float, agent: NixlAgent) -> None:
        super().__init__(sock, timeout_s)
        self._timeout_s = timeout_s
        self._agent = agent
        self._reading = threading.Lock()
        self._has_chosen = False
        self._last_wait_s = 0.0  # for the previous read. Polling much more often than that only takes CPU from NIXL
        self._remote: Remote | None = None  # None if the pages come by TCP
        self._sources = np.empty(0, np.int64)  # the addresses of the pages that are yet to be read

    def close(self) -> None:
        with self._reading:
            if self._remote:
                self._agent.disconnect(self._remote)
                self._remote = None
            super().close()

    def send_pages(self, keys: Sequence[Key], pages: Sequence[memoryview]) -> None:
        """Raises OSError when the reader hangs up, which is how a fetch by NIXL ends."""
        if not pages:
            return
        regions = self._agent.describe(pages)
        self.send_message(regions and tuple(regions))
        # The reader starts no read before the owner has answered this, so a timeout is still safe here.
        if not (regions and self._receive_message(_check_choice)):
            super().send_pages(keys, pages)
            return
        self._wait_while_the_peer_lives()
        self.send_message(True)
        end = 0
        while True:
            start, end = end, end + self.receive_count()
            self._sock.sendall(b"".join(map(checksum, keys[start:end], pages[start:end])))

    def receive_pages(
        self, keys: Sequence[Key], sizes: Sequence[int], slots: Sequence[memoryview | None]
    ) -> list[bool]:
        with self._reading:
            if not self._has_chosen:
                self._has_chosen = True
                self._choose_transport()
            if not self._remote:
                return super().receive_pages(keys, sizes, slots)
            if len(self._sources) < len(keys):
                raise ConnectionAbortedError("the peer has sent fewer addresses than it has pages")
            intact = self._read(self._remote, keys, sizes, slots)
            self._sources = self._sources[len(keys) :]
            self.nixl_bytes += sum(sizes)
            return intact

    def _choose_transport(self) -> None:
        if fields := self._receive_message(_check_regions):
            regions = Regions(*fields)
            self._sources = regions.addresses
            self._remote = self._agent.connect(regions)
            self.send_message(self._remote is not None)
            if self._remote:
                self._receive_message(_check_choice)

    def _read(
        self, remote: Remote, keys: Sequence[Key], sizes: Sequence[int], slots: Sequence[memoryview | None]
    ) -> list[bool]:
        reads: deque[_Read] = deque()
        intact: list[bool] = []

        def finish_oldest() -> None:
            batch, handle = reads.popleft()
            self._wait_for(remote, handle)
            intact.extend(self._check(keys[batch], slots[batch]))

        try:
            for batch in batches(sizes, BATCH_BYTES):
                self.send_message(batch.stop - batch.start)
                reads.append(_Read(batch, self._start(remote, self._sources[batch], slots[batch])))
                if len(reads) > READS_AHEAD:
                    finish_oldest()
            while reads:
                finish_oldest()
        finally:
            for read in reads:
                with suppress(OSError):
                    self._wait_for(remote, read.handle)
        return intact

    def _start(self, remote: Remote, sources: Ints, slots: Sequence[memoryview | None]) -> int | None:
        if not (wanted := [slot for slot in slots if slot]):
            return None
        sources = sources[[slot is not None for slot in slots]]
        try:
            return self._agent.start_read(remote, sources, addresses_of(wanted), np.array(list(map(len, wanted))))
        except OSError as error:
            self._agent.avoid(remote, str(error))
            raise

    def _wait_for(self, remote: Remote, handle: int | None) -> None:
        began_s = time.monotonic()
        try:
            while handle is not None and not self._agent.has_ended(handle):
                waited_s = time.monotonic() - began_s
                if waited_s > self._timeout_s:
                    self._agent.avoid(remote, f"a read has taken over {self._timeout_s:g} s")
                time.sleep(min(max(POLL_S[0], waited_s / 4, self._last_wait_s / 2), POLL_S[1]))
            self._last_wait_s = time.monotonic() - began_s
        except OSError as error:
            self._agent.avoid(remote, str(error))
            raise

    def _check(self, keys: Sequence[Key], slots: Sequence[memoryview | None]) -> list[bool]:
        self._fill([sums := memoryview(bytearray(CHECKSUM_BYTES * len(keys)))])
        sent = (sums[at : at + CHECKSUM_BYTES] for at in range(0, len(sums), CHECKSUM_BYTES))
        return [not slot or checksum(key, slot) == one for key, slot, one in zip(keys, slots, sent, strict=True)]

    def _wait_while_the_peer_lives(self) -> None:
        """A frozen reader's kernel still answers keepalives, so only its exit or its machine's loss ends the wait."""
        self._set_timeout(0)
        close_if_unreachable(self._sock, LOST_S)
