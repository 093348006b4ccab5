"""How many tokens each of a trace's block ids stands for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvtide.core.pages.arrays import Ints
from kvtide.errors import InputError
from kvtide.sim.traces.rows import TraceRow

USUAL_SIZES = [1 << power for power in range(14)]


def with_block_size(rows: Sequence[TraceRow], stated: int | None) -> list[TraceRow]:
    """The rows, each with a block size that matches its count of ids.

    That is the size that the user states, else the file's, else the format's, else the one power of two that matches.
    """
    unsized = [row for row in rows if row.blocks and not row.blocks.block_tokens]
    inferred = _infer(unsized) if unsized and not stated else 0
    sized = [
        row._replace(blocks=row.blocks._replace(block_tokens=stated or row.blocks.block_tokens or inferred))
        if row.blocks
        else row
        for row in rows
    ]
    for row in sized:
        if row.blocks and not _matches(*_counts(row), row.blocks.block_tokens):
            raise InputError(
                f"{row.where}: {_counts(row)[0]:,} hash_ids do not match a prompt of {row.prompt_tokens:,} tokens. "
                f"Give one id for each block of {row.blocks.block_tokens}, or set --trace-block-size."
            )
    return sized


def _infer(rows: Sequence[TraceRow]) -> int:
    """The size that matches the most rows, so that the error names the odd one out."""
    counts, usual = np.array([_counts(row) for row in rows]).T, rows[0].format.block_tokens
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
