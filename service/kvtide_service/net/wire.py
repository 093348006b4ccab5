"""The messages between kvtide's own processes, as msgpack. Nothing here can name code to run."""

from collections.abc import Mapping
from functools import partial
from hashlib import sha256
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import msgpack
import numpy as np

from kvtide.core.batch import Sampling
from kvtide.core.pages.arrays import Ints, Tokens
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.pages.pool import Change, Usage
from kvtide.core.protocol import connector, host, rank, request, store


class RankHello(NamedTuple):
    incarnation: int
    pid: int
    max_tokens: int
    model_key: bytes
    eos_tokens: tuple[int, ...]
    cannot_shift: str  # why not, if its engine cannot shift a context
    weights: bytes = b""  # the digest of all that decides its answers. Unlike `model_key` it leaves out the block size
    gives_logprobs: bool = False
    cannot_seed: str = ""  # why not, if a request's seed would not decide its tokens

    def runs_like(self, other: "RankHello") -> bool:
        return all(getattr(self, name) == getattr(other, name) for name in ("model_key", "eos_tokens", "cannot_shift"))


class HostHello(NamedTuple):
    incarnation: int
    pid: int
    holder: str
    key_state: host.KeyState
    for_peers: tuple[tuple[str, int], bytes, int] | None  # a PeerAddress


# Every message, by its tag. A new one takes a free tag below 126, and no tag changes its meaning.
MESSAGES: dict[int, type] = {
    # Parts of other messages.
    1: request.Request,
    2: request.WaitReason,
    3: Sampling,
    4: EvictionBonus,
    5: Usage,
    6: Change,
    7: connector.Paging,
    8: connector.ModelInfo,
    9: connector.Load,
    10: connector.Hint,
    # From the coordinator to a rank.
    16: rank.Offer,
    17: rank.Backlog,
    18: rank.Cancel,
    19: rank.Pause,
    20: rank.Flush,
    21: rank.Prefetch,
    22: rank.Offload,
    23: rank.Purge,
    24: rank.EvictionConfig,
    25: rank.Preempt,
    26: rank.SendPages,
    27: rank.ReceivePages,
    28: rank.OffloadAll,
    29: rank.ReportProgress,
    30: rank.CopyOut,
    # From a rank to the coordinator.
    32: RankHello,
    33: rank.Output,
    34: rank.Accepted,
    35: rank.Declined,
    36: rank.Ready,
    37: rank.Prefilled,
    38: rank.Suspended,
    39: rank.Portable,
    40: rank.Finished,
    41: rank.Outcome,
    42: rank.RankState,
    43: rank.RankReport,
    44: rank.Failed,
    45: rank.Progress,
    # Between a host tier and a rank or a connector.
    56: host.PrepareStore,
    57: host.PrepareLoad,
    58: host.Complete,
    59: host.ReleaseSuspended,
    60: host.Grant,
    61: host.Slots,
    62: host.Unpin,
    70: host.HoldPages,
    # Between a host tier and the coordinator or another host tier.
    72: HostHello,
    73: host.HostState,
    74: host.HostReport,
    75: host.SetSlabs,
    76: host.KeyState,
    77: host.Stage,
    78: host.Fetch,
    79: host.Found,
    80: host.Put,
    90: host.ListHottest,
    92: store.StoreLease,
    93: store.StoreState,
    # Of engines behind a connector.
    96: connector.Attach,
    97: connector.Attached,
    98: connector.Refused,
    99: rank.Touch,
    100: connector.EngineHello,
    101: connector.EngineReport,
    102: connector.RequestStarted,
    103: connector.RequestFinished,
    104: connector.Relayed,
    105: connector.Reregister,
    106: connector.Expel,
    107: connector.Claim,
    108: connector.Clear,
    109: connector.HoldSuspended,
}
VERSION = 1  # raise it when a field changes its meaning or its place while the types stay as they are
MAX_LIST_ITEMS = 1 << 28  # msgpack sets room aside for as many as a list announces
ARRAY_TYPES: dict[object, type] = {Ints: np.int64, Tokens: np.uint32}
_PLAIN_TUPLE = 0
_INTS = 126
_TOKENS = 127

_KINDS = {_PLAIN_TUPLE: tuple, **MESSAGES}
# A tuple travels as a list that starts with the tag of its type.
_HEADS = {kind: msgpack.ExtType(tag, b"") for tag, kind in _KINDS.items()}


def is_message(hint: object) -> bool:
    return isinstance(hint, type) and hasattr(hint, "_fields")


def describe(hint: Any, tags: Mapping[type, int]) -> object:
    """Return what an annotation means on the wire. A message appears as its tag, so its name does not matter."""
    if is_message(hint):
        return tags[hint]
    if hint in ARRAY_TYPES:
        return ARRAY_TYPES[hint].__name__
    if get_origin(hint) is Literal:
        return get_args(hint)
    if get_args(hint):
        kind = "union" if get_origin(hint) in (Union, UnionType) else get_origin(hint).__name__
        return kind, [describe(part, tags) for part in get_args(hint)]
    return getattr(hint, "__name__", repr(hint))


def shape_of(kinds: Mapping[int, type]) -> bytes:
    """Return the digest of the messages' tags and of their fields' types. No name is part of it."""
    tags = {kind: tag for tag, kind in kinds.items()}
    fields = {tag: [describe(hint, tags) for hint in get_type_hints(kinds[tag]).values()] for tag in sorted(kinds)}
    return sha256(repr((VERSION, fields)).encode()).digest()


SHAPE = shape_of(MESSAGES)  # the service's processes must agree on it. For connectors see compatibility.py


def encode(value: object) -> bytes:
    data: bytes = msgpack.packb(value, default=_to_extension, strict_types=True)
    return data


class Unknown:
    """A message of a later release."""


def decoder(known: Mapping[int, type] | None = None) -> Any:
    """Feed it bytes, and iterate over it for the messages that are complete.

    With `known` it reads a later release: any other message becomes an Unknown, and further fields are left out.
    """
    from_extension = partial(_from_later_extension, known) if known else _from_extension
    from_list = _from_later_list if known else _from_list
    return msgpack.Unpacker(
        ext_hook=from_extension, list_hook=from_list, max_buffer_size=0, max_array_len=MAX_LIST_ITEMS
    )


def _to_extension(value: object) -> object:
    if isinstance(value, tuple) and type(value) in _HEADS:
        return [_HEADS[type(value)], *value]
    if isinstance(value, np.ndarray):
        if value.dtype == np.uint32:
            return msgpack.ExtType(_TOKENS, value.tobytes())
        return msgpack.ExtType(_INTS, value.astype(np.int64, copy=False).tobytes())
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"cannot send a {type(value).__name__}: it has no tag in wire.MESSAGES")


def _from_extension(code: int, data: bytes) -> object:
    if code in (_INTS, _TOKENS):
        return np.frombuffer(data, np.int64 if code == _INTS else np.uint32)
    return _KINDS[code]


def _from_list(items: list[Any]) -> object:
    if not items or not isinstance(kind := items[0], type):
        return items
    return tuple(items[1:]) if kind is tuple else kind(*items[1:])


def _from_later_extension(known: Mapping[int, type], code: int, data: bytes) -> object:
    return _from_extension(code, data) if code in known or code in (_PLAIN_TUPLE, _INTS, _TOKENS) else Unknown


def _from_later_list(items: list[Any]) -> object:
    if not items or not isinstance(kind := items[0], type):
        return items
    if kind is tuple:
        return tuple(items[1:])
    return kind(*items[1 : 1 + len(getattr(kind, "_fields", ()))])
