"""AIPerf's sessions, whose turns state only what they add to the conversation."""

from collections.abc import Sequence

import numpy as np

from kvtide.core.pages.arrays import spans
from kvtide.sim.traces.request import TraceBlocks
from kvtide.sim.traces.rows import TraceRow


def with_history(rows: Sequence[TraceRow]) -> Sequence[TraceRow]:
    """The rows, with each turn's prompt made of its session's earlier turns, their answers, and its own tokens."""
    continues = _continues(rows)
    if not any(continues):
        return rows
    # A turn begins in the middle of a block, so from here on every single token has an id.
    token_ids = _TokenIds()
    histories: dict[str, list[tuple[int, int]]] = {}
    whole = []
    for row, adds_to_history in zip(rows, continues, strict=True):
        runs = token_ids.runs_of(row)
        if row.turn:
            if adds_to_history:
                runs = histories[row.turn.session] + runs
            histories[row.turn.session] = [*runs, token_ids.new_run(max(row.output_tokens, 1))]
        starts, lengths = np.array(runs).T
        whole.append(row._replace(prompt_tokens=int(lengths.sum()), blocks=TraceBlocks(0, 1, starts, lengths)))
    return whole


def _continues(rows: Sequence[TraceRow]) -> list[bool]:
    """For each row, whether it adds to earlier turns. One that begins with the same block as the last holds them."""
    first_ids: dict[str, int | None] = {}
    continues = []
    for row in rows:
        first_id = int(row.blocks.run_starts[0]) if row.blocks else None
        if row.turn and row.turn.session in first_ids:
            repeats = first_id is not None and first_id == first_ids[row.turn.session]
            continues.append(not (row.turn.has_history or repeats))
        else:
            continues.append(False)
        if row.turn and not continues[-1]:
            first_ids[row.turn.session] = first_id
    return continues


class _TokenIds:
    """Hands out runs of token ids, as (first id, length). A block's id always gets the same run."""

    def __init__(self) -> None:
        self._next = 0
        self._starts: dict[tuple[int, int], int] = {}

    def new_run(self, tokens: int) -> tuple[int, int]:
        self._next += tokens
        return self._next - tokens, tokens

    def runs_of(self, row: TraceRow) -> list[tuple[int, int]]:
        """The runs of the row's own tokens: its blocks, then any that have no id."""
        _, block_tokens, starts, lengths = row.blocks or TraceBlocks()
        runs, left = [], row.prompt_tokens
        for block_id in spans(starts, lengths).tolist():
            if (block := (block_id, block_tokens)) not in self._starts:
                self._starts[block] = self.new_run(block_tokens)[0]
            runs.append((self._starts[block], min(block_tokens, left)))
            left -= runs[-1][1]
        return [*runs, self.new_run(left)] if left else runs
