"""Random clusters, small enough that everything runs short."""

from typing import TypeVar

from numpy.random import Generator

from kvtide.core.config import RankConfig
from kvtide.core.pages.footprint import Footprint
from kvtide.layout.groups import Group, Kind, Layout, State
from kvtide.sim.cluster import ClusterConfig
from kvtide.sim.faults import Faults
from kvtide.sim.world import CostModel

T = TypeVar("T")


def pick(random: Generator, *options: T) -> T:
    return options[random.integers(len(options))]


def random_layout(random: Generator) -> Layout:
    kinds: tuple[Kind, ...] = pick(
        random,
        ("full",),
        ("full",),
        ("mla", "full"),
        ("window",),
        ("full", "window"),
        ("window", "window", "full"),
        ("full", "chunked"),
        ("full", "state"),
    )
    if "state" in kinds:
        kinds = pick(random, kinds, kinds, ("state", "window", "full"), ("state",))
    groups = []
    for index, kind in enumerate(kinds):
        layers = tuple(range(3 * index, 3 * index + int(random.integers(1, 4))))
        if kind == "state":
            groups.append(Group(kind, layers, 0, 0, state=State(48, 16, "fp32", "fp32")))
        elif kind in ("window", "chunked"):
            sinks = pick(random, 0, 0, 1, 5) * (kind == "window")
            groups.append(Group(kind, layers, 1, 8, window=int(random.integers(2, 24)), sinks=sinks))
        else:
            groups.append(Group(kind, layers, 1, 8))
    return Layout(tuple(groups), pick(random, 2, 4, 4, 8), "fp32", int(random.integers(24, 64)), vocab_size=50)


def random_cluster(random: Generator) -> ClusterConfig:
    layout = random_layout(random)
    drafts = 0 if any(group.state for group in layout.groups) else pick(random, 0, 0, 1, 3)
    longest = Footprint(layout, drafts).sequence_bytes(layout.max_seq_len)
    pool_bytes = max(3 * layout.block_bytes, int(longest * pick(random, 0.6, 1, 1, 1.3, 2)))
    rank = RankConfig(
        layout,
        pool_bytes,
        policy="max_utilization" if random.random() < 0.75 else "guaranteed_no_evict",
        max_batch_size=pick(random, 2, 8, 8, 8),
        max_prefill_tokens=pick(random, 7, 32, 512),
        draft_tokens=drafts,
        async_scheduling=random.spawn(1)[0].random() < 0.3,
    )
    ranks = pick(random, 1, 1, 2, 2, 3)
    host_bytes = int(ranks * pool_bytes * pick(random, 0, 0.5, 1, 2, 4, 8))
    max_queue = pick(random, 4, 1000, 1000)
    weights = (("", 1.0), ("second", 1.0), ("third", 3.0))[: pick(random, 1, 2, 3)]
    eviction = pick(random, "learned", "lru")
    disk_bytes = host_bytes * pick(random, 0, 0, 1, 8)
    small_pool_bytes = pick(random, 0, 0, max(3 * layout.block_bytes, pool_bytes // 2))
    nodes = min(ranks, pick(random, 1, 2, 2))
    return ClusterConfig(rank, ranks, host_bytes, max_queue, eviction, weights, disk_bytes, small_pool_bytes, nodes)


def random_cost(random: Generator) -> CostModel:
    return CostModel(
        commit_bytes_per_s=pick(random, 1e6, 1e9),
        lockstep=random.random() < 0.3,
        draft_acceptance=random.random(),
        packing=pick(random, 1, 1.32, 2),
    )


def random_faults(random: Generator) -> Faults:
    rates = (random.random(5) < 0.5) * random.random(5) * 0.3
    return Faults(*[*rates.tolist(), pick(random, 0, 0, 0.003), pick(random, 0, 0, 0.1)])
