"""The engines behind a connector: which of them are ranks, and what they report."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.engine_hints import EngineHints
from kvtide.core.coordinator.engine_runs import EngineRuns
from kvtide.core.coordinator.external_rank import ExternalRank
from kvtide.core.coordinator.outputs import LogLine, Message, Outbox, PromptSeen, TiersReset
from kvtide.core.coordinator.request_state import Hit, RequestState
from kvtide.core.coordinator.served_model import ServedModel
from kvtide.core.pages.labels import TENANT_SHIFT
from kvtide.core.pages.pool import Change
from kvtide.core.protocol import connector
from kvtide.core.protocol.epochs import BY_MODEL, Scope
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import EvictionConfig, Touch
from kvtide.errors import InputError

if TYPE_CHECKING:
    from kvtide.core.coordinator.coordinator import Coordinator

RECONNECT_S = 30.0  # for how long the leases of an engine without a link are kept: time for a host tier to restart
NO_ADDRESS = "a lease could not name it among the engines. Set `address` in its kv_connector_extra_config"

Link = tuple[str, int]  # a node, and the number that its host tier has given to an engine's connection


@dataclass(eq=False)
class Engine:
    hello: connector.EngineHello
    model: ServedModel
    view: RankView
    rank: ExternalRank
    link: Link | None = None
    has_reported: bool = False  # over this link. Until then it may be paused, for all that is known
    expires_s: float = math.inf  # while it has no link
    requests: dict[int, RequestState] = field(default_factory=dict)  # that it has started


class Registry:
    """The engines of one served model have one name and one tokenizer. Each has its own weights, which may change.

    An engine of another model is refused, and becomes a rank once the last of the others has gone.
    """

    def __init__(self, core: "Coordinator", outbox: Outbox) -> None:
        self.engines: dict[int, Engine] = {}  # by rank
        self.refused: dict[Link, tuple[connector.EngineHello, str]] = {}  # with the cause
        self.runs = EngineRuns()
        self._core = core
        self._outbox = outbox
        self._hints = EngineHints(core.cache_ops.retention)
        self._by_link: dict[Link, Engine] = {}
        self._without_address: set[Engine] = set()  # they have no address, and are not alone
        self._review_at_s = 0.0

    def handle(self, node: str, relayed: connector.Relayed, now_s: float) -> None:
        core, link, message = self._core, (node, relayed.engine), relayed.message
        with self._dropping_engine_on_error(link, now_s):
            if isinstance(message, connector.EngineReport):
                if engine := self._by_link.get(link):
                    self._engine_report(engine, message, relayed.clock, now_s)
            elif isinstance(message, connector.Claim):
                if core.key_states.claim(*message):
                    core.cache_ops.send_key_state()
            elif isinstance(message, connector.Clear):
                self._log(LogLine("INFO", f"an engine of node {node[:8]} has invalidated the whole cache"))
                core.cache_ops.invalidate(Scope(next(iter(core.shares))), BY_MODEL, now_s)
            else:
                self._unlink(link)
                if message:
                    self._hello(link, message, now_s)

    def host_lost(self, node: str) -> None:
        for link in [link for link in (*self._by_link, *self.refused) if link[0] == node]:
            self._unlink(link)

    def node_removed(self, node: str, now_s: float) -> None:
        for engine in [engine for engine in self.engines.values() if engine.view.node.name == node]:
            self._remove(engine, now_s)

    def poll(self, now_s: float) -> None:
        """Notice the engines that have gone silent, and remove those that have lost their links."""
        if now_s < self._review_at_s:
            return
        self._review_at_s = now_s + connector.HEARTBEAT_S
        for engine in list(self.engines.values()):
            if engine.link is None:
                engine.expires_s = min(engine.expires_s, now_s + RECONNECT_S)
            if engine.link is None and (not engine.rank.leases or now_s >= engine.expires_s):
                self._remove(engine, now_s)
            else:
                self._rank_report(engine, now_s)
        for link, (hello, _) in list(self.refused.items()):
            if not self._refusal(hello):
                self.handle(link[0], connector.Relayed(link[1], hello, 0), now_s)

    def deliver(self, now_s: float) -> bool:
        """Take the messages for external ranks out of the outbox, and act on them. Returns whether there were any."""
        delivered = False
        while self.engines and self._deliver_once(now_s):  # an answer may cause further messages
            delivered = True
        return delivered

    def _deliver_once(self, now_s: float) -> bool:
        messages, self._outbox.messages = self._outbox.messages, []
        by_engine = defaultdict[Engine, list[Message]](list)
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
        """An engine that has been here before keeps its rank and its leases, and is about to list its keys again."""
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
        elif cause := self._refusal(hello):
            self._log(LogLine("ERROR", f"process {hello.pid} of node {link[0][:8]} is not taken as a rank: {cause}"))
            self.refused[link] = hello, cause
            return
        else:
            engine = self._add(link[0], hello, now_s)
        engine.link = link
        engine.expires_s = math.inf
        self._by_link[link] = engine
        self._set_model_key(engine, hello.served.model_key)
        self._rank_report(engine, now_s)

    def _model_for(self, hello: connector.EngineHello) -> ServedModel | None:
        layout = hello.served.paging.layout()
        return next((model for model in self._core.models if model.footprint.layout == layout), None)

    def _config_for(self, hello: connector.EngineHello) -> RankConfig:
        layout = hello.served.paging.layout()
        return RankConfig(layout, hello.pool_bytes, self._core.config.policy, hello.max_batch_size)

    def _refusal(self, hello: connector.EngineHello) -> str:
        if (model := self._model_for(hello)) is None:
            return "its pages, context or vocabulary differ from the first engine's. To change those, restart kvtide."
        others = (engine.hello.served for engine in self.engines.values() if engine.model is model and engine.link)
        if not all(_same_model(other, hello.served) for other in others):
            return "its served name or its tokenizer differs from the other ranks'. It is taken once they have gone."
        try:
            self._config_for(hello)
        except InputError:
            return f"its pool of {hello.pool_bytes:,} bytes cannot hold one block."
        return ""

    def _add(self, node: str, hello: connector.EngineHello, now_s: float) -> Engine:
        core, config, model = self._core, self._config_for(hello), self._model_for(hello)
        assert model
        for old in [engine for engine in self.engines.values() if engine.model is model and engine.link is None]:
            replaced = (old.hello.address, old.hello.dp_rank) == (hello.address, hello.dp_rank)
            if replaced or not _same_model(old.hello.served, hello.served):
                self._remove(old, now_s)
        if core.key_states.adopt_secret(hello.secret):
            core.cache_ops.send_key_state()
        index = next(index for index in count() if index not in core.cluster.ranks)
        view = core.add_rank(model, index, next(core.handles), node, config.max_tokens, hello.pid)
        view.address = hello.address
        view.dp_rank = hello.dp_rank
        model.name = hello.served.name
        model.tokenizer = hello.served.tokenizer
        model.tokenizer_source = hello.served.tokenizer_source
        model.engine = hello.served.engine
        rank = ExternalRank(config, view.node if hello.holds_preempted else None, view.incarnation, now_s)
        engine = self.engines[index] = Engine(hello, model, view, rank)
        place = f"process {hello.pid} of node {node[:8]}, at {hello.address!r}"
        self._log(LogLine("INFO", f"rank {index} is {place}, with a pool of {hello.pool_bytes:,} bytes"))
        self._check_addresses(model)
        return engine

    def _unlink(self, link: Link) -> None:
        self.refused.pop(link, None)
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
        _follow_weights(engine.model)

    def _check_addresses(self, model: ServedModel) -> None:
        """A lease without an address is of use only if one server has all the ranks."""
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
            engine.view.model_key = model_key
            _follow_weights(engine.model)

    def _engine_report(self, engine: Engine, report: connector.EngineReport, clock: int, now_s: float) -> None:
        engine.has_reported = True
        engine.model.adapters |= report.adapters
        engine.model.eviction.catch_up(clock)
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
        if len(core.shares) > 1 and not request.label >> TENANT_SHIFT:
            core.counters["requests_without_lease_salt"] += 1
        match = core.cluster.directory.match(Prefix.of(request, model.footprint), model.footprint)
        owners = core.cluster.longest_hits(match, request.handle)
        elsewhere = (match.tokens(one.tier) for one in owners if isinstance(one, RankView) and one is not engine.view)
        hit = Hit(event.device_tokens, event.host_tokens, 0, max(elsewhere, default=0), event.failed_tokens)
        weights = engine.view.model_key or b"", model.adapters.get(event.adapter, b"")
        scope = Scope(core.epochs.tenant_of(request.label), event.salt, event.adapter, *weights)
        entry = engine.requests[request.handle] = RequestState(
            request, now_s, scope=scope, lease_tag=event.lease_tag, session=event.session, hit=hit
        )
        model.resize_eviction(now_s)
        model.hit_stats.begin(entry, now_s)
        model.hit_stats.started(entry)
        model.hit_stats.prefilled(entry)
        self.runs.started(entry, engine.view.index, now_s)
        self._outbox.keys(PromptSeen(entry))

    def _request_finished(self, engine: Engine, event: connector.RequestFinished, now_s: float) -> None:
        """Tell the host tier in which order to evict the request's blocks."""
        entry = engine.requests.pop(event.handle, None)
        if entry is None or entry.hit.access is None:
            return
        self.runs.finished(entry, event.generated)
        engine.model.eviction.end(entry.hit.access, event.generated)
        engine.rank.finished(event, entry.request.left)
        if keys := entry.request.keys + event.keys:
            bonus = entry.hit.access.eviction_bonus
            order = bonus.evict_order(0, 0, len(keys), event.generated)
            self._outbox.send(engine.view.node.name, Touch(keys, order, bonus.known_blocks, bonus.clock))
        if event.hints:
            self._hints.apply(engine.model, entry, event.hints, keys, now_s)


def _follow_weights(model: ServedModel) -> None:
    """Have new prompts hashed under the key of some rank, so that most of them are hashed only once."""
    keys = [rank.model_key for rank in model.ranks.all.values() if rank.model_key]
    if keys and model.model_key not in keys:
        model.model_key = keys[-1]
        model.order.weights_changed()


def _process(hello: connector.EngineHello) -> tuple[int, int]:
    return hello.pid, hello.incarnation


def _same_model(one: connector.ModelInfo, other: connector.ModelInfo) -> bool:
    """Whether a request for the one may go to the other. An engine that has no tokenizer takes any tokens."""
    same_tokens = one.tokenizer == other.tokenizer or not (one.tokenizer and other.tokenizer)
    return same_tokens and (one.name == other.name or one.model_key == other.model_key)
