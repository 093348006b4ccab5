"""How much the running sequences share, which admission must count once."""

import numpy as np

from kvtide.core.arrays import Ints, widen
from kvtide.core.footprint import Footprint
from kvtide.core.ledger import Ledger


class Sharing:
    """Counts the rows that use each page.

    Pages of sliding groups are left out: a row will soon trade them for pages of its own. So are exempt rows.
    """

    def __init__(self, footprint: Footprint, ledger: Ledger, rows: int) -> None:
        self.exempt = np.zeros(rows, np.bool_)
        self.by_row = np.zeros(rows, np.int64)  # bytes of a row's pages that another row uses too
        self.shared_bytes = 0  # such pages, each counted once
        self.saved_bytes = 0  # what private copies would take beyond that
        self._footprint, self._ledger = footprint, ledger
        self._users = np.zeros(0, np.int32)
        self._row_sum = np.zeros(0, np.int32)  # of a page's users: with one user, that is its row

    def cover_ids(self) -> None:
        """After any claim, since it may have added page ids."""
        if (ids := len(self._ledger.sizes)) > len(self._users):
            self._users, self._row_sum = widen(self._users, ids), widen(self._row_sum, ids)

    def own(self, rows: Ints, group: int, pages: Ints) -> None:
        """Each of these rows has been given the blank page beside it."""
        self.cover_ids()
        if group not in self._footprint.sliding:
            counted = ~self.exempt[rows]
            self._users[pages] = counted
            self._row_sum[pages] = rows * counted

    def add(self, row: int, group: int, pages: Ints) -> None:
        if self._counts(row, group, pages):
            self._pair(row, group, pages, 1)
            self._users[pages] += 1
            self._row_sum[pages] += row

    def remove(self, row: int, group: int, pages: Ints) -> None:
        if self._counts(row, group, pages):
            self._users[pages] -= 1
            self._row_sum[pages] -= row
            self._pair(row, group, pages, -1)

    def preview(self, table: Ints) -> tuple[int, Ints]:
        """If a new row used these pages, [groups, blocks]: the bytes it would share, and what `by_row` would gain."""
        shared, gains = 0, np.zeros(len(self.by_row), np.int64)
        for group, pages in enumerate(table):
            if group not in self._footprint.sliding and len(self._users):
                size, users = self._footprint.page_bytes[group], self._users[pages]
                shared += size * int(np.count_nonzero(users))
                np.add.at(gains, self._row_sum[pages[users == 1]], size)
        return shared, gains

    def _counts(self, row: int, group: int, pages: Ints) -> bool:
        return len(pages) > 0 and group not in self._footprint.sliding and not self.exempt[row]

    def _pair(self, row: int, group: int, pages: Ints, sign: int) -> None:
        """Book the row's joining or leaving the pages' other users."""
        others = self._users[pages]
        if shared := int(np.count_nonzero(others)):
            size = sign * self._footprint.page_bytes[group]
            alone = self._row_sum[pages[others == 1]]
            np.add.at(self.by_row, alone, size)
            self.by_row[row] += size * shared
            self.shared_bytes += size * len(alone)
            self.saved_bytes += size * shared
