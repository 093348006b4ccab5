"""The coordinator's record of a request. Apart from `Scheduling`, only the methods in this file change it.

waiting --offered--> offered --accepted--> running --ended
   ^                    |                     |
   +------ wait_again --+---------------------+      after declined, suspended or rank_lost
   ^             |
   +-- resume -- paused                              if the caller has asked for that
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvtide.core.pages.arrays import Tokens
from kvtide.core.pages.keys import Key, chain
from kvtide.core.pages.labels import DEAD
from kvtide.core.policy.eviction import PromptAccess
from kvtide.core.protocol.epochs import PLAIN, Epochs, Scope
from kvtide.core.protocol.rank import Accepted, Suspended
from kvtide.core.protocol.request import TRIAL_TOKENS, Cause, Request, WaitReason, with_generated
from kvtide.layout.groups import Layout

AGING_S = 1.0  # one point of priority is worth this much waiting, so nothing waits for ever
SUSPECT_LOSSES = 2  # a rank runs one request at a time under which so many have died, so that the cause is found

Order = tuple[int, float, int]  # in the queue. It begins with one of these:
RESUMING, LEASED, NEW, DEFERRED = range(4)

# A request that has started keeps the cause that stopped it until it runs again, whatever it waits for meanwhile.
WaitCause = Cause | Literal["preempted", "kv_lost", "rank_lost"]


class Staged(NamedTuple):
    """The tokens of a prompt that a node had before it was staged there: in memory, with its disk, and with a peer."""

    node: str
    memory_tokens: int
    with_disk_tokens: int
    with_peer_tokens: int


class PrefixBreak(NamedTuple):
    """Where a prompt parted from an earlier one that it nearly continues."""

    token: int  # the index of the first that differs
    exact: bool  # or the earlier prompt's tokens were no longer kept, and it parted there or a little later
    lost: range  # the tokens that would have been hit otherwise


@dataclass(slots=True)
class Hit:
    """Where the prompt's KV was found, for the caller's summary and for the hit statistics."""

    device_tokens: int = 0
    host_tokens: int = 0
    disk_tokens: int = 0
    best_tokens: int = 0  # the most that any rank had cached, when the request was placed
    failed_tokens: int = 0  # the hit that a failed load cost it
    staged: tuple[Staged, ...] = ()
    access: PromptAccess | None = None  # what the eviction policy has made of the prompt
    prefix_break: PrefixBreak | None = None
    seen_tokens: int = 0  # that an earlier prompt had, and that could have been hit
    missed: dict[str, int] | None = None  # its `misses`, once it has been prefilled
    store_tokens: int = 0
    in_store_tokens: int = 0  # that the store had, if that is more than was hit

    @property
    def tokens(self) -> int:
        return self.device_tokens + self.host_tokens + self.disk_tokens + self.store_tokens

    def misses(self, prompt_tokens: int) -> dict[str, int]:
        """Return the prompt's tokens that were not hit, by reason. Each counts once, under the first that fits."""
        lost = self.prefix_break.lost if self.prefix_break else range(0)
        missed, counted = {}, self.tokens
        for reason, end in (
            ("store_not_loaded", self.in_store_tokens),
            ("load_failed", self.failed_tokens),
            ("elsewhere", self.best_tokens),
            (
                "invalidated" if self.access and self.access.invalidated else "evicted",
                max(self.seen_tokens, lost.start),
            ),
            ("prefix_break", lost.stop),
            ("never_seen", prompt_tokens),
        ):
            if end > counted:
                missed[reason] = end - counted
                counted = end
        return missed

    def staged_at(self, node: str) -> Staged | None:
        return next((staged for staged in self.staged if staged.node == node), None)


@dataclass(slots=True)
class Suspension:
    rank: int
    kv_dropped: bool  # so the host tier is not tried again
    portable: bool = False  # it has no page left on the device, and so can resume on another rank of the node
    flushing: bool = False  # the rank has been told to make it so


