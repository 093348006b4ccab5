"""Running a workload through a simulated cluster, and what came of it."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvtide.core.coordinator.hit_stats import MISSES
from kvtide.core.coordinator.outputs import Ended, Started
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.pages.keys import root_key
from kvtide.core.protocol.request import new_request
from kvtide.sim.cluster import Cluster
from kvtide.sim.ranks import SimRank
from kvtide.sim.traces import TraceRequest
from kvtide.sim.workload import Workload, byte_steps

WEDGED_S = 600.0  # with requests open and no step anywhere
ROOT = root_key(b"")
MAX_SAMPLES = 2000
MAX_QUEUED_TOKENS = 1 << 26  # later arrivals wait as lengths alone, so that an overload does not fill real memory


class Sample(NamedTuple):
    time_s: float
    device_held: float  # as shares of their tiers
    device_cached: float
    host_held: float
    host_cached: float
    running: int
    suspended: int
    waiting: int


class Spread(NamedTuple):
    median: float
    p99: float

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        return cls(*np.percentile(values or [0], [50, 99]).tolist())


@dataclass(frozen=True)
class ReplayResult:
    finished: int
    refused: int
    first_refusal: str
    wedged: bool
    steps: int  # the busiest rank's
    bound_steps: float  # if the pools were full at every step, with nothing shared
    mean_batch: float
    balance: float  # mean over max of the ranks' contexts, over time
    suspensions: int
    migrations: int
    recomputed_tokens: int
    host_peak_bytes: int
    host_peak_held_bytes: int
    hit_rate: float
    cached_tokens: dict[str, int]
    missed_tokens: dict[str, int]  # by reason
    estimated_hit_rates: dict[float, float]  # at so many times the memory
    seconds: float
    tokens_per_s: float
    queue_wait_s: Spread
    suspended_s: Spread


class Replay:
    def __init__(self, cluster: Cluster, workload: Workload, on_end: Callable[[], None] = lambda: None) -> None:
        self.samples: list[Sample] = []
        self._cluster, self._workload, self._on_end = cluster, workload, on_end
        self._clock, self._footprint = cluster.clock, cluster.config.rank.footprint
        self._unsent = deque(workload.requests)
        self._arrived: deque[tuple[float, TraceRequest]] = deque()
        self._open: dict[int, tuple[int, int]] = {}  # prompt and output tokens, by handle
        self._queued: set[int] = set()
        self._totals: Counter[str] = Counter()
        self._byte_steps = self._mean_context = self._max_context = 0.0
        self._queue_waits_s: list[float] = []
        self._suspended_s: list[float] = []
        self._first_refusal = ""
        self._queued_tokens = self._batches = self._host_peak = self._host_peak_held = 0
        self._sample_every_s, self._sample_at_s = cluster.world.cost.step_s, 0.0
        cluster.on_notice, cluster.on_step = self._notice, self._step

    def run(self) -> ReplayResult:
        workload, cluster, clock = self._workload, self._cluster, self._clock
        while clock.advance():  # until the host tier has given its grants
            pass
        start_s = clock.now_s
        if workload.concurrency:
            for client in range(min(workload.concurrency, len(workload.requests))):
                clock.after(workload.ramp_s * client / workload.concurrency, self._send_next)
        else:
            for request in workload.requests:
                clock.after(request.arrival_s / workload.speedup, self._send_next)
        while clock.advance() and clock.now_s - cluster.last_output_s < WEDGED_S:
            pass
        return self._outcome(cluster.last_output_s - start_s)

    def _send_next(self) -> None:
        if self._unsent:
            if not self._open:
                self._cluster.last_output_s = self._clock.now_s
            self._arrived.append((self._clock.now_s, self._unsent.popleft()))
            self._submit()

    def _submit(self) -> None:
        coordinator, layout, cap = self._cluster.coordinator, self._footprint.layout, self._workload.max_new_tokens
        while self._arrived and self._queued_tokens < MAX_QUEUED_TOKENS:
            arrival_s, traced = self._arrived.popleft()
            handle, output = next(coordinator.handles), min(traced.output_tokens, cap or traced.output_tokens)
            prompt = traced.prompt(layout.vocab_size)
            request = new_request(handle, prompt, cap or output, ROOT, layout.block_size, reuse=self._workload.reuse)
            entry = RequestState(request._replace(stop_tokens=(output,) if cap else ()), arrival_s)
            if refusal := self._cluster.model.submit(entry):
                self._first_refusal = self._first_refusal or refusal.message
                self._ended()
                continue
            self._open[handle] = len(prompt), output
            self._queued.add(handle)
            self._queued_tokens += len(prompt)
        self._cluster.poll_soon()

    def _notice(self, notice: Started | Ended) -> None:
        entry = notice.entry
        prompt, output = self._open[entry.handle]
        if isinstance(notice, Ended):
            del self._open[entry.handle]
            hit = entry.hit
            self._totals.update(prompt=prompt, output=output, device=hit.device_tokens, host=hit.host_tokens)
            self._byte_steps += byte_steps(self._footprint, prompt, output)
            self._queue_waits_s.append(entry.timing.queued_s)
            self._suspended_s.append(entry.timing.suspended_s)
            self._ended()
        elif entry.handle in self._queued:
            self._queued.remove(entry.handle)
            self._queued_tokens -= prompt
            if self._arrived:
                self._submit()

    def _ended(self) -> None:
        self._on_end()
        if self._workload.concurrency:
            self._clock.after(0, self._send_next)

    def _step(self, rank: SimRank) -> None:
        host = self._cluster.host.pool
        self._host_peak = max(self._host_peak, host.used_bytes)
        self._host_peak_held = max(self._host_peak_held, host.used_bytes - host.cached_bytes)
        if rank.batch:
            self._batches += len(rank.batch.rows)
        if self._clock.now_s >= self._sample_at_s:
            self._sample()

    def _sample(self) -> None:
        cluster = self._cluster
        states, host = [rank.core.state() for rank in cluster.ranks.values()], cluster.host.state().host
        _, cached, held, in_flight, total = np.sum([state.device for state in states], axis=0).tolist()
        running, suspended = sum(state.running for state in states), sum(state.suspended for state in states)
        device_shares = (held + in_flight) / total, cached / total
        host_shares = (host.held + host.in_flight) / max(1, host.total), host.cached / max(1, host.total)
        waiting = len(self._queued) + len(self._arrived)
        self.samples.append(Sample(self._clock.now_s, *device_shares, *host_shares, running, suspended, waiting))
        contexts = [state.context_tokens for state in states]
        self._mean_context += self._sample_every_s * sum(contexts) / len(contexts)
        self._max_context += self._sample_every_s * max(contexts)
        if len(self.samples) >= MAX_SAMPLES:
            self.samples, self._sample_every_s = self.samples[::2], 2 * self._sample_every_s
        self._sample_at_s = self._clock.now_s + self._sample_every_s

    def _outcome(self, seconds: float) -> ReplayResult:
        cluster, totals, hit_stats = self._cluster, self._totals, self._cluster.model.hit_stats
        counters = [rank.core.counters for rank in cluster.ranks.values()]
        ranks = sum(counters, Counter[str]())
        # With drafts a step yields several tokens, and the bound falls in proportion.
        tokens_a_step = max(1.0, totals["output"] / max(1, self._batches))
        return ReplayResult(
            finished=len(self._queue_waits_s),
            refused=cluster.coordinator.counters["refused"],
            first_refusal=self._first_refusal,
            wedged=bool(self._open),
            steps=max(counter["steps"] for counter in counters),
            bound_steps=self._byte_steps / tokens_a_step / (cluster.config.ranks * cluster.config.rank.capacity_bytes),
            mean_batch=self._batches / max(1, ranks["steps"]),
            balance=self._mean_context / self._max_context if self._max_context else 1.0,
            suspensions=ranks["suspensions"],
            migrations=cluster.coordinator.counters["migrations"],
            recomputed_tokens=ranks["recomputed_tokens"],
            host_peak_bytes=self._host_peak,
            host_peak_held_bytes=self._host_peak_held,
            hit_rate=(totals["device"] + totals["host"]) / max(1, totals["prompt"]),
            cached_tokens={"device": totals["device"], "host": totals["host"]},
            missed_tokens={reason: hit_stats.tokens[reason] for reason in MISSES},
            estimated_hit_rates=hit_stats.estimates(),
            seconds=max(0.0, seconds),
            tokens_per_s=totals["output"] / seconds if seconds > 0 else 0.0,
            queue_wait_s=Spread.of(self._queue_waits_s),
            suspended_s=Spread.of(self._suspended_s),
        )
