"""The coordinator's view of the store: which keys it has, which hits came from it, and the host tiers' leases."""

from itertools import islice

from kvtide.core.coordinator.cluster import Cluster, NodeView
from kvtide.core.coordinator.outputs import KeysChanged, Outbox, TiersReset
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.store_epochs import StoreEpochs
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.keys import Key
from kvtide.core.protocol.host import HostReport
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.store import STORE, StoreLease, StoreState

MAX_LOADED = 1 << 17


class StoreView:
    """Every host tier knows the store's keys. One of them, the leader, reports them."""

    def __init__(self, epochs: StoreEpochs, cluster: Cluster, outbox: Outbox) -> None:
        self.epochs = epochs
        self._cluster = cluster
        self._outbox = outbox
        self._leader: NodeView | None = None
        self._leased_at = -1  # the `attempts` of the epochs when the leases were last sent
        self._loaded: dict[Key, None] = {}  # blocks that have come from the store and that no request has hit yet

    @property
    def state(self) -> StoreState:
        return (self._leader and self._leader.state.store) or StoreState()

    @property
    def unwritten_pages(self) -> int:
        return sum(node.state.store.unwritten_pages for node in self._cluster.nodes.values() if node.state.store)

    @property
    def is_listed(self) -> bool:
        """Whether every host tier has had its first look at the store, and the leader has reported it."""
        nodes = [node.state.store for node in self._cluster.nodes.values() if node.incarnation]
        return not nodes or (self.state.leads and all(store and store.listed for store in nodes))

    def begin(self, *, warm: bool) -> None:
        self.epochs.begin(warm=warm)
        self._leased_at = -1

    def host_changed(self, node: NodeView) -> None:
        self._leased_at = -1
        if node is self._leader:
            self._lead(None)

    def host_reported(self, node: NodeView, report: HostReport) -> None:
        if node is self._leader and report.store_changes:
            self._cluster.directory.apply(self._cluster.store_tier, report.store_changes)
            self._outbox.keys(KeysChanged(STORE, "REMOTE", report.store_changes))
        self._loaded.update(dict.fromkeys(key[:32] for key in report.store_loaded))
        if len(self._loaded) > MAX_LOADED:
            self._loaded = dict.fromkeys(islice(self._loaded, len(self._loaded) - MAX_LOADED // 2, None))

    def poll(self, now_s: float) -> None:
        if not self.epochs.poll(now_s) and self._leased_at == self.epochs.attempts:
            return
        self._leased_at = self.epochs.attempts
        nodes = [node for node in self._cluster.nodes.values() if node.incarnation]
        best = min(nodes, key=lambda node: (_has_failed(node), node is not self._leader), default=None)
        if best is not self._leader:
            self._lead(best)
        for node in nodes:
            self._outbox.send(node.name, StoreLease(self.epochs.valid_s(now_s), self.epochs.is_shared, node is best))

    def started(self, entry: RequestState, footprint: Footprint) -> None:
        """Note how much of a request's hit has come from the store, and how much more the store has."""
        keys, size, cluster = entry.request.keys, footprint.block_size, self._cluster
        blocks = entry.hit.tokens // size
        loaded = [key for key in keys[:blocks] if key in self._loaded] if self._loaded else []
        if not entry.lease_ttl_s:  # the request that follows a lease is the one that is counted
            for key in loaded:
                del self._loaded[key]
        known_tokens = 0
        if blocks < len(keys) and cluster.directory.tiers_of(keys[blocks]) & cluster.store_tier:
            known_tokens = cluster.directory.match(Prefix.of(entry.request, footprint), footprint).tokens(
                cluster.store_tier
            )
        # A hit has only the last pages of a window, which stand for all the blocks before them.
        is_whole = loaded and len(footprint.sliding) == len(footprint.sizes)
        entry.found_in_store(entry.hit.tokens if is_whole else len(loaded) * size, known_tokens)

    def _lead(self, node: NodeView | None) -> None:
        self._leader = node
        self._cluster.forget_store_keys()
        self._outbox.keys(TiersReset(STORE))


def _has_failed(node: NodeView) -> bool:
    return bool(node.state.store and node.state.store.failure)
