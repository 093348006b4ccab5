"""The core of one rank: continuous batching over one pool."""

from collections import Counter

import numpy as np

from kvtide.core.batch import Batch, Sampled
from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import NO_INTS, Ints, nonzero, total
from kvtide.core.pages.keys import page_keys
from kvtide.core.policy.admission import Admission
from kvtide.core.policy.quotas import QuotaEviction
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import (
    PROGRESS_STEPS,
    Accepted,
    Backlog,
    Cancel,
    Declined,
    Event,
    EvictionConfig,
    Failed,
    Finished,
    Flush,
    Offer,
    Offload,
    Outcome,
    Output,
    Pause,
    Portable,
    Preempt,
    Prefetch,
    Prefilled,
    Progress,
    Purge,
    RankReport,
    RankState,
    Suspended,
    ToRank,
)
from kvtide.core.protocol.request import TRIAL_TOKENS, Request, WaitReason
from kvtide.core.protocol.shifts import SHIFTED_KV_LOST, shift_range
from kvtide.core.rank import edits
from kvtide.core.rank.active import ActiveSequences
from kvtide.core.rank.admit import Admitter, Candidate
from kvtide.core.rank.batch_builder import BatchBuilder
from kvtide.core.rank.block_tables import BlockTables, Sequence
from kvtide.core.rank.cache_ops import CacheOps
from kvtide.core.rank.host_client import HostClient
from kvtide.core.rank.offload import Offloader

REPORT_STEPS = 16  # between reports, when nothing happens but decoding
TURN_TOKENS = 16  # that an endless stream generates, at least, before it is preempted again


