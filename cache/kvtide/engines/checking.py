"""An engine with no model, which proves that the cache returns the right bytes."""

import numpy as np
from numpy.typing import NDArray

from kvtide.core.batch import MAX_TOP_LOGPROBS, Batch, Logprobs, Sampled, pack_logprobs
from kvtide.core.pages.arrays import Ints, Tokens, spans
from kvtide.core.pages.footprint import visible
from kvtide.core.pages.pool import Effect, Freed, Moved, Spliced
from kvtide.errors import InputError
from kvtide.layout.groups import Layout
from kvtide.memory.moves import apply_moves

Hashes = NDArray[np.uint64]

POISON = 0xA5
EDITED = 0  # in place of the hash, in KV that a shift has touched or that was computed from such KV
RECORD = np.dtype([("hash", "<u8"), ("token", "<u4"), ("position", "<u4")])


class WrongBytesError(AssertionError):
    """The engine has read KV that differs from what was written."""


def _mix(tokens: NDArray[np.integer], positions: Ints) -> Hashes:
    value: Hashes = (tokens.astype(np.uint64) << np.uint64(32) | positions.astype(np.uint64)) + np.uint64(1)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        value *= np.uint64(factor)
        value ^= value >> np.uint64(29)
    return value


def expected_tokens(prompt: Tokens, count: int, vocab_size: int) -> list[int]:
    """Return what the engine generates after this prompt, in any batch, on any rank, with or without drafts."""
    state = _mix(prompt, np.arange(len(prompt))).sum(keepdims=True)
    tokens = []
    for position in range(len(prompt), len(prompt) + count):
        token = state % np.uint64(vocab_size)
        tokens.append(int(token[0]))
        state += _mix(token, np.array([position]))
    return tokens


def expected_logprobs(tokens: Tokens, vocab_size: int) -> Logprobs:
    """Return the made-up logprobs that the engine gives with these tokens. Each token has values of its own."""
    places = np.append(0, np.arange(MAX_TOP_LOGPROBS))
    ids = tokens[:, None] + places
    return pack_logprobs(ids % vocab_size, -1 - ids)


