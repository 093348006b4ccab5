"""The links to a node's connectors, and waiting for the first connector, whose model decides the tier's layout."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from socket import socket
from typing import Any

from kvtide.core.host.connectors import FromConnector
from kvtide.core.protocol.connector import Attach, ModelInfo, Refused
from kvtide.errors import BadMessage, InputError
from kvtide_service.actors.host.connector_checks import check_from_connector
from kvtide_service.net.listeners import RETRY_S, listen
from kvtide_service.net.stream import Link, accept, engine_endpoint

log = logging.getLogger(__name__)

SOCKET_BUSY_S = 3.0  # for which the socket may still be that of a host tier that is being killed


class ConnectorLink(Link):
    """A link whose messages are all checked, because a connector runs in a process that is not kvtide's.

    A connector that is rejected may still be copying. So it keeps its slots until it has hung up too.
    """

    def __init__(self, receive: Callable[[list[Any]], None]) -> None:
        super().__init__(receive)
        self.hung_up = asyncio.Event()
        self.rejected = False

    def reject(self, why: str) -> None:
        if self.closed.is_set():
            return
        log.error("a connector's link is closed because of a bad message: %s", why)
        self.send([Refused(f"it has rejected a message of this connector: {why}")])
        with suppress(OSError):
            self._transport.write_eof()
        self.rejected = True
        self.closed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.hung_up.set()

    def _decode(self, data: bytes) -> list[Any]:
        messages = super()._decode(data)
        for message in messages:
            check_from_connector(message)
        return messages


def first_engine(name: str, timeout_s: float) -> ModelInfo | None:
    """Return the model of the first connector to attach. There is no tier yet, so each must connect again later."""
    address, secret = engine_endpoint(name)

    async def wait(listener: socket) -> ModelInfo | None:
        found: asyncio.Queue[ModelInfo] = asyncio.Queue()

        async def serve(sock: socket) -> None:
            def receive(messages: list[FromConnector]) -> None:
                if not isinstance(messages[0], Attach):
                    raise BadMessage(f"its first message is {type(messages[0]).__name__}, and not Attach")
                link.close()
                if served := messages[0].served:
                    found.put_nowait(served)

            link = ConnectorLink(receive)  # before anything is read, since a connector speaks at once
            await link.open(sock)
            await link.hung_up.wait()

        tasks = asyncio.create_task(found.get()), asyncio.create_task(accept(listener, secret, serve))
        await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        return tasks[0].result() if tasks[0].done() else None

    deadline_s = time.monotonic() + SOCKET_BUSY_S
    while True:
        try:
            listener = listen(address)
        except OSError as error:
            if time.monotonic() > deadline_s:
                cause = os.strerror(error.errno or 0)
                raise InputError(f"cannot listen for engines at {name!r}: {cause}. Set another --socket.") from None
            time.sleep(RETRY_S)
        else:
            with listener:
                return asyncio.run(wait(listener))
