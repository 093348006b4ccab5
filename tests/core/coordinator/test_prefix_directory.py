"""The directory from key to tiers, against plain sets."""

import numpy as np
import pytest

from kvtide.core.coordinator.prefix_directory import PrefixDirectory
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import digest
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.prefix import Prefix
from kvtide.layout.groups import Group, Layout

KEYS = [digest(b"%d" % number) for number in range(300)]
FOOTPRINT = Footprint(Layout((Group("full", (0,), 1, 8),), 16, "fp16", 1 << 13, 100))


def hits(*changes, exact=True):
    """The tokens that the first tier gives, and those that both give together."""
    directory = PrefixDirectory()
    first, second = tiers = directory.add_tier(), directory.add_tier()
    for tier, its_changes in zip(tiers, changes, strict=True):
        directory.apply(tier, its_changes)
    match = directory.match(Prefix.whole(KEYS, FOOTPRINT), FOOTPRINT, exact=exact)
    return match.tokens(first), match.tokens(first | second)


def test_it_follows_changes_and_a_new_tier_has_no_key_of_a_removed_one():
    random, directory = np.random.default_rng(0), PrefixDirectory()
    expected = {directory.add_tier(): set() for _ in range(70)}
    for _ in range(1500):
        tier = list(expected)[random.integers(len(expected))]
        if random.random() < 0.1:
            directory.remove_tier(tier)
            del expected[tier]
            expected[tier := directory.add_tier()] = set()
        change = Change(random.random() < 0.6, [KEYS[at] for at in random.integers(40, size=8)])
        directory.apply(tier, [change])
        (expected[tier].update if change.stored else expected[tier].difference_update)(change.keys)
        assert directory.sizes == {tier: len(keys) for tier, keys in expected.items()}
        key = KEYS[random.integers(40)]
        assert directory.tiers_of(key) == sum(tier for tier, keys in expected.items() if key in keys)


@pytest.mark.parametrize("on_device", [0, 1, 17, 100])
@pytest.mark.parametrize("gap", [0, 3, 80, 299, 300])
def test_a_hit_ends_at_the_first_block_that_no_tier_has(on_device, gap):
    changes = (
        [Change(True, keys), Change(False, KEYS[gap : gap + 1])] for keys in (KEYS[:on_device], KEYS[on_device:])
    )
    assert hits(*changes) == (16 * min(on_device, gap), 16 * gap)


def test_a_hit_may_go_back_and_forth_between_the_tiers():
    first, second = KEYS[:5] + KEYS[10:40] + KEYS[41:50], KEYS[3:12] + KEYS[40:41] + KEYS[51:]
    assert hits([Change(True, first)], [Change(True, second)]) == (16 * 5, 16 * 50)


def test_sampling_finds_where_each_tiers_part_of_a_prefix_ends():
    for on_device, cached in np.sort(np.random.default_rng(0).integers(len(KEYS) + 1, size=(200, 2))).tolist():
        changes = [Change(True, KEYS[:on_device])], [Change(True, KEYS[max(0, on_device - 7) : cached])]
        assert hits(*changes, exact=False) == (16 * on_device, 16 * cached)
