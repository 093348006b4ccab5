"""Logs a warning when there is work and nothing moves, or a request stays first in line."""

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
        """Return all ranks but those that have work and have long been silent, or have a copy that does not end."""
        return [index for index in self._core.cluster.ranks if self._stuck_s(index, now_s) < SILENT_S]

    def is_hung(self, index: int, hung_s: float) -> bool:
        return index in self._core.cluster.ranks and self._stuck_s(index, time.monotonic()) >= hung_s

    def stalled_s(self, now_s: float) -> float:
        return 0.0 if self._moved_s is None else now_s - self._moved_s

    def check(self, now_s: float) -> None:
        core = self._core
        if not any(model.has_work for model in core.models):
            self._moved_s = None
        elif self._moved_s is None:
            self._moved_s = now_s
        elif now_s - max(self._moved_s, self._warned_s) >= STALL_S:
            self._warned_s = now_s
            ranks = (
                f"rank {rank.index} has {rank.state.running} running, {rank.state.suspended} suspended, "
                f"{rank.state.leases} leases and {rank.state.room_bytes:,} bytes of room"
                for rank in core.cluster.ranks.values()
            )
            waits = (
                f"request {self._calls[entry.handle].request_id!r} waits because {wait.explain()}"
                for model in core.models
                for entry, wait in islice(model.waits(), 3)
            )
            log.warning("nothing has moved for %.0f s: %s", self.stalled_s(now_s), "; ".join([*waits, *ranks]))
        elif now_s - self._warned_s >= STALL_S:
            self._warn_of_blocked(now_s)

    def _warn_of_blocked(self, now_s: float) -> None:
        """Warn of a request that stays first in line. Others may run meanwhile, so it does not show as a stall."""
        for entry in (entry for model in self._core.models for entry in model.stalls.blocked_entries):
            blocked_s = entry.scheduling.blocked_s
            if blocked_s is not None and entry.wait and now_s - blocked_s >= BLOCKED_S:
                self._warned_s = now_s
                facts = self._calls[entry.handle].request_id, now_s - blocked_s, entry.wait.explain()
                log.warning("request %r has been first in line for %.0f s: %s", *facts)
                return

    def _stuck_s(self, index: int, now_s: float) -> float:
        rank = self._core.cluster.ranks[index]
        if index in self._core.registry.engines:  # its rank runs in this process, and keeps the time itself
            return rank.state.stuck_s
        busy_since_s = 0.0 if rank.state.running else next(iter(rank.offers.values()), now_s)
        return max(now_s - max(self._heard_s[index], busy_since_s), rank.state.stuck_s)
