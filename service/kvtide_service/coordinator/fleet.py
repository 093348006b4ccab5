"""The nodes that the service runs on, and replacing those that die."""

import asyncio
import logging

import ray
from ray.exceptions import RayError, RayTaskError

from kvtide.errors import InputError
from kvtide_service.config import Settings
from kvtide_service.coordinator.hub import Hub
from kvtide_service.coordinator.site import RETRY_S, Site
from kvtide_service.coordinator.topology import Node, live_nodes, place_ranks, stand_in, wait_for_nodes
from kvtide_service.sizing import Model

log = logging.getLogger(__name__)

WATCH_S = 0.5


class Fleet:
    def __init__(self, settings: Settings, model: Model, hub: Hub, name: str) -> None:
        self._settings, self._model, self._hub, self._name = settings, model, hub, name
        self._sites: list[Site] = []
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Returns once every rank can take requests. Raises InputError for whatever a rank refuses."""
        settings = self._settings
        for name in ray.util.list_named_actors():
            if name.startswith(f"{self._name}/"):
                ray.kill(ray.get_actor(name))
        if settings.ray_address:
            await wait_for_nodes(settings.nodes)
        nodes = place_ranks(settings.ranks, settings.device, embedded=settings.ray_address is None)
        self._sites = list(map(self._site, nodes))
        try:
            await asyncio.gather(*(site.start(settings.host_size and int(settings.host_size)) for site in self._sites))
        except RayTaskError as error:
            raise (error.cause if isinstance(error.cause, InputError) else error) from None
        await self._hub.all_connected(sum(len(node.ranks) for node in nodes))
        self._watchers = [asyncio.create_task(self._watch(place)) for place in range(len(nodes))]

    async def watch(self) -> None:
        """Raises if the fleet cannot go on."""
        await asyncio.gather(*self._watchers)

    async def stop(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*(site.stop() for site in self._sites))

    def _site(self, node: Node) -> Site:
        return Site(node, self._settings, self._model, self._hub, self._name)

    async def _watch(self, place: int) -> None:
        """Ray restarts an actor only on its own node, so a dead node's ranks have to start anew on another."""
        while True:
            site = self._sites[place]
            while site.node.id in await asyncio.to_thread(live_nodes):
                site.check()
                await asyncio.sleep(WATCH_S)
            log.warning("lost node %s; its ranks will start on the next node that has none", site.node.id[:8])
            await site.stop()
            while not await self._replace(place):
                await asyncio.sleep(RETRY_S)

    async def _replace(self, place: int) -> bool:
        lost, hub = self._sites[place].node, self._hub
        while not (node := stand_in(lost, await asyncio.to_thread(live_nodes), [site.node for site in self._sites])):
            await asyncio.sleep(WATCH_S)
        old, site = self._sites[place], self._site(node)
        self._sites[place] = site
        try:
            await site.start(hub.budgets[lost.id].budget.terms.get("host_size"))
        except (RayError, InputError) as error:
            log.error("cannot start ranks on node %s: %s", node.id[:8], getattr(error, "cause", error))
            await site.stop()
            self._sites[place] = old
            hub.forget_node(node.id)
            return False
        hub.forget_node(lost.id)
        return True
