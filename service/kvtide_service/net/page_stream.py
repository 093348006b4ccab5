"""Pages over TCP, to and from a host tier: for another node's tier, and for the coordinator's Export and Import.

Each page is followed by its checksum. All of this blocks, so it runs in threads.
"""

import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import Fetch, Found, Put
from kvtide.errors import BadMessage
from kvtide.memory.vectors import CHECKSUM_BYTES, batches, checksum, exhaust
from kvtide_service.actors.host.connector_checks import LABELS, SIZES, SMALL, check_keys
from kvtide_service.net import wire
from kvtide_service.net.schema import Check, Schema
from kvtide_service.net.stream import Endpoint, dial

BATCH_BYTES = 4 << 20  # for one system call
MAX_NOTE_BYTES = 1 << 30


def _distinct_keys(keys: list[Key]) -> None:
    check_keys(keys)
    if len(set(keys)) < len(keys):
        raise BadMessage("it names a page twice")


def _size_for_each(keys: list[Key], note: Found | Put) -> None:
    if len(note.sizes) != len(keys):
        raise BadMessage(f"it has {len(note.sizes):,} sizes for {len(keys):,} pages")


_SCHEMA = Schema(
    {Put: {"sizes": SIZES, "label": LABELS}, Found: {"sizes": SMALL}},
    {list[Key]: _distinct_keys, Put: lambda put: _size_for_each(put.keys, put)},
)
check_request = _SCHEMA.check_of(Fetch | Put)
check_count = _SCHEMA.check_of(int)
_check_found = _SCHEMA.check_of(Found)


def found_check(keys: list[Key]) -> Check:
    """Return the check of the answer to a Fetch of these keys."""

    def check(found: Found) -> None:
        _check_found(found)
        _size_for_each(keys, found)

    return check


class PageStream:
    """Raises OSError if the other end goes away, or is silent for `timeout_s`."""

    def __init__(self, sock: socket.socket, timeout_s: float) -> None:
        self._sock = sock
        # The kernel's timeouts, and not Python's, so that one call can wait for a whole batch.
        sock.setblocking(True)
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(int(timeout_s * 1e6), 10**6)))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    @contextmanager
    def to(cls, peer: Endpoint, timeout_s: float) -> Iterator["PageStream"]:
        with dial(peer, timeout_s)[0] as sock:
            yield cls(sock, timeout_s)

    def say(self, note: object) -> None:
        data = wire.encode(note)
        self._sock.sendall(len(data).to_bytes(4, "little") + data)

    def hear(self, check: Check) -> Any:
        """Return the next note, if it passes the check."""
        self._fill([head := memoryview(bytearray(4))])
        if (size := int.from_bytes(head, "little")) > MAX_NOTE_BYTES:
            raise ConnectionAbortedError(f"the peer announced a message of {size:,} bytes")
        self._fill([data := np.empty(size, np.uint8).data])
        decoder = wire.decoder()
        try:
            decoder.feed(data)
            check(note := decoder.unpack())
            return note
        except Exception as error:
            raise ConnectionAbortedError(f"the peer's message is damaged: {error!r}") from None

    def send(self, keys: Sequence[Key], pages: Sequence[memoryview]) -> None:
        for batch in batches(map(len, pages), BATCH_BYTES):
            pairs = zip(keys[batch], pages[batch], strict=True)
            buffers = [part for key, page in pairs for part in (page, memoryview(checksum(key, page)))]
            exhaust(lambda left, _: self._sock.sendmsg(left), buffers)

    def receive(self, keys: Sequence[Key], sizes: Sequence[int], slots: Sequence[memoryview | None]) -> list[bool]:
        """Straight into the slots. A page with none is dropped. Returns which pages are whole."""
        whole = []
        for batch in batches(sizes, BATCH_BYTES):
            pages = [
                slot or np.empty(size, np.uint8).data for slot, size in zip(slots[batch], sizes[batch], strict=True)
            ]
            sums = [memoryview(bytearray(CHECKSUM_BYTES)) for _ in pages]
            self._fill([part for pair in zip(pages, sums, strict=True) for part in pair])
            whole += [checksum(key, page) == sent for key, page, sent in zip(keys[batch], pages, sums, strict=True)]
        return whole

    def _fill(self, buffers: list[memoryview]) -> None:
        exhaust(lambda left, _: self._sock.recvmsg_into(left, 0, socket.MSG_WAITALL)[0], buffers)
