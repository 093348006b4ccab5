"""A rank's requests to its host tier, and the copies that follow from them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Ints, joined
from kvtide.core.pages.keys import Key, groups_of
from kvtide.core.pages.labels import bytes_by_tenant
from kvtide.core.pages.pool import PagePool
from kvtide.core.protocol.copy import Copy, Direction, Report, parts_of
from kvtide.core.protocol.host import Complete, FromHost, Grant, PrepareLoad, PrepareStore, Slots, ToHost
from kvtide.core.protocol.rank import EvictionConfig, Purge
from kvtide.core.rank.host_ops import NO_GRANT, HostOps

HOST_TIMEOUT_S = 5.0  # a host tier that takes longer to answer counts as absent until its next message
COPY_CHECK_S = 1.0  # how often to ask the mover about a copy that it has not reported

# An eviction is a move that the tier may skip. A backup is a copy that is meant for the disk under the host tier.
StoreMode = Literal["move", "evict", "copy", "backup"]


class HostLost(NamedTuple):
    """The connection to the host tier has ended, and the mover is closed. Every copy in flight has failed."""


HostInput = FromHost | Report | HostLost


@dataclass
class PendingOp:
    """One request to the host tier and its copy, if it has one. The caller polls it, and then releases it."""

    id: int
    keys: list[Key]
    pages: Ints
    answer: Slots | None = None  # a refusal, if the tier is lost or too slow
    ok: bool | None = None  # set when the copy ends, or when the op ends without one
    released: bool = False  # nobody polls it any more
    background: bool = False  # no sequence waits for it
    frees_pages: bool = False  # it is a move to the host tier
    direction: Direction | None = None  # set once it has a copy
    read_offsets: Ints | None = None  # of the slots that an onboarding copies
    checks: int = 0  # how often its copy has been overdue
    due_s: float | None = None  # of its copy. Set at the next tick, since the last one may be a long step ago


@dataclass(eq=False)
class HostClient:
    """Every copy has two phases: its pages and slots stay held until the mover reports, and only success publishes."""

    _pool: PagePool
    _page_bytes: tuple[int, ...]
    _incarnation: int
    _counters: Counter[str]
    _unfilled_reservations: Callable[[], tuple[Ints, Ints]] = lambda: (NO_INTS, NO_INTS)

    def __post_init__(self) -> None:
        self.grant_bytes = 0  # 0 while the tier is absent or does not answer
        self.leaving_bytes = 0  # of the pages that are being moved to the host tier
        self._eviction_config: EvictionConfig | None = None
        self._ops: dict[int, PendingOp] = {}
        self._host = HostOps(self._incarnation, HOST_TIMEOUT_S, self.send, self._answered)
        self._copies: list[Copy] = []
        self._to_host: list[ToHost] = []

    @property
    def busy(self) -> bool:
        return bool(self._ops or self._to_host)

    @property
    def has_disk(self) -> bool:
        return bool(self.grant_bytes and self._host.grant.disk)

    @property
    def stuck_s(self) -> float:
        """For how long the oldest copy has been overdue."""
        return max(op.checks for op in self._ops.values()) * COPY_CHECK_S if self._ops else 0.0

    def pages_in_flight(self) -> list[Ints]:
        return [op.pages for op in self._ops.values()]

    def take_output(self) -> tuple[list[Copy], list[ToHost]]:
        """Return the copies to start and the messages to send, each once."""
        output = self._copies, self._to_host
        self._copies = []
        self._to_host = []
        return output

    def send(self, message: ToHost) -> None:
        if self._host.grant is not NO_GRANT:
            self._to_host.append(message)

    def configure_eviction(self, change: EvictionConfig, whole: EvictionConfig | None) -> None:
        """Forward a change of the eviction settings, and remember all of them for a host tier that starts later."""
        self.send(change)
        self._eviction_config = whole

    def offload(self, pages: Ints, owner: int | None = None, mode: StoreMode = "move") -> PendingOp:
        """Start to write keyed pages to the host tier, which holds them for the suspended sequence `owner`, if set."""
        pool = self._pool
        pool.begin_copy(pages)
        keys = pool.keys_of(pages)
        columns = pool.evict_order[pages], pool.labels[pages]
        store = PrepareStore(0, keys, pool.sizes[pages], owner, *columns, evicted=mode == "evict")
        moving = [pages] if mode in ("move", "evict") else []
        if mode == "backup":
            store = store._replace(backup=True)
        elif owner is None and (tenants := len(pool.tenant_bytes)):
            leaving = np.unique(joined(moving + [other.pages for other in self._ops.values() if other.frees_pages]))
            coming = bytes_by_tenant(*self._unfilled_reservations(), tenants)
            store = store._replace(tenant_bytes=pool.tenant_bytes - pool.by_tenant(leaving) + coming)
        op = self._open(store, keys, pages)
        op.background = owner is None
        if moving:
            op.frees_pages = True
            self.leaving_bytes += pool.bytes_of(pages)
        return op

    def look_up(self, keys: list[Key]) -> PendingOp:
        """Ask the host tier which of these pages it has. It holds their slots until the op is copied or released."""
        return self._open(PrepareLoad(0, keys), keys, NO_INTS)

    def purge(self, purge: Purge) -> PendingOp:
        op = self._open(purge, [], NO_INTS)
        if self._host.grant is NO_GRANT:
            self._host.complete(Complete(op.id))
            self._answered(Slots(0, op.id, False))
        return op

    def onboard(self, op: PendingOp, groups: Ints, pages: Ints, offsets: Ints) -> None:
        """Start to copy slots that a look-up found into these pages, unless the tier that answered is gone."""
        if op.ok is not None or op.answer is None:
            return
        self._pool.begin_copy(pages)
        op.pages = pages
        op.read_offsets = offsets
        slots = op.answer
        if offsets.tobytes() != slots.offsets.tobytes():  # usually it is all of them, in order
            order = slots.offsets.argsort()
            at = order[slots.offsets.searchsorted(offsets, sorter=order)]
            slots = slots._replace(offsets=offsets, sizes=slots.sizes[at], evict_order=slots.evict_order[at])
        self._pool.raise_evict_order(pages, slots.evict_order)
        self._copy(op, "onboard", groups, pages, slots)

    def release(self, op: PendingOp) -> None:
        """Drop an op and release its pages and slots. If it has pages and is unfinished, that happens when it ends.

        After a move, the pages that nobody else holds are freed.
        """
        op.released = True
        if op.ok is None and len(op.pages):
            return
        del self._ops[op.id]
        if op.ok is None:
            self._host.complete(Complete(op.id))
        if op.frees_pages:
            self.leaving_bytes -= self._pool.bytes_of(op.pages)
        if len(op.pages):
            self._pool.end_copy(op.pages, keep=not op.frees_pages)

    def handle(self, message: HostInput) -> None:
        if isinstance(message, Report):
            self._copy_ended(message)
        elif isinstance(message, HostLost):
            self.grant_bytes = 0
            self.take_output()
            self._host.lose_tier()
            for op in self._unfinished():
                self._answered(Slots(0, op.id, False))
        else:
            if isinstance(message, Grant) and self._host.grant is NO_GRANT and self._eviction_config:
                self._to_host.append(self._eviction_config)
            self._host.receive(message)
            self.grant_bytes = self._host.grant.bytes

    def tick(self, now_s: float) -> list[int]:
        """Time out unanswered ops. Returns the ids of overdue copies, whose reports may have been lost."""
        if not self._ops:
            return []
        if expired := self._host.expire(now_s):
            self._counters["host_timeouts"] += expired
            self.grant_bytes = 0
        overdue = []
        for op in self._unfinished():
            if op.direction and (op.due_s is None or op.due_s <= now_s):
                if op.due_s is not None:
                    op.checks += 1
                    overdue.append(op.id)
                op.due_s = now_s + COPY_CHECK_S
        return overdue

    def _unfinished(self) -> list[PendingOp]:
        return [op for op in self._ops.values() if op.ok is None]

    def _open(self, message: PrepareStore | PrepareLoad | Purge, keys: list[Key], pages: Ints) -> PendingOp:
        op = PendingOp(self._host.begin(message), keys, pages)
        self._ops[op.id] = op
        return op

    def _answered(self, slots: Slots) -> None:
        op = self._ops[slots.op]
        op.answer = slots
        if not slots.granted:
            self._end(op, False)
        elif len(op.pages):
            self._store_granted(op, slots)

    def _store_granted(self, op: PendingOp, slots: Slots) -> None:
        if len(slots.indices):
            several = len(self._page_bytes) > 1
            groups = groups_of(op.keys)[slots.indices] if several else 0 * slots.indices
            self._copy(op, "offload", groups, op.pages[slots.indices], slots)
        else:  # the tier has all the pages already
            self._host.complete(Complete(op.id))
            self._end(op, True)

    def _copy(self, op: PendingOp, direction: Direction, groups: Ints, pages: Ints, slots: Slots) -> None:
        numbers = self._pool.offsets[pages] // self._pool.sizes[pages]
        op.direction = direction
        self._copies.append(Copy(op.id, direction, parts_of(groups, numbers, slots, self._page_bytes), op.background))

    def _copy_ended(self, report: Report) -> None:
        op = self._ops.get(report.id)
        if not (op and op.direction and op.answer and op.ok is None):
            return  # a repeated report
        if not report.ok:
            self._counters["failed_copies"] += 1
            self._host.complete(Complete(op.id, False, report.unpacked))
        elif op.read_offsets is None:
            self._counters["offload_bytes"] += self._pool.bytes_of(op.pages[op.answer.indices])
            self._host.complete(Complete(op.id, True, report.unpacked))
        else:
            self._counters["onboard_bytes"] += self._pool.bytes_of(op.pages)
            self._host.complete(Complete(op.id, read=op.read_offsets))
        self._end(op, report.ok)

    def _end(self, op: PendingOp, ok: bool) -> None:
        op.ok = ok
        if op.released:
            self.release(op)
