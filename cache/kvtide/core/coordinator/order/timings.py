"""How long things take on a model's ranks. The limits on waiting follow from these, so they need no tuning."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.protocol.rank import RankState

DECAY = 1 - 1 / 128  # of the sums, for each request that ends
RECENT = 64  # requests, of which the longest times count
SLOWER = 1.5  # than others have lately, that a request may start and run without missing its deadline
DEVIATIONS = 3.0  # standard ones, by which the longest of many waits exceeds their mean
NEARLY_DONE = 8  # a stretch of prefilling is counted once less than one part in this many of it is left


@dataclass(slots=True)
class Prefilling:
    """A stretch of time in which a rank has had prompts to compute."""

    reported_s: float = math.inf
    seconds: float = 0.0
    tokens: int = 0
    steps: int = 0  # that the rank had run, at that report


class QueueTime(NamedTuple):
    """A high estimate of one rank's time for some requests, if none of their prompts is cached."""

    mean_s: float  # of one request
    margin_s: float  # for one request. That for several grows with the root of their number

    def of(self, requests: int) -> float:
        return requests * self.mean_s + (self.margin_s * math.sqrt(requests) if self.margin_s else 0.0)


class Longest:
    """The longest of the last `RECENT` times, which is infinite until there is one."""

    def __init__(self) -> None:
        self._times_s: deque[float] = deque(maxlen=RECENT)
        self._value: float | None = None

    @property
    def value(self) -> float:
        if self._value is None:
            self._value = max(self._times_s, default=math.inf)
        return self._value

    def append(self, time_s: float) -> None:
        self._times_s.append(time_s)
        self._value = None


class Timings:
    """They are measured from the ranks' reports, which is all that there is behind a connector."""

    def __init__(self) -> None:
        self._start_delays_s = Longest()
        self._runs_s = Longest()
        self._prefilling = defaultdict[int, Prefilling](Prefilling)  # by rank
        # Decaying sums. The first two fit time to tokens by least squares, so that long prefills decide the rate.
        self._prefill_products = self._prefill_squares = 0.0
        self._decode_s = 0.0  # weighted by the share of the pool that was held
        self._plain_s = self._plain_steps = 0.0  # of the steps that have only decoded
        self._requests = self._prompt_tokens = 0.0
        self._run_s = self._generated = 0.0
        self._work = self._work_squares = 0.0  # of each request's length times its answer's

    @property
    def prefill_token_s(self) -> float:
        return max(0.0, self._prefill_products) / self._prefill_squares if self._prefill_squares else 0.0

    @property
    def miss_s(self) -> float:
        """What an average request takes of a full rank's time, if none of its prompt is cached."""
        return (self._decode_s + self._prompt_tokens * self.prefill_token_s) / max(1.0, self._requests)

    @property
    def start_delay_s(self) -> float:
        """A high estimate of the time from a request's release to its start."""
        return SLOWER * (self._start_delays_s.value + self.miss_s)

    @property
    def queue_time(self) -> QueueTime:
        if not self._work:
            return QueueTime(self.miss_s, 0.0)
        variation = math.sqrt(max(0.0, self._work_squares * self._requests / self._work**2 - 1))
        return QueueTime(self.miss_s, DEVIATIONS * variation * self._decode_s / self._requests)

    def run_s(self, entry: RequestState) -> float:
        """Return a high estimate of the time from a request's start to what its deadline is for."""
        request = entry.request
        decode_s = request.left * self._run_s / self._generated if self._generated else math.inf
        if entry.deadline_is_for_start:
            decode_s = 0.0
        elif request.stop_tokens or entry.lease_ttl_s:
            decode_s = min(decode_s, self._runs_s.value)
        return SLOWER * (len(request.tokens) * self.prefill_token_s + decode_s)

    def rank_reported(self, rank: RankView, previous: RankState, now_s: float) -> None:
        stretch = self._prefilling[rank.index]
        elapsed_s = now_s - stretch.reported_s if now_s > stretch.reported_s else 0.0
        stretch.reported_s = now_s
        counters, earlier_steps = rank.state.counters, stretch.steps
        stretch.steps = counters.get("steps", 0) if counters else 0
        if previous.prefill_tokens <= 0 and not previous.running:
            return
        steps = max(0, stretch.steps - earlier_steps)
        held_share = previous.device.held / (previous.device.total or 1)
        if previous.prefill_tokens > 0:
            # These steps would have taken their time without the prompts too, and they decode for other requests.
            steps_s = steps * self._plain_s / max(1.0, self._plain_steps)
            self._decode_s += steps_s * held_share
            stretch.seconds += elapsed_s - steps_s
            if rank.state.prefill_tokens * NEARLY_DONE <= stretch.tokens:
                left = max(0, rank.state.prefill_tokens)
                self._prefill_products += stretch.seconds * (stretch.tokens - left)
                self._prefill_squares += (stretch.tokens - left) ** 2
                stretch.seconds = 0.0
                stretch.tokens = left
        else:
            self._decode_s += elapsed_s * held_share
            self._plain_s += elapsed_s
            self._plain_steps += steps

    def started(self, entry: RequestState, rank: RankView, delay_s: float) -> None:
        """`delay_s` is the time for which it has waited without being deferred."""
        if not (entry.request.generated or (entry.lease_ttl_s and rank.is_hosted)):
            self._prefilling[rank.index].tokens += len(entry.request.tokens) - entry.hit.tokens
        self._start_delays_s.append(delay_s)

    def ended(self, entry: RequestState, now_s: float) -> None:
        run_s = max(0.0, now_s - entry.arrival_s - entry.timing.queued_s)
        self._runs_s.append(run_s)
        self._prefill_products *= DECAY
        self._prefill_squares *= DECAY
        self._decode_s *= DECAY
        self._plain_s *= DECAY
        self._plain_steps *= DECAY
        self._requests = DECAY * self._requests + 1
        self._prompt_tokens = DECAY * self._prompt_tokens + len(entry.request.tokens)
        if entry.generated:
            work = entry.generated * len(entry.request.tokens)
            self._work = DECAY * self._work + work
            self._work_squares = DECAY * self._work_squares + work**2
            self._run_s = DECAY * self._run_s + run_s
            self._generated = DECAY * self._generated + entry.generated
