"""One node of kvtide in virtual time: the real coordinator, ranks and host tier, and the streams between them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import cast

from kvtide.core.batch import Batch
from kvtide.core.config import RankConfig
from kvtide.core.coordinator.coordinator import ONE_TENANT, Coordinator, Ended, Started
from kvtide.core.host.tier import HostTier
from kvtide.core.pages.arrays import Tokens
from kvtide.core.pages.eviction import EvictionPolicy
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.host import NO_KEY_STATE, FromHost, Grant, HostReport, KeyState, Slots, Stage, ToHost, ToNode
from kvtide.core.protocol.rank import Outcome, Output, Purge, RankReport, ToRank
from kvtide.core.rank.scheduler import Rank
from kvtide.sim.clock import Link
from kvtide.sim.disk import CLIENT, SimDisk
from kvtide.sim.world import CrashError, World

NODE = "node"
RETRY_S = 0.05  # a rank that has work but no batch looks again after this long
TICK_S = 0.25


@dataclass(frozen=True)
class ClusterConfig:
    rank: RankConfig
    ranks: int
    host_bytes: int
    max_queue: int = 1 << 30
    eviction: EvictionPolicy = "learned"
    weights: tuple[tuple[str, float], ...] = tuple(ONE_TENANT.items())  # by tenant
    disk_bytes: int = 0  # only for a world with real bytes
    small_pool_bytes: int = 0  # if set, the pool of every rank but the first


class SimRank:
    def __init__(self, index: int, core: Rank, world: World) -> None:
        self.index, self.core = index, core
        self.runner, self.engine = world.equip(core)
        self.inbox: list[ToRank | FromHost | None] = []  # None stands for a new coordinator
        self.batch: Batch | None = None
        self.up, self.down, self.to_host, self.from_host = (Link(world.clock, world.message_s) for _ in range(4))


class Team:
    """Ranks that start and end their steps together."""

    def __init__(self) -> None:
        self.ranks: dict[int, SimRank] = {}
        self.next_turn_s = math.inf
        self.stepping = False


class Cluster:
    """Its owner sets the `on_` hooks that it needs, submits to `coordinator`, and calls `poke`."""

    def __init__(
        self, config: ClusterConfig, world: World, make_rank: Callable[[RankConfig, int], Rank] = Rank
    ) -> None:
        self.config, self.world, self.clock = config, world, world.clock
        self._incarnations = count(1 << 32, 1 << 32)
        self._make_rank = make_rank
        self.coordinator = self._new_coordinator()
        self.disk = SimDisk(world, config.disk_bytes, self._flush_host) if config.disk_bytes else None
        self._key_state, self._outcomes = NO_KEY_STATE, self.disk.outcomes if self.disk else []
        self._host_up, self._host_down = (Link(self.clock, world.message_s) for _ in range(2))
        self.on_notice: Callable[[Started | Ended], None] = lambda notice: None
        self.on_output: Callable[[Output], None] | None = None
        self.on_step: Callable[[SimRank], None] = lambda rank: None
        self.on_crash: Callable[[int], None] = lambda index: None  # it must kill that rank
        self.on_host: Callable[[], None] = lambda: None
        self.ranks: dict[int, SimRank] = {}
        self.last_output_s = 0.0
        lockstep = Team()
        self._teams = [lockstep if world.cost.lockstep else Team() for _ in range(config.ranks)]
        self._deciding = self._ticking = self._committing = False
        self.start_host()
        self.coordinator.begin()
        for index in range(config.ranks):
            self.start_rank(index)

    def start_host(self) -> None:
        page_bytes = self.config.rank.layout.page_bytes
        packing = self.world.packing(page_bytes)
        geometry = packing.geometry(page_bytes, self.config.host_bytes)
        self.host = HostTier(next(self._incarnations), geometry, page_bytes, self.config.ranks, packing)
        self.arena, self._committing = self.world.arena(geometry.size_bytes), False
        if self.disk:
            self.disk.attach(self.host, self.arena)
        else:
            self._key_state = NO_KEY_STATE
        self._greet_host()
        for rank in self.ranks.values():
            self._connect(rank)

    def restart_coordinator(self) -> bool:
        """All that was on its way to or from the old one is lost. Returns whether the cache is still warm."""
        self.coordinator = self._new_coordinator()
        self._greet_host()
        for rank in self.ranks.values():
            rank.up.open = rank.down.open = False
            self._deliver(rank, None)
        return self.coordinator.begin()

    def start_rank(self, index: int) -> None:
        config = self.config.rank
        if index and self.config.small_pool_bytes:
            config = replace(config, pool_bytes=self.config.small_pool_bytes)
        core = self._make_rank(config, next(self._incarnations))
        rank = self.ranks[index] = self._teams[index].ranks[index] = SimRank(index, core, self.world)
        self._greet(rank)
        self._connect(rank)

    def kill_rank(self, index: int, generated: Callable[[int], Tokens]) -> None:
        rank = self.ranks.pop(index)
        del self._teams[index].ranks[index]
        rank.up.open = rank.down.open = rank.to_host.open = rank.from_host.open = False
        self.host.leave(rank.core.incarnation)
        self._flush_host()
        if index in self.coordinator.ranks:
            self.coordinator.rank_lost(index, self.clock.now_s, generated)
        self.poke()

    def poke(self) -> None:
        """Have the coordinator decide, once all that is due now has happened."""
        if not self._deciding:
            self._deciding = True
            self.clock.after(0, self._decide)

    def _new_coordinator(self) -> Coordinator:
        config, incarnation = self.config, next(self._incarnations)
        return Coordinator(config.rank.footprint, incarnation, config.max_queue, config.eviction, dict(config.weights))

    def _greet(self, rank: SimRank) -> None:
        rank.up.open = rank.down.open = False
        rank.up, rank.down = (Link(self.clock, self.world.message_s) for _ in range(2))
        self.coordinator.add_rank(rank.index, rank.core.incarnation, NODE, rank.core.config.max_tokens)
        self.poke()

    def _greet_host(self) -> None:
        self._host_up.open = self._host_down.open = False
        self._host_up, self._host_down = (Link(self.clock, self.world.message_s) for _ in range(2))
        holder = "disk" if self.disk else str(self.host.incarnation)
        self.coordinator.add_host(NODE, self.host.incarnation, holder, self._key_state)
        self.host.pool.report_all_keys()
        if self.disk:
            self.disk.changes = [Change(True, list(self.disk.pages))]
        self._flush_host()
        self.poke()

    def _connect(self, rank: SimRank) -> None:
        rank.to_host.open = rank.from_host.open = False
        rank.to_host, rank.from_host = (Link(self.clock, self.world.message_s) for _ in range(2))
        rank.core.host_client.host_lost()
        rank.runner.mover = self.world.mover(rank.runner, self.arena, partial(self._wake, rank))
        self.host.join(rank.core.incarnation)
        self._flush_host()

    def _decide(self) -> None:
        self._deciding = False
        for target, message in self.coordinator.decide(self.clock.now_s):
            if isinstance(target, str):
                self._host_down.send(partial(self._host_obeys, cast(ToNode, message)))
            elif rank := self.ranks.get(target):
                rank.down.send(partial(self._deliver, rank, cast(ToRank, message)))
        notices, self.coordinator.notices = self.coordinator.notices, []
        for notice in notices:
            self.on_notice(notice)
        if self.coordinator.entries and not self._ticking:
            self._ticking = True
            self.clock.after(TICK_S, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        self.poke()

    def _deliver(self, rank: SimRank, message: ToRank | FromHost | None) -> None:
        rank.inbox.append(message)
        self._wake(rank)

    def _wake(self, rank: SimRank) -> None:
        if not self._teams[rank.index].stepping:
            self._next_turn(self._teams[rank.index], 0)

    def _next_turn(self, team: Team, delay_s: float) -> None:
        if (time_s := self.clock.now_s + delay_s) < team.next_turn_s:
            team.next_turn_s = time_s
            self.clock.at(time_s, partial(self._turn, team, time_s))

    def _turn(self, team: Team, time_s: float) -> None:
        if team.next_turn_s != time_s:
            return
        team.next_turn_s, duration_s = math.inf, 0.0
        for rank in list(team.ranks.values()):
            self._step(rank)
            if rank.batch:
                duration_s = max(duration_s, self.world.cost.duration_s(rank.batch))
        team.stepping = duration_s > 0
        if team.stepping or any(rank.core.busy for rank in team.ranks.values()):
            self._next_turn(team, duration_s or RETRY_S)

    def _step(self, rank: SimRank) -> None:
        """End the rank's step, if it is in one, and begin the next."""
        core = rank.core
        if rank.batch:
            try:
                outputs = rank.runner.run(rank.batch, rank.engine.forward)
            except CrashError:
                self.on_crash(rank.index)
                return
            self.last_output_s = self.clock.now_s
            if self.on_output:
                for output in outputs:
                    rank.up.send(partial(self.on_output, output))
        for message in rank.inbox:
            if message is None:
                core.start_over()
                self._greet(rank)
            elif isinstance(message, Grant | Slots):
                core.host_client.handle(message)
            else:
                core.handle(message)
        rank.inbox.clear()
        rank.batch = rank.runner.plan(self.clock.now_s)
        if core.host_client.to_host:
            rank.to_host.send(partial(self._host_receives, core.incarnation, core.host_client.to_host))
            core.host_client.to_host = []
        if report := core.report(idle=rank.batch is None):
            rank.up.send(partial(self._rank_reports, rank.index, report))
        self.on_step(rank)

    def _rank_reports(self, index: int, report: RankReport) -> None:
        self.coordinator.rank_report(index, report, self.clock.now_s)
        if report.events:
            self.poke()

    def _host_receives(self, rank: int, messages: list[ToHost]) -> None:
        for message in messages:
            self.host.handle(rank, message)
            if self.disk and isinstance(message, Purge):
                self.disk.purge(message)
            elif self.host.for_disk:
                self._flush_host()
        self._flush_host()

    def _host_obeys(self, message: ToNode) -> None:
        if isinstance(message, KeyState):
            self._key_state = message
        elif self.disk and isinstance(message, Stage):
            self.disk.stage(message)
        else:
            self._outcomes.append(Outcome(message.handle, recorded=True))
        self._flush_host()

    def _host_reports(self, report: HostReport) -> None:
        self.coordinator.host_report(NODE, report)
        if report.outcomes:
            self.poke()

    def _flush_host(self) -> None:
        host = self.host
        self.world.apply_to_arena(self.arena, host.pool.take_effects())
        by_incarnation = {rank.core.incarnation: rank for rank in self.ranks.values()}
        for incarnation, message in host.outbox:
            if rank := by_incarnation.get(incarnation):
                rank.from_host.send(partial(self._deliver, rank, message))
            elif self.disk and incarnation == CLIENT and isinstance(message, Slots):
                self.disk.answered(message)
        host.outbox.clear()
        self.on_host()
        report = host.report()._replace(outcomes=self._outcomes.copy())
        self._outcomes.clear()
        if disk := self.disk:
            disk.store()
            report = report._replace(state=report.state._replace(disk=disk.usage()), disk_changes=disk.changes)
            disk.changes = []
        self._host_up.send(partial(self._host_reports, report))
        if not self._committing and (slabs := host.wanted_slabs()) > host.pool.slabs.count:
            self._committing = True
            size_bytes = (slabs - host.pool.slabs.count) * host.geometry.slab_bytes
            self.clock.after(size_bytes / self.world.cost.commit_bytes_per_s, partial(self._committed, host, slabs))

    def _committed(self, host: HostTier, slabs: int) -> None:
        if host is self.host:
            self._committing = False
            host.committed(slabs)
            self._flush_host()
