"""One step of a rank: which rows run, on how many tokens, and what their results change."""

import numpy as np

from kvtide.core.batch import Batch, Sampled
from kvtide.core.config import OFFLOAD_STEPS, RankConfig
from kvtide.core.pages.arrays import NO_INTS, Flags, Ints, all_ones, all_true, any_true, spans, total
from kvtide.core.policy.peak import safe_to_grow
from kvtide.core.protocol.rank import Output
from kvtide.core.rank.active import ActiveSequences
from kvtide.core.rank.cache_manager import CacheManager


def prefill_chunks(backlog: Ints, budget: int) -> Ints:
    """Share a step's prefill budget among rows that have this many tokens to prefill, and are in ticket order.

    Half of it goes first to the rows that have at most half as much left as an earlier one, the shortest first.
    """
    if total(backlog) <= budget:
        return backlog
    short = np.where(2 * backlog <= np.maximum.accumulate(backlog), backlog, 0)
    order = short.argsort(kind="stable")
    short[order] = _first_come(short[order], budget // 2)
    return short + _first_come(backlog - short, budget - total(short))


def _first_come(wanted: Ints, budget: int) -> Ints:
    given: Ints = np.minimum(wanted, np.maximum(budget - (wanted.cumsum() - wanted), 0))
    return given


def _growth(allocated: Ints, blocks: Ints, runs: Flags) -> Ints:
    """Return the blocks that each row must add, in order to have this many."""
    growth: Ints = np.maximum(blocks, allocated) - allocated
    return growth if all_true(runs) else np.where(runs, growth, 0)


class BatchBuilder:
    """A sequence grows in two stages: first its reservation, which never exceeds the pool, and then its pages.

    So reserved pages can always be found, among the cached pages or those of suspended sequences. A sequence that
    cannot have either yet skips the step. Pages are allocated several steps ahead, so most steps decide nothing.
    """

    def __init__(self, config: RankConfig, cache: CacheManager, active: ActiveSequences) -> None:
        self.next_step = 0  # the number of the next batch
        self._config = config
        self._footprint = config.footprint
        self._tables = cache.tables
        self._offloader = cache.offloader
        self._active = active
        self._block_size = np.array(config.layout.block_size)  # numpy is slower with a Python int
        self._lookahead_blocks = self._footprint.blocks(config.lookahead_tokens + config.preallocated_tokens)

    def can_run_ahead(self, rows: Ints) -> Flags:
        """Return which rows can be scheduled before their step in flight, if they have one, is committed.

        A row waits if that step will finish it or fill its context, or if drafts make its next position unknown.
        """
        active = self._active
        placeholders = active.placeholders[rows]
        waits = self._tables.length[rows] + placeholders > active.final_length[rows]
        waits |= placeholders > 0 if self._config.draft_tokens else active.remaining[rows] <= placeholders
        runs: Flags = ~waits | (active.in_flight[rows] == 0)
        return runs

    def allocate_prompt(self, row: int) -> None:
        """Give a row that has just started all the pages that it has reserved, so that its step needs no `plan`.

        This leaves to `plan` a prompt that takes several steps, and any case in which room has to be made.
        """
        tables = self._tables
        backlog = tables.length.item(row) - tables.computed.item(row)
        growth = tables.reserved.item(row) - tables.allocated.item(row)
        if growth > 0 and backlog <= self._config.max_prefill_tokens and not self._footprint.sliding:
            others = len(self._active.admitted) * self._lookahead_blocks
            if self._offloader.has_room((growth + others) * self._footprint.lasting_bytes):
                tables.grow_row(row, growth, evict=self._offloader.evicts)

    def fast_path(self, rows: Ints) -> Batch | None:
        """Return the next step of these rows, if all have their pages and no prompt has to be cut into chunks."""
        starts, length = self._positions(rows)
        counts = length - starts
        if not (all_ones(counts) or self._prefills_whole(rows, counts, length)):
            return None
        ends = self._with_drafts(rows, length, length)
        if any_true(ends > self._tables.allocated[rows] * self._block_size):
            return None
        return self._batch(rows, starts, counts, counts.astype(np.bool_), ends - length)

    def decode_steps_after(self, batch: Batch) -> int:
        """Return for how many steps after this one all of its rows can decode, with the pages that they have."""
        if not (all_ones(batch.counts) and all_true(batch.samples)):
            return 0
        room = self._tables.allocated[batch.rows] * self._footprint.block_size - batch.starts
        return int(np.minimum.reduce(np.minimum(room, self._active.remaining[batch.rows]))) - 1

    def plan(self, rows: Ints, other_bytes: int) -> Batch | None:
        """Allocate pages for the next step of these rows, and return it. Loads and shifts wait for `other_bytes`."""
        if not len(rows):
            self._offloader.make_room(other_bytes, other_bytes)
            return None
        config = self._config
        tables = self._tables
        growth_bytes = self._footprint.growth_bytes
        evicts = self._offloader.evicts
        starts, length = self._positions(rows)
        tables.release_states(rows, starts)  # before the commit, since a row has reserved only two state pages
        ends = self._ends(rows, starts, length)
        final = self._active.final_length[rows]
        allocated = tables.allocated[rows]
        runs: Flags = ends > starts

        blocks = self._footprint.blocks(np.minimum(ends + config.preallocated_tokens, final))
        growth = _growth(allocated, blocks, runs)
        now_bytes = total(growth_bytes(growth))
        room = tables.pool.room_bytes(evict=evicts)
        if now_bytes + other_bytes > room or not all_true(self._reserve(rows[runs], blocks[runs], whole=True)):
            blocks = self._footprint.blocks(ends)
            runs[runs] = self._reserve(rows[runs], blocks[runs], whole=False)
            growth = _growth(allocated, blocks, runs)
            now_bytes = total(growth_bytes(growth))

        soon_bytes = now_bytes
        if not evicts:  # offload now what the next allocation will need, so that it finds its pages free
            prefilled = np.minimum(ends + OFFLOAD_STEPS * (ends - starts), length)
            ahead = np.minimum(prefilled + (config.lookahead_tokens + config.preallocated_tokens), final)
            soon_bytes = total(growth_bytes(np.maximum(self._footprint.blocks(ahead) - allocated, growth)))
        self._offloader.make_room(now_bytes + other_bytes, soon_bytes + other_bytes)
        if now_bytes:
            room = tables.pool.room_bytes(evict=evicts)
            growing = growth > 0
            served = growing if now_bytes <= room else growing & (growth_bytes(growth).cumsum() <= room)
            if tables.grow(rows[served], growth[served], evict=evicts):
                runs &= ~growing  # a copy in flight keeps a slab from being cleared
            elif served is not growing:
                runs &= served | ~growing

        if not all_true(runs):
            rows, starts, length, ends = (column[runs] for column in (rows, starts, length, ends))
        if not len(rows):
            return None
        known = np.minimum(ends, length)
        return self._batch(rows, starts, known - starts, known == length, ends - known)

    def retire(self, batch: Batch, sampled: Sampled) -> tuple[Batch, Sampled]:
        """Stop counting a step as in flight. Returns it without the sequences that have left since it was scheduled."""
        current = self._active.still_in(batch)
        if not all_true(current):
            batch = batch.select(current)
            sampled = sampled.select(current)
        self._active.in_flight[batch.rows] -= batch.counts
        self._active.placeholders[batch.rows[batch.samples]] -= 1
        return batch, sampled

    def commit(self, batch: Batch, sampled: Sampled) -> tuple[Output, list[int]]:
        """Append a step's tokens. Returns them, and the rows that have finished."""
        active = self._active
        rows = batch.rows
        counts = sampled.counts
        tokens = sampled.tokens
        one_each = all_ones(counts)
        stopped = NO_INTS  # indices into the batch
        if active.stop_width:
            stop_tokens = active.stop_tokens[: active.stop_width]
            matches = stop_tokens.take(rows if one_each else rows.repeat(counts), axis=1) == tokens
            if any_true(matches):  # drafts that were accepted after a stop token are dropped
                hits = matches.nonzero()[1]
                stopped = np.arange(len(rows)).repeat(counts)[hits]
                firsts = counts.cumsum() - counts
                counts = counts.copy()
                np.minimum.at(counts, stopped, hits - firsts[stopped] + 1)
                tokens = tokens[spans(firsts, counts)]
        self._tables.append(rows, counts, tokens)
        computed = batch.starts + batch.counts
        self._tables.advance(rows, computed if one_each else computed + np.maximum(counts - 1, 0))
        remaining = active.remaining[rows] = active.remaining[rows] - counts
        finished = np.logical_not(remaining)
        if len(stopped):
            finished[stopped] = True
        logprobs = self._logprobs(rows, counts, sampled) if batch.wants_logprobs else None
        return Output(active.handle[rows], counts, tokens, logprobs), rows[finished].tolist()

    def _prefills_whole(self, rows: Ints, counts: Ints, length: Ints) -> bool:
        """Return whether one step can run this many tokens of each row."""
        if self._footprint.sliding or total(counts) > self._config.max_prefill_tokens:
            return False
        return not (self._active.may_shift and any_true(length > self._active.final_length[rows]))

    def _logprobs(self, rows: Ints, counts: Ints, sampled: Sampled) -> list[tuple[int, bytes]]:
        """Return the logprobs of the first `counts` tokens of each sequence that asks for them.

        If the engine has left them out, the bytes are too few, and the coordinator fails the request.
        """
        active = self._active
        asking = np.isin(rows, list(active.top_logprobs)) & (counts > 0)
        firsts = sampled.counts.cumsum() - sampled.counts
        found = []
        for row, first, count in np.stack([rows, firsts, counts], axis=1)[asking].tolist():
            part = slice(first, first + count), slice(1 + active.top_logprobs[row])
            data = b"" if sampled.logprobs is None else sampled.logprobs[part].tobytes()
            found.append((active.handle.item(row), data))
        return found

    def _positions(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the computed tokens and the length of each row, as they will be after the step in flight."""
        starts = self._tables.computed[rows]
        length = self._tables.length[rows]
        if self._config.async_scheduling:
            return starts + self._active.in_flight[rows], length + self._active.placeholders[rows]
        return starts, length

    def _batch(self, rows: Ints, starts: Ints, counts: Ints, samples: Flags, drafts: Ints) -> Batch:
        batch = self._tables.batch(rows, starts, counts, samples, drafts)
        batch.number = self.next_step
        batch.wants_logprobs = bool(self._active.top_logprobs)
        self.next_step += 1
        if self._config.async_scheduling:
            batch.placeholders = self._active.placeholders > 0
            self._active.in_flight[rows] += counts
            self._active.placeholders[rows[samples]] += 1
        return batch

    def _ends(self, rows: Ints, starts: Ints, length: Ints) -> Ints:
        """Return how far each row would write in this step, drafts included."""
        ends = length
        prefilling = length - starts > 1
        prefills = prefilling.tobytes().count(1)
        if prefills and (self._footprint.states or total(length - starts) > self._config.max_prefill_tokens):
            backlog = np.where(prefilling, self._cut_at_snapshots(rows, starts, length) - starts, 0)
            chunks = prefill_chunks(backlog, self._config.max_prefill_tokens)
            ends = self._cut_at_snapshots(rows, starts, np.where(prefilling, starts + chunks, length))
        if prefills:
            ends = np.minimum(ends, self._active.final_length[rows])
        ends = self._with_drafts(rows, ends, length)
        if prefills and self._footprint.windows:
            ends = np.minimum(ends, self._window_limit(rows, prefills) * self._footprint.block_size)
        return ends

    def _cut_at_snapshots(self, rows: Ints, starts: Ints, ends: Ints) -> Ints:
        """Return these ends of chunks, each moved back as far as recurrent state requires."""
        if not self._footprint.states:
            return ends
        ends = ends.copy()
        for at in np.flatnonzero(ends - starts > 1).tolist():
            ends[at] = self._tables.snapshot_plan(rows.item(at)).chunk_end(starts.item(at), ends.item(at))
        return ends

    def _window_limit(self, rows: Ints, prefills: int) -> Ints:
        """Return the block up to which each row may write, since a sliding window reserves only the pages it spans.

        A longer chunk borrows the rest for this one step: from unreserved room, and from the row's own reservation
        for the part of its prompt that comes after the chunk.
        """
        footprint = self._footprint
        block_bytes = footprint.attention_bytes
        spanned = [
            self._tables.first_live[group, rows] + (footprint.max_pages[group] - footprint.sink_blocks[group])
            for group in footprint.windows
        ]
        spare = self._config.capacity_bytes - self._tables.reserved_bytes - len(rows) * block_bytes
        blocks: Ints = np.minimum.reduce(spanned) + max(0, spare) // (footprint.window_bytes * prefills)
        later: Ints = np.maximum(self._tables.reserved[rows] - blocks, 0)
        return blocks + later * footprint.lasting_bytes // block_bytes

    def _with_drafts(self, rows: Ints, ends: Ints, length: Ints) -> Ints:
        if not self._config.draft_tokens:
            return ends
        drafts = np.minimum(self._active.remaining[rows] - 1, self._config.draft_tokens)
        drafted: Ints = np.where(ends == length, ends + drafts, ends)
        return np.minimum(drafted, self._active.final_length[rows])

    def _reserve(self, rows: Ints, blocks: Ints, *, whole: bool) -> Flags:
        """Raise the reservations that the policy allows, or with `whole` all or none. Returns which it allows."""
        tables = self._tables
        bytes_for = self._footprint.bytes_for
        reserved = tables.reserved[rows]
        blocks = np.maximum(blocks, reserved)
        wanted = bytes_for(blocks) - bytes_for(reserved)
        if not any_true(wanted):  # as for a prompt, which is reserved whole when it is admitted
            if self._footprint.sliding:  # a window's bytes stop growing before its blocks do
                tables.reserve(rows, blocks)
            unchanged: Flags = wanted == 0
            return unchanged
        room = self._config.capacity_bytes - tables.reserved_bytes
        allowed: Flags = (wanted.cumsum() <= room) | (wanted == 0)
        if self._config.policy == "guaranteed_no_evict":
            everyone = self._active.admitted
            owned = bytes_for(tables.reserved[everyone])
            needs = bytes_for(self._footprint.blocks(self._active.final_length[everyone])) - owned
            if needs.max(initial=0) + wanted.sum() > room:
                by_row = np.zeros_like(tables.reserved)
                by_row[rows] = wanted
                by_row[everyone] = safe_to_grow(by_row[everyone], needs, owned - tables.sharing.by_row[everyone], room)
                allowed = by_row[rows] > 0
        if not whole or all_true(allowed):
            tables.reserve(rows[allowed], blocks[allowed])
        return allowed
