"""The engines that have registered as ranks, each behind its stand-in."""

from dataclasses import dataclass, field
from itertools import count

import numpy as np

from kvtide.core.config import Policy, RankConfig
from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.coordinator.external_rank import ExternalRank
from kvtide.core.coordinator.hit_stats import cache_blocks
from kvtide.core.coordinator.prefix_directory import cached_tokens
from kvtide.core.coordinator.queue import RequestState, Scope
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import TENANT_SHIFT
from kvtide.core.pages.pool import Change
from kvtide.core.policy.eviction import PromptAccess
from kvtide.core.protocol.connector import (
    Claim,
    EngineHello,
    EngineReport,
    ModelInfo,
    RequestFinished,
    RequestStarted,
    Touch,
)
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import (
    Backlog,
    Cancel,
    EvictionConfig,
    Offer,
    Outcome,
    Prefetch,
    Purge,
    RankReport,
    ToRank,
)


@dataclass(eq=False)
class Registered:
    index: int
    incarnation: int
    node: str
    hello: EngineHello
    stand_in: ExternalRank
    number: int  # at its host tier
    counters: dict[str, int] = field(default_factory=dict)
    accesses: dict[int, tuple[PromptAccess, list[Key], int]] = field(default_factory=dict)  # with the keys and the cap


