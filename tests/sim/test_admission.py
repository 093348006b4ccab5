"""Admission under a backlog that outgrows every tier, at an eighth of the size in docs/admission.md."""

from dataclasses import replace

import pytest
from benchmarks.peer_rules import RULES

from kvtide.core.config import RankConfig
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.replay import Replay
from kvtide.sim.workload import Workload, synthetic
from kvtide.sim.world import CostModel, World
from simulated import LAYOUT, POLICIES, TOKEN_BYTES

POOL = 32 * 576
ALIKE = Workload(synthetic(480, 64, 512), concurrency=128, reuse=False)
VARIED = replace(ALIKE, requests=synthetic(400, 64, 256, spread=0.7), max_new_tokens=1024)


def run(workload, host_pools, rule="kvtide", **rank):
    config = ClusterConfig(RankConfig(LAYOUT, POOL * TOKEN_BYTES, **rank), 1, int(host_pools * POOL * TOKEN_BYTES))
    return Replay(Cluster(config, World(CostModel()), RULES[rule]), workload).run()


def share(outcome):
    assert not outcome.wedged
    return outcome.bound_steps / outcome.steps


def test_suspending_with_no_look_at_the_host_tier_wedges_where_kvtide_recomputes_nothing():
    assert run(ALIKE, 1, "greedy, suspend only").wedged
    outcome = run(ALIKE, 1)
    assert (outcome.finished, outcome.recomputed_tokens) == (480, 0)
    assert outcome.suspensions > 0 and share(outcome) > 0.88


@pytest.mark.parametrize("policy", POLICIES)
def test_with_no_host_tier_pacing_fills_the_pool_and_suspends_nothing(policy):
    outcome = run(ALIKE, 0, policy=policy)
    assert (outcome.suspensions, outcome.recomputed_tokens) == (0, 0)
    assert share(outcome) > 0.83


def test_guaranteed_no_evict_keeps_its_promise_when_drafts_make_sequences_uneven():
    outcome = run(ALIKE, 0, policy="guaranteed_no_evict", draft_tokens=2)
    assert (outcome.finished, outcome.suspensions) == (480, 0)


@pytest.mark.parametrize(("host_pools", "least"), [(1, 0.97), (0, 0.9)])
def test_loose_caps_cost_little_beside_greedy_admission(host_pools, least):
    ours, greedy = run(VARIED, host_pools), run(VARIED, host_pools, "greedy")
    assert ours.tokens_per_s >= least * greedy.tokens_per_s
    assert ours.recomputed_tokens <= (0 if host_pools else greedy.recomputed_tokens)


def test_light_load_waits_for_no_more_than_the_step_in_progress():
    outcome = run(replace(ALIKE, requests=ALIKE.requests[:48], concurrency=24, ramp_s=5), 0)
    assert outcome.queue_wait_s.p99 < 1.2 * CostModel().step_s
