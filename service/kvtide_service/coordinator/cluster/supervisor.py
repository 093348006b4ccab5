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

from kvtide.errors import first_line
from kvtide_service.net.stream import Endpoint, dial

log = logging.getLogger(__name__)

RECONNECT_S = 0.2
RETRY_S = 5.0  # after a start that failed
PING_S = 1.0
SILENT_PINGS = 5  # after which it is shown as failed


@dataclass
class Supervisor:
    name: str
    actor: Any
    start: Callable[[], Awaitable[Endpoint]]
    serve: Callable[[socket], Awaitable[None]]
    show_fault: Callable[[str], None]  # is given why the actor does not work, or "" once it does
    start_s: float  # for how long it may take to come back
    frozen_s: float  # for how long it may leave a ping unanswered
    is_hung: Callable[[], bool] = lambda: False
    waits_for: Callable[[], str] = lambda: ""  # why it cannot start yet, if so. That time is not part of `start_s`

    async def keep(self) -> None:
        """Connect to the actor again after each of its restarts, until cancelled."""
        try:
            while True:
                await self._connect_and_serve()
                await asyncio.sleep(RECONNECT_S)
        finally:
            self.show_fault("")

    async def _connect_and_serve(self) -> None:
        try:
            async with asyncio.timeout(self.start_s) as limit:
                sock = await self._connect(limit)
            self.show_fault("")
            await self._serve_unless_it_hangs(sock)
            log.warning("lost %s; waiting for Ray to restart it", self.name)
            self.show_fault("its process has ended, and is being restarted")
        except TimeoutError:
            log.error("%s hangs, so it is killed and restarted", self.name)
            self.show_fault("it hung, and is being restarted")
            ray.kill(self.actor, no_restart=False)

    async def _connect(self, limit: asyncio.Timeout) -> socket:
        while True:
            while cause := self.waits_for():
                self.show_fault(cause)
                limit.reschedule(asyncio.get_running_loop().time() + self.start_s)
                await asyncio.sleep(RECONNECT_S)
            try:
                return (await asyncio.to_thread(dial, await self.start()))[0]
            except RayTaskError as error:
                log.error("cannot restart %s: %s", self.name, error.cause)
                self.show_fault(f"it cannot restart: {first_line(error.cause)}")
                await asyncio.sleep(RETRY_S)
            except (RayError, OSError):  # Ray has yet to bring its process back
                await asyncio.sleep(RECONNECT_S)

    async def _serve_unless_it_hangs(self, sock: socket) -> None:
        """Serve the link, or raise TimeoutError. It counts missed pings, so a stalled coordinator blames no actor."""
        serving, ping, missed = asyncio.ensure_future(self.serve(sock)), None, 0
        try:
            while not (await asyncio.wait([serving], timeout=PING_S))[0]:
                if ping and not ping.done():
                    missed += 1
                else:
                    if missed >= SILENT_PINGS:
                        self.show_fault("")
                    ping = asyncio.create_task(self._ping())
                    missed = 0
                if missed == SILENT_PINGS:
                    log.warning("%s has not answered for %g s", self.name, missed * PING_S)
                    self.show_fault("its process does not answer")
                if missed * PING_S >= self.frozen_s or self.is_hung():
                    raise TimeoutError
            serving.result()
        finally:
            serving.cancel()
            await asyncio.wait([serving])

    async def _ping(self) -> None:
        with suppress(RayError):  # a process that has died closes its link
            await self.actor.ping.remote()
