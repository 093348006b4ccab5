"""API keys. A key is a tenant's token, which only the service can verify."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256

from grpc import StatusCode

from kvtide.errors import InputError
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.aio import AsyncClient
from kvtide_service.client.errors import DeadlineExceeded, Denied, KVTideError, Unavailable, error_for
from kvtide_service.gateway.errors import ApiError
from kvtide_service.gateway.served import ServedModels, has_ranks
from kvtide_service.net.addresses import is_loopback
from kvtide_service.net.revocation import TokenCalls
from kvtide_service.settings.gateway import GatewaySettings

RECHECK_S = 1.0  # a request that comes this long after the last check of its key has the key checked again
IDLE_RECHECK_S = 10.0  # for a key that has no open request
CHECK_TIMEOUT_S = 5.0
TRUSTED_S = 3600.0  # while the service is down, a key is accepted for this long after its last check
MAX_NEW_KEYS = 8  # unknown keys checked at once. Each check takes a connection to the service, and anyone can cause one
MAX_SALTS = 1024  # lease salts remembered for each caller

NO_KEY = b""
KEY_REMOVED = "this API key has been removed."
OPEN_TO_ALL = "the gateway listens beyond loopback, where anyone could call it. Start the service with --tokens-file."


@dataclass(eq=False)
class Caller:
    """A tenant whose key the service has accepted."""

    kv: AsyncClient  # it has the key as its token
    digest: bytes = NO_KEY  # of the key
    # The next two are from the last check at which the service was ready.
    description: pb.Description = field(default_factory=pb.Description)  # of any model, for what all have in common
    served: ServedModels = field(default_factory=ServedModels)
    checked_s: float = 0.0
    verified_s: float = 0.0
    service_is_up: bool = False  # at the last check
    requests: TokenCalls = field(default_factory=TokenCalls)  # the open ones
    _lease_salts: dict[str, str] = field(default_factory=dict)  # by the caller's own salt, the oldest first
    _checking: "asyncio.Task[None] | None" = None  # in the background

    async def check(self) -> None:
        """Ask the service whether it knows the key, and what it serves."""
        self.checked_s = time.monotonic()
        try:
            models = await self.kv.list_models(timeout=CHECK_TIMEOUT_S)
            if models and not models[0].tokenizer:
                raise error_for(StatusCode.UNAVAILABLE, "it is starting or draining")
            if (description := next(filter(has_ranks, models), None)) is None:
                raise error_for(StatusCode.UNAVAILABLE, "no engine has joined it")
        except (Unavailable, DeadlineExceeded) as error:
            self.service_is_up = False
            if not self.is_trusted:
                raise ApiError(503, f"the service at {self.kv.address} is not ready: {error}.") from None
        else:
            if description.tenant != self.description.tenant:  # the key has passed to another tenant
                self._lease_salts.clear()
            self.description = description
            self.served.update(models)
            self.verified_s = time.monotonic()
            self.service_is_up = True

    async def refresh(self) -> None:
        """Check again now, because the models or their engines may have changed."""
        if self.service_is_up:
            with suppress(KVTideError, ApiError):  # the next regular check acts on that
                await self.check()

    def check_in_background(self) -> None:
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check_quietly())

    async def _check_quietly(self) -> None:
        try:
            await self.check()
        except (KVTideError, ApiError):
            self.verified_s = 0.0  # the next request checks again, and is told the cause

    @property
    def is_trusted(self) -> bool:
        return bool(self.verified_s) and time.monotonic() - self.verified_s < TRUSTED_S

    @property
    def bypasses_service(self) -> bool:
        """Whether its requests go to the engines without the service."""
        return self.is_trusted and not (self.service_is_up or self.description.hosted)

    def remember_salt(self, own_salt: str | None, lease_salt: str) -> None:
        if own_salt:
            self._lease_salts[own_salt] = lease_salt
            if len(self._lease_salts) > MAX_SALTS:
                del self._lease_salts[next(iter(self._lease_salts))]

    def salt_without_lease(self, own_salt: str | None) -> str:
        """Return the salt that a lease had for this `own_salt`, or else derive one from the tenant's salt."""
        tenant_salt = self.description.cache_salt
        if not (own_salt and tenant_salt):
            return own_salt or tenant_salt  # the operator has no salt but its own
        return self._lease_salts.get(own_salt) or tenant_salt + sha256(own_salt.encode()).hexdigest()[:32]


