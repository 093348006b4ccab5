"""The records of the requests and leases that have ended lately."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable

from kvtide.core.coordinator.engine_runs import EngineRuns
from kvtide_service.coordinator.observe.records import Facts, Record

KEPT_RECORDS = 1 << 15
REPORT_WAIT_S = 5.0  # after a lease's end, for its engine to report the end of its requests
CHECK_S = 0.5

Reader = Callable[[Record, Facts], None]


class History:
    """Each reader is given each record once, when it is complete: for a lease, once its engine has reported."""

    def __init__(self, runs: EngineRuns) -> None:
        self.records: deque[Record] = deque(maxlen=KEPT_RECORDS)
        self.readers: list[Reader] = []
        self._runs = runs
        self._unreported: list[Record] = []

    def add(self, record: Record) -> None:
        self.records.append(record)
        if record.run:
            if not self._unreported:
                asyncio.get_running_loop().call_later(CHECK_S, self._check)
            self._unreported.append(record)
        elif self.readers:
            self._publish(record)

    def flush(self, ended_by_s: float = math.inf) -> None:
        """Publish the leases whose engines have reported, and those that had ended by this time in any case."""
        records, self._unreported = self._unreported, []
        for record in records:
            assert record.run
            if record.run.finished >= record.run.sequences or record.until_s <= ended_by_s:
                self._runs.forget(record.run)
                if self.readers:
                    self._publish(record)
            else:
                self._unreported.append(record)

    def _check(self) -> None:
        self.flush(time.monotonic() - REPORT_WAIT_S)
        if self._unreported:
            asyncio.get_running_loop().call_later(CHECK_S, self._check)

    def _publish(self, record: Record) -> None:
        facts = record.facts()
        for reader in self.readers:
            reader(record, facts)