class Rank:
    """The shell feeds it messages, then calls `schedule`, runs the batch, and calls `commit`, with nothing between.

    The earliest ticket is never suspended for want of room, and all that is not running can be reclaimed, so it
    always runs to its end, or to the end of its turn if it is an endless stream.
    """

    def __init__(self, config: RankConfig, incarnation: int, admission: Admission | None = None) -> None:
        self.config, self.incarnation = config, incarnation
        self.counters: Counter[str] = Counter()
        self.pool = config.pool()
        self.sequences = BlockTables(config.footprint, self.pool, config.max_batch_size)
        self.host_client = HostClient(
            self.pool, config.layout.page_bytes, incarnation, self.counters, self.sequences.unfilled_reservations
        )
        self.offloader = Offloader(self.sequences, self.host_client)
        self.active = ActiveSequences(config, self.sequences)
        self._events: list[Event] = []
        parts = self.sequences, self.active, self.offloader
        self.admitter = Admitter(config, admission or Admission(config), *parts, self.host_client, self._events)
        self._cache_ops = CacheOps(config, *parts, self.admitter, self.host_client, self._events)
        self._quotas = QuotaEviction(self.pool, len(config.layout.groups))
        self._steps = BatchBuilder(config, *parts)
        self.suspects: dict[int, int] = {}  # by handle: it is run apart from others until it has generated this many
        self._pausing: set[int] = set()  # rows to pause once they have loaded
        self._prefilling: set[int] = set()  # rows that have yet to yield their first token
        self._full: set[int] = set()  # rows whose context must shift before they go on
        self._reported: tuple[int, RankState] = (0, RankState())

    @property
    def busy(self) -> bool:
        """Whether `schedule` may find something to do without a further message."""
        return bool(len(self.active.admitted) or self.admitter.pending or self.host_client.busy or self._cache_ops.open)

    def handle(self, message: ToRank) -> None:
        match message:
            case Offer():
                self.admitter.offer(message)
            case Backlog():
                self.admitter.backlog(message)
            case Cancel(handle):
                self._cancel(handle)
            case Pause(handle):
                self._pause(handle)
            case Preempt():
                self._preempt()
            case Flush(handle) if suspended := self.offloader.suspended.get(handle):
                self.offloader.flush(suspended)
            case Prefetch() | Offload() | Purge():
                self._cache_ops.add(message)
            case EvictionConfig():
                self._quotas.configure(message)
                self.host_client.tell(message)
                self.host_client.eviction_config = self._quotas.eviction_config
                if message.handle:
                    self._events.append(Outcome(message.handle))

    def start_over(self) -> None:
        """The coordinator has changed. Its clients will send their requests again."""
        offered = [candidate.offer.request.handle for candidate in self.admitter.pending]
        for handle in {*offered, *self.admitter.leases, *self.active.by_handle, *self.offloader.suspended}:
            self._cancel(handle)
        self.admitter.declines.ready()
        self._events.clear()
        self.pool.report_all_keys()
        self._reported = 0, RankState()

    def schedule(self) -> Batch | None:
        for candidate in self.admitter.answer():
            self._admit(candidate)
        if self._cache_ops.open:
            self._cache_ops.run()
        wanted_bytes = self._load() if self.active.loading else 0
        if (
            not (wanted_bytes or self._full)
            and len(self.active.running)
            and (batch := self._steps.decode_fast_path(self.active.running))
        ):
            return batch
        if self.config.policy == "max_utilization":
            self._relieve()
        rows = self.active.running
        if self._full:
            wanted_bytes += self._shift()
            rows = rows[~np.isin(rows, list(self._full))]
        return self._steps.plan(rows, wanted_bytes)

    def commit(self, batch: Batch, sampled: Sampled) -> Output:
        output, finished, stopped = self._steps.commit(batch, sampled)
        self.counters["steps"] += 1
        self.counters["generated_tokens"] += len(output.tokens)
        self.admitter.stepped(max(1.0, len(output.tokens) / len(batch.rows)))
        if self._prefilling:
            for row in self._prefilling.intersection(batch.rows[batch.samples].tolist()):
                self._prefilling.remove(row)
                self._events.append(Prefilled(int(self.active.handle[row])))
        for row, stop in zip(finished.tolist(), stopped.tolist(), strict=True):
            sequence, cap = self.sequences.by_row[row], int(self.active.cap[row])
            generated = cap - int(self.active.left[row])
            if sequence.request.stop_tokens:
                self.admitter.lengths.record(generated, cap)
            self._events.append(Finished(sequence.request.handle, "stop" if stop else "length", generated))
            self._back_up(sequence)
            self._close(sequence)
        if self.active.may_shift:
            self._note_full(self.active.running)
        if self.suspects or (not self.counters["steps"] % PROGRESS_STEPS and len(self.pool.tenant_bytes)):
            self._report_progress()
        return output

    def fail(self, row: int, cause: str, *, bad_kv: bool = False) -> None:
        """End a request with an error. With `bad_kv`, nothing that it has read or written stays cached."""
        sequence = self.sequences.by_row[row]
        if bad_kv:
            prefix = Prefix.whole(sequence.keys, self.config.footprint)
            self.pool.mark_dead(nonzero(prefix.find(self.pool).ravel()))
            self.offloader.forget(sequence.request.handle, prefix.keys_from(0))
        self.counters["failed_requests"] += 1
        self._events.append(Failed(sequence.request.handle, cause, self.active.generated(row)))
        self._pausing.discard(row)
        self._close(sequence)
        self.admitter.declines.ready()

    def recompute(self, row: int) -> None:
        """Send a sequence back to the queue, as a suspect. A step that failed may have overwritten its state."""
        sequence, generated = self.sequences.by_row[row], self.active.generated(row)
        request = self.sequences.snapshot(sequence)
        self._send_back(sequence, request._replace(left=int(self.active.left[row]), generated=generated, computed=0))
        self.offloader.forget(request.handle, [])
        self.suspects[request.handle] = generated + TRIAL_TOKENS

    def report(self, *, idle: bool = False) -> RankReport | None:
        """What the coordinator has to know, if anything. The shell sets `idle` when it is about to sleep."""
        for handle in self.offloader.touched:
            if (suspended := self.offloader.suspended.get(handle)) and suspended.portable:
                self._events.append(Portable(handle))
        self.offloader.touched.clear()
        steps, (reported_steps, reported) = self.counters["steps"], self._reported
        news = bool(self._events or self.pool.has_changes)
        if not (self._events or idle or steps >= reported_steps + REPORT_STEPS):
            return None
        if (state := self.state()) == reported and not news:
            return None
        report = RankReport(self.incarnation, self._events.copy(), state, self.pool.take_changes())
        self._events.clear()
        self._reported = steps, state
        return report

    def state(self) -> RankState:
        sequences, rows = self.sequences, self.active.admitted
        context = total(sequences.length[rows])
        return RankState(
            device=self.pool.usage(),
            running=len(rows),
            suspended=len(self.offloader.suspended),
            leases=len(self.admitter.leases),
            context_tokens=context,
            prefill_tokens=context - total(sequences.computed[rows]) - len(rows),
            room_bytes=self.config.capacity_bytes - sequences.reserved_bytes - sum(self.admitter.leases.values()),
            grant_bytes=self.host_client.grant_bytes,
            counters=dict(self.counters),
            wait=self.admitter.declines.wait,
            clock=sequences.clock,
            stuck_s=self.host_client.stuck_s,
            quota_tokens=self._quota_tokens(rows),
            endless=len(self.active.endless),
            preempts=self.config.policy == "max_utilization",
        )

    def _report_progress(self) -> None:
        active, rows = self.active, self.active.running
        running = (one for handle in self.suspects if (one := active.by_handle.get(handle)))
        cleared = [one for one in running if active.generated(one.row) >= self.suspects[one.request.handle]]
        for sequence in cleared:
            del self.suspects[sequence.request.handle]
        if cleared or not self.counters["steps"] % PROGRESS_STEPS:
            self._events.append(Progress(active.handle[rows], active.cap[rows] - active.left[rows]))

    def _quota_tokens(self, rows: Ints) -> tuple[int, ...]:
        """With a grant as large as the pool, blocks pass between ranks, and it matters little where they begin."""
        if not len(self.pool.tenant_bytes) or self.host_client.grant_bytes >= self.pool.total_bytes:
            return ()
        sequences, layout, bytes_for = self.sequences, self.config.layout, self.config.footprint.bytes_for
        left = self._quotas.quota_left_bytes(sequences.labels[rows], bytes_for(sequences.reserved[rows]))
        return tuple((left * (layout.block_size / layout.block_bytes)).astype(np.int64).tolist())

    def _admit(self, candidate: Candidate) -> None:
        request, onboarding = candidate.offer.request, candidate.onboarding
        sequence = self.active.add(request, candidate.offer.ticket, onboarding)
        onboarding.attach(sequence)
        self.offloader.release_suspended(request.handle)
        if not request.generated:
            self._prefilling.add(sequence.row)
        if candidate.offer.suspect:
            self.suspects[request.handle] = request.generated + TRIAL_TOKENS
        tokens = onboarding.tokens
        if onboarding.state == "done":
            tokens += edits.reuse_part_of_block(self.sequences, sequence, evict=self.offloader.evicts)
        self._events.append(Accepted(request.handle, tokens - onboarding.host_tokens, onboarding.host_tokens))

    def _load(self) -> int:
        """Move the loading sequences on. Returns the bytes that they still wait for."""
        wanted_bytes = 0
        for row, onboarding in list(self.active.loading.items()):
            sequence = self.sequences.by_row[row]
            request = sequence.request
            if request.discarded and onboarding.tokens < request.computed:
                self.fail(row, SHIFTED_KV_LOST)
                continue
            onboarding.load(evict=self.offloader.evicts)
            wanted_bytes += onboarding.missing_bytes
            if onboarding.state == "failed":
                self._send_back(sequence, request)
            elif onboarding.state == "done":
                self.active.start(row)
                self._note_full(np.array([row]))
                if request.computed:
                    self.counters["recomputed_tokens"] += max(0, request.computed - int(self.sequences.computed[row]))
                    tail = request.computed // self.config.layout.block_size
                    self.offloader.forget(request.handle, onboarding.prefix.keys_from(tail))
            if row in self._pausing and row not in self.active.loading:
                self._pausing.remove(row)
                self._pause(request.handle)
        return wanted_bytes

    def _send_back(self, sequence: Sequence, request: Request) -> None:
        """Suspend a sequence, and keep none of its pages."""
        ticket = int(self.active.ticket[sequence.row])
        self._strike(sequence)
        self.sequences.close(sequence)
        self.offloader.remember(request.handle, ticket, NO_INTS, NO_INTS > 0, [])
        self._events.append(Suspended(request, load_failed=True))
        self.admitter.declines.ready()

    def _preempt(self) -> None:
        """Suspend the endless stream that has run for longest. Its pages leave only as their room is needed."""
        active, by_row = self.active, self.sequences.by_row
        rows = [row for row in active.endless if active.generated(row) >= by_row[row].request.generated + TURN_TOKENS]
        if rows:
            request = self._suspend(by_row[min(rows, key=active.ticket.item)])
            self.offloader.pause(self.offloader.suspended[request.handle], paused=True)
            self.counters["preemptions"] += 1
            self._events.append(Suspended(request, preempted=True))
            self.admitter.declines.ready()

    def _relieve(self) -> None:
        """Suspend the latest tickets until the rest fit: a few steps early, if their pages can be written out."""
        config, active = self.config, self.active
        ahead = 0 if self.offloader.evicts else config.lookahead_tokens
        room_bytes = config.capacity_bytes - sum(self.admitter.leases.values())
        while len(active.admitted) > 1 and active.demand_bytes(ahead) > room_bytes:
            if (row := int(active.admitted[-1])) in active.loading:
                return
            ticket, request = int(active.ticket[row]), self._suspend(self.sequences.by_row[row])
            self._events.append(Suspended(request, self.admitter.turned_out(request, ticket)))

    def _suspend(self, sequence: Sequence) -> Request:
        row = sequence.row
        ticket, cap, left = int(self.active.ticket[row]), int(self.active.cap[row]), int(self.active.left[row])
        self._strike(sequence)
        self.counters["suspensions"] += 1
        return self.offloader.suspend(sequence, ticket)._replace(left=left, generated=cap - left)

    def _note_full(self, rows: Ints) -> None:
        self._full.update(rows[self.sequences.length[rows] >= self.config.layout.max_seq_len].tolist())

    def _shift(self) -> int:
        """Shift the full contexts. Returns the bytes that the rest of them wait for."""
        wanted_bytes = 0
        for row in list(self._full):
            sequence = self.sequences.by_row[row]
            start, end = shift_range(self.config.layout, sequence.request.keep or 0)
            if self.sequences.computed[row] < self.sequences.length[row] - 1:
                self._full.remove(row)  # it is recomputing
            elif shortfall := edits.cut(self.sequences, sequence, start, end, start - end, evict=self.offloader.evicts):
                wanted_bytes += shortfall.needed_bytes
            else:
                self._full.remove(row)
                self.counters["shifts"] += 1
        return wanted_bytes

    def _pause(self, handle: int) -> None:
        if self.admitter.withdraw(handle):
            self._events.append(Declined(handle, WaitReason("paused")))
        if sequence := self.active.by_handle.get(handle):
            if sequence.row in self.active.loading:
                self._pausing.add(sequence.row)
                return
            self._events.append(Suspended(self._suspend(sequence)))
        if suspended := self.offloader.suspended.get(handle):
            self.offloader.pause(suspended, paused=True)
            self.offloader.flush(suspended)
            self.admitter.declines.ready()

    def _cancel(self, handle: int) -> None:
        self.admitter.withdraw(handle)
        self.admitter.leases.pop(handle, None)
        self.suspects.pop(handle, None)
        if sequence := self.active.by_handle.get(handle):
            self._pausing.discard(sequence.row)
            self._close(sequence)
        self.offloader.discard(handle)
        self.admitter.changed()

    def _back_up(self, sequence: Sequence) -> None:
        """A disk gets what a finished sequence leaves at once, and not only at its eviction, to outlast a crash."""
        if self.host_client.has_disk:
            self.offloader.write_out(sequence.keys[: self.sequences.private_from[sequence.row]], "backup")

    def _close(self, sequence: Sequence) -> None:
        self.suspects.pop(sequence.request.handle, None)
        if sequence.request.computed:
            private = sequence.keys[self.sequences.private_from[sequence.row] :]
            groups = range(len(self.config.layout.groups))
            self.offloader.forget(
                sequence.request.handle, [key for group in groups for key in page_keys(private, group)]
            )
        self._strike(sequence)
        self.sequences.close(sequence)

    def _strike(self, sequence: Sequence) -> None:
        self.active.remove(sequence)
        self._full.discard(sequence.row)
        self._prefilling.discard(sequence.row)
        self.admitter.changed()
