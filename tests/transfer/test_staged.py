"""The GPU path's ordering and faults, with the real staging and kernels on a lazy device."""

import threading

import pytest
import torch

from kvtide.core.protocol.copy import Copy
from kvtide.memory.pinning import PinnedArena
from kvtide.transfer import staged
from transfer.lazy_device import LazyEvent, LazyStream
from transfer.rig import GPU, LAZY, PAGES, SLAB, SLABS, part

both_directions = pytest.mark.parametrize("direction", ["offload", "onboard"])
with_and_without_the_fence = pytest.mark.parametrize("fenced", [True, False], ids=["fenced", "fence removed"])


def compute_late(rig, job):
    """Issue `job` as compute that will not have run by the time an unfenced copy has. Returns a wait for it."""
    if rig.pools[0].is_cuda:
        job()  # loading a kernel for the first time may synchronize the device
        rig.pools[0].copy_(rig.want_pools[0])
        assert rig.run("offload", part([0], [SLAB - 4096])) and rig.run("onboard", part([0], [SLAB - 4096]))
        torch.cuda._sleep(2_000_000_000)
        job()
        return torch.cuda.synchronize
    rig.device.compute.launch(job)
    return rig.device.compute.synchronize


def remove_fence(rig):
    idle = rig.device.stream()
    rig.device.fence = idle.record


@pytest.mark.parametrize("kind", LAZY + GPU)
@with_and_without_the_fence
def test_offload_waits_for_compute_to_finish_writing_the_page(make_rig, kind, fenced):
    rig = make_rig(kind)
    if not fenced:
        remove_fence(rig)
    finish = compute_late(rig, lambda: rig.pools[0][3].fill_(42))
    rig.want_pools[0][3] = 42
    assert rig.run("offload", part([3], [0]))
    finish()
    assert rig.matches() == fenced


@pytest.mark.parametrize("kind", LAZY + GPU)
@with_and_without_the_fence
def test_onboard_waits_for_compute_to_finish_reading_the_page(make_rig, kind, fenced):
    rig = make_rig(kind)
    if not fenced:
        remove_fence(rig)
    before, read = rig.want_pools[0][3].clone(), torch.empty_like(rig.pools[0][3])
    finish = compute_late(rig, lambda: read.copy_(rig.pools[0][3]))
    assert rig.run("onboard", part([3], [0]))
    finish()
    assert rig.matches()
    assert torch.equal(read.cpu(), before) == fenced


@both_directions
@pytest.mark.parametrize("eagerness", [0, 0.5, 1])
def test_a_piece_of_the_ring_is_refilled_only_once_it_is_emptied(make_rig, direction, eagerness):
    rig = make_rig("staged", [(2, 4096)], eagerness=eagerness)
    assert rig.run(direction, part([4, 1, 7], [0, SLAB, 2 * SLAB]))
    assert rig.matches()


@both_directions
def test_neighbouring_slots_travel_together_but_never_across_two_slabs(make_rig, direction):
    rig = make_rig("staged", [(2, 256)])
    assert rig.run(direction, part(range(6), [SLAB + 512, SLAB - 1024, 0, SLAB, SLAB - 512, SLAB + 1024]))
    assert rig.device.batches == [[512, 1024, 1536]]
    assert rig.matches()


@pytest.mark.parametrize("kind", LAZY + GPU)
def test_pages_cross_the_ranges_in_which_a_huge_slab_is_pinned(make_rig, monkeypatch, kind):
    monkeypatch.setattr(PinnedArena, "range_bytes", 3 * 4096)
    rig = make_rig(kind, [(2, 7008)])
    assert rig.run("offload", part([4, 1, 7], [0, 14016, SLAB + 11200]))
    assert rig.run("onboard", part([0, 2], [2 * SLAB + 16, 4 * SLAB - 14016]))
    assert rig.matches()


@both_directions
@pytest.mark.parametrize("kind", LAZY)
def test_a_copy_of_more_pages_than_a_launch_takes_is_cut_up(make_rig, monkeypatch, kind, direction):
    monkeypatch.setattr(staged, "_MOST_PAGES", 4)
    rig = make_rig(kind, [(2, 48)])
    assert rig.run(direction, part(range(PAGES - 1), range(0, (PAGES - 1) * 192, 192)))
    assert rig.matches()


