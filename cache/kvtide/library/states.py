"""Recurrent state in a `KVCache`. The engine chooses a step's tokens, so a snapshot may lie in the middle of a step."""

import numpy as np

from kvtide.core.batch import Batch
from kvtide.core.pages.arrays import NO_INTS, Ints
from kvtide.core.pages.pool import ABSENT
from kvtide.core.rank.block_tables import BlockTables
from kvtide.errors import InputError


def inner_snapshots(tables: BlockTables, rows: Ints, ends: Ints) -> list[tuple[int, int]]:
    """Return (row, block) for each new block, short of the last, whose state a step up to `ends` has to keep."""
    footprint = tables.footprint
    if not footprint.states:
        return []
    return [
        (row, edge - 1)
        for row, end in zip(rows.tolist(), ends.tolist(), strict=True)
        for edge in {*tables.snapshot_plan(row).edges, end // footprint.block_size}
        if tables.allocated[row] < edge < footprint.blocks(end)
    ]


def snapshot_indices(batch: Batch) -> Ints:
    """Return the batch's tokens after which the state is wanted: the last that it has in each block with a page."""
    group = next((number for number, group in enumerate(batch.layout.groups) if group.state), None)
    if group is None:
        return NO_INTS
    pages = batch.tables[group, batch.rows.repeat(batch.counts), batch.positions() // batch.layout.block_size]
    return np.flatnonzero((pages != ABSENT) & (pages != np.append(pages[1:], ABSENT)))


def check_roll_back(tables: BlockTables, rows: Ints, ends: Ints) -> None:
    """Raise unless each row has the state after its first `ends` tokens."""
    for group in tables.footprint.states:
        edges, partial = np.divmod(ends, tables.footprint.block_size)
        if partial.any() or ABSENT in tables.tables[group, rows, edges - 1][edges > 0]:
            raise InputError(
                "recurrent state can roll back only to a block's edge that has a snapshot. "
                "Accept all, or close the sequence."
            )
