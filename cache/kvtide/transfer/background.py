"""The mover: it checks copies, starts them and reports them, whatever moves their bytes."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
from torch import Tensor

from kvtide.core.protocol.copy import Copy, Report
from kvtide.memory.pinning import PinnedArena
from kvtide.transfer.checks import CopyChecker
from kvtide.transfer.lane import Begun, IssuedCopy, Lane

log = logging.getLogger(__name__)

Fence = TypeVar("Fence")


class ByteCopier(Protocol[Fence]):
    """Moves the bytes of copies that have been checked, and whose slabs are ready."""

    def fence(self) -> Fence:
        """Mark the compute that the calling thread has issued so far, without waiting for it."""

    def begin(self, copy: Copy, after: Fence) -> Begun:
        """Issue the start of a copy, without blocking. If this or the rest raises, nothing of the copy still runs.

        In each direction, one copy is issued in full before the next begins.
        """


class BackgroundMover:
    """A `Mover` that reports each copy exactly once, whatever goes wrong with it.

    Each direction has a lane of its own, so an onboard never queues behind an offload. A copy that somebody waits
    for, and that finds its lane idle, starts on the caller's thread.
    """

    def __init__(
        self, pools: Sequence[Tensor], arena: PinnedArena, copier: ByteCopier[Any], on_done: Callable[[], None]
    ) -> None:
        """`pools[g]` is uint8 [pages, fragments, fragment_bytes]. The mover owns `arena` from here on."""
        self._checker = CopyChecker(pools, arena)
        self.arena = arena
        self._copier = copier
        self._on_done = on_done
        self._unreported: set[int] = set()  # only the calling thread touches this
        self._reports: deque[Report] = deque()
        self._lanes = {direction: Lane(direction, self._report) for direction in ("offload", "onboard")}

    def submit(self, copy: Copy) -> None:
        self._unreported.add(copy.id)
        try:
            if not self._lanes:
                raise RuntimeError("the mover is closed")
            lane = self._lanes[copy.direction]
            copy, highest_offset = self._checker.check(copy)
            after = self._copier.fence()
            if lane.is_idle and not copy.background and highest_offset < self.arena.ready_bytes:
                lane.put(copy.id, self._copier.begin(copy, after))
            else:
                lane.put(copy.id, partial(self._issue, copy, after, highest_offset), background=copy.background)
        except Exception as error:
            self._report(copy.id, error)

    def poll(self) -> list[Report]:
        reports = [self._reports.popleft() for _ in range(len(self._reports))]
        self._unreported.difference_update(report.id for report in reports)
        return reports

    def busy(self, copy_id: int) -> bool:
        return copy_id in self._unreported

    def grow(self, slabs: int) -> None:
        """The arena's first `slabs` slabs are committed: pin them in the background, ahead of need."""
        self.arena.grow(slabs)

    def shrink(self, slabs: int) -> None:
        """Unpin all but the first `slabs` slabs before returning. No copy may be using them."""
        self.arena.shrink(slabs)

    def close(self) -> None:
        """Wait for every copy to end, then unpin the arena. Their reports stay for `poll`, and later copies fail."""
        lanes, self._lanes = self._lanes, {}
        for lane in lanes.values():
            lane.close()
        self.arena.close()

    def _issue(self, copy: Copy, after: object, highest_offset: int) -> IssuedCopy:
        if highest_offset >= self.arena.ready_bytes:
            for part in copy.parts:
                slabs = np.concatenate((part.offsets, part.fallbacks)) // self.arena.slab_bytes
                self.arena.wait(np.bincount(slabs).nonzero()[0].tolist())
        begun = self._copier.begin(copy, after)
        return begun if isinstance(begun, IssuedCopy) else begun()

    def _report(self, copy_id: int, outcome: IssuedCopy | Exception) -> None:
        if isinstance(outcome, IssuedCopy):
            self._reports.append(Report(copy_id, True, tuple(outcome.unpacked)))
        else:
            log.warning("copy %d failed: %s", copy_id, repr(outcome))
            self._reports.append(Report(copy_id, False))
        try:
            self._on_done()
        except Exception:
            log.exception("cannot announce that copy %d has ended", copy_id)
