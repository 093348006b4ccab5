"""A small simulated cluster with real bytes, audited after every step, for tests that set up one situation."""

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.layout.groups import Group, Layout
from kvtide.sim.cluster import ClusterConfig
from kvtide.sim.faults import Faults, FaultyWorld
from kvtide.sim.seeded import Run
from kvtide.sim.world import CostModel

BLOCK, TOKEN_BYTES = 8, 512
LAYOUT = Layout((Group("full", (0,), 1, 64),), BLOCK, "fp32", 4096, 1000)
POLICIES = ["max_utilization", "guaranteed_no_evict"]


def tokens(seed, length):
    return np.random.default_rng(seed).integers(1000, size=length, dtype=np.uint32)


class Sim(Run):
    """Every answer is compared with the checking engine's reference as its request ends."""

    def __init__(self, pool_tokens, host_tokens=0, ranks=1, seed=0, layout=LAYOUT, cluster=None, **rank):
        config = RankConfig(layout, pool_tokens * TOKEN_BYTES, **rank)
        super().__init__(
            ClusterConfig(config, ranks, host_tokens * TOKEN_BYTES, **cluster or {}),
            FaultyWorld(CostModel(), seed, Faults()),
        )
        self.entries = {}
        self.calm()

    def submit(self, *arguments, **options):
        client = super().submit(*arguments, **options)
        self.entries |= self.model.entries
        return client

    @property
    def rank(self):
        return self.cluster.ranks[0].core

    def total(self, counter):
        return sum(rank.core.counters[counter] for rank in self.cluster.ranks.values())

    def run(self, prompt, count=1, **options):
        client = self.submit(prompt, count, **options)
        self.calm()
        return client.end.entry

    def until(self, condition):
        while not condition():
            assert self.clock.advance() and self.clock.now_s < 120, "it never came to that"

    def entry(self, client):
        return self.entries[client.request.handle]

    def push_to_host(self, *prompts):
        for prompt in prompts:
            self.run(prompt)
        self.run(tokens(999, self.rank.config.max_tokens - 1))

    def cancel(self, client):
        client.may_be_cut_short = True
        self.model.cancel(client.request.handle)
        self.cluster.poll_soon()