@dataclass(slots=True)
class Timing:
    waiting_since_s: float = 0.0
    queued_s: float = 0.0
    suspended_s: float = 0.0
    suspensions: int = 0
    started_s: float | None = None  # when a rank first accepted it
    waits_s: dict[WaitCause, float] = field(default_factory=dict)  # those that have ended, added up by cause
    cause: WaitCause | None = None  # of the wait that goes on
    cause_since_s: float = 0.0

    def wait_for(self, cause: WaitCause | None, now_s: float) -> None:
        """End the wait that goes on, and begin one with this cause, if there is one."""
        if now_s > self.cause_since_s:
            if self.cause:
                self.waits_s[self.cause] = self.waits_s.get(self.cause, 0.0) + now_s - self.cause_since_s
            self.cause_since_s = now_s
        self.cause = cause


@dataclass(slots=True)
class Scheduling:
    """The notes that the queue, the dispatcher and the served model keep on a request, and write themselves."""

    deferred: bool = False  # it is not offered, since its KV does not fit the cache beside that of the others
    least_bonus: int = 0  # of its blocks in the eviction order, if they are to be kept for its next turn
    turn: float | None = None  # its place in the fair queue, if there are several tenants
    paid_tokens: int | None = None  # of its answer, that its tenant has been charged for. None until it starts
    blocked_s: float | None = None  # since when it has been first in the queue and found no room
    unfit_s: float | None = None  # since when no rank that takes requests has been large enough for it
    offered_as_passed: bool = False  # the `passed` of its latest Offer
    awaits_rank_s: float | None = None  # since when it has passed up a free rank, for a busy one that has its prefix
    computes_key: Key | None = None  # a key of the new prefix that it is computing
    awaits_key: Key | None = None  # that key of another request, for which it waits
    staged_ahead: bool = False  # it has been considered for staging while no rank had room
    prefetched: bool = False
    moving: bool = False  # to another node, so it is not offered
    moved_s: float = -math.inf  # when its last move began
    failed_moves: int = 0


