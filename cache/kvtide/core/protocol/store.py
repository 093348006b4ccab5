"""What the services that name one store share, and what a coordinator and its host tiers say about that store."""

from collections.abc import Mapping
from typing import NamedTuple

from kvtide.core.pages.keys import Key

STORE = "store"  # its name among a KeyState's holders, and among those that must answer an Invalidate
MAX_MODEL_KEYS = 256  # the oldest is dropped. An engine that still has those weights claims its key again
SERIAL_STEP = 1 << 24  # at least, between the store's epochs. A service's own ones lie in between

STORE_COUNTERS = {
    "store_reads": "Requests for pages that the store has answered.",
    "store_read_bytes": "Bytes read from the store.",
    "store_writes": "Objects written to the store.",
    "store_written_bytes": "Bytes written to the store.",
    "store_loaded_pages": "Pages that were brought in from the store.",
    "store_missed_pages": "Pages that the store was known to have, and that a request went on without.",
    "store_skipped_pages": "Pages that were worth writing, and were left out because the store was behind or failing.",
    "store_bad_objects": "Objects in the store that were damaged or gone, and became misses.",
    "store_expired_objects": "Objects that were deleted from the store for their age.",
    "store_errors": "Reads, writes and listings of the store that failed or ran past their deadline.",
}

# What an epoch covers: a tenant's name, a mask, and the bits of a label under it, without the tenant's number.
Place = tuple[str, int, int]
WHOLE_CACHE: Place = "", 0, 0


class SharedKeys(NamedTuple):
    """What the store has of a KeyState. It names tenants, since each service numbers its own."""

    origin: int  # the same for as long as nothing of the store's epochs has been lost
    epochs: dict[Place, int]  # their serials
    secret: bytes
    model_keys: dict[Key, Key]


class Proposal(NamedTuple):
    """What a coordinator asks the store to record. Of secrets, and of keys for some weights, the first counts."""

    seed: SharedKeys | None = None  # for a store that has no epochs yet
    invalidated: Mapping[Place, int] = {}  # each with the handle of its latest call
    secret: bytes = b""
    model_keys: Mapping[Key, Key] = {}


def with_model_keys(earlier: Mapping[Key, Key], claims: Mapping[Key, Key]) -> dict[Key, Key]:
    merged = {**earlier, **{weights: key for weights, key in claims.items() if weights not in earlier}}
    return dict(list(merged.items())[-MAX_MODEL_KEYS:])


class StoreLease(NamedTuple):
    """From the coordinator to a host tier, after each attempt to read the store's epochs."""

    valid_s: float  # for how long the last KeyState may be used without further word. 0 says nothing
    shared: bool  # that KeyState has the store's epochs, so the store's pages may be read
    leads: bool  # this tier reports the store's keys, and deletes its expired objects


class StoreState(NamedTuple):
    """The store, as one host tier knows it."""

    pages: int = 0
    size_bytes: int = 0
    unwritten_pages: int = 0
    listed: bool = False  # its first listing has ended, or has failed
    leads: bool = False
    failure: str = ""  # why the store does not work, while it does not
