"""The coordinator's state machine. It does no I/O and reads no clock, and all that it knows is soft state."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count

from kvtide.core.coordinator.cache_ops import VACANT_SHARE, CacheOps
from kvtide.core.coordinator.cluster import Cluster, NodeView, RankView
from kvtide.core.coordinator.config import CoordinatorConfig, Shared
from kvtide.core.coordinator.handover import Handovers
from kvtide.core.coordinator.key_state import KeyStates
from kvtide.core.coordinator.outputs import KeysChanged, Medium, Outbox, Outputs, Target, TiersReset
from kvtide.core.coordinator.prefix_directory import Tiers
from kvtide.core.coordinator.registry import Registry
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.served_model import ServedModel
from kvtide.core.coordinator.store import StoreView
from kvtide.core.coordinator.store_epochs import StoreEpochs
from kvtide.core.pages.arrays import Tokens
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.labels import TENANT
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.connector import Relayed
from kvtide.core.protocol.epochs import Epochs, Scope
from kvtide.core.protocol.host import NO_KEY_STATE, HostReport, HostState, KeyState
from kvtide.core.protocol.rank import RankReport

TICK_S = 0.25  # between polls, while there is a request or an engine


class Coordinator:
    """Give it reports with `handle`, and requests through its `models`. Then call `poll`, which returns what to do."""

    def __init__(self, config: CoordinatorConfig, incarnation: int) -> None:
        self.config = config
        self.shares = config.shares  # its parts hold this dict. A tenant that is removed stays, with VACANT_SHARE
        self._weights = config.weights
        self.models: list[ServedModel] = []
        self.cluster = Cluster()
        self.counters: Counter[str] = Counter()
        self.retired_tokens: Counter[str] = Counter()  # the `tokens` of the models that have aged out
        self.handles = count(incarnation)
        self.epochs = Epochs(config.weights, incarnation, unnamed_first=bool(config.secret))
        self.key_states = KeyStates(self.epochs, self.cluster.nodes, incarnation, config.secret)
        self._outbox = Outbox(config.key_notices)
        parts = self.shares, self.epochs, self.key_states, self.entries, self.handles, self._outbox
        self.cache_ops = CacheOps(self.cluster.ranks, *parts)
        self.store: StoreView | None = None
        if config.store_sync_s:
            epochs = StoreEpochs(config.store_sync_s, self.epochs, self.key_states, self.cache_ops, self._outbox)
            self.store = StoreView(epochs, self.cluster, self._outbox)
        self._shared = Shared(
            config,
            self.shares,
            incarnation,
            self.cluster,
            self.epochs,
            self.cache_ops,
            self.counters,
            self._outbox,
            self.store,
        )
        self.registry = Registry(self, self._outbox)
        self._handovers = Handovers(self.cluster, self.cache_ops, self.entries)
        self._model_of: dict[int, ServedModel] = {}  # by rank

    def entries(self) -> Iterator[RequestState]:
        return (entry for model in self.models for entry in model.entries.values())

    def model_named(self, name: str) -> ServedModel | None:
        return next((model for model in self.models if model.name == name), None)

    def prompt_tokens(self) -> Counter[str]:
        """Return the `tokens` of all the models that it has ever served."""
        return sum((model.tokens for model in self.models), self.retired_tokens.copy())

    def hit_rate_estimates(self) -> dict[float, float]:
        """Return the mean of the models' estimates, weighted by their prompts' tokens."""
        weights = {model: max(1, model.tokens.total()) for model in self.models}
        rates = defaultdict[float, float](float)
        for model, weight in weights.items():
            for size, rate in model.hit_stats.estimates().items():
                rates[size] += rate * (weight / sum(weights.values()))
        return rates

    def is_idle(self, node: str) -> bool:
        """Whether no request runs there, is suspended there or has a lease there, and no prefix is yet to leave."""
        if self.cluster.nodes.get(node) in self._handovers.pending:
            return False
        here = {index for index, rank in self.cluster.ranks.items() if rank.node.name == node}
        return all(here.isdisjoint((entry.rank, entry.suspended_on, entry.pinned_rank)) for entry in self.entries())

    # Changes to the cluster.

    def serve(self, name: str, footprint: Footprint) -> ServedModel:
        self.models.append(ServedModel(name, footprint, self._shared))
        return self.models[-1]

    def retire(self, model: ServedModel) -> None:
        """Forget a model that has no rank and no request. The tiers evict its pages as they need the room."""
        self.models.remove(model)
        self.retired_tokens += model.tokens

    def add_rank(
        self, model: ServedModel, index: int, incarnation: int, node: str, max_tokens: int, pid: int = 0
    ) -> RankView:
        rank = RankView(index, incarnation, self.cluster.node(node), model.footprint, max_tokens, pid=pid)
        rank.served_name = model.name
        self.cluster.add_rank(rank)
        self._model_of[index] = model
        model.ranks.add(rank)
        self.cache_ops.send_eviction_config(index)
        self._outbox.keys(TiersReset(index))
        return rank

    def rank_lost(self, index: int, now_s: float, generated: Callable[[int], Tokens]) -> None:
        """Remove a rank, and all that share experts with it, so that a request is blamed once for their restart."""
        model = self._model_of[index]
        lost = list(model.ranks.all.values()) if self.config.expert_parallel else [self.cluster.ranks[index]]
        for rank in lost:
            del self._model_of[rank.index]
            model.rank_lost(rank, now_s, generated)
            self.cluster.remove_rank(rank)
            self._lost(rank.index)

    def add_host(
        self,
        name: str,
        incarnation: int,
        holder: str = "",
        key_state: KeyState = NO_KEY_STATE,
        address: object = None,
        pid: int = 0,
    ) -> None:
        """Record a node's new host tier, or that it has none if `incarnation` is 0."""
        node = self.cluster.node(name)
        node.host_changed(incarnation, holder, key_state, address, pid)
        self.cluster.forget_keys(node)
        self._host_state(node, HostState())
        self.registry.host_lost(name)
        self._lost(name)
        if self.store:
            self.store.host_changed(node)
        self.cache_ops.send_key_state()

    def drain(self, name: str, *, draining: bool, now_s: float = 0, by_s: float = math.inf) -> None:
        """Begin or end a node's drain. Its processes will be stopped at `by_s`, or sooner once it `is_idle`."""
        if node := self.cluster.nodes.get(name):
            node.draining = draining
            node.hurry_at_s = (now_s + by_s) / 2
            node.drained_by_s = by_s
            self._handovers.drain_changed(node)
            for model in self.models:
                model.ranks.changed_all()

    def remove_node(self, name: str, now_s: float) -> None:
        self.registry.node_removed(name, now_s)
        self.cluster.remove_node(name)

    def begin(self) -> bool:
        """Call it once the host tiers are there, before the first request. Returns whether the cache is warm."""
        tenants = self.epochs.tenants
        warm = self.key_states.begin()
        if self.store:
            self.store.begin(warm=warm)
        if self.epochs.tenants != tenants:  # the ranks have been told the shares by other numbers
            for index in self.cluster.ranks:
                self.cache_ops.send_eviction_config(index)
        self.cache_ops.send_key_state()
        self._apply_weights(-math.inf)
        return warm

    def set_weights(self, weights: Mapping[str, float], now_s: float) -> None:
        """Follow a new list of the tenants. It must have the first tenant of the config."""
        self._weights = weights
        if self.key_states.begun:  # until then the tenants' numbers are not known
            self._apply_weights(now_s)

    def _apply_weights(self, now_s: float) -> None:
        """Give the tenants their new shares, and a new epoch to each that is added or removed.

        So a name that is used again starts with an empty cache. With a store, an added tenant keeps its epoch, since
        other services may already have that tenant.
        """
        shares = self.config._replace(weights=self._weights).shares
        before = {tenant: share for tenant, share in self.shares.items() if share != VACANT_SHARE}
        if shares == before:
            return
        self.shares.update(dict.fromkeys(before, VACANT_SHARE) | shares)
        self.cache_ops.prefix_breaks.set_shares(self.shares)
        self.epochs.add(shares)
        for model in self.models:
            model.queue.set_shares(shares)
        for index in self.cluster.ranks:
            self.cache_ops.send_eviction_config(index)
        gone = sorted(before.keys() - shares.keys())
        if self.store:
            self.store.epochs.follow_tenants()
            for tenant in gone:
                self.cache_ops.invalidate(Scope(tenant), TENANT, now_s)
            self.cache_ops.send_key_state()
            return
        with self.cache_ops.rekeying():  # one KeyState for all, since each lists every tenant
            for tenant in sorted(before.keys() ^ shares.keys()):
                self.epochs.begin(self.epochs.label(Scope(tenant)), TENANT, now_s)
        self.cache_ops.purge_tenants(gone)

    # Messages in, and messages out.

    def handle(self, source: Target, message: RankReport | HostReport | Relayed, now_s: float) -> bool:
        """Take in what a rank or a host tier has sent. Returns whether `poll` now has something to do."""
        if isinstance(message, RankReport):
            return self._rank_report(int(source), message, now_s) or bool(self._outbox.notices)
        if isinstance(message, HostReport):
            self._host_report(self.cluster.nodes[str(source)], message)
            return bool(message.outcomes or self._outbox.notices)
        self.registry.handle(str(source), message, now_s)
        return True

    def poll(self, now_s: float) -> Outputs:
        """Act on the time, and on all that has happened since the last call."""
        if self.store:
            self.store.poll(now_s)
        self.cache_ops.poll(now_s)
        self.registry.poll(now_s)
        for model in self.models:
            model.poll(now_s)
        if self._handovers.pending:
            self._handovers.poll(now_s)
        outbox = self._outbox
        answered = self.registry.engines and self.registry.deliver(now_s)
        # An external rank's answer may let a waiting request go on.
        wake_at_s = now_s if answered and any(model.queue for model in self.models) else self._wake_at_s(now_s)
        outputs = Outputs(outbox.messages, outbox.notices, wake_at_s)
        outbox.messages = []
        outbox.notices = []
        return outputs

    def _wake_at_s(self, now_s: float) -> float:
        if deadlines_s := [model.next_deadline_s for model in self.models if model.entries]:
            return min(now_s + TICK_S, *deadlines_s)
        if self.registry.needs_polls or self._handovers.pending:
            return now_s + TICK_S
        return min((model.order.wake_at_s for model in self.models), default=math.inf)

    def _rank_report(self, index: int, report: RankReport, now_s: float) -> bool:
        """Returns whether its events have left a message to send, or may let a request or an operation go on."""
        incarnation, events, state, changes = report
        rank = self.cluster.ranks.get(index)
        if rank is None or rank.incarnation != incarnation:
            return False
        model, previous = self._model_of[index], rank.state
        rank.state = state
        if state.device.total != previous.device.total:
            model.tiers_resized()
        model.order.rank_reported(rank, previous, now_s)
        model.ranks.changed(rank)
        if state.clock != previous.clock:
            model.eviction.catch_up(state.clock)
        for event in events:
            model.handle(rank, event, now_s)
        if changes:
            self._keys_changed(index, "GPU", rank.tier, changes)
        return bool(events and (self._outbox.messages or model.queue or model.moves.open or self.cache_ops.tasks))

    def _host_report(self, node: NodeView, report: HostReport) -> None:
        if node.incarnation == report.incarnation:
            self._host_state(node, report.state)
            if report.changes:
                self._keys_changed(node.name, "CPU", node.host_tier, report.changes)
            if report.disk_changes:
                self._keys_changed(node.name, "STORAGE", node.disk_tier, report.disk_changes)
            if self.store:
                self.store.host_reported(node, report)
            for outcome in report.outcomes:
                node.stages.pop(outcome.handle, None)
                self.cache_ops.answered(node.name, outcome)

    def _host_state(self, node: NodeView, state: HostState) -> None:
        if state.host.total != node.state.host.total:
            for model in self.models:
                model.tiers_resized()
        node.state = state

    def _keys_changed(self, owner: Target, medium: Medium, tier: Tiers, changes: Sequence[Change]) -> None:
        self.cluster.directory.apply(tier, changes)
        if self._outbox.wants_key_notices:
            self._outbox.notices.append(KeysChanged(owner, medium, changes))

    def _lost(self, target: Target) -> None:
        """Drop the messages and operations for a lost process, so that its replacement does not get them."""
        self._outbox.messages = [(other, message) for other, message in self._outbox.messages if other != target]
        self.cache_ops.lost(target)
        self._outbox.keys(TiersReset(target))
