"""Routing by load alone scatters conversations, and routing by prefix alone leaves ranks idle."""

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.coordinator.dispatch import PREFIX_WAIT_S
from kvtide.layout.groups import Group, Layout
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.replay import Replay
from kvtide.sim.workload import Workload, conversations, documents
from kvtide.sim.world import CostModel, World
from simulated import BLOCK, Sim, tokens

LAYOUT = Layout((Group("full", (0,), 1, 64),), 512, "bf16", 1 << 16, 1000)


def run(requests, clients):
    """The outcome, and the hit rate that no placement could beat."""
    config = ClusterConfig(RankConfig(LAYOUT, 1_000_000 * LAYOUT.bytes_per_token), 4, 0)
    outcome = Replay(Cluster(config, World(CostModel())), Workload(requests, clients, ramp_s=2)).run()
    keys = [key for request in requests for key in request.keys(512)]
    return outcome, 512 * (len(keys) - len(set(keys))) / sum(request.prompt_tokens for request in requests)


def test_one_hot_prefix_spreads_over_the_ranks():
    outcome, best = run(documents(np.zeros(400, np.int64), 8, 500, 30), 64)
    assert outcome.balance >= 0.9 and outcome.hit_rate >= 0.9 * best


def test_conversations_stay_with_their_ranks_and_the_ranks_stay_level():
    outcome, best = run(conversations(300, 5), 128)
    assert outcome.balance >= 0.9 and outcome.hit_rate >= 0.9 * best


def behind_a_full_batch(steps):
    sim, prompt = Sim(1024, ranks=2, max_batch_size=1), tokens(0, 8 * BLOCK + 1)
    sim.run(prompt)
    running = sim.submit(prompt, steps)
    sim.until(lambda: running.tokens)
    return sim, sim.run(prompt)


def test_a_request_waits_a_moment_for_the_rank_that_has_its_prefix():
    _, entry = behind_a_full_batch(10)
    assert entry.hit.device_tokens == 8 * BLOCK


def test_it_does_not_wait_long_while_another_rank_is_free():
    sim, entry = behind_a_full_batch(200)
    assert PREFIX_WAIT_S <= entry.timing.queued_s < PREFIX_WAIT_S + 1
    assert sim.model.hit_stats.tokens["elsewhere"] == 8 * BLOCK
