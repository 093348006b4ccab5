"""A node's engines, when the service hosts none: waiting for the first, and serving them all from the host tier."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine
from socket import socket

from kvtide.core.connected import Attach, Served
from kvtide.core.messages import Acquire, Done
from kvtide.core.relay import FromEngine, Relay
from kvtide.errors import InputError
from kvtide_service.actors.supply import Supply
from kvtide_service.link import Link, accept, engine_endpoint
from kvtide_service.listeners import RETRY_S, listen

TAKEN_S = 3.0  # for which the socket may still be that of a host tier that is being killed


class Engines:
    """A rank has its prefix staged before it is offered a request. An engine's is staged when it asks."""

    def __init__(
        self,
        relay: Relay,
        supply: Supply | None,
        spawn: Callable[[Coroutine[None, None, None]], object],
        flush: Callable[[], None],
    ) -> None:
        self.relay, self._supply, self._spawn, self._flush = relay, supply, spawn, flush
        self._staging: set[tuple[int, int]] = set()  # clients' asks

    def handle(self, client: int, message: FromEngine) -> None:
        if isinstance(message, Acquire) and message.keys and self._supply:
            self._staging.add((client, message.ask))
            self._spawn(self._acquire(self._supply, client, message))
            return
        if isinstance(message, Done):
            self._staging.discard((client, message.ask))
        self.relay.handle(client, message)

    def leave(self, client: int) -> None:
        self._staging = {ask for ask in self._staging if ask[0] != client}
        self.relay.leave(client)

    async def _acquire(self, supply: Supply, client: int, acquire: Acquire) -> None:
        await supply.stage(acquire.keys)
        if (client, acquire.ask) in self._staging:
            self._staging.remove((client, acquire.ask))
            self.relay.handle(client, acquire)
            self._flush()


def first_engine(name: str, timeout_s: float) -> Served | None:
    """There is no tier until it is known what to cut it for. So each caller is hung up on, and will call again."""
    address, secret = engine_endpoint(name)

    async def wait(listener: socket) -> Served | None:
        found: asyncio.Queue[Served] = asyncio.Queue()

        async def hear(sock: socket) -> None:
            def receive(messages: list[Attach]) -> None:
                link.close()
                if served := messages[0].served:
                    found.put_nowait(served)

            link = Link(receive)  # before anything is read, since a connector speaks at once
            await asyncio.get_running_loop().create_connection(lambda: link, sock=sock)
            await link.closed.wait()

        tasks = asyncio.create_task(found.get()), asyncio.create_task(accept(listener, secret, hear))
        await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        return tasks[0].result() if tasks[0].done() else None

    deadline_s = time.monotonic() + TAKEN_S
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
