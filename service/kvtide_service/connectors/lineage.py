"""What an engine makes its keys from, as the coordinator's latest Memo has it: epochs, tenants and model keys."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from kvtide.core.epochs import BY_MODEL, MASKS, VACANT, Epochs
from kvtide.core.keys import Key
from kvtide.core.labels import TENANT_SHIFT
from kvtide.core.messages import Memo
from kvtide.core.salts import TENANT_PART, tenant_part


class Lineage(NamedTuple):
    memo: Memo
    epochs: Epochs
    model_keys: dict[Key, Key]  # by the digest of loaded weights
    tenants: dict[str, str]  # by the start of their salts. The operator has none

    @classmethod
    def of(cls, memo: Memo) -> Self:
        epochs = Epochs(memo.tenants or [""], 0, 1)
        if memo.version:
            epochs.restore(memo)
        tenants = {tenant_part(memo.secret, name): name for name in memo.tenants if name not in ("", VACANT)}
        return cls(memo, epochs, dict(memo.model_keys), tenants)

    def tenant_of(self, cache_salt: str) -> str:
        """Empty for a request that has no lease's salt, which is the operator's."""
        return self.tenants.get(cache_salt[:TENANT_PART], "")

    def invalidated_since(self, earlier: Memo) -> Callable[[int], bool] | None:
        """Tells whether a label has been, if any has.

        A service that starts cold has a new epoch too, but nobody has asked it to empty the engines' own caches. It may
        have numbered its tenants anew, though, and then a later invalidation would miss the old labels.
        """
        rows = self.memo.epochs.reshape(-1, 3)
        new = ~np.isin(rows[:, 2], earlier.epochs[2::3])
        if set(self.memo.holders).isdisjoint(earlier.holders):
            new &= rows[:, 0] != BY_MODEL
        by_mask = {mask: set(rows[new & (rows[:, 0] == mask), 1].tolist()) for mask in MASKS}
        renumbered = {number for number, _ in set(enumerate(earlier.tenants)) - set(enumerate(self.memo.tenants))}
        if not (renumbered or any(by_mask.values())):
            return None

        @cache
        def covers(label: int) -> bool:
            return label >> TENANT_SHIFT in renumbered or any(label & mask in bits for mask, bits in by_mask.items())

        return covers
