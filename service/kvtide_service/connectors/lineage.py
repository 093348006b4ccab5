"""The epochs that an engine's keys descend from, as the coordinator's latest Memo has them."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from kvtide.core.epochs import BY_MODEL, MASKS, Epochs
from kvtide.core.messages import Memo


class Lineage(NamedTuple):
    memo: Memo
    epochs: Epochs

    @classmethod
    def of(cls, memo: Memo) -> Self:
        epochs = Epochs(memo.tenants, 0, 1)
        if memo.version:
            epochs.restore(memo)
        return cls(memo, epochs)

    def invalidated_since(self, earlier: Memo) -> Callable[[int], bool] | None:
        """Tells whether a label has been, if any has.

        A service that starts cold has a new epoch too, but nobody has asked it to empty the engines' own caches.
        """
        rows = self.memo.epochs.reshape(-1, 3)
        new = ~np.isin(rows[:, 2], earlier.epochs[2::3])
        if set(self.memo.holders).isdisjoint(earlier.holders):
            new &= rows[:, 0] != BY_MODEL
        by_mask = {mask: set(rows[new & (rows[:, 0] == mask), 1].tolist()) for mask in MASKS}
        if not any(by_mask.values()):
            return None
        return cache(lambda label: any(label & mask in bits for mask, bits in by_mask.items()))
