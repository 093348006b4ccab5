import threading
from contextlib import closing
from queue import SimpleQueue

import pytest

from kvtide.memory.arena import Arena
from kvtide.memory.pinning import PinnedArena

SLAB = 4 * 4096


class SteppedRegistry:
    """Says what it is asked to register, as (slab, size, bytes committed by then), and waits to be let go on."""

    def __init__(self, arena):
        self.arena = arena
        self.asked = SimpleQueue()
        self.allowed = threading.Semaphore(0)
        self.pinned = set()

    def register(self, address, size_bytes):
        self.asked.put(((address - self.arena.bytes.ctypes.data) // SLAB, size_bytes, self.arena.committed_bytes()))
        self.allowed.acquire(timeout=60)
        self.pinned.add(address)
        return address + 1

    def unregister(self, address):
        self.pinned.remove(address)


def test_slabs_are_populated_and_then_registered_one_at_a_time_in_the_background():
    with closing(Arena.create(SLAB, 5)) as arena:
        registry = SteppedRegistry(arena)
        with closing(PinnedArena(arena, registry)) as pinned:
            pinned.grow(3)
            pinned.grow(1)
            for slab in range(3):
                assert registry.asked.get(timeout=60) == (slab, SLAB, (slab + 1) * SLAB)
                registry.allowed.release()
            pinned.wait(range(3))
            assert pinned.device_addresses[2] == arena.slab(2).ctypes.data + 1
        assert arena.committed_bytes() == 3 * SLAB
        assert registry.pinned == set()


def test_a_slab_that_a_copy_needs_is_pinned_once_even_before_it_is_announced():
    with closing(Arena.create(SLAB, 3)) as arena:
        registry = SteppedRegistry(arena)
        registry.allowed.release(9)
        with closing(PinnedArena(arena, registry)) as pinned:
            pinned.wait([1])
            pinned.grow(99)
            assert [registry.asked.get(timeout=60)[0] for _ in range(3)] == [1, 0, 2]


def test_shrinking_waits_for_the_slab_being_pinned_and_growing_pins_it_again():
    with closing(Arena.create(SLAB, 5)) as arena:
        registry = SteppedRegistry(arena)
        with closing(PinnedArena(arena, registry)) as pinned:
            pinned.grow(5)
            registry.allowed.release(2)
            assert [registry.asked.get(timeout=60)[0] for _ in range(3)] == [0, 1, 2]
            shrinking = threading.Thread(target=pinned.shrink, args=[1])
            shrinking.start()
            shrinking.join(0.2)
            assert shrinking.is_alive()
            registry.allowed.release(9)
            shrinking.join()
            assert registry.pinned == {arena.bytes.ctypes.data}
            pinned.grow(2)
            assert registry.asked.get(timeout=60)[0] == 1


def test_a_huge_slab_is_registered_in_ranges_and_all_are_let_go_if_one_fails(monkeypatch):
    monkeypatch.setattr(PinnedArena, "range_bytes", 3 * 4096)
    with closing(Arena.create(SLAB, 2)) as arena:
        registry, start = SteppedRegistry(arena), arena.bytes.ctypes.data
        registry.allowed.release(9)
        register = registry.register
        registry.register = lambda address, size: 1 / 0 if address > start + SLAB else register(address, size)
        with closing(PinnedArena(arena, registry)) as pinned:
            with pytest.raises(OSError, match=r"slabs \[1\]"):
                pinned.wait([0, 1])
            assert [registry.asked.get()[:2] for _ in range(3)] == [(0, 3 * 4096), (0, 4096), (1, 3 * 4096)]
            assert registry.pinned == {start, start + 3 * 4096}
        assert registry.pinned == set()
