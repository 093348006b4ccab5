"""The drains and budgets that the operator has ordered. Ray's head keeps them for the next coordinator.

Ray gives a node a new id whenever it starts, so nothing here could apply beyond the life of the cluster.
"""

import asyncio
import json
import time

from kvtide_service.settings.config import Settings

KV_NAMESPACE = "kvtide"


class Overrides:
    def __init__(self, settings: Settings) -> None:
        self.drains: dict[str, float] = {}  # the nodes that are to have no ranks, and by when
        self._drain_s = settings.drain_s
        self._configured = settings.host_size and int(settings.host_size)
        self._host_size = self._configured
        self._node_host_sizes: dict[str, int] = {}
        self._key = ""
        self._saving = asyncio.Lock()

    def host_size(self, node: str) -> int | None:
        return self._node_host_sizes.get(node, self._host_size)

    def set_host_size(self, size_bytes: int, node: str = "") -> None:
        """Set one node's budget, or without a node that of all, including those that join later."""
        if node:
            self._node_host_sizes[node] = size_bytes
        else:
            self._host_size = size_bytes
            self._node_host_sizes.clear()

    def drain(self, node: str) -> None:
        self.drains.setdefault(node, time.monotonic() + self._drain_s)

    async def restore(self, service: str) -> None:
        """Take over what the last coordinator of this service has saved. A new --host-size replaces its budgets."""
        from ray.experimental.internal_kv import _internal_kv_get  # Ray must be confined before it is imported

        self._key = f"{service}/overrides"
        if data := await asyncio.to_thread(_internal_kv_get, self._key, namespace=KV_NAMESPACE):
            saved = json.loads(data)
            for node in saved["drains"]:
                self.drain(node)
            if saved["configured"] == self._configured:
                self._host_size = saved["host_size"]
                self._node_host_sizes = saved["node_host_sizes"]
            else:
                await self.save()  # or the old budgets would come back with the old --host-size

    async def save(self) -> None:
        from ray.experimental.internal_kv import _internal_kv_put

        async def put() -> None:
            async with self._saving:
                saved = {
                    "drains": list(self.drains),
                    "configured": self._configured,
                    "host_size": self._host_size,
                    "node_host_sizes": self._node_host_sizes,
                }
                await asyncio.to_thread(_internal_kv_put, self._key, json.dumps(saved), namespace=KV_NAMESPACE)

        await asyncio.shield(put())  # the order is in force even if its caller hangs up
