"""Whether any rank of a served model could hold a request, and for how long it waits if none can."""

import math
from collections.abc import Iterable

from kvtide.core.coordinator.cluster import RanksByLoad, RankView
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.protocol.request import WaitReason
from kvtide.layout.groups import Layout

NO_TOKENIZER = "the last rank with the tokenizer of this prompt has gone. Describe names the new one."
MAX_UNFIT_S = 600.0  # for how long a request waits for a rank that is large enough: time for one to restart
FIT_CHECK_S = 10.0


class FitChecker:
    def __init__(self, ranks: RanksByLoad) -> None:
        self.check_at_s = 0.0  # when to call `take_hopeless` next
        self._ranks = ranks
        self._lost_tokens = 0  # the capacity of the last rank to be lost that was larger than all others
        self._lost_s = -math.inf

    def check_soon(self) -> None:
        self.check_at_s = 0.0

    def rank_lost(self, rank: RankView, now_s: float) -> None:
        """Call it once the rank has been removed."""
        if self._ranks.largest and rank.max_tokens > self._ranks.largest.max_tokens:
            self._lost_tokens = rank.max_tokens
            self._lost_s = now_s

    def fits_lost_rank(self, entry: RequestState, layout: Layout) -> bool:
        """Whether a rank that may yet come back could hold the request."""
        return entry.arrival_s < self._lost_s + MAX_UNFIT_S and entry.request.peak_tokens(layout) <= self._lost_tokens

    def largest_for(self, entry: RequestState) -> RankView | None:
        """Return the largest rank that has the request's tokenizer."""
        largest = self._ranks.largest
        if largest is None or largest.reads(entry):
            return largest
        able = (rank for rank in self._ranks.all.values() if rank.reads(entry))
        return max(able, key=lambda rank: (not rank.node.draining, rank.max_tokens), default=None)

    def wait_reason(self, entry: RequestState, layout: Layout) -> WaitReason | None:
        """Return what a request waits for, if every rank that could hold it has been lost or drained."""
        largest = self.largest_for(entry)
        largest_tokens = largest.max_tokens if largest and not largest.node.draining else 0
        tokens = entry.request.peak_tokens(layout)
        unfit = tokens > largest_tokens and entry.suspended_on is None and entry.pinned_rank is None
        return WaitReason("rank", tokens, largest_tokens) if unfit else None

    def take_hopeless(self, entries: Iterable[RequestState], layout: Layout, now_s: float) -> dict[RequestState, str]:
        """Return the requests that should wait for a rank no longer, each with the cause."""
        self.check_at_s = now_s + FIT_CHECK_S
        hopeless = {}
        for entry in entries:
            if entry.state != "waiting" or not (wait := self.wait_reason(entry, layout)):
                entry.scheduling.unfit_s = None
            elif self._ranks and not self.largest_for(entry):
                hopeless[entry] = NO_TOKENIZER
            elif entry.scheduling.unfit_s is None:
                entry.scheduling.unfit_s = now_s
            elif now_s - entry.scheduling.unfit_s >= MAX_UNFIT_S:
                hopeless[entry] = f"the request has waited for {MAX_UNFIT_S:.0f} s: {wait.explain()}."
        return hopeless
