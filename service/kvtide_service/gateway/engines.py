"""The gateway's connections to vLLM and SGLang, and the models that each of them lists."""

import asyncio
import errno
import math
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from kvtide_service.net.credentials import read_token
from kvtide_service.settings.reload import Reloaded

IDLE_S = 4.0  # both engines close a connection that has been idle for 5 s
CONNECT_S = 5.0
PROBE_S = 5  # between TCP's probes of a silent engine. Three that go unanswered mean that its machine has gone
LIST_S = 1.0  # how long an engine's list of models, or a check of its port, is cached
LIST_TIMEOUT = aiohttp.ClientTimeout(total=5)


class Model(NamedTuple):
    name: str
    parent: str | None = None  # set for a LoRA adapter

    def is_called(self, name: str) -> bool:
        """SGLang takes an adapter as `model:adapter`."""
        return name == self.name or (bool(self.parent) and name == f"{self.parent}:{self.name}")


class Engines:
    def __init__(self, key_file: Path | None) -> None:
        self.key_file = Reloaded("engines' key", [key_file], lambda: _headers(key_file))
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_S, socket_factory=_probed_socket),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding",),
        )
        self._models: dict[str, list[Model]] = {}  # by address, of the engines that have answered
        self._listing: asyncio.Task[None] | None = None
        self._listed_s = -math.inf
        self._port_checks: dict[str, asyncio.Task[bool]] = {}  # by address. Each is kept for LIST_S

    @property
    def headers(self) -> dict[str, str]:
        """The headers of every request to an engine."""
        return self.key_file.value

    async def models(self, addresses: Sequence[str]) -> dict[str, list[Model]]:
        """Return the models of each engine that answers."""
        await asyncio.shield(self._list_soon(addresses))
        return self._models

    def have_answered(self, addresses: Sequence[str]) -> bool:
        """Return whether any engine answered the last request for its models, without waiting for a new answer."""
        self._list_soon(addresses)
        return bool(self._models)

    async def find(self, name: str, addresses: Sequence[str]) -> dict[str, Model]:
        """Return the model of this name on each engine that has it. Only a name that is new waits for the engines."""
        listing = self._list_soon(addresses)
        if not self._having(name):
            await asyncio.shield(listing)
        return self._having(name)

    async def has_exited(self, address: str) -> bool:
        """Return whether the engine's port refuses connections. All requests to that engine share one check.

        vLLM closes its port when its engine core has stopped, but keeps open the connections that it has not answered.
        """
        if address not in self._port_checks:
            self._port_checks[address] = asyncio.create_task(self._check_port(address))
        return await asyncio.shield(self._port_checks[address])

    async def _check_port(self, address: str) -> bool:
        try:
            async with self.http.get(url(address, "/v1/models"), headers=self.headers, timeout=LIST_TIMEOUT):
                return False
        except (aiohttp.ClientError, TimeoutError) as error:
            return isinstance(error, OSError) and error.errno == errno.ECONNREFUSED
        finally:
            asyncio.get_running_loop().call_later(LIST_S, self._port_checks.pop, address)

    async def close(self) -> None:
        for task in filter(None, (self._listing, *self._port_checks.values())):
            task.cancel()
        await self.http.close()

    def _having(self, name: str) -> dict[str, Model]:
        return {address: one for address, models in self._models.items() for one in models if one.is_called(name)}

    def _list_soon(self, addresses: Sequence[str]) -> "asyncio.Task[None]":
        if self._listing is None or (self._listing.done() and time.monotonic() - self._listed_s > LIST_S):
            self._listing = asyncio.create_task(self._list_all(list(addresses)))
        return self._listing

    async def _list_all(self, addresses: list[str]) -> None:
        lists = await asyncio.gather(*map(self._list, addresses))
        self._models = {address: models for address, models in zip(addresses, lists, strict=True) if models}
        self._listed_s = time.monotonic()

    async def _list(self, address: str) -> list[Model]:
        with suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
            async with self.http.get(url(address, "/v1/models"), headers=self.headers, timeout=LIST_TIMEOUT) as answer:
                return [Model(str(card["id"]), card.get("parent")) for card in (await answer.json())["data"]]
        return []


def url(address: str, path: str) -> str:
    return address.rstrip("/") + path


def _headers(key_file: Path | None) -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    if key_file:
        headers["Authorization"] = f"Bearer {read_token(key_file, 'the key')}"
    return headers


def _probed_socket(address_info: Any) -> socket.socket:
    sock = socket.socket(*address_info[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_S)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PROBE_S)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
    return sock
