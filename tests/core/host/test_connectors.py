import numpy as np
import pytest

from kvtide.core.host.tasks import JobDone
from kvtide.core.host.tier import DRIVER, Connected, Disconnected, HostConfig, HostTier
from kvtide.core.packing import RAW
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.pages.pool import ABSENT
from kvtide.core.pages.slabs import Geometry
from kvtide.core.protocol.connector import Attach, EngineHello, HoldSuspended, ModelInfo, Paging
from kvtide.core.protocol.host import Complete, PrepareStore, ReleaseSuspended
from kvtide.core.protocol.rank import Touch
from kvtide.sim.node import SimArena
from kvtide.sim.world import CostModel, World

PAGE = 1024
MODEL = ModelInfo("model", b"", Paging((("full", None, PAGE),), 16, "fp32", 64, 50), "cpu")
HELLO = EngineHello(1, MODEL, "", 0, 4 * PAGE, 8)
A, B, C, D = (letter * 32 for letter in (b"a", b"b", b"c", b"d"))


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


def test_only_an_attached_engine_that_has_a_model_and_is_no_rank_counts_as_cache_only(tier):
    for client, attach in enumerate([Attach((PAGE,), MODEL), Attach((PAGE,)), Attach((PAGE,), MODEL, is_rank=True)], 1):
        tier.handle(client, Connected())
        tier.handle(client, attach)
    assert tier.state().cache_only_engines == 1
    tier.handle(1, Disconnected())
    assert tier.state().cache_only_engines == 0


def store(tier, *keys):
    """One at a time, and returns which of A and B the tier then has."""
    for key in keys:
        tier.handle(0, PrepareStore(0, [key], np.array([PAGE]), None))
        tier.handle(0, Complete(0, written=True))
    return (tier.pool.find([A, B]) != ABSENT).tolist()


def test_a_preempted_requests_pages_are_held_until_released_even_if_they_are_stored_later(tier):
    tier.handle(0, HELLO)
    store(tier, A)
    tier.handle(0, HoldSuspended(7, [A, B]))
    assert store(tier, B, C, D) == [True, True]
    tier.handle(0, ReleaseSuspended(7, []))
    assert store(tier, C, D) == [False, False]


def test_engines_share_the_grant_and_hold_only_the_first_pages_that_fit_theirs(tier):
    tier.handle(0, HELLO)
    store(tier, A, B)
    tier.handle(0, HoldSuspended(7, [A, B]))
    for client, hello in (1, HELLO), (2, HELLO._replace(holds_preempted=False)):
        tier.handle(client, Connected())
        tier.handle(client, hello)
    assert (tier.state().grant_bytes, tier.state().host.held) == (PAGE, 0)
    tier.handle(0, HoldSuspended(8, [A, B]))
    assert store(tier, C, D) == [True, False]
    tier.handle(0, Disconnected())
    assert (tier.state().grant_bytes, tier.state().host.held) == (2 * PAGE, 0)
