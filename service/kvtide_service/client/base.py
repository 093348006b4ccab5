"""The methods that `Client` and `AsyncClient` share. Each makes a request, and leaves the waiting to the subclass."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, Unpack, overload

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import CoordinatorStub
from kvtide_service.client import requests
from kvtide_service.client.channel import Access, Target
from kvtide_service.client.environment import default_address, with_environment
from kvtide_service.client.errors import closed, invalid
from kvtide_service.client.requests import Options, Range, TokenIds
from kvtide_service.client.results import Event, Hit, Lease, Result, hits_of
from kvtide_service.client.tokenizer import KnownTokenizer
from kvtide_service.settings.reload import Reloaded

P = ParamSpec("P")
R = TypeVar("R")

UNARY_METHODS: list[Callable[..., Any]] = []  # `AsyncClient` has a coroutine function for each

if TYPE_CHECKING:
    from kvtide_service.client.aio import AsyncClient
    from kvtide_service.client.sync import Client

    class unary(Generic[P, R]):
        """Types a method as returning its result on a `Client`, and a coroutine on an `AsyncClient`."""

        def __init__(self, method: Callable[Concatenate[Any, P], R]) -> None: ...
        @overload
        def __get__(self, client: Client, owner: type) -> Callable[P, R]: ...
        @overload
        def __get__(self, client: AsyncClient, owner: type) -> Callable[P, Coroutine[Any, Any, R]]: ...
        def __get__(self, client: object, owner: type) -> Any: ...

    class streaming(Generic[P, R]):
        """Types a method as returning a generator on a `Client`, and an async generator on an `AsyncClient`."""

        def __init__(self, method: Callable[Concatenate[Any, P], Iterable[R]]) -> None: ...
        @overload
        def __get__(self, client: Client, owner: type) -> Callable[P, Generator[R, None, None]]: ...
        @overload
        def __get__(self, client: AsyncClient, owner: type) -> Callable[P, AsyncGenerator[R, None]]: ...
        def __get__(self, client: object, owner: type) -> Any: ...

else:

    def unary(method):
        UNARY_METHODS.append(method)
        return method

    def streaming(method):
        return method


def unchanged(response: Any) -> Any:
    return response


class BaseClient(ABC):
    """In `AsyncClient` the four abstract methods are asynchronous, so a public method only returns their result."""

    _grpc: Any  # grpc, or grpc.aio

    def __init__(self, address: str | None = None, **access: Unpack[Access]) -> None:
        self.address = address or default_address()
        self._target = Target(self.address, **with_environment(access))
        self._tokenizer = KnownTokenizer()
        self._closed = False
        self._channels: list[tuple[Any, Any]] = []  # each with its stub. Older ones keep the calls that are open there

    @unary
    def generate(self, token_ids: TokenIds, max_new_tokens: int = 64, **options: Unpack[Options]) -> Result:
        """Continue a prompt, and return the whole answer."""
        return self._generate([requests.generate_request(token_ids, max_new_tokens, **options)], lambda ends: ends[0])

    @unary
    def generate_n(
        self, token_ids: TokenIds, n: int, max_new_tokens: int = 64, **options: Unpack[Options]
    ) -> list[Result]:
        """Return `n` samples. The prompt is computed once, and they share its pages."""
        request = requests.generate_request(token_ids, max_new_tokens, **options)
        return self._generate(requests.siblings(request, n), list)

    @streaming
    def stream(self, token_ids: TokenIds, max_new_tokens: int = 64, **options: Unpack[Options]) -> Iterable[Event]:
        """Yield tokens as they come. The request starts with the iteration, and closing the iterator cancels it."""
        return self._stream_events(partial(requests.generate_request, token_ids, max_new_tokens, **options))

    @unary
    def admit(
        self,
        token_ids: TokenIds,
        max_new_tokens: int,
        *,
        model: str | None = None,
        salt: str | None = None,
        adapter: str | None = None,
        sequences: int = 1,
        priority: int = 0,
        ttl: float = 0,
        timeout: float | None = None,
        session: str | None = None,
        ends_session: bool = False,
        request_id: str | None = None,
        any_tokenizer: bool = False,
        may_shorten: bool = False,
        avoid_engines: Sequence[str] = (),
        trace: Mapping[str, str] | None = None,
    ) -> Lease:
        """Wait for room on a rank. The lease ends `ttl` seconds (by default 10) after its grant or last renewal.

        `timeout` limits the wait, and the service is told of it. `any_tokenizer` and `may_shorten` let the lease go to
        any version of the model: the engine will be sent text, and will end the answer where its own context does.
        The lease names none of the addresses in `avoid_engines`, unless the model has no other engine.
        """
        prompt = requests.prompt(token_ids, model, salt, adapter)
        with requests.checked():
            request = pb.AdmitRequest(
                prompt=prompt,
                max_new_tokens=max_new_tokens,
                sequences=sequences,
                priority=priority,
                ttl_s=ttl,
                session=session,
                ends_session=ends_session,
                request_id=request_id,
                any_tokenizer=any_tokenizer,
                may_shorten=may_shorten,
                avoid_engines=avoid_engines,
                trace=requests.trace(trace),
            )
        return self._call("Admit", request, Lease.of, timeout)

    @unary
    def renew(self, lease: Lease) -> Lease:
        """Extend a lease by its `ttl`. If it raises `Cancelled`, stop the lease's request in its engine."""
        return self._call("Renew", pb.LeaseId(lease_id=lease.id), lease.renewed)

    @unary
    def release(self, lease: Lease, *, ends_session: bool = False) -> None:
        """End a lease, if it has not ended. With `ends_session`, also end the session that `admit` was given."""
        request = pb.LeaseId(lease_id=lease.id, end_session=lease.session if ends_session else None)
        return self._call("Release", request, lambda _: None)

    @unary
    def end_session(self, session: str) -> None:
        """Say that no more requests of a session will come, so that no room is kept for it."""
        with requests.checked():
            request = pb.SessionId(session=session)
        return self._call("EndSession", request, lambda _: None)

    @unary
    def suspend(self, request_id: str) -> None:
        """Pause a request, and move its KV to the host tier until `resume`. Its stream stays open."""
        return self._call("Suspend", pb.RequestId(request_id=request_id), lambda _: None)

    @unary
    def resume(self, request_id: str) -> None:
        """Continue a suspended request."""
        return self._call("Resume", pb.RequestId(request_id=request_id), lambda _: None)

    @unary
    def stop(self, request_id: str) -> None:
        """End a request as a stop token would, so that it has a result. It is for a caller that finds a stop string."""
        return self._call("Stop", pb.RequestId(request_id=request_id), lambda _: None)

    @unary
    def list_requests(
        self, *, tenant: str = "", model: str = "", state: str = "", min_age_s: float = 0, limit: int = 0
    ) -> pb.RequestList:
        """Return this tenant's open requests and leases, or for the operator all. By default the oldest 1,000."""
        with requests.checked():
            request = pb.RequestFilter(tenant=tenant, model=model, state=state, min_age_s=min_age_s, limit=limit)
        return self._call("ListRequests", request)

    @unary
    def explain(self, request_id: str, *, tenant: str = "") -> pb.RequestList:
        """Return the records of the requests with this id: the open ones, and then those that have ended lately."""
        with requests.checked():
            request = pb.ExplainRequest(request_id=request_id, tenant=tenant)
        return self._call("Explain", request)

    @unary
    def cancel(self, request_id: str, *, tenant: str = "", reason: str = "") -> pb.CancelResponse:
        """End a request or a lease. Its client gets `Cancelled`, with the reason. The operator can end any tenant's."""
        with requests.checked():
            request = pb.CancelRequest(request_id=request_id, tenant=tenant, reason=reason)
        return self._call("Cancel", request)

    @unary
    def cancel_all(self, tenant: str, *, reason: str = "") -> pb.CancelResponse:
        """End all of a tenant's open requests and leases."""
        with requests.checked():
            request = pb.CancelRequest(all=True, tenant=tenant, reason=reason)
        return self._call("Cancel", request)

    @streaming
    def watch_cancels(self) -> Iterable[pb.CancelledLeases]:
        """Yield this tenant's leases as they are cancelled, so that a frontend can stop their requests at once."""
        return self._stream_call("WatchCancels", pb.Empty())

    @unary
    def lookup(
        self, token_ids: TokenIds, *, model: str | None = None, salt: str | None = None, adapter: str | None = None
    ) -> list[Hit]:
        """Return how much of a prompt each rank could take from the cache, the best rank first."""
        return self._call("Lookup", pb.LookupRequest(prompt=requests.prompt(token_ids, model, salt, adapter)), hits_of)

    @unary
    def prefetch(
        self, token_ids: TokenIds, *, model: str | None = None, salt: str | None = None, adapter: str | None = None
    ) -> pb.PrefetchResponse:
        """Bring a prompt's blocks from the host tier to a device, as far as there is room."""
        return self._call("Prefetch", pb.PromptRequest(prompt=requests.prompt(token_ids, model, salt, adapter)))

    @unary
    def offload(
        self, token_ids: TokenIds, *, model: str | None = None, salt: str | None = None, adapter: str | None = None
    ) -> pb.OffloadResponse:
        """Move a prompt's blocks to the host tier, except those in use."""
        return self._call("Offload", pb.PromptRequest(prompt=requests.prompt(token_ids, model, salt, adapter)))

    @unary
    def retain(
        self,
        token_ids: TokenIds,
        ranges: Iterable[Range],
        *,
        model: str | None = None,
        salt: str | None = None,
        adapter: str | None = None,
    ) -> int:
        """Have some of a prompt's blocks evicted after, or before, this tenant's others. Returns how many."""
        prompt = requests.prompt(token_ids, model, salt, adapter)
        with requests.checked():
            request = pb.RetainRequest(prompt=prompt, ranges=[one._asdict() for one in ranges])
        return self._call("Retain", request, lambda response: int(response.blocks))

    @unary
    def invalidate(
        self, *, salt: str | None = None, adapter: str | None = None, model: str | None = None, everything: bool = False
    ) -> pb.InvalidateResponse:
        """Drop the cached blocks of one salt or adapter of this tenant, or, for the operator, of one model or all."""
        if [salt, adapter, model, everything or None].count(None) != 3:
            raise invalid("give exactly one of salt, adapter, model and everything.")
        request = pb.InvalidateRequest(salt=salt, adapter=adapter, model=model)
        return self._call("Invalidate", pb.InvalidateRequest(everything=True) if everything else request)

    @streaming
    def export_kv(
        self, token_ids: TokenIds, *, model: str | None = None, salt: str | None = None, adapter: str | None = None
    ) -> Iterable[pb.KVPart]:
        """Yield the KV of as much of the prompt as is cached, for `import_kv`."""
        return self._stream_call("Export", pb.PromptRequest(prompt=requests.prompt(token_ids, model, salt, adapter)))

    @streaming
    def watch(self) -> Iterable[pb.KVEventBatch]:
        """For the operator: yield what each rank has cached, and then every change."""
        return self._stream_call("Watch", pb.Empty())

    @unary
    def drain(self, node: str, *, undo: bool = False) -> pb.StatusResponse:
        """For the operator: have a node give up its requests and its ranks."""
        return self._call("Drain", pb.DrainRequest(node=node, undo=undo))

    @unary
    def describe(self, timeout: float = 30, *, model: str | None = None) -> pb.Description:
        """Return a served model and its limits. From now on, its prompts are taken to come from its tokenizer."""
        with requests.checked():
            request = pb.DescribeRequest(model=model)
        return self._call("Describe", request, timeout=timeout)

    @unary
    def list_models(self, timeout: float = 30) -> list[pb.Description]:
        """Return every served model, by name."""
        return self._call("ListModels", pb.Empty(), lambda response: list(response.models), timeout)

    @unary
    def set_budget(self, size_bytes: int, *, node: str = "") -> pb.StatusResponse:
        """For the operator: change each node's host budget. Memory goes back to the kernel in the background."""
        with requests.checked():
            request = pb.SetBudgetRequest(bytes=size_bytes, node=node)
        return self._call("SetBudget", request)

    @unary
    def status(self, timeout: float = 30) -> pb.StatusResponse:
        """For the operator: return the state of the queue, the ranks and the tiers."""
        return self._call("Status", pb.Empty(), timeout=timeout)

    @abstractmethod
    def _call(self, rpc: str, request: object, convert: Callable[[Any], R] = ..., timeout: float | None = ...) -> R:
        """Make a call that has one response, and convert that."""

    @abstractmethod
    def _stream_call(self, rpc: str, request: object) -> Iterable[Any]:
        """Make a call that has a stream of responses."""

    @abstractmethod
    def _generate(self, messages: list[pb.GenerateRequest], convert: Callable[[list[Result]], R]) -> R:
        """Run requests on the multiplexed stream, and convert their results."""

    @abstractmethod
    def _stream_events(self, make_request: Callable[[], pb.GenerateRequest]) -> Iterable[Event]:
        """Run one request on the multiplexed stream, and yield each of its events."""

    @property
    def tls_files(self) -> list[Reloaded[Any]]:
        """The TLS files that this client reloads, so that a server can report their failures."""
        return [self._target.tls] if self._target.tls else []

    @property
    def _channel(self) -> Any:
        return self._connection()[0]

    @property
    def _stub(self) -> Any:
        return self._connection()[1]

    def _connection(self) -> tuple[Any, Any]:
        if not self._channels or (self._target.needs_new_channel and not self._closed):
            channel = self._target.channel(self._grpc)
            self._channels.append((channel, CoordinatorStub(channel)))  # type: ignore[no-untyped-call]
        return self._channels[-1]

    def _start(self, rpc: str, request: object, timeout: float | None = None) -> Any:
        self._check_open()
        self._tokenizer.name_in(request)
        return getattr(self._stub, rpc)(request, timeout=timeout, metadata=self._target.metadata)

    def _check_open(self) -> None:
        if self._closed:
            raise closed()
