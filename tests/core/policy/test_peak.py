import itertools

import numpy as np
import pytest

from kvtide.core.pages.footprint import Footprint
from kvtide.core.policy.output_lengths import OutputLengths
from kvtide.core.policy.peak import GrowthPlan, peak_bytes, safe_to_grow
from kvtide.sim.scenarios import random_layout


@pytest.mark.parametrize("seed", range(60))
def test_the_projected_peak_bounds_every_step_to_within_a_block_a_sequence(seed):
    random = np.random.default_rng(seed)
    footprint, count = Footprint(random_layout(random)), random.integers(1, 9)
    now, steps = random.integers(1, 60, (2, count))
    stepped = max(footprint.bytes_for(footprint.blocks((now + step)[steps >= step])).sum() for step in range(60))
    peak = peak_bytes(footprint, GrowthPlan(now, now + steps, steps, 0 * now))
    assert stepped <= peak < stepped + count * footprint.layout.block_bytes


@pytest.mark.parametrize("seed", range(60))
def test_growth_that_is_allowed_leaves_an_order_in_which_all_finish(seed):
    def is_safe(needs, owned, room):
        orders = map(list, itertools.permutations(range(len(needs))))
        return any((needs[order] <= room + owned[order].cumsum() - owned[order]).all() for order in orders)

    random = np.random.default_rng(seed)
    needs, owned = random.integers(1, 12, (2, 4))
    wanted, room = random.integers(1, needs + 1), next(room for room in range(12) if is_safe(needs, owned, room))
    taken = wanted * safe_to_grow(wanted, needs, owned, room)
    assert 0 < taken.sum() <= room
    assert is_safe(needs - taken, owned + taken, room - taken.sum())


def test_real_lengths_are_learned_for_each_size_of_cap():
    lengths, random = OutputLengths(), np.random.default_rng(0)
    for _ in range(500):
        lengths.record(int(random.integers(100, 300)), 100_000)
        lengths.record(512, 512)
    lengths.refit(np.array([0]), np.array([1]))
    tickets = np.arange(200)
    assert 170 < np.median(lengths.predict(0 * tickets, np.full(200, 100_000), tickets)) < 230
    assert np.median(lengths.predict(0 * tickets, np.full(200, 512), tickets)) == 512
    # One that has outlived all the others is not expected to end at once.
    assert np.median(lengths.predict(np.full(200, 5000), np.full(200, 95_000), tickets)) > 5000
