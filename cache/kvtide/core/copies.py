"""What the core asks of a mover."""

from typing import Literal, NamedTuple

from kvtide.core.arrays import Ints


class Part(NamedTuple):
    """The pages of one group in a copy, and their slots."""

    group: int
    pages: Ints  # numbers in the group's view of the pool
    offsets: Ints  # in bytes from the start of the arena; a slot never spans two slabs


class Copy(NamedTuple):
    """Pages to move. Both ends stay held until the mover reports the copy, and it succeeds or fails as a whole."""

    id: int
    direction: Literal["offload", "onboard"]
    parts: tuple[Part, ...]
