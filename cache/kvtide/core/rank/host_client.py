"""A rank's dealings with its host tier and its mover."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Ints, joined
from kvtide.core.pages.keys import Key, group_of
from kvtide.core.pages.labels import bytes_by_tenant
from kvtide.core.pages.pool import PagePool
from kvtide.core.protocol.copy import Copy, Direction, parts_of
from kvtide.core.protocol.host import Complete, FromHost, Grant, PrepareLoad, PrepareStore, Slots, ToHost
from kvtide.core.protocol.rank import EvictionConfig, Purge

HOST_TIMEOUT_S = 5.0  # a host tier that takes longer is treated as absent until it speaks again
COPY_CHECK_S = 1.0  # how often to ask the mover about a copy that it has not reported

Then = Callable[[bool], None]
How = Literal["move", "copy", "backup"]  # a backup is a copy for the disk under the host tier


@dataclass
class PendingOp:
    """One question to the host tier, and the copy that may follow from it."""

    id: int
    keys: list[Key]
    pages: Ints
    then: Then | None = None
    background: bool = False
    stays: bool = False  # its pages stay on the device afterwards
    checks: int = 0  # how often its copy has been found still under way
    due_s: float | None = None  # set at the next tick: the last one may be a long step ago
    answer: Slots | None = None  # a refusal, if the tier is lost or too slow
    direction: Direction | None = None  # set while the mover has it
    read: Ints = field(default_factory=lambda: NO_INTS)  # the offsets that an onboarding copies


class HostClient:
    """Every copy has two phases: its pages and slots stay held until the mover reports, and only success publishes."""

    def __init__(
        self,
        pool: PagePool,
        page_bytes: tuple[int, ...],
        incarnation: int,
        counters: Counter[str],
        unfilled: Callable[[], tuple[Ints, Ints]] = lambda: (NO_INTS, NO_INTS),
    ) -> None:
        self.to_host: list[ToHost] = []
        self.copies: list[Copy] = []
        self.grant_bytes = 0  # 0 while the tier is absent or does not answer
        self.leaving_bytes = 0  # of pages that are being offloaded
        self.eviction_config: EvictionConfig | None = None  # all of them, for a host tier that is new
        self._pool, self._page_bytes, self._counters = pool, page_bytes, counters
        self._unfilled = unfilled
        self._grant: Grant | None = None
        self._ops: dict[int, PendingOp] = {}
        self._ids = count(incarnation)

    @property
    def busy(self) -> bool:
        return bool(self._ops)

    @property
    def has_disk(self) -> bool:
        return bool(self.grant_bytes and self._grant and self._grant.disk)

    @property
    def stuck_s(self) -> float:
        return max((op.checks for op in self._ops.values()), default=0) * COPY_CHECK_S

    def pages_in_flight(self) -> list[Ints]:
        return [op.pages for op in self._ops.values()]

    def tell(self, message: ToHost) -> None:
        if self._grant:
            self.to_host.append(message)

    def offload(self, pages: Ints, owner: int | None, then: Then | None = None, how: How = "move") -> None:
        """Write keyed pages to the host tier. After a move's `then`, those that nobody holds are evicted, written or
        not."""
        self._pool.begin_copy(pages)
        op = self._open(self._pool.keys_of(pages), pages, then)
        op.background, op.stays = owner is None, how != "move"
        self.leaving_bytes += 0 if op.stays else self._pool.bytes_of(pages)
        pool, tenants = self._pool, len(self._pool.tenant_bytes)
        reserve = PrepareStore(op.id, op.keys, pool.sizes[pages], owner, pool.evict_order[pages], pool.labels[pages])
        if how == "backup":
            reserve = reserve._replace(backup=True)
        elif tenants and op.background:
            leaving = np.unique(joined([one.pages for one in self._ops.values() if not one.stays]))
            coming = bytes_by_tenant(*self._unfilled(), tenants)
            reserve = reserve._replace(tenant_bytes=pool.tenant_bytes - pool.by_tenant(leaving) + coming)
        self.tell(reserve)

    def look_up(self, keys: list[Key]) -> PendingOp:
        """Have the host tier hold these pages. Follow with `onboard` or `drop`."""
        op = self._open(keys, NO_INTS, None)
        self.tell(PrepareLoad(op.id, keys))
        return op

    def purge(self, purge: Purge) -> PendingOp:
        """Follow with `drop`."""
        op = self._open([], NO_INTS, None)
        self.tell(purge._replace(handle=op.id))
        if self._grant is None:
            self._give_up(op)
        return op

    def onboard(self, op: PendingOp, groups: Ints, pages: Ints, offsets: Ints, then: Then) -> None:
        if op.id not in self._ops or op.answer is None:  # the tier that answered is gone
            then(False)
            return
        self._pool.begin_copy(pages)
        op.pages, op.then, op.read, op.stays = pages, then, offsets, True
        order = op.answer.offsets.argsort()
        at = order[op.answer.offsets.searchsorted(offsets, sorter=order)]
        self._pool.raise_evict_order(pages, op.answer.evict_order[at])
        self._copy(op, "onboard", groups, pages, op.answer._replace(offsets=offsets, sizes=op.answer.sizes[at]))

    def drop(self, op: PendingOp) -> None:
        """Give up a look-up. One that is being copied ends when its copy does."""
        if op.direction is None and op.id in self._ops:
            del self._ops[op.id]
            self.tell(Complete(op.id))

    def handle(self, message: FromHost) -> None:
        if isinstance(message, Grant):
            if self._grant is None and self.eviction_config:
                self.to_host.append(self.eviction_config)
            self._grant = message
        if self._grant is None or message.incarnation != self._grant.incarnation:
            return
        self.grant_bytes = self._grant.bytes
        if isinstance(message, Slots) and (op := self._ops.get(message.op)) and op.answer is None:
            self._answered(op, message)

    def copy_done(self, copy_id: int, ok: bool, unpacked: tuple[int, ...] = ()) -> None:
        """Takes the fields of a mover's report. One for a copy that is not in flight is a repeat, and is ignored."""
        if (op := self._ops.get(copy_id)) and op.direction and op.answer:
            moved = op.pages[op.answer.indices] if op.direction == "offload" else op.pages
            self._counters[f"{op.direction}_bytes" if ok else "failed_copies"] += (
                self._pool.bytes_of(moved) if ok else 1
            )
            self.tell(Complete(op.id, ok and op.direction == "offload", unpacked, op.read if ok else NO_INTS))
            self._end(op, ok)

    def host_lost(self) -> None:
        """The shell has closed the mover, so every copy has ended, and none can be trusted."""
        self._grant, self.grant_bytes = None, 0
        self.to_host.clear()
        self.copies.clear()
        for op in list(self._ops.values()):
            self._give_up(op)

    def tick(self, now_s: float) -> list[int]:
        """Give up on a silent host tier. Returns the copies to ask the mover about, in case a report was lost."""
        overdue = []
        for op in list(self._ops.values()):
            if op.due_s is None:
                op.due_s = now_s + (COPY_CHECK_S if op.direction else HOST_TIMEOUT_S)
            elif op.due_s > now_s:
                continue
            elif op.direction:
                op.due_s, op.checks = now_s + COPY_CHECK_S, op.checks + 1
                overdue.append(op.id)
            elif op.answer is None:
                self._counters["host_timeouts"] += 1
                self.grant_bytes = 0
                self.tell(Complete(op.id))
                self._give_up(op)
        return overdue

    def _open(self, keys: list[Key], pages: Ints, then: Then | None) -> PendingOp:
        op = PendingOp(next(self._ids), keys, pages, then)
        self._ops[op.id] = op
        return op

    def _answered(self, op: PendingOp, slots: Slots) -> None:
        op.answer = slots
        if not len(op.pages):
            return
        if len(slots.indices):
            several = len(self._page_bytes) > 1
            groups = np.array([group_of(key) for key in op.keys])[slots.indices] if several else 0 * slots.indices
            self._copy(op, "offload", groups, op.pages[slots.indices], slots)
            return
        if slots.granted:
            self.tell(Complete(op.id))
        self._end(op, slots.granted)

    def _copy(self, op: PendingOp, direction: Direction, groups: Ints, pages: Ints, slots: Slots) -> None:
        numbers = self._pool.offsets[pages] // self._pool.sizes[pages]
        op.direction, op.due_s = direction, None
        self.copies.append(Copy(op.id, direction, parts_of(groups, numbers, slots, self._page_bytes), op.background))

    def _give_up(self, op: PendingOp) -> None:
        op.answer = Slots(0, op.id, False)
        self._end(op, False)

    def _end(self, op: PendingOp, ok: bool) -> None:
        del self._ops[op.id]
        if not op.stays:
            self.leaving_bytes -= self._pool.bytes_of(op.pages)
        if op.then:
            op.then(ok)
        self._pool.end_copy(op.pages, keep=op.stays)
