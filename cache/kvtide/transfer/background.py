"""The threads and reports that every mover has, whatever moves its bytes."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

import numpy as np
from torch import Tensor

from kvtide.core.arrays import Ints
from kvtide.core.copies import Copy, Part
from kvtide.memory.pinning import PinnedArena
from kvtide.transfer.checks import checked
from kvtide.transfer.device import Event

log = logging.getLogger(__name__)

Fence = TypeVar("Fence")


class Copier(Protocol[Fence]):
    """Moves the bytes of copies that have been checked, and whose slabs are ready."""

    def fence(self) -> Fence:
        """Mark the compute that the calling thread has issued so far, without waiting for it."""

    def start(self, copy: Copy, after: Fence) -> Sequence[Event]:
        """Issue a copy, which is over once all these events are. If this raises, nothing of the copy still runs.

        One thread calls it for offloads, and another for onboards.
        """


class BackgroundMover:
    """A `Mover` that reports each copy exactly once, whatever goes wrong with it.

    Each direction has a lane of its own, so an onboard never queues behind an offload.
    """

    def __init__(
        self, pools: Sequence[Tensor], arena: PinnedArena, copier: Copier[Any], on_done: Callable[[], None]
    ) -> None:
        """`pools[g]` is uint8 [pages, fragments, fragment_bytes]. The mover owns `arena` from here on."""
        self._pools = pools
        self._arena = arena
        self._copier = copier
        self._on_done = on_done
        self._unreported: set[int] = set()  # only the calling thread touches this
        self._reports: deque[tuple[int, bool]] = deque()
        self._lanes = {direction: _Lane(direction, self._start, self._report) for direction in ("offload", "onboard")}

    def submit(self, copy: Copy) -> None:
        self._unreported.add(copy.id)
        try:
            if not self._lanes:
                raise RuntimeError("the mover is closed")
            # Private arrays, so that what was checked is what gets copied.
            parts = tuple(Part(p.group, _own(p.pages), _own(p.offsets)) for p in copy.parts)
            self._lanes[copy.direction].put(copy._replace(parts=parts), self._copier.fence())
        except Exception as error:
            self._report(copy.id, error)

    def poll(self) -> list[tuple[int, bool]]:
        reports = [self._reports.popleft() for _ in range(len(self._reports))]
        self._unreported.difference_update(copy_id for copy_id, _ in reports)
        return reports

    def busy(self, copy_id: int) -> bool:
        return copy_id in self._unreported

    def grow(self, slabs: int) -> None:
        """The arena's first `slabs` slabs are committed: pin them in the background, ahead of need."""
        self._arena.grow(slabs)

    def close(self) -> None:
        """Wait for every copy to end, then unpin the arena. Their reports stay for `poll`, and later copies fail."""
        lanes, self._lanes = self._lanes, {}
        for lane in lanes.values():
            lane.close()
        self._arena.close()

    def _start(self, copy: Copy, after: object) -> Sequence[Event]:
        copy = checked(copy, self._pools, self._arena)
        for part in copy.parts:
            self._arena.wait(np.flatnonzero(np.bincount(part.offsets // self._arena.slab_bytes)).tolist())
        return self._copier.start(copy, after)

    def _report(self, copy_id: int, error: Exception | None) -> None:
        if error is not None:
            log.warning("copy %d failed: %s", copy_id, repr(error))
        self._reports.append((copy_id, error is None))
        try:
            self._on_done()
        except Exception:
            log.exception("cannot announce that copy %d has ended", copy_id)


class _Lane:
    """One thread starts copies, in order, and another waits for them, so the link does not idle between two."""

    def __init__(
        self,
        name: str,
        start: Callable[[Copy, object], Sequence[Event]],
        report: Callable[[int, Exception | None], None],
    ) -> None:
        self._start = start
        self._report = report
        # The pages that the core holds for copies bound both queues. None ends a thread.
        self._waiting: SimpleQueue[tuple[Copy, object] | None] = SimpleQueue()
        self._started: SimpleQueue[tuple[int, Sequence[Event]] | None] = SimpleQueue()
        self._watcher = threading.Thread(target=self._watch, name=f"kvtide-{name}-watch", daemon=True)
        self._watcher.start()
        threading.Thread(target=self._issue, name=f"kvtide-{name}", daemon=True).start()

    def put(self, copy: Copy, after: object) -> None:
        self._waiting.put((copy, after))

    def close(self) -> None:
        self._waiting.put(None)
        self._watcher.join()

    def _issue(self) -> None:
        for copy, after in iter(self._waiting.get, None):
            try:
                events = self._start(copy, after)
            except Exception as error:
                self._report(copy.id, error)
                continue
            if events:
                self._started.put((copy.id, events))
            else:
                self._report(copy.id, None)
        self._started.put(None)

    def _watch(self) -> None:
        for copy_id, events in iter(self._started.get, None):
            failure = None
            for event in events:  # all of them, even after a failure: a report promises that the bytes are at rest
                try:
                    event.synchronize()
                except Exception as error:
                    failure = error
            self._report(copy_id, failure)


def _own(numbers: Ints) -> Ints:
    return numbers.astype(np.int64, casting="same_kind")
