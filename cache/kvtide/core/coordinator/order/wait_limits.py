"""For how long a request may be deferred, and when the next must be released so that none is for longer."""

import math
from collections.abc import Iterable

from kvtide.core.coordinator.cluster import RanksByLoad
from kvtide.core.coordinator.order.timings import QueueTime, Timings
from kvtide.core.coordinator.request_state import RequestState

LIMIT = 3.2  # times what the request would have waited in arrival order, with nothing cached
SPACING = 2.0  # between releases that are due together, in times for a request with nothing cached


class WaitLimits:
    def __init__(self, timings: Timings, ranks: RanksByLoad, max_wait_s: float | None) -> None:
        self._timings = timings
        self._ranks = ranks
        self._max_wait_s = max_wait_s
        self._ahead: dict[RequestState, int] = {}  # how many others were waiting when it was deferred
        self._paced_s = 0.0  # of the last release, or when none was last near its limit

    def deferred(self, entry: RequestState, ahead: int) -> None:
        self._ahead[entry] = ahead

    def released(self, entry: RequestState, now_s: float) -> None:
        del self._ahead[entry]
        self._paced_s = now_s

    def forget(self, entry: RequestState) -> None:
        self._ahead.pop(entry, None)

    def due_s(self, entry: RequestState, ahead: int) -> float:
        """Return when a request must be released, so that it starts within its limit and ends by its deadline."""
        return self._due_s(entry, ahead, *self._estimates())

    def due(self, entries: Iterable[RequestState], now_s: float) -> list[RequestState]:
        """Return those of the deferred requests that must be released now.

        That is as late as possible, since a conversation that ends makes room for free. But those that are due at
        about the same time are spread out, or each would be demoted again after one turn.
        """
        estimates = self._estimates()
        limits = sorted((self._due_s(entry, self._ahead[entry], *estimates), entry.handle, entry) for entry in entries)
        spacing_s = SPACING * self._timings.miss_s / max(1, len(self._ranks))
        # For each that is near its limit: how many would have been released by now, at an even pace up to then.
        counts = [
            place + 1 if due_s <= now_s else int((place + 1) * (now_s - self._paced_s) / (due_s - self._paced_s))
            for place, (due_s, _, _) in enumerate(limits)
            if due_s - now_s <= place * spacing_s
        ]
        if not counts:
            self._paced_s = now_s
        return [entry for _, _, entry in limits[: max(counts, default=0)]]

    def _estimates(self) -> tuple[QueueTime, float, int]:
        """Return the arguments of `_due_s` that are the same for all requests."""
        return self._timings.queue_time, self._timings.start_delay_s, max(1, len(self._ranks))

    def _due_s(self, entry: RequestState, ahead: int, queue_time: QueueTime, start_delay_s: float, ranks: int) -> float:
        due_s = entry.aged_s + LIMIT * queue_time.of(ahead) / ranks
        if entry.deadline_s < math.inf:
            return min(due_s, entry.deadline_s - self._timings.run_s(entry) - start_delay_s)
        if self._max_wait_s is not None:
            return min(due_s, entry.arrival_s + self._max_wait_s - start_delay_s)
        return due_s
