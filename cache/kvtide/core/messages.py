"""What the coordinator, the ranks and the host tiers say to each other.

Each pair talks over one ordered stream. A process's incarnation is its start time in nanoseconds, and the handles,
tickets and asks that it makes count up from there, so none of them is ever taken for one of an earlier process.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from kvtide.core.arrays import NO_INTS, Ints, Tokens
from kvtide.core.batch import Sampling
from kvtide.core.eviction import Stay
from kvtide.core.footprint import UNBOUNDED
from kvtide.core.keys import Key
from kvtide.core.ledger import Change, Usage
from kvtide.layout.groups import Layout

MAX_STOP_TOKENS = 16
TRIAL_TOKENS = 4  # that a suspected request must generate, to show that it is not what makes ranks fail

Cause = Literal["batch", "device", "projection", "pace", "suspended", "prefix", "staging", "queue", "paused", "rank"]
FinishReason = Literal["length", "stop"]


class Request(NamedTuple):
    """All that any rank needs to carry a request on."""

    handle: int
    tokens: Tokens  # the prompt, and what has been generated
    left: int  # tokens still to generate, at most
    root: Key
    keys: list[Key]  # of the first blocks of `tokens`
    private_from: int = UNBOUNDED  # the first block that nobody else may hit
    stop_tokens: tuple[int, ...] = ()  # with none, `left` is exact
    sampling: Sampling = Sampling()
    generated: int = 0
    computed: int = 0  # tokens that had KV when it was suspended
    keep: int | None = None  # if set, a full context is shifted, and this many leading tokens stay
    discarded: int = 0  # tokens that shifts have dropped
    stay: Stay = Stay()
    label: int = 0  # for its pages

    @property
    def demand(self) -> int:
        """One number by which to call a request larger or smaller: its length now, plus its length at the end."""
        return 2 * len(self.tokens) + self.left

    @property
    def stopped(self) -> bool:
        return self.generated > 0 and self.tokens[-1] in self.stop_tokens

    def peak_tokens(self, layout: Layout) -> int:
        tokens = len(self.tokens) + self.left
        return tokens if self.keep is None else min(tokens, layout.max_seq_len)

    def is_endless(self, layout: Layout) -> bool:
        """Whether it may run on past the context, which bounds every other request's length."""
        return self.keep is not None and self.discarded + len(self.tokens) + self.left > layout.max_seq_len


class Wait(NamedTuple):
    """Why a request cannot start. The numbers' unit depends on the cause."""

    cause: Cause
    needed: int = 0
    available: int = 0

    def explain(self) -> str:
        needed, available = f"{self.needed:,}", f"{self.available:,}"
        return {
            "batch": f"the batch is full, at {available} sequences",
            "device": f"it needs {needed} bytes of the pool, and {available} are not promised",
            "projection": f"the sequences would grow to {needed} bytes, and the tiers can take {available}",
            "pace": f"starts are being spread out, and the next is {needed} steps away",
            "suspended": f"{needed} suspended sequences resume first",
            "prefix": "another request is computing its prefix",
            "staging": "its prefix is on its way from disk or from another node",
            "queue": f"{needed} requests are ahead of it",
            "paused": "it was suspended on request, until Resume",
            "rank": f"it needs a rank that holds {needed} tokens, and the largest that takes requests holds {available}"
            if self.needed
            else "no rank has answered",
        }[self.cause]


# From the coordinator to a rank.


class Offer(NamedTuple):
    request: Request
    ticket: int
    expected_tokens: int = 0  # cached on the rank or its node, as far as the coordinator knows; 0 skips the host tier
    started: bool = False  # it has been admitted before, and has kept its ticket
    lease: int | None = None  # the lease whose room it takes; its own handle if it only asks for that lease
    passed: bool = False  # others may pass it. If it is declined, it is offered again without a Ready
    suspect: bool = False  # ranks have died under it, so report its Progress as soon as it has TRIAL_TOKENS more


class Backlog(NamedTuple):
    """The queue, for pacing: this rank's share of it, and the lengths of the first few requests."""

    requests: float
    lengths: Ints
    left: Ints
    exact: Ints


class Cancel(NamedTuple):
    handle: int


class Pause(NamedTuple):
    """Suspend a sequence and move it to the host tier, and let others pass it."""

    handle: int


class Preempt(NamedTuple):
    """Suspend one endless stream that has had its turn, and let others pass it."""


class Flush(NamedTuple):
    """Move what is left of a suspended sequence to the host tier, so that another rank can resume it."""

    handle: int


class Prefetch(NamedTuple):
    """Bring these blocks from the host tier, as far as there is room that nobody is promised."""

    handle: int
    keys: list[Key]
    label: int


class Offload(NamedTuple):
    """Move those of these blocks that nobody holds to the host tier."""

    handle: int
    keys: list[Key]
    copy: bool = False  # copy all of them, and leave them on the device


class Purge(NamedTuple):
    """Free the pages whose labels have these bits, and any that are held as they are let go. A rank passes it on to its
    host tier, behind its own stores, and the answer's `sizes` add up to what was freed there."""

    handle: int
    mask: int
    bits: int

    def covers(self, label: int) -> bool:
        return label & self.mask == self.bits


class Terms(NamedTuple):
    """How a tier chooses its victims. A rank passes it on to its host tier."""

    priorities: dict[Key, int]  # by block
    shares: tuple[float, ...] = ()  # by tenant. With these it replaces all earlier terms
    handle: int = 0  # if set, a rank answers with an Outcome


Errand = Prefetch | Offload | Purge  # each is answered by one Outcome
ToRank = Offer | Backlog | Cancel | Pause | Preempt | Flush | Errand | Terms


# From a rank to the coordinator.


class Output(NamedTuple):
    """One step's tokens."""

    handles: Ints
    counts: Ints
    tokens: Tokens


