"""Reports an SGLang's requests, and an estimate of its cache, to the coordinator."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException
from itertools import count
from typing import NoReturn
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from kvtide.core.pages.keys import Key, chain
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.connector import EngineHello, Load, RequestFinished, RequestStarted
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.host import NO_KEY_STATE
from kvtide.core.protocol.request import Request
from kvtide_service.connectors.identity import KeyContext
from kvtide_service.connectors.reporter import Reporter, Summary
from kvtide_service.connectors.session import Session
from kvtide_service.connectors.sglang.requests import EngineRequest, Snapshot
from kvtide_service.connectors.sglang.shadow import ShadowCache

READY_POLL_S = 1.0


class SglangReporter(Reporter):
    """The scheduler's thread only hands over snapshots and new requests. All else is done in the client's thread.

    The keys here are the coordinator's, made from the tokens. The pages that SGLang stores have other keys.
    """

    def __init__(self, hello: EngineHello, cache_tokens: int, model_key: Callable[[KeyContext], Key]) -> None:
        super().__init__(hello)
        self._layout = hello.served.paging.layout()
        self._shadow = ShadowCache(cache_tokens // self._layout.block_size)
        self._model_key = model_key
        self._key_context = KeyContext.of(NO_KEY_STATE)
        self._handles = count(time.time_ns())
        self._requests: dict[int, EngineRequest] = {}  # by `id` of SGLang's object, in order of arrival
        self._announced: dict[int, Request] = {}  # those that have had their first step
        self._arrivals = deque[EngineRequest]()
        self._snapshot = Snapshot()  # the latest
        self._seen = Snapshot()  # the one that the last report was made from
        self._stopping = False

    def observe(self, snapshot: Snapshot, arrivals: list[EngineRequest]) -> None:
        """Called in the scheduler's thread. A request is not handed over before a snapshot that has it."""
        self._snapshot = snapshot
        self._arrivals += arrivals

    async def watch_for_shutdown(self) -> NoReturn:
        """Report the engine as paused while its HTTP server says that it is not ready.

        After SIGTERM, SGLang goes on accepting requests, exits only once it has none, and tells its scheduler nothing
        until then. So it would never exit if it kept getting leases. An idle server exits by itself, and is not polled.
        """
        while True:
            steps = self._seen.steps
            await asyncio.sleep(READY_POLL_S)
            if self._stopping or (self._seen.steps != steps and not self._seen.paused):
                self._stopping = await asyncio.to_thread(_is_not_ready, self._hello.address, self._stopping)

    @property
    def _paused(self) -> bool:
        return self._seen.paused or self._stopping

    def _look(self, session: Session | None) -> tuple[Summary, list[Change]]:
        self._key_context = session.key_context if session else self._key_context
        model_key = self._model_key(self._key_context)
        for _ in range(len(self._arrivals)):
            request = self._arrivals.popleft()
            self._requests[request.identity] = request
        last, self._seen = self._seen, self._snapshot
        if self._seen.flushes != last.flushes:
            self._shadow.clear()
        present = set(map(id, self._seen.requests))
        for identity, request in list(self._requests.items()):
            ended = request.finished or identity not in present
            if identity not in self._announced and (request.generated or ended):
                self._announced[identity] = self._announce(request, model_key)
            if ended:
                self._end(self._requests.pop(identity), self._announced.pop(identity))
        self.counters["steps"] = self._seen.steps
        return Summary(model_key, len(self._requests), self._paused), self._shadow.take_changes()

    def _announce(self, request: EngineRequest, model_key: Key) -> Request:
        epochs = self._key_context.epochs
        tokens = request.prompt()
        tenant = self._key_context.tenant_of(request.salt)
        scope = Scope(tenant, request.salt, model=model_key, served_name=self._hello.served.name)
        root = epochs.root(scope)
        keys = chain(root, tokens, self._layout.block_size) if request.has_keys else []
        asked = Request(next(self._handles), tokens, request.max_tokens, root, keys, label=epochs.label(scope))
        self._shadow.use(keys)
        self.started.append(RequestStarted(asked, request.salt, "", *request.hits(), 0, lease_tag=request.lease_tag))
        return asked

    def _end(self, request: EngineRequest, asked: Request) -> None:
        size = self._layout.block_size
        keys = []
        if request.has_keys:
            tokens = request.computed_tokens()[len(asked.keys) * size :]
            keys = chain(asked.keys[-1] if asked.keys else asked.root, tokens, size)
            self._shadow.use(asked.keys + keys)
        self.finished(RequestFinished(asked.handle, request.generated, request.could_stop, keys))

    def _all_keys(self) -> list[Change]:
        return self._shadow.all_keys()

    def _load(self) -> Load:
        seen = self._seen
        rows = [request.load() for request in self._requests.values()]
        held_bytes, cached_bytes = map(self._layout.bytes_for, (seen.held_tokens, seen.cached_tokens))
        return Load.of(rows, held_bytes, cached_bytes, seen.steps, paused=self._paused)


def _is_not_ready(address: str, was_not_ready: bool) -> bool:
    """Return whether SGLang's /ready answers 503. If it does not answer, the last result stands."""
    try:
        build_opener(ProxyHandler({})).open(f"{address.rstrip('/')}/ready", timeout=READY_POLL_S).close()
    except HTTPError as error:
        return error.code == HTTPStatus.SERVICE_UNAVAILABLE
    except (OSError, HTTPException, ValueError):
        return was_not_ready
    return False
