"""The messages between the coordinator and a rank."""

from collections.abc import Sequence
from typing import NamedTuple

from kvtide.core.pages.arrays import NO_INTS, Ints, Tokens
from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change, Usage
from kvtide.core.protocol.request import FinishReason, Request, WaitReason

PROGRESS_STEPS = 64  # between reports of the tokens generated, for which tenants are charged

# From the coordinator to a rank.


class Offer(NamedTuple):
    request: Request
    ticket: int
    expected_tokens: int = 0  # cached on the rank or its node, as far as the coordinator knows; 0 skips the host tier
    started: bool = False  # it has been admitted before, and has kept its ticket
    lease: int | None = None  # the lease whose room it takes; its own handle if it only asks for that lease
    passed: bool = False  # later requests may overtake it. If it is declined, it is offered again without a Ready
    suspect: bool = False  # ranks have died while running it, so report Progress once it has TRIAL_TOKENS more
    estimate: tuple[int, int] = (0, 0)  # of its hit on the device and in the host tier, for a rank that cannot look
    lease_tag: int = 0  # by which an engine's requests are matched to the lease
    sequences: int = 1  # that the lease stands for


class Backlog(NamedTuple):
    """This rank's share of the queue and a sample of its first requests, from which the rank paces admissions."""

    requests: float
    lengths: Ints
    left: Ints  # tokens still to generate, at most
    exact: Ints  # 1 for a request without stop tokens


class Cancel(NamedTuple):
    handle: int


class Pause(NamedTuple):
    """Suspend a sequence and move it to the host tier, and admit later tickets before it."""

    handle: int


class Preempt(NamedTuple):
    """Suspend one endless stream that has run for `TURN_TOKENS`, and admit later tickets before it."""


class Flush(NamedTuple):
    """Move what is left of a suspended sequence to the host tier, so that another rank can resume it."""

    handle: int


class Prefetch(NamedTuple):
    """Onboard these blocks from the host tier, as far as there is unreserved room."""

    handle: int
    keys: list[Key]
    label: int


class Offload(NamedTuple):
    """Move those of these blocks that nobody holds to the host tier."""

    handle: int
    keys: list[Key]
    copy: bool = False  # copy all of them, and leave them on the device


class Purge(NamedTuple):
    """Free the pages whose labels have these bits: the held ones once they are released. A rank forwards it to its
    host tier, after its own stores, and the answer's `sizes` add up to what was freed there."""

    handle: int
    mask: int
    bits: int

    def covers(self, label: int) -> bool:
        return label & self.mask == self.bits


class EvictionConfig(NamedTuple):
    """Eviction priorities and tenant quotas. A rank forwards them to its host tier."""

    priorities: dict[Key, int]  # by block
    shares: tuple[float, ...] = ()  # by tenant. With these, it replaces all earlier settings
    handle: int = 0  # if set, a rank answers with an Outcome


class Touch(NamedTuple):
    """Set the eviction order of those of these blocks that a rank or a host tier has. A connector sends it too."""

    keys: list[Key]
    evict_order: Ints  # counted from now
    known_blocks: int  # the first so many may be shared with other requests, so their order only rises
    clock: int = 0


class SendPages(NamedTuple):
    """Put some of these pages of a suspended sequence into the host tier, for another node to fetch.

    The Outcome has their keys. The pages of the sequence that are not listed are no longer needed.
    """

    handle: int
    owner: int  # the sequence's handle
    keys: list[Key]
    most_bytes: int


class ReceivePages(NamedTuple):
    """Take a sequence from another node as a suspended one, and hold these pages of it, which have been staged.

    The Outcome has the keys of those that were there.
    """

    handle: int
    request: Request
    ticket: int
    keys: list[Key]
    to_device: bool  # or they stay in the host tier


class CopyOut(NamedTuple):
    """Copy these blocks to the host tier, for another node to fetch. Unlike an Offload it waits for no other."""

    handle: int
    keys: list[Key]


class OffloadAll(NamedTuple):
    """Move all cached pages to the host tier."""

    handle: int


class ReportProgress(NamedTuple):
    """Send a Progress now, and then an Outcome."""

    handle: int


CacheOp = Prefetch | Offload | Purge  # each is answered by one Outcome
MoveOp = SendPages | ReceivePages | CopyOut | OffloadAll  # likewise
ToRank = Offer | Backlog | Cancel | Pause | Preempt | Flush | CacheOp | MoveOp | ReportProgress | EvictionConfig | Touch


# From a rank to the coordinator.


class Output(NamedTuple):
    """One step's tokens."""

    handles: Ints
    counts: Ints
    tokens: Tokens
    logprobs: list[tuple[int, bytes]] | None = None  # the handle of each request that asks, and its `Logprobs`


class Accepted(NamedTuple):
    handle: int
    device_tokens: int = 0
    host_tokens: int = 0


class Declined(NamedTuple):
    handle: int
    wait: WaitReason


class Ready(NamedTuple):
    """A request that the rank has declined might start now."""


class Prefilled(NamedTuple):
    """A new request's prompt is computed, and its blocks can be hit."""

    handle: int


class Suspended(NamedTuple):
    request: Request
    wait: WaitReason | None = None  # set if it was for lack of room, and then the rank will send Ready
    kv_dropped: bool = False  # after a failed load or step, so it must not be looked up in the host tier again
    preempted: bool = False  # after a Preempt: it goes to the back of the queue

    @property
    def handle(self) -> int:
        return self.request.handle


class Portable(NamedTuple):
    """A suspended sequence has no page left on the device, so any rank of the node can resume it."""

    handle: int


class Finished(NamedTuple):
    handle: int
    reason: FinishReason
    generated: int = 0


class Failed(NamedTuple):
    """The rank has ended a request that it cannot continue exactly."""

    handle: int
    cause: str
    generated: int = 0


class Progress(NamedTuple):
    """How many tokens each of these running requests has generated."""

    handles: Ints
    generated: Ints


class Outcome(NamedTuple):
    handle: int
    device_bytes: int = 0  # that were onboarded, offloaded or freed
    host_bytes: int = 0  # that were freed
    tokens: int = 0  # of a prefetched prompt, that the device now has
    disk_bytes: int = 0  # that were freed
    recorded: bool = False  # from a host tier: it has the latest KeyState, on its disk if it has one
    keys: Sequence[Key] = ()  # of the pages that were sent, received or listed
    labels: Ints = NO_INTS  # of those that were listed


Event = Accepted | Declined | Ready | Prefilled | Suspended | Portable | Finished | Failed | Progress | Outcome


class RankState(NamedTuple):
    device: Usage = Usage()
    running: int = 0
    suspended: int = 0
    leases: int = 0
    context_tokens: int = 0  # of the running sequences: what a decode step reads
    prefill_tokens: int = 0
    room_bytes: int = 0  # neither reserved nor leased
    grant_bytes: int = 0
    counters: dict[str, int] | None = None
    wait: WaitReason | None = None  # of the earliest declined request, when last checked
    clock: int = 0  # the eviction clock of its latest request
    stuck_s: float = 0  # for how long its oldest copy has been overdue
    quota_tokens: tuple[int, ...] = ()  # what each tenant has left of its share of the pool, if that matters
    endless: int = 0  # running sequences that may go on past the context
    preempts: bool = False  # whether its policy lets it suspend endless sequences
    unavailable: str = ""  # if set, why it must be offered nothing


class RankReport(NamedTuple):
    incarnation: int
    events: list[Event]
    state: RankState
    changes: list[Change]
