"""kvtide serve"""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

from kvtide_service.config import Settings
from kvtide_service.coordinator.server import Service, running_service
from kvtide_service.logs import configure_logs

log = logging.getLogger(__name__)

T = TypeVar("T")
SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(settings: Settings) -> None:
    async def until_stopped(service: Service) -> None:
        log.info("listening on %s", service.address)
        try:
            await asyncio.shield(service.failed)
        except asyncio.CancelledError:
            log.info("draining, for up to %g s; a second signal stops at once", settings.drain_s)
            await service.drain(settings.drain_s)

    configure_logs(settings.log_format)
    if settings.log_format == "json":
        os.environ["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"  # Ray forwards the actors' lines, which must stay JSON
    with_service(settings, until_stopped)
    log.info("stopped")


def with_service(settings: Settings, work: Callable[[Service], Awaitable[T]]) -> T | None:
    """Run `work` beside the service. Ctrl-C or SIGTERM cancels it, and then the result is None."""

    async def main() -> T:
        task = asyncio.current_task()
        assert task

        # Parts of the start block the loop, and only an exception can interrupt those.
        for number in SIGNALS:
            signal.signal(number, signal.default_int_handler)
        async with running_service(settings) as service:
            for number in SIGNALS:
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
            return await work(service)

    try:
        return asyncio.run(main())
    except (asyncio.CancelledError, KeyboardInterrupt):
        return None
