"""The scheduler of one rank: continuous batching over one pool."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from kvtide.core.batch import Batch, Sampled
from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import Ints, nonzero, total
from kvtide.core.pages.eviction import DEPTH_BITS
from kvtide.core.policy.admission import Admission
from kvtide.core.policy.quotas import QuotaEviction
from kvtide.core.protocol import rank as messages
from kvtide.core.protocol.host import ReleaseSuspended
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import PROGRESS_STEPS, Output, RankReport, RankState, Suspended, ToRank
from kvtide.core.protocol.request import TRIAL_TOKENS, Request
from kvtide.core.protocol.shifts import SHIFTED_KV_LOST, shift_range
from kvtide.core.rank import edits
from kvtide.core.rank.active import ActiveSequences
from kvtide.core.rank.admit import Admitter, Candidate
from kvtide.core.rank.batch_builder import BatchBuilder
from kvtide.core.rank.block_tables import Sequence
from kvtide.core.rank.cache_manager import Actions, CacheManager
from kvtide.core.rank.cache_ops import CacheOps
from kvtide.core.rank.host_client import HostInput
from kvtide.core.rank.moves import MoveOps

REPORT_STEPS = 16  # between reports, when nothing happens but decoding
TURN_TOKENS = 16  # that an endless stream generates, at least, before it is preempted again
PROBE = Request(0, np.zeros(1, np.uint32), 1, b"", [], private_from=0)


class CoordinatorChanged(NamedTuple):
    """The coordinator has gone, or a new one has connected. Clients will send their requests again."""


class AddCounts(NamedTuple):
    """Add what the driver has measured to the rank's counters."""

    counts: dict[str, int]


RankInput = ToRank | HostInput | CoordinatorChanged | AddCounts


