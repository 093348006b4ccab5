"""The nodes that the service runs on, as they join, drain and leave."""

import asyncio
import logging
import time
from contextlib import suppress

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import get_placement_group, placement_group_table, remove_placement_group

from kvtide.errors import InputError
from kvtide_service.config import Settings
from kvtide_service.coordinator.hub import Hub
from kvtide_service.coordinator.site import RETRY_S, Blueprint, Site, settings_of
from kvtide_service.coordinator.topology import Node, live_nodes, newcomer, place_ranks, wait_for_nodes
from kvtide_service.sizing import Model

log = logging.getLogger(__name__)

WATCH_S = 0.5
ADOPT_S = 10.0  # for how long a new coordinator waits for the actors that it takes over


class Fleet:
    def __init__(self, settings: Settings, model: Model, hub: Hub, name: str) -> None:
        self._settings, self._model, self._hub, self._name = settings, model, hub, name
        self._sites: dict[str, Site] = {}
        self._joining: dict[str, asyncio.Task[None]] = {}

    async def start(self) -> None:
        """Returns once every rank can take requests. Raises InputError for whatever a rank refuses."""
        settings, hub = self._settings, self._hub
        await self._take_over()
        if self._sites:
            with suppress(TimeoutError):
                await asyncio.wait_for(hub.all_connected(self._ranks()), ADOPT_S)
        else:
            if settings.ray_address:
                await wait_for_nodes(settings.nodes)
            nodes = place_ranks(settings.ranks, settings.device, embedded=settings.ray_address is None)
            try:
                await asyncio.gather(*[self._add(node).start(hub.host_size) for node in nodes])
            except RayTaskError as error:
                raise (error.cause if isinstance(error.cause, InputError) else error) from None
            await hub.all_connected(self._ranks())
        hub.expected_ranks = self._ranks()
        self._largest = max((site.node for site in self._sites.values()), key=lambda node: len(node.ranks))
        hub.begin()

    async def watch(self) -> None:
        """Raises if the fleet cannot go on. Ray restarts an actor only on its own node, so the rest is done here."""
        hub = self._hub
        while True:
            found = await asyncio.to_thread(live_nodes)
            for name, site in list(self._sites.items()):
                site.check()
                if name not in found:
                    log.warning("lost node %s; its requests go on elsewhere", name[:8])
                    await self._remove(name)
                elif name in hub.drains and (time.monotonic() > hub.drains[name] or hub.core.is_idle(name)):
                    log.info("node %s is drained", name[:8])
                    hub.expected_ranks -= len(site.node.ranks)
                    await self._remove(name)
            hub.drains = {name: deadline_s for name, deadline_s in hub.drains.items() if name in found}
            for name in found.keys() - self._sites.keys() - hub.drains.keys():
                in_use = [site.node for site in self._sites.values()]
                if node := newcomer(name, found[name], in_use, self._largest, self._settings.ranks):
                    self._joining[name] = asyncio.create_task(self._join(self._add(node)))
            await asyncio.sleep(WATCH_S)

    async def stop(self) -> None:
        await asyncio.gather(*map(self._remove, list(self._sites)))

    def _ranks(self) -> int:
        return sum(len(site.node.ranks) for site in self._sites.values())

    def _add(self, node: Node) -> Site:
        site = self._sites[node.id] = Site(node, self._settings, self._model, self._hub, self._name)
        return site

    async def _remove(self, name: str) -> None:
        if joining := self._joining.pop(name, None):
            joining.cancel()
        await self._sites.pop(name).stop()

    async def _join(self, site: Site) -> None:
        log.info("node %s has joined", site.node.id[:8])
        try:
            await site.start(self._hub.host_size)
            self._hub.expected_ranks = max(self._hub.expected_ranks, self._ranks())
        except (RayError, InputError) as error:
            log.error("cannot start ranks on node %s: %s", site.node.id[:8], getattr(error, "cause", error))
            await site.stop()
            await asyncio.sleep(RETRY_S)
            del self._sites[site.node.id]
        del self._joining[site.node.id]

    async def _take_over(self) -> None:
        """Adopt what a coordinator with these settings has left running, and clear away the rest."""
        actors = [name for name in ray.util.list_named_actors() if name.startswith(f"{self._name}/")]
        notes = [asyncio.wait_for(_note(name), ADOPT_S) for name in actors if name.endswith("/host")]
        for blueprint in await asyncio.gather(*notes, return_exceptions=True):
            if isinstance(blueprint, Blueprint) and blueprint.settings == settings_of(self._settings, self._model):
                try:
                    self._add(blueprint.node).adopt(blueprint)
                    log.info("node %s is taken over from the last coordinator", blueprint.node.id[:8])
                except ValueError:
                    del self._sites[blueprint.node.id]
        kept = tuple(site.name for site in self._sites.values())
        for name in actors:
            if not name.startswith(kept):
                with suppress(ValueError):
                    ray.kill(ray.get_actor(name))
        for group in placement_group_table().values():
            if group["name"].startswith(f"{self._name}/") and group["name"] not in kept:
                with suppress(ValueError):
                    remove_placement_group(get_placement_group(group["name"]))


async def _note(name: str) -> object:
    return await ray.get_actor(name).note.options(max_task_retries=-1).remote()
