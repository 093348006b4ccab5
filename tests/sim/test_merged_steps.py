"""Committing a run of decode steps at once saves time, and changes no result."""

from dataclasses import replace

import pytest

from kvtide.core.config import RankConfig
from kvtide.core.rank.scheduler import Rank
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.replay import Replay
from kvtide.sim.workload import Workload, agent_turns, synthetic
from kvtide.sim.world import CostModel, World
from simulated import LAYOUT, TOKEN_BYTES

POOL_BYTES = 2048 * TOKEN_BYTES
ALIKE = Workload(synthetic(60, 32, 224), concurrency=40, reuse=False)
VARIED = Workload(synthetic(60, 48, 128, spread=0.6), concurrency=30)
CASES = {
    "suspensions": (ALIKE, 1, CostModel()),
    "pacing": (ALIKE, 0, CostModel()),
    "lockstep": (VARIED, 1, CostModel(lockstep=True)),
    "stop tokens": (replace(VARIED, max_new_tokens=400), 1, CostModel()),
    "deadlines": (replace(VARIED, timeout_s=4), 1, CostModel()),
    "agents": (Workload(agent_turns(8, 4, 400, 50, 2), agents=6), 2, CostModel(kv_bytes_per_s=1e5 * TOKEN_BYTES)),
}


class CountingRank(Rank):
    commits = 0

    def commit(self, *arguments):
        self.commits += 1
        return super().commit(*arguments)


def run(workload, host_pools, cost, *, merges_steps):
    config = ClusterConfig(RankConfig(LAYOUT, POOL_BYTES), 2, host_pools * POOL_BYTES)
    cluster = Cluster(config, World(cost), CountingRank)
    replay = Replay(cluster, workload)
    cluster.merges_steps = merges_steps
    return replay.run(), replay.samples, cluster.ranks[0].core.commits


@pytest.mark.parametrize("case", CASES)
def test_merged_steps_give_the_same_results_with_fewer_commits(case):
    *merged, merged_commits = run(*CASES[case], merges_steps=True)
    *single, single_commits = run(*CASES[case], merges_steps=False)
    assert merged == single
    assert merged_commits < 0.8 * single_commits
