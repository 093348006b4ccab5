"""What the next coordinator needs in order to trust and to find what the tiers still hold."""

from kvtide.core.coordinator.cluster import NodeView
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.epochs import Epochs, cache_salt
from kvtide.core.protocol.host import NO_KEY_STATE, KeyState
from kvtide.core.protocol.store import MAX_MODEL_KEYS, STORE, SharedKeys, with_model_keys


class KeyStates:
    """Every host tier keeps the latest KeyState, on its disk if it has one. An Invalidate succeeds once all have it.

    So a new coordinator has heard of every invalidation if every holder that the newest KeyState names is present.
    If one is missing it begins a new epoch, and the cache is cold. A store counts as a holder that is always missing,
    since only the store itself knows what other services have invalidated.
    """

    def __init__(self, epochs: Epochs, nodes: dict[str, NodeView], incarnation: int, secret: bytes) -> None:
        self.begun = False
        self.uses_store = False
        self.secret = secret  # signs the leases' salts. Only a service whose engines have connectors has one
        self._secret_is_new = True  # no rank has been sent a salt that is signed with it
        self._epochs = epochs
        self._nodes = nodes
        self._version = incarnation
        self.model_keys: dict[Key, Key] = {}  # by the digest of loaded weights

    @property
    def holders(self) -> list[NodeView]:
        return [node for node in self._nodes.values() if node.incarnation]

    def begin(self) -> bool:
        """Call it once the host tiers are there, before the first request. Returns whether the cache is warm."""
        key_states = (node.key_state for node in self.holders)
        newest = max(key_states, key=lambda key_state: key_state.version, default=NO_KEY_STATE)
        self.begun = True
        self._version = max(self._version, newest.version)
        self.model_keys = dict(newest.model_keys)
        self.adopt_secret(newest.secret)
        if warm := bool(newest.version) and {*newest.holders} <= {node.holder for node in self.holders}:
            self._epochs.restore(newest)
        return warm

    def adopt_secret(self, earlier: bytes) -> bool:
        """Go on with an earlier coordinator's secret, so that the tenants keep their salts. Returns whether it does."""
        if adopted := bool(earlier and self.secret) and self._secret_is_new:
            self.secret = earlier
            self._secret_is_new = False
        return adopted

    def follow(self, shared: SharedKeys) -> None:
        """Take a store's secret and model keys."""
        self.uses_store = True
        self.model_keys = with_model_keys(shared.model_keys, self.model_keys)
        if self.secret and shared.secret:
            self.secret = shared.secret
            self._secret_is_new = False

    def cache_salt(self, tenant: str, salt: str) -> str:
        """Return a lease's signed salt. Until a rank is back no engine can see one, so the secret may still change."""
        if self._secret_is_new and any(node.ranks for node in self._nodes.values()):
            self._secret_is_new = False
        return cache_salt(self.secret, tenant, salt)

    def claim(self, weights: Key, model_key: Key) -> bool:
        """Record the model key that all engines use for these weights, unless one is known. Returns whether it did."""
        if weights in self.model_keys:
            return False
        self.model_keys[weights] = model_key
        if len(self.model_keys) > MAX_MODEL_KEYS:
            del self.model_keys[next(iter(self.model_keys))]
        return True

    def next(self) -> KeyState:
        self._version += 1
        holders = tuple(node.holder for node in self.holders) + ((STORE,) if self.uses_store else ())
        model_keys = tuple(self.model_keys.items())
        return KeyState(self._version, holders, self._epochs.tenants, self._epochs.table(), self.secret, model_keys)
