"""The simulated ranks: the real scheduler and runner, stepped in virtual time."""

import math
from functools import partial
from typing import TYPE_CHECKING

from kvtide.core.batch import Batch
from kvtide.core.protocol.host import FromHost, Grant, Slots
from kvtide.core.protocol.rank import ToRank
from kvtide.core.rank.scheduler import Rank
from kvtide.sim.clock import Link
from kvtide.sim.node import SimNode
from kvtide.sim.world import CrashError

if TYPE_CHECKING:
    from kvtide.sim.cluster import Cluster

RETRY_S = 0.05  # a rank that has work but no batch looks again after this long


class SimRank:
    def __init__(self, index: int, core: Rank, node: SimNode, team: "Team", cluster: "Cluster") -> None:
        self.index = index
        self.core = core
        self.node = node
        self.team = team
        self._cluster = cluster
        self.runner, self.engine = cluster.world.equip(core)
        self.inbox: list[ToRank | FromHost | None] = []  # None means that there is a new coordinator
        self.batch: Batch | None = None
        self.up, self.down = (Link(cluster.clock, cluster.world.message_s) for _ in range(2))  # the coordinator's

    def connect_to_host(self) -> None:
        """Connect to the node's current host tier, forgetting any earlier one."""
        self.core.host_client.host_lost()
        self.runner.mover = self._cluster.world.mover(self.runner, self.node.arena, self.team.wake)
        self.host = self.node.connect(self.core.incarnation, self.deliver)

    def deliver(self, message: ToRank | FromHost | None) -> None:
        self.inbox.append(message)
        self.team.wake()

    def step(self) -> None:
        """End the current step, if there is one, and begin the next."""
        core, cluster = self.core, self._cluster
        if self.batch:
            try:
                outputs = self.runner.run(self.batch, self.engine.forward)
            except CrashError:
                cluster.on_crash(self.index)
                return
            cluster.last_output_s = cluster.clock.now_s
            if cluster.on_output:
                for output in outputs:
                    self.up.send(partial(cluster.on_output, output))
        for message in self.inbox:
            if message is None:
                core.start_over()
                cluster.register_rank(self)
            elif isinstance(message, Grant | Slots):
                core.host_client.handle(message)
            else:
                core.handle(message)
        self.inbox.clear()
        self.batch = self.runner.plan(cluster.clock.now_s)
        if core.host_client.to_host:
            self.host.send(core.host_client.to_host)
            core.host_client.to_host = []
        if report := core.report(idle=self.batch is None):
            self.up.send(partial(cluster.rank_reports, self.index, report))
        cluster.on_step(self)


class Team:
    """Ranks that start and end their steps together."""

    def __init__(self, cluster: "Cluster") -> None:
        self.ranks: dict[int, SimRank] = {}
        self._clock = cluster.clock
        self._world = cluster.world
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
            if rank.batch:
                duration_s = max(duration_s, self._world.cost.duration_s(rank.batch))
        self._stepping = duration_s > 0
        if self._stepping or any(rank.core.busy for rank in self.ranks.values()):
            self._schedule_step(duration_s or RETRY_S)
