"""Counting and logging the failures of the disk tier and the store."""

from collections import Counter

from kvtide.core.host.tasks import Tasks


class FailureLog:
    """`name` is what the log calls the tier, and `counter` is the key in `counters` that counts its errors."""

    def __init__(self, name: str, counter: str, counters: Counter[str], tasks: Tasks) -> None:
        self._name = name
        self._counter = counter
        self._counters = counters
        self._tasks = tasks
        self._failure = ""

    def update(self, failure: str) -> None:
        """Log when the tier fails, when the cause changes, and when the tier works again, which is an empty cause."""
        if failure != self._failure:
            self._failure = failure
            if failure:
                self._tasks.log("error", f"{self._name} has failed: {failure}")
            else:
                self._tasks.log("info", f"{self._name} works again")

    def count(self, action: str, error: OSError) -> None:
        """Count an error. Only the 1st, 2nd, 4th, 8th and so on are logged, since a full disk fails again and again."""
        self._counters[self._counter] += 1
        if self._counters[self._counter].bit_count() == 1:
            self._tasks.log("warning", f"cannot {action} {self._name}: {error.strerror or error}")
