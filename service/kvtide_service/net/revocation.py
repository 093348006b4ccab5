"""Ending the calls that are open under a token or a lease, when that is removed or cancelled."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class TokenCalls:
    """The blocks of code that run under one token or lease. `revoke` makes each raise an error at its next await."""

    def __init__(self) -> None:
        self._open: set[asyncio.Timeout] = set()
        self._error: Callable[[], Exception] | None = None

    def __len__(self) -> int:
        return len(self._open)

    @asynccontextmanager
    async def until_revoked(self) -> AsyncIterator[None]:
        if self._error:
            raise self._error()
        scope = asyncio.timeout(None)  # asyncio's way to cancel a block, and not its whole task
        try:
            async with scope:
                self._open.add(scope)
                yield
        except TimeoutError:
            if self._error and scope.expired():
                raise self._error() from None
            raise
        finally:
            self._open.discard(scope)

    def revoke(self, error: Callable[[], Exception]) -> None:
        self._error = error
        while self._open:
            self._open.pop().reschedule(0)
