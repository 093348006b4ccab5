"""Health over gRPC, and health and metrics over HTTP."""

import asyncio
import math
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

import h11
from grpc_health.v1.health_pb2 import HealthCheckResponse
from prometheus_client import ProcessCollector, disable_created_metrics

from kvtide_service.coordinator.observe.exposition import exposition
from kvtide_service.coordinator.observe.metrics import StateCollector
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.logs import METRICS_TYPE
from kvtide_service.net.listeners import HANDSHAKE_S, accept_connections

HEARTBEAT_S = 0.1
DEAD_S = 120.0
SCRAPE_S = 0.5  # scrapes closer than this share a reading, so a flood of them cannot occupy the coordinator
ANSWER_S = 60.0  # a scrape of thousands of tenants takes seconds, and longer while the coordinator is busy
MAX_HEAD_BYTES = 16 << 10


class Health:
    """The standard gRPC service. Whatever name it is asked about, it answers for the whole process."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def Check(self, request: None, caller: object) -> HealthCheckResponse:
        return HealthCheckResponse(status="SERVING" if self._runtime.ready else "NOT_SERVING")

    async def Watch(self, request: None, caller: object) -> AsyncIterator[HealthCheckResponse]:
        while True:
            ready = self._runtime.ready
            yield await self.Check(request, caller)
            while self._runtime.ready == ready:
                await asyncio.sleep(HEARTBEAT_S)


class HttpProbes:
    """Serves the probes and metrics from its own thread, so that a busy coordinator does not look like a dead one."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._loop = runtime, asyncio.get_running_loop()
        self._ready, self._heartbeat_s = False, time.monotonic()
        self._scraped, self._scraped_s = b"", -math.inf
        self._scraping = asyncio.Lock()
        disable_created_metrics()  # type: ignore[no-untyped-call]
        runtime.request_log.registry.register(StateCollector(runtime))
        ProcessCollector(registry=runtime.request_log.registry)

    @contextmanager
    def serving(self, listener: socket.socket) -> Iterator[None]:
        loop = asyncio.new_event_loop()
        accepting = loop.create_task(accept_connections(listener, self._answer, ANSWER_S))
        beating = asyncio.create_task(self._heartbeat())

        def run() -> None:
            with listener, suppress(asyncio.CancelledError):
                loop.run_until_complete(accepting)

        thread = threading.Thread(target=run, name="kvtide-probes", daemon=True)
        thread.start()
        try:
            yield
        finally:
            beating.cancel()
            loop.call_soon_threadsafe(accepting.cancel)
            thread.join()
            loop.close()

    async def _heartbeat(self) -> None:
        while True:
            self._ready, self._heartbeat_s = self._runtime.ready, time.monotonic()
            await asyncio.sleep(HEARTBEAT_S)

    async def _scrape(self) -> bytes:
        async with self._scraping:
            if time.monotonic() - self._scraped_s > SCRAPE_S:
                self._scraped = await exposition(self._runtime.request_log.registry)
                self._scraped_s = time.monotonic()
        return self._scraped

    async def _answer(self, sock: socket.socket) -> None:
        loop, http = asyncio.get_running_loop(), h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        with suppress(h11.ProtocolError):
            async with asyncio.timeout(HANDSHAKE_S):
                while (request := http.next_event()) is h11.NEED_DATA:
                    http.receive_data(await loop.sock_recv(sock, MAX_HEAD_BYTES))
            if isinstance(request, h11.Request):
                status, body = await self._page(request)
                headers = {"Content-Type": METRICS_TYPE, "Content-Length": str(len(body)), "Connection": "close"}
                head = http.send(h11.Response(status_code=status, reason=status.phrase, headers=list(headers.items())))
                await loop.sock_sendall(sock, head + (b"" if request.method == b"HEAD" else body))

    async def _page(self, request: h11.Request) -> tuple[HTTPStatus, bytes]:
        alive = self._runtime.state == "starting" or time.monotonic() - self._heartbeat_s < DEAD_S
        probes, path = {b"/livez": alive, b"/readyz": alive and self._ready}, request.target.partition(b"?")[0]
        if request.method not in (b"GET", b"HEAD") or path not in (*probes, b"/metrics"):
            return HTTPStatus.NOT_FOUND, b"GET /metrics, /readyz or /livez\n"
        if path not in probes:
            scraped = asyncio.run_coroutine_threadsafe(self._scrape(), self._loop)
            return HTTPStatus.OK, await asyncio.wrap_future(scraped)
        return (HTTPStatus.OK, b"ok\n") if probes[path] else (HTTPStatus.SERVICE_UNAVAILABLE, b"not ok\n")
