"""Agents in a closed loop under `--order conversation`, beside arrival order and other systems' rules. All simulated.

python benchmarks/agents.py [cases] [others] [fleet] [knee] [calm] --traces FOLDER [--plot FILE] [--toy]

The folder has weka/traces.tar.xz, azure-2023/ and mooncake/: see docs/traces.md. --toy makes up its conversations.

The conversations are WEKA's coding agents that have five turns within 131,072 tokens, with think times cut to 60 s.
Each agent waits for its answer, and then for its tool. A rank has Llama 3.1 8B's KV, a pool of 450,000 tokens, a step
of 30 ms and 13,000 prompt tokens a second. kvtide has its default settings and no hints.

The other rules are in agent_rules.py. They evict by LRU, and bound no wait. Longest prefix first is SGLang's, with the
host tier counted. ThunderAgent is given session ids, their ends, and all tiers as one capacity. It does best when it
fills only 75% of that, which is our setting and not its own.

A run ends with its slowest conversation, so a small change moves a gain by up to 4%. `others` therefore takes means
over five more sets of conversations. kvtide's constants were chosen with all but the last of those in view.
"""

import argparse
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from admission import DEEPSEEK_R1_FP8, POOL_BYTES
from agent_rules import LongestPrefixFirst, ThunderAgent
from tables import arguments_for, print_table

from kvtide.core.config import RankConfig, pool_bytes_for
from kvtide.layout.groups import Group, Layout
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.replay import Replay
from kvtide.sim.traces import load_trace, read_trace
from kvtide.sim.traces.conversations import Selection
from kvtide.sim.workload import Workload, agent_turns, synthetic
from kvtide.sim.world import CostModel, World

LLAMA_8B = Layout((Group("full", tuple(range(32)), 8, 128),), 256, "bf16", 131_072, 128_256)
POOL_TOKENS, PREFILL_RATE, MAX_THINK_S = 450_000, 13_000, 60
ARRIVAL = {"order": "arrival", "eviction": "lru"}
# By name: the cluster's settings, and the rule to put in place of its order.
RULES = {
    "arrival order": (ARRIVAL, None),
    "kvtide": ({}, None),
    "kvtide, `--max-wait 500`": ({"max_wait_s": 500}, None),
    "longest prefix first": (ARRIVAL, LongestPrefixFirst),
    "ThunderAgent": (ARRIVAL, ThunderAgent),
    "ThunderAgent, filled to 75%": (ARRIVAL, partial(ThunderAgent, fill=0.75)),
}
PLOTTED = "arrival order", "longest prefix first", "ThunderAgent, filled to 75%", "kvtide"


@dataclass(frozen=True)
class Case:
    agents: int = 32
    host_tokens: int = 1_000_000
    ranks: int = 1
    conversations: range = range(48)
    turns: int = 20
    coarser: int = 1  # each step stands for so many, which saves as much of the simulator's time


@cache
def conversations(traces):
    if traces is None:
        return Workload(agent_turns(300, 6, 100_000, 64, 10), agents=1).conversations()
    selection = Selection(300, 5, 40, LLAMA_8B.max_seq_len, MAX_THINK_S, subagents=False)
    requests = load_trace(traces / "weka/traces.tar.xz", None, selection=selection).requests
    return Workload(requests, agents=1).conversations()


def run(arguments, case, rule):
    settings, order = RULES[rule]
    coarser = max(case.coarser, arguments.coarser)
    layout = replace(LLAMA_8B, block_size=256 if coarser == 1 else 1024)
    requests = [
        replace(turn, output_tokens=max(1, round(turn.output_tokens / coarser)))
        for index in case.conversations
        for turn in conversations(arguments.traces)[index][: case.turns]
    ]
    rank = RankConfig(
        layout, pool_bytes_for(layout, POOL_TOKENS), max_batch_size=512, max_prefill_tokens=8192 * coarser
    )
    cost = CostModel(step_s=0.03 * coarser, prefill_tokens_per_s=PREFILL_RATE)
    cluster = Cluster(ClusterConfig(rank, case.ranks, layout.bytes_for(case.host_tokens), **settings), World(cost))
    if order:
        cluster.model.order = order(cluster)
    return Replay(cluster, Workload(requests, agents=case.agents, session_hints="ThunderAgent" in rule)).run()


def compared(arguments, cases):
    yield "host tier", "rule", "turns/s", "gain", "hit rate", "mean conversation, s", "wait: median / p99 / longest, s"
    for case in cases:
        first = None
        for rule in arguments.rules:
            result = run(arguments, case, rule)
            first = first or result
            rate, wait = result.requests_per_s, result.queue_wait_s
            yield (
                f"{case.host_tokens / 1e6:g}M",
                rule,
                f"{rate:.3f}",
                f"{rate / first.requests_per_s:.2f}x",
                f"{result.hit_rate:.2f}",
                f"{result.conversation_s.mean:,.0f}",
                f"{wait.median:,.0f} / {wait.p99:,.0f} / {wait.max:,.0f}",
            )


def cases(arguments):
    """One rank, 32 agents, and the first 48 conversations."""
    return compared(arguments, [Case(host_tokens=tokens) for tokens in arguments.hosts])