@dataclass(slots=True, eq=False)
class RequestState:
    request: Request
    arrival_s: float
    priority: int = 0
    deadline_s: float = math.inf
    deadline_is_for_start: bool = False  # then it has none once it has started
    lease_ttl_s: float = 0.0  # if set, it is a request for a lease, and not for generation
    lease: int | None = None  # the handle of an earlier lease, whose room this request takes
    scope: Scope = PLAIN
    lease_tag: int = 0  # by which an engine's requests are matched to this lease
    sequences: int = 1  # that this lease stands for
    tokenizer: bytes = b""  # if set, a rank with another would misread its tokens
    avoided: frozenset[str] = frozenset()  # addresses of engines that its lease must not name, while there are others
    may_shorten: bool = False  # its answer ends where the context of its rank's version does
    block_size: int = 0  # of its keys. The versions of a model may differ in it
    session: str = ""  # the client's name for its conversation, within its tenant
    ends_session: bool = False  # the client has said that no turn follows this one

    state: Literal["waiting", "offered", "running", "paused"] = "waiting"
    rank: int | None = None  # where it is offered or running
    pinned_rank: int | None = None  # the rank that has its lease
    ticket: int = 0
    started: bool = False  # a rank has accepted it at some time
    requeued_s: float | None = None  # if set, it has given up its ticket, and waits like a request that came then
    pause: bool = False  # the caller has asked for it to be suspended
    stale: bool = False  # its scope has been invalidated since its keys were made
    wait: WaitReason | None = None
    generated: int = 0  # as last reported
    losses: int = 0  # ranks that have died under it since it last made progress
    suspension: Suspension | None = None
    hit: Hit = field(default_factory=Hit)
    timing: Timing = field(default_factory=Timing)
    scheduling: Scheduling = field(default_factory=Scheduling)
    _keys_by_root: dict[Key, list[Key]] | None = None  # once ranks with other weights have been searched
    handle: int = field(init=False)

    def __post_init__(self) -> None:
        self.handle = self.request.handle

    @property
    def suspended_on(self) -> int | None:
        """The rank on which it is suspended."""
        return self.suspension.rank if self.suspension else None

    @property
    def is_suspect(self) -> bool:
        return self.losses >= SUSPECT_LOSSES and not self.lease_ttl_s

    @property
    def aged_s(self) -> float:
        return self.arrival_s - self.priority * AGING_S if self.requeued_s is None else self.requeued_s

    @property
    def resumes_first(self) -> bool:
        return self.started and self.requeued_s is None

    @property
    def order(self) -> Order:
        """Suspended sequences by ticket, then requests with a lease, then the rest by turn or aged priority."""
        if self.scheduling.deferred:
            return DEFERRED, self.aged_s, self.handle
        if self.resumes_first:
            return RESUMING, 0, self.ticket
        turn = self.scheduling.turn
        return LEASED if self.lease else NEW, self.aged_s if turn is None else turn, self.handle

    # Its way through the states.

    def submitted(self, lease: "RequestState | None", block_size: int) -> None:
        self.block_size = block_size
        self.timing.waiting_since_s = self.timing.cause_since_s = self.arrival_s
        self.timing.cause = "queue"
        self.generated = self.request.generated
        if lease:
            self.pinned_rank = lease.rank
            self.scheduling.paid_tokens = lease.scheduling.paid_tokens

    def waits_for(self, wait: WaitReason | None, now_s: float) -> None:
        self.wait = wait
        if not self.started:
            self.timing.wait_for(wait.cause if wait else "queue", now_s)

    def deferral_changed(self, now_s: float) -> None:
        """Call it once the queue has deferred or released it."""
        self.timing.wait_for("conversations" if self.scheduling.deferred else "queue", now_s)

    def pause_changed(self, now_s: float) -> None:
        if self.state != "running":
            self.timing.wait_for("paused" if self.pause else "queue", now_s)

    def offered(self, rank: int, ticket: int, best_tokens: int, now_s: float) -> None:
        if self.timing.cause == "queue":
            self.timing.wait_for("rank", now_s)
        self.state = "offered"
        self.rank = rank
        self.ticket = ticket
        if not self.started:
            self.hit.best_tokens = best_tokens

    def accepted(self, event: Accepted, node: str, now_s: float) -> None:
        self.timing.wait_for(None, now_s)
        if not self.started:
            self.timing.started_s = now_s
        waited_s = now_s - self.timing.waiting_since_s
        if self.timing.suspensions:
            self.timing.suspended_s += waited_s
        else:
            self.timing.queued_s += waited_s
            if not self.request.generated:
                self._found(event, node)
        if self.deadline_is_for_start:
            self.deadline_s = math.inf
        self.state = "running"
        self.started = True
        self.requeued_s = self.suspension = self.lease = self.pinned_rank = self.wait = None

    def progressed(self, generated: int) -> None:
        if generated >= self.request.generated + TRIAL_TOKENS:
            self.losses = 0
        self.generated = max(self.generated, generated)

    def suspended(self, event: Suspended, rank: int, now_s: float) -> None:
        self.request = event.request
        self.requeued_s = now_s if event.preempted else None
        self.suspension = Suspension(rank, event.kv_dropped)
        self.timing.waiting_since_s = now_s
        self.timing.wait_for("paused" if self.pause else "kv_lost" if event.kv_dropped else "preempted", now_s)
        self.wait = event.wait or self.wait
        if not event.kv_dropped:
            self.timing.suspensions += 1
        elif not self.request.computed:
            self.hit.failed_tokens = self.hit.tokens

    def flush_sent(self) -> None:
        if self.suspension:
            self.suspension.flushing = True

    def became_portable(self) -> None:
        if self.suspension:
            self.suspension.portable = True

    def moved(self, rank: int, *, portable: bool) -> None:
        """Record that the sequence is now suspended on this rank of another node."""
        if self.suspension:
            self.suspension = Suspension(rank, self.suspension.kv_dropped, portable)

    def gave_up_ticket(self) -> None:
        self.requeued_s = self.arrival_s

    def rank_lost(self, rank: int) -> None:
        """Forget a rank on which it was offered, running, suspended or leased."""
        if self.suspended_on == rank:
            self.suspension = None
        if self.pinned_rank == rank:
            self.pinned_rank = self.lease = None
        if self.rank == rank:
            self.losses += 1

    def restart_from(self, generated: Tokens, layout: Layout, now_s: float) -> None:
        """Go on from the tokens that its caller has received, after its KV was lost."""
        self.request = with_generated(self.request, generated, layout)
        self.timing.waiting_since_s = now_s
        self.timing.wait_for("rank_lost", now_s)

    def shorten(self, most_tokens: int) -> None:
        """Ask for room only up to this many tokens, of prompt and answer."""
        self.request = self.request._replace(left=min(self.request.left, most_tokens - len(self.request.tokens)))

    def avoid(self, addresses: frozenset[str]) -> None:
        self.avoided = addresses

    def set_pause(self, *, pause: bool) -> None:
        self.pause = pause

    def session_ended(self) -> None:
        self.ends_session = True

    def wait_again(self) -> None:
        self.state = "paused" if self.pause else "waiting"
        self.rank = None

    def renewed(self, deadline_s: float) -> None:
        self.deadline_s = deadline_s

    def ended(self, generated: int | None) -> None:
        self.generated = self.generated if generated is None else generated
        self.losses = 0  # its rank may take the next suspect

    # Its keys and its hit.

    def invalidated(self) -> None:
        self.stale = True

    def refresh_keys(self, epochs: Epochs) -> None:
        """Act on an invalidation. A request that has started keeps its own KV, and leaves none of it cached."""
        if self.started:
            self.request = self.request._replace(label=DEAD)
        else:
            self.request = self.with_root(epochs.root(self.scope), self.block_size)
            self.stale = False

    def with_root(self, root: Key, block_size: int) -> Request:
        """Return the request as it is under another epoch or version. It is hashed once for each root."""
        request = self.request
        self._keys_by_root = self._keys_by_root or {request.root: request.keys}
        if root not in self._keys_by_root:
            self._keys_by_root[root] = chain(root, request.tokens[: request.private_from * block_size], block_size)
        return request._replace(root=root, keys=self._keys_by_root[root])

    def with_weights(self, model_key: Key | None, epochs: Epochs, block_size: int) -> Request:
        """Return the request with the keys that it has on a rank with these weights."""
        if model_key is None or model_key == self.scope.model:
            return self.request
        return self.with_root(epochs.root(self.scope._replace(model=model_key)), block_size)

    def rekey_for(self, model_key: Key | None, epochs: Epochs, block_size: int) -> None:
        """Take the keys of the rank that it is about to be offered to."""
        if model_key is not None:
            self.block_size = block_size
            if model_key != self.scope.model:
                self.request = self.with_weights(model_key, epochs, block_size)
                self.scope = self.scope._replace(model=model_key)

    def accessed(self, access: PromptAccess, block_size: int) -> None:
        self.hit.access = access
        # The last token is always run, so a block that ends the prompt is no miss that memory could have saved.
        self.hit.seen_tokens = min(access.seen_tokens, (len(self.request.tokens) - 1) // block_size * block_size)
        self.request = self.request._replace(eviction_bonus=access.eviction_bonus)

    def compared(self, prefix_break: PrefixBreak | None) -> None:
        self.hit.prefix_break = prefix_break

    def prefilled(self) -> dict[str, int]:
        """Note why the prompt's tokens were missed, and return that."""
        self.hit.missed = self.hit.misses(len(self.request.tokens))
        return self.hit.missed

    def staged(self, staged: Staged) -> None:
        self.hit.staged += (staged,)

    def found_in_store(self, loaded_tokens: int, in_store_tokens: int) -> None:
        """Count these tokens as a hit in the store, although the rank has seen them as a host hit."""
        hit = self.hit
        hit.store_tokens = min(hit.host_tokens, loaded_tokens)
        hit.host_tokens -= hit.store_tokens
        hit.in_store_tokens = in_store_tokens

    def _found(self, event: Accepted, node: str) -> None:
        """Record the hit. Tokens that were staged from disk count as the disk's, although the rank saw a host hit."""
        hit = self.hit
        hit.device_tokens = event.device_tokens
        hit.disk_tokens = hit.store_tokens = 0
        if hit.staged and (staged := hit.staged_at(node)):
            from_disk = min(event.device_tokens + event.host_tokens, staged.with_disk_tokens) - staged.memory_tokens
            hit.disk_tokens = max(0, min(event.host_tokens, from_disk))
            hit.failed_tokens = max(hit.failed_tokens, staged.with_peer_tokens)
        hit.host_tokens = event.host_tokens - hit.disk_tokens
