"""Retrying declined offers on the rank, so that the coordinator need not offer them again until one could start."""

from collections.abc import Callable
from typing import Generic, TypeVar

from kvtide.core.protocol.rank import Event, Offer, Ready
from kvtide.core.protocol.request import WaitReason

T = TypeVar("T")  # whatever the rank needs in order to decide on an offer again


class Declines(Generic[T]):
    """Keeps the earliest declined offer and the smallest, and adds `Ready` to the rank's events when one may start."""

    def __init__(self, events: list[Event]) -> None:
        self.wait: WaitReason | None = None  # why the earliest could not start, when it was last tried
        self._events = events
        self._watched: list[tuple[Offer, T]] = []

    def add(self, offer: Offer, candidate: T, wait: WaitReason) -> None:
        if offer.passed:
            self.ready()  # its earlier refusal must not hold up the requests that pass it
            return
        watched = [*self._watched, (offer, candidate)]
        earliest = min(watched, key=lambda one: one[0].ticket)
        smallest = min(watched, key=lambda one: one[0].request.demand)
        self._watched = [earliest] if earliest is smallest else [earliest, smallest]
        if earliest[0] is offer:
            self.wait = wait

    def recheck(self, decide: Callable[[T], object]) -> None:
        """Report `Ready` if `decide` returns anything but a `WaitReason` for either offer."""
        for _, candidate in reversed(self._watched):
            decision = decide(candidate)
            if not isinstance(decision, WaitReason):
                self.ready()
                return
            self.wait = decision

    def ready(self) -> None:
        if self._watched:
            self._watched = []
            self.wait = None
            self._events.append(Ready())
