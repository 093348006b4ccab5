"""The sequences that have pages on a device: their tokens, their block tables and their reservations."""

from collections import abc
from dataclasses import dataclass
from typing import cast

import numpy as np

from kvtide.core.batch import Batch, Sampling
from kvtide.core.pages.arrays import (
    Flags,
    Ints,
    Tokens,
    all_ones,
    any_true,
    as_blocks,
    joined,
    nonzero,
    spans,
    total,
    untouched,
)
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key, block_key, chain, page_keys, private_link
from kvtide.core.pages.labels import DEAD
from kvtide.core.pages.pool import ABSENT, PagePool, Shortfall
from kvtide.core.policy.snapshots import SnapshotPlan
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.request import Request
from kvtide.core.rank.sharing import Sharing
from kvtide.core.rank.successors import Successors


@dataclass(slots=True)
class Sequence:
    request: Request  # as it was admitted
    row: int
    keys: list[Key]  # of its first blocks, as far as they have been hashed
    hit_blocks: int = 0  # that it found cached, unless they were its own from before a suspension

    def parent_key(self, block: int) -> Key:
        return self.keys[block - 1] if block else self.request.root


class BlockTables:
    """Each sequence is a row of these arrays, so that a step is a few vector operations over the batch.

    A table has pages from `first_live` up to `allocated`, and for its sinks. The page that a sequence writes to has
    no key and no other reference. A reservation is room in the pool that is set aside, whether or not pages fill it
    yet. Anyone may read the arrays, and only this class writes them.

    A state group's page holds the state after the last computed token of its block, and most blocks never get one.
    Between steps a row has two at most: the one that it writes to, and that of its last full block, in case it ends.
    """

    def __init__(self, footprint: Footprint, pool: PagePool, rows: int) -> None:
        self.footprint = footprint
        self.pool = pool
        self.sharing = Sharing(footprint, pool, rows)
        self.successors = Successors(footprint.block_size, pool.total_bytes // footprint.layout.block_bytes)
        self.by_row: dict[int, Sequence] = {}
        self.length = np.zeros(rows, np.int64)  # tokens
        self.computed = np.zeros(rows, np.int64)  # tokens whose KV is written and accepted
        self.allocated = np.zeros(rows, np.int64)  # blocks
        self.reserved = np.zeros(rows, np.int64)  # blocks
        self.published = np.zeros(rows, np.int64)  # blocks whose pages have keys
        self.discarded = np.zeros(rows, np.int64)  # tokens that shifts have dropped
        self.private_from = np.zeros(rows, np.int64)  # the first block that other requests must not reuse
        self.labels = np.zeros(rows, np.int64)
        self.sequence_ids = np.zeros(rows, np.int64)  # counts the sequences that the row has had
        self.table_edits = np.zeros(rows, np.int64)  # counts the times that it has given up a duplicate page
        self.first_live = np.zeros((len(footprint.sizes), rows), np.int64)  # [groups, rows] see Footprint
        self.token_ids = np.zeros((rows, 0), np.uint32)
        self.tables = np.zeros((len(footprint.sizes), rows, 0), np.int64)  # [groups, rows, blocks] page ids
        self.sampling = [Sampling()] * rows
        self.clock = 0  # the LRU clock: the highest `EvictionBonus.clock` so far
        self._groups = range(len(footprint.sizes))
        self._reserved_bytes = 0
        self._free_rows = list(reversed(range(rows)))

    @property
    def reserved_bytes(self) -> int:
        return self._reserved_bytes - self.sharing.saved_bytes

    def open(self, request: Request, max_tokens: int) -> Sequence:
        """Give the request a row, with no pages yet. A row must be free."""
        row = self._free_rows.pop()
        self.sequence_ids[row] += 1
        if max_tokens > self.token_ids.shape[1]:
            self.ensure_width(max_tokens)
        self.clock = max(self.clock, request.eviction_bonus.clock)
        length = self.length[row] = len(request.tokens)
        self.token_ids[row, :length] = request.tokens
        self.discarded[row] = request.discarded
        self.computed[row] = self.published[row] = 0
        for group in self.footprint.sliding:
            self.first_live[group, row] = self.footprint.sink_blocks[group]
        self.private_from[row] = request.private_from
        self.sampling[row] = request.sampling
        self.labels[row] = request.label
        # A shift gives a sequence its own copy of what it shared, so it reserves all its pages from the start.
        self.sharing.open(row, exempt=request.keep is not None)
        sequence = self.by_row[row] = Sequence(request, row, list(request.keys))
        return sequence

    def close(self, sequence: Sequence) -> None:
        """Release a sequence's pages, its reservation and its row."""
        row = sequence.row
        self._trim(row, 0)
        self.reserve_row(row, 0)
        self.sharing.uncounted.discard(row)
        del self.by_row[row]
        self._free_rows.append(row)

    def set_eviction_bonus(self, sequence: Sequence, eviction_bonus: EvictionBonus) -> None:
        sequence.request = sequence.request._replace(eviction_bonus=eviction_bonus)
        self.clock = max(self.clock, eviction_bonus.clock)

    def snapshot_plan(self, row: int) -> SnapshotPlan:
        sequence = self.by_row[row]
        request = sequence.request
        prompt_tokens = len(request.tokens) - request.generated if self.private_from.item(row) else 0
        known_blocks = request.eviction_bonus.known_blocks
        return SnapshotPlan.of(self.footprint.block_size, prompt_tokens, sequence.hit_blocks, known_blocks)

    def ensure_width(self, tokens: int) -> None:
        """Widen the arrays, if need be, so that a row can have this many tokens."""
        if tokens > self.token_ids.shape[1]:
            # Zeros cost no memory until they are written, so copy only what is in use.
            blocks = self.footprint.blocks(2 * tokens)
            tables = untouched((*self.first_live.shape, blocks), np.int64)
            token_ids = untouched((len(self.length), blocks * self.footprint.block_size), np.uint32)
            for row in self.by_row:
                tables[:, row, : self.allocated[row]] = self.tables[:, row, : self.allocated[row]]
                token_ids[row, : self.length[row]] = self.token_ids[row, : self.length[row]]
            self.tables = tables
            self.token_ids = token_ids

    def purge(self, mask: int, bits: int) -> int:
        """Invalidate the pages and the rows whose labels have these bits. Returns the bytes that this frees at once."""
        self.labels[self.labels & mask == bits] = DEAD
        return self.pool.purge(mask, bits)

    def reserve(self, rows: Ints, blocks: Ints) -> None:
        """Set these rows' reservations. The caller has checked that they fit."""
        bytes_for = self.footprint.bytes_for
        self._reserved_bytes += total(bytes_for(blocks) - bytes_for(self.reserved[rows]))
        self.reserved[rows] = blocks

    def reserve_row(self, row: int, blocks: int) -> None:
        if (before := self.reserved.item(row)) != blocks:
            bytes_for = self.footprint.bytes_for
            self._reserved_bytes += int(bytes_for(blocks) - bytes_for(before))
            self.reserved[row] = blocks

    def unfilled_reservations(self) -> tuple[Ints, Ints]:
        """Return each row's label, and the bytes of its reservation that no page fills yet."""
        rows = np.fromiter(self.by_row, np.int64)
        pages = np.count_nonzero(self.tables[:, rows, : self.allocated[rows].max(initial=0)], axis=2)
        unfilled = self.footprint.bytes_for(self.reserved[rows]) - self.footprint.sizes @ pages
        return self.labels[rows], np.maximum(unfilled, 0)

    def attach(self, row: int, pages: Ints, computed: int) -> None:
        """Start a row that has just been opened from cached pages, [groups, blocks]. `fill` replaces ABSENT ones."""
        footprint = self.footprint
        blocks = footprint.blocks(computed)
        table = self.tables[:, row, :blocks]
        table[...] = pages[:, :blocks]
        for group in footprint.sliding:
            first = self.first_live[group, row] = footprint.first_live(group, computed)
            table[group, footprint.sink_blocks[group] : first] = ABSENT
        self.computed[row] = computed
        self.allocated[row] = blocks
        self.published[row] = computed // footprint.block_size
        if self.pool.hold(nonzero(table.ravel())):
            self.sharing.count_all(self.tables, self.allocated)
        if computed != (sequence := self.by_row[row]).request.computed:
            sequence.hit_blocks = blocks

    def preview_sharing(self, pages: Ints) -> tuple[int, Ints] | None:
        """Return `Sharing.preview` of these pages, [groups, blocks], or None if nobody holds any of them."""
        if not any_true(self.pool.ref_counts[pages]):
            return None
        self.sharing.count_all(self.tables, self.allocated)
        return self.sharing.preview(pages)

    def allocate(self, row: int, counts: list[int], *, evict: bool) -> list[Ints] | Shortfall:
        """Claim `counts[group]` pages of each group for a row, all or none."""
        return self._allocate([row] * len(counts), counts, evict=evict)

    def _allocate(self, owners: abc.Sequence[Ints | int], counts: list[int], *, evict: bool) -> list[Ints] | Shortfall:
        """Like `allocate`. `owners[group]` is one row for all of the group's pages, or a row for each."""
        sizes = self.footprint.page_bytes
        wants = dict.fromkeys(sizes, 0)
        for group in self._groups:
            wants[sizes[group]] += counts[group]
        claimed = self.pool.claim(wants, evict=evict)
        if isinstance(claimed, Shortfall):
            return claimed
        pages = []
        for group, size in enumerate(sizes):
            some = claimed[size][: counts[group]]
            claimed[size] = claimed[size][counts[group] :]
            self.sharing.add_new(owners[group], group, some)
            self.pool.set_labels(some, self.labels[owners[group]])
            pages.append(some)
        return pages

    def fill(self, row: int, holes: Flags, *, evict: bool) -> Shortfall | None:
        """Put new pages in a row's table where `holes`, [groups, blocks], is set."""
        pages = self.allocate(row, holes.sum(axis=1).tolist(), evict=evict)
        if isinstance(pages, Shortfall):
            return pages
        self.tables[:, row, : holes.shape[1]][holes] = joined(pages)
        return None

    def grow(
        self, rows: Ints, counts: Ints, *, evict: bool, snapshots: abc.Sequence[tuple[int, int]] = ()
    ) -> Shortfall | None:
        """Add `counts` blocks to the ends of these rows.

        A state group gets pages only for each row's last new block, and for the `snapshots`, which are (row, block).
        """
        if len(rows) == 1 and self.footprint.is_plain:
            return self.grow_row(rows.item(), counts.item(), evict=evict)
        allocated = self.allocated[rows]
        cells = [_cells(rows, allocated, counts)] * len(self._groups)
        wanted = [total(counts)] * len(self._groups)
        for group in self.footprint.states:
            lasts = np.stack([rows, allocated + counts - 1], axis=1)[counts > 0]
            each, blocks = np.vstack([lasts, *snapshots]).T
            cells[group] = each, blocks
            wanted[group] = len(blocks)
        pages = self._allocate([owners for owners, _ in cells], wanted, evict=evict)
        if isinstance(pages, Shortfall):
            return pages
        for group in self._groups:
            self.tables[group][cells[group]] = pages[group]
        self.allocated[rows] = allocated + counts
        return None

    def grow_row(self, row: int, count: int, *, evict: bool) -> Shortfall | None:
        """The same as `grow` for one row, in plain ints where the layout allows it, which is several times faster."""
        if not self.footprint.is_plain:
            return self.grow(np.array([row]), np.array([count]), evict=evict)
        pages = self.pool.claim_size(self.footprint.lasting_bytes, count, evict=evict)
        if isinstance(pages, Shortfall):
            return pages
        self.pool.set_labels(pages, self.labels.item(row))
        if row not in self.sharing.uncounted:
            self.sharing.add_new(row, 0, pages)
        start = self.allocated.item(row)
        end = self.allocated[row] = start + count
        self.tables[0, row, start:end] = pages
        return None

    def append(self, rows: Ints, counts: Ints, tokens: Tokens) -> None:
        """Add `counts` of the tokens to the end of each of these rows."""
        length = self.length[rows]
        self.token_ids[_cells(rows, length, counts)] = tokens
        self.length[rows] = length + counts

    def advance(self, rows: Ints, computed: Ints) -> None:
        """Record that these rows' KV is accepted up to `computed`: publish their full blocks, and slide windows."""
        if len(rows) == 1:
            self.advance_row(rows.item(), computed.item())
            return
        self.computed[rows] = computed
        full = np.minimum(computed // self.footprint.block_size, self.private_from[rows])
        published = self.published[rows]
        if len(due := (full > published).nonzero()[0]):
            self._publish_rows(rows[due], published[due], full[due])
        for group in self.footprint.windows:
            first = self.footprint.first_live(group, computed)
            for at in np.flatnonzero(first > self.first_live[group, rows]).tolist():
                self._slide(group, rows.item(at), first.item(at))
        self.release_states(rows, computed)

    def advance_row(self, row: int, computed: int) -> None:
        """The same as `advance` for one row, in plain ints, which is several times faster."""
        size = self.footprint.block_size
        self.computed[row] = computed
        start = self.published.item(row)
        end = min(computed // size, self.private_from.item(row))
        if start < end:
            sequence = self.by_row[row]
            if len(sequence.keys) < end:
                self._extend_keys(sequence, end)
            keys = sequence.keys[start:end]
            for group in self.footprint.attention:
                self._publish(group, row, slice(start, end), page_keys(keys, group))
            if self.footprint.states:
                self._publish_states(row, start, end)
            tokens = as_blocks(self.token_ids[row, start * size : end * size], size)
            self.successors.record([sequence.parent_key(start), *keys[:-1]], tokens)
            self.published[row] = end
        for group in self.footprint.windows:
            self._slide(group, row, self.footprint.first_live(group, computed))
        for group in self.footprint.states:
            self._release_states(group, row, computed // size - 1)

    def release_states(self, rows: Ints, computed: Ints) -> None:
        """Release these rows' states from before the last full block of `computed` tokens."""
        for group in self.footprint.states:
            first = computed // self.footprint.block_size - 1
            for at in np.flatnonzero(first > self.first_live[group, rows]).tolist():
                self._release_states(group, rows.item(at), first.item(at))

    def truncate(self, sequence: Sequence, end: int) -> None:
        """Cut a sequence off within the step that is being committed, as when draft tokens are rejected."""
        self._trim(sequence.row, self.footprint.blocks(end))
        del sequence.keys[end // self.footprint.block_size :]
        self.length[sequence.row] = end

    def remove_tokens(self, sequence: Sequence, start: int, end: int, table: Ints, *, edited: bool) -> None:
        """Remove computed tokens from a row, and switch to `table`, [groups, blocks], from the block of `start` on.

        The pages of `table` are the row's own already. With `edited`, the KV from there on is not for reuse.
        """
        row = sequence.row
        first = start // self.footprint.block_size
        removed = end - start
        old = self.tables[:, row, first : self.allocated[row]]
        old[np.isin(old, table)] = ABSENT
        self._trim(row, first)
        self.tables[:, row, first : table.shape[1]] = table[:, first:]
        self.allocated[row] = table.shape[1]
        self.computed[row] -= removed
        self.published[row] = min(self.published[row], first)
        for group in self.footprint.sliding:
            self.first_live[group, row] = self.footprint.first_live(group, self.computed.item(row))
        del sequence.keys[first:]
        if edited:
            self.private_from[row] = min(self.private_from[row], first)
            self.discarded[row] += removed
        length = self.length[row] = self.length[row] - removed
        self.token_ids[row, start:length] = self.token_ids[row, end : length + removed]

    def publish_prefix(self, row: int, prefix: Prefix, chosen: Flags) -> None:
        """Give a row's pages the prefix's keys where `chosen`, [groups, blocks], is set."""
        for group, keys in enumerate(prefix.keys):
            blocks = np.flatnonzero(chosen[group])
            self._publish(group, row, blocks, [keys[block] for block in blocks.tolist()])

    def snapshot(self, sequence: Sequence) -> Request:
        """Return the request as it stands, with keys for all that is computed."""
        row = sequence.row
        self._extend_keys(sequence, self.computed.item(row) // self.footprint.block_size)
        return sequence.request._replace(
            tokens=self.token_ids[row, : self.length[row]].copy(),
            keys=list(sequence.keys),
            private_from=self.private_from.item(row),
            computed=self.computed.item(row),
            discarded=self.discarded.item(row),
        )

    def batch(self, rows: Ints, starts: Ints, counts: Ints, samples: Flags, drafts: Ints) -> Batch:
        state = self.token_ids, self.sampling, self.tables, self.pool.offsets, self.discarded
        changes = self.length, self.sequence_ids, self.table_edits
        return Batch(rows, starts, counts, samples, drafts, self.footprint.layout, *state, *changes)

    def _extend_keys(self, sequence: Sequence, blocks: int) -> None:
        """Hash the sequence's tokens until it has keys for this many blocks."""
        keys = sequence.keys
        row = sequence.row
        size = self.footprint.block_size
        if len(keys) < (public := min(blocks, self.private_from.item(row))):
            keys += chain(sequence.parent_key(len(keys)), self.token_ids[row, len(keys) * size : public * size], size)
        if len(keys) < blocks:
            rest = as_blocks(self.token_ids[row, len(keys) * size : blocks * size], size).tolist()
            parent = sequence.parent_key(len(keys))
            keys += private_link(parent, rest, sequence.request.handle, self.discarded.item(row))

    def _publish_rows(self, rows: Ints, starts: Ints, ends: Ints) -> None:
        """Publish blocks `start .. end` of each row, with one gather of their tokens and one call for each group."""
        each, blocks = _cells(rows, starts, ends - starts)
        tokens = as_blocks(self.token_ids, self.footprint.block_size)[each, blocks]
        keys: list[Key] = []
        parents: list[Key] = []
        for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
            sequence = self.by_row[row]
            parents.append(sequence.parent_key(start))
            if len(sequence.keys) == start == end - 1:  # decoding has filled one block
                sequence.keys.append(block_key(parents[-1], cast(bytes, tokens.item(len(keys)))))
                keys.append(sequence.keys[-1])
            else:
                self._extend_keys(sequence, end)
                keys += sequence.keys[start:end]
                parents += sequence.keys[start : end - 1]
        for group in self.footprint.attention:
            self._publish(group, each, blocks, page_keys(keys, group))
        if self.footprint.states:
            for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
                self._publish_states(row, start, end)
        self.successors.record(parents, tokens)
        self.published[rows] = ends

    def _publish_states(self, row: int, start: int, end: int) -> None:
        for group in self.footprint.states:
            blocks = start + np.flatnonzero(self.tables[group, row, start:end])
            keys = [self.by_row[row].keys[block] for block in blocks.tolist()]
            self._publish(group, row, blocks, page_keys(keys, group))

    def _publish(self, group: int, rows: Ints | int, blocks: Ints | slice, keys: list[Key]) -> None:
        """Give these pages their keys. Where a key has a page already, the row takes that one and frees its own."""
        pages = self.tables[group, rows, blocks]
        winners = self.pool.publish(keys, pages, consecutive=self.footprint.is_plain and isinstance(blocks, slice))
        if winners is pages:
            return
        self.sharing.count_all(self.tables, self.allocated)
        duplicates = winners != pages
        owners = np.broadcast_to(rows, duplicates.shape)
        for row in np.unique(owners[duplicates]).tolist():
            mine = duplicates & (owners == row)
            self.pool.hold(winners[mine])
            self.sharing.add(row, group, winners[mine])
            self.sharing.remove(row, group, pages[mine])
            self.pool.release(pages[mine])
            self.table_edits[row] += 1
        self.tables[group, rows, blocks] = winners

    def _slide(self, group: int, row: int, first: int) -> None:
        """Move the start of a row's window to block `first`, and release the pages that have left it."""
        if (was := self.first_live.item(group, row)) < first:
            table = self.tables[group, row, was:first]
            self.pool.raise_evict_order(table, self._evict_order(row, was, first))
            self.pool.release(table[::-1].copy(), keep=was < self.private_from.item(row))
            table.fill(ABSENT)
            self.first_live[group, row] = first

    def _release_states(self, group: int, row: int, first: int) -> None:
        """Release a row's states before block `first`. Only those of its snapshot plan stay cached."""
        if (was := self.first_live.item(group, row)) < first:
            plan = self.snapshot_plan(row)
            for block in (was + np.flatnonzero(self.tables[group, row, was:first])).tolist():
                page = self.tables[group, row, block : block + 1]
                if keep := block + 1 in plan.edges:
                    self._order_states(group, row, [block], self.by_row[row].request.left)
                self.pool.release(page, keep=keep)
                page.fill(ABSENT)
            self.first_live[group, row] = first

    def _order_states(self, group: int, row: int, blocks: list[int], new_tokens: int) -> None:
        """Set the eviction order of these states, for a row that generates `new_tokens` since it was opened."""
        request = self.by_row[row].request
        plan = self.snapshot_plan(row)
        generated = request.generated + new_tokens
        order = [plan.evict_order(block + 1, request.eviction_bonus, self.clock, generated) for block in blocks]
        self.pool.raise_evict_order(self.tables[group, row, blocks], np.array(order, np.int64))

    def _trim(self, row: int, blocks: int) -> None:
        """Release a row's pages from this block on. Those that other requests may reuse stay cached."""
        end = self.allocated.item(row)
        private = min(end, max(blocks, self.private_from.item(row)))
        if private < end:
            self._release(row, private, end, keep=False)
        if blocks < private:
            order = self._evict_order(row, 0, end)
            for group in self.footprint.attention:
                self.pool.raise_evict_order(self.tables[group, row, :end], order)
            for group in self.footprint.states:
                held = np.flatnonzero(self.tables[group, row, :end]).tolist()
                self._order_states(group, row, held, self.length.item(row) - len(self.by_row[row].request.tokens))
            self._release(row, blocks, private, keep=True)
        self.allocated[row] = min(end, blocks)

    def _release(self, row: int, start: int, end: int, *, keep: bool) -> None:
        table = self.tables[:, row, start:end]
        if row not in self.sharing.uncounted:
            for group in self._groups:
                self.sharing.remove(row, group, table[group])
        # The last block first: it is of no use without those before it.
        self.pool.release(nonzero(table[:, ::-1].ravel("F")), keep=keep)
        table.fill(ABSENT)

    def _evict_order(self, row: int, start: int, end: int) -> Ints:
        request = self.by_row[row].request
        generated = request.generated + self.length.item(row) - len(request.tokens)
        if self.footprint.states and end == self.allocated[row]:
            return self.snapshot_plan(row).block_order(end, request.eviction_bonus, self.clock, generated)[start:]
        return request.eviction_bonus.evict_order(self.clock, start, end, generated)


def _cells(rows: Ints, starts: Ints, counts: Ints) -> tuple[int, slice] | tuple[Ints, Ints]:
    """Return an index for `counts` columns of each row, from `starts`. One row, or one column each, is far cheaper."""
    if len(rows) == 1:
        return rows.item(), slice(starts.item(), starts.item() + counts.item())
    if all_ones(counts):
        return rows, starts
    return rows.repeat(counts), spans(starts, counts)
