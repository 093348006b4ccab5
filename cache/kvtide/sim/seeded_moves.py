"""The seeded simulation's drains: sequences of every kind move to another node, with or without faults."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from kvtide.sim.audit import require
from kvtide.sim.faults import Faults
from kvtide.sim.node import SimNode
from kvtide.sim.scenarios import pick

if TYPE_CHECKING:
    from kvtide.sim.seeded import Run

WATCH_S = 0.5  # between looks at whether the node can be stopped, as in the service
DRAIN_S = 30.0


class Drain:
    """Does what the service does: it stops the node once that is idle or the time is over. Then a new node joins."""

    def __init__(self, run: "Run", node: SimNode, limit_s: float) -> None:
        self.is_over = False
        self.started_over = 0  # sequences that were still there in the end
        self._run = run
        self._node = node
        self._coordinator = run.coordinator
        self._by_s = run.clock.now_s + limit_s
        run.counters["drains"] += 1
        run.coordinator.drain(node.name, draining=True, now_s=run.clock.now_s, by_s=self._by_s)
        run.cluster.poll_soon()
        run.clock.after(WATCH_S, self._watch)

    def undo(self) -> None:
        if not self.is_over:
            self.is_over = True
            self._coordinator.drain(self._node.name, draining=False)
            self._run.cluster.poll_soon()

    def _watch(self) -> None:
        run = self._run
        cluster = self._run.cluster
        if self.is_over or run.coordinator is not self._coordinator:
            self.is_over = True
        elif run.clock.now_s < self._by_s and not run.coordinator.is_idle(self._node.name):
            run.clock.after(WATCH_S, self._watch)
        else:
            here = [index for index, rank in cluster.ranks.items() if rank.node is self._node]
            entries = run.model.entries.values()
            self.started_over = sum(entry.rank in here or entry.suspended_on in here for entry in entries)
            for index in here:
                run.kill_rank(index)
            cluster.start_host(cluster.nodes.index(self._node))
            self.undo()
            for index in here:
                cluster.start_rank(index)


class Moves:
    def __init__(self, run: "Run", faults: Faults) -> None:
        self._run = run
        self._faults = faults
        self._random = run.random

    def check(self) -> None:
        run = self._run
        self._longest = min(rank.max_tokens for rank in run.coordinator.cluster.ranks.values())
        if len(run.cluster.nodes) > 1 and self._longest >= 8:
            self._under_faults()
            self._without_faults()

    def _under_faults(self) -> None:
        """The usual guarantees must hold, whatever is lost in the middle of a move."""
        run = self._run
        random = self._random
        run.world.faults = self._faults
        for _ in range(random.integers(2, 7)):
            self._submit()
        self._advance(0.3 * random.random())
        node = run.cluster.nodes[random.integers(len(run.cluster.nodes))]
        drain = Drain(run, node, pick(random, 0.3, 2, DRAIN_S, DRAIN_S))
        acts: list[Callable[[], object]] = [run.meddle, run.meddle, run.controls.call, drain.undo, self._submit]
        for _ in range(random.integers(4)):
            run.clock.after(0.2 + random.random(), pick(random, *acts))
        self._advance(2)
        run.calm()

    def _without_faults(self) -> None:
        """One sequence, for which the other node has room, must move without computing any token twice."""
        run = self._run
        cluster = self._run.cluster
        needs_bytes = 2 * run.layout.block_bytes
        if min(node.host.slots.grant_bytes for node in cluster.nodes) < needs_bytes:
            return
        moves = run.coordinator.counters["moves"]
        recomputed = self._recomputed_tokens()
        run.world.spoils = False
        if (handle := self._submit(pinned_rank=0)) is None:
            return
        self._advance(0.2 * self._random.random())
        drain = Drain(run, cluster.nodes[0], DRAIN_S)
        run.calm()
        run.world.spoils = True
        run.counters["clean_moves"] += run.coordinator.counters["moves"] - moves
        ended = run.clients[handle].end
        require(ended and not ended.cause and not drain.started_over, "moves: a drain leaves no sequence behind")
        require(self._recomputed_tokens() == recomputed, "moves: a drain recomputes no token")

    def _recomputed_tokens(self) -> int:
        ranks = self._run.cluster.ranks.values()
        return sum(
            rank.core.counters["recomputed_tokens"] for rank in ranks if rank.node is not self._run.cluster.nodes[0]
        )

    def _submit(self, pinned_rank: int | None = None) -> int | None:
        """Submit a request with a long answer, which shifts its context if it can, and return its handle."""
        run = self._run
        random = self._random
        length = int(random.integers(1, self._longest // 2))
        prompt = random.integers(run.layout.vocab_size, size=length, dtype=np.uint32)
        keep = run.shift_keep() if self._longest >= run.layout.max_seq_len and random.random() < 0.5 else None
        count = self._longest - length + (0 if keep is None else 40)
        client = run.submit(prompt, count, keep, scope=run.controls.random_scope(), pinned_rank=pinned_rank)
        return client.request.handle if client else None

    def _advance(self, duration_s: float) -> None:
        clock = self._run.clock
        end_s = clock.now_s + duration_s
        while clock.now_s < end_s and clock.advance():
            pass
