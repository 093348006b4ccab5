"""One connection to a host tier: its open operations, and the state that the tier has sent."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from kvtide.core.pages.keys import Key
from kvtide.core.protocol.connector import Attached, Refused, Reregister
from kvtide.core.protocol.host import (
    LONG_S,
    NO_KEY_STATE,
    Complete,
    Grant,
    KeyState,
    PrepareLoad,
    PrepareStore,
    Slots,
    Unpin,
)
from kvtide.core.rank.host_ops import HostOps
from kvtide_service.connectors.copier import Copier
from kvtide_service.connectors.identity import KeyContext
from kvtide_service.net.stream import Link

log = logging.getLogger(__name__)

POLL_S = 0.01
STORE_SHARE = 0.8  # of `wait_s`, after which the tier answers without what the store has yet to send
HOLD_S = 5.0  # for which a look-up keeps what it has found, if its request does not start


class Session:
    """One connection. Only the client's thread calls it, except for `release`."""

    def __init__(self, wait_s: float) -> None:
        self.link: Link
        self.copier: Copier | None = None
        self.key_context = KeyContext.of(NO_KEY_STATE)
        self.geometry: Attached | None = None
        self.refusal = ""
        self.ops = HostOps(time.time_ns(), wait_s, self.send, self._answered)
        self.silent = False  # an operation has timed out, and nothing has come since
        self.greeted = False  # the coordinator has had this engine's hello
        self._wait_s = wait_s
        self._heard_s = 0.0
        self._answers: dict[int, asyncio.Future[Slots]] = {}
        self._outbox: list[object] = []
        self._holds: dict[int, float] = {}  # when each expires, by its op
        self._released: deque[Future[Slots | None]] = deque()

    def send(self, message: object) -> None:
        """Queue a message. All those of one pass of the event loop go in one write."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    async def until(self, condition: Callable[[], object]) -> None:
        while not (condition() or self.link.closed.is_set()):
            await asyncio.sleep(POLL_S)

    async def request(self, message: PrepareStore | PrepareLoad) -> Slots | None:
        """Return the slots, which `ops.complete` gives back, or None if the tier refuses, is too slow or is lost."""
        if self.link.closed.is_set():
            return None
        if isinstance(message, PrepareLoad):
            message = message._replace(wait_s=STORE_SHARE * self._wait_s)
        loop = asyncio.get_running_loop()
        began_s = loop.time()
        answer = self._answers[self.ops.begin(message, began_s)] = loop.create_future()
        timer = loop.call_at(began_s + self._wait_s, self._expire, began_s)
        slots: Slots = await answer
        timer.cancel()
        return slots if slots.granted else None

    async def peek(self, keys: list[Key]) -> Slots | None:
        """Return which of these pages the tier has, without keeping them pinned."""
        if slots := await self.request(PrepareLoad(0, keys)):
            self.ops.complete(Complete(slots.op))
        return slots

    async def hold(self, keys: list[Key], recompute_s: float = LONG_S) -> Slots | None:
        """Pin those of these pages that the tier has, for a worker to load. Returns None if it has none of them.

        The pages stay pinned until the first `end_holds` after `release`, or after HOLD_S.
        """
        if (slots := await self.request(PrepareLoad(0, keys, min(recompute_s, LONG_S)))) is None:
            return None
        found = len(slots.indices) > 0
        self._holds[slots.op] = time.monotonic() + HOLD_S if found else 0
        return slots if found else None

    def release(self, hold: Future[Slots | None]) -> None:
        """Mark a hold as no longer needed. It sends nothing, so it does not delay the request's first step."""
        self._released.append(hold)

    def end_holds(self) -> None:
        """Unpin the pages of the holds that have been released or have expired."""
        for _ in range(len(self._released)):
            if not (hold := self._released.popleft()).done():
                self._released.append(hold)
            elif (slots := hold.result()) and slots.op in self._holds:
                self._holds[slots.op] = 0
        now_s = time.monotonic()
        for op in [op for op, expires_s in self._holds.items() if expires_s <= now_s]:
            del self._holds[op]
            self.ops.complete(Complete(op))

    def end(self) -> None:
        """Close the link. The tier then reuses the slots, so the copies must end first."""
        if self.copier:
            self.copier.close()
        self.copier = None
        self.link.close()
        self.ops.lose_tier()

    def receive(self, messages: list[object]) -> None:
        self._heard_s = asyncio.get_running_loop().time()
        self.silent = False
        for message in messages:
            match message:
                case Slots():
                    self.ops.receive(message)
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
                    self.ops.receive(message)
                    if self.copier:
                        self.copier.mover.grow(message.slabs)
                case Unpin():
                    if self.copier:
                        self.copier.mover.shrink(message.slabs)
                    self.send(message)

    def _answered(self, slots: Slots) -> None:
        if not (answer := self._answers.pop(slots.op)).cancelled():
            answer.set_result(slots)

    def _expire(self, began_s: float) -> None:
        if self.ops.expire(began_s + self._wait_s) and self._heard_s < began_s and not self.silent:
            log.warning("kvtide has not answered for %g s. The engine goes on without it.", self._wait_s)
            self.silent = True

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        self.link.send(messages)
