"""The requests and leases that Cancel has ended lately."""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncGenerator
from contextlib import suppress

from grpc import StatusCode

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import error_for
from kvtide_service.limits import MAX_LEASE_S

KEPT_S = MAX_LEASE_S  # by then a lease's holder has called Renew
MAX_KEPT = 1 << 17
MAX_UNREAD = 256  # messages of one watcher

Name = tuple[str, str | int]  # a tenant, and the id of a request or of a lease


class RecentCancels:
    """From these a lease's holder learns of a cancel, and a client that has missed one cannot undo it."""

    def __init__(self) -> None:
        self._by_name: OrderedDict[Name, tuple[float, str]] = OrderedDict()  # until when, and what the client is told
        self._watchers: dict[asyncio.Queue[pb.CancelledLeases], str] = {}  # with the tenant

    def add(self, tenant: str, request_ids: list[str], lease_ids: list[int], message: str) -> None:
        now_s = time.monotonic()
        ids: list[str | int] = [*request_ids, *lease_ids]
        for one in ids:
            self._by_name[tenant, one] = now_s + KEPT_S, message
        while self._by_name and (len(self._by_name) > MAX_KEPT or next(iter(self._by_name.values()))[0] < now_s):
            self._by_name.popitem(last=False)
        leases = pb.CancelledLeases(lease_ids=lease_ids, message=message)
        for unread, its_tenant in self._watchers.items():
            if lease_ids and its_tenant == tenant:
                with suppress(asyncio.QueueFull):
                    unread.put_nowait(leases)

    def check(self, name: Name) -> None:
        if (kept := self._by_name.get(name)) and time.monotonic() < kept[0]:
            raise error_for(StatusCode.ABORTED, kept[1])

    def forget(self, name: Name) -> None:
        """Call it for a new request, which may have the id of a cancelled one."""
        self._by_name.pop(name, None)

    async def watch(self, tenant: str) -> AsyncGenerator[pb.CancelledLeases]:
        """Yield a tenant's leases that have been cancelled, and then each further one."""
        by_message, now_s = defaultdict[str, list[int]](list), time.monotonic()
        for (its_tenant, one), (until_s, message) in self._by_name.items():
            if its_tenant == tenant and isinstance(one, int) and now_s < until_s:
                by_message[message].append(one)
        unread = asyncio.Queue[pb.CancelledLeases](MAX_UNREAD)
        self._watchers[unread] = tenant
        try:
            for message, lease_ids in by_message.items():
                yield pb.CancelledLeases(lease_ids=lease_ids, message=message)
            while True:
                yield await unread.get()
        finally:
            del self._watchers[unread]
