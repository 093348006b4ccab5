"""The queue of one served model: a plain one, and one that is fair among several tenants."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice

from kvtide.core.coordinator.request_state import LEASED, NEW, Order, RequestState

ADVANCE_TOKENS = 256  # the most of an answer that is charged before it has been generated


class Queue:
    """Requests in order. A request's order must not change while it is in here.

    The deferred ones come last, and the dispatcher does not see them.
    """

    def __init__(self) -> None:
        self.deferred: dict[str, list[tuple[Order, RequestState]]] = {}  # by tenant, of those that have any
        self._items: list[tuple[Order, RequestState]] = []
        self._deferred_items = 0

    def __len__(self) -> int:
        return self.offerable + self._deferred_items

    def __bool__(self) -> bool:
        return bool(self.offerable or self.deferred)

    @property
    def offerable(self) -> int:
        return len(self._items)

    def __contains__(self, order: Order) -> bool:
        at = bisect_left(self._items, (order,))
        return at < len(self._items) and self._items[at][0] == order

    def __iter__(self) -> Iterator[tuple[Order, RequestState]]:
        return chain(self._offerable(), heapq.merge(*self.deferred.values()))

    def deferred_entries(self) -> list[RequestState]:
        return [entry for items in self.deferred.values() for _, entry in items]

    def scan(self) -> Iterator[tuple[Order, RequestState]]:
        """Iterate for the dispatcher. Unlike plain iteration, this may bring the requests' orders up to date."""
        return iter(self._items)

    def add(self, entry: RequestState) -> None:
        items = self._items
        if entry.scheduling.deferred:
            items = self.deferred.setdefault(entry.scope.tenant, [])
            self._deferred_items += 1
        insort(items, (entry.order, entry))

    def remove(self, entry: RequestState) -> None:
        items = self.deferred[entry.scope.tenant] if entry.scheduling.deferred else self._items
        del items[bisect_left(items, (entry.order,))]
        if entry.scheduling.deferred:
            self._deferred_items -= 1
            if not items:
                del self.deferred[entry.scope.tenant]

    def defer(self, entry: RequestState) -> None:
        self.remove(entry)
        entry.scheduling.deferred = True
        self.add(entry)

    def release(self, entry: RequestState) -> None:
        """Give a deferred request its place back."""
        self.remove(entry)
        entry.scheduling.deferred = False
        self.add(entry)

    def set_shares(self, shares: Mapping[str, float]) -> None:
        """Follow new weights. A tenant that is left out keeps its last share, for requests that have yet to end."""

    def charge(self, entry: RequestState) -> None:
        """Charge its tenant for a request that has started or generated more."""

    def settle(self, entry: RequestState) -> None:
        """Charge or refund a request that has ended, so that its tenant has paid for what it used."""

    def is_full(self, entry: RequestState, limit: int) -> bool:
        return len(self) >= limit

    def has_new_entries(self) -> bool:
        return bool(self._items) and not self._items[-1][1].resumes_first

    def new_entries(self, count: int) -> list[RequestState]:
        """Return the first few that have no ticket to resume by."""
        at = bisect_left(self._items, ((LEASED,),))
        return [entry for _, entry in self._items[at : at + count]]

    def _offerable(self) -> Iterator[tuple[Order, RequestState]]:
        return iter(self._items)


# A request's turn and its handle, and where it is: its index in the items of its tenant.
Turn = tuple[float, int, int, "TenantQueue"]


@dataclass(eq=False)
class TenantQueue:
    """One tenant's new requests, by aged priority."""

    share: float
    served: float = 0.0  # the tokens that it has been charged for, over its share
    items: list[tuple[float, int, RequestState]] = field(default_factory=list)
    first: Turn | None = None  # as the FairQueue has listed it


