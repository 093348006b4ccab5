"""Which rank goes on which node of the Ray cluster."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable
from itertools import cycle, islice
from typing import NamedTuple

import ray

from kvtide.errors import InputError

log = logging.getLogger(__name__)

JOIN_POLL_S = 0.5


class Node(NamedTuple):
    id: str
    ranks: tuple[int, ...]
    gpus: int  # that it uses; 0 for CPU ranks
    cpus: int

    @property
    def ranks_per_gpu(self) -> int:
        return -(-len(self.ranks) // self.gpus)


async def wait_for_nodes(wanted: Callable[[], int]) -> None:
    """Wait until enough nodes have joined Ray. A head with no CPUs does not count."""
    reported = None
    while (joined := sum("CPU" in resources for resources in live_nodes().values())) < (count := wanted()):
        if joined != reported:
            log.info("waiting for nodes: %d of %d have joined Ray", reported := joined, count)
        await asyncio.sleep(JOIN_POLL_S)


def place_ranks(ranks: int | None, device: str, *, embedded: bool) -> list[Node]:
    """One rank for each GPU, node after node, and round again if there are more. CPU ranks go round the nodes."""
    found = live_nodes().items()
    gpus = {node: 0 if device == "cpu" else int(resources.get("GPU", 0)) for node, resources in found}
    cpus = {
        node: len(os.sched_getaffinity(0)) if embedded else int(resources.get("CPU", 0)) for node, resources in found
    }
    places = [node for node, count in gpus.items() for _ in range(count)]
    if not places and device == "cuda":
        raise InputError("Ray sees no GPU. Set --device cpu, or check the driver with nvidia-smi.")
    places = places or [node for node, count in cpus.items() if count] or list(cpus)
    chosen = list(islice(cycle(places), ranks or len(places)))
    by_node = {node: tuple(rank for rank, place in enumerate(chosen) if place == node) for node in chosen}
    return [Node(node, mine, min(gpus[node], len(mine)), max(1, cpus[node])) for node, mine in by_node.items()]


def newcomer(name: str, resources: dict[str, float], in_use: list[Node], like: Node, ranks: int | None) -> Node | None:
    """The ranks for a node that has none: one for each GPU, or with --ranks those that are missing, up to `like`'s."""
    gpus, taken = int(resources.get("GPU", 0)) if like.gpus else 0, {rank for node in in_use for rank in node.ranks}
    room = gpus * like.ranks_per_gpu if like.gpus else len(like.ranks) if "CPU" in resources else 0
    count = min(room, len(like.ranks), ranks - len(taken)) if ranks else room
    free = tuple(sorted({*range(len(taken) + count)} - taken))[:count]
    return Node(name, free, min(gpus, count), max(1, int(resources.get("CPU", 0)))) if count > 0 else None


def engine_nodes(found: dict[str, dict[str, float]], *, embedded: bool) -> dict[str, Node]:
    """Return the nodes that get a host tier for engines behind a connector, and no hosted ranks."""
    return {name: Node(name, (), 0, 1) for name, resources in found.items() if embedded or "CPU" in resources}


def live_nodes() -> dict[str, dict[str, float]]:
    """Return each live node's resources, by its id."""
    return dict(sorted((node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"]))  # type: ignore[no-untyped-call]


def draining_nodes() -> dict[str, float]:
    """The seconds that each node has left, of those that Ray is draining, as it does after a SIGTERM to `ray start`."""
    deadlines_ms: dict[str, int] = ray._private.state.state.get_draining_nodes()  # Ray has no public call for this
    return {node: at_ms / 1000 - time.time() if at_ms else math.inf for node, at_ms in deadlines_ms.items()}
