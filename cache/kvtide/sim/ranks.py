"""The simulated ranks: the real scheduler and runner, stepped in virtual time."""

import math
from collections import deque
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from kvtide.core.batch import Batch, Sampled
from kvtide.core.rank.host_client import HostLost
from kvtide.core.rank.scheduler import AddCounts, CoordinatorChanged, Rank, RankInput
from kvtide.sim.node import SimNode
from kvtide.sim.world import CountingEngine, CrashError, Link

if TYPE_CHECKING:
    from kvtide.sim.cluster import Cluster

RETRY_S = 0.05  # a rank that has work but no batch looks again after this long


class SimRank:
    """One rank's process: its scheduler, its engine, and its streams to the coordinator and the host tier.

    Most steps only decode, and `Rank.quiet_steps` says how many such steps lie ahead. With `Cluster.merges_steps`
    they still take their virtual time one by one, but they are committed together, which gives the same results.
    """

    def __init__(self, index: int, core: Rank, node: SimNode, team: "Team", cluster: "Cluster") -> None:
        self.index = index
        self.core = core
        self.node = node
        self.team = team
        self._cluster = cluster
        self.runner, self.engine = cluster.world.equip(core)
        self.inbox: list[RankInput] = []
        self.batch: Batch | None = None  # the last that was scheduled
        self.step_s = 0.0  # how long the current step takes, or 0 without a batch
        self.merged_steps = 0  # begun since `batch`, and to be committed with it
        self._quiet_steps = 0  # the most that may be merged
        self._launched: deque[list[tuple[Batch, Sampled]]] = deque()  # the results of the steps in flight
        self._last_tokens = np.zeros(core.config.max_batch_size, np.uint32)  # by row, for async scheduling
        self.up, self.down = (Link(cluster.clock, cluster.world.message_s) for _ in range(2))  # the coordinator's

    def connect_to_host(self) -> None:
        """Connect to the node's current host tier, forgetting any earlier one."""
        self.core.handle(HostLost())
        self.runner.mover = self._cluster.world.mover(self.runner, self.node.arena, self.team.wake)
        self.host = self.node.connect(self.core.incarnation, self.deliver)

    def deliver(self, message: RankInput) -> None:
        self.inbox.append(message)
        self.team.wake()

    def step(self) -> None:
        """End the oldest step in flight, if it is due, and begin the next."""
        try:
            if self.merged_steps < self._quiet_steps and not self.inbox:
                self._merge_step()
            elif self.core.config.async_scheduling:
                if len(self._launched) == 2 or (self._launched and not self.batch):
                    self._commit(self._launched.popleft())
                if batch := self._schedule():
                    self._launched.append(self.runner.launch(batch, self._forward_ahead))
            else:
                if self.batch and self.merged_steps:
                    sampled = cast(CountingEngine, self.engine).decode(self.batch, 1 + self.merged_steps)
                    self._commit([(self.batch, sampled)])
                elif self.batch:  # as late as possible, so that copies can overtake it
                    self._commit(self.runner.launch(self.batch, self.engine.forward))
                self._schedule()
        except CrashError:
            self._cluster.on_crash(self.index)
        else:
            self._cluster.on_step(self)

    def _merge_step(self) -> None:
        cluster = self._cluster
        cluster.last_output_s = cluster.clock.now_s
        self.merged_steps += 1
        if self.batch and cluster.world.cost.kv_bytes_per_s:  # each step reads one more token than the last
            self.step_s = cluster.world.cost.duration_s(self.batch, self.merged_steps)

    def _schedule(self) -> Batch | None:
        for message in self.inbox:
            self.core.handle(message)
            if isinstance(message, CoordinatorChanged):
                self._cluster.register_rank(self)
        self.inbox.clear()
        actions = self.runner.plan(self._cluster.clock.now_s)
        if actions.to_host:
            self.host.send(actions.to_host)
        if actions.report:
            self.up.send(partial(self._cluster.receive, self.index, actions.report))
        batch = self.batch = actions.batch
        self.step_s = self._cluster.world.cost.duration_s(batch) if batch else 0.0
        self.merged_steps = self._quiet_steps = 0
        if batch and self._cluster.merges_steps and (steps := self.core.quiet_steps(batch)):
            self._quiet_steps = min(steps, cast(CountingEngine, self.engine).steps_before_stop(batch))
        return batch

    def _commit(self, results: list[tuple[Batch, Sampled]]) -> None:
        cluster = self._cluster
        cluster.last_output_s = cluster.clock.now_s
        for part, sampled in results:
            cluster.on_output(self, self.core.commit(part, sampled, self.merged_steps))

    def _forward_ahead(self, batch: Batch) -> Sampled:
        """Run a batch with its placeholders filled from the last step's tokens, as a device would do."""
        if batch.placeholders is None:  # the runner's probe
            return self.engine.forward(batch)
        ahead = batch.select(batch.placeholders[batch.rows])
        history = batch.history.copy()
        history[ahead.rows, ahead.starts] = self._last_tokens[ahead.rows]
        self.core.handle(AddCounts({"placeholders": len(ahead.rows)}))
        sampled = self.engine.forward(replace(batch, history=history))
        self._last_tokens[batch.rows.repeat(sampled.counts)] = sampled.tokens
        return sampled


class Team:
    """Ranks that start and end their steps together."""

    def __init__(self, cluster: "Cluster") -> None:
        self.ranks: dict[int, SimRank] = {}
        self._clock = cluster.clock
        self._next_step_s = math.inf
        self._stepping = False

    def wake(self) -> None:
        """Step now, unless a step is under way."""
        if not self._stepping:
            self._schedule_step(0)

    def _schedule_step(self, delay_s: float) -> None:
        if (time_s := self._clock.now_s + delay_s) < self._next_step_s:
            self._next_step_s = time_s
            self._clock.at(time_s, partial(self._step, time_s))

    def _step(self, time_s: float) -> None:
        if self._next_step_s != time_s:
            return
        self._next_step_s = math.inf
        duration_s = 0.0
        for rank in list(self.ranks.values()):
            rank.step()
            duration_s = max(duration_s, rank.step_s)
        self._stepping = duration_s > 0
        if self._stepping or any(rank.core.busy for rank in self.ranks.values()):
            self._schedule_step(duration_s or RETRY_S)
