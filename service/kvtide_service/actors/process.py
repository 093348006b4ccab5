"""Listening, running and exiting, for the processes of ranks and of host tiers."""

import asyncio
import gc
import logging
import os
import secrets
import threading
from collections.abc import Coroutine
from socket import socket
from typing import Any, NoReturn

import ray

from kvtide_service.net.listeners import listen
from kvtide_service.net.stream import SECRET_BYTES, Endpoint

log = logging.getLogger(__name__)


def node_address() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def node_listener() -> tuple[socket, Endpoint]:
    """Listen on the node's address, and return the socket and its endpoint, whose secret is passed only through Ray.

    Actors listen and the coordinator connects, so that a restarted coordinator can find them.
    """
    listener = listen((node_address(), 0))
    return listener, Endpoint(listener.getsockname()[:2], secrets.token_bytes(SECRET_BYTES))


def die(name: str, error: object) -> NoReturn:
    log.error("%s failed, and will be restarted", name, exc_info=error if isinstance(error, BaseException) else None)
    os._exit(1)


def run_or_die(name: str, main: Coroutine[None, None, None]) -> None:
    """Run `main` in a thread, off Ray's call path.

    After any unexpected error its state cannot be trusted. So the process ends, and is replaced like any that dies.
    """

    def on_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        die(name, context.get("exception"))

    def run() -> None:
        try:
            with asyncio.Runner() as runner:
                runner.get_loop().set_exception_handler(on_error)
                runner.run(main)
        except BaseException as error:
            die(name, error)

    gc.freeze()  # or each full collection would walk torch and the model, in the middle of a step
    threading.Thread(target=run, name=name, daemon=True).start()
