"""Taking a lease for a request, and saying how its engine is to be called. It knows no HTTP library."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

import orjson
from grpc import StatusCode

from kvtide.core.protocol.connector import STALLED_S
from kvtide_service.client.aio import AsyncClient
from kvtide_service.client.errors import KVTideError, NotFound, Unavailable
from kvtide_service.client.results import Lease
from kvtide_service.gateway.cancels import Cancels
from kvtide_service.gateway.demand import Demand
from kvtide_service.gateway.engines import Engines
from kvtide_service.gateway.errors import ApiError
from kvtide_service.gateway.media import salt_media_ids
from kvtide_service.gateway.observe import Observer
from kvtide_service.gateway.request import ID_PREFIXES, ApiRequest
from kvtide_service.limits import DEFAULT_LEASE_S, MAX_AVOIDED_ENGINES

RENEWALS_PER_TERM = 3
RELEASE_S = 2.0  # how long a gateway that is stopping waits for its last releases
NO_ADDRESS = "the engine has not told kvtide its URL. Set `address` in its connector's options."


@dataclass(slots=True)
class Route:
    """Where a request goes, and what is sent there. A callback is called at each check that finds its condition."""

    address: str  # of the engine, such as http://10.0.0.7:8000
    headers: dict[str, str]  # that the gateway sets
    body: bytes
    on_stall: Callable[[], None] | None = None  # the engine has requests, and takes no step
    on_gone: Callable[[], None] | None = None  # the engine has exited

    def when_gone_and_silent(self, received: Callable[[], int], give_up: Callable[[], object]) -> None:
        """Call `give_up` once the engine has exited and the count of what it has sent has stopped growing.

        An exiting vLLM still sends the ends of the answers that it has computed, and never ends the others.
        """
        last = received()

        def check() -> None:
            nonlocal last
            if received() == last:
                give_up()
            last = received()

        self.on_gone = check


class Router:
    def __init__(self, observer: Observer, engines: Engines) -> None:
        self._observer = observer
        self._engines = engines
        self._cancels = Cancels()
        self._releases: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def route(self, request: ApiRequest, demand: Demand, failed: Collection[str] = ()) -> AsyncIterator[Route]:
        """Wait for a lease, and keep it until the block ends. The `failed` engines are used only if no other is left.

        A request goes without a lease, under the same salt, if the service is down or has no suitable engine among its
        ranks. The engine still reports the request, so later leases count it.
        """
        engines = demand.engines
        usable = [address for address in engines if address and address not in failed] or engines
        avoided = {*demand.choice.model.engines, *failed}.difference(usable)
        lease = await self._admit(request, demand, avoided)
        # Every engine has the base model, even one that is too new to be listed.
        if lease and (lease.address in usable or not (demand.choice.adapter or lease.address in failed)):
            try:
                route = _route(request, lease.address, lease.cache_salt, lease.dp_rank)
                with self._watching(request.kv, route, lease):
                    async with self._cancels.until_cancelled(request.kv, lease.id):
                        yield route
            finally:
                self._release_soon(request.kv, lease)
            return
        if lease:
            self._release_soon(request.kv, lease)
        if not usable:
            raise ApiError(503, "this model has no engine now.")
        self._observer.without_lease("other_engine" if lease else "service_down")
        route = _route(request, random.choice(usable), request.caller.salt_without_lease(request.salt), None)
        with self._watching(request.kv, route, None):
            yield route

    @contextmanager
    def _watching(self, kv: AsyncClient, route: Route, lease: Lease | None) -> Iterator[None]:
        """Run `_watch` during the block. It gets a task only once its first check is due, which short requests skip."""
        interval_s = (lease.expires_in_s if lease else DEFAULT_LEASE_S) / RENEWALS_PER_TERM
        pending: asyncio.TimerHandle | asyncio.Task[None]

        def start() -> None:
            nonlocal pending
            pending = asyncio.create_task(self._watch(kv, route, lease, interval_s))

        pending = asyncio.get_running_loop().call_later(interval_s, start)
        try:
            yield
        finally:
            pending.cancel()

    async def _watch(self, kv: AsyncClient, route: Route, lease: Lease | None, interval_s: float) -> None:
        """Renew the lease, and tell the route if its engine hangs or has exited. A lost lease does not end the request.

        A renewal says how the engine is. Without one, only the engine's port can show that it has exited.
        """
        while True:
            renewed = None
            try:
                renewed = await kv.renew(lease) if lease else None
            except NotFound:
                lease = None
            except KVTideError as error:
                if lease and error.code == StatusCode.ABORTED:
                    self._cancels.cancel(kv, lease.id, str(error))
                    return
            is_gone = renewed.engine_gone if renewed else await self._engines.has_exited(route.address)
            if is_gone and route.on_gone:
                route.on_gone()
            elif renewed and renewed.stalled_s >= STALLED_S and route.on_stall:
                route.on_stall()
            await asyncio.sleep(interval_s)

    async def close(self) -> None:
        self._cancels.close()
        if self._releases:
            await asyncio.wait(self._releases, timeout=RELEASE_S)

    async def _admit(self, request: ApiRequest, demand: Demand, avoided: Collection[str]) -> Lease | None:
        if not request.caller.service_is_up:
            return None
        began_s = time.monotonic()
        try:
            lease = await request.kv.admit(
                demand.tokens,
                demand.max_new_tokens,
                model=demand.choice.model.served_name,
                salt=request.salt,
                adapter=demand.choice.adapter,
                sequences=demand.sequences,
                priority=request.queue_priority(demand.choice.model.engine),
                timeout=request.left_s,
                session=request.session,
                ends_session=request.session_ends,
                request_id=request.id,
                any_tokenizer=True,
                may_shorten=demand.may_shorten,
                avoid_engines=list(avoided)[:MAX_AVOIDED_ENGINES],
                trace=request.trace,
            )
        except (Unavailable, NotFound):  # a new coordinator may not have heard of the model yet
            return None
        self._observer.admitted(time.monotonic() - began_s)
        request.caller.remember_salt(request.salt, lease.cache_salt)
        return lease

    def _release_soon(self, kv: AsyncClient, lease: Lease) -> None:
        """Release the lease in a task of its own, so that no answer waits for it and no cancellation stops it."""
        task = asyncio.create_task(_release(kv, lease))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)


def _route(request: ApiRequest, address: str, salt: str, dp_rank: int | None) -> Route:
    """Build the engine's request. Its id is set in three places, because engines and paths read different ones."""
    if not address:
        raise ApiError(503, NO_ADDRESS)
    headers = request.trace | {"x-request-id": request.id.removeprefix(ID_PREFIXES[request.path])}
    if dp_rank is not None:
        headers["x-data-parallel-rank"] = str(dp_rank)
    try:
        body = orjson.dumps(request.body | {"cache_salt": salt or None, "request_id": request.id, "rid": request.id})
    except orjson.JSONEncodeError:
        raise ApiError(400, "the body is nested too deeply.") from None
    return Route(address, headers, salt_media_ids(body, salt))


async def _release(kv: AsyncClient, lease: Lease) -> None:
    with suppress(KVTideError):  # then it expires
        await kv.release(lease)
