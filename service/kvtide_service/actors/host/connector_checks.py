"""What a connector may send. A host tier checks each message before it acts on it or passes it to the coordinator."""

from operator import itemgetter

import numpy as np

from kvtide.core.pages.footprint import UNBOUNDED
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import DEAD
from kvtide.core.protocol import connector
from kvtide.core.protocol.host import PrepareStore, ReleaseSuspended
from kvtide.core.protocol.rank import Touch
from kvtide.core.protocol.request import Request
from kvtide.errors import BadMessage
from kvtide_service.net.schema import Check, Schema

BLOCK_KEY_BYTES = 32
SIZES = range(1, 1 << 32)
TOKENS = range(1 << 28)
TOKENS_LEFT = range(1, UNBOUNDED + 1)
POOL_BYTES = range(1 << 48)
LABELS = range(DEAD, 1 << 63)
EVICT_ORDERS = range(-1 << 48, 1 << 48)
SMALL = range(1 << 32)

# An integer in a field that is not here may be anything from 0 to 2^63 - 1.
RANGES: dict[type, dict[str, range]] = {
    connector.Attach: {"page_bytes": SIZES},
    connector.Paging: {"groups": SIZES, "block_size": TOKENS[1:], "max_seq_len": SIZES, "vocab_size": SIZES},
    PrepareStore: {"sizes": SIZES, "evict_order": EVICT_ORDERS, "labels": LABELS, "tenant_bytes": POOL_BYTES},
    Touch: {"evict_order": EVICT_ORDERS, "clock": range(1)},  # only the coordinator sets the clock
    connector.EngineHello: {"pid": SMALL, "dp_rank": SMALL, "pool_bytes": POOL_BYTES, "max_batch_size": SIZES},
    connector.Load: {
        "prompts": TOKENS,
        "generated": TOKENS,
        "left": TOKENS_LEFT,
        "exact": range(2),
        "computed": TOKENS,
        "held_bytes": POOL_BYTES,
        "cached_bytes": POOL_BYTES,
    },
    Request: {"left": TOKENS_LEFT, "label": LABELS},
    connector.RequestStarted: {"device_tokens": TOKENS, "host_tokens": TOKENS, "failed_tokens": TOKENS},
    connector.RequestFinished: {"generated": TOKENS},
}


def check_keys(keys: list[Key]) -> None:
    """A page's key is its block's, followed by one byte for any group but the first."""
    lengths = set(map(len, keys))
    if lengths <= {BLOCK_KEY_BYTES}:
        return
    if lengths - {BLOCK_KEY_BYTES, BLOCK_KEY_BYTES + 1} or b"\0" in map(itemgetter(slice(BLOCK_KEY_BYTES, None)), keys):
        raise BadMessage(f"a key has {BLOCK_KEY_BYTES} bytes, and at most one more that is not 0")


def _paging(paging: connector.Paging) -> None:
    if not 0 < len(paging.groups) <= connector.MAX_GROUPS:
        raise BadMessage(f"Paging has {len(paging.groups):,} groups, and must have from 1 to {connector.MAX_GROUPS}")
    if any(kind in ("window", "chunked") and window is None for kind, window, _ in paging.groups):
        raise BadMessage("Paging has a group with a window of no size")


def _attach(attach: connector.Attach) -> None:
    if len(attach.page_bytes) > connector.MAX_GROUPS:
        raise BadMessage(f"Attach has {len(attach.page_bytes):,} groups, and may have {connector.MAX_GROUPS}")


def _store(store: PrepareStore) -> None:
    pages = len(store.keys)
    if len(store.sizes) != pages or {len(store.evict_order), len(store.labels)} - {0, pages}:
        raise BadMessage("PrepareStore needs a size for each key, and an eviction order and a label for each or none")
    if store.owner is not None:
        raise BadMessage("PrepareStore names an owner, but a connector holds pages with HoldSuspended")


def _release(release: ReleaseSuspended) -> None:
    if release.discard:
        raise BadMessage("ReleaseSuspended has keys to discard, but a connector has no private pages")


def _touch(touch: Touch) -> None:
    if len(touch.evict_order) != len(touch.keys):
        raise BadMessage("Touch must have an eviction order for each key")


def _load(load: connector.Load) -> None:
    if len({len(column) for column in load if isinstance(column, np.ndarray)}) > 1:
        raise BadMessage("the arrays of a Load differ in length")


RELATIONS: dict[object, Check] = {
    list[Key]: check_keys,
    connector.Attach: _attach,
    connector.Paging: _paging,
    PrepareStore: _store,
    ReleaseSuspended: _release,
    Touch: _touch,
    connector.Load: _load,
}

check_from_connector = Schema(RANGES, RELATIONS).check_of(connector.FromConnector)
