"""For the seeded simulation: things that do not end by themselves, beside which requests must still finish."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from kvtide.core.pages.arrays import Tokens
from kvtide.core.protocol.epochs import PLAIN, Scope
from kvtide.sim.audit import require
from kvtide.sim.scenarios import pick

if TYPE_CHECKING:
    from kvtide.sim.seeded import Client, Run

ENDLESS_TOKENS = 1 << 24
STEP_S = 0.25  # long, so that a wait of seconds takes few steps
BOUND_S = 60.0  # for any wait here


class Obstacles:
    """Each case sets up an idle cluster, and checks who finishes. It ends by cancelling what is left."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._config = run.cluster.config.rank

    def check(self) -> None:
        run = self._run
        cost = self._run.world.cost
        run.world.cost = replace(cost, step_s=STEP_S)
        unequal = len({rank.max_tokens for rank in run.coordinator.cluster.ranks.values()}) > 1
        by_ranks = self._largest_rank_lost if unequal else self._leases
        pick(run.random, self._endless_streams, by_ranks, by_ranks, self._large_cap)()
        run.world.cost = cost
        for handle in list(run.model.entries):
            run.clients[handle].may_be_cut_short = True
            run.model.cancel(handle)
        run.cluster.poll_soon()
        run.calm()

    def _endless_streams(self) -> None:
        """Start more endless streams than the pools hold, and then a request that needs a whole pool."""
        run = self._run
        longest = self._config.max_tokens
        keep = run.shift_keep()
        if keep is None or longest < run.layout.max_seq_len or self._config.policy != "max_utilization":
            return
        prompts = [self._prompt(longest - 2) for _ in range(len(run.cluster.ranks) + 1)]
        streams = [stream for prompt in prompts if (stream := run.submit(prompt, ENDLESS_TOKENS, keep))]
        self._await(lambda: all(stream.tokens for stream in streams), "every endless stream gets a turn")
        self._finish([run.submit(self._prompt(longest - 2), 2)], "a request finishes beside endless streams")
        run.counters["beside_endless_streams"] += 1

    def _leases(self) -> None:
        """Take a lease on each rank, and send a request that cannot start beside any of them."""
        run = self._run
        longest = self._config.max_tokens
        if run.cluster.config.small_pool_bytes or self._config.capacity_bytes < 3 * run.layout.block_bytes:
            return
        leases = [run.submit(self._prompt(1), 1, lease_ttl_s=1000) for _ in run.cluster.ranks]
        self._await(lambda: all(lease and lease.end for lease in leases), "a lease is granted on an idle rank")
        large = run.submit(self._prompt(longest - 2), 2)
        waited_s = run.clock.now_s + 4
        self._await(lambda: run.clock.now_s > waited_s, "time passes")
        run.counters["beside_leases"] += bool(large and not large.end)
        self._finish([run.submit(self._prompt(1), 1)], "a request that fits beside a lease finishes")

    def _largest_rank_lost(self) -> None:
        """Kill the largest rank while there is a request that no other rank can hold."""
        run = self._run
        ranks = self._run.coordinator.cluster.ranks
        if not 3 < ranks[1].max_tokens < ranks[0].max_tokens:
            return
        run.submit(self._prompt(1), ranks[1].max_tokens)
        run.kill_rank(0)
        self._finish([run.submit(self._prompt(ranks[1].max_tokens - 1), 1)], "a request that still fits finishes")
        run.cluster.start_rank(0)
        run.calm()
        run.counters["beside_a_lost_rank"] += 1

    def _large_cap(self) -> None:
        """One tenant gets a short answer with a huge max_new_tokens, and must then keep its turn against a flood."""
        run = self._run
        longest = self._config.max_tokens
        keep = self._run.shift_keep()
        if keep is None or longest < run.layout.max_seq_len or "second" not in run.coordinator.shares:
            return
        prompt = self._prompt(2)
        first = run.expected(run.request(prompt, 1, PLAIN))[0]
        self._finish([run.submit(prompt, ENDLESS_TOKENS, keep, (first,))], "a request on an idle rank finishes")

        def flood() -> bool:
            while len(run.model.queue) < 3:
                run.submit(self._prompt(longest - 2), 1, scope=Scope("second"))
            return run.clock.now_s > began_s + 1

        began_s = run.clock.now_s
        self._await(flood, "time passes")
        later = run.submit(self._prompt(longest - 2), 1)
        self._await(lambda: flood() and (not later or later.end), "a tenant pays only for what it has used")
        run.counters["after_a_large_cap"] += 1

    def _prompt(self, length: int) -> Tokens:
        return self._run.random.integers(self._run.layout.vocab_size, size=max(1, length), dtype=np.uint32)

    def _finish(self, clients: "list[Client | None]", guarantee: str) -> None:
        self._await(lambda: all(not client or client.end for client in clients), guarantee)

    def _await(self, condition: Callable[[], object], guarantee: str) -> None:
        clock = self._run.clock
        began_s = clock.now_s
        while not condition():
            require(clock.advance() and clock.now_s < began_s + BOUND_S, f"progress: {guarantee}")
