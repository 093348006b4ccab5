"""Packs and unpacks a page on a CPU, in the format of the kernels."""

import numpy as np
from numpy.typing import NDArray

from kvtide.core.packing import ESCAPE, FAR, NEAR, TILE, PackedFormat

Bytes = NDArray[np.uint8]


def pack(page: Bytes, slot: Bytes, form: PackedFormat) -> bool:
    """Write `page` (uint8 [page_bytes]) into `slot`, unless it has too many exceptions. Returns whether it did."""
    values, firsts = page.view("<u2"), np.arange(0, form.values, TILE)
    exponents = np.zeros((len(firsts), TILE), np.uint8)
    exponents.ravel()[: form.values] = values >> 7
    mean = exponents.sum(axis=1, dtype=np.uint32) // np.diff(firsts, append=form.values)
    tops = np.minimum(exponents.max(axis=1), mean + np.array([[NEAR], [FAR]])).astype(np.uint8)
    distances = tops[:, :, None] - exponents  # they wrap, so an exponent above its window is far below it
    distances.reshape(2, -1)[:, form.values :] = 0
    counts = (distances >= ESCAPE).sum(axis=2, dtype=np.uint16)
    better = counts.argmin(axis=0), np.arange(len(firsts))
    top, counts = tops[better], counts[better].astype(np.int64)
    if (count := int(counts.sum())) > form.size_bytes - form.exceptions:
        return False
    codes = distances[better].ravel()[: form.codes]
    escaped = np.flatnonzero(codes >= ESCAPE)
    codes[escaped] = ESCAPE
    slot[: form.values] = values >> 8 & 0x80 | values & 0x7F
    slot[form.values :] = 0
    slot[form.codes : form.tiles] = codes.view("<u2") >> 4 | codes.view("<u2")  # the low byte has both codes
    slot[form.tiles : form.exceptions].view("<u4")[:] = np.append((counts.cumsum() - counts) << 8 | top, count)
    slot[form.exceptions :][:count] = exponents.ravel()[escaped]
    return True


def unpack(slot: Bytes, form: PackedFormat) -> Bytes:
    """The page, uint8 [page_bytes]."""
    low, pairs = slot[: form.values].astype("<u2"), slot[form.codes : form.tiles].astype("<u2")
    tiles = slot[form.tiles : form.count_at].view("<u4")
    codes = ((pairs << 4 | pairs) & 0x0F0F).view(np.uint8)[: form.values]
    exponents = tiles.astype(np.uint8).repeat(TILE)[: form.values] - codes
    escaped = np.flatnonzero(codes == ESCAPE)
    tile = escaped // TILE
    nth = np.arange(len(tile)) - tile.searchsorted(tile)
    exponents[escaped] = slot[form.exceptions :][(tiles[tile] >> 8) + nth]
    page: Bytes = ((low & 0x80) << 8 | exponents.astype("<u2") << 7 | low & 0x7F).view(np.uint8)
    return page
