"""What a served model tells its `--order`. This one is `arrival`, which defers no request."""

import math

from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.protocol.rank import RankState
from kvtide.core.protocol.request import WaitReason


class ArrivalOrder:
    """A subclass calls `Queue.defer` and `Queue.release`. The dispatcher offers only what is not deferred."""

    @property
    def wake_at_s(self) -> float:
        """When to call `poll`, even if there is no request."""
        return math.inf

    def wait_reason(self, entry: RequestState) -> WaitReason:
        """Return why this request is deferred."""
        return WaitReason("conversations")

    def arrived(self, entry: RequestState, lease: RequestState | None) -> None:
        """The request has joined the queue. If it brings a lease, it has taken that one's place."""

    def started(self, entry: RequestState, rank: RankView, now_s: float) -> None:
        """A rank has accepted the request for the first time."""

    def ended(self, entry: RequestState) -> None: ...

    def end_session(self, tenant: str, session: str, salt: str | None) -> None:
        """The client has said that no further turn will come."""

    def weights_changed(self) -> None:
        """New prompts have other keys than earlier ones."""

    def rank_reported(self, rank: RankView, previous: RankState, now_s: float) -> None: ...

    def poll(self, now_s: float) -> None:
        """Called before the dispatcher runs."""

    def release_for_idle_ranks(self, now_s: float) -> bool:
        """Called after the dispatcher has run. Returns whether it must run again."""
        return False
