"""Authentication and authorization of every gRPC call. They use only its headers, before any message is read."""

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from kvtide_service.client.errors import KVTideError, error_for, invalid
from kvtide_service.coordinator.api.tenants import OPERATOR, Tenants
from kvtide_service.coordinator.observe.request_log import RequestLog
from kvtide_service.limits import MAX_ANONYMOUS_CALLS, MAX_CALLS_PER_TENANT
from kvtide_service.net.revocation import TokenCalls

Role = Literal["anyone", "tenant", "operator"]

# A method that is missing here is not served.
ROLES: dict[str, Role] = {
    "Health.Check": "anyone",
    "Health.Watch": "anyone",
    "ServerReflection.ServerReflectionInfo": "tenant",
    "Coordinator.Generate": "tenant",
    "Coordinator.Multiplex": "tenant",
    "Coordinator.Admit": "tenant",
    "Coordinator.Renew": "tenant",
    "Coordinator.Release": "tenant",
    "Coordinator.MultiplexLeases": "tenant",
    "Coordinator.EndSession": "tenant",
    "Coordinator.Suspend": "tenant",
    "Coordinator.Resume": "tenant",
    "Coordinator.Stop": "tenant",
    "Coordinator.ListRequests": "tenant",  # with these three the operator reaches every tenant's requests
    "Coordinator.Explain": "tenant",
    "Coordinator.Cancel": "tenant",
    "Coordinator.WatchCancels": "tenant",
    "Coordinator.Lookup": "tenant",
    "Coordinator.Prefetch": "tenant",
    "Coordinator.Offload": "tenant",
    "Coordinator.Retain": "tenant",
    "Coordinator.Invalidate": "tenant",  # by model it is the operator's
    "Coordinator.Export": "tenant",
    "Coordinator.Import": "tenant",
    "Coordinator.Describe": "tenant",
    "Coordinator.ListModels": "tenant",
    "Coordinator.Status": "operator",
    "Coordinator.SetBudget": "operator",
    "Coordinator.Drain": "operator",
    "Coordinator.Watch": "operator",
}


class Caller(NamedTuple):
    tenant: str  # empty in a method that anyone may call
    context: Any

    @property
    def left_s(self) -> float:
        """The time until the call's gRPC deadline."""
        left_s: float | None = self.context.time_remaining()
        return math.inf if left_s is None else left_s

    async def write(self, message: Any) -> None:
        await self.context.write(message.SerializeToString())


class Authorizer:
    """A method is given its request, or its stream of them, and the `Caller`. It fails by raising KVTideError.

    A method that anyone may call is given None, so nothing from an unauthenticated caller is buffered or parsed.
    """

    def __init__(self, tenants: Tenants, request_log: RequestLog) -> None:
        self._tenants, self._request_log = tenants, request_log
        self._open: Counter[tuple[str, str]] = Counter()  # by tenant and method
        self._calls: defaultdict[bytes, TokenCalls] = defaultdict(TokenCalls)  # by the digest of a valid token

    def set_tenants(self, tenants: Tenants) -> None:
        """Accept these tokens from now on, and end the open calls of tokens that have gone.

        If the tenant stays, its calls end as UNAVAILABLE. A client that has the new token then sends them again.
        """
        before, self._tenants = self._tenants, tenants
        for digest in list(self._calls):
            if (tenant := before.owner(digest)) != tenants.owner(digest):
                code = StatusCode.UNAVAILABLE if tenant in tenants.weights else StatusCode.UNAUTHENTICATED
                self._calls.pop(digest).revoke(partial(error_for, code, "this call's token has been removed."))

    def guard(self, service: ServiceDescriptor, *servicers: object) -> grpc.GenericRpcHandler:
        """Return the handler of a service, each of whose methods is that of one of the servicers."""
        methods = {name: getattr(one, name) for one in servicers for name in dir(one) if name[0].isupper()}
        handlers = {
            method.name: self._handler(name, method, methods[method.name])
            for method in service.methods
            if (name := f"{service.name}.{method.name}") in ROLES
        }
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def _handler(self, name: str, method: MethodDescriptor, behaviour: Callable[[Any, Caller], Any]) -> Any:
        role, kind = ROLES[name], GetMessageClass(method.input_type)

        async def request_of(context: Any) -> object:
            if role == "anyone":
                return None
            if method.client_streaming:
                return _messages(context, kind)
            if (request := await _read(context, kind)) is None:
                raise invalid("the call ended before its request.")
            return request

        # Every request is declared as a stream, or gRPC would read it before the caller is known.
        async def handle(_: object, context: Any) -> bytes | None:
            try:
                header = "" if role == "anyone" else dict(context.invocation_metadata()).get("authorization", "")
                digest = self._tenants.digest_of(header)
                caller = Caller(self._authorize(name, role, context, header, digest), context)
                try:
                    async with self._calls[digest].until_revoked():
                        result = behaviour(await request_of(context), caller)
                        if inspect.isasyncgen(result):
                            async for response in result:
                                await caller.write(response)
                        elif (response := await result) is not None:
                            return bytes(response.SerializeToString())
                finally:
                    self._open[caller.tenant, name] -= 1
            except KVTideError as error:
                context.set_code(error.code)
                context.set_details(str(error))
            return None

        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(handle)
        return grpc.stream_unary_rpc_method_handler(handle)

    def _authorize(self, name: str, role: Role, context: Any, header: str, digest: bytes) -> str:
        tenant = "" if role == "anyone" else self._tenants.owner(digest)
        most = MAX_CALLS_PER_TENANT if tenant else MAX_ANONYMOUS_CALLS
        if tenant is None:
            why = "the service does not know this token" if header else "the service needs a bearer token"
            error = error_for(StatusCode.UNAUTHENTICATED, f"{why}.")
        elif role == "operator" and tenant != OPERATOR:
            error = error_for(StatusCode.PERMISSION_DENIED, f"{name} needs the operator's token.")
        elif self._open[tenant, name] >= most:
            error = error_for(StatusCode.RESOURCE_EXHAUSTED, f"{most:,} calls of {name} are open, which is the limit.")
        else:
            self._open[tenant, name] += 1
            return tenant
        self._request_log.denied(name, tenant, context.peer(), error)
        raise error


async def _read(context: Any, kind: type[Message]) -> Message | None:
    if not isinstance(data := await context.read(), bytes):
        return None
    try:
        return kind.FromString(data)
    except DecodeError:
        raise invalid(f"the message is not a {kind.DESCRIPTOR.full_name}.") from None


async def _messages(context: Any, kind: type[Message]) -> AsyncIterator[Message]:
    while (message := await _read(context, kind)) is not None:
        yield message
