"""The messages to and from a host tier."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvtide.core.pages.arrays import NO_INTS, Ints
from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change, Usage
from kvtide.core.protocol.rank import EvictionConfig, Outcome, Purge
from kvtide.core.protocol.store import StoreLease, StoreState

COORDINATOR = -2  # its id at a host tier, whose clients have ids from 0
LONG_S = 1e6  # stands for no limit, since a connector's numbers must be finite

# From a client (a rank or a connector). One Complete ends each PrepareStore or PrepareLoad that is not refused.


class PrepareStore(NamedTuple):
    """Request slots for those of these pages that the tier lacks: all of a tenant's, or none."""

    op: int
    keys: list[Key]
    sizes: Ints
    owner: int | None  # the suspended sequence for which to hold the pages, if any
    evict_order: Ints = NO_INTS  # one for each page, or none
    labels: Ints = NO_INTS  # likewise
    tenant_bytes: Ints = NO_INTS  # what each tenant will have of the rank's pool, if there are several
    prepacked: bool = False  # the pages come from another tier, where some may be packed already
    backup: bool = False  # the device keeps them, so they are wanted only on their way to the disk
    orphaned: bool = False  # its owner has gone while it waited
    evicted: bool = False  # the device is only making room, so a full tier may leave out those colder than its own


class PrepareLoad(NamedTuple):
    """Pin those of these pages that the tier has, for reading."""

    op: int
    keys: list[Key]
    recompute_s: float = LONG_S  # for a connector's engine to compute all of them. The store must be quicker
    wait_s: float = LONG_S  # the longest that the answer may wait for the store


class Complete(NamedTuple):
    """The client no longer reads or writes an operation's slots."""

    op: int
    written: bool = False
    unpacked: tuple[int, ...] = ()  # as the mover reported them
    read: Ints = NO_INTS  # the offsets of the slots that are now on the device too
    spoiled: tuple[int, ...] = ()  # the offsets of the slots that were not written, although the rest were


class ReleaseSuspended(NamedTuple):
    """Stop holding pages for this sequence, and drop these keys, which no request can hit again."""

    owner: int
    discard: list[Key]


class HoldPages(NamedTuple):
    """From a rank: hold these pages for a suspended sequence that has come from another node."""

    owner: int
    keys: list[Key]
    label: int  # the sequence's


ToHost = PrepareStore | PrepareLoad | Complete | HoldPages | ReleaseSuspended | Purge | EvictionConfig


# From the coordinator to a host tier, which answers a Stage or a Purge with an Outcome.


class KeyState(NamedTuple):
    """What a new coordinator must know before it can trust the cache."""

    version: int = 0
    holders: tuple[str, ...] = ()  # the host tiers that were sent it
    tenants: tuple[str, ...] = ()  # by their numbers in the labels
    epochs: Ints = NO_INTS  # a mask, a label's bits and a serial for each
    secret: bytes = b""  # signs the leases' salts
    model_keys: tuple[tuple[Key, Key], ...] = ()  # a digest of loaded weights, and the key that engines use for them


NO_KEY_STATE = KeyState()


class Stage(NamedTuple):
    """Bring these pages into the host tier: from its disk, then from the peer, and then from the store."""

    handle: int
    keys: list[Key]
    label: int
    peer: Any = None  # another host tier's address
    private: bool = False  # they are a suspended sequence's, and so are written to no lower tier
    recompute_s: float = 0  # for a rank to compute all of them. The store is read only if it is quicker


class ListHottest(NamedTuple):
    """The Outcome lists the pages that the tier would evict last."""

    handle: int
    most_bytes: int


class SetSlabs(NamedTuple):
    slabs: int  # the budget


ToNode = KeyState | StoreLease | Stage | ListHottest | Purge


# From a host tier.


class Grant(NamedTuple):
    incarnation: int
    bytes: int
    slabs: int  # committed so far
    disk: bool = False  # whether there is one under the tier


class Slots(NamedTuple):
    """The answer to a PrepareStore or PrepareLoad: where its keys at `indices` are to be written, or read."""

    incarnation: int
    op: int
    granted: bool
    indices: Ints = NO_INTS
    offsets: Ints = NO_INTS
    sizes: Ints = NO_INTS  # a slot that is smaller than its page is a packed one
    fallbacks: Ints = NO_INTS  # for writing: the offset of each page's raw slot, whether or not it has a packed one
    evict_order: Ints = NO_INTS  # one for each slot


FromHost = Grant | Slots


class HostState(NamedTuple):
    host: Usage = Usage()
    committed_bytes: int = 0
    grant_bytes: int = 0  # for each rank
    borrowed_bytes: int = 0
    counters: dict[str, int] | None = None
    disk: Usage = Usage()
    awaiting_ranks: bool = False  # it commits no memory until they have all connected
    disk_failure: str = ""  # why its disk tier does not work, while it does not
    cache_only_engines: int = 0  # attached connectors that have a model and will not register as ranks
    model_bytes: tuple[tuple[int, int], ...] = ()  # behind connectors: a model's bits in a label, and its cached bytes
    refused: tuple[str, ...] = ()  # why it has lately refused engines
    store: StoreState | None = None


class HostReport(NamedTuple):
    incarnation: int
    state: HostState
    changes: list[Change]
    disk_changes: Sequence[Change] = ()
    outcomes: Sequence[Outcome] = ()
    store_changes: Sequence[Change] = ()
    store_loaded: Sequence[Key] = ()  # the pages that have come from the store


class Unpin(NamedTuple):
    """Unpin the slabs from this one on. The client sends the message back once it has."""

    serial: int
    slabs: int


# To a host tier from a peer: another host tier, or the coordinator's Export and Import.


class Fetch(NamedTuple):
    """Answered with Found, and then those of the pages that the tier has."""

    keys: list[Key]


class Found(NamedTuple):
    sizes: list[int]  # 0 for a page that the tier lacks


class Put(NamedTuple):
    """Followed by these pages. Answered with how many of them the tier now has."""

    keys: list[Key]
    sizes: list[int]
    label: int
