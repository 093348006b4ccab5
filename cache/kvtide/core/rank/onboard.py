"""Bringing a request's cached prefix together, from the device and the host tier."""

from typing import Literal

import numpy as np

from kvtide.core.pages.arrays import Ints
from kvtide.core.pages.pool import ABSENT
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.request import Request
from kvtide.core.rank.block_tables import BlockTables, Sequence
from kvtide.core.rank.host_client import HostClient, PendingOp

MAX_LOOK_UPS = 3


class Onboarding:
    """One request's way from `search`, which holds nothing on the device, through `attach` to `load`."""

    def __init__(self, request: Request, expected_tokens: int, sequences: BlockTables, host_client: HostClient) -> None:
        self.prefix = Prefix.of(request, sequences.footprint)
        self.state: Literal["searching", "attached", "copying", "done", "failed", "abandoned"] = "searching"
        self.tokens = 0  # the hit
        self.host_tokens = 0  # its share that comes from the host tier, by bytes
        self.missing_bytes = 0  # pages that it needs for that
        self._sequences, self._host_client = sequences, host_client
        self._expected_tokens = min(expected_tokens, self.prefix.tokens)
        shape = len(self.prefix.keys), len(self.prefix.keys[0])  # [groups, blocks]
        self._pages, self._offsets = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        self._asked = self._holes = np.zeros(shape, np.bool_)
        self._op: PendingOp | None = None
        self._look_ups = 0
        self._row = 0

    def search(self) -> bool:
        """Look on the device, and ask the host tier for the rest. Returns whether the answer is known."""
        pool, footprint = self._sequences.pool, self._sequences.footprint
        if self._op and self._op.answer is None:
            return False
        self._pages = self.prefix.find(pool)
        if self.prefix.tokens % footprint.block_size and pool.copies[self._pages[:, -1]].any():
            return False  # the last page is about to be written to again
        present = self._pages != ABSENT
        self.tokens = self.prefix.longest_hit(present, footprint)
        # A page that has left the device since the last ask is in the host tier now.
        worth_asking = self.tokens < self._expected_tokens and self._look_ups < MAX_LOOK_UPS
        if worth_asking and self._host_client.grant_bytes and not (present | self._asked).all():
            self._release()
            self._asked, self._look_ups = ~present, self._look_ups + 1
            self._op = self._host_client.look_up(self.prefix.select(self._asked))
            return False
        if self._op and self._op.answer:
            blocks, groups = (axis[self._op.answer.indices] for axis in np.nonzero(self._asked.T))
            present[groups, blocks], self._offsets[groups, blocks] = True, self._op.answer.offsets
            self.tokens = self.prefix.longest_hit(present, footprint)
        return True

    def device_pages(self) -> Ints:
        """[groups, blocks] the device pages that the hit would use, as of now."""
        return self._pages[:, : self._sequences.footprint.blocks(self.tokens)]

    def refresh(self) -> None:
        """Look on the device alone."""
        self._pages = self.prefix.find(self._sequences.pool)
        self.tokens = self.prefix.longest_hit(self._pages != ABSENT, self._sequences.footprint)

    def attach(self, sequence: Sequence) -> None:
        """Give the sequence its device pages. Call it straight after a `search` that returned True."""
        sequences, self._row = self._sequences, sequence.row
        if not self.tokens:
            self._finish()
            return
        live, pages = sequences.footprint.live(self.tokens), self.device_pages()
        sequences.attach(sequence.row, pages, self.tokens)
        if self.tokens % sequences.footprint.block_size:
            sequences.pool.unpublish(pages[:, -1])
        self._holes, self.state = live & (pages == ABSENT), "attached"
        if np.count_nonzero(self._holes):
            self.missing_bytes = int(self._holes.sum(axis=1) @ sequences.footprint.sizes)
            self.host_tokens = self.tokens * self.missing_bytes // int(live.sum(axis=1) @ sequences.footprint.sizes)
        else:
            self._finish()

    def load(self, *, evict: bool) -> None:
        """Claim pages for the rest and start the copy, if there is room yet."""
        if self.state != "attached" or not self._op or self._sequences.fill(self._row, self._holes, evict=evict):
            return
        groups, blocks = np.nonzero(self._holes)
        self.state, self.missing_bytes = "copying", 0
        pages = self._sequences.tables[groups, self._row, blocks]
        self._host_client.onboard(self._op, groups, pages, self._offsets[groups, blocks], self._loaded)

    def abandon(self) -> None:
        self._release()
        self.state = "abandoned"

    def _finish(self) -> None:
        self._release()
        self.state = "done"

    def _release(self) -> None:
        if self._op:
            self._host_client.drop(self._op)
            self._op = None

    def _loaded(self, ok: bool) -> None:
        if self.state != "copying":
            return
        self.state = "done" if ok else "failed"
        if ok:
            full = self._holes[:, : self.tokens // self._sequences.footprint.block_size]
            self._sequences.publish_prefix(self._row, self.prefix, full)
