"""What every mover does, on any device."""

import threading

import numpy as np
import pytest
import torch

from kvtide.core.protocol.copy import Copy, Part, Report
from kvtide.errors import InputError
from kvtide.memory.arena import Arena
from kvtide.transfer import cpu
from kvtide.transfer.open import open_mover
from transfer.rig import KINDS, PAGES, SLAB, SLABS, part

every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
@pytest.mark.parametrize(
    ("shape", "form", "slot_lead"),
    [
        ((5, 576), {}, 0),
        ((1, 4096), {"by_layer": False}, 0),
        ((3, 3088), {"gap": 48}, 0),
        ((7, 100), {"by_layer": False, "gap": 4}, 0),
        ((2, 1001), {}, 0),
        ((3, 1), {}, 0),
        ((2, 512), {"lead": 2}, 0),
        ((2, 512), {}, 3),
    ],
)
def test_a_copy_moves_its_own_bytes_and_no_others(make_rig, kind, shape, form, slot_lead):
    rig, rng, size = make_rig(kind, [shape], **form), np.random.default_rng(0), shape[0] * shape[1]
    slots = [s * SLAB + at for s in range(SLABS) for at in range(slot_lead, SLAB - size + 1, size)[:4]]
    for direction in ("offload", "onboard"):
        assert rig.run(direction, part(rng.permutation(PAGES)[:7], rng.permutation(slots)[:7]))
        assert rig.matches()


@every_kind
def test_copies_of_several_groups_run_in_both_directions_at_once(make_rig, kind):
    rig = make_rig(kind, [(3, 1024), (1, 5000)])
    copies = [
        Copy(n, "offload" if n % 2 else "onboard", (part([n], [n * 8192]), part([n], [n * 8192 + 3072], group=1)))
        for n in range(PAGES)
    ]
    for copy in copies:
        rig.mover.submit(copy)
        rig.expect(copy)
    assert rig.reports(PAGES) == dict.fromkeys(range(PAGES), True)
    assert rig.matches()


@every_kind
def test_one_slot_can_fill_two_pages_and_a_part_can_be_empty(make_rig, kind):
    rig = make_rig(kind)
    assert rig.run("onboard", part([], []), part([1, 5], [SLAB, SLAB]))
    assert rig.run("offload")
    assert rig.matches()


@every_kind
@pytest.mark.parametrize("direction", ["offload", "onboard"])
def test_one_bad_block_fails_the_whole_copy_and_moves_nothing(make_rig, kind, direction):
    rig = make_rig(kind)
    for bad in (
        part([1, PAGES], [4096, 8192]),
        part([1, -1], [4096, 8192]),
        part([1, 2], [4096, -4096]),
        part([1, 2], [4096, SLAB * SLABS]),
        part([1, 2], [4096, 2**63 - 1]),
        part([1, 2], [4096, SLAB - 16]),
        part([1, 1], [4096, 4112]),
        part([1, 2], [4096]),
        part([1], [4096], group=1),
        part([1], [4096], group=-1),
        Part(0, np.array([1.5]), np.array([4096])),
    ):
        assert not rig.run(direction, part([0], [0]), bad), bad
        assert rig.matches(), bad
    assert rig.run(direction, part([PAGES - 1], [SLAB * SLABS - 3 * 576]))
    assert rig.matches()


@every_kind
def test_a_copy_is_busy_until_its_one_report_is_taken(make_rig, kind):
    rig = make_rig(kind)
    rig.mover.submit(Copy(7, "offload", (part([0], [0]),)))
    assert rig.woken.acquire(timeout=60)
    assert rig.mover.busy(7)
    assert rig.mover.poll() == [Report(7, True)]
    assert not rig.mover.busy(7)
    assert rig.mover.poll() == []


@every_kind
def test_close_finishes_what_is_pending_and_fails_what_comes_later(make_rig, kind):
    rig = make_rig(kind)
    for n in range(SLABS):
        copy = Copy(n, "offload", (part([n], [n * SLAB]),))
        rig.mover.submit(copy)
        rig.expect(copy)
    rig.mover.close()
    assert sorted(rig.mover.poll()) == [Report(n, True) for n in range(SLABS)]
    rig.mover.submit(Copy(9, "offload", (part([9], [0]),)))
    assert rig.mover.poll() == [Report(9, False)]
    assert rig.matches()


def test_a_failing_wake_up_loses_no_report():
    arena = Arena.create(SLAB, 1)
    mover = open_mover([torch.ones(2, 1, 64, dtype=torch.uint8)], arena, lambda: 1 / 0)
    for n in range(2):
        mover.submit(Copy(n, "offload", (part([n], [64 * n]),)))
    mover.close()
    arena.close()
    assert mover.poll() == [Report(0, True), Report(1, True)]


@pytest.mark.parametrize(
    ("pools", "error"),
    [
        ([], ValueError),
        ([torch.zeros(2, 1, 8)], ValueError),
        ([torch.zeros(2, 8, dtype=torch.uint8)], ValueError),
        ([torch.zeros(2, 4, 8, dtype=torch.uint8).transpose(1, 2)], ValueError),
        ([torch.zeros(2, 1, 8, dtype=torch.uint8, device="meta")], InputError),
    ],
)
def test_a_pool_of_the_wrong_form_is_refused(pools, error):
    arena = Arena.create(SLAB, 0)
    with pytest.raises(error):
        open_mover(pools, arena, lambda: None)
    arena.close()


def test_a_cpu_copy_of_large_pages_is_shared_by_two_threads(make_rig, monkeypatch):
    monkeypatch.setattr(cpu, "_SHARED_BYTES", 1)
    monkeypatch.setattr(cpu, "_SMALL_PAGE_BYTES", 1)
    rig = make_rig("cpu")
    assert rig.run("offload", part([7, 2, 5], [0, SLAB, 4096])) and rig.run("onboard", part([1], [2 * SLAB]))
    assert rig.matches()


def test_a_suspension_and_an_onboard_pass_the_background_offloads_that_wait(make_rig, monkeypatch):
    rig, start, order = make_rig("cpu"), cpu.CpuCopier.start, []
    entered, gate = threading.Event(), threading.Event()

    def held_up(copier, copy, after):
        if copy.id == 0:
            entered.set()
            gate.wait(60)
        order.append(copy.id)
        return start(copier, copy, after)

    monkeypatch.setattr(cpu.CpuCopier, "start", held_up)
    for n in range(4):
        rig.mover.submit(Copy(n, "offload", (part([n], [n * SLAB]),), background=n < 3))
        assert entered.wait(60)
    rig.mover.submit(Copy(9, "onboard", (part([9], [4096]),)))
    assert rig.reports(1) == {9: True}
    gate.set()
    rig.reports(4)
    assert order == [9, 0, 3, 1, 2]
