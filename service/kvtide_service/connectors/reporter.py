"""Reports an engine's requests and cache to the coordinator. It runs in the client's thread, so also while idle."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from typing import NamedTuple, NoReturn

from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.connector import HEARTBEAT_S, EngineHello, EngineReport, Load, RequestFinished, RequestStarted
from kvtide_service.connectors.client import Client
from kvtide_service.connectors.session import Session

REPORT_S = 0.05
# A request's end sets its blocks' eviction order, so it is sent only once its last stores should have landed.
LINGER_S = 0.25


class Summary(NamedTuple):
    """The part of an engine's state that is cheap to read. A report is sent when this or a counter has changed."""

    model_key: Key
    requests: int
    paused: bool


class Reporter(ABC):
    def __init__(self, hello: EngineHello) -> None:
        self.counters: Counter[str] = Counter()
        self.started: deque[RequestStarted] = deque()
        self._finished: deque[tuple[float, RequestFinished]] = deque()  # with when
        self._hello = hello
        self._reported: object = None
        self._reported_adapters: dict[str, bytes] = {}

    def finished(self, event: RequestFinished) -> None:
        self._finished.append((time.monotonic(), event))

    async def run(self, client: Client) -> NoReturn:
        last: Session | None = None
        while True:
            session = client.session
            summary, changes = self._look(session)
            events: list[RequestStarted | RequestFinished] = [self.started.popleft() for _ in range(len(self.started))]
            while self._finished and self._finished[0][0] < time.monotonic() - LINGER_S:
                events.append(self._finished.popleft()[1])
            if session and not (session.greeted and session is last):
                session.greeted = True
                self._reported = None
                self._reported_adapters = {}
                session.send(self._hello._replace(served=self._hello.served._replace(model_key=summary.model_key)))
                changes = self._all_keys()
            if session:
                session.end_holds()
                self._hello = self._hello._replace(secret=session.key_context.key_state.secret)
            last = session
            counters = dict(self.counters)
            now = counters, summary, time.monotonic() // HEARTBEAT_S
            if session and (events or changes or now != self._reported):
                self._reported = now
                adapters = self._new_adapters()
                session.send(EngineReport(self._load(), events, changes, adapters, counters, summary.model_key))
            await asyncio.sleep(REPORT_S)

    def _new_adapters(self) -> dict[str, bytes]:
        known = self._adapters()
        new = dict(known.items() - self._reported_adapters.items())
        self._reported_adapters = known
        return new

    @abstractmethod
    def _look(self, session: Session | None) -> tuple[Summary, list[Change]]:
        """Return the engine's state, and the keys that its pool has gained and lost since the last call."""

    @abstractmethod
    def _all_keys(self) -> list[Change]: ...

    @abstractmethod
    def _load(self) -> Load: ...

    def _adapters(self) -> dict[str, bytes]:
        """Return the digest of each adapter, by name."""
        return {}
