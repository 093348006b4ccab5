"""What an engine makes its keys from, as the coordinator's latest Memo has it: epochs, tenants and model keys."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import TENANT_SHIFT
from kvtide.core.protocol.epochs import BY_MODEL, MASKS, VACANT, Epochs
from kvtide.core.protocol.host import KeyState
from kvtide.core.protocol.salts import TENANT_PART, tenant_part


class KeyContext(NamedTuple):
    key_state: KeyState
    epochs: Epochs
    model_keys: dict[Key, Key]  # by the digest of loaded weights
    tenants: dict[str, str]  # by the start of their salts. The operator has none

    @classmethod
    def of(cls, key_state: KeyState) -> Self:
        epochs = Epochs(key_state.tenants or [""], 0)
        if key_state.version:
            epochs.restore(key_state)
        tenants = {tenant_part(key_state.secret, name): name for name in key_state.tenants if name not in ("", VACANT)}
        return cls(key_state, epochs, dict(key_state.model_keys), tenants)

    def tenant_of(self, cache_salt: str) -> str:
        """Empty for a request that has no lease's salt, which is the operator's."""
        return self.tenants.get(cache_salt[:TENANT_PART], "")

    def invalidated_since(self, earlier: KeyState) -> Callable[[int], bool] | None:
        """Tells whether a label has been, if any has.

        A service that starts cold has a new epoch too, but nobody has asked it to empty the engines' own caches. It may
        have numbered its tenants anew, though, and then a later invalidation would miss the old labels.
        """
        rows = self.key_state.epochs.reshape(-1, 3)
        new = ~np.isin(rows[:, 2], earlier.epochs[2::3])
        if set(self.key_state.holders).isdisjoint(earlier.holders):
            new &= rows[:, 0] != BY_MODEL
        by_mask = {mask: set(rows[new & (rows[:, 0] == mask), 1].tolist()) for mask in MASKS}
        renumbered = {number for number, _ in set(enumerate(earlier.tenants)) - set(enumerate(self.key_state.tenants))}
        if not (renumbered or any(by_mask.values())):
            return None

        @cache
        def covers(label: int) -> bool:
            return label >> TENANT_SHIFT in renumbered or any(label & mask in bits for mask, bits in by_mask.items())

        return covers
