"""Ending a request as soon as its lease is cancelled."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from grpc import StatusCode

from kvtide_service.client.aio import AsyncClient
from kvtide_service.client.errors import KVTideError, error_for
from kvtide_service.net.revocation import TokenCalls

REWATCH_S = 1.0  # the pause after a WatchCancels stream breaks, before a request opens a new one


class Cancels:
    """Keeps one WatchCancels stream for each caller. A cancel that the stream misses shows at the next renewal."""

    def __init__(self) -> None:
        self._by_lease: dict[tuple[AsyncClient, int], TokenCalls] = {}
        self._watching: dict[AsyncClient, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def until_cancelled(self, kv: AsyncClient, lease_id: int) -> AsyncIterator[None]:
        """Make the block raise the error of a cancel. That closes its connection, and the engine aborts the request."""
        if kv not in self._watching:
            self._watching[kv] = asyncio.create_task(self._watch(kv))
        under_lease = self._by_lease[kv, lease_id] = TokenCalls()
        try:
            async with under_lease.until_revoked():
                yield
        finally:
            del self._by_lease[kv, lease_id]

    def cancel(self, kv: AsyncClient, lease_id: int, message: str) -> None:
        if (under_lease := self._by_lease.get((kv, lease_id))) is not None:
            under_lease.revoke(partial(error_for, StatusCode.ABORTED, message))

    def close(self) -> None:
        for task in self._watching.values():
            task.cancel()

    async def _watch(self, kv: AsyncClient) -> None:
        try:
            with suppress(KVTideError):
                async for leases in kv.watch_cancels():
                    for lease_id in leases.lease_ids:
                        self.cancel(kv, lease_id, leases.message)
            await asyncio.sleep(REWATCH_S)
        finally:
            del self._watching[kv]
