"""One call of an inference path, read from its headers and its body. It knows no HTTP library."""

import math
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from kvtide.core.protocol.lease import LEASE_TOKEN_PREFIX
from kvtide_service.client.aio import AsyncClient
from kvtide_service.gateway.callers import Caller
from kvtide_service.gateway.errors import ApiError, bad_field
from kvtide_service.limits import MAX_NAME_BYTES, MAX_PRIORITY
from kvtide_service.tracing import TraceContext

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
# The inference paths, with what vLLM puts before a request's id on each. No other path reaches an engine.
ID_PREFIXES = {CHAT: "chatcmpl-", COMPLETIONS: "cmpl-", RESPONSES: "resp_"}

DEFAULT_TIMEOUT_S = 600.0  # that of OpenAI's client
MAX_TIMEOUT_S = 86_400.0
TIMEOUT_HEADERS = "x-stainless-read-timeout", "x-stainless-timeout"  # from OpenAI's Python client, and its others
SESSION_HEADER = "x-session-id"
REQUEST_FIELDS = {"cache_salt", "session_id", "kv_hints", "priority"}  # of the body, that `read_request` applies

Headers = Mapping[str, str]  # by lower-case name


@dataclass(slots=True)
class ApiRequest:
    path: str
    headers: Headers
    body: dict[str, Any]
    size_bytes: int  # of the body as it came
    caller: Caller
    id: str  # in the response and the logs. It ends in the token that matches it to its lease
    timeout_s: float  # how long the client waits for the first byte, and for each later one
    deadline_s: float  # for the first byte, on the monotonic clock
    salt: str | None  # the caller's own cache_salt
    session: str | None
    session_ends: bool  # this request is the session's last
    priority: int  # as its engine reads it
    trace: TraceContext  # that the service and the engine are given

    @property
    def kv(self) -> AsyncClient:
        return self.caller.kv

    @property
    def left_s(self) -> float:
        return self.deadline_s - time.monotonic()

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream"))

    def queue_priority(self, engine: str) -> int:
        """Return the priority for kvtide's queue. There and in SGLang the highest goes first, in vLLM the lowest."""
        return self.priority if engine.startswith("sglang") else -self.priority


def new_request_id(path: str) -> str:
    return ID_PREFIXES[path] + LEASE_TOKEN_PREFIX + secrets.token_hex(12)


def read_request(
    path: str, headers: Headers, data: bytes | bytearray, caller: Caller, request_id: str, trace: TraceContext
) -> ApiRequest:
    try:
        body = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object.")
    timeout_s = _timeout_s(headers)
    return ApiRequest(
        path=path,
        headers=headers,
        body=body,
        size_bytes=len(data),
        caller=caller,
        id=request_id,
        timeout_s=timeout_s,
        deadline_s=time.monotonic() + timeout_s,
        salt=_name("cache_salt", body.get("cache_salt")),
        session=_name("session_id", body.get("session_id")) or _name("X-Session-ID", headers.get(SESSION_HEADER)),
        session_ends=_ends_session(body.get("kv_hints")),
        priority=_priority(body.get("priority")),
        trace=trace,
    )


def _timeout_s(headers: Headers) -> float:
    for name in TIMEOUT_HEADERS:
        if name in headers:
            try:
                timeout_s = float(headers[name])
            except ValueError:
                timeout_s = math.nan
            if not timeout_s >= 0:
                raise ApiError(400, f"the header {name} must be a number of seconds.")
            return min(timeout_s or 1, MAX_TIMEOUT_S)  # some clients round down to whole seconds
    return DEFAULT_TIMEOUT_S


def _name(field: str, value: object) -> str | None:
    if value is None or (isinstance(value, str) and value.isprintable() and len(value.encode()) <= MAX_NAME_BYTES):
        return value or None
    raise bad_field(field, f"{field} must be printable text of up to {MAX_NAME_BYTES} bytes.")


def _priority(value: object) -> int:
    if value is None:
        return 0
    if isinstance(value, bool) or not isinstance(value, int):
        raise bad_field("priority", "priority must be a whole number.")
    return max(-MAX_PRIORITY, min(value, MAX_PRIORITY))


def _ends_session(hints: Any) -> bool:
    """Read vLLM's envelope of hints. As there, an action that is not known is skipped."""
    if hints is None:
        return False
    try:
        return any(action["action_type"].endswith((".release", ".invalidate")) for action in hints["actions"])
    except (TypeError, KeyError, AttributeError):
        raise bad_field("kv_hints", 'kv_hints must be like {"actions": [{"action_type": "cpu.release"}]}.') from None
