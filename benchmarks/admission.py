"""kvtide's admission beside its peers' rules, in the same simulator. Every figure is simulated.

python benchmarks/admission.py wedge|lengths [--ranks N] [--azure FILE] [--only TEXT]

`wedge` is DeepSeek-R1 with fp8 KV on four ranks, each with a pool of 39.29 GiB and a batch of at most 512. 2,048
clients send 10,240 requests of 1,024 tokens in and 8,192 out, with reuse off. A row takes a minute or two.

`lengths` has 512 clients. "varied" has log-normal answers with exact caps, and "loose" declares 8,192 for each. "azure"
is the first 4,800 requests of Azure's conversation trace, on a pool of 100,000 tokens.

peer_rules.py puts the peers' rules into kvtide's own ranks, so that only the rule differs.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from peer_rules import RULES

from kvtide.core.config import RankConfig
from kvtide.layout.groups import Group, Layout
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.replay import Replay
from kvtide.sim.traces import TraceRequest, read_trace
from kvtide.sim.workload import Workload, synthetic
from kvtide.sim.world import CostModel, World

GIB = 1 << 30
DEEPSEEK_R1_FP8 = Layout((Group("mla", tuple(range(61)), 1, 576),), 32, "fp8", 16384, 129280)
POOL_BYTES = 42_187_585_126
USE, NO_EVICT = "max_utilization", "guaranteed_no_evict"


def wedge(ranks, azure):
    """1,024 tokens in and 8,192 out, 512 clients and 2,560 requests for each rank."""
    together = Workload(synthetic(2560 * ranks, 1024, 8192), 512 * ranks, reuse=False)
    ramped = replace(together, ramp_s=60)
    pools = ranks * POOL_BYTES
    yield "together", together, "worst case", NO_EVICT, 0, 0, POOL_BYTES
    yield "together", together, "greedy", USE, 0, 0, POOL_BYTES
    yield "together", together, "greedy, suspend only", USE, pools, 0, POOL_BYTES
    for policy in (USE, NO_EVICT):
        yield "ramped", ramped, "kvtide", policy, 0, 0, POOL_BYTES
        for drafts in (0, 1):
            for host_bytes in (0, GIB, pools, ranks * 120 * GIB):
                yield "together", together, "kvtide", policy, host_bytes, drafts, POOL_BYTES


def lengths(ranks, azure):
    """Lengths that vary, declared exactly or only as a cap."""
    random, count = np.random.default_rng(1), 2560 * ranks
    prompts, outputs = random.integers(256, 1792, count), np.clip(random.lognormal(7.8, 0.8, count), 64, 8192)
    varied = [TraceRequest(0, int(prompts[at]), int(outputs[at]), at) for at in range(count)]
    cases = [("varied", Workload(varied, 512 * ranks, reuse=False), POOL_BYTES)]
    cases.append(("loose", replace(cases[0][1], max_new_tokens=8192), POOL_BYTES))
    if azure:
        # A pool that the trace's short requests can fill.
        trace, pool_bytes = read_trace(azure, 4800 * ranks), 100_000 * DEEPSEEK_R1_FP8.bytes_per_token
        cases.append(("azure", Workload(trace, 512 * ranks, reuse=False), pool_bytes))
        cases.append(("azure, loose", Workload(trace, 512 * ranks, max_new_tokens=2048, reuse=False), pool_bytes))
        cases.append(("azure, light", Workload(trace, max_new_tokens=2048, speedup=ranks / 2, reuse=False), pool_bytes))
    for name, workload, pool_bytes in cases:
        for host_bytes in (ranks * pool_bytes, 0):
            for rule in ("greedy", "kvtide"):
                yield name, workload, rule, USE, host_bytes, 0, pool_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["wedge", "lengths"])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--azure", type=Path, help="Azure's conversation trace")
    parser.add_argument("--only", default="", help="run only the rows that contain this text")
    arguments = parser.parse_args()

    headers = (
        "workload|rule|policy|host GiB|drafts|of bound|tokens/s|queue wait s|suspended s|suspensions|recomputed|CPU s"
    )
    print("|", headers.replace("|", " | "), "|\n" + "|---" * 12 + "|")
    table = {"wedge": wedge, "lengths": lengths}[arguments.table]
    for name, workload, rule, policy, host_bytes, drafts, pool_bytes in table(arguments.ranks, arguments.azure):
        case = f"| {name} | {rule} | {policy} | {host_bytes / GIB:.0f} | {drafts} |"
        if arguments.only not in case:
            continue
        rank = RankConfig(DEEPSEEK_R1_FP8, pool_bytes, policy, max_batch_size=512, draft_tokens=drafts)
        cluster = Cluster(ClusterConfig(rank, arguments.ranks, host_bytes), World(CostModel()), RULES[rule])
        start = time.process_time()
        outcome = Replay(cluster, workload).run()
        share = f"wedged after {outcome.finished}" if outcome.wedged else f"{outcome.bound_steps / outcome.steps:.3f}"
        waits = (f"{spread.median:.2f} / {spread.p99:.2f}" for spread in (outcome.queue_wait_s, outcome.suspended_s))
        counts = f"{outcome.suspensions:,}", f"{outcome.recomputed_tokens:,}", f"{time.process_time() - start:.0f}"
        print(case, " | ".join([share, f"{outcome.tokens_per_s:,.0f}", *waits, *counts]), "|", flush=True)


if __name__ == "__main__":
    main()
