"""What a call can raise."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import grpc

T = TypeVar("T")


class KVTideError(Exception):
    """A call failed. The message says why, and `code` is its gRPC status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.code, str(self))


class InvalidRequest(KVTideError, ValueError):
    """The request is malformed, or can never fit. Sending it again will not help."""


class Overloaded(KVTideError):
    """The queue is full. Try again later."""


class Unavailable(KVTideError, ConnectionError):
    """The service is starting, draining or out of reach."""


class DeadlineExceeded(KVTideError, TimeoutError):
    pass


class NotFound(KVTideError, LookupError):
    """The lease or request has ended."""


class Cancelled(KVTideError):
    """The client was closed, or if `code` is ABORTED, `cancel` has ended the request. Do not send it again."""


class Denied(KVTideError, PermissionError):
    """The token is missing or unknown, or the call is for the operator."""


_KINDS: dict[grpc.StatusCode, type[KVTideError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequest,
    grpc.StatusCode.ALREADY_EXISTS: InvalidRequest,
    grpc.StatusCode.FAILED_PRECONDITION: InvalidRequest,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Overloaded,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceeded,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.CANCELLED: Cancelled,
    grpc.StatusCode.ABORTED: Cancelled,
    grpc.StatusCode.UNAUTHENTICATED: Denied,
    grpc.StatusCode.PERMISSION_DENIED: Denied,
}
CODES = {code.value[0]: code for code in grpc.StatusCode}


def error_for(code: grpc.StatusCode, message: str) -> KVTideError:
    return _KINDS.get(code, KVTideError)(code, message)


def invalid(message: str) -> KVTideError:
    return error_for(grpc.StatusCode.INVALID_ARGUMENT, message)


def closed() -> KVTideError:
    return error_for(grpc.StatusCode.CANCELLED, "the client was closed")


def from_rpc(error: grpc.RpcError) -> KVTideError:
    details = error.details() or error.code().name
    if "message larger than max" in details:  # gRPC gives this the code of a full queue, but no retry can help
        return invalid(f"the request is far longer than the service's context. {details}")
    if details == "Internal error from Core":  # grpc.aio's words for a write that the connection's end cut off
        return error_for(grpc.StatusCode.UNAVAILABLE, "the connection broke during a write")
    return error_for(error.code(), details)


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise from_rpc(error) from None


@contextmanager
def guarded(items: Iterable[T] | AsyncIterable[T]) -> Iterator[Iterator[T] | AsyncIterator[T]]:
    """Wrap the iterator that feeds a call. gRPC would swallow its error, so this ends the feed and raises it later."""
    errors: list[Exception] = []

    def feed(source: Iterable[T]) -> Iterator[T]:
        try:
            yield from source
        except Exception as error:
            errors.append(error)

    async def feed_async(source: AsyncIterable[T]) -> AsyncIterator[T]:
        try:
            async for item in source:
                yield item
        except Exception as error:
            errors.append(error)

    try:
        yield feed(items) if isinstance(items, Iterable) else feed_async(items)
    finally:
        if errors:
            raise errors[0]
