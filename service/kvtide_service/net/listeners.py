"""Accepting connections from peers that may never speak, or may come in floods."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

from kvtide.errors import InputError
from kvtide_service.net.addresses import split_address

BACKLOG = 256
HANDSHAKE_S = 5.0
MAX_HANDSHAKES = 128
RETRY_S = 0.1


def family_of(address: tuple[str, int] | str) -> socket.AddressFamily:
    return socket.AF_UNIX if isinstance(address, str) else socket.AF_INET6 if ":" in address[0] else socket.AF_INET


def listen(address: tuple[str, int] | str) -> socket.socket:
    """An IPv6 socket takes IPv4 too, as gRPC's does, so that [::] means every address."""
    family = socket.AF_UNIX
    if not isinstance(address, str):  # a name that has both kinds of address gets its IPv4 one
        family = min(found[0] for found in socket.getaddrinfo(*address, type=socket.SOCK_STREAM))
    both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    sock = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    sock.setblocking(False)
    return sock


def listen_at(flag: str, address: str) -> socket.socket:
    """Listen at the HOST:PORT that a flag names."""
    try:
        return listen(split_address(address))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "the host is not known"
        raise InputError(f"cannot listen on {address}: {cause}. Set {flag} to another address.") from None


async def accept_connections(
    listener: socket.socket,
    handshake: Callable[[socket.socket], Awaitable[Awaitable[None] | None]],
    limit_s: float | None = None,
) -> NoReturn:
    """Give each peer a few seconds, or `limit_s`, with `handshake`, which may return how to go on serving it.

    Beyond `MAX_HANDSHAKES` the oldest is dropped, so idle connections can neither use up the file descriptors nor keep
    out a peer that speaks at once.
    """
    loop = asyncio.get_running_loop()
    pending: dict[socket.socket, None] = {}  # in their handshake, oldest first

    async def serve(sock: socket.socket) -> None:
        with sock:
            serving = None
            with suppress(OSError):
                async with asyncio.timeout(limit_s or HANDSHAKE_S):
                    serving = await handshake(sock)
            pending.pop(sock, None)
            if serving:
                await serving

    async with asyncio.TaskGroup() as peers:
        while True:
            try:
                sock, _ = await loop.sock_accept(listener)
            except OSError:  # out of file descriptors, or the peer has already gone
                await asyncio.sleep(RETRY_S)
                continue
            pending[sock] = None
            if len(pending) > MAX_HANDSHAKES:
                del pending[oldest := next(iter(pending))]
                with suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            peers.create_task(serve(sock))
            await asyncio.sleep(0)  # while peers are queued, accepting would never yield