class Callers:
    """Keeps a client for each key that is valid, so there are no more of them than the service has tokens."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._latest: Caller | None = None  # the last that was added
        self._needs_keys = False
        self._new_keys = asyncio.Semaphore(MAX_NEW_KEYS)
        self._settings = settings
        self._is_loopback = is_loopback(settings.listen)
        self._by_key: dict[bytes, Caller] = {}  # by digest, so that the time of a look-up says nothing about a key

    async def authenticate(self, authorization: str) -> Caller:
        """Return the caller that an Authorization header names. If the service has no tokens, all callers are one."""
        scheme, _, key = authorization.partition(" ")
        key = key.strip() if scheme.lower() == "bearer" and NO_KEY not in self._by_key else ""
        digest = sha256(key.encode(errors="replace")).digest() if key else NO_KEY
        try:
            known = self._by_key.get(digest)
            return await (self._check_if_due(known) if known else self._add(key, digest))
        except Denied:
            if authorization and known and digest == NO_KEY:  # the service has come back with tokens
                return await self.authenticate(authorization)
            raise _unknown_key(key) from None

    async def anyone(self) -> Caller | None:
        """Return any known caller, to ask the service what it serves. The gateway has no token of its own."""
        with suppress(Denied):
            if known := self._latest:
                return await self._check_if_due(known)
            if not self._needs_keys:
                return await self._add("", NO_KEY)
        self._needs_keys = True
        return None

    async def keep_checking(self) -> None:
        """Recheck the known keys, so that a removed key loses its open streams and is not trusted in an outage."""
        while True:
            await asyncio.sleep(RECHECK_S / 2)
            await asyncio.gather(*map(self._recheck, filter(_is_due, self._by_key.values())))

    async def _recheck(self, caller: Caller) -> None:
        with suppress(KVTideError, ApiError):
            await self._check(caller)

    async def close(self) -> None:
        for caller in list(self._by_key.values()):
            await caller.kv.close()

    async def _check_if_due(self, caller: Caller) -> Caller:
        is_due = time.monotonic() - caller.checked_s >= RECHECK_S
        if is_due and caller.bypasses_service:  # a service that hangs would hold up each request for the whole timeout
            caller.check_in_background()
        elif is_due or not caller.is_trusted:
            await self._check(caller)
        self._check_exposure(caller)
        return caller

    async def _check(self, caller: Caller) -> None:
        """If the service no longer knows the key, forget it and end its requests."""
        try:
            await caller.check()
        except Denied:
            if self._by_key.get(caller.digest) is caller:
                del self._by_key[caller.digest]
                self._latest = next(reversed(self._by_key.values()), None)
            caller.requests.revoke(partial(ApiError, 401, KEY_REMOVED, code="invalid_api_key"))
            await caller.kv.close()
            raise

    async def _add(self, key: str, digest: bytes) -> Caller:
        async with self._new_keys:
            return self._by_key.get(digest) or self._by_key.get(NO_KEY) or await self._check_new(key, digest)

    async def _check_new(self, key: str, digest: bytes) -> Caller:
        try:
            caller = Caller(self._settings.client(key))
        except InputError:  # no token looks like this
            raise _unknown_key(key) from None
        kept = None
        try:
            await caller.check()
            self._check_exposure(caller)
            caller.digest = digest if caller.description.tenant else NO_KEY
            self._latest = kept = self._by_key.setdefault(caller.digest, caller)
            return kept
        finally:
            if kept is not caller:
                await caller.kv.close()

    def _check_exposure(self, caller: Caller) -> None:
        if not (caller.description.tenant or self._is_loopback):
            raise ApiError(503, OPEN_TO_ALL)


def _is_due(caller: Caller) -> bool:
    interval_s = RECHECK_S if len(caller.requests) or not caller.service_is_up else IDLE_RECHECK_S
    return caller.digest != NO_KEY and time.monotonic() - caller.checked_s >= interval_s


def _unknown_key(key: str) -> ApiError:
    message = "the service does not know this API key." if key else "send a tenant's token as the API key."
    return ApiError(401, message, code="invalid_api_key")
