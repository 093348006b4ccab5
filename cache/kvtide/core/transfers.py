"""A rank's dealings with its host tier and its mover."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

import numpy as np

from kvtide.core.arrays import NO_INTS, Ints, joined
from kvtide.core.copies import Copy, Direction, parts_of
from kvtide.core.keys import Key, group_of
from kvtide.core.labels import bytes_by_tenant
from kvtide.core.ledger import Ledger
from kvtide.core.messages import Acquire, Done, FromHost, Grant, Purge, Reserve, Slots, Terms, ToHost

HOST_TIMEOUT_S = 5.0  # a host tier that takes longer is treated as absent until it speaks again
COPY_CHECK_S = 1.0  # how often to ask the mover about a copy that it has not reported

Then = Callable[[bool], None]
How = Literal["move", "copy", "backup"]  # a backup is a copy for the disk under the host tier


@dataclass
class Ask:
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


class Transfers:
    """Every copy has two phases: its pages and slots stay held until the mover reports, and only success publishes."""

    def __init__(
        self,
        ledger: Ledger,
        page_bytes: tuple[int, ...],
        incarnation: int,
        counters: Counter[str],
        unfilled: Callable[[], tuple[Ints, Ints]] = lambda: (NO_INTS, NO_INTS),
    ) -> None:
        self.to_host: list[ToHost] = []
        self.copies: list[Copy] = []
        self.grant_bytes = 0  # 0 while the tier is absent or does not answer
        self.leaving_bytes = 0  # of pages that are being offloaded
        self.terms: Terms | None = None  # all of them, for a host tier that is new
        self._ledger, self._page_bytes, self._counters = ledger, page_bytes, counters
        self._unfilled = unfilled
        self._grant: Grant | None = None
        self._asks: dict[int, Ask] = {}
        self._ids = count(incarnation)

    @property
    def busy(self) -> bool:
        return bool(self._asks)

    @property
    def has_disk(self) -> bool:
        return bool(self.grant_bytes and self._grant and self._grant.disk)

    @property
    def stuck_s(self) -> float:
        return max((ask.checks for ask in self._asks.values()), default=0) * COPY_CHECK_S

    def pages_in_flight(self) -> list[Ints]:
        return [ask.pages for ask in self._asks.values()]

    def tell(self, message: ToHost) -> None:
        if self._grant:
            self.to_host.append(message)

    def offload(self, pages: Ints, owner: int | None, then: Then | None = None, how: How = "move") -> None:
        """Write keyed pages to the host tier. After a move's `then`, those that nobody holds are evicted, written or
        not."""
        self._ledger.begin_copy(pages)
        ask = self._open(self._ledger.keys_of(pages), pages, then)
        ask.background, ask.stays = owner is None, how != "move"
        self.leaving_bytes += 0 if ask.stays else self._ledger.bytes_of(pages)
        ledger, tenants = self._ledger, len(self._ledger.tenant_bytes)
        reserve = Reserve(ask.id, ask.keys, ledger.sizes[pages], owner, ledger.until[pages], ledger.labels[pages])
        if how == "backup":
            reserve = reserve._replace(backup=True)
        elif tenants and ask.background:
            leaving = np.unique(joined([one.pages for one in self._asks.values() if not one.stays]))
            coming = bytes_by_tenant(*self._unfilled(), tenants)
            reserve = reserve._replace(tenant_bytes=ledger.tenant_bytes - ledger.by_tenant(leaving) + coming)
        self.tell(reserve)

    def look_up(self, keys: list[Key]) -> Ask:
        """Have the host tier hold these pages. Follow with `onboard` or `drop`."""
        ask = self._open(keys, NO_INTS, None)
        self.tell(Acquire(ask.id, keys))
        return ask

    def purge(self, purge: Purge) -> Ask:
        """Follow with `drop`."""
        ask = self._open([], NO_INTS, None)
        self.tell(purge._replace(handle=ask.id))
        if self._grant is None:
            self._give_up(ask)
        return ask

    def onboard(self, ask: Ask, groups: Ints, pages: Ints, offsets: Ints, then: Then) -> None:
        if ask.id not in self._asks or ask.answer is None:  # the tier that answered is gone
            then(False)
            return
        self._ledger.begin_copy(pages)
        ask.pages, ask.then, ask.read, ask.stays = pages, then, offsets, True
        order = ask.answer.offsets.argsort()
        at = order[ask.answer.offsets.searchsorted(offsets, sorter=order)]
        self._ledger.keep(pages, ask.answer.until[at])
        self._copy(ask, "onboard", groups, pages, ask.answer._replace(offsets=offsets, sizes=ask.answer.sizes[at]))

    def drop(self, ask: Ask) -> None:
        """Give up a look-up. One that is being copied ends when its copy does."""
        if ask.direction is None and ask.id in self._asks:
            del self._asks[ask.id]
            self.tell(Done(ask.id))

    def handle(self, message: FromHost) -> None:
        if isinstance(message, Grant):
            if self._grant is None and self.terms:
                self.to_host.append(self.terms)
            self._grant = message
        if self._grant is None or message.incarnation != self._grant.incarnation:
            return
        self.grant_bytes = self._grant.bytes
        if isinstance(message, Slots) and (ask := self._asks.get(message.ask)) and ask.answer is None:
            self._answered(ask, message)

    def copy_done(self, copy_id: int, ok: bool, unpacked: tuple[int, ...] = ()) -> None:
        """Takes the fields of a mover's report. One for a copy that is not in flight is a repeat, and is ignored."""
        if (ask := self._asks.get(copy_id)) and ask.direction and ask.answer:
            moved = ask.pages[ask.answer.indices] if ask.direction == "offload" else ask.pages
            self._counters[f"{ask.direction}_bytes" if ok else "failed_copies"] += (
                self._ledger.bytes_of(moved) if ok else 1
            )
            self.tell(Done(ask.id, ok and ask.direction == "offload", unpacked, ask.read if ok else NO_INTS))
            self._end(ask, ok)

    def host_lost(self) -> None:
        """The shell has closed the mover, so every copy has ended, and none can be trusted."""
        self._grant, self.grant_bytes = None, 0
        self.to_host.clear()
        self.copies.clear()
        for ask in list(self._asks.values()):
            self._give_up(ask)

    def tick(self, now_s: float) -> list[int]:
        """Give up on a silent host tier. Returns the copies to ask the mover about, in case a report was lost."""
        overdue = []
        for ask in list(self._asks.values()):
            if ask.due_s is None:
                ask.due_s = now_s + (COPY_CHECK_S if ask.direction else HOST_TIMEOUT_S)
            elif ask.due_s > now_s:
                continue
            elif ask.direction:
                ask.due_s, ask.checks = now_s + COPY_CHECK_S, ask.checks + 1
                overdue.append(ask.id)
            elif ask.answer is None:
                self._counters["host_timeouts"] += 1
                self.grant_bytes = 0
                self.tell(Done(ask.id))
                self._give_up(ask)
        return overdue

    def _open(self, keys: list[Key], pages: Ints, then: Then | None) -> Ask:
        ask = Ask(next(self._ids), keys, pages, then)
        self._asks[ask.id] = ask
        return ask

    def _answered(self, ask: Ask, slots: Slots) -> None:
        ask.answer = slots
        if not len(ask.pages):
            return
        if len(slots.indices):
            several = len(self._page_bytes) > 1
            groups = np.array([group_of(key) for key in ask.keys])[slots.indices] if several else 0 * slots.indices
            self._copy(ask, "offload", groups, ask.pages[slots.indices], slots)
            return
        if slots.granted:
            self.tell(Done(ask.id))
        self._end(ask, slots.granted)

    def _copy(self, ask: Ask, direction: Direction, groups: Ints, pages: Ints, slots: Slots) -> None:
        numbers = self._ledger.offsets[pages] // self._ledger.sizes[pages]
        ask.direction, ask.due_s = direction, None
        self.copies.append(Copy(ask.id, direction, parts_of(groups, numbers, slots, self._page_bytes), ask.background))

    def _give_up(self, ask: Ask) -> None:
        ask.answer = Slots(0, ask.id, False)
        self._end(ask, False)

    def _end(self, ask: Ask, ok: bool) -> None:
        del self._asks[ask.id]
        if not ask.stays:
            self.leaving_bytes -= self._ledger.bytes_of(ask.pages)
        if ask.then:
            ask.then(ok)
        self._ledger.end_copy(ask.pages, keep=ask.stays)
