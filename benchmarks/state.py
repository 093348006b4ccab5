"""Hit rates of a hybrid model, beside a snapshot for every block and state that costs nothing. All are simulated.

python benchmarks/state.py --model FOLDER --trace FILE [--block-size N ...] [--requests N] [--only TEXT]
"""

import argparse
from dataclasses import replace
from pathlib import Path

from tables import print_table

from kvtide.core.config import RankConfig
from kvtide.layout.groups import Group
from kvtide.layout.resolve import load_config, resolve_layout
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.replay import Replay
from kvtide.sim.traces import load_trace
from kvtide.sim.workload import Workload
from kvtide.sim.world import CostModel, World

RANKS, POOL_BYTES, HOST_BYTES = 4, 20 << 30, 176 << 30


def without_state(layout):
    return replace(layout, groups=tuple(group for group in layout.groups if not group.state))


def with_every_snapshot(layout):
    """A window of two tokens is kept like a state, but caches a page for each block. It gets a state's size."""
    window = Group("window", (0,), 1, layout.state_bytes // (4 * layout.block_size), window=2)
    return replace(layout, groups=(*without_state(layout).groups, window))


RULES = {
    "a snapshot for every block": with_every_snapshot,
    "kvtide": lambda layout: layout,
    "state costs nothing": without_state,
}


def rows(arguments):
    config = load_config(arguments.model)
    workload = Workload(load_trace(arguments.trace, arguments.requests).requests)
    yield "snapshots", "block size", "hit rate", "median time to first token, s"
    for block_size in arguments.block_size:
        for name, rule in RULES.items():
            if arguments.only in name:
                layout = rule(resolve_layout(config, block_size=block_size, kv_dtype="bf16"))
                cluster = Cluster(ClusterConfig(RankConfig(layout, POOL_BYTES), RANKS, HOST_BYTES), World(CostModel()))
                result = Replay(cluster, workload).run()
                yield name, block_size, f"{result.hit_rate:.3f}", f"{result.first_token_s.median:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--trace", type=Path, required=True)
    parser.add_argument("--block-size", type=int, nargs="+", default=[512])
    parser.add_argument("--requests", type=int)
    parser.add_argument("--only", default="", help="run the rows whose names have this text")
    print_table("hits", rows(parser.parse_args()))
