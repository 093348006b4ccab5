"""The model key of an engine, which follows the weights that it has loaded."""

import json
import os

from kvtide.core.pages.keys import Key, digest
from kvtide.core.protocol.connector import Claim
from kvtide_service.connectors.key_context import KeyContext


class Identity:
    """Engines with equal parameters and settings use one key, whether they started with them or were updated in place.

    An engine proposes the key of its files for the parameters that it started with, and for any others a key that is
    made from their digest. The coordinator publishes the first proposal for each, and every engine then uses that one.
    """

    def __init__(self, settings: Key, files_key: Key | None, parameters: Key | None) -> None:
        """`settings` covers all that changes KV apart from the parameters. The others are None if they are unknown."""
        self._settings, self._first = settings, (parameters, files_key)
        self._parameters = parameters
        self._private = files_key or private_key()  # for as long as the parameters are unknown

    def update(self, parameters: Key | None) -> bool:
        """Take a new digest, after a sign that the weights may have changed. Returns whether they have, or may have."""
        changed, self._parameters = parameters is None or parameters != self._parameters, parameters
        self._private = private_key()
        return changed

    def key(self, key_context: KeyContext) -> Key:
        if self._parameters is None:
            return self._private
        weights, (first, files_key) = self._weights(self._parameters), self._first
        return key_context.model_keys.get(weights) or (self._parameters == first and files_key) or weights

    def claim(self, key_context: KeyContext) -> Claim | None:
        return None if self._parameters is None else Claim(self._weights(self._parameters), self.key(key_context))

    def _weights(self, parameters: Key) -> Key:
        return digest(b"loaded", self._settings, parameters)


def settings_digest(*settings: object) -> Key:
    return digest(json.dumps(settings, default=str).encode())


def private_key() -> Key:
    """One that no other process arrives at."""
    return os.urandom(32)
