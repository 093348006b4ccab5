from hashlib import sha256
from itertools import takewhile

import numpy as np
import pytest

from kvtide.core.pages.key_index import ABSENT, KeyIndex
from kvtide.core.pages.keys import chain, page_keys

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
        assert index.keys_of(np.array(list(expected.values()), np.int64)) == list(expected)


@pytest.mark.parametrize("seed", range(10))
def test_runs_find_what_the_dict_finds_as_prompts_diverge_and_lose_pages(seed):
    random = np.random.default_rng(seed)
    index = KeyIndex()
    index.resize(200)
    free = list(range(1, 200))
    for _ in range(300):
        keys = chain(bytes(32), (random.random(random.integers(1, 50)) < 0.03).astype(np.uint32), 1)
        found = index.find_leading(keys).tolist()
        assert found == list(takewhile(bool, index.find(keys).tolist()))
        new = keys[len(found) :][: len(free)]
        pages = [free.pop() for _ in new]
        free += set(pages) - set(index.add(new, np.array(pages, np.int64), consecutive=True).tolist())
        used = np.setdiff1d(np.arange(1, 200), free)
        gone = random.permutation(used)[: random.choice([0, 1, 2, 100], p=[0.5, 0.2, 0.2, 0.1])]
        index.remove(gone)
        free += gone.tolist()
