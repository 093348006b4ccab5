import numpy as np
import pytest

from kvtide.core.pages.pool import ABSENT, Freed, PagePool, Shortfall
from kvtide.core.pages.uniform_pool import UniformPool
from kvtide.memory.moves import apply_moves
from kvtide.sim.audit import audit_pool

SLAB = 24


class Tier:
    """A pool over real bytes. Each page is filled with its id, and freed bytes are wiped."""

    def __init__(self, slabs, reserve_bytes=0, kind=PagePool):
        self.pool = kind(SLAB)
        self.pool.grow(slabs, slabs * SLAB - reserve_bytes)
        self.memory = np.zeros(slabs * SLAB, np.uint8)
        self.held, self.flying, self.keys = [], [], 0

    def claim(self, size, count):
        claimed = self.pool.claim({size: count}, evict=True)
        self.settle()
        pages = [] if isinstance(claimed, Shortfall) else claimed[size].tolist()
        for page in pages:
            self.bytes_of(page)[:] = page
        self.held += pages
        return pages

    def release(self, page, cached=False):
        if cached and not self.pool.keyed[page]:
            self.keys += 1
            self.pool.publish([b"%d" % self.keys], np.array([page]))
        self.pool.release(np.array([page]))
        self.held.remove(page)

    def fly(self, page):
        self.pool.begin_copy(np.array([page]))
        self.flying.append(page)

    def land(self):
        self.pool.end_copy(np.array([self.flying.pop()]))

    def bytes_of(self, page):
        return self.memory[self.pool.offsets[page] :][: self.pool.sizes[page]]

    def settle(self):
        for effect in self.pool.take_effects():
            apply_moves(self.memory, [effect])
            if isinstance(effect, Freed):
                self.memory[effect.offsets[:, None] + np.arange(effect.size)] = 0

    def check(self):
        self.settle()
        audit_pool(self.pool, [np.array(self.held, np.int64)], [np.array(self.flying, np.int64)])
        assert all((self.bytes_of(page) == page).all() for page in np.flatnonzero(self.pool.sizes))


def test_shrinking_moves_pages_down_and_evicts_only_the_coldest():
    tier = Tier(4)
    pages = tier.claim(12, 8)
    for page in pages[:7]:
        tier.release(page, cached=True)
    assert tier.pool.shrink(2) == 2
    tier.check()
    assert (tier.pool.find([b"%d" % key for key in range(1, 8)]) != ABSENT).tolist() == [False] * 4 + [True] * 3
    assert tier.pool.usage() == (0, 36, 12, 0, 48)


def test_shrinking_stops_where_held_pages_need_the_room():
    tier = Tier(6)
    tier.claim(12, 3), tier.claim(8, 1)
    assert tier.pool.shrink(0) == 3
    tier.check()


def test_shrinking_stops_at_a_page_in_flight_and_goes_on_once_it_has_landed():
    tier = Tier(6)
    *low, high = tier.claim(24, 5)
    for page in low:
        tier.release(page)
    tier.fly(high)
    assert tier.pool.shrink(1) == 5
    tier.land()
    assert tier.pool.shrink(1) == 1
    tier.check()


@pytest.mark.parametrize("seed", range(30))
def test_pages_keep_their_bytes_through_claims_shrinks_and_growth(seed):
    kind, sizes = (PagePool, [4, 7, 12]) if seed < 20 else (UniformPool, [SLAB])
    random, reserve_bytes = np.random.default_rng(seed), seed % 2 * 2 * SLAB
    tier, shrunk = Tier(16, reserve_bytes, kind), 0
    pool = tier.pool
    for act in random.integers(12, size=250):
        places = pool.offsets[tier.flying]
        if act < 3:
            tier.claim(int(random.choice(sizes)), int(random.integers(1, 5)))
        elif act < 8 and tier.held:
            tier.release(int(random.choice(tier.held)), cached=act < 6)
        elif act == 8 and tier.held and random.random() < 0.5:
            tier.fly(int(random.choice(tier.held)))
        elif act == 9 and tier.flying:
            tier.land()
        elif act == 10:
            before, wanted = pool.slabs.count, int(random.integers(16))
            assert min(before, wanted) <= pool.shrink(wanted) == pool.slabs.count
            assert pool.total_bytes == pool.slabs.count * SLAB - reserve_bytes
            shrunk += before - pool.slabs.count
        elif act == 11:
            pool.grow(16, 16 * SLAB - reserve_bytes)
        assert all(a == b for a, b in zip(places, pool.offsets[tier.flying], strict=False))
        tier.check()
    assert shrunk


def test_a_claim_that_only_copies_stand_in_the_way_of_evicts_no_more_than_its_size():
    pool = PagePool(64)
    pool.grow(8, 8 * 64)
    pages = pool.claim({8: 64}, evict=False)[8]
    pool.publish([np.random.default_rng(page).bytes(32) for page in range(64)], pages)
    pool.begin_copy(one_in_each_slab := pages[pool.offsets[pages] % 64 == 0])
    pool.release(pages)
    assert isinstance(pool.claim({16: 4}, evict=True), Shortfall)
    assert pool.free_bytes == 64
    pool.end_copy(one_in_each_slab)
    assert len(pool.claim({16: 4}, evict=True)[16]) == 4


def test_a_pool_evicts_the_pages_that_its_evictor_chooses():
    class NewestFirst:
        def __init__(self):
            self.cached = []

        def add(self, pages, order):
            self.cached += pages.tolist()

        def remove(self, pages):
            self.cached = [page for page in self.cached if page not in pages]

        def pop(self, count):
            return np.array([self.cached.pop()])

    tier = Tier(2)
    tier.pool.set_eviction(NewestFirst())
    pages = tier.claim(12, 4)
    for page in pages:
        tier.release(page, cached=True)
    tier.pool.hold(np.array(pages[3:]))
    tier.held.append(pages[3])
    tier.claim(12, 2)
    tier.check()
    assert (tier.pool.find([b"%d" % key for key in range(1, 5)]) != ABSENT).tolist() == [True, False, False, True]
