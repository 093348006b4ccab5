"""The gateway's HTTP paths."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any

import orjson
from aiohttp import web
from prometheus_client import generate_latest

from kvtide_service.gateway import hosted
from kvtide_service.gateway.callers import Caller
from kvtide_service.gateway.errors import ApiError, as_api_error, headers_for
from kvtide_service.gateway.gateway import Gateway, unknown_model
from kvtide_service.gateway.observe import Outcome
from kvtide_service.gateway.proxy import EVENT_STREAM, Answer, forward
from kvtide_service.gateway.request import ID_PREFIXES, RESPONSES, ApiRequest, new_request_id, read_request
from kvtide_service.logs import METRICS_TYPE

JSON = "application/json"
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # so that no proxy holds events back

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Handlers:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def routes(self, with_metrics: bool) -> list[web.RouteDef]:
        return [
            *(web.post(path, self._infer) for path in ID_PREFIXES),
            web.get("/v1/models", _with_errors(self._models)),
            web.get("/v1/models/{name:.+}", _with_errors(self._model)),
            *(route for route in self.probe_routes() if with_metrics or route.path != "/metrics"),
            web.route("*", "/{path:.*}", _with_errors(self._no_path)),
        ]

    def probe_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", _with_errors(self._health)),
            web.get("/livez", self._alive),
            web.get("/metrics", self._metrics),
        ]

    async def _infer(self, http: web.Request) -> web.StreamResponse:
        observer, began_s = self._gateway.observer, time.monotonic()
        path = http.match_info.get_info()["path"]
        outcome = observer.began(path, new_request_id(path), http.headers)
        headers = {"X-Request-Id": outcome.request_id}
        stream = None
        try:
            async with AsyncExitStack() as stack:
                caller = await self._caller(http)  # before the body, which is read only with a valid key
                outcome.tenant = caller.description.tenant
                await stack.enter_async_context(caller.requests.until_revoked())
                data = await self._gateway.bodies.read(http.headers, http.content.iter_any(), stack)
                request = read_request(path, http.headers, data, caller, outcome.request_id, outcome.trace)
                answer = await self._answer(request, await stack.enter_async_context(AsyncExitStack()))
                observer.first_byte(time.monotonic() - began_s)
                headers["Content-Type"] = answer.content_type
                if answer.rest is None:
                    outcome.status = answer.status
                    outcome.cause = "the engine returned this status"
                    headers |= headers_for(answer.status)
                    return web.Response(status=answer.status, body=answer.first, headers=headers)
                stream = web.StreamResponse(status=answer.status, headers=headers | STREAM_HEADERS)
                with suppress(_HungUp):
                    await _relay(http, stream, answer.first, answer.rest, outcome)
                    outcome.status = answer.status
                return stream
        except Exception as cause:
            error = outcome.fail(cause)
            if stream is None:
                return _error_response(error, headers)
            return await _break_off(http, stream, error.last_event(outcome.last_chunk))
        finally:
            observer.ended(outcome, time.monotonic() - began_s)

    async def _answer(self, request: ApiRequest, stack: AsyncExitStack) -> Answer:
        async with asyncio.timeout(request.left_s):
            if request.caller.description.hosted:
                return await self._hosted_answer(request, stack)
            return await forward(self._gateway, request, stack)

    async def _hosted_answer(self, request: ApiRequest, stack: AsyncExitStack) -> Answer:
        if request.path == RESPONSES:
            raise ApiError(404, f"{RESPONSES} needs an engine behind a connector. Use /v1/chat/completions.")
        await self._gateway.choose(request)
        description = request.caller.description
        prompts = await self._gateway.prompts(request.caller)
        if not request.streams:
            return Answer(200, JSON, orjson.dumps(await hosted.complete(request, prompts, description)))
        chunks = await stack.enter_async_context(aclosing(hosted.stream(request, prompts, description)))
        events = await stack.enter_async_context(aclosing(_events(chunks)))
        return Answer(200, EVENT_STREAM, await anext(events), events)

    async def _models(self, http: web.Request) -> web.Response:
        return _json({"object": "list", "data": await self._gateway.cards(await self._caller(http))})

    async def _model(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        for card in await self._gateway.cards(await self._caller(http)):
            if card["id"] == name:
                return _json(card)
        raise unknown_model(name)

    async def _caller(self, http: web.Request) -> Caller:
        return await self._gateway.callers.authenticate(http.headers.get("Authorization", ""))

    async def _health(self, http: web.Request) -> web.Response:
        await self._gateway.check_health()
        return await self._alive(http)

    async def _alive(self, http: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _metrics(self, http: web.Request) -> web.Response:
        metrics = generate_latest(self._gateway.observer.registry)
        return web.Response(body=metrics, headers={"Content-Type": METRICS_TYPE})

    async def _no_path(self, http: web.Request) -> web.Response:
        raise ApiError(404, f"the gateway serves POST {', '.join(ID_PREFIXES)}, and GET /v1/models and /health.")


class _HungUp(Exception):
    """The client has closed its connection, or has not read for too long."""


async def _relay(
    http: web.Request, stream: web.StreamResponse, first: bytes, rest: AsyncIterator[bytes], outcome: Outcome
) -> None:
    """Copy a stream to the client. A write waits while its buffers are full, so a slow reader takes no more memory."""
    try:
        await stream.prepare(http)
        outcome.last_chunk = first
        await stream.write(first)
        async for data in rest:
            outcome.last_chunk = data
            await stream.write(data)
        await stream.write_eof()
    except OSError:
        if http.transport is None or http.transport.is_closing():
            raise _HungUp from None
        raise


async def _events(chunks: AsyncIterator[Any]) -> AsyncGenerator[bytes, None]:
    async for chunk in chunks:
        yield _event(chunk)
    yield b"data: [DONE]\n\n"


def _event(value: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(value)


async def _break_off(http: web.Request, stream: web.StreamResponse, event: bytes) -> web.StreamResponse:
    """End a stream with an error event and with no last chunk, so that no client takes it for a whole answer."""
    with suppress(OSError):
        await stream.write(event)
    if http.transport:
        http.transport.close()
    return stream


def _with_errors(handler: Handler) -> Handler:
    async def handle(http: web.Request) -> web.StreamResponse:
        try:
            return await handler(http)
        except Exception as error:
            return _error_response(as_api_error(error), {})

    return handle


def _error_response(error: ApiError, headers: dict[str, str]) -> web.Response:
    return _json(error.body, error.status, headers | error.headers)


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(status=status, body=orjson.dumps(value), headers=(headers or {}) | {"Content-Type": JSON})
