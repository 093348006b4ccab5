"""Hit rates beside the baselines. Every figure is simulated.

python benchmarks/eviction.py headline|sizes|whole|placement [--mooncake FILE] [--weka FILE] [--only TEXT]

The whole simulator runs, with blocks of 512 and requests in order of arrival. `whole` and `headline` simulate 16 steps
as one. Learned eviction has one set of parameters, which was chosen with these traces in view.
"""

import argparse
import heapq
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.policy.eviction_policies import new_eviction_policy
from kvtide.core.protocol.prefix import Prefix
from kvtide.layout.groups import Group, Layout
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.replay import Replay
from kvtide.sim.sweep import hit_tokens, keyed
from kvtide.sim.traces import Selection, load_trace, read_trace
from kvtide.sim.workload import Workload, conversations, documents, with_system_prompt
from kvtide.sim.world import CostModel, World

BLOCK, RANKS, MILLION = 512, 4, 1_000_000
LAYOUT = Layout((Group("mla", tuple(range(61)), 1, 576),), BLOCK, "bf16", 1 << 20, 129280)
PACKING = 1.294  # measured, in docs/transfer.md
STRIDE = 16  # steps that are simulated as one, to save time
WEKA_SELECTION = Selection(64, min_turns=5, max_turns=20, max_tokens=131_072, max_think_s=60, subagents=False)


def by_prefix(coordinator):
    """The rank with the longest prefix, and of those the one with least work. It waits for that rank."""
    footprint, ranks = coordinator.models[0].footprint, coordinator.cluster.ranks

    def route(entry):
        prefix, work = Prefix.of(entry.request, footprint), dict.fromkeys(ranks, 0)
        for other in coordinator.entries():
            work[next(at for at in (other.rank, other.suspended_on, other.pinned_rank) if at is not None)] += len(
                other.request.tokens
            )
        match = coordinator.cluster.directory.match(prefix, footprint)
        hits = {at: r.cached_tokens(match)[1] for at, r in ranks.items()}
        # One shared block, as of a short system prompt, would draw every request to the first rank.
        return max(ranks, key=lambda at: (hits[at] * (hits[at] > BLOCK), -work[at]))

    return route


def round_robin(coordinator):
    turns = count()
    return lambda entry: next(turns) % RANKS


def replay(workload, device_tokens, host_tokens, eviction="learned", ranks=RANKS, stride=1, router=None, packing=1.0):
    """The whole simulator, ready to run. `device_tokens` is of all the ranks together.

    A step stands for `stride` steps: it takes as long, and prefills and generates as much, by drafts that never fail.
    """
    pool_bytes = device_tokens // ranks * LAYOUT.bytes_per_token
    rank = RankConfig(LAYOUT, pool_bytes, max_prefill_tokens=8192 * stride, draft_tokens=stride - 1)
    config = ClusterConfig(rank, ranks, host_tokens * LAYOUT.bytes_per_token, eviction=eviction, order="arrival")
    cluster = Cluster(config, World(CostModel(step_s=0.03 * stride, packing=packing, draft_acceptance=1)))
    if router:
        route, submit = router(cluster.coordinator), cluster.model.submit
        cluster.model.submit = lambda entry: setattr(entry, "pinned_rank", route(entry)) or submit(entry)
    return Replay(cluster, workload)


def optimum(requests, blocks):
    """Evict what is needed furthest ahead."""
    upcoming, later = [], {}
    for at, request in reversed(list(enumerate(requests))):
        upcoming.append([later.get(key, len(requests)) for key in request.keys])
        later.update(dict.fromkeys(request.keys, at))
    cache, heap, hits = {}, [], 0
    for request, uses in zip(requests, reversed(upcoming), strict=True):
        hits += len(list(takewhile(cache.__contains__, request.keys)))
        for depth, (key, use) in enumerate(zip(request.keys, uses, strict=True)):
            cache[key] = item = (-use, -depth, key)
            heapq.heappush(heap, item)
        while len(cache) > blocks:
            if cache.get((item := heapq.heappop(heap))[2]) == item:
                del cache[item[2]]
    return hits * BLOCK


def headline(arguments):
    """Mooncake's trace at its own pace, with the bytes of 2M tokens in all."""
    workload = Workload(read_trace(arguments.mooncake))
    yield "setup", "hit rate", "balance", "estimate at 2x", "p99 wait, s"
    for name, tiers, options in (
        ("private LRUs, round robin", (2, 0), {"eviction": "lru", "router": round_robin}),
        ("private LRUs, prefix routing", (2, 0), {"eviction": "lru", "router": by_prefix}),
        ("kvtide lru", (1, 1), {"eviction": "lru"}),
        ("kvtide learned", (1, 1), {}),
        ("kvtide learned, packed", (1, 1), {"packing": PACKING}),
        ("kvtide learned, packed, mostly host memory", (0.75, 1.25), {"packing": PACKING}),
        ("kvtide learned, twice the size", (2, 2), {}),
    ):
        if arguments.only in name:
            got = replay(workload, *(int(MILLION * size) for size in tiers), stride=STRIDE, **options).run()
            yield name, got.hit_rate, got.balance, got.estimated_hit_rates[2], got.queue_wait_s.p99


