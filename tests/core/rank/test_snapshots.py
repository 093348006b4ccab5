"""Recurrent state: where a sequence leaves snapshots, and which prompts then hit. Each state is verified."""

from dataclasses import replace

import numpy as np
import pytest

from kvtide.core.pages.eviction import DEPTH_BITS, EvictionBonus
from kvtide.core.pages.keys import group_of
from kvtide.core.policy.snapshots import SnapshotPlan
from kvtide.engines.checking import WrongBytesError
from kvtide.layout.groups import SNAPSHOT_TOKENS, Group, State
from simulated import BLOCK, LAYOUT, TOKEN_BYTES, Sim, tokens

STATE_TOKENS = 64  # a snapshot is as large as the KV of so many
STATE = Group("state", (1,), 0, 0, state=State(STATE_TOKENS * TOKEN_BYTES // 4 - 16, 16, "fp32", "fp32"))
HYBRID = replace(LAYOUT, groups=(*LAYOUT.groups, STATE))


def snapshots(sim):
    pool = sim.rank.pool
    return sum(map(group_of, pool.keys_of(np.flatnonzero(pool.keyed))))


def hit(sim, *parts):
    return sim.run(np.concatenate(parts).astype(np.uint32)).hit.tokens


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("max_prefill_tokens", [100, 8192])
def test_hits_end_at_the_ends_of_a_prompt_and_of_its_answer(max_prefill_tokens, async_scheduling):
    sim = Sim(4096, layout=HYBRID, max_prefill_tokens=max_prefill_tokens, async_scheduling=async_scheduling)
    first = sim.submit(prompt := tokens(0, 805), 30)
    sim.calm()
    assert snapshots(sim) == 3
    assert hit(sim, prompt) == 800
    assert hit(sim, prompt, first.tokens, tokens(1, 20)) == 832
    assert hit(sim, prompt[:500], tokens(2, 400)) == 288  # its last 305 tokens were written anew


def test_the_second_prompt_with_a_prefix_leaves_a_snapshot_where_the_two_part():
    sim, system = Sim(4096, layout=HYBRID), tokens(0, 100)
    assert [hit(sim, system, tokens(seed, 700)) for seed in (1, 2, 3)] == [0, 0, 96]


def test_a_snapshot_comes_back_from_the_host_tier():
    sim = Sim(1024, 4096, layout=HYBRID)
    sim.push_to_host(prompt := tokens(0, 605))
    assert sim.run(prompt).hit.host_tokens == 600


def test_a_cancelled_answer_keeps_the_snapshot_of_its_last_full_block():
    sim = Sim(1024, layout=HYBRID)
    first = sim.submit(prompt := tokens(0, 40), 100)
    sim.until(lambda: len(first.tokens) == 20)
    sim.cancel(first)
    sim.calm()
    assert hit(sim, prompt, first.tokens) == 56


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_pool_with_room_for_two_states_prefills_a_long_prompt_in_a_few_steps(async_scheduling):
    sim = Sim(1024 + 2 * STATE_TOKENS, layout=HYBRID, async_scheduling=async_scheduling)
    sim.run(tokens(0, 1000), 20)
    assert sim.total("steps") == 3 + 19


def test_a_snapshot_of_another_position_is_caught(monkeypatch):
    """A chunk that starts within a block and passes its edge leaves that block's page with an earlier state."""
    monkeypatch.setattr(SnapshotPlan, "chunk_end", lambda self, start, end: end)
    sim = Sim(1024, layout=HYBRID, max_prefill_tokens=2 * BLOCK - 3)
    sim.run(prompt := tokens(0, 2 * BLOCK + 5))
    with pytest.raises(WrongBytesError, match=f"group 1, position {2 * BLOCK - 1}"):
        sim.run(prompt)


def test_a_restored_snapshot_with_one_wrong_byte_is_caught():
    sim = Sim(512, 2048, layout=HYBRID)
    sim.push_to_host(prompt := tokens(0, 45))
    node = sim.cluster.nodes[0]
    slots = node.host.pool.sizes == HYBRID.state_bytes
    node.arena[node.host.pool.offsets[slots] + HYBRID.state_bytes - 1] ^= 1
    with pytest.raises(WrongBytesError, match="group 1, position 39"):
        sim.run(prompt)


def test_a_snapshot_lasts_in_proportion_to_the_tokens_that_it_saves_until_it_is_hit():
    plan = SnapshotPlan.of(512, 512 + SNAPSHOT_TOKENS + 600, hit=1, known_blocks=1)
    bonus, now = EvictionBonus(lifetime=800), 1000
    kept_for = [(plan.evict_order(edge, bonus, now, 100) >> DEPTH_BITS) - now + 800 for edge in plan.edges]
    assert (plan.edges, kept_for) == ((1, 9, 10), [800, 800, 100])
    assert ((plan.block_order(10, bonus, now, 100) >> DEPTH_BITS) - now + 800).tolist() == [800] * 9 + [100]
