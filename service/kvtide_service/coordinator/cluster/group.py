"""Introducing the ranks of an expert-parallel group to each other, at the start and after each restart."""

import asyncio
from contextlib import suppress
from typing import Any

from ray.exceptions import RayActorError

from kvtide.errors import InputError
from kvtide_service.coordinator.cluster.topology import Node

POLL_S = 0.05


class RankGroup:
    """The actors of all the service's ranks. Their number is fixed, since each rank holds its part of the experts.

    The ranks end each other's processes themselves, as `actors/group.py` describes.
    """

    def __init__(self, first_nodes: list[Node]) -> None:
        self.first_nodes = first_nodes  # that the service started with
        self.size = sum(len(node.ranks) for node in first_nodes)
        self.actors: dict[int, Any] = {}  # by rank. Each node enters and removes its own
        # For a rank on a new node. It must not measure its memory, which takes passes that the others do not run.
        self.pool_bytes: int | None = None
        self._last_pids: dict[Any, int] = {}  # by actor
        if self.size < 2:
            raise InputError("--expert-parallel needs at least two ranks. Leave it out, or raise --ranks.")
        if any(node.gpus and node.ranks_per_gpu > 1 for node in first_nodes):
            raise InputError("--expert-parallel needs a GPU for each rank, as NCCL does. Lower --ranks.")

    def lacks(self) -> str:
        """Return why the group cannot form, or ""."""
        missing = ", ".join(str(index) for index in range(self.size) if index not in self.actors)
        return missing and f"its group waits for a node to take these ranks: {missing}"

    def remove(self, node: Node) -> None:
        for index in node.ranks:
            self._last_pids.pop(self.actors.pop(index, None), None)

    async def join(self, index: int) -> None:
        """Wait until a new rank has joined, however long the other nodes take to come."""
        while not await self._try_join(index, 0):
            await asyncio.sleep(POLL_S)

    async def rejoin(self, index: int) -> None:
        """Wait until a rank has joined. Raises ConnectionError if the group lacks a node.

        A rank gets here again only after it has failed or has lost its link, and its group has then lost all its
        requests. So if it still has the same process, that exits.
        """
        actor = self.actors[index]
        while not (pid := await self._try_join(index, self._last_pids.get(actor, 0))):
            if cause := self.lacks():
                raise ConnectionError(cause)
            await asyncio.sleep(POLL_S)
        self._last_pids[actor] = pid

    async def _try_join(self, index: int, failed_pid: int) -> int:
        """Return the rank's process id if it has joined. If not, return 0, and take it a step further."""
        actor = self.actors[index]
        pid: int = await actor.pid_in_group.remote(failed_pid)
        if not (pid or self.lacks()):
            with suppress(RayActorError, OSError):  # rank 0 is restarting
                rendezvous = await self.actors[0].open_group.remote()
                if index:
                    await actor.join_group.remote(rendezvous)
        return pid
