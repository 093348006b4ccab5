"""Where one coordinator saturates: its core's real CPU time, under a simulated fleet of up to 1,024 ranks.

python benchmarks/coordinator.py [--toy]

The ranks share one node. Each has four clients, who hold at least 1,024 conversations of three turns between them. The
time is that of `submit`, `handle` and `poll`, without gRPC and the links.
"""

import argparse
import time
from functools import wraps

from tables import arguments_for, print_table

from kvtide.core.config import RankConfig
from kvtide.layout.groups import Group, Layout
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.replay import Replay
from kvtide.sim.workload import Workload, conversations
from kvtide.sim.world import CostModel, World

FULL = {"ranks": (4, 16, 64, 256, 1024), "clients": 4, "conversations": 4, "least_conversations": 1024}
TOY = {"ranks": (2,), "clients": 2, "conversations": 2, "least_conversations": 64}
LAYOUT = Layout((Group("full", (0,), 1, 64),), 32, "bf16", 1 << 15, 1 << 30)
POOL_TOKENS, TURNS = 1 << 15, 3


def saturation(arguments):
    yield "ranks", "requests", "hit rate", "µs a request", "requests/s at saturation"
    for ranks in arguments.ranks:
        pool_bytes, spent = POOL_TOKENS * LAYOUT.bytes_per_token, [0.0]
        cluster = Cluster(ClusterConfig(RankConfig(LAYOUT, pool_bytes), ranks, ranks * pool_bytes), World(CostModel()))
        for owner, name in (cluster.model, "submit"), (cluster.coordinator, "handle"), (cluster.coordinator, "poll"):
            setattr(owner, name, timed(getattr(owner, name), spent))
        requests = conversations(max(arguments.least_conversations, ranks * arguments.conversations), TURNS)
        outcome = Replay(cluster, Workload(requests, ranks * arguments.clients, ramp_s=2)).run()
        each_s = spent[0] / outcome.finished
        yield ranks, f"{outcome.finished:,}", f"{outcome.hit_rate:.2f}", f"{each_s * 1e6:,.0f}", f"{1 / each_s:,.0f}"


def timed(method, spent):
    @wraps(method)
    def call(*arguments):
        began_s = time.thread_time()
        result = method(*arguments)
        spent[0] += time.thread_time() - began_s
        return result

    return call


if __name__ == "__main__":
    arguments = arguments_for(argparse.ArgumentParser(description=__doc__), {"saturation": saturation}, FULL, TOY)
    print_table("saturation", saturation(arguments))
