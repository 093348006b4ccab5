"""What an engine makes its keys from: the coordinator's latest KeyState, and the weights that it has loaded."""

import json
import os
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from kvtide.core.pages.keys import Key, digest
from kvtide.core.pages.labels import tenant_number
from kvtide.core.protocol.connector import Claim
from kvtide.core.protocol.epochs import EVERYTHING, MASKS, TENANT_PART, VACANT, Epochs, tenant_part
from kvtide.core.protocol.host import KeyState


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
        """Return the tenant that a lease's salt names. It is empty for any other salt, which means the operator."""
        return self.tenants.get(cache_salt[:TENANT_PART], "")

    def invalidated_since(self, earlier: KeyState) -> Callable[[int], bool] | None:
        """Return a test of whether a label has been invalidated since `earlier`, or None if no label has.

        A service that starts cold has a new epoch too, but nobody has asked it to empty the engines' own caches. It may
        have numbered its tenants anew, though, and then a later invalidation would miss the old labels.
        """
        rows = self.key_state.epochs.reshape(-1, 3)
        new = ~np.isin(rows[:, 2], earlier.epochs[2::3])
        if set(self.key_state.holders).isdisjoint(earlier.holders):
            new &= rows[:, 0] != EVERYTHING
        by_mask = {mask: set(rows[new & (rows[:, 0] == mask), 1].tolist()) for mask in MASKS}
        renumbered = {number for number, _ in set(enumerate(earlier.tenants)) - set(enumerate(self.key_state.tenants))}
        if not (renumbered or any(by_mask.values())):
            return None

        @cache
        def covers(label: int) -> bool:
            return tenant_number(label) in renumbered or any(label & mask in bits for mask, bits in by_mask.items())

        return covers


class Identity:
    """Engines with equal parameters and settings use one key, whether they started with them or were updated in place.

    An engine proposes the key of its files for the parameters that it started with, and for any others a key that is
    made from their digest. The coordinator publishes the first proposal for each, and every engine then uses that one.
    """

    def __init__(self, settings: Key, files_key: Key | None, parameters: Key | None) -> None:
        """`settings` covers all that changes KV apart from the parameters. The others are None if they are unknown."""
        self._settings = settings
        self._first_parameters = parameters
        self._files_key = files_key
        self._parameters = parameters
        self._private = files_key or private_key()  # for as long as the parameters are unknown

    def update(self, parameters: Key | None) -> bool:
        """Take a new digest, after a sign that the weights may have changed. Returns whether they have, or may have."""
        changed = parameters is None or parameters != self._parameters
        self._parameters = parameters
        self._private = private_key()
        return changed

    def key(self, key_context: KeyContext) -> Key:
        if self._parameters is None:
            return self._private
        weights = self._weights(self._parameters)
        files_key = self._files_key if self._parameters == self._first_parameters else None
        return key_context.model_keys.get(weights) or files_key or weights

    def claim(self, key_context: KeyContext) -> Claim | None:
        return None if self._parameters is None else Claim(self._weights(self._parameters), self.key(key_context))

    def _weights(self, parameters: Key) -> Key:
        return digest(b"loaded", self._settings, parameters)


def settings_digest(*settings: object) -> Key:
    return digest(json.dumps(settings, default=str).encode())


def private_key() -> Key:
    """Return a key that no other process has, so that nothing under it is shared."""
    return os.urandom(32)
