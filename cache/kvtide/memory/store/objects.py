"""The format of the store's objects, which all lie under `kvtide/` within the URL.

A record is the big-endian XXH3-128 of the object's name and the rest of the record, and then a msgpack list that begins
with FORMAT. Pages of a later format are misses, and epochs of a later format are a failure of the store.

`pages/F/W-T-H-ID` is a record of H bytes, and then the pages end to end. W is the Unix time of writing and T the time
to live, both in ms. F is W divided by ten minutes, and ID is 16 hex digits. The record has the tenants' names; the
pages' keys; their sizes; their labels, whose tenant is an index into those names; and, joined, the XXH3-128 of each key
and then its page.

`epochs/N` is a record that has the time at which this series of records began; the epochs, as lists of tenant, mask,
bits and serial; the salts' secret; and pairs of a digest of loaded weights and their model key. See `epoch_log`.
"""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import msgpack
import numpy as np

from kvtide.core.host.interfaces import Page
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import TENANT, TENANT_SHIFT
from kvtide.memory.vectors import CHECKSUM_BYTES, checksum

FORMAT = 1
PAGES = "pages"
FOLDER_S = 600  # objects that are written within so many seconds share a folder
MAX_HEADER_BYTES = 16 << 20
NAME = re.compile(rf"{PAGES}/\d{{8}}/(\d{{13}})-(\d{{1,13}})-(\d{{1,8}})-[0-9a-f]{{16}}", re.ASCII)


class NewerFormatError(OSError):
    pass


def seal(name: str, fields: list[Any]) -> bytes:
    """Return a record that is intact only under this name."""
    body = msgpack.packb([FORMAT, *fields])
    sealed: bytes = checksum(name.encode(), memoryview(body)) + body
    return sealed


def unseal(name: str, record: memoryview) -> list[Any] | None:
    """Return a record's fields, or None if it is damaged or was written under another name."""
    if checksum(name.encode(), record[CHECKSUM_BYTES:]) != record[:CHECKSUM_BYTES]:
        return None
    version, *fields = msgpack.unpackb(record[CHECKSUM_BYTES:])
    if version != FORMAT:
        raise NewerFormatError("it was written by a newer kvtide. Upgrade, or name another store")
    return list(fields)


def folder_at(time_s: float) -> str:
    return f"{PAGES}/{int(max(0, time_s) // FOLDER_S):08d}"


def first_name_at(time_s: float) -> str:
    """Return what the names of the objects that are written from this time on sort after."""
    return f"{folder_at(time_s)}/{int(max(0, time_s) * 1000):013d}"


class Name(NamedTuple):
    """What the name of an object of pages says. Names compare by when their objects expire."""

    expires_s: float
    text: str
    ttl_s: float
    header_bytes: int

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None for an object that is not kvtide's."""
        if not (found := NAME.fullmatch(text)):
            return None
        written_ms, ttl_ms, header_bytes = map(int, found.groups())
        if not 0 < header_bytes <= MAX_HEADER_BYTES:
            return None
        return cls((written_ms + ttl_ms) / 1000, text, ttl_ms / 1000, header_bytes)


class Header(NamedTuple):
    name: Name
    tenants: Sequence[str] = ()  # by their numbers in `labels`, since each service numbers its own
    keys: Sequence[Key] = ()
    offsets: Sequence[int] = ()  # in the object: where each page begins, and where the last one ends
    labels: Sequence[int] = ()
    checksums: bytes = b""

    @classmethod
    def parse(cls, name: Name, record: memoryview) -> Self | None:
        """None if it is damaged, or is of a later format."""
        try:
            fields = unseal(name.text, record)
        except NewerFormatError:
            return None
        if fields is None:
            return None
        tenants, keys, sizes, labels, checksums = fields
        return cls(name, tenants, keys, list(accumulate(sizes, initial=name.header_bytes)), labels, checksums)

    def is_intact(self, row: int, page: memoryview) -> bool:
        return checksum(self.keys[row], page) == self.checksums[row * CHECKSUM_BYTES : (row + 1) * CHECKSUM_BYTES]


def pack(
    pages: Sequence[Page], tenants: Sequence[str], now_s: float, ttl_s: float, writer: str
) -> tuple[Header, memoryview]:
    """Return an object of these pages. `writer` is 16 hex digits that no other object of this millisecond has."""
    numbers = {bits: number for number, bits in enumerate({page.label & TENANT for page in pages})}
    names = dict(enumerate(tenants))
    fields = [
        [names.get(bits >> TENANT_SHIFT, "") for bits in numbers],
        [page.key for page in pages],
        [len(page.data) for page in pages],
        [numbers[page.label & TENANT] << TENANT_SHIFT | page.label & ~TENANT for page in pages],
        b"".join(checksum(page.key, page.data) for page in pages),
    ]
    name = Name.parse(f"{first_name_at(now_s)}-{int(ttl_s * 1000)}-{len(seal('', fields))}-{writer}")
    assert name
    record = seal(name.text, fields)
    header = Header.parse(name, memoryview(record))
    assert header
    parts = [memoryview(record), *(page.data for page in pages)]
    return header, np.concatenate([np.frombuffer(part, np.uint8) for part in parts]).data
