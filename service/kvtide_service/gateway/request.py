"""One call of an inference path, read from its headers and its body. It knows no HTTP library."""

import math
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from kvtide_service.client.aio import AsyncClient
from kvtide_service.gateway.errors import ApiError, bad_field

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
ID_PREFIXES = {CHAT: "chatcmpl-", COMPLETIONS: "cmpl-"}

DEFAULT_TIMEOUT_S = 600.0  # that of OpenAI's client
TIMEOUT_HEADERS = ("x-stainless-timeout", "x-stainless-read-timeout")


@dataclass(slots=True)
class ApiRequest:
    path: str
    body: dict[str, Any]  # `model` has been checked, and `kv_hints` read
    kv: AsyncClient  # it has the caller's token
    id: str  # of the response, and of the request in the service's logs: "chatcmpl-..." or "cmpl-..."
    deadline_s: float  # on the monotonic clock
    salt: str | None  # the caller's own cache_salt
    session: str | None
    session_ends: bool  # this request is the session's last

    @property
    def left_s(self) -> float:
        return self.deadline_s - time.monotonic()

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream"))
