"""The part of the seeded simulation whose ranks are engines behind a connector, and whose requests take leases."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple, cast

import numpy as np

from kvtide.core.config import Policy, RankConfig
from kvtide.core.coordinator.external_rank import SILENT_S
from kvtide.core.coordinator.fit import NO_TOKENIZER
from kvtide.core.coordinator.outputs import Ended, Started
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.host.tier import HostTier
from kvtide.core.pages.arrays import Tokens
from kvtide.core.pages.keys import chain, digest
from kvtide.core.protocol.connector import EngineHello, ModelInfo, Paging
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.lease import NO_TAG
from kvtide.core.protocol.request import new_request
from kvtide.sim.audit import audit_host, require
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.engine import STEP_S, Condition, SimEngine
from kvtide.sim.faults import Faults, FaultyWorld
from kvtide.sim.scenarios import pick
from kvtide.sim.world import CostModel

CONTEXT = 64
SLAB_BYTES = 128
# Every model begins with one of the first three, and is rolled back to it.
PAGINGS = (
    Paging((("full", None, 32),), 4, "fp32", CONTEXT, 50),
    Paging((("full", None, 64),), 8, "fp32", CONTEXT, 50),
    Paging((("full", None, 32), ("full", None, 64)), 4, "fp32", CONTEXT, 50),
    Paging((("full", None, 32),), 4, "fp32", CONTEXT // 2, 50),
    Paging((("full", None, 16),), 2, "fp16", CONTEXT // 4, 50),
)
REQUESTS = 16
STORM_S = 8.0
NOTICED_S = {"paused": 1.0, "frozen": SILENT_S + 1.5, "dead": 1.0}  # by when the coordinator must know of each
STUCK_S = 120.0


class LeaseRequest(NamedTuple):
    """What a frontend wants a lease for."""

    name: str
    prompt: Tokens
    new_tokens: int
    may_shorten: bool = False
    names_tokenizer: bool = False


class EngineRun:
    """Frontends take leases and call the engines, which pause, freeze, die, reconnect and change their weights.

    The engines serve several models. Those are upgraded to versions with other pages, contexts and tokenizers, with
    the old engines stopping after the new have started, and are rolled back in the same way.
    """

    def __init__(self, seed: int) -> None:
        self.world = FaultyWorld(CostModel(), seed, Faults(message_slow=0.2))
        self.random = random = self.world.random
        self.clock = self.world.clock
        policy: Policy = pick(random, "max_utilization", "guaranteed_no_evict")
        host_bytes = pick(random, 4, 64) * SLAB_BYTES
        unused = RankConfig(PAGINGS[0].layout(), SLAB_BYTES, policy)
        config = ClusterConfig(unused, 0, host_bytes, connector_slab_bytes=SLAB_BYTES)
        weights = (("", 1.0), ("second", 2.0))[: pick(random, 1, 2)]
        config = replace(config, weights=weights, disk_bytes=pick(random, 0, 8 * host_bytes), nodes=pick(random, 1, 2))
        self.cluster = Cluster(config, self.world)
        self.cluster.on_notice = self._notice
        for node in self.cluster.nodes:
            node.on_change = partial(self._audit, host_bytes)
        self.counters: Counter[str] = Counter()
        self._numbers = count(1)
        names = ["chat", "code", "embed"][: pick(random, 1, 1, 2, 3)]
        self._first_versions = {name: _version(name, pick(random, *PAGINGS[:3]), 0, b"words") for name in names}
        self._places: dict[SimEngine, int] = {}  # of the engines that have not stopped, in the order of their start
        self._next_places = count()
        for name in names:
            self._start_engine(self._first_versions[name], CONTEXT)
        for _ in range(pick(random, 0, 1, 2, 2, 19)):
            self._start_engine(self._first_versions[pick(random, *names[:2])], pick(random, 32, CONTEXT, 160))
        self._waiting: dict[int, LeaseRequest] = {}  # by handle, until the lease is granted
        self._leases: dict[int, SimEngine] = {}
        self._unserved = REQUESTS

    def run(self) -> Counter[str]:
        random = self.random
        clock = self.clock
        stems = random.integers(50, size=(3, 48), dtype=np.uint32)
        for time_s in random.random(REQUESTS) * STORM_S:
            prompt = stems[random.integers(3), : random.integers(1, 48)]
            options = int(random.integers(1, 16)), pick(random, False, True), pick(random, False, True)
            clock.at(time_s, partial(self._admit, LeaseRequest(pick(random, *self._first_versions), prompt, *options)))
        for time_s in random.random(pick(random, 0, 1, 2)) * STORM_S / 2:
            clock.at(time_s, self._upgrade)
        for time_s in random.random(random.integers(8)) * STORM_S:
            clock.at(time_s, self._meddle)
        self._step()
        while self._unserved or any(self.cluster.coordinator.entries()) or clock.now_s < STORM_S:
            require(clock.advance() and clock.now_s < STUCK_S, "progress: every request gets a lease, which then ends")
        while any(client.suspended for node in self.cluster.nodes for client in node.host.slots.clients.values()):
            require(clock.advance() and clock.now_s < STUCK_S, "accounting: nothing stays held for a preempted request")
        return sum((engine.counters for engine in self._places), self.counters)

    def _audit(self, host_bytes: int, host: HostTier) -> None:
        slots = host.slots
        audit_host(slots, host_bytes)
        for client in slots.clients.values():
            require(client.suspended_bytes <= slots.grant_bytes, "budget: an engine holds no more than its grant")
            self.counters["connector_holds"] += bool(client.suspended_bytes)

    def _start_engine(self, served: ModelInfo, pool_tokens: int) -> int:
        """Start an engine, and return its place in the order of starts."""
        place = next(self._next_places)
        paging = served.paging
        pool_bytes = pool_tokens // paging.block_size * sum(size for _, _, size in paging.groups)
        self._start_process(EngineHello(0, served, f"engine {place}", 0, pool_bytes, pick(self.random, 2, 8)), place)
        return place

    def _start_process(self, hello: EngineHello, place: int) -> None:
        number = next(self._numbers)
        nodes = self.cluster.nodes
        engine = SimEngine(hello._replace(pid=number, incarnation=number), nodes[place % len(nodes)], number)
        self._places[engine] = place

    def _upgrade(self) -> None:
        random = self.random
        name = pick(self.random, *self._first_versions)
        self._replace_engines(_version(name, pick(random, *PAGINGS), 3, pick(random, b"words", b"other words")))
        self.clock.after(STORM_S / 2 * random.random(), partial(self._replace_engines, self._first_versions[name]))

    def _replace_engines(self, served: ModelInfo) -> None:
        """Start one or two engines of this version, and a little later stop all earlier ones of its name."""
        first, *_ = [self._start_engine(served, CONTEXT) for _ in range(pick(self.random, 1, 2))]
        self.counters["surges"] += 1

        def stop_earlier() -> None:
            for engine, place in self._places.items():
                engine.is_stopping |= place < first and engine.hello.served.name == served.name

        self.clock.after(2 * self.random.random(), stop_earlier)

    def _step(self) -> None:
        """Step the engines. A frontend renews its lease until its answer has ended."""
        for engine in self._places:
            engine.step()
        for handle, engine in list(self._leases.items()):
            model = self.cluster.coordinator.model_named(engine.hello.served.name)
            assert model
            if engine.condition == "dead" or all(one.request.handle != handle for one in engine.sequences):
                del self._leases[handle]
                model.cancel(handle)
            else:
                require(model.renew(handle, self.clock.now_s), "faults: a lease lasts while its engine lives")
        for engine in [engine for engine in self._places if engine.is_stopping and not engine.sequences]:
            self._end(engine)
        self.cluster.poll_soon()
        self.clock.after(STEP_S, self._step)

    def _end(self, engine: SimEngine) -> None:
        engine.condition = "dead"
        engine.link.hang_up()
        self.counters += engine.counters
        del self._places[engine]

    def _admit(self, wanted: LeaseRequest) -> None:
        core = self.cluster.coordinator
        if not (model := core.model_named(wanted.name)):
            self.clock.after(STEP_S, partial(self._admit, wanted))
            return
        scope = Scope(pick(self.random, *core.shares), model=model.model_key, served_name=wanted.name)
        root = core.epochs.root(scope)
        block_size = model.footprint.block_size
        request = new_request(next(core.handles), wanted.prompt, wanted.new_tokens, root, block_size, reuse=True)
        entry = RequestState(
            request._replace(label=core.epochs.label(scope)),
            self.clock.now_s,
            lease_ttl_s=1.0,
            scope=scope,
            lease_tag=next(self._numbers),
            sequences=pick(self.random, 1, 1, 3),
            tokenizer=model.tokenizer if wanted.names_tokenizer else b"",
            may_shorten=wanted.may_shorten,
        )
        if model.submit(entry):
            tokens = len(wanted.prompt) + wanted.new_tokens
            fitting = [rank for rank in model.ranks.all.values() if rank.max_tokens >= tokens and rank.reads(entry)]
            require(not fitting, "progress: a request that some version can take is not refused")
            self.clock.after(STEP_S, partial(self._admit, wanted))
        else:
            self._waiting[entry.handle] = wanted
        self.cluster.poll_soon()

    def _notice(self, notice: Started | Ended) -> None:
        entry = notice.entry
        coordinator = self.cluster.coordinator
        wanted = self._waiting.pop(entry.handle, None)
        if isinstance(notice, Ended):
            if wanted:
                require(notice.cause == NO_TOKENIZER, "progress: no waiting request is dropped")
                self._admit(wanted)  # as a frontend would, with the new tokenizer
            return
        assert wanted
        rank = coordinator.cluster.ranks[notice.rank]
        self._unserved -= 1
        self.counters["leases"] += 1
        engine = next((engine for engine in self._places if engine.hello.pid == rank.pid), None)
        if engine is None:  # it has just been replaced
            next(model for model in coordinator.models if model.name == wanted.name).cancel(entry.handle)
            return
        late_s = self.clock.now_s - engine.changed_s
        require(late_s < NOTICED_S.get(engine.condition, STUCK_S), f"leases: none goes to a {engine.condition} engine")
        leases = len({sequence.request.handle for sequence in engine.sequences})
        require(leases <= 2 * engine.hello.max_batch_size, "leases: they do not pile up at an engine")
        served = engine.hello.served
        request = entry.request
        require(served.name == wanted.name, "leases: each goes to an engine of its model")
        require(entry.tokenizer in (b"", served.tokenizer), "leases: tokens go only to an engine that reads them")
        require(len(request.tokens) + request.left <= served.paging.max_seq_len, "leases: each fits its version")
        require(request.left == wanted.new_tokens or wanted.may_shorten, "leases: each is as large as was asked")
        root = coordinator.epochs.root(entry.scope._replace(model=rank.model_key or b""))
        keys = chain(root, wanted.prompt, served.paging.block_size)
        require((request.root, request.keys) == (root, keys), "bytes: a lease has the keys of its engine's version")
        self.counters["leases_on_new_pages"] += served.paging != self._first_versions[wanted.name].paging
        self._leases[entry.handle] = engine
        tag = pick(self.random, entry.lease_tag, NO_TAG)  # not every frontend sends the token
        for _ in range(entry.sequences):
            engine.add(entry.request, tag)

    def _meddle(self) -> None:
        """Inject a random fault into an engine, its connection, its host tier or the coordinator."""
        engine = pick(self.random, *self._places)
        later_s = 8 * self.random.random()
        act = pick(self.random, "paused", "frozen", "dead", "update", "link", "host", "coordinator")
        self.counters[f"engine_fault_{act}"] += 1
        if act == "coordinator":
            waiting = self._waiting.values()
            self._waiting = {}
            self._leases.clear()
            self.cluster.restart_coordinator()
            for wanted in waiting:
                self._admit(wanted)
        elif act == "host":
            self.cluster.start_host(self.cluster.nodes.index(engine.node))
            for other in self._places:
                if other.node is engine.node:
                    self.clock.after(later_s, partial(self._reconnect, other))
        elif act == "link":
            engine.link.hang_up()
            self.clock.after(later_s, partial(self._reconnect, engine))
        elif act == "update":
            engine.update_weights(_model_key(engine.hello.served.paging, int(self.random.integers(3))))
        elif engine.condition == "running":
            self._set(engine, cast(Condition, act))
            self.clock.after(later_s, partial(self._set, engine, "running"))
            self._unserved += 1  # one more request, for when the coordinator must have noticed
            wanted = LeaseRequest(engine.hello.served.name, np.zeros(1, np.uint32), 1)
            self.clock.after(NOTICED_S[act] + STEP_S, partial(self._admit, wanted))

    def _reconnect(self, engine: SimEngine) -> None:
        if engine.condition != "dead" and not engine.link.to_host.open:
            engine.connect(next(self._numbers))

    def _set(self, engine: SimEngine, condition: Condition) -> None:
        if engine not in self._places:
            return
        if engine.condition == "dead":
            if not engine.is_stopping:
                self._start_process(engine.hello, self._places[engine])
            self._end(engine)
            return
        engine.condition = condition
        engine.changed_s = self.clock.now_s
        if condition == "dead":
            engine.link.hang_up()


def _model_key(paging: Paging, weights: int) -> bytes:
    """Return a key that covers the pages and not the name, as in a connector. So two models may share their KV."""
    return digest(repr((paging, weights)).encode())


def _version(name: str, paging: Paging, weights: int, tokenizer: bytes) -> ModelInfo:
    return ModelInfo(name, _model_key(paging, weights), paging, "cpu", tokenizer)