class CheckingEngine:
    """A token's KV is a hash of all the tokens up to it. Every step verifies all the KV that attention would read.

    Recurrent state is such a hash too, with its position, and each step verifies the one that it starts from.
    Freed pages and rejected drafts are poisoned, so a stale read cannot pass by luck.
    """

    def __init__(self, layout: Layout, memory: NDArray[np.uint8], draft_acceptance: float = 0.5, seed: int = 0) -> None:
        self._layout = layout
        self._memory = memory
        self._acceptance = draft_acceptance
        self._random = np.random.default_rng(seed)
        self._slots = []  # for each group, [pages, places, bytes]; a state group has one place
        for group, size in zip(layout.groups, layout.page_bytes, strict=True):
            places = 1 if group.state else layout.block_size
            if size // places < RECORD.itemsize:
                raise InputError(f"the checking engine needs {RECORD.itemsize} bytes a token in each group.")
            self._slots.append(memory[: len(memory) // size * size].reshape(-1, places, size // places))
        memory[:] = POISON

    def forward(self, batch: Batch) -> Sampled:
        ends = batch.starts + batch.counts
        owners = np.arange(len(ends)).repeat(ends)
        positions = spans(0 * ends, ends)
        records = np.empty(len(owners), RECORD)
        records["token"] = batch.history[batch.rows[owners], positions]
        records["position"] = positions
        sums = _mix(records["token"], positions).cumsum()
        lasts = ends.cumsum() - 1
        records["hash"] = sums - np.append(np.uint64(0), sums[lasts[:-1]])[owners]
        states = records["hash"][lasts]

        new = positions >= batch.starts[owners]
        edited = np.zeros(len(ends), np.bool_)
        for number, group in enumerate(self._layout.groups):
            seen = ~new & visible(group, positions, batch.starts[owners])
            edited[owners[seen][self._verify(batch, number, batch.rows[owners[seen]], records[seen])]] = True
        records["hash"][edited[owners]] = EDITED
        for number, group in enumerate(self._layout.groups):
            written = lasts if group.state else new  # a step leaves only the state after its last token
            self._write(batch, number, batch.rows[owners[written]], records[written])
        return self._sample(batch, states, ends, edited)

    def apply(self, effect: Effect) -> None:
        match effect:
            case Freed(size, offsets):
                self._memory[: len(self._memory) // size * size].reshape(-1, size)[offsets // size] = POISON
            case Moved():
                apply_moves(self._memory, [effect])
            case Spliced(group, source, target, shift):
                records = self._slots[group][source][:, : RECORD.itemsize].copy().view(RECORD)[:, 0]
                records["hash"], records["position"] = EDITED, records["position"].astype(np.int64) + shift
                self._slots[group][target] = self._fill(group, records)

    def _sample(self, batch: Batch, states: Hashes, ends: Ints, edited: NDArray[np.bool_]) -> Sampled:
        drafts = batch.drafts
        vocab_size = np.uint64(self._layout.vocab_size)
        guessed_right = self._random.random((len(ends), drafts.max())) < self._acceptance
        accepted = np.minimum(guessed_right.cumprod(axis=1).sum(axis=1), drafts)
        tokens = np.empty((len(ends), drafts.max() + 1), np.uint32)
        for depth in range(tokens.shape[1]):
            tokens[:, depth] = states % vocab_size
            states = states + _mix(tokens[:, depth], ends + depth)
            records = np.empty(len(ends), RECORD)
            records["hash"] = np.where(depth < accepted, np.where(edited, np.uint64(EDITED), states), np.uint64(POISON))
            records["token"] = tokens[:, depth]
            records["position"] = ends + depth
            for group in range(len(self._slots)):
                self._write(batch, group, batch.rows[depth < drafts], records[depth < drafts])
        counts = np.where(batch.samples, accepted + 1, 0)
        kept = tokens[np.arange(tokens.shape[1]) < counts[:, None]]
        return Sampled(counts, kept, expected_logprobs(kept, self._layout.vocab_size) if batch.wants_logprobs else None)

    def _fill(self, group: int, records: NDArray[np.void]) -> NDArray[np.uint8]:
        """Return [records, bytes]: each record, repeated to fill a token's bytes."""
        width = self._slots[group].shape[2]
        return np.tile(records.view((np.uint8, RECORD.itemsize)), -(-width // RECORD.itemsize))[:, :width]

    def _where(self, batch: Batch, group: int, rows: Ints, records: NDArray[np.void]) -> tuple[Ints, Ints]:
        pages, places = batch.locate(group, rows, records["position"].astype(np.int64))
        return pages, places % self._slots[group].shape[1]

    def _write(self, batch: Batch, group: int, rows: Ints, records: NDArray[np.void]) -> None:
        self._slots[group][self._where(batch, group, rows, records)] = self._fill(group, records)

    def _verify(self, batch: Batch, group: int, rows: Ints, records: NDArray[np.void]) -> NDArray[np.bool_]:
        """Check the tokens' KV, and return which of them a shift has edited. Only a shifted sequence may read those."""
        found = self._slots[group][self._where(batch, group, rows, records)]
        edited: NDArray[np.bool_] = np.zeros(len(rows), np.bool_)
        if batch.discarded is not None and batch.discarded.any():
            edited = ~found[:, :8].any(axis=1) & (batch.discarded[rows] > 0)
            records["hash"][edited] = EDITED
        if not np.array_equal(found, wanted := self._fill(group, records)):
            at = int((found != wanted).any(axis=1).argmax())
            raise WrongBytesError(
                f"row {rows[at]}, group {group}, position {records['position'][at]}: "
                f"read {found[at, :16].tobytes().hex()} where {wanted[at, :16].tobytes().hex()} was written"
            )
        return edited
