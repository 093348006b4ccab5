from itertools import count

import numpy as np
import pytest

from kvtide.core.host.slots import SlotManager
from kvtide.core.packing import RAW, PackedFormat, Packing, default_packing
from kvtide.core.pages.pool import Moved
from kvtide.core.protocol.host import Complete, PrepareLoad, PrepareStore, ReleaseSuspended
from kvtide.layout.groups import Group, Layout, State
from kvtide.sim.audit import audit_host
from kvtide.sim.seeded import run_seed

PAGE = 2 << 20
PACKED = PackedFormat.of(PAGE).size_bytes


class Tier:
    """A host tier with one rank, audited after each message."""

    def __init__(self, budget, page=PAGE, grown=True):
        packing = Packing({page: PackedFormat.of(page).size_bytes})
        self.sent, geometry = [], packing.geometry([page], budget)
        self.host = SlotManager(1, geometry, [page], 1, packing, lambda *sent: self.sent.append(sent))
        self.pool, self.budget, self.page, self.ids = self.host.pool, budget, page, count()
        self.host.join(0)
        if grown:
            self.host.committed(self.host.geometry.slabs)

    def send(self, message):
        self.sent.clear()
        self.host.handle(0, message)
        audit_host(self.host, self.budget)
        return self.sent[-1][1] if self.sent else None

    def keys(self, pages):
        return [next(self.ids).to_bytes(16) for _ in range(pages)]

    def reserve(self, keys, owner=None):
        return self.send(PrepareStore(next(self.ids), keys, np.full(len(keys), self.page), owner))

    def store(self, keys, owner=None):
        self.send(Complete((slots := self.reserve(keys, owner)).op, True))
        return slots


def test_a_store_holds_raw_room_until_it_is_done_and_then_only_the_slots_that_were_written():
    tier = Tier(1 << 30)
    slots = tier.reserve(keys := tier.keys(5), owner=7)
    assert tier.pool.usage().in_flight == 5 * (PAGE + PACKED)
    assert tier.host.clients[0].suspended_bytes == 5 * PAGE
    tier.send(Complete(slots.op, True, unpacked=(int(slots.offsets[1]),)))
    assert tier.pool.used_bytes == tier.host.clients[0].suspended_bytes == PAGE + 4 * PACKED
    found = tier.send(PrepareLoad(99, keys))
    assert found.sizes.tolist() == [PACKED, PAGE, PACKED, PACKED, PACKED]
    assert found.offsets.tolist() == [slots.offsets[0], slots.fallbacks[1], *slots.offsets[2:]]


@pytest.mark.parametrize("ending", ["fails", "is abandoned", "loses its rank"])
def test_a_store_that_does_not_finish_frees_both_slots(ending):
    tier = Tier(1 << 30)
    slots = tier.reserve(tier.keys(5), owner=7)
    if ending == "is abandoned":
        tier.send(ReleaseSuspended(7, []))
    tier.host.leave(0) if ending == "loses its rank" else tier.send(Complete(slots.op))
    assert tier.pool.used_bytes == 0


def test_a_sequence_is_charged_for_a_page_at_the_size_that_another_store_gave_it():
    tier = Tier(1 << 30)
    late = tier.reserve((keys := tier.keys(5))[:1], owner=7)
    tier.store(keys)
    tier.send(Complete(late.op, True))
    tier.store(keys[1:2], owner=7)
    assert tier.host.clients[0].suspended_bytes == 2 * PACKED


def test_a_small_store_stays_raw():
    tier = Tier(1 << 30)
    assert tier.store(tier.keys(3)).sizes.tolist() == [PAGE] * 3


@pytest.mark.parametrize("batch", [4, 1000])
def test_the_whole_grant_can_be_used_by_pages_that_never_pack(batch):
    tier = Tier(1 << 30)
    for _ in range(80):
        tier.store(tier.keys(9))
    left = tier.host.grant_bytes // PAGE
    while left:
        slots = tier.reserve(tier.keys(min(batch, left)), owner=7)
        assert slots.granted
        tier.send(Complete(slots.op, True, tuple(slots.offsets[slots.sizes < PAGE].tolist())))
        left -= len(slots.offsets)


def test_a_growing_tier_asks_for_the_slabs_of_both_slots():
    tier = Tier(1 << 40, grown=False)
    assert tier.reserve(tier.keys(20_000)) is None
    tier.host.committed(tier.host.wanted_slabs())
    assert set(tier.sent[-1][1].sizes.tolist()) == {PACKED}


@pytest.mark.parametrize("page", [196_608, 737_280, 2 << 20, 10 << 20, 32 << 20])
def test_a_churned_tier_holds_1_28_times_its_budget_and_seldom_moves_a_page(page):
    tier, rng = Tier(4096 * page, page), np.random.default_rng(0)
    stored, least = [], -(-(8 << 20) // page)
    while len(stored) < 12_000:
        tier.store(keys := tier.keys(int(rng.integers(least, 64))))
        stored += keys
        read = {stored[-at % len(stored)]: None for at in rng.integers(1, 6000, 8)}
        tier.send(Complete(tier.send(PrepareLoad(next(tier.ids), list(read))).op))
    assert np.count_nonzero(tier.pool.keyed) * page >= 1.28 * tier.budget
    assert (
        sum(len(effect.sources) for effect in tier.pool.take_effects() if isinstance(effect, Moved)) < len(stored) / 50
    )


def test_only_bf16_kv_on_cuda_is_packed_unasked():
    groups = (Group("full", (0, 1), 8, 128), Group("state", (2,), 0, 0, state=State(4096, 64, "fp32", "bf16")))
    layouts = {dtype: Layout(groups, 32, dtype, 1024, 100) for dtype in ("bf16", "fp16", "fp8", "q8_0")}
    assert list(default_packing(layouts["bf16"], "cuda:1").slot_bytes) == [layouts["bf16"].page_bytes[0]]
    assert default_packing(layouts.pop("bf16"), "cpu") == RAW
    assert all(default_packing(layout, "cuda") == RAW for layout in layouts.values())


def test_the_seeded_simulation_stores_and_loads_both_kinds_of_slot():
    wanted = ("packed_pages", "unpackable_pages", "onboard_bytes")
    assert any(all(counters[name] for name in wanted) for counters in map(run_seed, range(40)))
