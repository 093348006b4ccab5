"""Carrying out the core's decisions, the same way in the service, the simulator and the library."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from kvtide.core.batch import Batch, Sampled
from kvtide.core.pages.pool import Effect
from kvtide.core.protocol.copy import Report
from kvtide.core.protocol.rank import Output
from kvtide.core.rank.cache_manager import Actions, CacheManager
from kvtide.core.rank.scheduler import AddCounts, Rank
from kvtide.engines.checking import WrongBytesError
from kvtide.errors import NotFiniteError
from kvtide.transfer.mover import Mover

log = logging.getLogger(__name__)

Forward = Callable[[Batch], Sampled]
Launch = Callable[[Batch], Callable[[], Sampled]]  # issues a batch to the device; what it returns waits for the result

MAX_CAUSE_CHARS = 300


class CacheDriver:
    """Carries out the effects and copies of `Actions`. The caller sends the messages, and sets `mover`."""

    def __init__(self, core: Rank | CacheManager, apply: Callable[[Effect], None]) -> None:
        self.core = core
        self.mover: Mover | None = None
        self._apply = apply

    def plan(self, now_s: float) -> Actions:
        """Pass the mover's reports to the core, and carry out what it schedules."""
        if self.mover:
            for report in self.mover.poll():
                self.core.handle(report)
        return self.carry_out(self.core.schedule(now_s))

    def carry_out(self, actions: Actions) -> Actions:
        for effect in actions.effects:
            self._apply(effect)
        if self.mover:
            for copy in actions.copies:
                self.mover.submit(copy)
        for copy_id in actions.overdue:
            if not (self.mover and self.mover.busy(copy_id)):
                self.core.handle(Report(copy_id, ok=False))
        return actions


class Runner(CacheDriver):
    """A driver that also runs a rank's batches."""

    core: Rank

    def run(self, batch: Batch, forward: Forward) -> list[Output]:
        return [self.core.commit(part, sampled) for part, sampled in self.launch(batch, forward)]

    def launch(self, batch: Batch, forward: Forward) -> list[tuple[Batch, Sampled]]:
        """Run a batch, and return its parts and their results, for the caller to commit.

        If the engine raises, this runs the halves, until only requests that raise alone are left. Those fail. If the
        engine then cannot run even one token, it is broken, and this raises.
        """
        failures = self.core.counters["failed_requests"]
        parts = self.core.isolate_suspects(batch)
        results = []
        while parts:
            part = parts.pop(0)
            try:
                results.append((part, forward(part)))
            except WrongBytesError:
                raise  # the cache is at fault, and no request
            except Exception as error:
                parts[:0] = self._after_error(part, error)
        if self.core.counters["failed_requests"] > failures:
            self.probe(forward)
        return results

    def probe(self, forward: Forward) -> None:
        """Run one token that belongs to no request, and raise what the engine raises."""
        with self.core.probe() as actions, suppress(NotFiniteError):  # a restart would not fix that error
            if batch := self.carry_out(actions).batch:
                forward(batch)

    def _after_error(self, batch: Batch, error: Exception) -> list[Batch]:
        """Return what to run in place of a batch that made the engine raise."""
        rank = self.core
        rank.handle(AddCounts({"engine_errors": 1}))
        count = len(batch.rows)
        if count == 1 and not batch.drafts[0]:
            log.error("a request made the engine raise, and has failed", exc_info=error)
            not_finite = isinstance(error, NotFiniteError)
            cause = str(error) if not_finite else f"the engine raised {describe(error)}"
            rank.fail(int(batch.rows[0]), cause, bad_kv=not_finite)
            return []
        if rank.counters["engine_errors"].bit_count() == 1:  # at powers of two, since every step may raise
            log.warning("the engine raised %r, and the step is run again in parts", describe(error))
        if batch.layout.state_bytes:  # a step overwrites recurrent state, so none runs twice
            for row in batch.rows.tolist():
                rank.recompute(row)
            return []
        if count == 1:
            return [replace(batch, drafts=0 * batch.drafts)]
        first_half = np.arange(count) < count // 2
        return [batch.select(first_half), batch.select(~first_half)]


class Pipeline:
    """Keeps a step on the device while the next is planned, for a `Rank` with `RankConfig(async_scheduling=True)`.

    A decoding row is scheduled again before its token is known, with `batch.placeholders[row]` set. A row waits for
    the commit instead if it will reach its token limit, has drafts, or must be suspended. If a row stops, fails or is
    cancelled, its step in flight is still computed, and `commit` drops the result.

    The engine must read a batch while it launches it, before the next call to the rank. If it keeps each row's tokens
    and block table, it must read them again when `batch.sequence_ids[row]` or `batch.table_edits[row]` changes.
    The device must run batches, effects and copies in launch order, as one CUDA stream does, because the pages of a
    step in flight may be freed or moved behind it.
    """

    def __init__(self, runner: Runner, launch: Launch) -> None:
        self._runner = runner
        self._launch = launch
        self._in_flight: list[tuple[Batch, Callable[[], Sampled]]] = []

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    def advance(self, batch: Batch | None) -> list[Output]:
        """Launch this batch, if there is one, and then wait for the one before it and commit that.

        After an error, the steps that have not been committed are run again one at a time, as `Runner.run` does it.
        The same goes for a batch with a request that must run alone.
        """
        earlier = self._in_flight
        self._in_flight = []
        to_rerun = []
        if batch and len(self._runner.core.isolate_suspects(batch)) > 1:
            to_rerun = [batch]
        elif batch:
            try:
                self._in_flight = [(batch, self._launch(batch))]
            except Exception:
                to_rerun = [batch]
        outputs = []
        for launched, wait in earlier:
            try:
                sampled = wait()
            except Exception:
                to_rerun = [launched, batch] if batch else [launched]
                self._in_flight = []
            else:
                outputs.append(self._runner.core.commit(launched, sampled))
        for failed in to_rerun:
            if len((rest := self._runner.core.without_departed(failed)).rows):
                outputs += self._runner.run(rest, lambda part: self._launch(part)())
        return outputs


def describe(error: Exception) -> str:
    """Return the error's type and the start of its message, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:MAX_CAUSE_CHARS]
