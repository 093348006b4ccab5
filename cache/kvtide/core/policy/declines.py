"""A rank keeps an eye on what it has declined, so that the coordinator need not ask again until that could start."""

from collections.abc import Callable
from typing import Generic, TypeVar

from kvtide.core.protocol.rank import Event, Offer, Ready
from kvtide.core.protocol.request import WaitReason

T = TypeVar("T")  # whatever the rank needs to judge an offer again


class Declines(Generic[T]):
    """Only the earliest offer and the smallest are kept."""

    def __init__(self, events: list[Event]) -> None:
        self.wait: WaitReason | None = None  # the earliest one's, when it was last judged
        self._events = events
        self._watched: list[tuple[Offer, T]] = []

    def add(self, offer: Offer, subject: T, wait: WaitReason) -> None:
        if offer.passed:
            self.ready()  # its earlier refusal must not hold up those that pass it
            return
        watched = [*self._watched, (offer, subject)]
        earliest = min(watched, key=lambda one: one[0].ticket)
        smallest = min(watched, key=lambda one: one[0].request.demand)
        self._watched = [earliest] if earliest is smallest else [earliest, smallest]
        if earliest[0] is offer:
            self.wait = wait

    def recheck(self, judge: Callable[[T], object]) -> None:
        """Say Ready if the judge gives either of them anything but a Wait."""
        for _, subject in reversed(self._watched):
            if not isinstance(verdict := judge(subject), WaitReason):
                self.ready()
                return
            self.wait = verdict

    def ready(self) -> None:
        if self._watched:
            self._watched, self.wait = [], None
            self._events.append(Ready())
