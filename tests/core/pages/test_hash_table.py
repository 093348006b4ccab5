from hashlib import sha256

import numpy as np
import pytest

from kvtide.core.coordinator.prefix_directory import Directory, cached_tokens
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.hash_table import ABSENT, Index
from kvtide.core.pages.keys import PADDED, padded, page_keys, unpadded
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.prefix import Prefix
from kvtide.layout.groups import Group, Layout

FOOTPRINT = Footprint(Layout((Group("full", (0,), 1, 64),), 16, "bf16", 8192, 100))
DIGESTS = [sha256(b"%d" % number).digest() for number in range(300)]
ALIKE = [np.array([word, 1 - word, 0, 0]).tobytes() for word in range(40)]  # one fingerprint, and they end in zeros
KEYS = DIGESTS + ALIKE + page_keys(DIGESTS[:50] + ALIKE[:5], 1)


def some(random, items, most):
    return [items[at] for at in random.integers(len(items), size=random.integers(most))]


@pytest.mark.parametrize("seed", range(10))
def test_an_index_agrees_with_a_dict_through_growth_repeats_and_crowded_buckets(seed):
    random, index, listed, spare = np.random.default_rng(seed), Index(PADDED), {}, []
    for _ in range(100):
        keys = some(random, KEYS, 80)
        if len(spare) < len(keys):
            spare += range(len(index.items), len(index.items) + len(keys))
            index.cover(spare[-1] + 1)
        ids = [spare.pop() for _ in keys]
        named = index.add(padded(keys), np.array(ids, np.int64)).tolist()
        listed = dict(zip(keys[::-1], ids[::-1], strict=True)) | listed
        assert named == [listed[key] for key in keys]
        spare += set(ids) - set(named)

        gone = [listed.pop(key) for key in dict.fromkeys(some(random, KEYS, 200)) if key in listed]
        index.remove(np.array(gone, np.int64))
        spare += gone
        assert index.find(padded(KEYS)).tolist() == [listed.get(key, ABSENT) for key in KEYS]
        assert unpadded(index.items[list(listed.values())]) == list(listed)


def test_a_directory_follows_changes_in_their_order():
    random, directory, expected = np.random.default_rng(0), Directory(), set()
    keys = DIGESTS + page_keys(DIGESTS, 1)
    for _ in range(100):
        changes = [Change(bool(stored), some(random, keys, 100)) for stored in random.integers(2, size=4)]
        directory.apply(changes)
        for stored, changed in changes:
            expected = expected | set(changed) if stored else expected - set(changed)
        assert {key for key in keys if key in directory.keys} == expected
        assert len(directory.keys) == len(expected)


def test_keys_that_look_alike_leave_a_directory_sound():
    directory = Directory()
    directory.apply([Change(True, ALIKE)])
    directory.apply([Change(False, ALIKE), Change(True, DIGESTS)])
    assert len(directory.keys) == len(DIGESTS)
    assert all(key in directory.keys for key in DIGESTS)


@pytest.mark.parametrize("on_device", [0, 1, 16, 17, 100])
@pytest.mark.parametrize("gap", [0, 3, 16, 80, 81, 299, 300])
def test_a_hit_ends_at_the_first_block_that_no_tier_has(on_device, gap):
    tiers = Directory(), Directory()
    for tier, keys in zip(tiers, (DIGESTS[:on_device], DIGESTS[on_device:]), strict=True):
        tier.apply([Change(True, keys), Change(False, DIGESTS[gap : gap + 1])])
    assert cached_tokens(Prefix.whole(DIGESTS, FOOTPRINT), FOOTPRINT, tiers) == [16 * min(on_device, gap), 16 * gap]


def test_a_hit_may_go_back_and_forth_between_the_tiers():
    tiers = Directory(), Directory()
    tiers[0].apply([Change(True, DIGESTS[:5] + DIGESTS[10:40] + DIGESTS[41:50])])
    tiers[1].apply([Change(True, DIGESTS[3:12] + DIGESTS[40:41] + DIGESTS[51:])])
    assert cached_tokens(Prefix.whole(DIGESTS, FOOTPRINT), FOOTPRINT, tiers) == [16 * 5, 16 * 50]
