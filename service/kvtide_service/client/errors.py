"""What a call can raise."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc


class KVTideError(Exception):
    """A call failed. The message says why, and `code` is its gRPC status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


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
    pass


_KINDS: dict[grpc.StatusCode, type[KVTideError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequest,
    grpc.StatusCode.ALREADY_EXISTS: InvalidRequest,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Overloaded,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceeded,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.CANCELLED: Cancelled,
}
CODES = {code.value[0]: code for code in grpc.StatusCode}


def error_for(code: grpc.StatusCode, message: str) -> KVTideError:
    return _KINDS.get(code, KVTideError)(code, message)


def invalid(message: str) -> KVTideError:
    return error_for(grpc.StatusCode.INVALID_ARGUMENT, message)


def from_rpc(error: grpc.RpcError) -> KVTideError:
    return error_for(error.code(), error.details() or error.code().name)


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise from_rpc(error) from None
