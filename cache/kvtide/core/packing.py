"""The size and parts of a packed page, and which pages a host tier keeps packed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvtide.core.pages.arrays import Ints, total
from kvtide.core.pages.slabs import Geometry, arena_geometry
from kvtide.layout.groups import Layout

TILE = 2048  # values that share one window of exponents
ESCAPE = 15  # the code of an exponent outside its window, which is this wide
# A window starts at its tile's largest exponent, but at most this far above the mean one, or a few outliers would push
# most other values out of its bottom. The far start is taken where it leaves fewer exceptions than the near one.
NEAR, FAR = 6, 9
VALUES_PER_EXCEPTION = 64  # a page with more exceptions does not pack
PIECE_BYTES = 32 << 20  # the largest page that is packed, since a GPU packs whole pages in its ring


class PackedFormat(NamedTuple):
    """Where the parts of a packed page of bf16 values begin, in bytes. Numbers are little-endian.

        0           a byte for each value: its sign, then its 7 bits of mantissa
        codes       4 bits for each value, the even one lowest: the window's top less its exponent, or ESCAPE
        tiles       a uint32 for each tile: the window's top, plus 256 times the index of the tile's first exception
        count_at    a uint32: how many exceptions there are
        exceptions  the exponent of each escaped value. A tile's lie together and in order, and tiles in any order

    Every other byte is zero.
    """

    values: int
    codes: int
    tiles: int
    count_at: int
    exceptions: int
    size_bytes: int

    @classmethod
    def of(cls, page_bytes: int) -> "PackedFormat | None":
        """Return the format for pages of this size, or None if they are never packed."""
        values = page_bytes // 2
        codes = values + -values % 32
        tiles = codes + codes // 2
        count_at = tiles + 4 * -(-values // TILE)
        end = count_at + 4 + values // VALUES_PER_EXCEPTION
        size_bytes = end + -end % 64
        if page_bytes % 2 or not size_bytes < page_bytes <= PIECE_BYTES:
            return None
        return cls(values, codes, tiles, count_at, count_at + 4, size_bytes)


class Packing(NamedTuple):
    """Which stores a host tier offers packed slots to. A slot smaller than its page is a packed one."""

    slot_bytes: Mapping[int, int]  # by the size of the raw page
    least_bytes: int = 8 << 20  # in a smaller store, waiting to learn which pages packed takes longer than it saves

    @classmethod
    def of(cls, layout: Layout) -> "Packing":
        """Pack every group that holds bf16 KV. The other formats have too few bits of exponent to save."""
        groups = zip(layout.groups, layout.page_bytes, strict=True)
        return cls.of_sizes([size for group, size in groups if layout.kv_dtype == "bf16" and not group.state])

    @classmethod
    def of_sizes(cls, page_bytes: Sequence[int]) -> "Packing":
        return cls({size: form.size_bytes for size in page_bytes if (form := PackedFormat.of(size))})

    def sizes(self, page_sizes: Ints) -> Ints:
        """Return the size of the packed slot for each page of one store, or 0 if the page stays raw."""
        sizes = np.zeros(len(page_sizes), np.int64)
        if self.slot_bytes and total(page_sizes) >= self.least_bytes:
            for raw, packed in self.slot_bytes.items():
                sizes[page_sizes == raw] = packed
        return sizes

    def geometry(self, page_bytes: Sequence[int], budget_bytes: int) -> Geometry:
        """Choose slabs that the largest packed slots fill, and that waste little on their raw pages."""
        if not self.slot_bytes:
            return arena_geometry(page_bytes, budget_bytes)
        raw, packed = max(self.slot_bytes.items())
        fewest = -(-max(page_bytes) // packed)
        unit = min((slots * packed for slots in range(fewest, fewest + 3)), key=lambda size: size % raw / size)
        # In a small tier they are smaller than usual, or the few that lie part empty would eat into the gain.
        slab_bytes = arena_geometry([unit], budget_bytes // 4).slab_bytes
        return Geometry(slab_bytes, budget_bytes // slab_bytes)


RAW = Packing({})


def default_packing(layout: Layout, device: str) -> Packing:
    """Return the packing to use by default: none except on CUDA, since a CPU packs far more slowly than it copies."""
    return Packing.of(layout) if device.startswith("cuda") else RAW