class Rank:
    """The driver passes messages to `handle`, carries out the `Actions` of `schedule`, and `commit`s each batch.

    Nothing may come between `schedule` and `commit`, unless `config.async_scheduling` is set. Then the driver may
    handle messages and schedule one more step once it has launched the batch. The device must run batches, effects
    and copies in the order of their launch, as a CUDA stream does: only that makes it safe to free or move a page
    of a step in flight.

    The earliest ticket is never suspended for lack of room, and all that is not running can be reclaimed. So it
    always runs to its end, or for `TURN_TOKENS` if it is an endless stream.
    """

    def __init__(self, config: RankConfig, incarnation: int, admission: Admission | None = None) -> None:
        self.config = config
        self.incarnation = incarnation
        self.cache = CacheManager(config, incarnation)
        self.pool = self.cache.pool
        self.counters = self.cache.counters
        self.active = ActiveSequences(config, self.cache.tables)
        self._events: list[messages.Event] = []
        self._admission = admission or Admission(config)
        self.admitter = Admitter(config, self._admission, self.cache, self.active, self._events)
        self._tables = self.cache.tables
        self._offloader = self.cache.offloader
        self._host_client = self.cache.host_client
        self._cache_ops = CacheOps(self.cache, self.admitter.room_bytes)
        self._move_ops = MoveOps(self.cache)
        self._quotas = QuotaEviction(self.pool, len(config.layout.groups))
        self._builder = BatchBuilder(config, self.cache, self.active)
        self._suspects: dict[int, int] = {}  # by handle: it runs alone until it has generated this many tokens
        self._suspending: dict[int, messages.Pause | messages.Preempt] = {}  # by handle, once its load or step ends
        self._prefilling: set[int] = set()  # rows that have yet to yield their first token
        self._full: set[int] = set()  # rows whose context must shift before they go on
        self._reported_state = RankState()
        self._reported_step = 0

    @property
    def busy(self) -> bool:
        """Whether `schedule` may find something to do without a further message."""
        return bool(self.active.by_handle or self.admitter.pending or self._events or self._host_client.busy)

    def handle(self, message: RankInput) -> None:
        match message:
            case messages.Offer():
                self.admitter.offer(message)
            case messages.Backlog():
                self._admission.observe(message, len(self.active.admitted), self._host_client.grant_bytes)
            case messages.Cancel(handle):
                self._cancel(handle)
            case messages.Pause(handle):
                self._suspend_when_idle(handle, message)
            case messages.Preempt():
                self._preempt_endless()
            case messages.Flush(handle):
                self._offloader.flush(handle)
            case messages.Purge():
                self.admitter.decline_pending(lambda request: message.covers(request.label))
                self._cache_ops.add(message)
            case messages.Prefetch() | messages.Offload():
                self._cache_ops.add(message)
            case messages.SendPages() | messages.ReceivePages() | messages.CopyOut() | messages.OffloadAll():
                self._move_ops.add(message)
            case messages.ReportProgress(handle):
                self._events += self._progress(), messages.Outcome(handle)
            case messages.EvictionConfig():
                self._quotas.configure(message)
                self._host_client.configure_eviction(message, self._quotas.eviction_config)
                if message.handle:
                    self._events.append(messages.Outcome(message.handle))
            case messages.Touch(keys, order, known_blocks, clock):
                self.pool.touch(keys, len(self.config.layout.groups), order + (clock << DEPTH_BITS), known_blocks)
            case CoordinatorChanged():
                self._cancel_all()
            case AddCounts(counts):
                self.counters.update(counts)
            case _:
                self.cache.handle(message)

    def schedule(self, now_s: float) -> Actions:
        """Admit what fits, and choose the next batch."""
        self.cache.tick(now_s)
        while candidate := self.admitter.next_admission():
            self._admit(candidate)
        if self._cache_ops.queue:
            self._events += self._cache_ops.poll()
        wanted_bytes = self._load() if self.active.loading else 0
        if self._suspending:
            for handle in list(self._suspending):
                self._suspend_when_idle(handle, self._suspending.pop(handle))
        if self._move_ops.running:
            self._events += self._move_ops.poll()
        batch = self._next_batch(wanted_bytes)
        return self.cache.take_actions(self._report(idle=batch is None), batch)

    def poll(self) -> Actions:
        """Return what a commit has left to do, for a driver that does not want to wait for the next `schedule`."""
        return self.cache.take_actions(self._report(idle=False))

    def quiet_steps(self, batch: Batch) -> int:
        """Return how many steps after this one would do nothing but decode one more token for each of its rows.

        Until a message arrives or a stop token is sampled, the driver may run those steps without `schedule`, and
        commit them together with this one. The simulator saves much of its time that way.
        """
        config = self.config
        if config.async_scheduling or config.draft_tokens or config.footprint.sliding or self.active.may_shift:
            return 0
        if self._host_client.busy or self.admitter.pending or self._cache_ops.queue or self._move_ops.running:
            return 0
        if self._prefilling or self._suspending or self._suspects or len(batch.rows) < len(self.active.admitted):
            return 0
        step = self.counters["steps"]
        to_report = self._reported_step + REPORT_STEPS - self._builder.next_step
        to_progress = PROGRESS_STEPS - step % PROGRESS_STEPS if len(self.pool.tenant_bytes) else to_report
        to_recheck = self.admitter.recheck_at - step if self.admitter.declines.wait else to_report
        steps = min(to_report, to_progress, to_recheck) - 1
        return min(steps, self._builder.decode_steps_after(batch)) if steps > 0 else 0

    def commit(self, batch: Batch, sampled: Sampled, quiet_steps: int = 0) -> Output:
        """Take in the result of a batch, or of a part of one. Batches are committed in the order of `schedule`.

        `sampled` also holds the tokens of the `quiet_steps` that the driver has run after the batch.
        """
        if self.config.async_scheduling:
            batch, sampled = self._builder.retire(batch, sampled)
            if not len(batch.rows):
                return Output(batch.rows, sampled.counts, sampled.tokens)
        output, finished = self._builder.commit(batch, sampled)
        self._builder.next_step += quiet_steps
        self.counters["steps"] += 1 + quiet_steps
        self.counters["generated_tokens"] += len(output.tokens)
        self._admission.stepped(max(1.0, len(output.tokens) / len(batch.rows)))
        if self._prefilling:
            for row in self._prefilling.intersection(batch.rows[batch.samples].tolist()):
                self._prefilling.remove(row)
                self._events.append(messages.Prefilled(self.active.handle.item(row)))
        for row in finished:
            self._finish(self._tables.by_row[row])
        if self.active.may_shift:
            self._note_full(self.active.running)
        if self._suspects or (not self.counters["steps"] % PROGRESS_STEPS and len(self.pool.tenant_bytes)):
            self._report_progress()
        return output

    def fail(self, row: int, cause: str, *, bad_kv: bool = False) -> None:
        """End a request with an error, in place of a commit. With `bad_kv`, nothing that it has read stays cached."""
        sequence = self._tables.by_row[row]
        if bad_kv:
            prefix = Prefix.whole(sequence.keys, self.config.footprint)
            self.pool.mark_dead(nonzero(prefix.find(self.pool).ravel()))
            self._host_client.send(ReleaseSuspended(sequence.request.handle, prefix.keys_from(0)))
        self.counters["failed_requests"] += 1
        self._events.append(messages.Failed(sequence.request.handle, cause, self.active.generated(row)))
        self._close(sequence)
        self.admitter.declines.ready()

    def recompute(self, row: int) -> None:
        """Requeue a request as a suspect, in place of a commit. A failed step may have overwritten recurrent state."""
        sequence = self._tables.by_row[row]
        request = self._with_progress(self._tables.snapshot(sequence), row)
        self._requeue(sequence, request._replace(computed=0))
        self._host_client.send(ReleaseSuspended(request.handle, []))
        self._suspects[request.handle] = request.generated + TRIAL_TOKENS

    def without_departed(self, batch: Batch) -> Batch:
        """Return a step in flight without the sequences that have left since it was scheduled."""
        return batch.select(self.active.still_in(batch))

    def isolate_suspects(self, batch: Batch) -> list[Batch]:
        """Split a batch so that each request that is suspected of making the engine fail runs alone."""
        if not self._suspects:
            return [batch]
        suspected = np.isin(self.active.handle[batch.rows], list(self._suspects))
        parts = [batch.select(batch.rows == row) for row in batch.rows[suspected]]
        return parts if suspected.all() else [batch.select(~suspected), *parts]

    @contextmanager
    def probe(self) -> Iterator[Actions]:
        """Yield a batch of one token that belongs to no request, to test the engine with. It needs a free row."""
        sequence = self._tables.open(PROBE, 2)
        rows = np.array([sequence.row])
        one = np.ones(1, np.int64)
        shortfall = self._tables.grow(rows, one, evict=True)
        batch = None if shortfall else self._tables.batch(rows, 0 * one, one, one > 0, 0 * one)
        yield Actions(self.pool.take_effects(), [], [], [], batch=batch)
        self._tables.close(sequence)

    def state(self) -> RankState:
        rows = self.active.admitted
        context_tokens = prefill_tokens = 0
        if len(rows):
            context_tokens = total(self._tables.length[rows])
            prefill_tokens = context_tokens - total(self._tables.computed[rows]) - len(rows)
        return RankState(
            device=self.pool.usage(),
            running=len(rows),
            suspended=len(self._offloader.suspended),
            leases=len(self.admitter.leases),
            context_tokens=context_tokens,
            prefill_tokens=prefill_tokens,
            room_bytes=self.config.capacity_bytes - self._tables.reserved_bytes - sum(self.admitter.leases.values()),
            grant_bytes=self._host_client.grant_bytes,
            counters=dict(self.counters),
            wait=self.admitter.declines.wait,
            clock=self._tables.clock,
            stuck_s=self._host_client.stuck_s,
            quota_tokens=self._quota_tokens(rows),
            endless=len(self.active.endless),
            preempts=self.config.policy == "max_utilization",
        )

    def _report(self, *, idle: bool) -> RankReport | None:
        """Return what the coordinator has to know, if anything. Without events, a busy rank reports only rarely."""
        for handle in self._offloader.take_portable():
            self._events.append(messages.Portable(handle))
        step = self._builder.next_step
        if not (self._events or idle or step >= self._reported_step + REPORT_STEPS):
            return None
        state = self.state()
        if not (self._events or self.pool.has_changes) and state == self._reported_state:
            return None
        report = RankReport(self.incarnation, self._events.copy(), state, self.pool.take_changes())
        self._events.clear()
        self._reported_state = state
        self._reported_step = step
        return report

    def _report_progress(self) -> None:
        active = self.active
        cleared = [
            handle
            for handle, tokens in self._suspects.items()
            if handle in active.by_handle and active.generated(active.by_handle[handle].row) >= tokens
        ]
        for handle in cleared:
            del self._suspects[handle]
        if cleared or not self.counters["steps"] % PROGRESS_STEPS:
            self._events.append(self._progress())

    def _progress(self) -> messages.Progress:
        active = self.active
        generated = active.max_new_tokens - active.remaining
        return messages.Progress(active.handle[active.running], generated[active.running])

    def _quota_tokens(self, rows: Ints) -> tuple[int, ...]:
        """Return what each tenant has left of its share of the pool, for placement.

        With a grant as large as the pool, blocks pass between ranks through the host tier, so it does not matter.
        """
        if not len(self.pool.tenant_bytes) or self._host_client.grant_bytes >= self.pool.total_bytes:
            return ()
        layout = self.config.layout
        reserved_bytes = self.config.footprint.bytes_for(self._tables.reserved[rows])
        left_bytes = self._quotas.quota_left_bytes(self._tables.labels[rows], reserved_bytes)
        return tuple((left_bytes * (layout.block_size / layout.cached_block_bytes)).astype(np.int64).tolist())

    def _admit(self, candidate: Candidate) -> None:
        offer = candidate.offer
        onboarding = candidate.onboarding
        request = offer.request
        sequence = self.cache.open(request, onboarding, candidate.final_tokens + 1)
        self._tables.reserve_row(sequence.row, self.config.footprint.blocks(candidate.first_tokens))
        self.active.add(sequence, offer.ticket, onboarding, self._builder.next_step, candidate.final_tokens)
        if not request.generated:
            self._prefilling.add(sequence.row)
        if offer.suspect:
            self._suspects[request.handle] = request.generated + TRIAL_TOKENS
        device_tokens = self._tables.computed.item(sequence.row) - onboarding.host_tokens
        self._events.append(messages.Accepted(request.handle, device_tokens, onboarding.host_tokens))

    def _load(self) -> int:
        """Advance the loading sequences, and start those that have loaded. Returns the bytes that the rest wait for."""
        wanted_bytes = 0
        started = []
        for row, onboarding in list(self.active.loading.items()):
            sequence = self._tables.by_row[row]
            request = sequence.request
            if request.discarded and onboarding.tokens < request.computed:
                self.fail(row, SHIFTED_KV_LOST)
            elif (loaded := self.cache.load(sequence, onboarding)) is None:
                wanted_bytes += onboarding.missing_bytes
            elif not loaded:
                self._requeue(sequence, request)
            else:
                self.active.start(row)
                started.append(row)
                if self.active.may_shift:
                    self._note_full(np.array([row]))
                if request.computed:
                    self.counters["recomputed_tokens"] += max(0, request.computed - self._tables.computed.item(row))
                    partial_block = onboarding.prefix.keys_from(request.computed // self.config.layout.block_size)
                    self._host_client.send(ReleaseSuspended(request.handle, partial_block))
        if not wanted_bytes:
            for row in started:
                self._builder.allocate_prompt(row)
        return wanted_bytes

    def _next_batch(self, wanted_bytes: int) -> Batch | None:
        if not (wanted_bytes or self._full):
            rows = self._runnable([])
            if len(rows) and (batch := self._builder.fast_path(rows)):
                return batch
        waiting = self._suspend_overflow() if self.config.policy == "max_utilization" else []
        if self._full:
            wanted_bytes += self._shift()
        return self._builder.plan(self._runnable([*waiting, *self._full]), wanted_bytes)

    def _runnable(self, waiting: list[int]) -> Ints:
        """Return the running rows that may be in the next batch, which those in `waiting` may not."""
        rows = self.active.running
        if self.config.async_scheduling:
            rows = rows[self._builder.can_run_ahead(rows)]
            waiting = waiting + [self.active.by_handle[handle].row for handle in self._suspending]
        return rows[~np.isin(rows, waiting)] if waiting else rows

    def _is_idle(self, row: int) -> bool:
        """Return whether a row can be suspended now: neither a copy nor a step is writing to its pages."""
        return row not in self.active.loading and not self.active.in_flight[row]

    def _suspend_overflow(self) -> list[int]:
        """Suspend the latest tickets until the rest fit. Returns the row that has to become idle first, if any.

        With a host tier this happens a few steps early, so that the pages are offloaded before their room is needed.
        """
        active = self.active
        ahead = 0 if self._offloader.evicts else self.config.lookahead_tokens
        room_bytes = self.config.capacity_bytes - sum(self.admitter.leases.values())
        while len(active.admitted) > 1 and active.demand_bytes(ahead) > room_bytes:
            row = active.admitted.item(-1)
            if not self._is_idle(row):
                return [row]
            ticket = active.ticket.item(row)
            request = self._suspend(self._tables.by_row[row])
            self._events.append(Suspended(request, self.admitter.on_suspended(request, ticket)))
        return []

    def _preempt_endless(self) -> None:
        """Suspend the endless stream with the earliest ticket, of those that have run for `TURN_TOKENS`."""
        by_row = self._tables.by_row
        rows = [
            row
            for row in self.active.endless
            if self.active.generated(row) >= by_row[row].request.generated + TURN_TOKENS
        ]
        if rows:
            handle = by_row[min(rows, key=self.active.ticket.item)].request.handle
            self._suspend_when_idle(handle, self._suspending.get(handle, messages.Preempt()))

    def _suspend_when_idle(self, handle: int, cause: messages.Pause | messages.Preempt) -> None:
        """Suspend a sequence, and let others pass it. A pause moves its pages to the host tier at once."""
        preempted = isinstance(cause, messages.Preempt)
        if sequence := self.active.by_handle.get(handle):
            if not self._is_idle(sequence.row):
                self._suspending[handle] = cause
                return
            self._events.append(Suspended(self._suspend(sequence), preempted=preempted))
            if preempted:
                self.counters["preemptions"] += 1
        if not preempted:
            self.admitter.decline_pending(lambda request: request.handle == handle)
            self._offloader.flush(handle)
        if handle in self._offloader.suspended:
            self._offloader.set_paused(handle, True)
            self.admitter.declines.ready()

    def _suspend(self, sequence: Sequence) -> Request:
        ticket = self.active.ticket.item(sequence.row)
        self._remove(sequence)
        self.counters["suspensions"] += 1
        return self._with_progress(self._offloader.suspend(sequence, ticket), sequence.row)

    def _with_progress(self, request: Request, row: int) -> Request:
        return request._replace(left=self.active.remaining.item(row), generated=self.active.generated(row))

    def _requeue(self, sequence: Sequence, request: Request) -> None:
        """Send a sequence back to the coordinator's queue, and keep none of its pages."""
        self._remove(sequence)
        self._offloader.suspend_without_pages(sequence, self.active.ticket.item(sequence.row), [])
        self._events.append(Suspended(request, kv_dropped=True))
        self.admitter.declines.ready()

    def _note_full(self, rows: Ints) -> None:
        self._full.update(rows[self._tables.length[rows] >= self.config.layout.max_seq_len].tolist())

    def _shift(self) -> int:
        """Shift the full contexts. Returns the bytes that those which lack room wait for."""
        tables = self._tables
        wanted_bytes = 0
        for row in list(self._full):
            sequence = tables.by_row[row]
            start, end = shift_range(self.config.layout, sequence.request.keep or 0)
            if tables.computed[row] < tables.length[row] - 1:
                self._full.remove(row)  # it is recomputing
            elif shortfall := edits.cut(tables, sequence, start, end, start - end, evict=self._offloader.evicts):
                wanted_bytes += shortfall.needed_bytes
            else:
                self._full.remove(row)
                self.counters["shifts"] += 1
        return wanted_bytes

    def _cancel(self, handle: int) -> None:
        self.admitter.cancel(handle)
        self._suspects.pop(handle, None)
        if sequence := self.active.by_handle.get(handle):
            self._close(sequence)
        self._offloader.discard(handle)

    def _cancel_all(self) -> None:
        offered = [candidate.offer.request.handle for candidate in self.admitter.pending]
        for handle in {*offered, *self.admitter.leases, *self.active.by_handle, *self._offloader.suspended}:
            self._cancel(handle)
        self.admitter.declines.ready()
        self._events.clear()
        self.pool.report_all_keys()
        self._reported_state = RankState()

    def _finish(self, sequence: Sequence) -> None:
        row = sequence.row
        generated = self.active.generated(row)
        if sequence.request.stop_tokens:
            self._admission.lengths.record(generated, self.active.max_new_tokens.item(row))
        stopped = self._tables.token_ids.item(row, self._tables.length.item(row) - 1) in sequence.request.stop_tokens
        self._events.append(messages.Finished(sequence.request.handle, "stop" if stopped else "length", generated))
        if self._host_client.has_disk:  # store its blocks now, and not at their eviction, to survive a crash
            op = self._offloader.store_blocks(sequence.keys[: self._tables.private_from[row]], "backup")
            if op:
                self._host_client.release(op)
        self._close(sequence)

    def _close(self, sequence: Sequence) -> None:
        handle = sequence.request.handle
        self._suspects.pop(handle, None)
        if sequence.request.computed:  # it has been suspended, so the host tier may have its private blocks
            private = sequence.keys[self._tables.private_from[sequence.row] :]
            keys = Prefix.whole(private, self.config.footprint).keys_from(0)
            self._host_client.send(ReleaseSuspended(handle, keys))
        self._remove(sequence)
        self._tables.close(sequence)

    def _remove(self, sequence: Sequence) -> None:
        self.active.remove(sequence)
        self._full.discard(sequence.row)
        self._prefilling.discard(sequence.row)
        self.admitter.on_room_freed()
