"""Makes an arena's slabs ready for one process's copies, in the background."""

import logging
import threading
import time
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from kvtide.core.pages.slabs import HOST_SLAB_BYTES
from kvtide.memory.arena import Arena

log = logging.getLogger(__name__)

# Registering holds a lock that every CUDA call needs. Without a pause this thread would take it again first.
_PAUSE_S = 0.002


class Registry(Protocol):
    """A driver that must be told about the host memory that its device copies to."""

    def register(self, address: int, size_bytes: int) -> int:
        """Pin a range, and return the address at which kernels see it."""

    def unregister(self, address: int) -> None: ...


class PinnedArena:
    """An arena whose slabs one thread maps, and registers if there is a registry, one at a time.

    A slab is tried once. After that it is either ready or failed, until `shrink` or `close`. One that must hold huge
    pages is registered in several ranges, so that no call holds up the process for longer than usual.
    """

    range_bytes = HOST_SLAB_BYTES

    def __init__(self, arena: Arena, registry: Registry | None) -> None:
        self.bytes = arena.bytes  # keeps the mapping alive until `close`, even if the arena is closed first
        self.address = self.bytes.ctypes.data
        self.slab_bytes = arena.slab_bytes
        # Of each registered slab, or 0 if kernels do not see its ranges end to end.
        self.device_addresses = np.zeros(arena.slabs, np.int64)
        self.ready_bytes = 0  # every slab below this offset is ready, so a copy there need not call `wait`
        self._arena = arena
        self._registry = registry
        self._changed = threading.Condition()
        self._ready: dict[int, bool] = {}  # the slabs that have been tried
        self._needed: set[int] = set()  # untried slabs that a copy waits for
        self._ahead = range(0)  # slabs to pin ahead of need
        self._pinning = -1  # the slab that the thread is pinning ahead of need
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="kvtide-pin", daemon=True)
        self._thread.start()

    def grow(self, slabs: int) -> None:
        """Start on the first `slabs` slabs, and return at once."""
        with self._changed:
            self._ahead = range(self._ahead.start, max(self._ahead.stop, min(slabs, self._arena.slabs)))
            self._changed.notify_all()

    def shrink(self, slabs: int) -> None:
        """Let go of all but the first `slabs` slabs, which no copy may be using. Raises if one stays pinned."""
        with self._changed:
            self._ahead = range(min(self._ahead.start, slabs), min(self._ahead.stop, slabs))
            self._changed.wait_for(lambda: self._pinning < slabs)
            pinned = [slab for slab in list(self._ready) if slab >= slabs and self._ready.pop(slab)]
            self.ready_bytes = min(self.ready_bytes, slabs * self.slab_bytes)
        for slab in pinned:
            self._unregister(self._ranges(slab))

    def wait(self, slabs: Iterable[int]) -> None:
        """Block until these slabs are ready, or raise OSError. They go first, whether or not `grow` has named them."""
        wanted = set(slabs)
        with self._changed:
            if untried := {slab for slab in wanted if slab not in self._ready}:
                self._needed |= untried
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._closing or untried.isdisjoint(self._needed))
            if failed := sorted(slab for slab in wanted if not self._ready.get(slab)):
                raise OSError(f"slabs {failed} could not be pinned")

    def close(self) -> None:
        """Unregister every slab and let go of the mapping. No copy may be under way."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        self.ready_bytes = 0
        pinned, self._ready = [slab for slab, ready in self._ready.items() if ready], {}
        for slab in pinned:
            try:
                self._unregister(self._ranges(slab))
            except Exception as error:
                log.error("cannot unpin slab %d: %s", slab, error)
        self.bytes = np.empty(0, np.uint8)

    def _run(self) -> None:
        while (slab := self._next()) is not None:
            ready = self._pin(slab)
            with self._changed:
                self._ready[slab], self._pinning = ready, -1
                while self._ready.get(self.ready_bytes // self.slab_bytes):
                    self.ready_bytes += self.slab_bytes
                self._needed.discard(slab)
                self._changed.notify_all()
            time.sleep(_PAUSE_S)

    def _next(self) -> int | None:
        with self._changed:
            while not self._closing:
                if self._needed:
                    return min(self._needed)
                while self._ahead:
                    slab, self._ahead = self._ahead[0], self._ahead[1:]
                    if slab not in self._ready:
                        self._pinning = slab
                        return slab
                self._changed.wait()
            return None

    def _pin(self, slab: int) -> bool:
        try:
            # Populate first, or the driver takes the page faults itself, with its lock held.
            self._arena.commit(slab)
            if self._registry is not None:
                self.device_addresses[slab] = self._register(self._registry, self._ranges(slab))
        except Exception as error:
            log.error("cannot pin slab %d (%d bytes), so copies that touch it fail: %s", slab, self.slab_bytes, error)
            return False
        return True

    def _register(self, registry: Registry, ranges: range) -> int:
        """Register all of a slab's ranges, or none. Returns its entry in `device_addresses`."""
        shifts: list[int] = []
        try:
            for start in ranges:
                if shifts:
                    time.sleep(_PAUSE_S)
                shifts.append(registry.register(start, min(ranges.step, ranges.stop - start)) - start)
        except Exception:
            self._unregister(ranges[: len(shifts)])
            raise
        return ranges.start + shifts[0] if len(set(shifts)) == 1 else 0

    def _unregister(self, ranges: range) -> None:
        if self._registry is not None:
            for start in ranges:
                self._registry.unregister(start)

    def _ranges(self, slab: int) -> range:
        start = self.address + slab * self.slab_bytes
        return range(start, start + self.slab_bytes, self.range_bytes)
