"""Carrying out a rank's decisions, the same way in the service and in the simulator."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from kvtide.core.batch import Batch, Sampled
from kvtide.core.pages.pool import Effect
from kvtide.core.protocol.rank import Output
from kvtide.core.protocol.request import Request
from kvtide.core.rank.scheduler import Rank
from kvtide.engines.checking import WrongBytesError
from kvtide.errors import NotFiniteError
from kvtide.transfer.mover import Mover

log = logging.getLogger(__name__)

Forward = Callable[[Batch], Sampled]

MAX_CAUSE_CHARS = 300
PROBE = Request(0, np.zeros(1, np.uint32), 1, b"", [], private_from=0)


class Runner:
    """Joins a rank's core to a mover, and to `apply`, which edits the pool."""

    def __init__(self, rank: Rank, apply: Callable[[Effect], None], mover: Mover | None) -> None:
        self.rank, self.mover = rank, mover
        self._apply = apply

    def plan(self, now_s: float) -> Batch | None:
        """Take in finished copies, decide the next step, and start what goes with it."""
        host_client = self.rank.host_client
        overdue = host_client.tick(now_s)
        if self.mover:
            for report in self.mover.poll():
                host_client.copy_done(*report)
        for copy_id in overdue:
            if not (self.mover and self.mover.busy(copy_id)):
                host_client.copy_done(copy_id, ok=False)
        batch = self.rank.schedule()
        self._apply_effects()
        while self.mover and host_client.copies:
            self.mover.submit(host_client.copies.pop(0))
        return batch

    def run(self, batch: Batch, forward: Forward) -> list[Output]:
        """Run and commit a batch. If the engine raises, run its halves, until only requests that raise alone are left.

        Those fail. If the engine then cannot run even one token, it is broken, and this raises.
        """
        rank, outputs, failures = self.rank, [], self.rank.counters["failed_requests"]
        parts = self._apart_from_suspects(batch) if rank.suspects else [batch]
        while parts:
            part = parts.pop()
            try:
                sampled = forward(part)
            except WrongBytesError:
                raise  # the cache is at fault, and no request
            except Exception as error:
                parts += self._after_error(part, error)
            else:
                outputs.append(rank.commit(part, sampled))
        if rank.counters["failed_requests"] > failures:
            self.probe(forward)
        return outputs

    def probe(self, forward: Forward) -> None:
        """Run one token that is no request's, and raise what the engine raises. It needs a free row."""
        sequences = self.rank.sequences
        sequence = sequences.open(PROBE, 2)
        rows, one = np.array([sequence.row]), np.ones(1, np.int64)
        if not sequences.grow(rows, one, evict=True):
            self._apply_effects()
            with suppress(NotFiniteError):  # no restart would change that
                forward(sequences.batch(rows, 0 * one, one, one > 0, 0 * one))
        sequences.close(sequence)

    def _apart_from_suspects(self, batch: Batch) -> list[Batch]:
        suspected = np.isin(self.rank.active.handle[batch.rows], list(self.rank.suspects))
        parts = [batch.select(batch.rows == row) for row in batch.rows[suspected]]
        return parts if suspected.all() else [*parts, batch.select(~suspected)]

    def _after_error(self, batch: Batch, error: Exception) -> list[Batch]:
        """Returns what to run in place of a batch that made the engine raise."""
        rank, count = self.rank, len(batch.rows)
        rank.counters["engine_errors"] += 1
        if count == 1 and not batch.drafts[0]:
            log.error("a request made the engine raise, and has failed", exc_info=error)
            not_finite = isinstance(error, NotFiniteError)
            cause = str(error) if not_finite else f"the engine raised {describe(error)}"
            rank.fail(int(batch.rows[0]), cause, bad_kv=not_finite)
            return []
        if rank.counters["engine_errors"].bit_count() == 1:  # ever more rarely, since it may happen at every step
            log.warning("the engine raised %r, and the step is run again in parts", describe(error))
        if any(group.state for group in batch.layout.groups):  # a step overwrites it, so none can be run twice
            for row in batch.rows.tolist():
                rank.recompute(row)
            return []
        if count == 1:
            return [replace(batch, drafts=0 * batch.drafts)]
        first_half = np.arange(count) < count // 2
        return [batch.select(~first_half), batch.select(first_half)]

    def _apply_effects(self) -> None:
        for effect in self.rank.pool.take_effects():
            self._apply(effect)


def describe(error: Exception) -> str:
    """The error's type and the start of its message, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:MAX_CAUSE_CHARS]
