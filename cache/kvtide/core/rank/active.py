"""The admitted sequences of a rank, in ticket order, and how far each has to go."""

import numpy as np

from kvtide.core.batch import Batch
from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import NO_INTS, Flags, Ints, appended, total
from kvtide.core.pages.footprint import UNBOUNDED
from kvtide.core.protocol.request import MAX_STOP_TOKENS
from kvtide.core.rank.block_tables import BlockTables, Sequence
from kvtide.core.rank.onboard import Onboarding

NO_STOP = -1  # no token has this id


class ActiveSequences:
    """A sequence is admitted once it has a reservation. It is running once its cached prefix is on the device."""

    def __init__(self, config: RankConfig, tables: BlockTables) -> None:
        self.by_handle: dict[int, Sequence] = {}
        self.loading: dict[int, Onboarding] = {}  # by row
        self.admitted = NO_INTS  # rows, in ticket order
        self.running = NO_INTS  # likewise
        self.endless: set[int] = set()  # rows that may go on past the context
        self.top_logprobs: dict[int, int] = {}  # by row, for the sequences that ask for logprobs
        self.worst_bytes = 0  # if all reached their final length at once, and shared nothing
        self.stop_width = 0  # the most stop tokens that any sequence has had
        self.may_shift = False  # whether any sequence has asked for context shifts
        rows = config.max_batch_size  # the arrays below are indexed by row
        self.handle = np.zeros(rows, np.int64)
        self.ticket = np.zeros(rows, np.int64)
        self.max_new_tokens = np.zeros(rows, np.int64)
        self.remaining = np.zeros(rows, np.int64)  # tokens still to generate, at most
        self.final_length = np.zeros(rows, np.int64)  # the most tokens that it will need pages for
        self.stop_tokens = np.full((MAX_STOP_TOKENS, rows), NO_STOP)  # [tokens, rows]
        self.first_step = np.full(rows, UNBOUNDED)  # a batch with a lower number was for the row's previous sequence
        self.in_flight = np.zeros(rows, np.int64)  # tokens that are scheduled and not committed
        self.placeholders = np.zeros(rows, np.int64)  # tokens that those steps will sample
        self._config = config
        self._tables = tables

    def add(self, sequence: Sequence, ticket: int, onboarding: Onboarding, next_step: int, final: int) -> None:
        """Add a sequence that has its reservation, and will need pages for at most `final` tokens."""
        row = sequence.row
        request = sequence.request
        self.by_handle[request.handle] = sequence
        self.handle[row] = request.handle
        self.ticket[row] = ticket
        self.max_new_tokens[row] = request.generated + request.left
        self.remaining[row] = request.left
        self.final_length[row] = final
        self.first_step[row] = next_step
        self.worst_bytes += self._config.footprint.sequence_bytes(final)
        self.stop_width = max(self.stop_width, len(request.stop_tokens))
        for at in range(self.stop_width):
            self.stop_tokens[at, row] = request.stop_tokens[at] if at < len(request.stop_tokens) else NO_STOP
        self.may_shift |= request.keep is not None
        if request.is_endless(self._config.layout):
            self.endless.add(row)
        if request.sampling.logprobs is not None:
            self.top_logprobs[row] = request.sampling.logprobs
        self.loading[row] = onboarding
        self.admitted = self._insert(self.admitted, row)

    def start(self, row: int) -> None:
        del self.loading[row]
        self.running = self._insert(self.running, row) if self.loading else self.admitted

    def remove(self, sequence: Sequence) -> None:
        """Remove a sequence, so that its steps in flight are ignored. The caller releases its pages."""
        row = sequence.row
        del self.by_handle[sequence.request.handle]
        self.worst_bytes -= self._config.footprint.sequence_bytes(self.final_length.item(row))
        self.endless.discard(row)
        self.top_logprobs.pop(row, None)
        self.first_step[row] = UNBOUNDED
        self.in_flight[row] = self.placeholders[row] = 0
        if onboarding := self.loading.pop(row, None):
            onboarding.close()
        self.admitted = self.admitted[self.admitted != row]
        self.running = self.running[self.running != row] if self.loading else self.admitted

    def still_in(self, batch: Batch) -> Flags:
        """Return which rows of a step in flight still have the sequence that they had when it was scheduled."""
        return self.first_step[batch.rows] <= batch.number

    def generated(self, row: int) -> int:
        return int(self.max_new_tokens.item(row) - self.remaining.item(row))

    def demand_bytes(self, ahead: int) -> int:
        """Return what the admitted sequences must reserve for their next step, and for `ahead` more tokens each."""
        rows = self.admitted
        footprint = self._config.footprint
        tokens = np.minimum(self._tables.length[rows] + (self._config.draft_tokens + ahead), self.final_length[rows])
        blocks = np.maximum(footprint.blocks(tokens), self._tables.reserved[rows])
        return total(footprint.bytes_for(blocks)) - self._tables.sharing.saved_bytes

    def _insert(self, rows: Ints, row: int) -> Ints:
        if not len(rows) or self.ticket.item(rows.item(-1)) < self.ticket.item(row):  # as for every new request
            return appended(rows, row)
        at = self.ticket[rows].searchsorted(self.ticket[row])
        return np.concatenate([rows[:at], [row], rows[at:]])
