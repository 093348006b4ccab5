"""The two threads that carry one direction's copies."""

import threading
from collections.abc import Callable, Sequence
from itertools import count
from queue import PriorityQueue, SimpleQueue
from typing import NamedTuple

from kvtide.transfer.device import StreamEvent

_STARTED_AT_ONCE = 2  # enough to keep the link busy, and few enough that an urgent copy can still pass the rest


class IssuedCopy(NamedTuple):
    events: Sequence[StreamEvent] = ()  # the copy is over once they all are
    unpacked: Sequence[int] = ()  # for its report


Issue = Callable[[], IssuedCopy]  # issues what is left of a copy, and may block
Begun = IssuedCopy | Issue


class Lane:
    """One thread issues copies and another waits for them, so the link does not idle between two.

    They are issued in order, except that background ones give way to the rest.
    """

    def __init__(self, name: str, report: Callable[[int, IssuedCopy | Exception], None]) -> None:
        self._report = report
        # The pages that the core holds for copies bound the first queue. None ends a thread.
        self._waiting: PriorityQueue[tuple[bool, int, int, Issue | None]] = PriorityQueue()
        self._issued: SimpleQueue[tuple[int, IssuedCopy] | None] = SimpleQueue()
        self._serials = count()
        self._open: list[int] = []  # the ids of the copies in it
        self._room = threading.Semaphore(_STARTED_AT_ONCE)
        self._watcher = threading.Thread(target=self._watch, name=f"kvtide-{name}-watch", daemon=True)
        self._watcher.start()
        threading.Thread(target=self._issue, name=f"kvtide-{name}", daemon=True).start()

    @property
    def is_idle(self) -> bool:
        """Whether its threads have nothing to do, and will have nothing until the next `put`."""
        return not self._open

    def put(self, copy_id: int, begun: Begun, *, background: bool = False) -> None:
        """Carry a copy to its end. One that has been issued in whole or part may be put only into an idle lane."""
        if not isinstance(begun, IssuedCopy):
            self._open.append(copy_id)
            self._waiting.put((background, next(self._serials), copy_id, begun))
        elif begun.events:
            self._open.append(copy_id)
            self._room.acquire()  # the issuing thread holds one at most
            self._issued.put((copy_id, begun))
        else:
            self._report(copy_id, begun)

    def close(self) -> None:
        self._waiting.put((True, next(self._serials), 0, None))
        self._watcher.join()

    def _issue(self) -> None:
        while True:
            self._room.acquire()
            _, _, copy_id, issue = self._waiting.get()
            if issue is None:
                self._issued.put(None)
                return
            try:
                self._issued.put((copy_id, issue()))
            except Exception as error:
                self._end(copy_id, error)

    def _watch(self) -> None:
        for copy_id, issued in iter(self._issued.get, None):
            outcome: IssuedCopy | Exception = issued
            for event in issued.events:  # all of them, even after a failure: a report promises bytes at rest
                try:
                    event.synchronize()
                except Exception as error:
                    outcome = error
            self._end(copy_id, outcome)

    def _end(self, copy_id: int, outcome: IssuedCopy | Exception) -> None:
        self._room.release()
        self._open.remove(copy_id)
        self._report(copy_id, outcome)
