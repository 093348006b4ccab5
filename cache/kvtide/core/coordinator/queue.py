"""The queue of one served model."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from kvtide.core.coordinator.request_state import LEASED, Order, RequestState


class Queue:
    """Requests in order. A request's order must not change while it is in here."""

    def __init__(self) -> None:
        self._items: list[tuple[Order, RequestState]] = []

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, order: Order) -> bool:
        at = bisect_left(self._items, (order,))
        return at < len(self._items) and self._items[at][0] == order

    def __iter__(self) -> Iterator[tuple[Order, RequestState]]:
        return iter(self._items)

    def scan(self) -> Iterator[tuple[Order, RequestState]]:
        """Iterate for the dispatcher. Unlike plain iteration, this may bring the requests' orders up to date."""
        return iter(self._items)

    def add(self, entry: RequestState) -> None:
        insort(self._items, (entry.order, entry))

    def remove(self, entry: RequestState) -> None:
        del self._items[bisect_left(self._items, (entry.order,))]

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
