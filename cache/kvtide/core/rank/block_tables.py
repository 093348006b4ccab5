"""The sequences that have pages on a device: their tokens, their tables, and what they have been promised."""

from dataclasses import dataclass

import numpy as np

from kvtide.core.batch import Batch, Sampling
from kvtide.core.pages.arrays import Flags, Ints, Tokens, as_blocks, cells, joined, nonzero, total, untouched
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key, chain, link, page_keys, private_key
from kvtide.core.pages.labels import DEAD
from kvtide.core.pages.pool import ABSENT, PagePool, Shortfall
from kvtide.core.protocol.prefix import Prefix, Successors
from kvtide.core.protocol.request import Request
from kvtide.core.rank.sharing import Sharing


@dataclass(slots=True)
class Sequence:
    request: Request  # as it was admitted
    row: int
    keys: list[Key]


class BlockTables:
    """Each sequence is a row of these arrays, so that a step is a few vector operations over the batch.

    A table has pages from `first_live` up to `allocated`, and for its sinks. The page that a sequence writes to has
    no key and no other holder. A promise is room in the pool that is set aside whether or not pages fill it yet.
    """

    def __init__(self, footprint: Footprint, pool: PagePool, rows: int) -> None:
        self.footprint, self.pool = footprint, pool
        self.sharing = Sharing(footprint, pool, rows)
        self.successors = Successors(footprint.block_size, pool.total_bytes // footprint.layout.block_bytes)
        self.by_row: dict[int, Sequence] = {}
        self.length = np.zeros(rows, np.int64)
        self.computed = np.zeros(rows, np.int64)  # tokens whose KV is written and accepted
        self.allocated = np.zeros(rows, np.int64)  # blocks
        self.reserved = np.zeros(rows, np.int64)  # blocks
        self.published = np.zeros(rows, np.int64)  # blocks
        self.discarded = np.zeros(rows, np.int64)  # tokens that shifts have dropped
        self.private_from = np.zeros(rows, np.int64)  # blocks
        self.labels = np.zeros(rows, np.int64)
        self.first_live = np.zeros((len(footprint.sizes), rows), np.int64)
        self.token_ids = np.zeros((rows, 0), np.uint32)
        self.tables = np.zeros((len(footprint.sizes), rows, 0), np.int64)
        self.sampling = [Sampling()] * rows
        self.clock = 0  # the latest that a request has brought
        self._groups = range(len(footprint.sizes))
        self._reserved_bytes = 0
        self._free_rows = list(reversed(range(rows)))

    @property
    def reserved_bytes(self) -> int:
        return self._reserved_bytes - self.sharing.saved_bytes

    def open(self, request: Request, max_tokens: int) -> Sequence:
        """Give the request a row, with no pages yet. A row must be free."""
        row = self._free_rows.pop()
        self.ensure_width(max_tokens)
        self.clock = max(self.clock, request.eviction_bonus.clock)
        self.token_ids[row, : len(request.tokens)] = request.tokens
        self.length[row], self.discarded[row] = len(request.tokens), request.discarded
        self.computed[row] = self.allocated[row] = self.reserved[row] = self.published[row] = 0
        for group in self.footprint.sliding:
            self.first_live[group, row] = self.footprint.sink_blocks[group]
        self.private_from[row], self.sampling[row] = request.private_from, request.sampling
        self.labels[row] = request.label
        # A shift gives a sequence its own copy of what it shared, so it is promised all its pages from the start.
        self.sharing.open(row, exempt=request.keep is not None)
        sequence = self.by_row[row] = Sequence(request, row, list(request.keys))
        return sequence

    def set_eviction_bonus(self, sequence: Sequence, eviction_bonus: EvictionBonus) -> None:
        sequence.request, self.clock = (
            sequence.request._replace(eviction_bonus=eviction_bonus),
            max(self.clock, eviction_bonus.clock),
        )

    def ensure_width(self, tokens: int) -> None:
        if tokens > self.token_ids.shape[1]:
            # Zeros cost no memory until they are written, so copy only what is in use.
            blocks, (groups, rows, _) = self.footprint.blocks(2 * tokens), self.tables.shape
            tables = untouched((groups, rows, blocks), np.int64)
            history = untouched((rows, blocks * self.footprint.block_size), np.uint32)
            for row in self.by_row:
                tables[:, row, : self.allocated[row]] = self.tables[:, row, : self.allocated[row]]
                history[row, : self.length[row]] = self.token_ids[row, : self.length[row]]
            self.tables, self.token_ids = tables, history

    def close(self, sequence: Sequence) -> None:
        row = sequence.row
        self.trim(row, 0)
        self.reserve_row(row, 0)
        del self.by_row[row]
        self._free_rows.append(row)

    def purge(self, mask: int, bits: int) -> int:
        """Invalidate the pages and the rows whose labels have these bits. Returns the bytes that this frees at once."""
        self.labels[self.labels & mask == bits] = DEAD
        return self.pool.purge(mask, bits)

    def reserve(self, rows: Ints, blocks: Ints) -> None:
        bytes_for = self.footprint.bytes_for
        self._reserved_bytes += total(bytes_for(blocks) - bytes_for(self.reserved[rows]))
        self.reserved[rows] = blocks

    def reserve_row(self, row: int, blocks: int) -> None:
        bytes_for = self.footprint.bytes_for
        self._reserved_bytes += int(bytes_for(blocks) - bytes_for(self.reserved.item(row)))
        self.reserved[row] = blocks

    def unfilled_reservations(self) -> tuple[Ints, Ints]:
        """Each row's label, and the bytes of its promise that no page fills yet."""
        rows, footprint = np.fromiter(self.by_row, np.int64), self.footprint
        pages = np.count_nonzero(self.tables[:, rows, : self.allocated[rows].max(initial=0)], axis=2)
        return self.labels[rows], np.maximum(footprint.bytes_for(self.reserved[rows]) - footprint.sizes @ pages, 0)

    def attach(self, row: int, pages: Ints, computed: int) -> None:
        """Start a row from cached pages, [groups, blocks]. The live ones that are ABSENT are for `fill` to add."""
        blocks = self.footprint.blocks(computed)
        for group in self._groups:
            table = self.tables[group, row, :blocks]
            table[:] = pages[group, :blocks]
            if group in self.footprint.sliding:
                first = self.first_live[group, row] = self.footprint.first_live(group, np.array([computed]))[0]
                table[self.footprint.sink_blocks[group] : first] = ABSENT
            self.pool.hold(present := nonzero(table))
            self.sharing.add(row, group, present)
        self.computed[row], self.allocated[row] = computed, blocks
        self.published[row] = computed // self.footprint.block_size

    def trim(self, row: int, blocks: int) -> None:
        """Release a row's pages from this block on. Those that a look-up can find stay cached."""
        end = self.allocated.item(row)
        private = min(end, max(blocks, self.private_from.item(row)))
        if private < end:
            self._detach(row, private, end, keep=False)
        if blocks < private:
            until = self._evict_order(row, 0, end)
            for group in self._groups:
                self.pool.raise_evict_order(self.tables[group, row, :end], until)
            self._detach(row, blocks, private, keep=True)
        self.allocated[row] = min(end, blocks)

    def allocate(self, rows: Ints | int, counts: list[int], *, evict: bool) -> list[Ints] | Shortfall:
        """So many blank pages of each group: all for one row, or each for the row beside it. Takes all or none."""
        sizes = self.footprint.page_bytes
        wants = dict.fromkeys(sizes, 0)
        for group in self._groups:
            wants[sizes[group]] += counts[group]
        claimed = self.pool.claim(wants, evict=evict)
        if isinstance(claimed, Shortfall):
            return claimed
        pages = []
        for group in self._groups:
            size, count = sizes[group], counts[group]
            some, claimed[size] = claimed[size][:count], claimed[size][count:]
            self.sharing.own(rows, group, some)
            self.pool.set_labels(some, self.labels[rows])
            pages.append(some)
        return pages

    def fill(self, row: int, holes: Flags, *, evict: bool) -> Shortfall | None:
        """Put blank pages where `holes` [groups, blocks] is set."""
        pages = self.allocate(row, holes.sum(axis=1).tolist(), evict=evict)
        if isinstance(pages, Shortfall):
            return pages
        self.tables[:, row, : holes.shape[1]][holes] = joined(pages)
        return None

    def grow(self, rows: Ints, counts: Ints, *, evict: bool) -> Shortfall | None:
        """Add `counts` blocks to the ends of these rows."""
        allocated = self.allocated[rows]
        each, blocks = cells(rows, allocated, counts)
        pages = self.allocate(each, [total(counts)] * len(self._groups), evict=evict)
        if isinstance(pages, Shortfall):
            return pages
        for group in self._groups:
            self.tables[group, each, blocks] = pages[group]
        self.allocated[rows] = allocated + counts
        return None

    def append(self, rows: Ints, counts: Ints, tokens: Tokens) -> None:
        length = self.length[rows]
        self.token_ids[cells(rows, length, counts)] = tokens
        self.length[rows] = length + counts

    def advance(self, rows: Ints, computed: Ints) -> None:
        """The KV of these rows is written and accepted up to `computed`: publish full blocks, and slide windows."""
        self.computed[rows] = computed
        public = np.minimum(computed // self.footprint.block_size, self.private_from[rows])
        if np.count_nonzero(due := public > self.published[rows]):
            self._publish_up_to(rows[due], public[due])
        for group in self.footprint.sliding:
            first, was = self.footprint.first_live(group, computed), self.first_live[group, rows]
            for at in np.flatnonzero(first > was).tolist():
                row = rows[at]
                table = self.tables[group, row, was[at] : first[at]]
                self.pool.raise_evict_order(table, self._evict_order(row, int(was[at]), int(first[at])))
                self.pool.release(table[::-1].copy(), keep=bool(was[at] < self.private_from[row]))
                table[:] = ABSENT
            self.first_live[group, rows] = first

    def publish(self, group: int, rows: Ints | int, blocks: Ints | slice, keys: list[Key]) -> None:
        """Key these pages. Where the key has a page already, the row takes that one and frees its own."""
        pages = self.tables[group, rows, blocks]
        named = self.pool.publish(keys, pages)
        if np.count_nonzero(lost := named != pages):
            owners = np.broadcast_to(rows, lost.shape)
            for row in np.unique(owners[lost]).tolist():
                mine = lost & (owners == row)
                self.pool.hold(named[mine])
                self.sharing.add(row, group, named[mine])
                self.sharing.remove(row, group, pages[mine])
                self.pool.release(pages[mine])
            self.tables[group, rows, blocks] = named

    def publish_prefix(self, row: int, prefix: Prefix, chosen: Flags) -> None:
        for group, keys in enumerate(prefix.keys):
            blocks = np.flatnonzero(chosen[group])
            self.publish(group, row, blocks, [keys[block] for block in blocks.tolist()])

    def _extend_keys(self, sequence: Sequence, blocks: int) -> None:
        """Extend the sequence's keys to this many blocks."""
        keys, row, request, size = sequence.keys, sequence.row, sequence.request, self.footprint.block_size
        if len(keys) < (public := min(blocks, int(self.private_from[row]))):
            keys += chain(
                keys[-1] if keys else request.root, self.token_ids[row, len(keys) * size : public * size], size
            )
        parent, discarded = keys[-1] if keys else request.root, int(self.discarded[row])
        for tokens in self.token_ids[row, len(keys) * size : blocks * size].reshape(-1, size):
            keys.append(parent := private_key(parent, tokens, request.handle, discarded))

    def snapshot(self, sequence: Sequence) -> Request:
        """The request as it stands, with keys for all that is computed."""
        row = sequence.row
        self._extend_keys(sequence, self.computed[row] // self.footprint.block_size)
        return sequence.request._replace(
            tokens=self.token_ids[row, : self.length[row]].copy(),
            keys=list(sequence.keys),
            private_from=int(self.private_from[row]),
            computed=int(self.computed[row]),
            discarded=int(self.discarded[row]),
        )

    def batch(self, rows: Ints, starts: Ints, counts: Ints, samples: Flags, drafts: Ints) -> Batch:
        state = self.token_ids, self.sampling, self.tables, self.pool.offsets, self.discarded
        return Batch(rows, starts, counts, samples, drafts, self.footprint.layout, *state)

    def _evict_order(self, row: int, start: int, end: int) -> Ints:
        """The times that the row's stay, from now, gives these blocks."""
        request = self.by_row[row].request
        generated = request.generated + self.length.item(row) - len(request.tokens)
        return request.eviction_bonus.evict_order(self.clock, start, end, generated)

    def _detach(self, row: int, start: int, end: int, *, keep: bool) -> None:
        """Release these blocks of a row's table, and clear them."""
        table = self.tables[:, row, start:end]
        for group in self._groups:
            self.sharing.remove(row, group, nonzero(table[group]))
        # The last block first: it is of no use without those before it.
        self.pool.release(nonzero(table.T[::-1].ravel()), keep=keep)
        table.fill(ABSENT)

    def _publish_up_to(self, rows: Ints, ends: Ints) -> None:
        starts = self.published[rows]
        each, blocks = cells(rows, starts, ends - starts)
        tokens = as_blocks(self.token_ids, self.footprint.block_size)[each, blocks]
        keys: list[Key] = []
        parents: list[Key] = []
        contents: list[bytes] = []
        for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
            known = self.by_row[row].keys
            parents.append(parent := known[start - 1] if start else self.by_row[row].request.root)
            if len(known) < end:  # a prompt comes with its keys
                contents, at = contents or tokens.tolist(), len(keys) - start
                known += link(known[-1] if known else parent, contents[at + len(known) : at + end])
            keys += known[start:end]
            parents += known[start : end - 1]
        for group in self._groups:
            self.publish(group, each, blocks, page_keys(keys, group))
        self.successors.record(parents, tokens)
        self.published[rows] = ends
