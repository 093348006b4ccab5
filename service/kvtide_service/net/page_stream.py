"""Pages over TCP, to and from a host tier: for another node's tier, and for the coordinator's Export and Import.

Each page is followed by its checksum. All of this blocks, so it runs in threads.
"""

import socket
import struct
import time
from collections.abc import Sequence
from typing import Any, Self, cast

import numpy as np

from kvtide.core.host.batches import batches
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import Fetch, Found, Put
from kvtide.errors import BadMessage
from kvtide.memory.vectors import CHECKSUM_BYTES, checksum, exhaust
from kvtide_service.actors.host.connector_checks import LABELS, SIZES, SMALL, check_keys
from kvtide_service.net import wire
from kvtide_service.net.schema import Check, Schema
from kvtide_service.net.stream import Endpoint, dial

BATCH_BYTES = 4 << 20  # for one system call
MAX_MESSAGE_BYTES = 1 << 30


def _distinct_keys(keys: list[Key]) -> None:
    check_keys(keys)
    if len(set(keys)) < len(keys):
        raise BadMessage("it names a page twice")


def _size_for_each(put: Put) -> None:
    if len(put.sizes) != len(put.keys):
        raise BadMessage(f"it has {len(put.sizes):,} sizes for {len(put.keys):,} pages")


_SCHEMA = Schema(
    {Put: {"sizes": SIZES, "label": LABELS}, Found: {"sizes": SMALL}}, {list[Key]: _distinct_keys, Put: _size_for_each}
)
_check_request = _SCHEMA.check_of(Fetch | Put)
_check_found = _SCHEMA.check_of(Found)
_check_count = _SCHEMA.check_of(int)


class PageStream:
    """Raises OSError if the other end goes away, or is silent for `timeout_s`."""

    def __init__(self, sock: socket.socket, timeout_s: float) -> None:
        self._sock = sock
        self._opened_ns = time.perf_counter_ns()
        self.nixl_bytes = 0
        sock.setblocking(True)
        self._set_timeout(timeout_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def to(cls, peer: Endpoint, timeout_s: float) -> Self:
        return cls(dial(peer, timeout_s)[0], timeout_s)

    def close(self) -> None:
        self._sock.close()

    def age_ns(self) -> int:
        return time.perf_counter_ns() - self._opened_ns

    def send_message(self, message: object) -> None:
        data = wire.encode(message)
        self._sock.sendall(len(data).to_bytes(4, "little") + data)

    def receive_request(self) -> Fetch | Put:
        return cast(Fetch | Put, self._receive_message(_check_request))

    def receive_sizes(self, keys: list[Key]) -> list[int]:
        """Return the answer to a Fetch of these keys: each page's size, or 0."""
        found: Found = self._receive_message(_check_found)
        if len(found.sizes) != len(keys):
            raise ConnectionAbortedError(f"the peer has sent {len(found.sizes):,} sizes for {len(keys):,} pages")
        return found.sizes

    def receive_count(self) -> int:
        """Return the answer to a Put."""
        return int(self._receive_message(_check_count))

    def _receive_message(self, check: Check) -> Any:
        self._fill([head := memoryview(bytearray(4))])
        if (size := int.from_bytes(head, "little")) > MAX_MESSAGE_BYTES:
            raise ConnectionAbortedError(f"the peer announced a message of {size:,} bytes")
        self._fill([data := np.empty(size, np.uint8).data])
        decoder = wire.decoder()
        try:
            decoder.feed(data)
            check(message := decoder.unpack())
            return message
        except Exception as error:
            raise ConnectionAbortedError(f"the peer's message is damaged: {error!r}") from None

    def send_pages(self, keys: Sequence[Key], pages: Sequence[memoryview]) -> None:
        for batch in batches(map(len, pages), BATCH_BYTES):
            pairs = zip(keys[batch], pages[batch], strict=True)
            buffers = [part for key, page in pairs for part in (page, memoryview(checksum(key, page)))]
            exhaust(lambda left, _: self._sock.sendmsg(left), buffers)

    def receive_pages(
        self, keys: Sequence[Key], sizes: Sequence[int], slots: Sequence[memoryview | None]
    ) -> list[bool]:
        """Read pages straight into their slots, dropping those that have none. Returns which are intact."""
        intact = []
        for batch in batches(sizes, BATCH_BYTES):
            pairs = zip(slots[batch], sizes[batch], strict=True)
            pages = [slot or np.empty(size, np.uint8).data for slot, size in pairs]
            sums = [memoryview(bytearray(CHECKSUM_BYTES)) for _ in pages]
            self._fill([part for pair in zip(pages, sums, strict=True) for part in pair])
            intact += [checksum(key, page) == sent for key, page, sent in zip(keys[batch], pages, sums, strict=True)]
        return intact

    def _set_timeout(self, timeout_s: float) -> None:
        """Set the kernel's timeouts, and not Python's, so that one call can wait for a whole batch. 0 means none."""
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            self._sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(int(timeout_s * 1e6), 10**6)))

    def _fill(self, buffers: list[memoryview]) -> None:
        exhaust(lambda left, _: self._sock.recvmsg_into(left, 0, socket.MSG_WAITALL)[0], buffers)