def test_slots_that_kernels_do_not_see_end_to_end_go_through_the_ring(make_rig, monkeypatch):
    monkeypatch.setattr(PinnedArena, "range_bytes", 4096)
    rig = make_rig("direct")
    register = rig.device.register
    rig.device.register = lambda address, size: 2 * register(address, size)
    assert rig.run("offload", part([0], [4000]))
    assert rig.device.batches == [[96, 1632]] and rig.matches()


def test_short_runs_skip_the_ring(make_rig):
    rig = make_rig("direct")
    assert rig.run("offload", part([0, 1], [0, SLAB]))
    assert rig.device.batches == []


@both_directions
@pytest.mark.parametrize("refused", [0, 1, 3])
def test_a_copy_that_fails_midway_is_at_rest_when_reported(make_rig, monkeypatch, direction, refused):
    rig, copy = make_rig("staged", [(2, 4096)], eagerness=0), LazyStream.copy
    both = part([4, 1], [0, SLAB])

    def refuse(stream, *batch):
        if len(rig.device.batches) == refused:
            raise RuntimeError("refused")
        copy(stream, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(LazyStream, "copy", refuse)
        assert not rig.run(direction, both)
    assert not any(stream.work for stream in rig.device.streams)
    assert rig.run(direction, both)
    assert rig.matches()


def test_an_error_that_the_device_raises_later_fails_the_copy(make_rig, monkeypatch):
    rig = make_rig("staged")
    monkeypatch.setattr(LazyEvent, "synchronize", lambda _: 1 / 0)
    assert not rig.run("onboard", part([0], [0]))


def test_a_fence_that_cannot_be_recorded_fails_the_copy(make_rig):
    rig = make_rig("staged")
    rig.device.fence = lambda: 1 / 0
    assert not rig.run("onboard", part([0], [0]))
    assert rig.matches()


@pytest.mark.parametrize("kind", LAZY)
def test_a_copy_waits_for_its_slab_off_the_calling_thread(make_rig, kind):
    rig, gate = make_rig(kind), threading.Event()
    assert rig.run("onboard", part([0], [0]))
    register = rig.device.register
    rig.device.register = lambda *args: gate.wait(60) and register(*args)
    waiting = Copy(1, "offload", (part([1], [2 * SLAB]),))
    rig.mover.submit(waiting)
    rig.expect(waiting)
    waiting.parts[0].pages[0] = PAGES  # the caller's arrays are its own again
    assert rig.run("onboard", part([2], [4096]))
    assert rig.mover.busy(1)
    gate.set()
    assert rig.reports(1) == {1: True}
    assert rig.matches()


@pytest.mark.parametrize("kind", LAZY)
def test_a_failed_pin_fails_only_the_copies_that_touch_its_slab(make_rig, kind, caplog):
    rig = make_rig(kind)
    register, bad = rig.device.register, rig.arena.slab(1).ctypes.data
    rig.device.register = lambda address, size: 1 / 0 if address == bad else register(address, size)
    rig.mover.grow(SLABS)
    assert not rig.run("offload", part([0, 1], [0, SLAB]))
    assert rig.run("offload", part([0, 1], [0, 2 * SLAB]))
    assert rig.matches()
    assert "cannot pin slab 1" in caplog.text
    rig.mover.close()
    assert rig.device.pinned == {}


@both_directions
def test_a_lone_copy_starts_on_the_callers_thread_and_a_background_one_does_not(make_rig, monkeypatch, direction):
    rig, copy, threads = make_rig("staged", [(2, 4096)]), LazyStream.copy, []
    two_pieces = part([4], [0])
    assert rig.run(direction, two_pieces)  # this pins its slab
    monkeypatch.setattr(LazyStream, "copy", lambda *batch: threads.append(threading.current_thread()) or copy(*batch))
    assert rig.run(direction, two_pieces) and rig.matches()
    assert [thread is threading.current_thread() for thread in threads] == [True, False]
    threads.clear()
    rig.mover.submit(Copy(1, direction, (two_pieces,), background=True))
    assert rig.reports(1) == {1: True}
    assert threads and threading.current_thread() not in threads
