"""Finding a prefix on the device and in the host tier, and copying the host tier's part to the device."""

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Flags, Ints
from kvtide.core.pages.pool import ABSENT
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.rank.block_tables import BlockTables
from kvtide.core.rank.host_client import HostClient, PendingOp

MAX_LOOK_UPS = 3
NO_FLAGS = NO_INTS > 0


class Onboarding:
    """Loads one prefix. Call `search`, `find_missing`, `copy` if pages are missing, and always `close`.

    It holds nothing on the device before `copy`, so a request that is declined after the search takes no room.
    """

    tokens = 0  # the length of the hit
    host_tokens = 0  # the host tier's share of the hit, by bytes
    missing: Flags = NO_FLAGS  # [groups, blocks] the pages of the hit that only the host tier has
    missing_bytes = 0  # their size, until their copy starts
    look_ups = 0
    copying: PendingOp | None = None
    _pages: Ints = NO_INTS  # [groups, blocks] on the device
    _offsets: Ints = NO_INTS  # [groups, blocks] in the host tier
    _looked_up: Flags = NO_FLAGS  # [groups, blocks] the pages that `_op` asked for
    _op: PendingOp | None = None

    def __init__(self, prefix: Prefix, expected_tokens: int, tables: BlockTables, host_client: HostClient) -> None:
        self.prefix = prefix
        self.expected_tokens = min(expected_tokens, prefix.tokens)  # if the device has fewer, ask the host tier
        self._pool = tables.pool
        self._footprint = tables.footprint
        self._host_client = host_client

    def search(self) -> bool:
        """Match the prefix on the device, and look the rest up in the host tier. Returns whether `tokens` is final."""
        if self._op and self._op.answer is None:
            return False
        self.search_device()
        ends_in_block = self.prefix.tokens % self._footprint.block_size
        may_ask = self._host_client.grant_bytes and self.look_ups < MAX_LOOK_UPS
        asks_host = may_ask and self.tokens < self.expected_tokens
        if not (asks_host or ends_in_block or self._op):
            return True
        if self._pages.shape[1] < len(self.prefix.keys[0]):  # the pages after the first gap matter too
            self._pages = self.prefix.find(self._pool)
        if ends_in_block and self._pool.copies[self._pages[:, -1]].any():
            return False  # the last page is being copied, and the sequence would write to it
        present = self._pages != ABSENT
        if asks_host:
            # A page that has left the device since the last look-up is in the host tier now.
            known = present | self._looked_up if self._op else present
            if not known.all():
                self.close()
                self.look_ups += 1
                self._looked_up = ~present
                self._op = self._host_client.look_up(self.prefix.select(self._looked_up))
                return False
        if self._op and self._op.answer:
            blocks, groups = (axis[self._op.answer.indices] for axis in np.nonzero(self._looked_up.T))
            present[groups, blocks] = True
            self._offsets = np.zeros_like(self._pages)
            self._offsets[groups, blocks] = self._op.answer.offsets
            self.tokens = self.prefix.longest_hit(present, self._footprint)
        return True

    def search_device(self) -> None:
        """Set `tokens` from the pages on the device alone."""
        if self._footprint.is_plain:  # the hit ends at the first gap
            pages = self._pool.find_leading(self.prefix.keys[0])
            self._pages = pages[None]
            self.tokens = min(len(pages) * self._footprint.block_size, self.prefix.tokens)
        else:
            self._pages = self.prefix.find(self._pool)
            self.tokens = self.prefix.longest_hit(self._pages != ABSENT, self._footprint)

    def device_pages(self) -> Ints:
        """Return the hit's pages on the device at the last search, as [groups, blocks]."""
        return self._pages[:, : self._footprint.blocks(self.tokens)]

    def find_missing(self) -> None:
        """Set `missing`, `missing_bytes` and `host_tokens`. Call it straight after a `search` that returned True."""
        if self._op:
            live = self._footprint.live(self.tokens)
            self.missing = live & (self.device_pages() == ABSENT)
            self.missing_bytes = int(self.missing.sum(axis=1) @ self._footprint.sizes)
            live_bytes = int(live.sum(axis=1) @ self._footprint.sizes)
            self.host_tokens = self.tokens * self.missing_bytes // max(1, live_bytes)

    def shorten(self, room_bytes: int) -> None:
        """Shorten the hit until its missing pages fit in this room."""
        fits = (self._footprint.sizes @ self.missing).cumsum() <= room_bytes
        present = self._pages != ABSENT
        present[:, : len(fits)] |= self.missing & fits
        self.tokens = self.prefix.longest_hit(present, self._footprint)
        self.find_missing()

    def copy(self, table: Ints) -> None:
        """Start to copy the missing pages into those at the same places of `table`, [groups, blocks]."""
        assert self._op
        blocks, groups = np.nonzero(self.missing.T)
        self._host_client.onboard(self._op, groups, table[groups, blocks], self._offsets[groups, blocks])
        self.missing_bytes = 0
        self.copying = self._op

    def close(self) -> None:
        """Release the host tier's slots, and the copy's hold on its pages."""
        if self._op:
            self._host_client.release(self._op)
            self._op = None
            self.copying = None
