from hashlib import sha256

import numpy as np
import pytest

from kvtide.core.pages.key_index import ABSENT, KeyIndex
from kvtide.core.pages.keys import page_keys

DIGESTS = [sha256(b"%d" % number).digest() for number in range(300)]
KEYS = [*DIGESTS, bytes(32), *page_keys(DIGESTS[:50], 1)]


def some_keys(random, most):
    return [KEYS[at] for at in random.integers(len(KEYS), size=random.integers(most))]


@pytest.mark.parametrize("seed", range(10))
def test_the_index_agrees_with_a_dict_through_growth_and_repeats(seed):
    random, index, expected, free, ids = np.random.default_rng(seed), KeyIndex(), {}, [], 1
    for _ in range(100):
        keys = some_keys(random, 80)
        if len(free) < len(keys):
            free += range(ids, ids + len(keys))
            ids += len(keys)
            index.resize(ids)
        pages = [free.pop() for _ in keys]
        winners = index.add(keys, np.array(pages, np.int64)).tolist()
        assert winners == list(map(expected.setdefault, keys, pages))
        free += set(pages) - set(winners)

        gone = [expected.pop(key) for key in dict.fromkeys(some_keys(random, 200)) if key in expected]
        index.remove(np.array(gone, np.int64))
        free += gone
        assert index.find(KEYS).tolist() == [expected.get(key, ABSENT) for key in KEYS]
        leading = [*expected, b"absent", *expected]
        assert index.find_leading(leading).tolist() == list(expected.values())
        assert index.keys_of(np.array(list(expected.values()), np.int64)) == list(expected)
