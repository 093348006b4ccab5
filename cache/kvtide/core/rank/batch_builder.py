"""One step of a rank: who runs, on how many tokens, and what comes of it."""

import numpy as np

from kvtide.core.batch import Batch, Sampled
from kvtide.core.config import OFFLOAD_STEPS, RankConfig
from kvtide.core.pages.arrays import NO_INTS, Flags, Ints, all_ones, spans, total
from kvtide.core.policy.peak import safe_to_grow
from kvtide.core.protocol.rank import Output
from kvtide.core.rank.active import ActiveSequences
from kvtide.core.rank.block_tables import BlockTables
from kvtide.core.rank.offload import Offloader


class BatchBuilder:
    """A sequence grows in two stages: its promise, which never exceeds the pool, and then its pages.

    So pages that were promised can always be found, in cached pages or those of suspended sequences. A sequence that
    cannot have one or the other yet sits the step out. Pages are handed out for a round of steps at once, so that
    most steps have nothing to decide.
    """

    def __init__(
        self, config: RankConfig, sequences: BlockTables, active: ActiveSequences, offloader: Offloader
    ) -> None:
        self._config, self._sequences, self._active, self._offloader = config, sequences, active, offloader
        self._footprint = config.footprint

    def decode_fast_path(self, rows: Ints) -> Batch | None:
        """The next step of these rows, if all are decoding and have their pages."""
        sequences = self._sequences
        starts, length = sequences.computed[rows], sequences.length[rows]
        if not all_ones(counts := length - starts):
            return None
        ends = self._with_drafts(rows, length, length)
        if np.count_nonzero(ends > sequences.allocated[rows] * self._footprint.block_size):
            return None
        return sequences.batch(rows, starts, counts, counts > 0, ends - length)

    def plan(self, rows: Ints, other_bytes: int) -> Batch | None:
        """Give these rows the pages for their next step. `other_bytes` are wanted now for other ends."""
        if not len(rows):
            self._offloader.make_room(other_bytes, other_bytes)
            return None
        config, sequences, footprint = self._config, self._sequences, self._footprint
        starts, length = sequences.computed[rows], sequences.length[rows]
        ends, final, allocated = self._ends(rows, starts, length), self._active.final[rows], sequences.allocated[rows]
        go: Flags = ends > starts

        block_bytes, evicts = config.layout.block_bytes, self._offloader.evicts
        room = sequences.pool.room_bytes(evict=evicts)
        blocks = footprint.blocks(np.minimum(ends + config.round_tokens, final))
        growth = np.maximum(blocks - allocated, 0) * go
        now_bytes = total(growth) * block_bytes
        if now_bytes + other_bytes > room or not self._reserve(rows[go], blocks[go], whole=True).all():
            blocks = footprint.blocks(ends)
            go[go] = self._reserve(rows[go], blocks[go], whole=False)
            growth = np.maximum(blocks - allocated, 0) * go
            now_bytes = total(growth) * block_bytes

        soon_bytes = now_bytes
        if not evicts:
            # What the next round will take, so that it finds its pages free.
            ahead = (
                np.minimum(ends + OFFLOAD_STEPS * (ends - starts), length)
                + config.lookahead_tokens
                + config.round_tokens
            )
            soon_bytes = total(np.maximum(footprint.blocks(np.minimum(ahead, final)) - allocated, growth)) * block_bytes
        self._offloader.make_room(now_bytes + other_bytes, soon_bytes + other_bytes)
        if now_bytes:
            room = sequences.pool.room_bytes(evict=evicts)
            growing = growth > 0
            served = growing if now_bytes <= room else growing & (growth.cumsum() <= room // block_bytes)
            if sequences.grow(rows[served], growth[served], evict=evicts):
                go &= ~growing  # a copy in flight keeps a slab from being cleared
            elif served is not growing:
                go &= served | ~growing

        if (count := np.count_nonzero(go)) < len(rows):
            rows, starts, length, ends = rows[go], starts[go], length[go], ends[go]
        if not count:
            return None
        known = np.minimum(ends, length)
        return sequences.batch(rows, starts, known - starts, known == length, ends - known)

    def commit(self, batch: Batch, sampled: Sampled) -> tuple[Output, Ints, Flags]:
        """Take in a step's tokens. Returns them, the rows that have finished, and which of those met a stop token."""
        active, rows = self._active, batch.rows
        counts, tokens = sampled
        stopped = np.zeros(len(rows), np.bool_)
        if active.stop_width:
            each = rows if all_ones(counts) else rows.repeat(counts)
            matches = active.stops.T[: active.stop_width].take(each, axis=1) == tokens
            if np.count_nonzero(matches):
                # Drafts that were accepted after a stop token are dropped.
                owners, hits = np.arange(len(rows)).repeat(counts), matches.nonzero()[1]
                firsts, counts = counts.cumsum() - counts, counts.copy()
                np.minimum.at(counts, owners[hits], hits - firsts[owners[hits]] + 1)
                tokens, stopped[owners[hits]] = tokens[spans(firsts, counts)], True
        self._sequences.append(rows, counts, tokens)
        computed = batch.starts + batch.counts
        self._sequences.advance(rows, computed if all_ones(counts) else computed + np.maximum(counts - 1, 0))
        left = active.left[rows] = active.left[rows] - counts
        output, over = Output(active.handle[rows], counts, tokens), stopped | (left == 0)
        return (output, rows[over], stopped[over]) if np.count_nonzero(over) else (output, NO_INTS, over[:0])

    def _ends(self, rows: Ints, starts: Ints, length: Ints) -> Ints:
        """How far each row would write in this step, drafts included."""
        config, ends = self._config, length
        if prefills := np.count_nonzero(prefill := length - starts > 1):
            backlog = (length - starts) * prefill
            allowed = np.maximum(config.max_prefill_tokens - (backlog.cumsum() - backlog), 0)
            ends = np.minimum(np.where(prefill, np.minimum(length, starts + allowed), length), self._active.final[rows])
        ends = self._with_drafts(rows, ends, length)
        if prefills and self._footprint.sliding:
            ends = np.minimum(ends, self._reach(rows, int(prefills)) * config.layout.block_size)
        return ends

    def _reach(self, rows: Ints, prefills: int) -> Ints:
        """The blocks up to which each row may write. A window is promised only the pages that it spans.

        A longer chunk borrows the rest for this one step: from room that is promised to nobody, and from what the row
        itself has been promised for the part of its prompt that comes after the chunk.
        """
        sequences, footprint, block_bytes = self._sequences, self._footprint, self._config.layout.block_bytes
        spanned = [
            sequences.first_live[group, rows] + (footprint.max_pages[group] - footprint.sink_blocks[group])
            for group in footprint.sliding
        ]
        spare = self._config.capacity_bytes - sequences.reserved_bytes - len(rows) * block_bytes
        blocks: Ints = np.minimum.reduce(spanned) + max(0, spare) // (footprint.sliding_bytes * prefills)
        later: Ints = np.maximum(sequences.reserved[rows] - blocks, 0)
        return blocks + later * footprint.lasting_bytes // block_bytes

    def _with_drafts(self, rows: Ints, ends: Ints, length: Ints) -> Ints:
        if not self._config.draft_tokens:
            return ends
        drafts = np.minimum(self._active.left[rows] - 1, self._config.draft_tokens)
        drafted: Ints = ends + drafts * (ends == length)
        return np.minimum(drafted, self._active.final[rows])

    def _reserve(self, rows: Ints, blocks: Ints, *, whole: bool) -> Flags:
        """Raise the promises of the rows that the policy allows, or with `whole` of all or none. Returns who may go."""
        sequences, bytes_for = self._sequences, self._footprint.bytes_for
        reserved = sequences.reserved[rows]
        blocks = np.maximum(blocks, reserved)
        wanted = bytes_for(blocks) - bytes_for(reserved)
        if not np.count_nonzero(wanted):  # as for a prompt, which is promised whole when it is admitted
            sequences.reserve(rows, blocks)  # a window's bytes stop growing before its blocks do
            return np.ones(len(rows), np.bool_)
        room = self._config.capacity_bytes - sequences.reserved_bytes
        allowed: Flags = (wanted.cumsum() <= room) | (wanted == 0)
        if self._config.policy == "guaranteed_no_evict":
            everyone, by_row = self._active.admitted, np.zeros_like(sequences.reserved)
            owned = bytes_for(sequences.reserved[everyone])
            needs = bytes_for(self._footprint.blocks(self._active.final[everyone])) - owned
            if needs.max(initial=0) + wanted.sum() > room:
                by_row[rows] = wanted
                by_row[everyone] = safe_to_grow(
                    by_row[everyone], needs, owned - sequences.sharing.by_row[everyone], room
                )
                allowed = by_row[rows] > 0
        if not whole or allowed.all():
            sequences.reserve(rows[allowed], blocks[allowed])
        return allowed
