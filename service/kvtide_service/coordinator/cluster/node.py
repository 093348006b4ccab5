"""Starting one node's actors, and keeping the coordinator connected to them through their restarts."""

import asyncio
import logging
import os
import secrets
import time
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, get_placement_group, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from kvtide.core.config import RankConfig
from kvtide.core.packing import RAW, default_packing
from kvtide.core.pages.slabs import shared_geometry
from kvtide.errors import InputError
from kvtide.memory.budget import NodeMemory, read_memory
from kvtide.memory.folder import Folder
from kvtide_service.actors.host.peers import check_installed
from kvtide_service.actors.host.server import HostActor, HostPlan
from kvtide_service.coordinator.cluster.budget import NodeBudget
from kvtide_service.coordinator.cluster.group import RankGroup
from kvtide_service.coordinator.cluster.supervisor import Supervisor
from kvtide_service.coordinator.cluster.topology import Node
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.net import wire
from kvtide_service.net.stream import SECRET_BYTES, Endpoint, engine_endpoint
from kvtide_service.settings.config import Settings
from kvtide_service.settings.sizing import Model, rank_config, stated_pool_bytes

log = logging.getLogger(__name__)

CPU_POOL_BYTES = 1 << 30
RESERVE_S = 60.0
LEAST_START_S = 60.0
FROZEN_S = 30.0  # a process that answers no ping for so long is not merely busy


class NodePlan(NamedTuple):
    """All that was decided for a node. Its host actor keeps it, so that a new coordinator can take the node over."""

    settings: object  # it is of use only under the same ones
    model: Model | None  # None behind connectors
    node: Node
    memory: NodeMemory
    host_size: int | None
    configs: dict[int, RankConfig]
    for_ranks: Endpoint
    load_s: float  # that the ranks took to load the model
    first_nodes: list[Node]  # those that an expert-parallel group started with


def settings_of(settings: Settings) -> object:
    return settings.for_actors(), wire.SHAPE


