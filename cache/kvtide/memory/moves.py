"""Moving pages within host memory."""

import numpy as np
from numpy.typing import NDArray

from kvtide.core.ledger import Effect, Moved


def apply_moves(memory: NDArray[np.uint8], effects: list[Effect]) -> None:
    for effect in effects:
        if isinstance(effect, Moved):
            for source, target in zip(effect.sources.tolist(), effect.targets.tolist(), strict=True):
                memory[target : target + effect.size] = memory[source : source + effect.size]
