"""The array types that the core passes around."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Tokens = NDArray[np.uint32]

NO_INTS: Ints = np.empty(0, np.int64)


def spans(starts: Ints, counts: Ints) -> Ints:
    """The ranges `start .. start + count`, end to end."""
    ends = counts.cumsum()
    flat: Ints = np.arange(counts.sum()) + (starts - ends + counts).repeat(counts)
    return flat