class NodeActors:
    """Actors are named after the service's address, and outlive a coordinator that is killed."""

    def __init__(
        self,
        node: Node,
        settings: Settings,
        model: Model | None,
        runtime: Runtime,
        service: str,
        rank_group: RankGroup | None,
    ) -> None:
        self._rank_group = rank_group
        self.node, self.name = node, f"{service}/{node.id}"
        self._settings, self._model, self._runtime = settings, model, runtime
        self._device = "cuda" if node.gpus else "cpu"
        layout = model.layout if model and settings.hosts_engine else None  # connectors bring their own pages
        self._page_bytes = layout.page_bytes if layout else ()
        self._packing = default_packing(layout, self._device) if layout else RAW
        self._group: PlacementGroup | None = None
        self._actors: dict[str, Any] = {}
        self._supervisors: list[asyncio.Task[None]] = []

    def check(self) -> None:
        """Raises whatever has ended a supervisor."""
        for supervisor in self._supervisors:
            if supervisor.done():
                supervisor.result()

    @property
    def actor_names(self) -> set[str]:
        """The names of the node's actors, or none until the node has started."""
        return {f"{self.name}/{name}" for name in self._actors} if self._supervisors else set()

    @property
    def _hosted(self) -> Model:
        """The model of a node that has ranks."""
        assert self._model
        return self._model

    async def disconnect(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    async def stop(self) -> None:
        await self.disconnect()
        if self._rank_group:
            self._rank_group.remove(self.node)
        for actor in self._actors.values():
            ray.kill(actor)
        if self._group:
            remove_placement_group(self._group)
        self._runtime.forget_node(self.node.id)

    async def start(self) -> None:
        """Start the node's host tier and ranks. A failure is raised, and not retried."""
        node, settings = self.node, self._settings
        here = NodeAffinitySchedulingStrategy(node.id, soft=False)
        memory = await ray.remote(_inspect).options(num_cpus=0, scheduling_strategy=here).remote(settings)
        host_size = self._runtime.overrides.host_size(node.id)
        budget = self._budget(memory, host_size)

        group, began_s = await self._reserve(), time.monotonic()
        gpus = 10_000 // node.ranks_per_gpu / 10_000 if node.gpus else 0  # Ray counts in ten-thousandths
        places = (PlacementGroupSchedulingStrategy(group, at % group.bundle_count) for at in range(len(node.ranks)))
        ranks = [self._rank_actor(index, place, gpus) for index, place in zip(node.ranks, places, strict=True)]
        if self._rank_group:
            self._rank_group.actors |= zip(node.ranks, ranks, strict=True)
            await asyncio.gather(*map(self._rank_group.join, node.ranks))
            began_s = time.monotonic()  # it may have waited long for other nodes
        stated_bytes = self._stated_bytes() if node.ranks else None
        allocated = await asyncio.gather(*(self._load(index, stated_bytes) for index in node.ranks))
        load_s = time.monotonic() - began_s
        # All are measured before any takes its pool, so the result does not depend on their order.
        pools = [
            stated_bytes or own_bytes or await self._measured_bytes(actor)
            for actor, own_bytes in zip(ranks, allocated, strict=True)
        ]
        sizes = zip(node.ranks, pools, strict=True)
        configs = {index: rank_config(settings, self._hosted.layout, size) for index, size in sizes}
        for_ranks = Endpoint(f"\0kvtide-{secrets.token_hex(8)}", secrets.token_bytes(SECRET_BYTES))
        for_ranks = for_ranks if node.ranks else engine_endpoint(settings.socket)
        first_nodes = self._rank_group.first_nodes if self._rank_group else []
        node_plan = NodePlan(
            settings_of(settings), self._model, node, memory, host_size, configs, for_ranks, load_s, first_nodes
        )
        self._actor(HostActor, "host", here, 0, node_plan)
        starts = [partial(self._start_rank, node_plan, budget, index) for index in node.ranks]
        await asyncio.gather(self._start_host(node_plan, budget), *(start() for start in starts))
        self._keep_all(node_plan, budget)

    def adopt(self, node_plan: NodePlan) -> None:
        """Take over the actors that an earlier coordinator started. Raises ValueError if one is gone for good."""
        names = "host", *(f"rank/{index}" for index in self.node.ranks)
        self._actors = {name: ray.get_actor(f"{self.name}/{name}") for name in names}
        self._group = get_placement_group(self.name)
        if self._rank_group:
            self._rank_group.actors |= {index: self._actors[f"rank/{index}"] for index in self.node.ranks}
        budget = self._budget(node_plan.memory, node_plan.host_size)  # the size for which the arena was cut
        budget.set(self._runtime.overrides.host_size(self.node.id))
        self._keep_all(node_plan, budget)

    async def _reserve(self) -> PlacementGroup:
        """Reserve the node's GPUs, so that they are kept while ranks restart. Ray needs a resource in each bundle."""
        bundles = [{"GPU": 1.0}] * self.node.gpus or [{"memory": 1.0}]
        here = [{"ray.io/node-id": self.node.id}] * len(bundles)
        group: PlacementGroup = placement_group(bundles, "PACK", self.name, "detached", bundle_label_selector=here)
        self._group = group
        try:
            await asyncio.wait_for(group.ready(), RESERVE_S)
        except TimeoutError:
            lacks = f"node {self.node.id[:8]} has not had {self.node.gpus} GPUs free for {RESERVE_S:g} s"
            raise InputError(f"{lacks}. Stop the Ray job, or the other kvtide, that holds them.") from None
        return group

    def _budget(self, memory: NodeMemory, host_size: int | None) -> NodeBudget:
        cut = partial(self._packing.geometry, self._page_bytes) if self._page_bytes else shared_geometry
        budget = self._runtime.budgets[self.node.id] = NodeBudget(memory, len(self.node.ranks), host_size, cut)
        log.info("node %s: %s", self.node.id[:8], budget.budget.explain())
        return budget

    def _stated_bytes(self) -> int | None:
        """Return the size of each rank's pool, or None if it is what the GPU has free."""
        if (stated := stated_pool_bytes(self._settings, self._hosted.layout)) is not None:
            return stated
        if self._rank_group and self._rank_group.pool_bytes:
            return self._rank_group.pool_bytes
        if not self.node.gpus:
            return CPU_POOL_BYTES
        if self._settings.engine == "vllm" and self.node.ranks_per_gpu > 1:
            raise InputError("vLLM cannot measure a GPU that ranks share. Set --device-size or --device-tokens.")
        return None

    async def _load(self, index: int, pool_bytes: int | None) -> int | None:
        from kvtide_service.actors.hosting import Load  # loads torch

        stated = os.environ.get("OMP_NUM_THREADS", "")  # read here, since Ray sets it in every actor
        threads = max(1, int(stated) if stated.isdecimal() else self.node.cpus // len(self.node.ranks))
        load = Load(self._settings, self._hosted, self._device, threads, pool_bytes, index)
        allocated_bytes: int | None = await self._actors[f"rank/{index}"].load.remote(load)
        return allocated_bytes

    async def _measured_bytes(self, rank: Any) -> int:
        free_bytes = await rank.free_bytes.remote(self.node.ranks_per_gpu)
        return int(free_bytes * self._settings.device_fraction / self.node.ranks_per_gpu)

    def _rank_actor(self, index: int, strategy: object, gpus: float) -> Any:
        from kvtide_service.actors.rank import RankActor  # loads torch

        in_group = (index, self._rank_group.size) if self._rank_group else None
        return self._actor(RankActor, f"rank/{index}", strategy, gpus, in_group)

    def _actor(self, kind: type, name: str, strategy: object, gpus: float, *arguments: object) -> Any:
        options = {"lifetime": "detached", "max_restarts": -1, "num_cpus": 0, "num_gpus": gpus}
        options["enable_task_events"] = False  # or the pings would crowd others' events out of Ray's store
        made: Any = ray.remote(kind).options(name=f"{self.name}/{name}", scheduling_strategy=strategy, **options)
        self._actors[name] = made.remote(self._settings.log_format, *arguments)
        return self._actors[name]

    async def _start_host(self, node_plan: NodePlan, budget: NodeBudget) -> Endpoint:
        settings, page_bytes, ranks = self._settings, self._page_bytes, len(self.node.ranks)
        disk = settings.disk_path, int(settings.disk_size or 0)
        transport = settings.peer_transport if settings.ray_address else "tcp"  # a Ray of our own has only one node
        plan = HostPlan(budget.arena, page_bytes, ranks, self._packing, node_plan.for_ranks, *disk, transport)
        plan = plan._replace(socket_group=settings.socket_group)
        plan = plan._replace(store_url=settings.store, store_ttl_s=settings.store_ttl_s)
        endpoint: Endpoint = await self._actors["host"].start.remote(plan, budget.slabs)
        return endpoint

    async def _start_rank(self, node_plan: NodePlan, budget: NodeBudget, index: int) -> Endpoint:
        actor = self._actors[f"rank/{index}"]
        await self._load(index, node_plan.configs[index].pool_bytes)
        endpoint: Endpoint = await actor.start.remote(node_plan.configs[index], budget.arena, node_plan.for_ranks)
        return endpoint

    async def _restart_rank(self, node_plan: NodePlan, budget: NodeBudget, index: int) -> Endpoint:
        if self._rank_group:
            await self._rank_group.rejoin(index)
        return await self._start_rank(node_plan, budget, index)

    def _keep_all(self, node_plan: NodePlan, budget: NodeBudget) -> None:
        runtime, node, hung_s = self._runtime, self.node.id, self._settings.hung_s
        patience = max(hung_s, LEAST_START_S) + 3 * node_plan.load_s, min(hung_s, FROZEN_S)
        start, serve = partial(self._start_host, node_plan, budget), partial(runtime.serve_host, node)
        show = partial(self._show_fault, "host_tier", node)
        kept = [Supervisor(f"the host tier of node {node[:8]}", self._actors["host"], start, serve, show, *patience)]
        for index, config in node_plan.configs.items():
            tokens = config.layout.tokens_in(config.capacity_bytes)
            sizes = f"{tokens:,}", f"{config.capacity_bytes:,}"
            log.info("rank %d: a pool of %s tokens (%s bytes) on %s", index, *sizes, self._device)
            start = partial(self._restart_rank, node_plan, budget, index)
            serve = partial(runtime.serve_rank, index, node)
            is_hung = partial(runtime.watchdog.is_hung, index, hung_s)
            show = partial(self._show_fault, "rank", str(index))
            actor = self._actors[f"rank/{index}"]
            kept.append(Supervisor(f"rank {index}", actor, start, serve, show, *patience, is_hung))
            if self._rank_group:
                kept[-1].waits_for = self._rank_group.lacks
                self._rank_group.pool_bytes = min(config.pool_bytes, self._rank_group.pool_bytes or config.pool_bytes)
        self._supervisors = [asyncio.create_task(one.keep()) for one in kept]

    def _show_fault(self, part: str, name: str, cause: str) -> None:
        if cause:
            self._runtime.faults[part, name] = cause
        else:
            self._runtime.faults.pop((part, name), None)


def _inspect(settings: Settings) -> NodeMemory:
    """Check the disk and the transport, and read the memory. It runs on the node, before anything slow starts."""
    check_installed(settings.peer_transport)
    if settings.disk_path:
        Folder(settings.disk_path).close()
    return read_memory()
