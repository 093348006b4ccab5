"""The queue of a service with several tenants."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice

from kvtide.core.coordinator.queue import Order, Queue, RequestState

ADVANCE_TOKENS = 256  # the most of an answer that is charged before it has been generated


@dataclass
class Line:
    """One tenant's new requests, by aged priority."""

    share: float
    served: float = 0.0  # the tokens that it has been charged for, over its share
    items: list[tuple[float, int, RequestState]] = field(default_factory=list)


class FairQueue(Queue):
    """Priorities order a tenant's own line. The lines take turns, so that each gets its share of the tokens.

    Ahead of all the lines are the requests that have started, have a lease, or have been first and found no room.
    """

    def __init__(self, shares: Mapping[str, float]) -> None:
        super().__init__()
        self._lines = {tenant: Line(share) for tenant, share in shares.items()}
        self._waiting: dict[str, Line] = {}  # those with items
        self._lined = 0
        self._turn = 0.0  # how far the least served line had come, at the latest charge

    def __len__(self) -> int:
        return len(self._items) + self._lined

    def __iter__(self) -> Iterator[tuple[Order, RequestState]]:
        # Its turn must stop moving, or smaller requests of its own tenant could put it off for ever.
        for entry in [first for line in self._waiting.values() if (first := line.items[0][-1]).blocked_s is not None]:
            self.remove(entry)
            super().add(entry)
        return chain(self._items, heapq.merge(*map(self._turns, self._waiting.values())))

    def add(self, entry: RequestState) -> None:
        if entry.resumes_first or entry.lease or entry.blocked_s is not None:
            super().add(entry)
            return
        entry.state, entry.rank = "waiting", None
        line = self._waiting[entry.scope.tenant] = self._lines[entry.scope.tenant]
        if not line.items:
            line.served = max(line.served, self._turn)  # no credit for the time that it asked for nothing
        insort(line.items, (entry.aged_s, entry.handle, entry))
        self._lined += 1

    def remove(self, entry: RequestState) -> None:
        items = self._lines[entry.scope.tenant].items
        at = bisect_left(items, (entry.aged_s, entry.handle))
        if at == len(items) or items[at][-1] is not entry:
            super().remove(entry)
            return
        del items[at]
        self._lined -= 1
        if not items:
            del self._waiting[entry.scope.tenant]

    def charge(self, entry: RequestState) -> None:
        if entry.paid_tokens is None:
            entry.paid_tokens = entry.generated + min(entry.request.left, ADVANCE_TOKENS)
            self._pay(entry, _first_charge(entry))
        elif entry.generated > entry.paid_tokens:
            self.settle(entry)

    def settle(self, entry: RequestState) -> None:
        if entry.paid_tokens is not None:
            self._pay(entry, entry.generated - entry.paid_tokens)
            entry.paid_tokens = entry.generated

    def is_full(self, entry: RequestState, limit: int) -> bool:
        """A tenant can always have its share of the limit, whatever the others have taken."""
        line = self._lines[entry.scope.tenant]
        return len(self) >= limit and len(line.items) >= line.share * limit

    def has_new_entries(self) -> bool:
        return bool(self._lined) or super().has_new_entries()

    def new_entries(self, count: int) -> list[RequestState]:
        return list(islice((entry for _, entry in self if not entry.resumes_first), count))

    def _turns(self, line: Line) -> Iterator[tuple[Order, RequestState]]:
        turn = line.served
        for _, _, entry in line.items:
            entry.turn = turn
            yield entry.order, entry
            if entry.paid_tokens is None:
                turn += _first_charge(entry) / line.share

    def _pay(self, entry: RequestState, tokens: int) -> None:
        line = self._lines[entry.scope.tenant]
        if tokens > 0:  # so a tenant runs up no debt while nobody else waits
            self._turn = max(self._turn, min(other.served for other in (line, *self._waiting.values())))
        line.served += tokens / line.share


def _first_charge(entry: RequestState) -> int:
    return len(entry.request.tokens) + min(entry.request.left, ADVANCE_TOKENS)
