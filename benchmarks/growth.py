"""What each call and command costs on a large input, and how much more that is than on a tenth of it."""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from growth_service import coordinator, gateway, tier, with_growth
from tables import arguments_for, print_table

from kvtide import KVCache, Shortfall
from kvtide.core.config import RankConfig
from kvtide.core.pages.footprint import Footprint
from kvtide.layout.groups import Group, Layout, State
from kvtide.ops.rope import Rope
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.replay import Replay
from kvtide.sim.workload import Workload, agent_turns, synthetic
from kvtide.sim.world import CostModel, World

FULL = (Group("full", (0,), 1, 2),)  # 16 bytes a token, so that the books are all that costs
HYBRID = (
    *FULL,
    Group("window", (1,), 1, 2, window=1024),
    Group("state", (2,), 0, 0, state=State(6, 2, "fp32", "fp32")),
)
VOCABULARY, CHUNK, SHORT = 50_000, 8192, 100
ROPE = Rope({0: torch.ones(1)})
random = np.random.default_rng(0)


def layout(groups=FULL, block_size=16):
    return Layout(groups, block_size, "fp32", 1 << 21, VOCABULARY)


def tokens(count):
    return random.integers(VOCABULARY, size=count)


def cache_of(room, groups=FULL, block_size=16, sequences=4):
    """With room for so many tokens in each tier."""
    shape = layout(groups, block_size)
    size = (room // block_size + 16) * shape.block_bytes
    return KVCache(shape, device_bytes=size, host_bytes=max(size, 1 << 20), max_sequences=sequences + 4, rope=ROPE)


def run(cache, sequences, new=None):
    cache.commit(cache.extend(sequences, new))
    return sequences


def prompt(count, **shape):
    return cache_of(4 * count, **shape), count, []


def crowd(count):
    cache = cache_of(32 * count + 8 * SHORT, sequences=count)
    return cache, SHORT, run(cache, [cache.open(tokens(8)) for _ in range(count)])


def suspended(count):
    """They fill the pool. With no host tier, each keeps its pages until the room is needed."""
    cache = KVCache(layout(), device_tokens=16 * max(count, 32), max_sequences=count + 4, rope=ROPE)
    for sequence in run(cache, [cache.open(tokens(8)) for _ in range(count)]):
        cache.suspend(sequence)
    return cache, SHORT, []


def forks(count, *, deep):
    cache = cache_of(48 * count + 8 * SHORT, sequences=count)
    tree = run(cache, [cache.open(tokens(SHORT))])
    while len(tree) < count:
        tree += run(cache, [cache.fork(tree[-1])], [tokens(16)]) if deep else [cache.fork(tree[0])]
    return cache, SHORT, tree


def pool(blocks):
    cache = cache_of(blocks, block_size=1)
    for _ in range(10):
        cache.close(*run(cache, [cache.open(tokens(blocks // 10))]))
    return cache, SHORT, []


# Each gives a cache, the length of the sequence whose calls are timed, and the others that decode beside it.
STATES = {
    "prompt": (1_000_000, prompt),
    "hybrid": (1_000_000, partial(prompt, groups=HYBRID)),
    "block 1": (100_000, partial(prompt, block_size=1)),
    "block 4096": (1_000_000, partial(prompt, block_size=4096)),
    "running": (10_000, crowd),
    "suspended": (10_000, suspended),
    "wide tree": (10_000, partial(forks, deep=False)),
    "deep tree": (1000, partial(forks, deep=True)),
    "pool": (2_000_000, pool),
}


def tour(cache, length, others, rounds):
    """By call, the median of its seconds."""
    seconds = defaultdict(list)

    def timed(name, call, *arguments, **options):
        start = time.thread_time()
        result = call(*arguments, **options)
        seconds[name].append(time.thread_time() - start)
        assert not isinstance(result, Shortfall), name
        return result

    for _ in range(rounds):
        text = tokens(length).tolist()
        sequence = timed("`open`, a miss", cache.open, text)
        while sequence.computed < length:
            step = timed("`extend`, a chunk", cache.extend, [sequence], limit=CHUNK)
            timed("`write`", cache.write, step, 0, *torch.zeros(2, len(step.tokens), 1, 2))
            timed("`commit`, a chunk", cache.commit, step)
        step = timed("`extend`, a token each", cache.extend, [*others, sequence], [[1]] * (len(others) + 1))
        timed("`read`", cache.read, sequence, 0)
        timed("`commit`, a token each", cache.commit, step)
        timed("`view`", cache.view, 0)
        timed("`Handle.tokens`", getattr, sequence, "tokens")
        child = timed("`fork`", cache.fork, sequence)
        if cache.layout.groups == FULL:
            timed("`remove`, the last token", cache.remove, child, length, length + 1)
            timed("`shift`, the first half", cache.shift, child, 0, length // 2)
        cache.close(child)
        timed("`suspend`", cache.suspend, sequence)
        timed("`usage`", cache.usage)
        timed("`resume`", cache.resume, sequence)
        timed("`close`", cache.close, sequence)
        cache.close(timed("`open`, a hit", cache.open, text))
    timed("`compact`", cache.compact)
    timed("`shrink`, to half", cache.shrink, device_bytes=cache.usage().device.total // 2)
    timed("`shutdown`", cache.shutdown)
    return {name: median(times) for name, times in seconds.items()}


def library(arguments):
    columns = []
    for size, make in STATES.values():
        size = max(20, size // arguments.scale)
        small, large = (tour(*make(count), arguments.rounds) for count in (size // 10, size))
        columns.append({name: with_growth(small[name], large[name]) for name in large})
    yield "ms", *STATES
    for name in columns[0]:
        yield name, *(column.get(name, "") for column in columns)


def replay(requests, pool_tokens, shape, ranks=1, host_tokens=0, **more):
    pool_bytes, host_bytes = (count // shape.block_size * shape.block_bytes for count in (pool_tokens, host_tokens))
    config = ClusterConfig(RankConfig(shape, pool_bytes, **more), ranks, host_bytes)
    return timed_run(Cluster(config, World(CostModel())), Workload(requests))


def timed_run(cluster, workload, **hooks):
    """The seconds that a whole run takes, and its outcome."""
    start = time.thread_time()
    outcome = Replay(cluster, workload, **hooks).run()
    assert outcome.finished == len(workload.requests)
    return time.thread_time() - start, outcome


def long_prompts(count, **shape):
    """Two fill the pool as they start, so that one is suspended."""
    shape = layout(**shape)
    room = 2 * Footprint(shape).sequence_bytes(count + 160) // shape.block_bytes * shape.block_size
    return replay(synthetic(2, count, 256), room, shape, host_tokens=4 * count + (1 << 16))


def agents(count):
    """They outgrow the cache four times over, so most are deferred."""
    shape = layout()
    config = ClusterConfig(RankConfig(shape, 16 * count * shape.block_bytes + (1 << 16)), 1, 0)
    return timed_run(Cluster(config, World(CostModel())), Workload(agent_turns(count, 4, 1024, 8, 1), agents=count))


def drain(count):
    """One of two nodes is drained when the one short request ends. There is a rank for each 64."""
    shape = layout()
    rank = RankConfig(shape, 4096 * shape.block_bytes)
    cluster = Cluster(ClusterConfig(rank, 2 + count // 64, 64 * rank.pool_bytes, nodes=2), World(CostModel()))
    workload = Workload([*synthetic(1, 8, 30), *synthetic(count, 100, 300)])
    drains = [partial(cluster.coordinator.drain, "node", draining=True)]
    seconds, outcome = timed_run(cluster, workload, on_end=lambda: drains and drains.pop()())
    assert cluster.coordinator.counters["moves"] or count == 1  # which may run on the other node
    return seconds, outcome


RUNS = {
    "two prompts of {:,} tokens": (1_000_000, long_prompts),
    "the same, hybrid": (1_000_000, partial(long_prompts, groups=HYBRID)),
    "two of {:,}, in blocks of 1": (100_000, partial(long_prompts, block_size=1)),
    "{:,} tiny requests at once": (10_000, lambda count: replay(synthetic(count, 8, 4), 8192, layout())),
    "{:,} in one batch": (
        10_000,
        lambda count: replay(synthetic(count, 8, 200), 256 * count, layout(), max_batch_size=count),
    ),
    "{:,} ranks, 32 requests each": (64, lambda ranks: replay(synthetic(32 * ranks, 200, 20), 8192, layout(), ranks)),
    "100 requests on {:,} blocks": (4_000_000, lambda blocks: replay(synthetic(100, 200, 20), 16 * blocks, layout())),
    "{:,} agents, 4 turns each": (2000, agents),
    "a drain among {:,} sequences": (4000, drain),
}


def simulator(arguments):
    yield "run", "a tenth, s", "all, s", "growth", "steps", "suspensions"
    for name, (size, make) in RUNS.items():
        size = max(size // arguments.scale, 10)
        (small, _), (large, outcome) = make(size // 10), make(size)
        yield (
            name.format(size),
            f"{small:.2f}",
            f"{large:.2f}",
            f"{large / small:.1f}x",
            f"{outcome.steps:,}",
            outcome.suspensions,
        )


def command_seconds(line):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "kvtide_service", *line.split()], check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


def commands(arguments):
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text('{"model_type": "llama", "max_position_embeddings": 2097152}')
        trace = Path(folder, "trace.jsonl")
        lines = (
            {"timestamp": at, "input_length": 1024, "output_length": 4, "hash_ids": [at % 50, 50 + at]}
            for at in range(2000)
        )
        trace.write_text("\n".join(map(json.dumps, lines)))
        lines = {
            "--help": (),
            "plan --device-tokens {0} --isl {0} --osl 1 --ranks 64": (100_000, 1_000_000),
            "simulate --device-tokens 9000 --isl 8 --osl 4 --requests {}": (1000, 10_000),
            f"simulate --sweep --trace {trace} --requests {{}}": (200, 2000),
            "doctor": (),
            "bench transfer --size {}MiB": (25, 256),
        }
        yield "`kvtide`", "a tenth, s", "all, s"
        for line, sizes in list(lines.items())[: arguments.commands]:
            model = f" --model {folder}" * line.startswith(("plan", "simulate"))
            seconds = [f"{command_seconds(line.format(size) + model):.1f}" for size in sizes or [0]]
            yield f"`{line.format(*sizes[-1:]).replace(str(trace), 'FILE')}`", *["", *seconds][-2:]


TABLES = {
    "library": library,
    "simulator": simulator,
    "commands": commands,
    "coordinator": coordinator,
    "tier": tier,
    "gateway": gateway,
}

if __name__ == "__main__":
    full, toy = {"scale": 1, "rounds": 3, "commands": None}, {"scale": 1000, "rounds": 1, "commands": 1}
    arguments = arguments_for(argparse.ArgumentParser(description=__doc__), TABLES, full, toy)
    torch.set_num_threads(1)
    for name in arguments.tables:
        print_table(name, TABLES[name](arguments))
