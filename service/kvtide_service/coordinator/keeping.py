"""Keeping the coordinator connected to one actor through its restarts, and killing it when it hangs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from socket import socket
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from kvtide_service.link import Endpoint, dial

log = logging.getLogger(__name__)

RECONNECT_S = 0.2
RETRY_S = 5.0  # after a start that failed
PING_S = 1.0


@dataclass
class Kept:
    name: str
    actor: Any
    start: Callable[[], Awaitable[Endpoint]]
    serve: Callable[[socket], Awaitable[None]]
    start_s: float  # for how long it may take to come back
    frozen_s: float  # for how long it may leave a ping unanswered
    is_hung: Callable[[], bool] = lambda: False

    async def keep(self) -> None:
        """Until it is cancelled."""
        while True:
            try:
                async with asyncio.timeout(self.start_s):
                    sock = await self._connect()
                await self._serve_unless_it_hangs(sock)
                log.warning("lost %s; waiting for Ray to restart it", self.name)
            except TimeoutError:
                log.error("%s hangs, so it is killed and restarted", self.name)
                ray.kill(self.actor, no_restart=False)
            await asyncio.sleep(RECONNECT_S)

    async def _connect(self) -> socket:
        while True:
            try:
                return (await asyncio.to_thread(dial, await self.start()))[0]
            except RayTaskError as error:
                log.error("cannot restart %s: %s", self.name, error.cause)
                await asyncio.sleep(RETRY_S)
            except (RayError, OSError):  # Ray has yet to bring its process back
                await asyncio.sleep(RECONNECT_S)

    async def _serve_unless_it_hangs(self, sock: socket) -> None:
        """It counts turns and not seconds, so that a coordinator that was held up blames nobody."""
        serving, ping, missed = asyncio.ensure_future(self.serve(sock)), None, 0
        try:
            while not (await asyncio.wait([serving], timeout=PING_S))[0]:
                ping, missed = (
                    (ping, missed + 1) if ping and not ping.done() else (asyncio.create_task(self._ping()), 0)
                )
                if missed * PING_S >= self.frozen_s or self.is_hung():
                    raise TimeoutError
            serving.result()
        finally:
            serving.cancel()
            await asyncio.wait([serving])

    async def _ping(self) -> None:
        with suppress(RayError):  # a process that has died closes its link
            await self.actor.ping.remote()
