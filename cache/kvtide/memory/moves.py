"""Moving pages within host memory."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvtide.core.pages.arrays import Ints
from kvtide.core.pages.pool import Effect, Moved

# A store waits for the moves that make its room, and one core copies several times more slowly than the link.
_SHARED_BYTES = 16 << 20
_THREADS = 4


def apply_moves(memory: NDArray[np.uint8], effects: list[Effect]) -> None:
    """Copy the pages that the pool has moved. Within one effect, no target overlaps a source."""
    for effect in effects:
        if isinstance(effect, Moved):
            move = partial(_move, memory, effect.size)
            ends = np.stack([effect.sources, effect.targets], axis=1)
            if effect.size * len(ends) < _SHARED_BYTES:
                move(ends)
                continue
            with ThreadPoolExecutor(_THREADS, "kvtide-move") as threads:
                list(threads.map(move, np.array_split(ends, _THREADS)))


def _move(memory: NDArray[np.uint8], size: int, ends: Ints) -> None:
    for source, target in ends.tolist():
        memory[target : target + size] = memory[source : source + size]
