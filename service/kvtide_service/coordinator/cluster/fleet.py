"""The nodes that the service runs on, as they join, drain and leave."""

import asyncio
import logging
import time
from collections.abc import Callable, Set
from contextlib import suppress

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import get_placement_group, placement_group_table, remove_placement_group

from kvtide.errors import InputError, first_line
from kvtide_service.coordinator.cluster.group import RankGroup
from kvtide_service.coordinator.cluster.node import NodeActors, NodePlan, settings_of
from kvtide_service.coordinator.cluster.topology import (
    Node,
    draining_nodes,
    engine_nodes,
    live_nodes,
    newcomer,
    place_ranks,
    wait_for_nodes,
)
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.settings.config import Settings
from kvtide_service.settings.sizing import Model

log = logging.getLogger(__name__)

WATCH_S = 0.5
REJOIN_S = 30.0  # after a node has failed to start
ADOPT_S = 10.0  # for how long a new coordinator waits for the actors that it takes over
STOP_S = 1.0  # a node's actors are stopped so long before Ray would end them


class Fleet:
    def __init__(
        self, settings: Settings, model: Model | None, runtime: Runtime, name: str, wanted_nodes: Callable[[], int]
    ) -> None:
        self._wanted_nodes = wanted_nodes
        self._settings = settings
        self._model = model
        self._runtime = runtime
        self._name = name
        self._nodes: dict[str, NodeActors] = {}
        self._joining: dict[str, asyncio.Task[None]] = {}
        self._largest: Node  # of those that it starts with: a newcomer gets as many ranks
        self._rank_group: RankGroup | None = None
        self._spares: set[str] = set()  # nodes that the group has no ranks for

    async def start(self) -> None:
        """Returns once every rank can take requests. Raises InputError for whatever a rank refuses."""
        settings, runtime = self._settings, self._runtime
        await runtime.overrides.restore(self._name)
        await self._take_over()
        if self._nodes:
            with suppress(TimeoutError):
                await asyncio.wait_for(runtime.all_connected(self._ranks()), ADOPT_S)
        else:
            if settings.ray_address:
                await wait_for_nodes(self._wanted_nodes)
            try:
                nodes = await self._undrained(await self._place())
                self._rank_group = RankGroup(nodes) if settings.expert_parallel else None
                await asyncio.gather(*[self._add(node).start() for node in nodes])
            except RayTaskError as error:
                if isinstance(error.cause, InputError):
                    raise error.cause from None
                log.error("%s", error)  # it has the traceback, for whoever wrote the engine
                raise InputError(f"a rank or a host tier has failed to start: {first_line(error.cause)}.") from None
            except RayActorError:
                raise InputError("a rank or a host tier has died while starting. Check its node's memory.") from None
            await runtime.all_connected(self._ranks())
        nodes = self._rank_group.first_nodes if self._rank_group else [one.node for one in self._nodes.values()]
        runtime.expected_ranks = sum(len(node.ranks) for node in nodes)
        self._largest = max(nodes, key=lambda node: len(node.ranks))
        self._pass_drains_on()
        runtime.begin()

    async def watch(self) -> None:
        """Follow the nodes as they join, drain and die. Raises if the fleet cannot go on."""
        runtime = self._runtime
        while True:
            if runtime.error:
                raise runtime.error
            started = {name: on_node.actor_names for name, on_node in self._nodes.items()}
            actors = set(await asyncio.to_thread(ray.util.list_named_actors))
            self._follow_ray_drains(await asyncio.to_thread(draining_nodes))
            found = await asyncio.to_thread(live_nodes)
            self._pass_drains_on()
            for name, on_node in list(self._nodes.items()):
                on_node.check()
                if name not in found:
                    log.warning("lost node %s; its requests go on elsewhere", name[:8])
                    if on_node.node.ranks:
                        runtime.faults["node", name] = "Ray has lost it, and no other node has taken its ranks"
                    await self._remove(name)
                elif started.get(name, set()) - actors:
                    log.error(
                        "Ray will not restart an actor of node %s, so all of its actors are started again", name[:8]
                    )
                    await self._remove(name)
                elif name in runtime.drains and (time.monotonic() > runtime.drains[name] or runtime.core.is_idle(name)):
                    log.info("node %s is drained", name[:8])
                    runtime.expected_ranks -= len(on_node.node.ranks)
                    await self._remove(name)
            for name in runtime.drains.keys() - found.keys():
                del runtime.drains[name]
            for name in found.keys() - self._nodes.keys() - runtime.drains.keys():
                if node := self._newcomer(name, found[name]):
                    self._joining[name] = asyncio.create_task(self._join(self._add(node)))
            if self._is_scaled_down(found.keys()):
                runtime.expected_ranks = min(runtime.expected_ranks, self._ranks())
            is_whole = self._ranks() >= runtime.expected_ranks
            for part, name in list(runtime.faults):
                if part == "node" and (name in runtime.drains or (name not in found and is_whole)):
                    del runtime.faults[part, name]
            await asyncio.sleep(WATCH_S)

    async def abandon(self) -> None:
        """Stop without a call to Ray, which has failed. Actors that live on are left for the next coordinator."""
        for joining in self._joining.values():
            joining.cancel()
        await asyncio.gather(*(on_node.disconnect() for on_node in self._nodes.values()))

    async def stop(self) -> None:
        await asyncio.gather(*map(self._remove, list(self._nodes)))

    def _follow_ray_drains(self, seconds_left: dict[str, float]) -> None:
        """Drain the nodes that Ray is about to stop. One whose work no other node can take serves until the end."""
        drains = self._runtime.drains
        staying = {rank.node.name for rank in self._runtime.core.cluster.ranks.values()} - {*drains, *seconds_left}
        can_drain = staying and not self._settings.expert_parallel
        for name, left_s in seconds_left.items():
            if name in self._nodes and name not in drains:
                if not can_drain:
                    continue
                log.warning("Ray is about to stop node %s, so it is drained", name[:8])
            self._runtime.overrides.drain(name)
            if (by_s := time.monotonic() + left_s - STOP_S) < drains[name] - WATCH_S:
                drains[name] = by_s

    def _pass_drains_on(self) -> None:
        """Tell the core by when each node must be empty."""
        core = self._runtime.core
        for name, by_s in self._runtime.drains.items():
            if (node := core.cluster.nodes.get(name)) and node.drained_by_s != by_s:
                core.drain(name, draining=True, now_s=time.monotonic(), by_s=by_s)
                self._runtime.poll_soon()

    def _is_scaled_down(self, alive: Set[str]) -> bool:
        """Whether the nodes that have left were meant to. Only a `nodes` that is kept up to date can say so."""
        settings = self._settings
        if not settings.follow_config or settings.ranks or settings.expert_parallel:
            return False
        return 0 < self._wanted_nodes() <= len(alive & {*self._nodes, *self._runtime.drains})

    async def _undrained(self, nodes: list[Node]) -> list[Node]:
        """Leave out the nodes that an earlier coordinator has drained, unless the service cannot do without them."""
        overrides = self._runtime.overrides
        others = [node for node in nodes if node.id not in overrides.drains]
        if len(others) < len(nodes) and (self._settings.expert_parallel or not others):
            log.warning("the drained nodes are used again, since the service cannot start without them")
            overrides.drains.clear()
            await overrides.save()
            return nodes
        return others

    async def _place(self) -> list[Node]:
        settings = self._settings
        if settings.hosts_engine:
            return place_ranks(settings.ranks, settings.device, embedded=settings.ray_address is None)
        while not (nodes := self._engine_nodes(await asyncio.to_thread(live_nodes))):
            await asyncio.sleep(WATCH_S)
        return list(nodes.values())

    def _engine_nodes(self, found: dict[str, dict[str, float]]) -> dict[str, Node]:
        return engine_nodes(found, embedded=self._settings.ray_address is None)

    def _newcomer(self, name: str, resources: dict[str, float]) -> Node | None:
        if not self._settings.hosts_engine:
            return self._engine_nodes({name: resources}).get(name)
        in_use = [on_node.node for on_node in self._nodes.values()]
        if not self._rank_group:
            return newcomer(name, resources, in_use, self._largest, self._settings.ranks)
        node = newcomer(name, resources, in_use, self._largest, self._rank_group.size)
        if not (node or name in self._spares) and newcomer(name, resources, [], self._largest, None):
            self._spares.add(name)
            log.warning("node %s gets no ranks until another is lost: an expert-parallel group cannot grow", name[:8])
        return node

    def _ranks(self) -> int:
        return sum(len(on_node.node.ranks) for on_node in self._nodes.values())

    def _add(self, node: Node) -> NodeActors:
        on_node = NodeActors(node, self._settings, self._model, self._runtime, self._name, self._rank_group)
        self._nodes[node.id] = on_node
        return on_node

    async def _remove(self, name: str) -> None:
        if joining := self._joining.pop(name, None):
            joining.cancel()
        if on_node := self._nodes.pop(name, None):
            await on_node.stop()

    async def _join(self, on_node: NodeActors) -> None:
        log.info("node %s has joined", on_node.node.id[:8])
        try:
            await on_node.start()
            self._runtime.expected_ranks = max(self._runtime.expected_ranks, self._ranks())
            self._runtime.faults.pop(("node", on_node.node.id), None)
        except (RayError, InputError) as error:
            cause = getattr(error, "cause", None) or error
            log.error("cannot start ranks on node %s: %s", on_node.node.id[:8], cause)
            self._runtime.faults["node", on_node.node.id] = f"it cannot start: {first_line(cause)}"
            await on_node.stop()
            await asyncio.sleep(REJOIN_S)
            del self._nodes[on_node.node.id]
        del self._joining[on_node.node.id]

    async def _take_over(self) -> None:
        """Adopt what a coordinator with these settings has left running, and clear away the rest."""
        actors = [name for name in ray.util.list_named_actors() if name.startswith(f"{self._name}/")]
        settings = settings_of(self._settings)
        plans = [asyncio.wait_for(_plan_of(name), ADOPT_S) for name in actors if name.endswith("/host")]
        for node_plan in await asyncio.gather(*plans, return_exceptions=True):
            if isinstance(node_plan, NodePlan) and node_plan.settings == settings and node_plan.model == self._model:
                if node_plan.first_nodes and not self._rank_group:
                    self._rank_group = RankGroup(node_plan.first_nodes)
                try:
                    self._add(node_plan.node).adopt(node_plan)
                    log.info("node %s is taken over from the last coordinator", node_plan.node.id[:8])
                except ValueError:
                    del self._nodes[node_plan.node.id]
        kept = tuple(on_node.name for on_node in self._nodes.values())
        for name in actors:
            if not name.startswith(kept):
                with suppress(ValueError):
                    ray.kill(ray.get_actor(name))
        for group in placement_group_table().values():
            if group["name"].startswith(f"{self._name}/") and group["name"] not in kept:
                with suppress(ValueError):
                    remove_placement_group(get_placement_group(group["name"]))


async def _plan_of(name: str) -> object:
    return await ray.get_actor(name).note.options(max_task_retries=-1).remote()
