"""One connection to a host tier: its asks, and what it has said."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count

from kvtide.core.pages.keys import Key
from kvtide.core.protocol.connector import Attached, Refused, Reregister
from kvtide.core.protocol.host import NO_KEY_STATE, Complete, Grant, KeyState, PrepareLoad, PrepareStore, Slots, Unpin
from kvtide_service.connectors.copier import Copier
from kvtide_service.connectors.key_context import KeyContext
from kvtide_service.net.stream import Link

log = logging.getLogger(__name__)

POLL_S = 0.01
HOLD_S = 5.0  # for which a look-up keeps what it has found, if its request does not start


class Session:
    """One connection. Only the client's thread calls it."""

    def __init__(self, wait_s: float) -> None:
        self.link: Link
        self.copier: Copier | None = None
        self.key_context = KeyContext.of(NO_KEY_STATE)
        self.geometry: Attached | None = None
        self.refusal = ""
        self.grant = Grant(0, 0, 0)
        self.silent = False  # an ask has timed out, and nothing has come since
        self.greeted = False  # the coordinator has had this engine's hello
        self._wait_s, self._heard_s = wait_s, 0.0
        self._ids = count(time.time_ns())
        self._ops: dict[int, asyncio.Future[Slots | None]] = {}
        self._outbox: list[object] = []

    def send(self, message: object) -> None:
        """All that is sent in one pass of the loop is one write."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    async def until(self, heard: Callable[[], object]) -> None:
        while not (heard() or self.link.closed.is_set()):
            await asyncio.sleep(POLL_S)

    async def request(self, message: PrepareStore | PrepareLoad) -> Slots | None:
        """The slots, which `Done` gives back. None if the tier refuses, is too slow, or is lost."""
        if self.link.closed.is_set():
            return None
        op, asked_s = next(self._ids), time.monotonic()
        answer = self._ops[op] = asyncio.Future[Slots | None]()
        self.send(message._replace(op=op))
        try:
            async with asyncio.timeout(self._wait_s):
                return await answer
        except TimeoutError:
            self.send(Complete(op))  # which a tier that is alive answers at once
            if self._heard_s < asked_s and not self.silent:
                log.warning("kvtide has not answered for %g s. The engine goes on without it.", self._wait_s)
                self.silent = True
            return None
        finally:
            del self._ops[op]

    async def peek(self, keys: list[Key]) -> Slots | None:
        """Which of these pages the tier has."""
        if slots := await self.request(PrepareLoad(0, keys)):
            self.send(Complete(slots.op))
        return slots

    async def hold(self, keys: list[Key]) -> Slots | None:
        """Keep those of these pages that the tier has in its memory, for another process to load."""
        if slots := await self.request(PrepareLoad(0, keys)):
            asyncio.get_running_loop().call_later(HOLD_S * bool(len(slots.indices)), self.send, Complete(slots.op))
        return slots if slots and len(slots.indices) else None

    async def release(self, hold: Future[Slots | None]) -> None:
        """Sooner than it would be by itself. The second Done does no harm."""
        if slots := await asyncio.wrap_future(hold):
            self.send(Complete(slots.op))

    def end(self) -> None:
        """The tier reuses our slots once the link closes, so the copies end first."""
        if self.copier:
            self.copier.close()
        self.copier = None
        self.link.close()
        for answer in self._ops.values():
            if not answer.done():
                answer.set_result(None)

    def receive(self, messages: list[object]) -> None:
        self._heard_s, self.silent = time.monotonic(), False
        for message in messages:
            match message:
                case Slots() if (answer := self._ops.get(message.op)) and not answer.done():
                    answer.set_result(message if message.granted else None)
                case Attached():
                    self.geometry = message
                case Refused():
                    self.refusal = message.why
                    self.end()
                case KeyState():
                    self.key_context = KeyContext.of(message)
                case Reregister():
                    self.greeted = False
                case Grant():
                    self.grant = message
                    if self.copier:
                        self.copier.mover.grow(message.slabs)
                case Unpin():
                    if self.copier:
                        self.copier.mover.shrink(message.slabs)
                    self.send(message)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        self.link.send(messages)
