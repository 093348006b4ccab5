"""The admitted sequences of a rank, in ticket order, and how far each has to go."""

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import NO_INTS, Ints, total
from kvtide.core.protocol.request import MAX_STOP_TOKENS, Request
from kvtide.core.rank.block_tables import BlockTables, Sequence
from kvtide.core.rank.onboard import Onboarding

NO_STOP = -1  # no token has this id


class ActiveSequences:
    """A sequence is admitted once it has a promise. It is running once its cached prefix is on the device."""

    def __init__(self, config: RankConfig, sequences: BlockTables) -> None:
        self.by_handle: dict[int, Sequence] = {}
        self.loading: dict[int, Onboarding] = {}  # by row
        self.admitted = NO_INTS  # rows, in ticket order
        self.running = NO_INTS
        rows = config.max_batch_size
        self.handle = np.zeros(rows, np.int64)
        self.ticket = np.zeros(rows, np.int64)
        self.cap = np.zeros(rows, np.int64)  # max_new_tokens
        self.left = np.zeros(rows, np.int64)
        self.final = np.zeros(rows, np.int64)  # the most tokens that it will need pages for
        self.stops = np.full((rows, MAX_STOP_TOKENS), NO_STOP)
        self.worst_bytes = 0  # if they all reached that at once, and shared nothing
        self.stop_width = 0  # the most stop tokens that any sequence has had
        self.may_shift = False  # whether any sequence has asked to
        self.endless: set[int] = set()  # rows that may go on past the context
        self._config, self._sequences = config, sequences

    def final_tokens(self, request: Request) -> int:
        """The last token is sampled and never run, so it needs no page."""
        return request.peak_tokens(self._config.layout) - 1

    def next_tokens(self, request: Request) -> int:
        """The tokens that a request must be promised in order to start: all that it has, and its drafts."""
        return min(len(request.tokens) + self._config.draft_tokens, self.final_tokens(request))

    def add(self, request: Request, ticket: int, onboarding: Onboarding) -> Sequence:
        final = self.final_tokens(request)
        sequence = self.by_handle[request.handle] = self._sequences.open(request, final + 1)
        row, stops = sequence.row, request.stop_tokens
        self._sequences.reserve_row(row, self._config.footprint.blocks(self.next_tokens(request)))
        self.handle[row], self.ticket[row], self.final[row] = request.handle, ticket, final
        self.worst_bytes += self._config.footprint.sequence_bytes(final)
        self.cap[row], self.left[row] = request.generated + request.left, request.left
        self.stops[row] = stops + (NO_STOP,) * (MAX_STOP_TOKENS - len(stops))
        self.stop_width = max(self.stop_width, len(stops))
        self.may_shift |= request.keep is not None
        if request.is_endless(self._config.layout):
            self.endless.add(row)
        self.loading[row] = onboarding
        self.admitted = self._insert(self.admitted, row)
        return sequence

    def start(self, row: int) -> None:
        del self.loading[row]
        self.running = self._insert(self.running, row)

    def remove(self, sequence: Sequence) -> None:
        """Strike a sequence off. Its pages are the caller's to release."""
        row = sequence.row
        del self.by_handle[sequence.request.handle]
        self.worst_bytes -= self._config.footprint.sequence_bytes(self.final.item(row))
        self.endless.discard(row)
        if onboarding := self.loading.pop(row, None):
            onboarding.abandon()
        self.admitted, self.running = self.admitted[self.admitted != row], self.running[self.running != row]

    def generated(self, row: int) -> int:
        return int(self.cap[row] - self.left[row])

    def demand_bytes(self, ahead: int) -> int:
        """What the admitted sequences must be promised for their next step, and for so many tokens more."""
        rows, sequences, footprint = self.admitted, self._sequences, self._config.footprint
        tokens = np.minimum(sequences.length[rows] + (self._config.draft_tokens + ahead), self.final[rows])
        blocks = np.maximum(footprint.blocks(tokens), sequences.reserved[rows])
        return total(footprint.bytes_for(blocks)) - sequences.sharing.saved_bytes

    def _insert(self, rows: Ints, row: int) -> Ints:
        at = self.ticket[rows].searchsorted(self.ticket[row])
        return np.concatenate([rows[:at], [row], rows[at:]])
