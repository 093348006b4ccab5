import numpy as np
import pytest

from kvtide.core.host.tasks import JobDone
from kvtide.core.host.tier import DRIVER, Connected, Disconnected, HostConfig, HostTier
from kvtide.core.packing import RAW
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.pages.slabs import Geometry
from kvtide.core.protocol.connector import Attach, ModelInfo, Paging, Refused, Touch
from kvtide.core.protocol.host import Complete, PrepareStore
from kvtide.sim.node import SimArena
from kvtide.sim.world import CostModel, World

PAGE = 1024


@pytest.fixture
def tier():
    """A tier of two pages, with connector 0."""
    tier = HostTier(1, HostConfig(Geometry(PAGE, 2), (PAGE,), 0, RAW), SimArena(World(CostModel()), 0))
    tier.handle(0, Connected())
    for job in tier.poll().jobs:
        tier.handle(DRIVER, JobDone(job, True))
    tier.poll()
    return tier


@pytest.mark.parametrize(("bonus", "survivor"), [(0, b"b"), (100, b"a"), (-100, b"b")])
def test_an_eviction_bonus_decides_which_of_an_engines_blocks_is_evicted(tier, bonus, survivor):
    usual = EvictionBonus().evict_order(0, 0, 1, 0)
    for op, key in enumerate([b"b", b"a", b"c"] if bonus < 0 else [b"a", b"b", b"c"]):
        tier.handle(0, PrepareStore(op, [key * 32], np.array([PAGE]), None, usual))
        tier.handle(0, Complete(op, written=True))
        if key == b"a":
            tier.handle(0, Touch([key * 32], EvictionBonus(new=(bonus, bonus)).evict_order(0, 0, 1, 0), 0))
    assert tier.pool.find([survivor * 32, b"c" * 32]).all()


def test_an_engine_whose_pages_have_another_size_is_told_so(tier):
    tier.handle(0, Attach((2 * PAGE,)))
    (answer,) = tier.poll().messages[0]
    assert isinstance(answer, Refused) and "2,048 bytes" in answer.why


def test_only_an_attached_engine_that_has_a_model_and_is_no_rank_counts_as_cache_only(tier):
    model = ModelInfo("model", b"", Paging((("full", None, PAGE),), 16, "fp32", 64, 50), "cpu")
    for client, attach in enumerate([Attach((PAGE,), model), Attach((PAGE,)), Attach((PAGE,), model, is_rank=True)], 1):
        tier.handle(client, Connected())
        tier.handle(client, attach)
    assert tier.state().cache_only_engines == 1
    tier.handle(1, Disconnected())
    assert tier.state().cache_only_engines == 0
