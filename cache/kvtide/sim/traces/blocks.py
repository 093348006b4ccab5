"""What a trace's block ids stand for: how many tokens each, and which earlier turns of a session a prompt holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvtide.core.pages.arrays import Ints, spans
from kvtide.errors import InputError
from kvtide.sim.traces.request import TraceBlocks
from kvtide.sim.traces.rows import TraceRow

USUAL_SIZES = [1 << power for power in range(14)]


def with_block_size(rows: Sequence[TraceRow], stated: int | None) -> list[TraceRow]:
    """The rows, each with a block size that matches its count of ids.

    That is the size that the user states, else the file's, else the format's, else the one power of two that matches.
    """
    unsized = [row for row in rows if row.blocks and not row.blocks.block_tokens]
    inferred = _infer(unsized) if unsized and not stated else 0
    sized = []
    for row in rows:
        if row.blocks:
            row = row._replace(blocks=row.blocks._replace(block_tokens=stated or row.blocks.block_tokens or inferred))
        sized.append(row)
        if row.blocks and not _matches(*_counts(row), row.blocks.block_tokens):
            raise InputError(
                f"{row.where}: {_counts(row)[0]:,} hash_ids do not match a prompt of {row.prompt_tokens:,} tokens. "
                f"Give one id for each block of {row.blocks.block_tokens}, or set --trace-block-size."
            )
    return sized


def _infer(rows: Sequence[TraceRow]) -> int:
    """The size that matches the most rows, so that the error names the odd one out."""
    counts = np.array([_counts(row) for row in rows]).T
    usual = rows[0].format.block_tokens
    matched = {size: np.count_nonzero(_matches(counts[0], counts[1], counts[2], size)) for size in USUAL_SIZES}
    best = [size for size in USUAL_SIZES if matched[size] == max(matched.values())]
    if usual in best:
        return usual
    if len(best) > 1:
        raise InputError(
            f"{rows[0].where}: the hash_ids could stand for blocks of {best[0]} or {best[1]} tokens. "
            "Set --trace-block-size."
        )
    return best[0]


def _counts(row: TraceRow) -> tuple[int, int, int]:
    """A row's count of ids, and the fewest and the most tokens that they may cover."""
    ids = int(row.blocks.run_lengths.sum()) if row.blocks else 0
    answer_tokens = row.output_tokens if row.format.ids_cover_answer else 0
    return ids, row.prompt_tokens, row.prompt_tokens + answer_tokens


def _matches(ids: int | Ints, least_tokens: int | Ints, most_tokens: int | Ints, block_tokens: int) -> Any:
    """Mooncake gives a last, partial block an id, and WEKA does not. Any other count means another block size."""
    return (least_tokens < (ids + 1) * block_tokens) & ((ids - 1) * block_tokens < most_tokens)


def with_history(rows: Sequence[TraceRow]) -> Sequence[TraceRow]:
    """The rows, with each turn's prompt made of its session's earlier turns, their answers, and its own tokens.

    AIPerf's turns state only what they add to the conversation.
    """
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
        runs = []
        left = row.prompt_tokens
        for block_id in spans(starts, lengths).tolist():
            if (block := (block_id, block_tokens)) not in self._starts:
                self._starts[block] = self.new_run(block_tokens)[0]
            runs.append((self._starts[block], min(block_tokens, left)))
            left -= runs[-1][1]
        return [*runs, self.new_run(left)] if left else runs
