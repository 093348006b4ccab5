"""Virtual time."""

import heapq
from collections.abc import Callable
from itertools import count


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._serial = count()

    def at(self, time_s: float, action: Callable[[], object]) -> None:
        """Actions for the same time run in the order in which they were set."""
        heapq.heappush(self._events, (max(time_s, self.now_s), next(self._serial), action))

    def after(self, delay_s: float, action: Callable[[], object]) -> None:
        self.at(self.now_s + delay_s, action)

    def advance(self) -> bool:
        """Run the next action. Returns False if there is none."""
        if not self._events:
            return False
        self.now_s, _, action = heapq.heappop(self._events)
        action()
        return True


class Link:
    """An ordered stream between two processes. What is on its way when it is cut is lost."""

    def __init__(self, clock: Clock, delay_s: Callable[[], float]) -> None:
        self.open = True
        self._clock, self._delay_s = clock, delay_s
        self._last_s = 0.0

    def send(self, deliver: Callable[[], object]) -> None:
        self._last_s = max(self._last_s, self._clock.now_s + self._delay_s())
        self._clock.at(self._last_s, lambda: self.open and deliver())
