"""Passing a request on to vLLM or SGLang, and to another engine if that one fails before its first byte."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from typing import NamedTuple

import aiohttp

from kvtide.errors import first_line
from kvtide_service.gateway.demand import Demand
from kvtide_service.gateway.engines import CONNECT_S, url
from kvtide_service.gateway.errors import ApiError
from kvtide_service.gateway.gateway import Gateway
from kvtide_service.gateway.request import SESSION_HEADER, ApiRequest
from kvtide_service.gateway.routing import Route

MAX_ATTEMPTS = 3  # a request that kills engines must not be tried on all of them
PASSED_HEADERS = (SESSION_HEADER,)  # the trace's headers come with the route
EVENT_STREAM = "text/event-stream"
# An engine sends a stream's 200 before it runs the request, and then reports its own failure as the first event.
SERVER_ERROR_EVENT = re.compile(rb'data: \{"error":[^\n]*"code": ?5\d\d\b')
# An engine that shuts down aborts a request under status 200. A chat's stream first has events with only the role.
ABORTED = re.compile(rb'"finish_reason": ?"abort"')
ROLE_EVENTS = re.compile(rb'(data: [^\n]*"delta":\{"role":"assistant","content":""\}[^\n]*\n\n)++')
KEY_REFUSED = "the engine refuses the gateway's key. Put its --api-key into the gateway's --engine-key-file."


class Answer(NamedTuple):
    status: int
    content_type: str
    first: bytes  # the whole body, or the start of a stream
    rest: AsyncIterator[bytes] | None = None  # of a stream


async def forward(gateway: Gateway, request: ApiRequest, stack: AsyncExitStack) -> Answer:
    """Return once an engine has begun to answer. The lease and the connection are kept until `stack` closes."""
    demand = await gateway.demand(request)
    tried: list[str] = []
    while True:
        route = await stack.enter_async_context(gateway.router.route(request, demand, tried))
        tried.append(route.address)
        is_last = len(tried) == MAX_ATTEMPTS
        has_another = not (is_last or set(tried).issuperset(demand.engines))
        try:
            answer = await _call_unless_lost(gateway, request, route, stack, has_another)
        except aiohttp.ClientError as error:
            gateway.observer.engine_failed(request.id, route.address, first_line(error))
            if is_last:
                raise ApiError(502, "no engine could be reached. See the gateway's log.") from None
            demand = await _with_current_engines(gateway, request, demand)
        else:
            if answer.status == 400 and not is_last and (longer := demand.for_longest_context(route.address)):
                demand = longer  # it may have more tokens than could be counted here, as with an image
            elif not _is_failure(answer):
                return answer
            else:
                gateway.observer.engine_failed(request.id, route.address, f"an error under status {answer.status}")
                demand = await _with_current_engines(gateway, request, demand)
                if is_last or set(tried).issuperset(demand.engines):
                    return answer
        await stack.aclose()


async def _with_current_engines(gateway: Gateway, request: ApiRequest, demand: Demand) -> Demand:
    """Return the demand with a fresh list of engines, since the one that failed may have been replaced."""
    await request.caller.refresh()
    try:
        return await gateway.demand(request)
    except ApiError:
        return demand


async def _call_unless_lost(
    gateway: Gateway, request: ApiRequest, route: Route, stack: AsyncExitStack, has_another: bool
) -> Answer:
    """Call the engine, and give up if it exits. A stalled engine may still answer, so it is left only for another."""
    try:
        async with asyncio.timeout(None) as timeout:
            route.on_gone = lambda: timeout.reschedule(0)
            route.on_stall = route.on_gone if has_another else None
            response = await stack.enter_async_context(_post(gateway, request, route))
            answer = await _start_of(response)
    except TimeoutError:
        if timeout.expired():
            raise aiohttp.ServerTimeoutError("it has stalled or exited") from None
        raise
    finally:
        route.on_stall = route.on_gone = None
    if answer.rest:
        route.when_gone_and_silent(lambda: response.content.total_bytes, partial(_close_unless_paused, response))
    return answer


def _close_unless_paused(response: aiohttp.ClientResponse) -> None:
    """Break a stream off. If reading is paused, a slow client has caused the silence, and the answer may be whole."""
    if response.connection and response.connection.transport and response.connection.transport.is_reading():
        response.close()


def _post(gateway: Gateway, request: ApiRequest, route: Route) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
    passed = {name: value for name in PASSED_HEADERS if (value := request.headers.get(name)) and value.isprintable()}
    return gateway.engines.http.post(
        url(route.address, request.path),
        data=route.body,
        headers=passed | gateway.engines.headers | route.headers,
        allow_redirects=False,
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_S, sock_read=request.timeout_s),
    )


async def _start_of(response: aiohttp.ClientResponse) -> Answer:
    """Read a whole body, or a stream up to the first event that shows whether the engine runs the request."""
    if response.status == 401:
        raise ApiError(502, KEY_REFUSED)
    content_type = response.headers.get("Content-Type", "application/json")
    if content_type.startswith(EVENT_STREAM):
        first = await response.content.readany()
        while ROLE_EVENTS.fullmatch(first) and (more := await response.content.readany()):
            first += more  # vLLM writes them only once it has the first token
        return Answer(response.status, content_type, first, response.content.iter_any())
    return Answer(response.status, content_type, await response.read())


def _is_failure(answer: Answer) -> bool:
    """A 404 counts, since another engine may have the adapter that this one has just unloaded."""
    in_body = SERVER_ERROR_EVENT.match(answer.first) or ABORTED.search(answer.first)
    return answer.status >= 500 or answer.status == 404 or bool(in_body)