class Registry:
    """The engines of one service serve one name with one tokenizer. Each has weights of its own, which may change.

    An engine of another model waits, and becomes a rank once the last of the others has gone.
    """

    def __init__(self, core: Coordinator, policy: Policy) -> None:
        self.engines: dict[int, Registered] = {}  # by rank
        self.waiting: dict[tuple[str, int], EngineHello] = {}  # those of another model, by node and number
        self.adapters: dict[str, bytes] = {}  # the digest that an engine has last reported for each name
        self.to_hosts: list[tuple[str, Touch | EvictionConfig]] = []
        self._core, self._policy = core, policy
        self._by_link: dict[tuple[str, int], Registered] = {}

    def engines_of(self, node: str) -> list[int]:
        return [number for name, number in (*self._by_link, *self.waiting) if name == node]

    def claim(self, claim: Claim) -> None:
        if self._core.key_states.claim(*claim):
            self._core.control.holders_changed()

    def scope_of(self, engine: Registered, began: RequestStarted) -> Scope:
        tenant = self._core.epochs.tenant_of(began.request.label)
        model = self._core.ranks[engine.index].model or b""
        return Scope(tenant, began.salt, began.adapter, model, self.adapters.get(began.adapter, b""))

    def add(self, node: str, number: int, hello: EngineHello) -> Registered | str:
        """Or why it is not taken as a rank. `number` is the engine's at its host tier."""
        layout = self._core.footprint.layout
        if hello.served.paging.layout() != layout:
            return "its pages, context or vocabulary differ from the first engine's. To change those, restart kvtide."
        if not all(_same_model(other.hello.served, hello.served) for other in self.engines.values()):
            self.waiting[node, number] = hello
            return "its served name or its tokenizer differs from the other ranks'. It is taken once they have gone."
        self.waiting.pop((node, number), None)
        if self._core.key_states.adopt_secret(hello.secret):
            self._core.control.holders_changed()
        config = RankConfig(layout, hello.pool_bytes, self._policy, hello.max_batch_size)
        index = next(index for index in count() if index not in self.engines)
        engine = Registered(index, next(self._core.handles), node, hello, ExternalRank(config), number)
        self.engines[index] = self._by_link[node, number] = engine
        self._core.add_rank(index, engine.incarnation, node, config.max_tokens)
        self._core.ranks[index].model = hello.served.model_key
        return engine

    def remove(self, node: str, number: int, now_s: float) -> Registered | None:
        self.waiting.pop((node, number), None)
        if engine := self._by_link.pop((node, number), None):
            del self.engines[engine.index]
            self._core.rank_lost(engine.index, now_s, lambda _: np.empty(0, np.uint32))
        return engine

    def report(self, node: str, number: int, report: EngineReport, clock: int, now_s: float) -> Registered | None:
        if engine := self._by_link.get((node, number)):
            engine.counters = report.counters
            self.adapters |= report.adapters
            self._core.ranks[engine.index].model = report.model_key or engine.hello.served.model_key
            self._core.forecast.catch_up(clock)
            for event in report.events:
                if isinstance(event, RequestStarted):
                    self._began(engine, event, now_s)
                else:
                    self._left(engine, event)
            engine.stand_in.heard(report.load, now_s)
            self._report(engine, report.changes, now_s)
        return engine

    def handle(self, index: int, messages: list[ToRank], now_s: float) -> None:
        """What the coordinator has for this rank. It has the answers when this returns."""
        engine, rank, footprint = self.engines[index], self._core.ranks[index], self._core.footprint
        stand_in = engine.stand_in
        for message in messages:
            match message:
                case Offer():
                    prefix = Prefix.of(message.request, footprint)
                    device, cached = cached_tokens(prefix, footprint, rank.tiers[:2])
                    stand_in.offer(message, device, cached, now_s)
                case Backlog():
                    stand_in.backlog(message)
                case Cancel():
                    stand_in.cancel(message.handle, now_s)
                case EvictionConfig():
                    self.to_hosts.append((engine.node, message))
                    stand_in.events.append(Outcome(message.handle))
                case Purge() | Prefetch():  # a Purge reaches the host tier by itself, and the engine as a Memo
                    stand_in.events.append(Outcome(message.handle))
        self._report(engine, [], now_s)

    def _report(self, engine: Registered, changes: list[Change], now_s: float) -> None:
        events = engine.stand_in.events.copy()
        engine.stand_in.events.clear()
        state = engine.stand_in.state()._replace(counters=engine.counters)
        self._core.rank_report(engine.index, RankReport(engine.incarnation, events, state, changes), now_s)

    def _began(self, engine: Registered, began: RequestStarted, now_s: float) -> None:
        """Learn from it, and count its hit, whether or not it had a lease."""
        core, request = self._core, began.request
        entry = RequestState(request, now_s, scope=self.scope_of(engine, began))
        core.counters["requests_without_lease_salt"] += len(core.shares) > 1 and not request.label >> TENANT_SHIFT
        core.forecast.resize(cache_blocks(core.footprint.layout, core.ranks.values(), core.nodes.values()))
        entry.access = core.epochs.explain(entry, core.forecast.begin(request), now_s)
        entry.device_tokens, entry.host_tokens, entry.failed_tokens = began[3:]
        prefix = Prefix.of(request, core.footprint)
        others = (rank.directory for rank in core.ranks.values() if rank.index != engine.index)
        entry.best_tokens = max((cached_tokens(prefix, core.footprint, [other])[0] for other in others), default=0)
        core.hit_stats.prefilled(entry)
        engine.accesses[request.handle] = entry.access, request.keys, request.left

    def _left(self, engine: Registered, left: RequestFinished) -> None:
        if left.handle not in engine.accesses:
            return
        (access, keys, cap), forecast = engine.accesses.pop(left.handle), self._core.forecast
        forecast.end(access, left.generated)
        if left.loose:
            engine.stand_in.lengths.record(left.generated, cap)
        if keys := keys + left.keys:
            eviction_bonus = access.eviction_bonus
            self.to_hosts.append(
                (
                    engine.node,
                    Touch(
                        keys,
                        eviction_bonus.evict_order(0, 0, len(keys), left.generated),
                        eviction_bonus.known_blocks,
                        eviction_bonus.clock,
                    ),
                )
            )


def _same_model(one: ModelInfo, other: ModelInfo) -> bool:
    """Whether a request for the one may go to the other. An engine that has no tokenizer takes any tokens."""
    same_tokens = one.tokenizer == other.tokenizer or not (one.tokenizer and other.tokenizer)
    return same_tokens and (one.name == other.name or one.model_key == other.model_key)
