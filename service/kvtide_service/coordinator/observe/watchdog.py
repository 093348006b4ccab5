"""Says so, with numbers, when there is work and nothing moves, or a request stays first in line."""

import logging
import time
from itertools import islice

from kvtide.core.coordinator.coordinator import Coordinator
from kvtide_service.coordinator.api.streams import Call

log = logging.getLogger(__name__)

STALL_S = 15.0
BLOCKED_S = 20.0
SILENT_S = 30.0  # far longer than any step


class Watchdog:
    def __init__(self, core: Coordinator, calls: dict[int, Call]) -> None:
        self._core, self._calls = core, calls
        self._moved_s: float | None = None  # None while there is no work
        self._warned_s = 0.0
        self._heard_s: dict[int, float] = {}  # by rank

    def moved(self, now_s: float) -> None:
        self._moved_s = now_s

    def heard(self, rank: int, now_s: float) -> None:
        self._heard_s[rank] = now_s

    def ranks_up(self, now_s: float) -> list[int]:
        """All but those that have long been silent with a sequence running or an offer unanswered, or have a copy
        that does not end."""
        return [index for index in self._core.ranks if self._stuck_s(index, now_s) < SILENT_S]

    def is_hung(self, index: int, hung_s: float) -> bool:
        return index in self._core.ranks and self._stuck_s(index, time.monotonic()) >= hung_s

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
        elif now_s - self._warned_s >= STALL_S:
            self._warn_of_blocked(now_s)

    def _warn_of_blocked(self, now_s: float) -> None:
        """Others may run or pass meanwhile, so nothing else would show it."""
        for entry in self._core.blocked():
            if entry.blocked_s is not None and entry.wait and now_s - entry.blocked_s >= BLOCKED_S:
                self._warned_s = now_s
                facts = self._calls[entry.handle].request_id, now_s - entry.blocked_s, entry.wait.explain()
                log.warning("request %r has been first in line for %.0f s: %s", *facts)
                return

    def _stuck_s(self, index: int, now_s: float) -> float:
        rank = self._core.ranks[index]
        busy_since_s = 0.0 if rank.state.running else next(iter(rank.offers.values()), now_s)
        return max(now_s - max(self._heard_s[index], busy_since_s), rank.state.stuck_s)
