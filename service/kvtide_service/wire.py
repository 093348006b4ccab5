"""The messages between kvtide's own processes, as msgpack. Nothing here can name code to run."""

from hashlib import sha256
from typing import Any, NamedTuple

import msgpack
import numpy as np

from kvtide.core import connected, messages


class RankHello(NamedTuple):
    incarnation: int
    pid: int
    max_tokens: int
    model_key: bytes
    eos_tokens: tuple[int, ...]
    cannot_shift: str  # why not, if its engine cannot shift a context


class HostHello(NamedTuple):
    incarnation: int
    pid: int
    holder: str
    memo: messages.Memo
    for_peers: tuple[tuple[str, int] | str, bytes] | None  # an Endpoint


class SetSlabs(NamedTuple):
    """From the coordinator to a host tier: its budget."""

    slabs: int


class Unpin(NamedTuple):
    """From a host tier: let go of the slabs from this one on. The rank sends it back once it has."""

    serial: int
    slabs: int


class Fetch(NamedTuple):
    """To a host tier, which answers with Found and then those pages that it has."""

    keys: list[bytes]


class Found(NamedTuple):
    sizes: list[int]  # 0 for a page that it lacks


class Put(NamedTuple):
    """To a host tier, followed by these pages. It answers with how many of them it now has."""

    keys: list[bytes]
    sizes: list[int]
    label: int


_NAMES = vars(connected) | vars(messages)
_MESSAGES: list[type] = [
    *(kind for _, kind in sorted(_NAMES.items()) if isinstance(kind, type) and issubclass(kind, tuple)),
    RankHello,
    HostHello,
    SetSlabs,
    Unpin,
    Fetch,
    Found,
    Put,
]
# Processes understand each other only if this is the same.
SHAPE = sha256(repr([(kind.__name__, getattr(kind, "_fields", ())) for kind in _MESSAGES]).encode()).digest()
_INTS, _TOKENS = 126, 127
# A tuple travels as a list that starts with a tag for its type.
_KINDS: list[type] = [tuple, *_MESSAGES]
_TAGS = {kind: msgpack.ExtType(code, b"") for code, kind in enumerate(_KINDS)}


def encode(value: object) -> bytes:
    data: bytes = msgpack.packb(value, default=_to_extension, strict_types=True)
    return data


def decoder() -> Any:
    """Feed it bytes, and iterate over it for the messages that are complete."""
    return msgpack.Unpacker(ext_hook=_from_extension, list_hook=_from_list, max_buffer_size=0)


def _to_extension(value: object) -> object:
    if isinstance(value, tuple):
        return [_TAGS.get(type(value), _TAGS[tuple]), *value]
    if isinstance(value, np.ndarray):
        tokens = value.dtype == np.uint32
        return msgpack.ExtType(
            _TOKENS if tokens else _INTS, (value if tokens else value.astype(np.int64, copy=False)).tobytes()
        )
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"cannot send a {type(value).__name__}")


def _from_extension(code: int, data: bytes) -> object:
    if code in (_INTS, _TOKENS):
        return np.frombuffer(data, np.int64 if code == _INTS else np.uint32)
    return _KINDS[code]


def _from_list(items: list[Any]) -> object:
    if not items or not isinstance(kind := items[0], type):
        return items
    return tuple(items[1:]) if kind is tuple else kind(*items[1:])
