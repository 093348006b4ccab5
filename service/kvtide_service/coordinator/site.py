"""Starting one node's actors, and keeping the coordinator connected to them through their restarts."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvtide.core.packing import default_packing
from kvtide.memory.budget import read_memory
from kvtide_service.actors.host import HostActor
from kvtide_service.config import Settings
from kvtide_service.coordinator.budgets import NodeBudget
from kvtide_service.coordinator.hub import Hub
from kvtide_service.coordinator.topology import Node
from kvtide_service.link import SECRET_BYTES, Endpoint, dial
from kvtide_service.sizing import Model, rank_config, stated_pool_bytes

log = logging.getLogger(__name__)

CPU_POOL_BYTES = 1 << 30
RECONNECT_S = 0.2
RETRY_S = 5.0  # after a start that failed


class Site:
    """Actors are named after the service's address, and outlive a coordinator that is killed."""

    def __init__(self, node: Node, settings: Settings, model: Model, hub: Hub, name: str) -> None:
        self.node = node
        self._settings, self._model, self._hub, self._name = settings, model, hub, name
        self._actors: list[Any] = []
        self._keepers: list[asyncio.Task[None]] = []

    def check(self) -> None:
        """Raises whatever has ended a keeper."""
        for keeper in self._keepers:
            if keeper.done():
                keeper.result()

    async def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def start(self, host_size: int | None) -> None:
        from kvtide_service.actors.rank import RankActor

        node, settings, layout = self.node, self._settings, self._model.layout
        here = NodeAffinitySchedulingStrategy(node.id, soft=False)
        memory = await ray.remote(read_memory).options(num_cpus=0, scheduling_strategy=here).remote()
        device = "cuda" if node.gpus else "cpu"
        packing = default_packing(layout, device)
        budget = NodeBudget(memory, len(node.ranks), host_size, partial(packing.geometry, layout.page_bytes))
        log.info("node %s: %s", node.id[:8], budget.budget.explain())
        self._hub.budgets[node.id], arena = budget, budget.arena
        for_ranks = Endpoint(f"\0kvtide-{secrets.token_hex(8)}", secrets.token_bytes(SECRET_BYTES))

        host = self._actor(HostActor, "host", here, 0)

        def start_host() -> Any:
            return host.start.remote(arena, budget.slabs, layout.page_bytes, len(node.ranks), packing, for_ranks)

        await start_host()  # so that a failure is raised here, and not retried for ever
        self._keep(f"the host tier of node {node.id[:8]}", start_host, partial(self._hub.serve_host, node.id))

        gpus = 10_000 // node.ranks_per_gpu / 10_000 if node.gpus else 0  # Ray counts in ten-thousandths
        ranks = {index: self._actor(RankActor, f"rank/{index}", here, gpus) for index in node.ranks}
        load = settings.engine, settings.model, self._model.dtype, device, max(1, node.cpus // len(ranks))
        await asyncio.gather(*(actor.load.remote(*load) for actor in ranks.values()))
        # All are measured before any takes its pool, so the result does not depend on their order.
        pools = await asyncio.gather(*(self._pool_bytes(actor, node) for actor in ranks.values()))
        configs = {index: rank_config(settings, layout, size) for index, size in zip(ranks, pools, strict=True)}

        async def start_rank(index: int) -> Endpoint:
            await ranks[index].load.remote(*load)
            endpoint: Endpoint = await ranks[index].start.remote(configs[index], arena, for_ranks)
            return endpoint

        await asyncio.gather(*map(start_rank, ranks))
        for index, config in configs.items():
            tokens = f"{config.capacity_bytes // max(1, layout.bytes_per_token):,}"
            log.info(
                "rank %d: a pool of %s tokens (%s bytes) on %s", index, tokens, f"{config.capacity_bytes:,}", device
            )
            self._keep(f"rank {index}", partial(start_rank, index), partial(self._hub.serve_rank, index, node.id))

    async def _pool_bytes(self, rank: Any, node: Node) -> int:
        if (stated := stated_pool_bytes(self._settings, self._model.layout)) is not None:
            return stated
        if not node.gpus:
            return CPU_POOL_BYTES
        free_bytes = await rank.free_bytes.remote(node.ranks_per_gpu)
        return int(free_bytes * self._settings.device_fraction / node.ranks_per_gpu)

    def _actor(self, kind: type, name: str, here: NodeAffinitySchedulingStrategy, gpus: float) -> Any:
        options = {
            "lifetime": "detached",
            "max_restarts": -1,
            "num_cpus": 0,
            "num_gpus": gpus,
            "scheduling_strategy": here,
        }
        self._actors.append(
            ray.remote(kind)
            .options(name=f"{self._name}/{self.node.id}/{name}", **options)
            .remote(self._settings.log_format)
        )
        return self._actors[-1]

    def _keep(
        self, name: str, start: Callable[[], Awaitable[Endpoint]], serve: Callable[[Any], Awaitable[None]]
    ) -> None:
        async def keep() -> None:
            while True:
                try:
                    sock, _ = await asyncio.to_thread(dial, await start())
                except RayTaskError as error:
                    log.error("cannot restart %s: %s", name, error.cause)
                    await asyncio.sleep(RETRY_S)
                except (RayError, OSError):
                    pass  # Ray has yet to bring its process back
                else:
                    await serve(sock)
                    log.warning("lost %s; waiting for Ray to restart it", name)
                await asyncio.sleep(RECONNECT_S)

        self._keepers.append(asyncio.create_task(keep()))
