"""The coordinator under --engine none, whose ranks are the engines that register through its host tiers."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from grpc import StatusCode

from kvtide.core.coordinator.cache_ops import Target
from kvtide.core.coordinator.epochs import BY_MODEL, Epochs
from kvtide.core.coordinator.key_state import KeyStates
from kvtide.core.coordinator.queue import Scope
from kvtide.core.coordinator.registry import Registry
from kvtide.core.pages.footprint import Footprint
from kvtide.core.protocol.connector import (
    Claim,
    Clear,
    EngineHello,
    EngineReport,
    ModelInfo,
    Paging,
    Relayed,
    RequestStarted,
)
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.client.errors import error_for
from kvtide_service.coordinator.api.auth import Caller
from kvtide_service.coordinator.api.servicer import Servicer
from kvtide_service.coordinator.api.tenants import OPERATOR
from kvtide_service.coordinator.api.validation import Rules
from kvtide_service.coordinator.runtime import Runtime
from kvtide_service.net.wire import Expel, HostHello
from kvtide_service.settings.config import Settings
from kvtide_service.settings.sizing import Model

log = logging.getLogger(__name__)

# Until the first engine has called. Its context sizes gRPC's messages for good.
NO_MODEL = Model(Paging((("full", None, 1),), 1, "fp16", 1 << 20, 1).layout(), "fp16")
WAITING = "waiting for its first engine"


@dataclass(frozen=True)
class EngineRules(Rules):
    registry: Registry
    key_states: KeyStates

    def scope(self, tenant: str, names: pb.Prompt | pb.InvalidateRequest) -> Scope:
        """The salt is the one that the engine is to be given, since its connector makes the keys from that."""
        scope = super().scope(tenant, names)
        salt = scope.salt if tenant == OPERATOR else self.key_states.cache_salt(tenant, scope.salt)
        return scope._replace(salt=salt, adapter_digest=self.registry.adapters.get(scope.adapter, b""))


class EngineRuntime(Runtime):
    def __init__(self, settings: Settings, weights: Mapping[str, float]) -> None:
        super().__init__(settings, Footprint(NO_MODEL.layout), weights)
        self.state, self._weights = WAITING, weights
        self._registry = Registry(self.core, settings.policy)

    def adopt(self, served: ModelInfo) -> None:
        """Nothing has been served yet, so nothing is lost with the first core."""
        layout = served.paging.layout()
        sizes = f"{layout.bytes_per_token:,}", layout.block_size
        log.info("the first engine runs %r: %s bytes a token, blocks of %d", served.name, *sizes)
        epochs = Epochs(self._weights, self.incarnation, layout.block_size, unnamed_first=True)
        self._make_core(Footprint(layout), self._weights, epochs)
        self.core.key_states.secret = secrets.token_bytes(32)
        self.state = "starting" if self.state == WAITING else self.state
        self._registry = Registry(self.core, self.settings.policy)
        self._follow(served)

    def address_of(self, rank: int) -> tuple[str, int]:
        engine = self._registry.engines.get(rank)
        return (engine.hello.address, engine.hello.dp_rank) if engine else ("", 0)

    async def all_connected(self, ranks: int) -> None:
        """Only the host tiers are ours to wait for."""
        while not all(node in self.core.nodes and self.core.nodes[node].incarnation for node in self.budgets):
            await asyncio.sleep(0.01)

    def _follow(self, served: ModelInfo) -> None:
        core, self.model = self.core, served.name
        common = core.footprint.layout, served.model_key, (), "", True, core.epochs
        self._rules = EngineRules(*common, self._registry, core.key_states, tokenizer=served.tokenizer)

    def _from_host(self, node: str, messages: list[Any]) -> None:
        for message in messages:
            if isinstance(message, Relayed):
                with self._blaming(node, message.engine):
                    self._from_engine(node, message)
            else:
                super()._from_host(node, [message])

    @contextmanager
    def _blaming(self, node: str, number: int) -> Iterator[None]:
        """End one engine's link if what it has said cannot be used, so that the error does not reach the others."""
        try:
            yield
        except Exception as error:
            log.exception("an engine of node %s is dropped, because its message cannot be used", node[:8])
            self._from_engine(node, Relayed(number, None, 0))
            self._send(node, [Expel(number, repr(error))])

    def _host_changed(self, node: str, hello: HostHello) -> None:
        for engine in self._registry.engines_of(node):
            self._from_engine(node, Relayed(engine, None, 0))
        super()._host_changed(node, hello)

    def _from_engine(self, node: str, relayed: Relayed) -> None:
        registry, message, now_s = self._registry, relayed.message, time.monotonic()
        if isinstance(message, EngineReport):
            self._reported(node, relayed, message, now_s)
        elif isinstance(message, Claim):
            registry.claim(message)
        elif isinstance(message, Clear):
            log.info("an engine of node %s has invalidated the whole cache", node[:8])
            self.core.control.invalidate(Scope(OPERATOR), BY_MODEL, now_s)
        else:
            if gone := registry.remove(node, relayed.engine, now_s):
                log.info("rank %d has gone", gone.index)
                self._rank_changed(gone.index)
            if message:
                self._register(node, relayed.engine, message, now_s)
            elif not registry.engines:
                for (other_node, number), hello in list(registry.waiting.items()):
                    self._register(other_node, number, hello, now_s)
        self._tell_hosts()
        self.poke()

    def _register(self, node: str, number: int, hello: EngineHello, now_s: float) -> None:
        if isinstance(engine := self._registry.add(node, number, hello), str):
            log.error("process %d of node %s is not taken as a rank: %s", hello.pid, node[:8], engine)
            return
        place = hello.pid, node[:8], hello.address, f"{hello.pool_bytes:,}"
        log.info("rank %d is process %d of node %s, at %r, with a pool of %s bytes", engine.index, *place)
        self._follow(hello.served)
        self.pids[engine.index] = hello.pid
        self.watchdog.heard(engine.index, now_s)
        self._rank_changed(engine.index)

    def _reported(self, node: str, relayed: Relayed, report: EngineReport, now_s: float) -> None:
        if engine := self._registry.report(node, relayed.engine, report, relayed.clock, now_s):
            self.watchdog.heard(engine.index, now_s)
            self.watchdog.moved(now_s)
            ranks, rules = self.core.ranks, self._rules
            if rules and all(rank.model != rules.model_key for rank in ranks.values()):  # prompts are hashed under it
                self._rules = replace(rules, model_key=ranks[engine.index].model or b"")
            if self.events:
                for began in (event for event in report.events if isinstance(event, RequestStarted)):
                    self.events.learn(self._registry.scope_of(engine, began), began.request)
                self.events.changed((engine.index, "GPU"), report.changes)

    def _rank_changed(self, index: int) -> None:
        self.expected_ranks = len(self._registry.engines)
        if self.events:
            self.events.rank_changed(index)

    def _send(self, target: Target, messages: list[Any]) -> None:
        if isinstance(target, str):
            super()._send(target, messages)
        elif engine := self._registry.engines.get(target):
            with self._blaming(engine.node, engine.number):
                self._registry.handle(target, messages, time.monotonic())
            self._tell_hosts()
            self.poke()

    def _tell_hosts(self) -> None:
        messages, self._registry.to_hosts = self._registry.to_hosts, []
        for node, message in messages:
            self._send(node, [message])


class EngineServicer(Servicer):
    async def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise error_for(
            StatusCode.FAILED_PRECONDITION,
            "this call needs a hosted engine, and the service runs with --engine none. Use Admit, and call the engine.",
        )

    async def Describe(self, request: pb.Empty, caller: Caller) -> pb.Description:
        if self._runtime.state == WAITING:
            self._runtime.check_serving()
        return await super().Describe(request, caller)

    async def Watch(self, request: pb.Empty, caller: Caller) -> None:
        self._runtime.check_serving()  # the events are those of the core that the first engine brings
        await super().Watch(request, caller)

    Generate = Multiplex = Prefetch = Offload = Export = Import = _refuse
