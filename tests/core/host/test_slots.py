import numpy as np
import pytest

from kvtide.core.host.slots import SlotManager
from kvtide.core.pages.slabs import Geometry, arena_geometry
from kvtide.core.protocol.host import Complete, PrepareLoad, PrepareStore, ReleaseSuspended, Slots
from kvtide.sim.audit import audit_host

PAGE = 4096


class Node:
    """Two ranks on a tier of eight pages."""

    def __init__(self, committed=8):
        self.sent, self.ops = [], 0
        self.tier = SlotManager(1, Geometry(PAGE, 8), [PAGE], ranks=2, send=lambda *sent: self.sent.append(sent))
        self.tier.committed(committed)
        self.tier.join(0)
        self.tier.join(1)

    def send(self, rank, message):
        self.sent.clear()
        self.tier.handle(rank, message)
        audit_host(self.tier, 8 * PAGE)
        return next((answer for _, answer in self.sent if isinstance(answer, Slots)), None)

    def reserve(self, rank, names, owner=None):
        self.ops += 1
        return self.send(
            rank, PrepareStore(self.ops, [name.encode() for name in names], np.full(len(names), PAGE), owner)
        )

    def store(self, rank, names, owner=None):
        if (slots := self.reserve(rank, names, owner)).granted:
            self.send(rank, Complete(slots.op, written=True))
        return slots

    def borrowed_bytes(self):
        return sum(max(0, client.suspended_bytes - self.tier.grant_bytes) for client in self.tier.clients.values())

    def has(self, names):
        found = self.send(0, PrepareLoad(0, [name.encode() for name in names]))
        self.send(0, Complete(0))
        return "".join(names[index] for index in found.indices)


def test_only_what_the_tier_lacks_is_written():
    node = Node()
    node.store(0, "abc")
    assert node.store(1, "bcd").indices.tolist() == [2]
    assert node.tier.pool.used_bytes == 4 * PAGE


def test_two_ranks_that_write_the_same_block_at_once_leave_one_copy():
    node = Node()
    asks = [node.reserve(rank, "a", owner=7).op for rank in (0, 1)]
    for rank, op in enumerate(asks):
        node.send(rank, Complete(op, written=True))
    assert node.tier.pool.usage()[1:4] == (0, PAGE, 0)


def test_room_is_found_before_anything_is_stored():
    node = Node()
    node.store(0, "abc")
    assert not node.reserve(0, "123456789").granted
    assert node.has("abc") == "abc"


def test_a_block_is_found_only_once_it_is_written():
    node = Node()
    op = node.reserve(0, "a").op
    assert node.has("a") == ""
    node.send(0, Complete(op, written=False))
    assert (node.has("a"), node.tier.pool.used_bytes) == ("", 0)


def test_a_rank_borrows_what_is_idle_and_gives_back_its_latest_when_the_owner_needs_it():
    node = Node()
    node.store(1, "xy")
    assert node.store(0, "abcd", owner=1).granted and node.store(0, "efgh", owner=2).granted
    assert node.borrowed_bytes() == 4 * PAGE
    assert not node.store(1, "z").granted  # a cached block takes nothing from a suspended sequence
    assert node.store(1, "1234", owner=3).granted
    assert (node.has("abcdefghxy1234"), node.borrowed_bytes()) == ("abcd1234", 0)
    assert not node.store(0, "i", owner=4).granted


def test_a_grant_waits_for_copies_in_flight_rather_than_being_refused():
    node = Node()
    spill = node.reserve(1, "12345678")
    assert node.reserve(0, "ab", owner=1) is None
    assert node.send(1, Complete(spill.op, written=True)).granted


def test_the_arena_grows_ahead_of_need_and_before_anything_is_evicted():
    node = Node(committed=2)
    node.store(0, "ab")
    assert 2 < node.tier.wanted_slabs() < 8
    assert node.reserve(0, "c") is None
    node.tier.committed(3)
    assert node.sent[-1][1].granted
    assert node.has("ab") == "ab"


def test_grants_fall_when_the_node_cannot_spare_the_rest_of_the_budget():
    node = Node(committed=2)
    assert node.reserve(0, "abc", owner=1) is None
    node.tier.limit(2)
    assert (node.tier.grant_bytes, node.sent[-1][1].granted) == (PAGE, False)


def test_a_rank_that_exits_mid_copy_returns_all_that_it_held():
    node = Node()
    node.store(0, "ab", owner=1)
    node.reserve(0, "cd", owner=1)
    node.send(0, PrepareLoad(99, [b"a"]))
    node.tier.leave(0)
    assert node.tier.pool.usage()[1:4] == (2 * PAGE, 0, 0)


def test_a_sequence_that_ends_mid_copy_holds_nothing_afterwards():
    node = Node()
    op = node.reserve(0, "ab", owner=1).op
    node.send(0, ReleaseSuspended(1, []))
    node.send(0, Complete(op, written=True))
    assert node.tier.pool.usage()[1:4] == (2 * PAGE, 0, 0)


@pytest.mark.parametrize("budget_bytes", [0, 5000, 10**8 + 1, 400 << 30])
def test_the_arena_is_never_rounded_up_and_wastes_little(budget_bytes):
    page_bytes = 61 * 576 * 32
    geometry = arena_geometry([page_bytes], budget_bytes)
    assert (
        0.98 * budget_bytes - page_bytes <= geometry.capacity_bytes([page_bytes]) <= geometry.size_bytes <= budget_bytes
    )
    assert geometry.slab_bytes <= 64 << 20


def test_a_store_that_only_another_stands_in_the_way_of_waits_for_it_and_the_cache_stays():
    def reserve(op, size, count):
        keys = [np.random.default_rng([op, page]).bytes(32) for page in range(count)]
        host.handle(0, PrepareStore(op, keys, np.full(count, size), None))
        return keys

    answers = []
    host = SlotManager(1, Geometry(64, 8), [8, 16], 1, send=lambda *sent: answers.append(sent))
    host.join(0)
    host.committed(8)
    keys = reserve(1, 8, 64)
    host.handle(0, Complete(1, True))
    offsets = host.pool.offsets[host.pool.find(keys)]
    host.handle(0, ReleaseSuspended(0, [key for key, offset in zip(keys, offsets, strict=True) if offset % 64 == 0]))
    reserve(2, 8, 8)  # into one slot of each slab
    answers.clear()
    reserve(3, 16, 4)
    assert not answers
    host.handle(0, Complete(2, True))
    assert [(slots.op, slots.granted) for _, slots in answers] == [(3, True)]
    assert host.pool.cached_bytes == 7 * 64
