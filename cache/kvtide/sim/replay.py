"""Running a workload through a simulated cluster, and what came of it."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from kvtide.core.coordinator.hit_stats import MISSES, TIERS
from kvtide.core.coordinator.outputs import Ended, Started
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.host.tier import HostTier
from kvtide.core.pages.arrays import any_true
from kvtide.core.pages.keys import root_key
from kvtide.core.protocol.rank import Output
from kvtide.core.protocol.request import new_request
from kvtide.core.protocol.store import STORE
from kvtide.sim.cluster import Cluster
from kvtide.sim.ranks import SimRank
from kvtide.sim.traces import TraceRequest
from kvtide.sim.workload import Workload, byte_steps

DEADLOCK_S = 600.0  # this long with open requests, none still to come and no step anywhere is a deadlock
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
    """A summary of a distribution."""

    median: float
    p99: float
    max: float
    mean: float

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        median, p99, most = np.percentile(values or [0], [50, 99, 100]).tolist()
        return cls(median, p99, most, float(np.mean(values or [0])))


@dataclass(frozen=True)
class ReplayResult:
    finished: int
    refused: int
    timed_out: int
    first_refusal: str
    wedged: bool  # whether the run ended in a deadlock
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
    estimated_hit_rates: dict[float, float]  # by the ratio of a cache's size to the real one
    seconds: float
    tokens_per_s: float
    requests_per_s: float
    queue_wait_s: Spread  # also of those that timed out
    first_token_s: Spread
    suspended_s: Spread
    conversations: int
    conversation_s: Spread  # from sending the first turn to the end of the last, with the think times


class _Turn(NamedTuple):
    """A request that has been sent."""

    conversation: list[TraceRequest]
    number: int
    sent_s: float
    began_s: float  # when the conversation's first turn was sent

    @property
    def traced(self) -> TraceRequest:
        return self.conversation[self.number]

    @property
    def is_last(self) -> bool:
        return self.number == len(self.conversation) - 1


class Replay:
    def __init__(self, cluster: Cluster, workload: Workload, on_end: Callable[[], None] = lambda: None) -> None:
        self.samples: list[Sample] = []
        self._cluster = cluster
        self._workload = workload
        self._on_end = on_end
        self._clock = cluster.clock
        self._footprint = cluster.config.rank.footprint
        self._unsent = deque(workload.conversations())
        self._sends_due = 0
        self._last_sent_s = 0.0
        self._arrived: deque[_Turn] = deque()
        self._open: dict[int, _Turn] = {}  # by handle
        self._queued: set[int] = set()
        self._totals: Counter[str] = Counter()
        self._byte_steps = self._mean_context = self._max_context = 0.0
        self._queue_waits_s: list[float] = []
        self._first_tokens_s: list[float] = []
        self._suspended_s: list[float] = []
        self._conversations_s: list[float] = []
        self._first_refusal = ""
        self._queued_tokens = self._batches = self._host_peak = self._host_peak_held = 0
        self._sample_every_s = cluster.world.cost.step_s
        self._sample_at_s = 0.0
        cluster.on_notice = self._notice
        cluster.on_step = self._step
        cluster.on_output = self._output
        cluster.merges_steps = True
        cluster.nodes[0].on_change = self._host_changed
        self._host_has_changed = True

    def run(self) -> ReplayResult:
        workload = self._workload
        cluster = self._cluster
        clock = self._clock
        while clock.advance():  # until the host tier has given its grants
            pass
        start_s = clock.now_s
        if workload.clients:
            for client in range(min(workload.clients, len(self._unsent))):
                self._begin_after(workload.ramp_s * client / workload.clients)
        else:
            for request in workload.requests:
                self._begin_after(request.arrival_s / workload.speedup)
        while clock.advance() and (clock.now_s < cluster.last_output_s + DEADLOCK_S or not self._is_stuck()):
            pass
        return self._outcome(cluster.last_output_s - start_s)

    def _is_stuck(self) -> bool:
        """Return whether the run has deadlocked: for a long time nothing has run, and nothing is left to send."""
        if self._sends_due or self._clock.now_s - max(self._cluster.last_output_s, self._last_sent_s) < DEADLOCK_S:
            return False
        return not any(rank.batch for rank in self._cluster.ranks.values())

    def _begin_after(self, delay_s: float) -> None:
        """Send the first turn of the next conversation."""
        self._send_after(delay_s, self._unsent.popleft(), 0, self._clock.now_s + delay_s)

    def _send_after(self, delay_s: float, conversation: list[TraceRequest], number: int, began_s: float) -> None:
        self._sends_due += 1
        self._clock.after(
            delay_s, partial(self._send, _Turn(conversation, number, self._clock.now_s + delay_s, began_s))
        )

    def _send(self, turn: _Turn) -> None:
        self._sends_due -= 1
        self._last_sent_s = turn.sent_s
        self._arrived.append(turn)
        self._submit()

    def _submit(self) -> None:
        while self._arrived and self._queued_tokens < MAX_QUEUED_TOKENS:
            turn = self._arrived.popleft()
            entry = self._entry(turn)
            if refusal := self._cluster.model.submit(entry):
                self._first_refusal = self._first_refusal or refusal.message
                self._go_on(turn)
                continue
            self._open[entry.handle] = turn
            self._queued.add(entry.handle)
            self._queued_tokens += turn.traced.prompt_tokens
        self._cluster.poll_soon()

    def _entry(self, turn: _Turn) -> RequestState:
        workload = self._workload
        layout = self._footprint.layout
        traced = turn.traced
        handle = next(self._cluster.coordinator.handles)
        cap = workload.max_new_tokens
        prompt = traced.prompt(layout.vocab_size)
        request = new_request(
            handle, prompt, cap or traced.output_tokens, ROOT, layout.block_size, reuse=workload.reuse
        )
        if cap:
            request = request._replace(stop_tokens=(min(traced.output_tokens, cap),))
        entry = RequestState(request, turn.sent_s, deadline_s=turn.sent_s + workload.timeout_s)
        if workload.session_hints and traced.conversation is not None:
            return replace(entry, session=str(traced.conversation), ends_session=turn.is_last)
        return entry

    def _notice(self, notice: Started | Ended) -> None:
        entry = notice.entry
        if entry.handle in self._queued:
            self._queued.remove(entry.handle)
            self._queued_tokens -= self._open[entry.handle].traced.prompt_tokens
            if self._arrived:
                self._submit()
        if isinstance(notice, Ended):
            turn = self._open.pop(entry.handle)
            self._queue_waits_s.append(entry.timing.queued_s if entry.started else self._clock.now_s - turn.sent_s)
            if notice.reason == "deadline":
                self._totals["timed_out"] += 1
            else:
                self._count(entry, turn.traced.prompt_tokens)
            self._go_on(turn)

    def _output(self, rank: SimRank, output: Output) -> None:
        is_first = output.tokens == 1  # the engine counts from 1
        if any_true(is_first):
            arrival_s = self._clock.now_s + self._cluster.world.cost.message_s
            for handle in output.handles.repeat(output.counts)[is_first].tolist():
                if turn := self._open.get(handle):
                    self._first_tokens_s.append(arrival_s - turn.sent_s)

    def _count(self, entry: RequestState, prompt_tokens: int) -> None:
        hit = entry.hit
        self._totals.update(finished=1, prompt=prompt_tokens, output=entry.generated)
        self._totals.update(device=hit.device_tokens, host=hit.host_tokens, disk=hit.disk_tokens)
        self._byte_steps += byte_steps(self._footprint, prompt_tokens, entry.generated)
        self._suspended_s.append(entry.timing.suspended_s)

    def _go_on(self, turn: _Turn) -> None:
        """After a turn has ended in any way, its client sends the next, or takes another conversation."""
        self._on_end()
        if not turn.is_last:
            following = turn.number + 1
            self._send_after(turn.conversation[following].think_s, turn.conversation, following, turn.began_s)
            return
        self._conversations_s.append(self._clock.now_s - turn.began_s)
        if self._unsent:
            self._begin_after(0)

    def _host_changed(self, host: HostTier) -> None:
        self._host_has_changed = True

    def _step(self, rank: SimRank) -> None:
        if self._host_has_changed:
            self._host_has_changed = False
            host = self._cluster.host.pool
            self._host_peak = max(self._host_peak, host.used_bytes)
            self._host_peak_held = max(self._host_peak_held, host.used_bytes - host.cached_bytes)
        if rank.batch:
            self._batches += len(rank.batch.rows)
        if self._clock.now_s >= self._sample_at_s:
            self._sample()

    def _sample(self) -> None:
        cluster = self._cluster
        states = [rank.core.state() for rank in cluster.ranks.values()]
        host = cluster.host.state().host
        _, cached, held, in_flight, total = np.sum([state.device for state in states], axis=0).tolist()
        running = sum(state.running for state in states)
        suspended = sum(state.suspended for state in states)
        device_shares = (held + in_flight) / total, cached / total
        host_shares = (host.held + host.in_flight) / max(1, host.total), host.cached / max(1, host.total)
        waiting = len(self._queued) + len(self._arrived)
        self.samples.append(Sample(self._clock.now_s, *device_shares, *host_shares, running, suspended, waiting))
        contexts = [
            state.context_tokens + rank.merged_steps * state.running
            for rank, state in zip(cluster.ranks.values(), states, strict=True)
        ]
        self._mean_context += self._sample_every_s * sum(contexts) / len(contexts)
        self._max_context += self._sample_every_s * max(contexts)
        if len(self.samples) >= MAX_SAMPLES:
            self.samples = self.samples[::2]
            self._sample_every_s = 2 * self._sample_every_s
        self._sample_at_s = self._clock.now_s + self._sample_every_s

    def _outcome(self, seconds: float) -> ReplayResult:
        cluster = self._cluster
        totals = self._totals
        hit_stats = self._cluster.model.hit_stats
        counters = [rank.core.counters for rank in cluster.ranks.values()]
        ranks = sum(counters, Counter[str]())
        # With drafts a step yields several tokens, and the bound falls in proportion.
        tokens_a_step = max(1.0, totals["output"] / max(1, self._batches))
        return ReplayResult(
            finished=totals["finished"],
            refused=cluster.coordinator.counters["refused"],
            timed_out=totals["timed_out"],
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
            hit_rate=sum(totals[tier] for tier in TIERS) / max(1, totals["prompt"]),
            cached_tokens={tier: totals[tier] for tier in TIERS if tier != STORE},
            missed_tokens={reason: hit_stats.tokens[reason] for reason in MISSES if STORE not in reason},
            estimated_hit_rates=hit_stats.estimates(),
            seconds=max(0.0, seconds),
            tokens_per_s=totals["output"] / seconds if seconds > 0 else 0.0,
            requests_per_s=totals["finished"] / seconds if seconds > 0 else 0.0,
            queue_wait_s=Spread.of(self._queue_waits_s),
            first_token_s=Spread.of(self._first_tokens_s),
            suspended_s=Spread.of(self._suspended_s),
            conversations=len(self._conversations_s),
            conversation_s=Spread.of(self._conversations_s),
        )
