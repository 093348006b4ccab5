from hashlib import sha256

import numpy as np
import pytest

from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.hash_table import ABSENT, Index
from kvtide.core.pages.keys import PADDED, padded, page_keys, unpadded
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
