"""The engines behind a connector: which of them are ranks, and what they report."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.engine_hints import EngineHints
from kvtide.core.coordinator.engine_runs import EngineRuns
from kvtide.core.coordinator.external_rank import ExternalRank
from kvtide.core.coordinator.fit import MAX_UNFIT_S
from kvtide.core.coordinator.outputs import LogLine, Message, Outbox, PromptSeen, TiersReset
from kvtide.core.coordinator.request_state import Hit, RequestState
from kvtide.core.coordinator.served_model import ServedModel, Shape
from kvtide.core.coordinator.sharing import TierSharing
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.labels import tenant_number
from kvtide.core.pages.pool import Change
from kvtide.core.protocol import connector
from kvtide.core.protocol.epochs import BY_MODEL, Scope
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import EvictionConfig, Touch
from kvtide.errors import InputError

if TYPE_CHECKING:
    from kvtide.core.coordinator.coordinator import Coordinator

RECONNECT_S = 30.0  # for how long the leases of an engine without a link are kept: time for a host tier to restart
GONE_S = 2.0  # after an engine has hung up: time for it to dial again, and for its last answers to be sent
AGE_OUT_S = MAX_UNFIT_S  # for how long a model with no engine is kept: as long as its requests wait for one
MAX_MODELS = 64
MAX_NAME_BYTES = 1024  # of a served name, which may be a path
NO_ADDRESS = "a lease could not name it among the engines. Set `address` in its kv_connector_extra_config"

Reason = Literal["pool_too_small", "name_too_long", "too_many_models"]  # for refusing an engine
Link = tuple[str, int]  # a node, and the number that its host tier has given to an engine's connection


@dataclass(eq=False)
class Engine:
    hello: connector.EngineHello
    model: ServedModel
    shape: Shape
    view: RankView
    rank: ExternalRank
    link: Link | None = None
    has_reported: bool = False  # over this link. Until then it may be paused, for all that is known
    expires_s: float = math.inf  # while it has no link
    hung_up_s: float = math.inf  # when it ended its link itself
    requests: dict[int, RequestState] = field(default_factory=dict)  # that it has started


class RefusedEngine(NamedTuple):
    hello: connector.EngineHello
    reason: Reason
    cause: str  # in words


class Registry:
    """A served name exists from its first engine until a while after its last, and all its engines are its ranks.

    They may differ in everything but the name. An engine that is refused becomes a rank once the cause has gone.
    """

    def __init__(self, core: "Coordinator", outbox: Outbox) -> None:
        self.engines: dict[int, Engine] = {}  # by rank
        self.refused: dict[Link, RefusedEngine] = {}
        self.runs = EngineRuns()
        self.unused_since_s: dict[ServedModel, float] = {}  # the models that have no engine, the longest first
        self._core = core
        self._outbox = outbox
        self._hints = EngineHints(core.cache_ops.retention)
        self._sharing = TierSharing(core.cluster)
        self._by_link: dict[Link, Engine] = {}
        self._without_address: set[Engine] = set()  # they have no address, and are not alone
        self._cache_only: dict[Link, tuple[ServedModel, connector.ModelInfo]] = {}  # engines that are no ranks
        self._first_groups: object = None  # of the first engine's pages
        self._review_at_s = self._now_s = 0.0

    @property
    def needs_polls(self) -> bool:
        return bool(self.engines or self.refused or self.unused_since_s)

    def handle(self, node: str, relayed: connector.Relayed, now_s: float) -> None:
        core, link, message = self._core, (node, relayed.engine), relayed.message
        self._now_s = now_s
        with self._dropping_engine_on_error(link, now_s):
            if isinstance(message, connector.EngineReport):
                if engine := self._by_link.get(link):
                    self._engine_report(engine, message, relayed.clock, now_s)
            elif isinstance(message, connector.Claim):
                if core.key_states.claim(*message):
                    core.cache_ops.send_key_state()
            elif isinstance(message, connector.Clear):
                name = message.served_name
                self._log(LogLine("INFO", f"an engine of node {node[:8]} has invalidated the cache of {name[:256]!r}"))
                core.cache_ops.invalidate(Scope(next(iter(core.shares)), served_name=name), BY_MODEL, now_s)
            else:
                if engine := self._by_link.get(link):
                    engine.hung_up_s = now_s
                self._unlink(link)
                if isinstance(message, connector.EngineHello):
                    self._hello(link, message, now_s)
                elif message and message.served and not self._name_refusal(message.served.name):
                    self._cache_only[link] = (model := self._model_for(message.served)), message.served
                    self._list_versions(model)

    def host_lost(self, node: str) -> None:
        for link in [link for link in (*self._by_link, *self.refused, *self._cache_only) if link[0] == node]:
            self._unlink(link)

    def node_removed(self, node: str, now_s: float) -> None:
        for engine in [engine for engine in self.engines.values() if engine.view.node.name == node]:
            self._remove(engine, now_s)

    def poll(self, now_s: float) -> None:
        """Notice the engines that have gone silent, and remove those that have lost their links, and unused models."""
        self._now_s = now_s
        if now_s < self._review_at_s or not (self._cache_only or self.needs_polls):
            return
        self._review_at_s = now_s + connector.HEARTBEAT_S
        for engine in list(self.engines.values()):
            if engine.link is None:
                engine.view.engine_gone = now_s >= engine.hung_up_s + GONE_S
                engine.expires_s = min(engine.expires_s, now_s + RECONNECT_S)
            if engine.link is None and (not engine.rank.leases or now_s >= engine.expires_s):
                self._remove(engine, now_s)
            else:
                self._rank_report(engine, now_s)
        for model, since_s in list(self.unused_since_s.items()):
            if now_s - since_s >= AGE_OUT_S and not model.entries:
                self._retire(model)
        self._sharing.update(self._core.models, (served.name for _, served in self._cache_only.values()), now_s)
        for link, (hello, _, _) in list(self.refused.items()):
            if not self._refusal(hello):
                self.handle(link[0], connector.Relayed(link[1], hello, 0), now_s)

    def deliver(self, now_s: float) -> bool:
        """Take the messages for external ranks out of the outbox, and act on them. Returns whether there were any."""
        delivered = False
        while self._outbox.messages and self._deliver_once(now_s):  # an answer may cause further messages
            delivered = True
        return delivered

    def _deliver_once(self, now_s: float) -> bool:
        messages, self._outbox.messages = self._outbox.messages, []
        by_engine: dict[Engine, list[Message]] = defaultdict(list)
        for target, message in messages:
            if isinstance(target, str) or not (engine := self.engines.get(target)):
                self._outbox.send(target, message)
                continue
            by_engine[engine].append(message)
            if isinstance(message, EvictionConfig):
                self._outbox.send(engine.view.node.name, message)
        for engine, its_messages in by_engine.items():
            with self._dropping_engine_on_error(engine.link, now_s):
                for message in its_messages:
                    engine.rank.handle(message)
                self._rank_report(engine, now_s)
        return bool(by_engine)

    def _log(self, line: LogLine) -> None:
        self._outbox.notices.append(line)

    @contextmanager
    def _dropping_engine_on_error(self, link: Link | None, now_s: float) -> Iterator[None]:
        """End one engine's link if what it has said cannot be used, so that the error does not reach the others."""
        try:
            yield
        except Exception as error:
            if link is None:
                raise
            self._log(LogLine("ERROR", f"an engine of node {link[0][:8]} is dropped for an unusable message", error))
            if engine := self._by_link.get(link):
                self._remove(engine, now_s)
            self._outbox.send(link[0], connector.Expel(link[1], repr(error)))

    def _hello(self, link: Link, hello: connector.EngineHello, now_s: float) -> None:
        """Register an engine. One that reconnects keeps its rank and its leases, and lists its keys again."""
        known = [engine for engine in self.engines.values() if engine.view.node.name == link[0]]
        engine = next((engine for engine in known if _process(engine.hello) == _process(hello)), None)
        if engine:
            if engine.link:
                self._unlink(engine.link)
            engine.hello = hello
            engine.requests.clear()  # their ends may have been lost with the link
            self._core.cluster.forget_keys(engine.view)
            self._outbox.keys(TiersReset(engine.view.index))
            self._core.cache_ops.send_eviction_config(engine.view.index)  # its host tier may be new
        elif refusal := self._refusal(hello):
            reason, cause = refusal
            self._log(LogLine("ERROR", f"process {hello.pid} of node {link[0][:8]} is not taken as a rank: {cause}"))
            self.refused[link] = RefusedEngine(hello, reason, cause)
            return
        else:
            engine = self._add(link[0], hello, now_s)
        engine.link = link
        engine.expires_s = engine.hung_up_s = math.inf
        engine.view.engine_gone = False
        self._by_link[link] = engine
        self._set_model_key(engine, hello.served.model_key)
        self._rank_report(engine, now_s)

    def _model_for(self, served: connector.ModelInfo) -> ServedModel:
        self._first_groups = self._first_groups or served.paging.groups
        self._core.cluster.has_one_layout &= served.paging.groups == self._first_groups
        if model := self._core.model_named(served.name):
            return model
        if len(self._core.models) >= MAX_MODELS:
            self._retire(self._spare_models()[0])
        footprint = Footprint(served.paging.layout())
        sizes = f"{footprint.layout.bytes_per_token:,} bytes a token, blocks of {footprint.block_size}"
        self._log(LogLine("INFO", f"model {served.name!r} is served: {sizes}"))
        return self._core.serve(served.name, footprint)

    def _spare_models(self) -> list[ServedModel]:
        return [model for model in self.unused_since_s if not model.entries]

    def _retire(self, model: ServedModel) -> None:
        self._log(LogLine("INFO", f"model {model.name!r} has no engine, and is no longer served"))
        del self.unused_since_s[model]
        self._core.retire(model)

    def _list_versions(self, model: ServedModel) -> None:
        """Tell a model what its engines run, after one has come, gone or changed its weights."""
        versions = {served: list[RankView]() for owner, served in self._cache_only.values() if owner is model}
        for engine in self.engines.values():
            if engine.model is model:
                served = engine.hello.served._replace(model_key=engine.view.model_key or b"")
                versions.setdefault(served, []).append(engine.view)
        model.set_versions(versions)
        if versions:
            self.unused_since_s.pop(model, None)
        else:
            self.unused_since_s.setdefault(model, self._now_s)

    def _config_for(self, hello: connector.EngineHello) -> RankConfig:
        layout = hello.served.paging.layout()
        return RankConfig(layout, hello.pool_bytes, self._core.config.policy, hello.max_batch_size)

    def _name_refusal(self, name: str) -> tuple[Reason, str] | None:
        if (size := len(name.encode())) > MAX_NAME_BYTES:
            return "name_too_long", f"its served name has {size:,} bytes, and the limit is {MAX_NAME_BYTES:,}."
        if len(self._core.models) >= MAX_MODELS and not (self._core.model_named(name) or self._spare_models()):
            return "too_many_models", f"the service has {MAX_MODELS} models, the limit. It is taken once one has gone."
        return None

    def _refusal(self, hello: connector.EngineHello) -> tuple[Reason, str] | None:
        try:
            self._config_for(hello)
        except InputError:
            return "pool_too_small", f"its pool of {hello.pool_bytes:,} bytes cannot hold one block."
        return self._name_refusal(hello.served.name)

    def _add(self, node: str, hello: connector.EngineHello, now_s: float) -> Engine:
        core, config, model = self._core, self._config_for(hello), self._model_for(hello.served)
        for old in [engine for engine in self.engines.values() if engine.link is None]:
            same_place = (old.hello.address, old.hello.dp_rank) == (hello.address, hello.dp_rank)
            if same_place and (hello.address or old.model is model):
                self._remove(old, now_s)
        if core.key_states.adopt_secret(hello.secret):
            core.cache_ops.send_key_state()
        index = next(index for index in count() if index not in core.cluster.ranks)
        view = core.add_rank(model, index, next(core.handles), node, config.max_tokens, hello.pid)
        shape = model.shape_of(config.footprint)
        view.footprint = shape.footprint
        view.tokenizer = hello.served.tokenizer
        view.address = hello.address
        view.dp_rank = hello.dp_rank
        rank = ExternalRank(config, view.node if hello.holds_preempted else None, view.incarnation, now_s)
        engine = self.engines[index] = Engine(hello, model, shape, view, rank)
        place = f"process {hello.pid} of node {node[:8]}, at {hello.address!r}"
        pool = f"a pool of {hello.pool_bytes:,} bytes"
        self._log(LogLine("INFO", f"rank {index} is {place}, with {pool} for {model.name!r}"))
        self._check_addresses(model)
        return engine

    def _unlink(self, link: Link) -> None:
        self.refused.pop(link, None)
        if cache_only := self._cache_only.pop(link, None):
            self._list_versions(cache_only[0])
        if engine := self._by_link.pop(link, None):
            engine.link = None
            engine.has_reported = False
            self._review_at_s = 0.0

    def _remove(self, engine: Engine, now_s: float) -> None:
        self._log(LogLine("INFO", f"rank {engine.view.index} has gone"))
        if engine.link:
            self._unlink(engine.link)
        del self.engines[engine.view.index]
        self._without_address.discard(engine)
        self._core.rank_lost(engine.view.index, now_s, lambda _: np.empty(0, np.uint32))
        self._check_addresses(engine.model)
        self._list_versions(engine.model)

    def _check_addresses(self, model: ServedModel) -> None:
        """Stop giving leases to engines without an address, unless one server has all of the model's ranks."""
        engines = [engine for engine in self.engines.values() if engine.model is model]
        one_server = all(ranks == 1 for ranks in Counter(engine.hello.dp_rank for engine in engines).values())
        without_address = {engine for engine in engines if not (engine.hello.address or one_server)}
        for engine in without_address - self._without_address:
            self._log(LogLine("WARNING", f"rank {engine.view.index} gets no leases: {NO_ADDRESS}"))
        self._without_address = self._without_address.difference(engines) | without_address
        model.no_ranks = (
            f"no rank gets leases: {NO_ADDRESS}." if engines and len(without_address) == len(engines) else ""
        )
        self._review_at_s = 0.0

    def _set_model_key(self, engine: Engine, model_key: bytes) -> None:
        if engine.view.model_key != model_key:
            if engine.view.model_key:  # the blocks in its node's tiers that it can load are others now
                self._outbox.keys(TiersReset(engine.view.index))
            engine.view.model_key = model_key
            self._list_versions(engine.model)

    def _engine_report(self, engine: Engine, report: connector.EngineReport, clock: int, now_s: float) -> None:
        engine.has_reported = True
        engine.model.adapters |= report.adapters
        engine.shape.eviction.catch_up(clock)
        self._set_model_key(engine, report.model_key or engine.hello.served.model_key)
        for event in report.events:
            if isinstance(event, connector.RequestStarted):
                self._request_started(engine, event, now_s)
            else:
                self._request_finished(engine, event, now_s)
        self.runs.reported(report.load, engine.view.index, now_s)
        engine.rank.engine_report(report, now_s)
        self._rank_report(engine, now_s, report.changes)

    def _rank_report(self, engine: Engine, now_s: float, changes: Sequence[Change] = ()) -> None:
        unavailable = (
            NO_ADDRESS if engine in self._without_address else "" if engine.has_reported else "its link is down"
        )
        self._core.handle(engine.view.index, engine.rank.report(now_s, changes, unavailable), now_s)

    def _request_started(self, engine: Engine, event: connector.RequestStarted, now_s: float) -> None:
        """Show the request to the eviction policy and count its hit, whether or not it had a lease."""
        core, model, request = self._core, engine.model, event.request
        footprint, eviction, hit_stats = engine.shape
        if len(core.shares) > 1 and not tenant_number(request.label):
            core.counters["requests_without_lease_salt"] += 1
        match = core.cluster.directory.match(Prefix.of(request, footprint), footprint)
        owners = core.cluster.longest_hits(match, request.handle)
        elsewhere = (match.tokens(one.tier) for one in owners if isinstance(one, RankView) and one is not engine.view)
        hit = Hit(event.device_tokens, event.host_tokens, 0, max(elsewhere, default=0), event.failed_tokens)
        weights = engine.view.model_key or b"", model.adapters.get(event.adapter, b"")
        scope = Scope(core.epochs.tenant_of(request.label), event.salt, event.adapter, *weights, model.name)
        entry = engine.requests[request.handle] = RequestState(
            request,
            now_s,
            scope=scope,
            lease_tag=event.lease_tag,
            block_size=footprint.block_size,
            session=event.session,
            hit=hit,
        )
        model.resize_eviction(now_s)
        self._sharing.request_begins(model.name, eviction, now_s)
        hit_stats.begin(entry, now_s)
        hit_stats.started(entry)
        hit_stats.prefilled(entry)
        self.runs.started(entry, engine.view.index, now_s)
        self._outbox.keys(PromptSeen(entry, footprint))

    def _request_finished(self, engine: Engine, event: connector.RequestFinished, now_s: float) -> None:
        """Tell the host tier in which order to evict the request's blocks."""
        entry = engine.requests.pop(event.handle, None)
        if entry is None or entry.hit.access is None:
            return
        self.runs.finished(entry, event.generated)
        engine.shape.eviction.end(entry.hit.access, event.generated)
        engine.rank.finished(event, entry.request.left)
        if keys := entry.request.keys + event.keys:
            bonus = entry.hit.access.eviction_bonus
            order = bonus.evict_order(0, 0, len(keys), event.generated)
            self._outbox.send(engine.view.node.name, Touch(keys, order, bonus.known_blocks, bonus.clock))
        if event.hints:
            self._hints.apply(engine.model, entry, event.hints, keys, now_s)


def _process(hello: connector.EngineHello) -> tuple[int, int, str, connector.Paging]:
    return hello.pid, hello.incarnation, hello.served.name, hello.served.paging
