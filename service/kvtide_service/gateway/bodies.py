"""Reading request bodies, within limits on each one's size and time, and on their total size."""

import asyncio
from collections.abc import AsyncIterable
from contextlib import AsyncExitStack

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvtide_service.gateway.errors import ApiError
from kvtide_service.gateway.request import Headers

MAX_BODY_BYTES = 32 << 20
MAX_OPEN_BYTES = 1 << 30  # in the bodies of all open requests
BODY_S = 60.0


class Bodies:
    def __init__(self) -> None:
        self._open_bytes = 0

    async def read(self, headers: Headers, parts: AsyncIterable[bytes], stack: AsyncExitStack) -> bytearray:
        """Return a request's body, which counts against the limit until `stack` closes."""
        if headers.get("content-encoding", "identity") != "identity":
            raise ApiError(415, "the body must not be compressed.")
        _check_size(int(headers.get("content-length", 0)))
        data = bytearray()
        stack.callback(self._forget, data)
        try:
            async with asyncio.timeout(BODY_S):
                async for part in parts:
                    _check_size(len(data) + len(part))
                    if self._open_bytes + len(part) > MAX_OPEN_BYTES:
                        raise ApiError(429, f"open requests already hold {MAX_OPEN_BYTES:,} bytes. Try later.")
                    data += part
                    self._open_bytes += len(part)
        except TimeoutError:
            raise ApiError(408, f"the body has not arrived within {BODY_S:g} s.") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "the body's chunks are malformed.") from None
        return data

    def _forget(self, data: bytearray) -> None:
        self._open_bytes -= len(data)


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"the body has more than {MAX_BODY_BYTES:,} bytes, which is the limit.")
