"""The requests and leases that Cancel has ended lately."""

import time
from collections import OrderedDict

from grpc import StatusCode

from kvtide_service.client.errors import error_for
from kvtide_service.limits import MAX_LEASE_S

KEPT_S = MAX_LEASE_S  # by then a lease's holder has called Renew
MAX_KEPT = 1 << 17

Name = tuple[str, str | int]  # a tenant, and the id of a request or of a lease


class RecentCancels:
    """A lease's holder learns of a cancel at its next Renew, and a client that has missed one cannot undo it."""

    def __init__(self) -> None:
        self._by_name: OrderedDict[Name, tuple[float, str]] = OrderedDict()  # until when, and what the client is told

    def add(self, name: Name, message: str) -> None:
        now_s = time.monotonic()
        self._by_name[name] = now_s + KEPT_S, message
        while len(self._by_name) > MAX_KEPT or next(iter(self._by_name.values()))[0] < now_s:
            self._by_name.popitem(last=False)

    def check(self, name: Name) -> None:
        if (kept := self._by_name.get(name)) and time.monotonic() < kept[0]:
            raise error_for(StatusCode.ABORTED, kept[1])

    def forget(self, name: Name) -> None:
        """Call it for a new request, which may have the id of a cancelled one."""
        self._by_name.pop(name, None)
