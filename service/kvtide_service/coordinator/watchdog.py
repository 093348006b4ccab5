"""Says so, with numbers, when there is work and nothing moves."""

import logging
from itertools import islice

from kvtide.core.coordinator import Coordinator
from kvtide_service.coordinator.calls import Call

log = logging.getLogger(__name__)

STALL_S = 15.0


class Watchdog:
    def __init__(self, core: Coordinator, calls: dict[int, Call]) -> None:
        self._core, self._calls = core, calls
        self._moved_s: float | None = None  # None while there is no work
        self._warned_s = 0.0

    def moved(self, now_s: float) -> None:
        self._moved_s = now_s

    def stalled_s(self, now_s: float) -> float:
        return 0.0 if self._moved_s is None else now_s - self._moved_s

    def check(self, now_s: float) -> None:
        core = self._core
        # Leases that were granted, and requests that were suspended on purpose, are not waiting for anything.
        if not (
            core.queue
            or any(
                entry.state == "offered" or (entry.state == "running" and not entry.lease_s)
                for entry in core.entries.values()
            )
        ):
            self._moved_s = None
        elif self._moved_s is None:
            self._moved_s = now_s
        elif now_s - max(self._moved_s, self._warned_s) >= STALL_S:
            self._warned_s = now_s
            ranks = (
                f"rank {rank.index} has {rank.state.running} running, {rank.state.suspended} suspended, "
                f"{rank.state.leases} leases and {rank.state.room_bytes:,} bytes of room"
                for rank in core.ranks.values()
            )
            waits = (
                f"request {self._calls[entry.handle].request_id!r} waits because {wait.explain()}"
                for entry, wait in islice(core.waits(), 3)
            )
            log.warning("nothing has moved for %.0f s: %s", self.stalled_s(now_s), "; ".join([*waits, *ranks]))