class FairQueue(Queue):
    """Weighted fair queueing by tokens across tenants. Priorities order only a tenant's own requests.

    Ahead of all that are the requests that have started, have a lease, or have been first and found no room.

    A request is charged for its prompt and up to `ADVANCE_TOKENS` when it starts, and for the rest as it generates.
    Unused tokens are refunded. A tenant that runs while nobody else waits builds up no debt.
    """

    def __init__(self, shares: Mapping[str, float]) -> None:
        super().__init__()
        self._tenants = {tenant: TenantQueue(share) for tenant, share in shares.items()}
        self._firsts: list[Turn] = []  # of each tenant that has items, in order
        self._may_be_blocked: dict[TenantQueue, None] = {}  # those whose first item has changed or has been scanned
        self._tenants_items = 0
        self._virtual_time = 0.0  # how far the least served tenant had come, at the latest charge

    @property
    def offerable(self) -> int:
        return len(self._items) + self._tenants_items

    def scan(self) -> Iterator[tuple[Order, RequestState]]:
        # A blocked request's turn must stop moving, or smaller requests of its own tenant could put it off for ever.
        firsts = [tenant.items[0][-1] for tenant in self._may_be_blocked if tenant.items]
        self._may_be_blocked.clear()
        for first in firsts:
            if first.scheduling.blocked_s is not None:
                self.remove(first)
                super().add(first)
        yield from self._items
        for order, entry in self._in_turns():
            self._may_be_blocked[self._tenants[entry.scope.tenant]] = None
            entry.scheduling.turn = order[1]
            yield order, entry

    def add(self, entry: RequestState) -> None:
        if entry.resumes_first or entry.lease or entry.scheduling.deferred or entry.scheduling.blocked_s is not None:
            super().add(entry)
            return
        tenant = self._tenants[entry.scope.tenant]
        if not tenant.items:
            tenant.served = max(tenant.served, self._virtual_time)  # no credit for the time that it was idle
        insort(tenant.items, (entry.aged_s, entry.handle, entry))
        self._tenants_items += 1
        if tenant.items[0][-1] is entry:
            self._list_first(tenant)

    def remove(self, entry: RequestState) -> None:
        tenant = self._tenants[entry.scope.tenant]
        items = tenant.items
        at = bisect_left(items, (entry.aged_s, entry.handle))
        if at == len(items) or items[at][-1] is not entry:
            super().remove(entry)
            return
        del items[at]
        self._tenants_items -= 1
        if not at:
            self._list_first(tenant)

    def set_shares(self, shares: Mapping[str, float]) -> None:
        for name, share in shares.items():
            self._tenants.setdefault(name, TenantQueue(share)).share = share

    def charge(self, entry: RequestState) -> None:
        if entry.scheduling.paid_tokens is None:
            entry.scheduling.paid_tokens = entry.generated + min(entry.request.left, ADVANCE_TOKENS)
            self._pay(entry, _first_charge(entry))
        elif entry.generated > entry.scheduling.paid_tokens:
            self.settle(entry)

    def settle(self, entry: RequestState) -> None:
        if entry.scheduling.paid_tokens is not None:
            self._pay(entry, entry.generated - entry.scheduling.paid_tokens)
            entry.scheduling.paid_tokens = entry.generated

    def is_full(self, entry: RequestState, limit: int) -> bool:
        """A tenant can always have its share of the limit, whatever the others have taken."""
        tenant = self._tenants[entry.scope.tenant]
        waiting = len(tenant.items) + len(self.deferred.get(entry.scope.tenant, ()))
        return len(self) >= limit and waiting >= tenant.share * limit

    def has_new_entries(self) -> bool:
        return bool(self._tenants_items) or super().has_new_entries()

    def new_entries(self, count: int) -> list[RequestState]:
        return list(islice((entry for _, entry in self._offerable() if not entry.resumes_first), count))

    def _offerable(self) -> Iterator[tuple[Order, RequestState]]:
        return chain(self._items, self._in_turns())

    def _in_turns(self) -> Iterator[tuple[Order, RequestState]]:
        """Merge the tenants' items. A tenant costs nothing until the one before it has had its first turn."""
        firsts = iter(self._firsts)
        heap = list(islice(firsts, 1))
        while heap:
            turn, handle, at, tenant = heapq.heappop(heap)
            entry = tenant.items[at][-1]
            yield (NEW, turn, handle), entry
            if not at and (next_first := next(firsts, None)):
                heapq.heappush(heap, next_first)
            if at + 1 < len(tenant.items):
                if entry.scheduling.paid_tokens is None:
                    turn += _first_charge(entry) / tenant.share
                heapq.heappush(heap, (turn, tenant.items[at + 1][1], at + 1, tenant))

    def _list_first(self, tenant: TenantQueue) -> None:
        """Call it when a tenant's first item or its `served` has changed."""
        if tenant.first:
            del self._firsts[bisect_left(self._firsts, tenant.first)]
        tenant.first = (tenant.served, tenant.items[0][1], 0, tenant) if tenant.items else None
        if tenant.first:
            insort(self._firsts, tenant.first)
            self._may_be_blocked[tenant] = None

    def _pay(self, entry: RequestState, tokens: int) -> None:
        tenant = self._tenants[entry.scope.tenant]
        if tokens > 0:  # so a tenant runs up no debt while nobody else waits
            least_served = min(tenant.served, self._firsts[0][0]) if self._firsts else tenant.served
            self._virtual_time = max(self._virtual_time, least_served)
        tenant.served += tokens / tenant.share
        if tenant.items:
            self._list_first(tenant)


def _first_charge(entry: RequestState) -> int:
    return len(entry.request.tokens) + min(entry.request.left, ADVANCE_TOKENS)
