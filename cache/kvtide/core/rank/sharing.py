"""How much the running sequences share, which admission must count once."""

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Flags, Ints, nonzero, widen
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.pool import PagePool

USER = 1 << 40  # a row's mark is this plus its number


class Sharing:
    """Counts the rows that use each page.

    Pages of sliding groups are left out: a row will soon trade them for pages of its own. So are exempt rows.
    """

    def __init__(self, footprint: Footprint, pool: PagePool, rows: int) -> None:
        self.by_row = np.zeros(rows, np.int64)  # bytes of a row's pages that another row uses too
        self.shared_bytes = 0  # such pages, each counted once
        self.saved_bytes = 0  # what private copies would take beyond that
        self._footprint, self._pool = footprint, pool
        self._users = NO_INTS  # by page: the sum of its users' marks. With one user, that tells its row
        self._marks = USER + np.arange(rows)  # by row; 0 for one that is exempt

    @property
    def exempt(self) -> Flags:
        return np.equal(self._marks, 0)

    def open(self, row: int, *, exempt: bool) -> None:
        self._marks[row] = 0 if exempt else USER + row

    def _cover_ids(self) -> None:
        if (ids := len(self._pool.sizes)) > len(self._users):
            self._users = widen(self._users, ids)

    def own(self, rows: Ints | int, group: int, pages: Ints) -> None:
        """Each of these rows has been given the blank page beside it, or one row all of them."""
        self._cover_ids()
        if group not in self._footprint.sliding:
            self._users[pages] = self._marks[rows]

    def add(self, row: int, group: int, pages: Ints) -> None:
        self._cover_ids()
        if group not in self._footprint.sliding and (mark := self._marks[row]):
            others = self._users[pages]
            self._users[pages] = others + mark
            self._pair(row, group, others, 1)

    def remove(self, row: int, group: int, pages: Ints) -> None:
        if group not in self._footprint.sliding and (mark := self._marks[row]):
            self._users[pages] = others = self._users[pages] - mark
            self._pair(row, group, others, -1)

    def preview(self, table: Ints) -> tuple[int, Ints]:
        """If a new row used these pages, [groups, blocks]: the bytes it would share, and what `by_row` would gain."""
        self._cover_ids()
        shared, gains = 0, np.zeros(len(self.by_row), np.int64)
        for group, size in enumerate(self._footprint.page_bytes):
            counted = group not in self._footprint.sliding
            if counted and len(others := nonzero(self._users[table[group]])):
                shared += size * len(others)
                np.add.at(gains, _sole_rows(others), size)
        return shared, gains

    def _pair(self, row: int, group: int, others: Ints, sign: int) -> None:
        """Book the row's joining or leaving its pages' other users."""
        if len(others := nonzero(others)):
            size, alone = sign * self._footprint.page_bytes[group], _sole_rows(others)
            np.add.at(self.by_row, alone, size)
            self.by_row[row] += size * len(others)
            self.shared_bytes += size * len(alone)
            self.saved_bytes += size * len(others)


def _sole_rows(users: Ints) -> Ints:
    """Of pages that are in use, the row of each that has only one."""
    return users[users < 2 * USER] - USER
