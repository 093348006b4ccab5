"""What the core asks of a mover."""

from typing import Literal, NamedTuple

from kvtide.core.arrays import NO_INTS, Flags, Ints


class Part(NamedTuple):
    """The pages of one group in a copy, and their slots."""

    group: int
    pages: Ints  # numbers in the group's view of the pool
    offsets: Ints  # in bytes from the start of the arena; a slot never spans two slabs
    packed_bytes: int = 0  # the size of those slots, if they are packed ones
    fallbacks: Ints = NO_INTS  # in an offload to packed slots, a raw one for each page, in case it does not pack

    def select(self, at: Ints | Flags | slice) -> "Part":
        fallbacks = self.fallbacks[at] if len(self.fallbacks) else NO_INTS
        return Part(self.group, self.pages[at], self.offsets[at], self.packed_bytes, fallbacks)

    def raw(self) -> "Part":
        """The same pages, bound for their fallbacks."""
        return Part(self.group, self.pages, self.fallbacks)


class Copy(NamedTuple):
    """Pages to move. Both ends stay held until the mover reports the copy, and it succeeds or fails as a whole."""

    id: int
    direction: Literal["offload", "onboard"]
    parts: tuple[Part, ...]
    background: bool = False  # no sequence waits for it, so other copies go first


class Report(NamedTuple):
    """A copy has ended, and its bytes are at rest."""

    id: int
    ok: bool
    unpacked: tuple[int, ...] = ()  # the offsets of the packed slots whose pages went to their fallbacks instead
