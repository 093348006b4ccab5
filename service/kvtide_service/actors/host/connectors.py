"""Accepts the connections of a node's connectors, and checks their messages."""

import asyncio
import errno
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from socket import socket
from typing import Any, NoReturn

from kvtide.core.protocol.connector import Refused
from kvtide.errors import InputError
from kvtide_service.actors.host.connector_checks import check_from_connector
from kvtide_service.net.compatibility import Greeting, why_incompatible
from kvtide_service.net.listeners import RETRY_S, accept_connections, listen
from kvtide_service.net.socket_file import listen_at_file
from kvtide_service.net.stream import REFUSAL, SECRET_BYTES, Link, engine_endpoint, receive_secret, welcome

log = logging.getLogger(__name__)

SOCKET_BUSY_S = 3.0  # for which the socket may still be that of a host tier that is being killed


class ConnectorLink(Link):
    """A link whose messages are all checked, because a connector runs in a process that is not kvtide's.

    A connector that is rejected may still be copying. So it keeps its slots until it has hung up too.
    """

    def __init__(self, receive: Callable[[list[Any]], None], greeting: Greeting) -> None:
        super().__init__(receive, later_release=greeting.revision > Greeting.ours().revision)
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


def listen_for_engines(name: str, group: str | None) -> socket:
    """Listen at an abstract socket, or at a file if `name` is a path. Raises InputError."""
    deadline_s = time.monotonic() + SOCKET_BUSY_S
    while True:
        try:
            return listen_at_file(Path(name), group) if name.startswith("/") else listen(engine_endpoint(name).address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                cause = f"{os.strerror(error.errno or 0)}. kvtide's user must be able to write to its folder"
                raise InputError(f"cannot listen for engines at {name!r}: {cause}.") from None
            if time.monotonic() > deadline_s:
                raise InputError(f"another process listens at {name!r}. Stop it, or set another --socket.") from None
        time.sleep(RETRY_S)


async def accept_connectors(
    listener: socket,
    serve: Callable[[socket, Greeting], Awaitable[None]],
    refused: Callable[[str], None],
    fds: Sequence[int] = (),
) -> NoReturn:
    """Serve each connector of a compatible release, having passed it `fds`. `refused` is told why any other is not."""

    async def handshake(sock: socket) -> Awaitable[None] | None:
        if len(said := await receive_secret(sock)) < SECRET_BYTES:
            return None
        greeting = Greeting.unpack(said)
        why = why_incompatible(greeting)
        if greeting and not why:
            welcome(sock, fds)
            return serve(sock, greeting)
        refused(why)
        if greeting:  # a connector without one would take any answer for a welcome
            sock.send(REFUSAL + why.encode())
        return None

    await accept_connections(listener, handshake)
