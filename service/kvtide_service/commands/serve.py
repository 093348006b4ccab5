"""`kvtide serve`."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import TypeVar

import uvloop

from kvtide_service.cluster import RayFailed
from kvtide_service.commands.child_gateway import ChildGateway
from kvtide_service.commands.show import plain
from kvtide_service.commands.signals import STOP_SIGNALS, cancel_on_signals, reload_on_sighup
from kvtide_service.coordinator.config_file import ConfigFile
from kvtide_service.coordinator.server import Service, running_service
from kvtide_service.logs import configure_logs
from kvtide_service.settings.config import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")


def serve(settings: Settings, on_listening: Callable[[str], None] = lambda address: None) -> None:
    async def until_stopped(service: Service) -> None:
        log.info("listening on %s", service.address)
        gateway.start(service.gateway_address)
        on_listening(service.address)
        try:
            await asyncio.shield(service.failed)
        except asyncio.CancelledError:
            if config.keeps_actors:  # clients send their open requests to the next coordinator
                await gateway.drain()
                return
            log.info("draining, for up to %g s; a second signal stops at once", settings.drain_s)
            await asyncio.gather(service.drain(settings.drain_s), gateway.drain())
            if service.failed.done():
                service.failed.result()

    environment = dict(os.environ)  # before Ray's variables are added
    config = ConfigFile(settings)
    configure_logs(settings.log_format)
    if settings.log_format == "json":
        os.environ["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"  # Ray forwards the actors' lines, which must stay JSON
    with closing(ChildGateway(settings)) as gateway:
        with_service(settings, until_stopped, config)
    if config.restarts:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    log.info("stopped")


def with_service(
    settings: Settings, work: Callable[[Service], Awaitable[T]], config: ConfigFile | None = None
) -> T | None:
    """Run `work` beside the service. Ctrl-C, SIGTERM or a new config cancels it, and then the result is None."""
    followed = config or ConfigFile(settings)

    async def main() -> T:
        # Parts of the start block the loop, and only an exception can interrupt those.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
        reload_on_sighup()
        followed.cancel_on_change()
        try:
            async with running_service(settings, followed) as service:
                cancel_on_signals()
                return await work(service)
        except RayFailed as error:
            print("kvtide:", plain(str(error)), file=sys.stderr, flush=True)
            os._exit(1)  # an ordinary exit would wait for the threads that are calling Ray

    try:
        return uvloop.run(main())
    except (asyncio.CancelledError, KeyboardInterrupt):
        return None
