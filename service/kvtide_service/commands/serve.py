import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import TypeVar

from kvtide_service.cluster import RayFailed
from kvtide_service.commands.child_gateway import ChildGateway
from kvtide_service.commands.show import plain
from kvtide_service.commands.signals import cancel_on_signals, stop_signals
from kvtide_service.coordinator.server import Service, running_service
from kvtide_service.logs import configure_logs
from kvtide_service.settings.config import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")


def serve(settings: Settings) -> None:
    async def until_stopped(service: Service) -> None:
        log.info("listening on %s", service.address)
        gateway.start(service.gateway_address)
        try:
            await asyncio.shield(service.failed)
        except asyncio.CancelledError:
            log.info("draining, for up to %g s; a second signal stops at once", settings.drain_s)
            await asyncio.gather(service.drain(settings.drain_s), gateway.drain())
            if service.failed.done():
                service.failed.result()

    configure_logs(settings.log_format)
    if settings.log_format == "json":
        os.environ["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"  # Ray forwards the actors' lines, which must stay JSON
    with closing(ChildGateway(settings)) as gateway:
        with_service(settings, until_stopped)
    log.info("stopped")


def with_service(settings: Settings, work: Callable[[Service], Awaitable[T]]) -> T | None:
    """Run `work` beside the service. Ctrl-C, SIGTERM or SIGHUP cancels it, and then the result is None."""

    async def main() -> T:
        # Parts of the start block the loop, and only an exception can interrupt those.
        for number in stop_signals():
            signal.signal(number, signal.default_int_handler)
        try:
            async with running_service(settings) as service:
                cancel_on_signals()
                return await work(service)
        except RayFailed as error:
            print("kvtide:", plain(str(error)), file=sys.stderr, flush=True)
            os._exit(1)  # an ordinary exit would wait for the threads that are calling Ray

    try:
        return asyncio.run(main())
    except (asyncio.CancelledError, KeyboardInterrupt):
        return None
