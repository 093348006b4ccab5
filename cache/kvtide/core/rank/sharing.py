"""How many bytes the running sequences share. Admission must count a shared page once."""

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Ints, any_true, nonzero, widen
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.pool import PagePool

USER = 1 << 40  # a row adds USER + its number to each page that it uses, so a page with one user names its row


class Sharing:
    """Counts the rows that use each page.

    Pages of sliding groups are left out, since a row will soon replace them with its own. So are exempt rows.
    A row is not counted until the block tables see two users of some page, so rows that share nothing cost nothing.
    """

    def __init__(self, footprint: Footprint, pool: PagePool, rows: int) -> None:
        self.by_row = np.zeros(rows, np.int64)  # bytes of a row's pages that another row uses too
        self.shared_bytes = 0  # such pages, each counted once
        self.saved_bytes = 0  # what private copies would take beyond that
        self.exempt = np.zeros(rows, np.bool_)
        self.uncounted: set[int] = set()  # rows that share no page, and have not been counted yet
        self._footprint = footprint
        self._pool = pool
        self._marks = np.zeros(rows, np.int64)  # by row; 0 for one that is exempt or uncounted
        self._users = NO_INTS  # by page: the sum of its users' marks

    def open(self, row: int, *, exempt: bool) -> None:
        self.exempt[row] = exempt
        self._marks[row] = 0
        if not exempt:
            self.uncounted.add(row)

    def count_all(self, tables: Ints, allocated: Ints) -> None:
        """Count the uncounted rows of these tables, [groups, rows, blocks]."""
        while self.uncounted:
            row = self.uncounted.pop()
            self._marks[row] = USER + row
            for group, table in enumerate(tables[:, row, : allocated.item(row)]):
                self.add(row, group, nonzero(table))

    def add_new(self, rows: Ints | int, group: int, pages: Ints) -> None:
        """Note newly allocated pages: all of one row, or each of the row beside it."""
        if group not in self._footprint.sliding:
            self._all_users()[pages] = self._marks[rows]

    def add(self, row: int, group: int, pages: Ints) -> None:
        """Note that a row now uses these pages, which other rows may use too."""
        if group not in self._footprint.sliding and (mark := self._marks.item(row)):
            others = self._all_users()[pages]
            self._users[pages] = others + mark
            self._count(row, group, others, 1)

    def remove(self, row: int, group: int, table: Ints) -> None:
        """Note that a row no longer uses the pages in this part of its table."""
        if group in self._footprint.sliding or not (mark := self._marks.item(row)):
            return
        if not self.by_row.item(row):  # it shares nothing
            self._all_users()[table] = 0
            return
        pages = nonzero(table)
        self._users[pages] = others = self._users[pages] - mark
        self._count(row, group, others, -1)

    def preview(self, table: Ints) -> tuple[int, Ints]:
        """Return the bytes that a new row with this table, [groups, blocks], would share, and what `by_row` gains.

        Call `count_all` first.
        """
        shared = 0
        gains = np.zeros(len(self.by_row), np.int64)
        for group, size in enumerate(self._footprint.page_bytes):
            if group not in self._footprint.sliding and len(others := nonzero(self._all_users()[table[group]])):
                shared += size * len(others)
                np.add.at(gains, _sole_rows(others), size)
        return shared, gains

    def _all_users(self) -> Ints:
        """Return `_users`, extended to any page ids that the pool has added."""
        if len(self._pool.sizes) > len(self._users):
            self._users = widen(self._users, len(self._pool.sizes))
        return self._users

    def _count(self, row: int, group: int, others: Ints, sign: int) -> None:
        """Update the totals when a row starts (1) or stops (-1) using pages with these other users."""
        if any_true(others):
            others = nonzero(others)
            size = sign * self._footprint.page_bytes[group]
            sole_rows = _sole_rows(others)
            np.add.at(self.by_row, sole_rows, size)
            self.by_row[row] += size * len(others)
            self.shared_bytes += size * len(sole_rows)
            self.saved_bytes += size * len(others)


def _sole_rows(users: Ints) -> Ints:
    """Return the row of each page that has exactly one user. Every page given has at least one."""
    return users[users < 2 * USER] - USER
