"""Packs and unpacks a page on a CPU, in the format of the kernels."""

import numpy as np
from numpy.typing import NDArray

from kvtide.core.packing import ESCAPE, FAR, NEAR, TILE, PackedFormat

Bytes = NDArray[np.uint8]


def pack(page: Bytes, slot: Bytes, form: PackedFormat) -> bool:
    """Write `page` (uint8 [page_bytes]) into `slot`, unless it has too many exceptions. Returns whether it did."""
    values, firsts = page.view("<u2"), np.arange(0, form.values, TILE)
    exponents = (values >> 7).astype(np.uint8)
    largest = np.maximum.reduceat(exponents, firsts)
    mean = np.add.reduceat(exponents, firsts, dtype=np.uint32) // np.diff(firsts, append=form.values)
    tops = [np.minimum(largest, mean + reach).astype(np.uint8) for reach in (NEAR, FAR)]
    near, far = (np.add.reduceat(_codes(exponents, top) == ESCAPE, firsts, dtype=np.uint32) for top in tops)
    top, counts = np.where(far < near, tops[1], tops[0]), np.minimum(near, far)
    if (count := int(counts.sum())) > form.size_bytes - form.exceptions:
        return False
    codes = np.zeros(form.codes, np.uint8)
    codes[: form.values] = _codes(exponents, top)
    slot[: form.values] = page[1::2] & 0x80 | page[::2] & 0x7F
    slot[form.values :] = 0
    slot[form.codes : form.tiles] = codes[::2] | codes[1::2] << 4
    slot[form.tiles : form.exceptions].view("<u4")[:] = np.append((counts.cumsum() - counts) << 8 | top, count)
    slot[form.exceptions :][:count] = exponents[codes[: form.values] == ESCAPE]
    return True


def unpack(slot: Bytes, form: PackedFormat) -> Bytes:
    """The page, uint8 [page_bytes]."""
    low, pairs = slot[: form.values].astype("<u2"), slot[form.codes : form.tiles]
    tiles = slot[form.tiles : form.count_at].view("<u4")
    codes = np.stack([pairs & 15, pairs >> 4], axis=1).ravel()[: form.values]
    exponents = tiles.astype(np.uint8).repeat(TILE)[: form.values] - codes
    escaped = np.flatnonzero(codes == ESCAPE)
    tile = escaped // TILE
    nth = np.arange(len(tile)) - tile.searchsorted(tile)
    exponents[escaped] = slot[form.exceptions :][(tiles[tile] >> 8) + nth]
    page: Bytes = ((low & 0x80) << 8 | exponents.astype("<u2") << 7 | low & 0x7F).view(np.uint8)
    return page


def _codes(exponents: Bytes, tops: Bytes) -> Bytes:
    """The difference wraps, so an exponent above its window is far below it."""
    codes: Bytes = np.minimum(tops.repeat(TILE)[: len(exponents)] - exponents, ESCAPE)
    return codes
