"""How a request fails, in the form that OpenAI's clients read."""

import logging
import re
from typing import Any

import aiohttp
import orjson
from grpc import StatusCode

from kvtide_service.client.errors import KVTideError
from kvtide_service.logs import fields

log = logging.getLogger(__name__)

RETRY_AFTER_S = 1
SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,15})')

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.CANCELLED: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An HTTP status with OpenAI's error body. `param` names the field of the request that is at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def last_event(self, last_chunk: bytes) -> bytes:
        """Return the event that ends a stream after `last_chunk`, which may have broken off within an event.

        A stream of /v1/responses numbers its events, and has an `error` event of its own. That one gets the usual
        `error` object too, since only that makes OpenAI's clients raise.
        """
        if not (numbers := SEQUENCE_NUMBER.findall(last_chunk)):
            return b"\n\ndata: %b\n\n" % orjson.dumps(self.body)
        event = self.body["error"] | {"type": "error", "sequence_number": int(numbers[-1]) + 1} | self.body
        return b"\n\nevent: error\ndata: %b\n\n" % orjson.dumps(event)

    @property
    def headers(self) -> dict[str, str]:
        return headers_for(self.status)


def headers_for(status: int) -> dict[str, str]:
    if status == 401:
        return {"WWW-Authenticate": "Bearer"}
    if status == 410:
        return {"X-Should-Retry": "false"}
    return {"Retry-After": str(RETRY_AFTER_S)} if status in (429, 503) else {}


def bad_field(name: str, message: str) -> ApiError:
    """Return the 400 for one field of the body. The message is a whole sentence, which names the field."""
    return ApiError(400, message, param=name)


def as_api_error(error: Exception, request_id: str = "") -> ApiError:
    """Convert any exception from a handler into the error that the client gets."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, KVTideError):
        if error.code == StatusCode.ABORTED:  # OpenAI's clients would send it again after a 408, 409, 429 or 5xx
            return ApiError(410, str(error), code="request_cancelled")
        return ApiError(_STATUSES.get(error.code, 500), str(error))
    if isinstance(error, TimeoutError):
        return ApiError(504, "the request ran out of time.")
    if isinstance(error, aiohttp.ClientError):
        return ApiError(502, "the engine failed in the middle of its answer.")
    log.error("internal error in the gateway", exc_info=error, extra=fields(request_id=request_id))
    return ApiError(500, "the gateway had an internal error. See its log.")
