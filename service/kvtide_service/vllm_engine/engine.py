"""Turning kvtide's batches into steps of vLLM's model runner, which keeps each request's tokens and block table."""

from collections.abc import Callable
from itertools import chain

import numpy as np

from kvtide.core.batch import Batch, Sampled
from kvtide.core.pages.arrays import Flags, Ints, spans, total
from kvtide.core.pages.pool import Effect, Freed
from kvtide.errors import NotFiniteError
from kvtide.memory.pool import Pool
from kvtide.ops.effects import move_pages, zero_pages
from kvtide_service.vllm_engine.step import NewRequest, Step, StepResult

FIRST_BLOCK = 1  # page n of the pool is vLLM's block n + 1, since vLLM writes padding to block 0
UNKNOWN = -1


class VllmEngine:
    """Sends the runner only what has changed since a row's last step. A request is named after its row."""

    def __init__(self, launch: Callable[[Step], Callable[[], StepResult]], rows: int) -> None:
        self._launch = launch
        self._names = np.array([str(row) for row in range(rows)], object)
        self._has_seen_nan = False
        # What the runner has, by row.
        self._sequence_ids = np.full(rows, UNKNOWN)
        self._table_edits = np.zeros(rows, np.int64)
        self._computed = np.zeros(rows, np.int64)
        self._blocks = np.zeros(rows, np.int64)
        self._prompt_tokens = np.zeros(rows, np.int64)

    def apply(self, pool: Pool, effect: Effect) -> None:
        """Move pages. After any NaN, also zero freed pages, because a kernel may read past a sequence's end."""
        move_pages(pool, effect)
        if self._has_seen_nan and isinstance(effect, Freed):
            zero_pages(pool, effect)

    def forward(self, batch: Batch) -> Sampled:
        return self.launch(batch)()

    def launch(self, batch: Batch) -> Callable[[], Sampled]:
        names = self._names[batch.rows].tolist()
        try:
            wait = self._launch(self._step(batch, names))
        except Exception:
            self._forget()
            raise

        def result() -> Sampled:
            try:
                return _in_order(wait(), names, batch.samples)
            except Exception as error:
                self._has_seen_nan |= isinstance(error, NotFiniteError)
                self._forget()
                raise

        return result

    def _forget(self) -> None:
        """Send every request anew, since a step that failed may have left the runner with a part of its changes."""
        self._sequence_ids.fill(UNKNOWN)

    def _step(self, batch: Batch, names: list[str]) -> Step:
        rows = batch.rows
        starts = batch.starts
        ends = starts + batch.counts
        sequence_ids = batch.sequence_ids[rows]
        table_edits = batch.table_edits[rows]
        is_new = (sequence_ids != self._sequence_ids[rows]) | (starts != self._computed[rows])
        is_whole = is_new | (table_edits != self._table_edits[rows])
        last_blocks = -(-ends // batch.layout.block_size)
        blocks = _block_ids(batch, np.where(is_whole, 0, self._blocks[rows]), last_blocks)
        self._computed[rows] = ends
        self._blocks[rows] = last_blocks

        counts = dict(zip(names, batch.counts.tolist(), strict=True))
        new: list[NewRequest] = []
        replaced: list[int] = []
        if np.count_nonzero(is_whole):
            self._sequence_ids[rows] = sequence_ids
            self._table_edits[rows] = table_edits
            new = [self._new_request(batch, at, blocks[at]) for at in np.flatnonzero(is_new).tolist()]
            known = np.flatnonzero(~is_new)
            rows = rows[known]
            starts = starts[known]
            ends = ends[known]
            names = self._names[rows].tolist()
            blocks = [blocks[at] for at in known.tolist()]
            replaced = np.flatnonzero(is_whole[known]).tolist()
        generated = np.maximum(ends - self._prompt_tokens[rows], 0)
        return Step(counts, total(batch.counts), new, names, starts.tolist(), generated.tolist(), blocks, replaced)

    def _new_request(self, batch: Batch, at: int, blocks: tuple[list[int]] | None) -> NewRequest:
        assert blocks
        row = batch.rows.item(at)
        length = self._prompt_tokens[row] = batch.lengths.item(row)
        tokens = batch.history[row, :length].tolist()
        return NewRequest(self._names[row], tokens, batch.starts.item(at), blocks[0], batch.sampling[row])


def _block_ids(batch: Batch, firsts: Ints, lasts: Ints) -> list[tuple[list[int]] | None]:
    """Return vLLM's ids for blocks `first .. last` of each sequence, or None where that is no block."""
    found: list[tuple[list[int]] | None] = [None] * len(firsts)
    if len(growing := (lasts > firsts).nonzero()[0]):
        firsts = firsts[growing]
        counts = lasts[growing] - firsts
        pages = batch.tables[0, batch.rows[growing].repeat(counts), spans(firsts, counts)]
        ids = (batch.offsets[pages] // batch.layout.page_bytes[0] + FIRST_BLOCK).tolist()
        start = 0
        for at, count in zip(growing.tolist(), counts.tolist(), strict=True):
            found[at] = (ids[start : start + count],)
            start += count
    return found


def _in_order(result: StepResult, names: list[str], samples: Flags) -> Sampled:
    """Return the runner's tokens in the order of the batch."""
    tokens = result.tokens
    logprobs = result.logprobs
    if result.names != names:
        index_of = dict(zip(result.names, range(len(names)), strict=True))
        order = [index_of[name] for name in names]
        tokens = [tokens[at] for at in order]
        logprobs = None if logprobs is None else logprobs[order]
    picks = np.fromiter(chain.from_iterable(tokens), np.uint32)
    if len(picks) != np.count_nonzero(samples):
        raise RuntimeError(f"vLLM has sampled {len(picks)} tokens, where {np.count_nonzero(samples)} were wanted")
    return Sampled(samples.astype(np.int64), picks, None if logprobs is None else logprobs[samples])
