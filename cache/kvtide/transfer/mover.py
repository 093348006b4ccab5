"""The interface of a mover."""

from typing import Protocol

from kvtide.core.protocol.copy import Copy, Report


class Mover(Protocol):
    """Copies pages between one pool and the arena, in the background. One thread calls it: the one that computes."""

    def submit(self, copy: Copy) -> None:
        """Start a copy, and wait for nothing. It touches no page before all compute issued so far has finished."""

    def poll(self) -> list[Report]:
        """The copies that have ended since the last call. Pass each to the core's `handle`."""

    def busy(self, copy_id: int) -> bool:
        """Whether this copy may still touch its pages or slots, or has a report waiting for `poll`."""
