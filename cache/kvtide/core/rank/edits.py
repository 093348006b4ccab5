"""Sequence edits. None of them changes a page that anyone else holds."""

import numpy as np

from kvtide.core.pages.arrays import Flags, Ints
from kvtide.core.pages.footprint import in_view, visible
from kvtide.core.pages.keys import chain, page_keys
from kvtide.core.pages.pool import ABSENT, Moved, Shortfall, Spliced
from kvtide.core.rank.block_tables import BlockTables, Sequence
from kvtide.errors import InputError
from kvtide.layout.groups import Group


def fork(tables: BlockTables, parent: Sequence, handle: int, *, evict: bool) -> Sequence | Shortfall:
    """Return a new sequence that shares the parent's full blocks, and has a copy of its last, partial one."""
    request = tables.snapshot(parent)._replace(handle=handle)
    child = tables.open(request, len(request.tokens))
    table = tables.tables[:, parent.row, : tables.allocated[parent.row]].copy()
    full, partial = divmod(request.computed, tables.footprint.block_size)
    sources = table[:, full].copy() if partial else None
    table[:, full:] = ABSENT
    tables.attach(child.row, table, request.computed)
    if sources is not None:
        holes = np.zeros((len(table), full + 1), np.bool_)
        holes[:, full] = sources != ABSENT
        if shortfall := tables.fill(child.row, holes, evict=evict):
            tables.close(child)
            return shortfall
        _copy_pages(tables, sources, tables.tables[:, child.row, full])
    return child


def reuse_part_of_block(tables: BlockTables, sequence: Sequence, *, evict: bool) -> None:
    """Extend a prefix hit by copying a cached block that starts with the same tokens."""
    row = sequence.row
    footprint = tables.footprint
    computed = tables.computed.item(row)
    most = tables.length.item(row) - computed - 1
    if most < 1 or computed % footprint.block_size or footprint.states:
        return
    block = computed // footprint.block_size
    if block >= tables.private_from.item(row):
        return
    parent = sequence.parent_key(block)
    guess = tables.successors.guess(parent, tables.token_ids.item(row, computed))
    if guess is None or not (most := min(most, footprint.block_size - 1)):
        return
    pool = tables.pool
    mine = tables.token_ids[row, computed : computed + most]
    gained = int(np.append(mine == guess[:most], False).argmin())
    key = chain(parent, guess, footprint.block_size)
    sources = pool.find([page_keys(key, group)[0] for group in range(len(footprint.sizes))])
    if ABSENT in sources:
        return
    pool.hold(sources)
    shortfall = tables.grow_row(row, 1, evict=evict)
    if not shortfall:
        _copy_pages(tables, sources, tables.tables[:, row, block])
        tables.advance_row(row, computed + gained)
    pool.release(sources)


def cut(tables: BlockTables, sequence: Sequence, start: int, end: int, shift: int, *, evict: bool) -> Shortfall | None:
    """Remove the computed tokens `start .. end`, and close the hole: later ones move down, with K rotated by `shift`.

    Cutting off the last tokens is a plain roll-back. After any other cut, the KV from `start` on is not what the
    remaining tokens would give, so it gets private keys. Pages that only it holds are rewritten in place.
    """
    row = sequence.row
    pool = tables.pool
    footprint = tables.footprint
    size = footprint.block_size
    removed = end - start
    computed = int(tables.computed[row]) - removed
    old = tables.tables[:, row, : tables.allocated[row]].copy()
    moving = [_tokens_to_move(group, start, removed, computed) for group in footprint.layout.groups]

    # Each new block takes over the page where its first token lies now, so tokens only ever move down within a page.
    first = start // size
    rewritten: Flags = footprint.live(computed)
    rewritten[:, :first] = False
    origins = np.tile(np.arange(footprint.blocks(computed)) + removed // size, (len(old), 1))
    split = np.zeros(len(old), np.bool_)  # whether the first block keeps tokens from before the cut
    if start % size:
        split = rewritten[:, first] & (old[:, first] != ABSENT)
        origins[split, first] = first
    pages = np.take_along_axis(old, origins, axis=1)
    inherited = rewritten & (pool.ref_counts[pages] == 1)
    fresh = tables.allocate(row, (rewritten & ~inherited).sum(axis=1).tolist(), evict=evict)
    if isinstance(fresh, Shortfall):
        return fresh
    new = np.where(inherited, pages, ABSENT)
    new[rewritten & ~inherited] = np.concatenate(fresh)
    pool.unpublish(new[inherited])

    if split.any():
        _copy_pages(tables, np.where(split & ~inherited[:, first], old[:, first], ABSENT), new[:, first])
    for group, targets in enumerate(moving):
        if len(targets):
            source, target = (
                ((pool.offsets[table[group]] // footprint.page_bytes[group])[at // size], at % size)
                for table, at in ((old, targets + removed), (new, targets))
            )
            pool.add_effect(Spliced(group, source, target, shift))

    edited = start < computed or (not shift and end < tables.length.item(row))
    tables.remove_tokens(sequence, start, end, new, edited=edited)
    return None


def _tokens_to_move(group: Group, start: int, removed: int, computed: int) -> Ints:
    """Return the new positions of the tokens that move and that the group still sees. Raises if any KV may be gone."""
    if group.kind == "state" or (group.kind == "chunked" and start < computed):
        raise InputError(f"cannot remove tokens from a model with {group.kind} layers. Open a new sequence instead.")
    if group.window is None:
        return np.arange(start, computed)
    positions = in_view(group, computed, computed)
    sources = positions + removed * (positions >= start)
    # A token that is out of view may still have its page, but an earlier cut did not move its KV there.
    if len(gone := sources[~visible(group, sources, computed + removed)]):
        raise InputError(
            f"this edit would bring token {gone[0]:,} back into view, and it has left the window of "
            f"{group.window:,}. Remove only tokens that have left it too, or open a new sequence."
        )
    return positions[positions >= start]


def _copy_pages(tables: BlockTables, sources: Ints, targets: Ints) -> None:
    """Copy one page of each group, except where the source is ABSENT."""
    offsets = tables.pool.offsets
    for group in np.flatnonzero(sources != ABSENT).tolist():
        pair = offsets[sources[group : group + 1]], offsets[targets[group : group + 1]]
        tables.pool.add_effect(Moved(tables.footprint.page_bytes[group], *pair))
