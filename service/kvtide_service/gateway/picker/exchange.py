"""One HTTP request, as Envoy shows it to the picker. Its lease lasts until the response ends or the client hangs up."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from ipaddress import ip_address
from urllib.parse import urlsplit

from kvtide_proto import ext_proc_pb2 as envoy
from kvtide_service.gateway.callers import Caller
from kvtide_service.gateway.errors import ApiError, as_api_error
from kvtide_service.gateway.gateway import Gateway
from kvtide_service.gateway.observe import Outcome
from kvtide_service.gateway.picker import messages
from kvtide_service.gateway.proxy import EVENT_STREAM, PASSED_HEADERS
from kvtide_service.gateway.request import ID_PREFIXES, ApiRequest, new_request_id, read_request
from kvtide_service.gateway.routing import Route

# Engines read settings from headers, so the client's headers are removed. These prefixes are Envoy's own, and stay.
DATA_PLANE_HEADERS = ":", "x-envoy-", "x-forwarded-"
NEEDS_ENGINES = "the picker needs engines behind a connector. In front of hosted ranks, run `kvtide gateway`."
NEEDS_IP = "the picker can name an engine only by its IP. Set `address` in its connector's options to http://IP:PORT."
ENGINE_EXITED = "the engine exited before it finished the answer. Send the request again."


class Exchange:
    def __init__(
        self,
        gateway: Gateway,
        parts: AsyncIterator[envoy.ProcessingRequest],
        send: Callable[[envoy.ProcessingResponse], Awaitable[None]],
    ) -> None:
        self._gateway = gateway
        self._parts = parts
        self._send = send
        self._has_trailers = False
        self._response_parts = 0  # that Envoy has sent
        self._streams_events = False  # the client has the start of a stream, so an error must be an event

    async def run(self, first: envoy.ProcessingRequest) -> None:
        """`first` has the request's headers."""
        headers = messages.headers_of(first.request_headers)
        method, path = headers.get(":method"), headers.get(":path", "").partition("?")[0]
        try:
            if method == "POST" and path in ID_PREFIXES:
                await self._infer(first, path, headers)
            elif (method, path) == ("GET", "/v1/models"):
                cards = await self._gateway.cards(await self._caller(headers))
                await self._send(messages.answer(200, {"object": "list", "data": cards}, {}))
            else:
                raise ApiError(404, f"the picker serves POST {', '.join(ID_PREFIXES)}, and GET /v1/models.")
        except Exception as cause:
            await self._refuse(as_api_error(cause), {})

    async def _infer(self, first: envoy.ProcessingRequest, path: str, headers: dict[str, str]) -> None:
        observer, began_s = self._gateway.observer, time.monotonic()
        outcome = observer.began(path, new_request_id(path), headers)
        try:
            async with AsyncExitStack() as stack:
                messages.check_modes(first)
                caller = await self._caller(headers)
                outcome.tenant = caller.description.tenant
                await stack.enter_async_context(caller.requests.until_revoked())
                data = await self._gateway.bodies.read(headers, self._body(first), stack)
                request = read_request(path, headers, data, caller, outcome.request_id, outcome.trace)
                async with asyncio.timeout(request.left_s):
                    route = await self._route(request, messages.subset_of(first), stack)
                await self._send_on(request, route)
                await self._follow_until_gone(route, outcome, began_s)
        except Exception as cause:
            error = outcome.fail(cause)
            if self._streams_events:
                await self._send(messages.last_chunk(error.last_event(outcome.last_chunk)))
            else:
                await self._refuse(error, {"x-request-id": outcome.request_id})
        finally:
            observer.ended(outcome, time.monotonic() - began_s)

    async def _caller(self, headers: dict[str, str]) -> Caller:
        caller = await self._gateway.callers.authenticate(headers.get("authorization", ""))
        if caller.description.hosted:
            raise ApiError(503, NEEDS_ENGINES)
        return caller

    async def _body(self, first: envoy.ProcessingRequest) -> AsyncIterator[bytes]:
        ended = first.request_headers.end_of_stream
        while not ended and (part := await anext(self._parts, None)):
            self._has_trailers = part.HasField("request_trailers")
            ended = self._has_trailers or part.request_body.end_of_stream
            yield part.request_body.body

    async def _route(self, request: ApiRequest, subset: list[str] | None, stack: AsyncExitStack) -> Route:
        def allowed(address: str) -> bool:
            return subset is None or _endpoint(address) in subset

        demand = await self._gateway.demand(request)
        if subset is None or any(map(allowed, demand.engines)):  # the lease may name an engine that has just joined
            others = [address for address in demand.engines if not allowed(address)]
            route = await stack.enter_async_context(self._gateway.router.route(request, demand, others))
            if allowed(route.address):
                return route
        raise ApiError(503, "no engine that has this model is among the endpoints that the data plane allows.")

    async def _send_on(self, request: ApiRequest, route: Route) -> None:
        try:
            ip_address(urlsplit(route.address).hostname or "")
        except ValueError:
            raise ApiError(503, NEEDS_IP) from None
        ours = self._gateway.engines.headers | route.headers | {"content-length": str(len(route.body))}
        removed = [
            name for name in request.headers if not (name in PASSED_HEADERS or name.startswith(DATA_PLANE_HEADERS))
        ]
        await self._send(messages.send_to(_endpoint(route.address), ours, removed))
        for part in messages.request_body(route.body, self._has_trailers):
            await self._send(part)

    async def _follow_until_gone(self, route: Route, outcome: Outcome, began_s: float) -> None:
        """Pass the response on, unless its engine exits without ending it."""
        try:
            async with asyncio.timeout(None) as timeout:
                route.when_gone_and_silent(lambda: self._response_parts, lambda: timeout.reschedule(0))
                await self._follow_response(outcome, began_s)
        except TimeoutError:
            self._gateway.observer.engine_failed(outcome.request_id, route.address, "it has exited")
            raise ApiError(503, ENGINE_EXITED) from None
        finally:
            route.on_gone = None

    async def _follow_response(self, outcome: Outcome, began_s: float) -> None:
        """Hold the headers back until the body begins, so that a failure until then can still get its own status.

        An engine sends a stream's 200 before it runs the request.
        """
        status = 0
        is_event_stream = False
        unsent: list[envoy.ProcessingRequest] = []
        async for part in self._parts:
            self._response_parts += 1
            unsent.append(part)
            ended = part.response_headers.end_of_stream or part.response_body.end_of_stream
            ended = ended or part.HasField("response_trailers")
            if part.HasField("response_headers"):
                headers = messages.headers_of(part.response_headers)
                status = int(headers[":status"])
                is_event_stream = headers.get("content-type", "").startswith(EVENT_STREAM)
                if not ended:
                    continue
            if unsent[0].HasField("response_headers"):
                self._streams_events = is_event_stream
                self._gateway.observer.first_byte(time.monotonic() - began_s)
            if ended:  # set before sending, since Envoy may cancel the call as soon as it has the answer
                outcome.status = status
                outcome.cause = "the engine or the data plane returned this status"
            outcome.last_chunk = part.response_body.body
            while unsent:
                await self._send(messages.passed_on(unsent.pop(0), {"x-request-id": outcome.request_id}))
            if ended:
                return

    async def _refuse(self, error: ApiError, headers: dict[str, str]) -> None:
        await self._send(messages.answer(error.status, error.body, headers | error.headers))


def _endpoint(address: str) -> str:
    """Return the HOST:PORT of an engine's URL. The protocol has no default port."""
    parts = urlsplit(address)
    return parts.netloc if parts.port else f"{parts.netloc}:{443 if parts.scheme == 'https' else 80}"
