"""The checks, threads and reports that every mover has, whatever moves its bytes."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from queue import PriorityQueue, SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvtide.core.packing import PackedFormat
from kvtide.core.protocol.copy import Copy, Part, Report
from kvtide.memory.pinning import PinnedArena
from kvtide.transfer.device import StreamEvent

log = logging.getLogger(__name__)

Fence = TypeVar("Fence")

_STARTED_AT_ONCE = 2  # enough to keep the link busy, and few enough that an urgent copy can still pass the rest


class IssuedCopy(NamedTuple):
    events: Sequence[StreamEvent] = ()  # the copy is over once they all are
    unpacked: Sequence[int] = ()  # for its report


class ByteCopier(Protocol[Fence]):
    """Moves the bytes of copies that have been checked, and whose slabs are ready."""

    def fence(self) -> Fence:
        """Mark the compute that the calling thread has issued so far, without waiting for it."""

    def start(self, copy: Copy, after: Fence) -> IssuedCopy:
        """Issue a copy. If this raises, nothing of the copy still runs.

        One thread calls it for offloads, and another for onboards.
        """


class BackgroundMover:
    """A `Mover` that reports each copy exactly once, whatever goes wrong with it.

    Each direction has a lane of its own, so an onboard never queues behind an offload.
    """

    def __init__(
        self, pools: Sequence[Tensor], arena: PinnedArena, copier: ByteCopier[Any], on_done: Callable[[], None]
    ) -> None:
        """`pools[g]` is uint8 [pages, fragments, fragment_bytes]. The mover owns `arena` from here on."""
        self._pools = pools
        self.arena = arena
        self._copier = copier
        self._on_done = on_done
        self._unreported: set[int] = set()  # only the calling thread touches this
        self._reports: deque[Report] = deque()
        self._lanes = {direction: _Lane(direction, self._start, self._report) for direction in ("offload", "onboard")}

    def submit(self, copy: Copy) -> None:
        self._unreported.add(copy.id)
        try:
            if not self._lanes:
                raise RuntimeError("the mover is closed")
            # Private arrays, so that what was checked is what gets copied.
            parts = tuple(map(_with_own_arrays, copy.parts))
            self._lanes[copy.direction].put(copy._replace(parts=parts), self._copier.fence())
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

    def _start(self, copy: Copy, after: object) -> IssuedCopy:
        copy = _checked_copy(copy, self._pools, self.arena)
        for part in copy.parts:
            slabs = np.concatenate((part.offsets, part.fallbacks)) // self.arena.slab_bytes
            self.arena.wait(np.bincount(slabs).nonzero()[0].tolist())
        return self._copier.start(copy, after)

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


class _Lane:
    """One thread starts copies and another waits for them, so the link does not idle between two.

    They start in order, except that background ones give way to the rest.
    """

    def __init__(
        self,
        name: str,
        start: Callable[[Copy, object], IssuedCopy],
        report: Callable[[int, IssuedCopy | Exception], None],
    ) -> None:
        self._start = start
        self._report = report
        # The pages that the core holds for copies bound the first queue. None ends a thread.
        self._waiting: PriorityQueue[tuple[bool, int, Copy | None, object]] = PriorityQueue()
        self._started: SimpleQueue[tuple[int, IssuedCopy] | None] = SimpleQueue()
        self._serials = count()
        self._room = threading.Semaphore(_STARTED_AT_ONCE)
        self._watcher = threading.Thread(target=self._watch, name=f"kvtide-{name}-watch", daemon=True)
        self._watcher.start()
        threading.Thread(target=self._issue, name=f"kvtide-{name}", daemon=True).start()

    def put(self, copy: Copy | None, after: object) -> None:
        self._waiting.put((copy is None or copy.background, next(self._serials), copy, after))

    def close(self) -> None:
        self.put(None, None)
        self._watcher.join()

    def _issue(self) -> None:
        while True:
            self._room.acquire()
            _, _, copy, after = self._waiting.get()
            if copy is None:
                self._started.put(None)
                return
            try:
                self._started.put((copy.id, self._start(copy, after)))
            except Exception as error:
                self._end(copy.id, error)

    def _watch(self) -> None:
        for copy_id, started in iter(self._started.get, None):
            outcome: IssuedCopy | Exception = started
            for event in started.events:  # all of them, even after a failure: a report promises bytes at rest
                try:
                    event.synchronize()
                except Exception as error:
                    outcome = error
            self._end(copy_id, outcome)

    def _end(self, copy_id: int, outcome: IssuedCopy | Exception) -> None:
        self._room.release()
        self._report(copy_id, outcome)


def _with_own_arrays(part: Part) -> Part:
    arrays = part.pages, part.offsets, part.fallbacks
    pages, offsets, fallbacks = (array.astype(np.int64, casting="same_kind") for array in arrays)
    return Part(part.group, pages, offsets, part.packed_bytes, fallbacks)


def check_pools(pools: Sequence[Tensor]) -> None:
    """Raise ValueError unless each pool is uint8 [pages, fragments, fragment_bytes], and all are on one device."""
    if len({pool.device for pool in pools}) != 1:
        raise ValueError(f"a mover needs pools on one device, not on {[str(pool.device) for pool in pools]}")
    for group, pool in enumerate(pools):
        if pool.dtype != torch.uint8 or pool.dim() != 3 or 0 in pool.shape[1:]:
            raise ValueError(f"pool {group} is {pool.dtype} {list(pool.shape)}, not uint8 [pages, fragments, bytes]")
        if pool.stride(2) != 1 and pool.shape[2] > 1:
            raise ValueError(f"the bytes of a fragment must be adjacent, but pool {group} has strides {pool.stride()}")


def _checked_copy(copy: Copy, pools: Sequence[Tensor], arena: PinnedArena) -> Copy:
    """Return the copy without its empty parts, and with each part in slot order. Raises ValueError if it is unsound.

    The copy itself uses raw addresses, and would write anywhere.
    """
    parts = (_checked_part(part, copy.direction == "offload", pools, arena) for part in copy.parts)
    return copy._replace(parts=tuple(part for part in parts if len(part.pages)))


def _checked_part(part: Part, offload: bool, pools: Sequence[Tensor], arena: PinnedArena) -> Part:
    group, pages, offsets, packed_bytes, fallbacks = part
    if not 0 <= group < len(pools):
        raise ValueError(f"there is no group {group} among {len(pools)}")
    if pages.ndim != 1 or pages.shape != offsets.shape:
        raise ValueError(f"group {group} has {pages.shape} pages for {offsets.shape} slots")
    if not len(pages):
        return part
    if fallbacks.shape != (pages.shape if offload and packed_bytes else (0,)):
        raise ValueError(f"group {group} has {fallbacks.shape} fallbacks: only a packed offload has them, one a page")
    pool_pages, fragments, fragment_bytes = pools[group].shape
    page_bytes = fragments * fragment_bytes
    ascending = np.sort(pages)
    if ascending[0] < 0 or ascending[-1] >= pool_pages:
        raise ValueError(f"pages {ascending[0]} to {ascending[-1]} are not all among group {group}'s {pool_pages}")
    if packed_bytes and not ((form := PackedFormat.of(page_bytes)) and form.size_bytes == packed_bytes):
        raise ValueError(f"a page of {page_bytes} bytes does not pack into {packed_bytes}")
    starts = np.concatenate((offsets, fallbacks))
    order = starts.argsort()
    starts, is_slot = starts[order], order < len(pages)
    if starts[0] < 0 or starts[-1] >= len(arena.bytes):
        raise ValueError(f"offsets {starts[0]} to {starts[-1]} are not all in {len(arena.bytes)} bytes of arena")
    lasts = starts + np.where(is_slot, (packed_bytes or page_bytes) - 1, page_bytes - 1)
    if np.count_nonzero(starts // arena.slab_bytes != lasts // arena.slab_bytes):
        raise ValueError(f"a slot of group {group} runs past the end of its slab of {arena.slab_bytes} bytes")
    if np.count_nonzero(lasts[:-1] >= starts[1:] if offload else ascending[:-1] == ascending[1:]):
        raise ValueError(f"the copy would write some of group {group}'s bytes twice")
    return part.select(order[is_slot])
