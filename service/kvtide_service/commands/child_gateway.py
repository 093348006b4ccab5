"""The gateway that `kvtide serve --gateway-listen` runs. It has a process of its own, so HTTP never slows admission."""

import asyncio
import logging
import multiprocessing
import os
from multiprocessing.process import BaseProcess
from socket import socket

from kvtide_service.net.listeners import listen_at
from kvtide_service.settings.config import Settings
from kvtide_service.settings.gateway import GatewaySettings

log = logging.getLogger(__name__)

POLL_S = 0.2
RESTART_S = 1.0


class ChildGateway:
    """Does nothing without --gateway-listen. The socket is the parent's, so a restart refuses no connection."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._listener = listen_at("--gateway-listen", settings.gateway_listen) if settings.gateway_listen else None
        self._process: BaseProcess | None = None
        self._supervising: asyncio.Task[None] | None = None

    def start(self, service_address: str) -> None:
        if self._listener:
            shared = "tls_cert", "tls_key", "tls_client_ca", "allow_plaintext", "drain_s", "log_format", "log_requests"
            options = {name: getattr(self._settings, name) for name in shared}
            settings = GatewaySettings(service_address, str(self._settings.gateway_listen), **options)
            self._supervising = asyncio.create_task(self._supervise(settings, self._listener))

    async def drain(self) -> None:
        """Have it take no more requests, and wait until it has finished the open ones."""
        if self._listener and self._supervising and self._process:
            self._supervising.cancel()
            self._listener.close()
            self._process.terminate()
            await _ended(self._process)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()

    async def _supervise(self, settings: GatewaySettings, listener: socket) -> None:
        while True:
            self._process = multiprocessing.get_context("spawn").Process(target=_run, args=(settings, listener))
            self._process.start()
            await _ended(self._process)
            log.error("the gateway has exited with code %s, and is started again", self._process.exitcode)
            await asyncio.sleep(RESTART_S)


async def _ended(process: BaseProcess) -> None:
    while process.is_alive():
        await asyncio.sleep(POLL_S)


def _run(settings: GatewaySettings, listener: socket) -> None:
    os.setsid()  # or Ctrl-C would reach it too, and the parent's signal would be its second
    from kvtide_service.commands.gateway import gateway

    gateway(settings, listener)