def document_ids(requests, count):
    """Which document each request is about, by pattern. The popular ones are drawn from `count`."""
    random, at = np.random.default_rng(0), np.arange(requests)

    def popular():
        weights = 1 / np.arange(1, count + 1) ** 0.9
        return random.choice(count, requests, p=weights / weights.sum())

    twice = 10_000 + at // 2 - at % 2 * (count // 40)
    return {
        "scans": np.where(at % count >= 0.6 * count, 10_000 + at, popular()),
        "loop": at % (count * 2 // 5),
        "shifting": popular() + at // count * count,
        "drifting": at // 4 + random.integers(count // 5, size=requests),
        "switching": np.where(at < requests // 2, popular(), twice),
    }


def traces(arguments):
    for name, path in (("mooncake", arguments.mooncake), ("weka", arguments.weka)):
        if path and arguments.only in name:
            yield name, read_trace(path)
    yield from ((name, documents(ids, 16)) for name, ids in document_ids(6000, 1000).items() if arguments.only in name)


def sizes(arguments):
    """The quick replay. An estimate is of the next row's hit rate, where that is twice the size."""
    yield "trace", "M tokens", "lru", "learned", "ratio", "first half", "second half", "estimate at 2x", "optimum"
    for name, trace in traces(arguments):
        requests = keyed(trace, BLOCK)
        total, half = sum(request.prompt_tokens for request in requests), len(requests) // 2
        for size in (0.5, 1, 2, 4, 10, 20):
            blocks = int(size * MILLION) // BLOCK
            forecast = new_eviction_policy("learned", BLOCK, blocks)
            lru, learned = (
                hit_tokens(requests, f, BLOCK, blocks) for f in (new_eviction_policy("lru", BLOCK, blocks), forecast)
            )
            parts = slice(None), slice(half), slice(half, None)
            ratios = [learned[part].sum() / lru[part].sum() if lru[part].any() else "-" for part in parts]
            imagined = forecast.estimates()
            estimate = (learned.sum() + imagined[2] - imagined[1]) / total
            best = optimum(requests, blocks) / total if arguments.optimum else "-"
            yield name, str(size), lru.sum() / total, learned.sum() / total, *ratios, estimate, best


def whole(arguments):
    """The whole simulator, learned beside LRU. `held` is the share of the pools that running requests hold."""
    yield "workload", "ranks", "device + host, M tokens", "clients", "held", "lru", "learned", "ratio"
    for name, workload, ranks, tiers in workloads(arguments):
        row = name, str(ranks), "{} + {}".format(*tiers), str(workload.clients or "-")
        if arguments.only in " ".join(row):
            memory = [int(MILLION * size) for size in tiers]
            lru, learned = (replay(workload, *memory, policy, ranks, STRIDE) for policy in ("lru", "learned"))
            rates = lru.run().hit_rate, learned.run().hit_rate
            held = np.mean([sample.device_held for sample in lru.samples])
            yield *row, f"{held:.0%}", *rates, f"{rates[1] / rates[0]:.2f}" if rates[0] else "-"


def workloads(arguments):
    """Each with its ranks, and the millions of tokens on the devices and in the host tier."""
    if arguments.mooncake:
        for tiers in (1, 1), (2, 2):
            yield "mooncake", Workload(read_trace(arguments.mooncake)), RANKS, tiers
    if arguments.weka:
        turns = load_trace(arguments.weka, selection=WEKA_SELECTION).requests
        for agents, ranks, tiers in (32, 1, (0.45, 0.5)), (16, 2, (0.6, 0.6)), (32, 4, (1.6, 1)):
            yield "weka", Workload(turns, agents=agents), ranks, tiers
    made = {name: documents(ids, 8) for name, ids in document_ids(2000, 500).items()}
    made["conversations"] = conversations(250, 8)
    for name in "loop", "conversations":
        made[f"{name}, system prompt"] = with_system_prompt(made[name], 20)
    for name, requests in made.items():
        yield name, Workload(requests, 16), RANKS, (0.25, 0.25)
        yield name, Workload(requests, 48), RANKS, (0.5, 0)


def placement(arguments):
    """Clients that send again as soon as they are answered, to pools that are roomy or that they fill."""
    yield "workload", "pools", "placement", "hit rate", "balance", "tokens/s"
    for name, requests in (
        ("one hot prefix", documents(np.zeros(1000, np.int64), 8, 2000)),
        ("many conversations", conversations(256, 8)),
    ):
        for pools, tiers in (("roomy", (4, 0)), ("tight", (1, 0)), ("full, host tier", (0.4, 2))):
            for rule, router in (("kvtide", None), ("prefix alone", by_prefix)):
                if arguments.only in f"{name} {pools} {rule}":
                    memory = (int(MILLION * size) for size in tiers)
                    got = replay(Workload(requests, 128, ramp_s=10), *memory, router=router).run()
                    yield name, pools, rule, got.hit_rate, got.balance, f"{got.tokens_per_s:,.0f}"


def main():
    tables = {table.__name__: table for table in (headline, sizes, whole, placement)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--mooncake", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("--weka", type=Path, help="WEKA's traces")
    parser.add_argument("--optimum", action="store_true", help="add the offline optimum to sizes, which is slow")
    parser.add_argument("--only", default="", help="run only the rows that contain this text")
    arguments = parser.parse_args()
    if arguments.table == "headline" and not arguments.mooncake:
        parser.error("headline needs --mooncake FILE")
    for number, row in enumerate(tables[arguments.table](arguments)):
        print("|", " | ".join(cell if isinstance(cell, str) else f"{cell:.3f}" for cell in row), "|", flush=True)
        if not number:
            print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
