"""The messages to and from a host tier."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvtide.core.pages.arrays import NO_INTS, Ints
from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change, Usage
from kvtide.core.protocol.rank import EvictionConfig, Outcome, Purge

# From a rank to its host tier. A Reserve or Acquire that is not refused is ended by one Done.


class PrepareStore(NamedTuple):
    """Ask for slots for those of these pages that the tier lacks: all of a tenant's, or none."""

    op: int
    keys: list[Key]
    sizes: Ints
    owner: int | None  # the suspended sequence for which to hold the pages, if any
    evict_order: Ints = NO_INTS  # each page's time, if they have any
    labels: Ints = NO_INTS  # likewise
    tenant_bytes: Ints = NO_INTS  # what each tenant will have of the rank's pool, if there are several
    as_they_are: bool = False  # the pages come from another tier, where some may be packed already
    backup: bool = False  # the device keeps them, so they are wanted only on their way to the disk
    orphaned: bool = False  # its owner has gone while it waited


class PrepareLoad(NamedTuple):
    """Hold those of these pages that the tier has, for reading."""

    op: int
    keys: list[Key]


class Complete(NamedTuple):
    """The rank no longer touches an ask's slots."""

    op: int
    written: bool = False
    unpacked: tuple[int, ...] = ()  # as the mover reported them
    read: Ints = NO_INTS  # the offsets of the slots that are now on the device too
    spoiled: tuple[int, ...] = ()  # the offsets of the slots that were not written, although the rest were


class ReleaseSuspended(NamedTuple):
    """Stop holding pages for this sequence, and drop these keys, which nobody can ask for again."""

    owner: int
    discard: list[Key]


ToHost = PrepareStore | PrepareLoad | Complete | ReleaseSuspended | Purge | EvictionConfig


# From the coordinator to a host tier, which answers a Stage or a Purge with an Outcome.


class KeyState(NamedTuple):
    """What a new coordinator must know before it can trust the cache: see `memo`."""

    version: int = 0
    holders: tuple[str, ...] = ()  # the host tiers that were sent it
    tenants: tuple[str, ...] = ()  # by their numbers in the labels
    epochs: Ints = NO_INTS  # a mask, a label's bits and a serial for each
    secret: bytes = b""  # signs the leases' salts
    model_keys: tuple[tuple[Key, Key], ...] = ()  # a digest of loaded weights, and the key that engines use for them


NO_KEY_STATE = KeyState()


class Stage(NamedTuple):
    """Bring these pages into the host tier: from its disk, and the rest from the peer."""

    handle: int
    keys: list[Key]
    label: int
    peer: Any = None  # another host tier's address


ToNode = KeyState | Stage | Purge


# From a host tier.


class Grant(NamedTuple):
    incarnation: int
    bytes: int
    slabs: int  # committed so far
    disk: bool = False  # whether there is one under the tier


class Slots(NamedTuple):
    """The answer to an ask: where its keys at `indices` are to be written, or read."""

    incarnation: int
    op: int
    granted: bool
    indices: Ints = NO_INTS
    offsets: Ints = NO_INTS
    sizes: Ints = NO_INTS  # a slot that is smaller than its page is a packed one
    fallbacks: Ints = NO_INTS  # for writing: the offset of each page's raw slot, whether or not it has a packed one
    evict_order: Ints = NO_INTS  # each slot's time


FromHost = Grant | Slots


class HostState(NamedTuple):
    host: Usage = Usage()
    committed_bytes: int = 0
    grant_bytes: int = 0  # for each rank
    borrowed_bytes: int = 0
    counters: dict[str, int] | None = None
    disk: Usage = Usage()
    awaiting_ranks: bool = False  # it has no memory until they have all come
    disk_failure: str = ""  # why its disk tier does not work, while it does not
    cache_only_engines: int = 0  # attached connectors that have a model and will not register as ranks


class HostReport(NamedTuple):
    incarnation: int
    state: HostState
    changes: list[Change]
    disk_changes: Sequence[Change] = ()
    outcomes: Sequence[Outcome] = ()


class SetSlabs(NamedTuple):
    slabs: int


class Unpin(NamedTuple):
    serial: int
    slabs: int


class Fetch(NamedTuple):
    keys: list[Key]


class Found(NamedTuple):
    sizes: list[int]


class Put(NamedTuple):
    keys: list[Key]
    sizes: list[int]
    label: int
