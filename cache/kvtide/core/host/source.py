"""The one interface through which a host tier reads the pages that it lacks."""

from collections.abc import Sequence
from typing import Protocol

from kvtide.core.host.interfaces import StoredPage
from kvtide.core.host.tasks import Job
from kvtide.core.pages.keys import Key


class PageSource(Protocol):
    """A disk, a peer or a store. Each load calls `find` once, `read_job` for each piece, and then `load_ended`."""

    async def find(self, keys: list[Key]) -> list[StoredPage]:
        """Return those of these pages that can be read, in order. It may wait for jobs, and raise OSError."""

    def read_job(self, pages: Sequence[StoredPage], slots: list[memoryview | None]) -> Job[list[bool]]:
        """Return the job that reads pages into their slots, and says which are intact. A page with none is not wanted.

        The slots stay pinned until the job ends, even if it is late. Nothing may write to them after that.
        """

    def load_ended(self, loaded: Sequence[StoredPage], error: OSError | None) -> None:
        """Count what the host tier has taken, or the error that ended the load. A late job may still be running."""
