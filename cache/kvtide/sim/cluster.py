"""kvtide in virtual time: the real coordinator, and its streams to the simulated nodes and ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, cast

from kvtide.core.config import RankConfig
from kvtide.core.coordinator.config import CoordinatorConfig
from kvtide.core.coordinator.coordinator import TICK_S, Coordinator
from kvtide.core.coordinator.outputs import Ended, Started, Target
from kvtide.core.host.interfaces import Store
from kvtide.core.host.tier import HostTier
from kvtide.core.pages.arrays import Tokens
from kvtide.core.protocol.connector import Relayed
from kvtide.core.protocol.host import COORDINATOR, HostReport
from kvtide.core.protocol.rank import Output, RankReport, ToRank
from kvtide.core.rank.scheduler import CoordinatorChanged, Rank
from kvtide.sim.node import SimNode
from kvtide.sim.ranks import SimRank, Team
from kvtide.sim.world import Link, World


@dataclass(frozen=True)
class ClusterConfig:
    rank: RankConfig
    ranks: int
    host_bytes: int
    max_queue: int = 1 << 30
    eviction: str = "learned"
    weights: tuple[tuple[str, float], ...] = (("", 1.0),)  # by tenant
    disk_bytes: int = 0  # for each node
    small_pool_bytes: int = 0  # if set, the pool of every rank but the first
    nodes: int = 1  # the ranks are dealt out to them in turn
    expert_parallel: bool = False  # whoever kills a rank must kill all of them
    order: Literal["conversation", "arrival"] = "conversation"
    max_wait_s: float | None = None
    connector_slab_bytes: int = 0  # if set, the host tiers serve connectors, which bring their own models and pages
    store: Callable[[], Store] | None = None  # opens it for a host tier. Its owner must drive the syncs
    store_sync_s: float | None = None


class Cluster:
    """A simulated service. To use it, set the `on_` hooks, submit requests to `model`, and call `poll_soon`."""

    def __init__(
        self, config: ClusterConfig, world: World, make_rank: Callable[[RankConfig, int], Rank] = Rank
    ) -> None:
        self.config = config
        self.world = world
        self.clock = world.clock
        self._incarnations = world.incarnations
        self._make_rank = make_rank
        self._start_coordinator()
        self.nodes = [
            SimNode(f"node {index}" if index else "node", config, world, len(range(index, config.ranks, config.nodes)))
            for index in range(config.nodes)
        ]
        self.on_notice: Callable[[Started | Ended], None] = lambda notice: None
        self.on_output: Callable[[SimRank, Output], None] = lambda rank, output: None
        self.on_step: Callable[[SimRank], None] = lambda rank: None
        self.on_crash: Callable[[int], None] = lambda index: None  # it must kill that rank
        self.ranks: dict[int, SimRank] = {}
        self.last_output_s = 0.0
        self.merges_steps = False  # see `SimRank`. It needs the plain `World`, whose engine only counts
        lockstep = Team(self)
        self._teams = [lockstep if world.cost.lockstep else Team(self) for _ in range(config.ranks)]
        self._poll_is_due = False
        self._ticking = False
        for index in range(len(self.nodes)):
            self.start_host(index)
        self.coordinator.begin()
        for index in range(config.ranks):
            self.start_rank(index)

    @property
    def host(self) -> HostTier:
        """The host tier of the first node."""
        return self.nodes[0].host

    def start_host(self, index: int = 0) -> None:
        """Start the host tier of a node, killing any that it has."""
        node = self.nodes[index]
        node.start(next(self._incarnations))
        self._register_node(node)
        for rank in self.ranks.values():
            if rank.node is node:
                rank.connect_to_host()

    def restart_coordinator(self) -> bool:
        """Replace the coordinator, and drop its messages in flight. Returns whether the cache is still warm."""
        self._start_coordinator()
        for node in self.nodes:
            self._register_node(node)
        for rank in self.ranks.values():
            rank.up.open = rank.down.open = False
            rank.deliver(CoordinatorChanged())
        return self.coordinator.begin()

    def start_rank(self, index: int) -> None:
        config = self.config.rank
        if index and self.config.small_pool_bytes:
            config = replace(config, pool_bytes=self.config.small_pool_bytes)
        core = self._make_rank(config, next(self._incarnations))
        team = self._teams[index]
        node = self.nodes[index % len(self.nodes)]
        rank = self.ranks[index] = team.ranks[index] = SimRank(index, core, node, team, self)
        self.register_rank(rank)
        rank.connect_to_host()

    def kill_rank(self, index: int, generated: Callable[[int], Tokens]) -> None:
        rank = self.ranks.pop(index)
        del rank.team.ranks[index]
        rank.up.open = rank.down.open = False
        rank.host.hang_up()
        if index in self.coordinator.cluster.ranks:
            self.coordinator.rank_lost(index, self.clock.now_s, generated)
        self.poll_soon()

    def register_rank(self, rank: SimRank) -> None:
        """Connect a rank to the current coordinator."""
        rank.up.open = rank.down.open = False
        rank.up, rank.down = (Link(self.clock, self.world.message_s) for _ in range(2))
        self.coordinator.add_rank(
            self.model, rank.index, rank.core.incarnation, rank.node.name, rank.core.config.max_tokens
        )
        self.poll_soon()

    def receive(self, source: Target, message: RankReport | HostReport | Relayed) -> None:
        if self.coordinator.handle(source, message, self.clock.now_s):
            self.poll_soon()

    def poll_soon(self) -> None:
        """Poll the coordinator once all that is due now has happened."""
        if not self._poll_is_due:
            self._poll_is_due = True
            self.clock.after(0, self._poll)

    def _start_coordinator(self) -> None:
        config = self.config
        settings = CoordinatorConfig(
            config.max_queue,
            config.eviction,
            dict(config.weights),
            config.rank.policy,
            expert_parallel=config.expert_parallel,
            order=config.order,
            max_wait_s=config.max_wait_s,
            store_sync_s=config.store_sync_s,
        )
        self.coordinator = Coordinator(settings, next(self._incarnations))
        if not config.connector_slab_bytes:
            self.model = self.coordinator.serve("model", config.rank.footprint)

    def _register_node(self, node: SimNode) -> None:
        self.coordinator.add_host(node.name, node.host.incarnation, node.holder, node.host.key_state, node)
        node.connect(COORDINATOR, partial(self.receive, node.name))
        self.poll_soon()

    def _poll(self) -> None:
        self._poll_is_due = False
        messages, notices, wake_at_s = self.coordinator.poll(self.clock.now_s)
        for target, message in messages:
            if isinstance(target, str):
                next(node for node in self.nodes if node.name == target).send(message)
            elif rank := self.ranks.get(target):
                rank.down.send(partial(rank.deliver, cast(ToRank, message)))
        for notice in notices:
            if isinstance(notice, Started | Ended):
                self.on_notice(notice)
        if wake_at_s <= self.clock.now_s:
            self.poll_soon()
        elif wake_at_s < math.inf and not self._ticking:
            self._ticking = True
            self.clock.after(TICK_S, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        self.poll_soon()
