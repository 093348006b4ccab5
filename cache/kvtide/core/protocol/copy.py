"""The copies that the core gives a mover, and the mover's reports."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from kvtide.core.pages.arrays import NO_INTS, Flags, Ints
from kvtide.core.protocol.host import Slots

Direction = Literal["offload", "onboard"]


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
        """Return the same pages, with their raw slots as the destination."""
        return Part(self.group, self.pages, self.fallbacks)


def parts_of(groups: Ints, pages: Ints, slots: Slots, page_bytes: Sequence[int]) -> tuple[Part, ...]:
    """Split a copy by group and slot size. Page `pages[n]` of group `groups[n]` belongs to the nth slot."""
    kinds = sorted(set(zip(groups.tolist(), slots.sizes.tolist(), strict=True)))
    parts = []
    for group, size in kinds:
        packed = (size, slots.fallbacks) if size < page_bytes[group] else ()
        part = Part(group, pages, slots.offsets, *packed)
        parts.append(part if len(kinds) == 1 else part.select((groups == group) & (slots.sizes == size)))
    return tuple(parts)


class Copy(NamedTuple):
    """Pages to move. Both ends stay held until the mover reports the copy, and it succeeds or fails as a whole."""

    id: int
    direction: Direction
    parts: tuple[Part, ...]
    background: bool = False  # no sequence waits for it, so other copies go first


class Report(NamedTuple):
    """A copy has ended, and no longer touches its pages or slots."""

    id: int
    ok: bool
    unpacked: tuple[int, ...] = ()  # the offsets of the packed slots whose pages went to their fallbacks instead