def fleet(arguments):
    return compared(arguments, [Case(256, 4_000_000, 4, range(300), 40)])


def others(arguments):
    """The same as `cases` on five other sets of 48 conversations, as ratios to arrival order."""
    yield "host tier", "rule", "mean gain", "least", "longest wait, mean", "most"
    for tokens in arguments.hosts:
        sets = [Case(32, tokens, 1, range(at, at + 48), coarser=8) for at in range(48, 288, 48)]
        first = None
        for rule in arguments.rules:
            results = [run(arguments, case, rule) for case in sets]
            figures = np.array([(result.requests_per_s, result.queue_wait_s.max) for result in results]).T
            first = figures if first is None else first
            gains, waits = figures / first
            ratios = gains.mean(), gains.min(), waits.mean(), waits.max()
            yield f"{tokens / 1e6:g}M", rule, *(f"{ratio:.2f}x" for ratio in ratios)


def knee(arguments):
    """Turns a second against the number of agents, on 144 conversations."""
    yield "agents", *PLOTTED
    rates = []
    for agents in arguments.agents:
        case = Case(agents, conversations=range(arguments.knee_conversations), coarser=16)
        rates.append([run(arguments, case, rule).requests_per_s for rule in PLOTTED])
        yield agents, *(f"{rate:.3f}" for rate in rates[-1])
    if arguments.plot:
        plot(arguments.agents, np.array(rates).T, arguments.plot)


def plot(agents, rates, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 4), layout="constrained").subplots()
    for rule, row, color in zip(PLOTTED, rates, ("#8a8a8a", "#5ba36b", "#d9822b", "#1f6fb2"), strict=True):
        axes.plot(agents, row, "o-", label=rule, color=color, linewidth=2.5 if rule == "kvtide" else 1.2)
    axes.set(xlabel="agents", ylabel="simulated turns a second", xlim=(0, None), ylim=(0, None))
    axes.legend(frameon=False, loc="lower right")
    axes.figure.savefig(path, dpi=110)


def calm(arguments):
    """Where nothing thrashes: the default order over arrival order, with the same eviction."""
    yield "workload", "throughput", "p99 wait, s", "in arrival order", "deferred"
    turns = [turn for conversation in conversations(arguments.traces)[:48] for turn in conversation[:20]]
    llama = RankConfig(LLAMA_8B, pool_bytes_for(LLAMA_8B, POOL_TOKENS), max_batch_size=512)
    slow = CostModel(prefill_tokens_per_s=PREFILL_RATE)
    workloads = {"8 agents": (ClusterConfig(llama, 1, LLAMA_8B.bytes_for(1_000_000)), slow, Workload(turns, agents=8))}
    if arguments.traces:
        ample = ClusterConfig(llama, 1, LLAMA_8B.bytes_for(4_000_000))
        workloads["32 agents, 4M of host tier"] = ample, slow, Workload(turns, agents=32)
        chat = read_trace(next((arguments.traces / "mooncake").glob("conversation*")), 3000)
        workloads["Mooncake's chat"] = replace(ample, ranks=4), CostModel(), Workload(chat)
        azure = read_trace(next((arguments.traces / "azure-2023").glob("*conv*")), 4800)
        small = RankConfig(DEEPSEEK_R1_FP8, DEEPSEEK_R1_FP8.bytes_for(100_000), max_batch_size=512)
        workloads["Azure, 512 clients"] = ClusterConfig(small, 1, small.pool_bytes), CostModel(), Workload(azure, 512)
        wedge = ClusterConfig(RankConfig(DEEPSEEK_R1_FP8, POOL_BYTES, max_batch_size=512), 1, POOL_BYTES)
        workloads["long answers of one length"] = wedge, CostModel(), Workload(synthetic(1280, 1024, 8192), 512)
    for name, (config, cost, workload) in workloads.items():
        clusters = [Cluster(replace(config, order=order), World(cost)) for order in ("conversation", "arrival")]
        ours, arrival = (Replay(cluster, workload).run() for cluster in clusters)
        waits = (f"{result.queue_wait_s.p99:.2f}" for result in (ours, arrival))
        yield (
            name,
            f"{ours.requests_per_s / arrival.requests_per_s:.3f}x",
            *waits,
            clusters[0].coordinator.counters["deferred"],
        )


TABLES = {table.__name__: table for table in (cases, others, fleet, knee, calm)}
FULL = {"hosts": (1_000_000, 500_000), "agents": (4, 8, 16, 24, 32, 48, 72), "knee_conversations": 144, "coarser": 1}
TOY = {"hosts": (1_000_000,), "agents": (2,), "knee_conversations": 2, "coarser": 16, "traces": None}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path)
    parser.add_argument("--plot", type=Path, help="draw the table `knee` into this file")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES), help="the first is the baseline")
    arguments = arguments_for(parser, TABLES, FULL, TOY)
    if not (arguments.toy or arguments.traces):
        parser.error("give --traces, or --toy.")
    for name in arguments.tables:
        print_table(name, TABLES[name](arguments))


if __name__ == "__main__":
    main()