class Accepted(NamedTuple):
    handle: int
    device_tokens: int = 0
    host_tokens: int = 0


class Declined(NamedTuple):
    handle: int
    wait: Wait


class Ready(NamedTuple):
    """Something that was declined might start now."""


class Prefilled(NamedTuple):
    """A new request's prompt is computed, and its blocks can be hit."""

    handle: int


class Suspended(NamedTuple):
    request: Request
    wait: Wait | None = None  # if it was for want of room: the rank will say Ready
    load_failed: bool = False
    preempted: bool = False  # its turn is over, and it goes to the back of the queue

    @property
    def handle(self) -> int:
        return self.request.handle


class Portable(NamedTuple):
    """A suspended sequence has no page left on the device."""

    handle: int


class Finished(NamedTuple):
    handle: int
    reason: FinishReason
    generated: int = 0


class Failed(NamedTuple):
    """The rank has ended a request that it cannot carry on exactly."""

    handle: int
    cause: str
    generated: int = 0


class Progress(NamedTuple):
    """How many tokens each of these running requests has generated."""

    handles: Ints
    generated: Ints


class Outcome(NamedTuple):
    handle: int
    device_bytes: int = 0  # that came, left or were freed
    host_bytes: int = 0  # that were freed
    tokens: int = 0  # of a prefetched prompt, that the device now has
    disk_bytes: int = 0  # that were freed
    recorded: bool = False  # from a host tier: it has the latest Memo, on its disk if it has one


Event = Accepted | Declined | Ready | Prefilled | Suspended | Portable | Finished | Failed | Progress | Outcome


class RankState(NamedTuple):
    device: Usage = Usage()
    running: int = 0
    suspended: int = 0
    leases: int = 0
    context_tokens: int = 0  # of the running sequences: what a decode step reads
    prefill_tokens: int = 0
    room_bytes: int = 0  # neither promised nor leased
    grant_bytes: int = 0
    counters: dict[str, int] | None = None
    wait: Wait | None = None  # of the earliest declined request, when last checked
    clock: int = 0  # by which its pages are kept
    stuck_s: float = 0  # for how long its oldest copy has been overdue
    quota_tokens: tuple[int, ...] = ()  # what each tenant has left of its share of the pool, if that matters
    endless: int = 0  # running sequences that may go on past the context
    preempts: bool = False  # whether its policy lets it suspend those


class RankReport(NamedTuple):
    incarnation: int
    events: list[Event]
    state: RankState
    changes: list[Change]


# From a rank to its host tier. A Reserve or Acquire that is not refused is ended by one Done.


class Reserve(NamedTuple):
    """Ask for slots for those of these pages that the tier lacks: all of a tenant's, or none."""

    ask: int
    keys: list[Key]
    sizes: Ints
    owner: int | None  # the suspended sequence for which to hold the pages, if any
    until: Ints = NO_INTS  # each page's time, if they have any
    labels: Ints = NO_INTS  # likewise
    tenant_bytes: Ints = NO_INTS  # what each tenant will have of the rank's pool, if there are several
    as_they_are: bool = False  # the pages come from another tier, where some may be packed already
    backup: bool = False  # the device keeps them, so they are wanted only on their way to the disk
    orphaned: bool = False  # its owner has gone while it waited


class Acquire(NamedTuple):
    """Hold those of these pages that the tier has, for reading."""

    ask: int
    keys: list[Key]


class Done(NamedTuple):
    """The rank no longer touches an ask's slots."""

    ask: int
    written: bool = False
    unpacked: tuple[int, ...] = ()  # as the mover reported them
    read: Ints = NO_INTS  # the offsets of the slots that are now on the device too
    spoiled: tuple[int, ...] = ()  # the offsets of the slots that were not written, although the rest were


class Unpark(NamedTuple):
    """Stop holding pages for this sequence, and drop these keys, which nobody can ask for again."""

    owner: int
    discard: list[Key]


ToHost = Reserve | Acquire | Done | Unpark | Purge | Terms


# From the coordinator to a host tier, which answers a Stage or a Purge with an Outcome.


class Memo(NamedTuple):
    """What a new coordinator must know before it can trust the cache: see `memo`."""

    version: int = 0
    holders: tuple[str, ...] = ()  # the host tiers that were sent it
    tenants: tuple[str, ...] = ()  # by their numbers in the labels
    epochs: Ints = NO_INTS  # a mask, a label's bits and a serial for each
    secret: bytes = b""  # signs the leases' salts
    model_keys: tuple[tuple[Key, Key], ...] = ()  # a digest of loaded weights, and the key that engines use for them


NO_MEMO = Memo()


class Stage(NamedTuple):
    """Bring these pages into the host tier: from its disk, and the rest from the peer."""

    handle: int
    keys: list[Key]
    label: int
    peer: Any = None  # another host tier's address


ToNode = Memo | Stage | Purge


# From a host tier.


class Grant(NamedTuple):
    incarnation: int
    bytes: int
    slabs: int  # committed so far
    disk: bool = False  # whether there is one under the tier


class Slots(NamedTuple):
    """The answer to an ask: where its keys at `indices` are to be written, or read."""

    incarnation: int
    ask: int
    granted: bool
    indices: Ints = NO_INTS
    offsets: Ints = NO_INTS
    sizes: Ints = NO_INTS  # a slot that is smaller than its page is a packed one
    fallbacks: Ints = NO_INTS  # for writing: the offset of each page's raw slot, whether or not it has a packed one
    until: Ints = NO_INTS  # each slot's time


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


class HostReport(NamedTuple):
    incarnation: int
    state: HostState
    changes: list[Change]
    disk_changes: Sequence[Change] = ()
    outcomes: Sequence[Outcome] = ()
