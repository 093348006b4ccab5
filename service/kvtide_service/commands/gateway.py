"""Running a gateway: as `kvtide gateway`, as a child of `kvtide serve`, or as `kvtide picker`."""

import asyncio
import multiprocessing
import os
import socket
from collections.abc import Coroutine
from contextlib import suppress

import uvloop

from kvtide_service.commands.imports import hide_torch
from kvtide_service.commands.signals import cancel_on_signals, reload_on_sighup
from kvtide_service.gateway.picker.server import serve_picker
from kvtide_service.gateway.server import serve_http
from kvtide_service.logs import configure_logs
from kvtide_service.net.listeners import listen_at
from kvtide_service.settings.gateway import GatewaySettings, PickerSettings


def gateway(settings: GatewaySettings, listener: socket.socket | None = None) -> None:
    hide_torch()
    configure_logs(settings.log_format)
    until_signal(serve_http(settings, listener or listen_at("--listen", settings.listen)))


def picker(settings: PickerSettings) -> None:
    hide_torch()
    configure_logs(settings.log_format)
    until_signal(serve_picker(settings))


def until_signal(serving: Coroutine[None, None, None]) -> None:
    """Run a server until a signal cancels it, or the process that started it as its child dies."""

    async def main() -> None:
        cancel_on_signals()
        reload_on_sighup()
        if parent := multiprocessing.parent_process():
            asyncio.get_running_loop().add_reader(parent.sentinel, os._exit, 1)
        await serving

    with suppress(asyncio.CancelledError):
        uvloop.run(main())
