"""The part of the seeded simulation whose ranks are engines behind a connector, and whose requests take leases."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import count
from typing import cast

import numpy as np

from kvtide.core.config import Policy, RankConfig
from kvtide.core.coordinator.external_rank import SILENT_S
from kvtide.core.coordinator.outputs import Ended, Started
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.host.tier import HostTier
from kvtide.core.pages.arrays import Tokens
from kvtide.core.protocol.connector import EngineHello, ModelInfo, Paging
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.lease import NO_TAG
from kvtide.core.protocol.request import new_request
from kvtide.sim.audit import audit_host, require
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.engine import PAGE_BYTES, STEP_S, Condition, SimEngine
from kvtide.sim.faults import Faults, FaultyWorld
from kvtide.sim.scenarios import pick
from kvtide.sim.world import CostModel

SERVED = ModelInfo("model", b"weights 0", Paging((("full", None, PAGE_BYTES),), 4, "fp32", 64, 50), "cpu")
REQUESTS = 16
STORM_S = 8.0
NOTICED_S = {"paused": 1.0, "frozen": SILENT_S + 1.5, "dead": 1.0}  # by when the coordinator must know of each
STUCK_S = 120.0


class EngineRun:
    """Frontends take leases and call the engines, which pause, freeze, die, reconnect and change their weights."""

    def __init__(self, seed: int) -> None:
        self.world = FaultyWorld(CostModel(), seed, Faults(message_slow=0.2))
        self.random = random = self.world.random
        self.clock = self.world.clock
        policy: Policy = pick(random, "max_utilization", "guaranteed_no_evict")
        host_bytes = pick(random, 16, 256) * PAGE_BYTES
        config = ClusterConfig(RankConfig(SERVED.paging.layout(), 16 * PAGE_BYTES, policy), 0, host_bytes)
        weights = (("", 1.0), ("second", 2.0))[: pick(random, 1, 2)]
        config = replace(config, weights=weights, disk_bytes=pick(random, 0, 8 * host_bytes), nodes=pick(random, 1, 2))
        self.cluster = Cluster(config, self.world)
        self.cluster.on_notice = self._notice
        for node in self.cluster.nodes:
            node.on_change = partial(self._audit, host_bytes)
        self.counters: Counter[str] = Counter()
        self._numbers = count(1)
        self._engines = [self._new_engine(place) for place in range(pick(random, 1, 2, 3, 3, 20))]
        self._leases: dict[int, SimEngine] = {}
        self._unserved = REQUESTS

    def run(self) -> Counter[str]:
        random, clock = self.random, self.clock
        stems = random.integers(50, size=(3, 48), dtype=np.uint32)
        for time_s in random.random(REQUESTS) * STORM_S:
            prompt = stems[random.integers(3), : random.integers(1, 48)]
            clock.at(time_s, partial(self._admit, prompt, int(random.integers(1, 16))))
        for time_s in random.random(random.integers(8)) * STORM_S:
            clock.at(time_s, self._meddle)
        self._step()
        while self._unserved or self.cluster.model.entries or clock.now_s < STORM_S:
            require(clock.advance() and clock.now_s < STUCK_S, "progress: every request gets a lease, which then ends")
        while any(client.suspended for node in self.cluster.nodes for client in node.host.slots.clients.values()):
            require(clock.advance() and clock.now_s < STUCK_S, "accounting: nothing stays held for a preempted request")
        return sum((engine.counters for engine in self._engines), self.counters)

    def _audit(self, host_bytes: int, host: HostTier) -> None:
        slots = host.slots
        audit_host(slots, host_bytes)
        for client in slots.clients.values():
            require(client.suspended_bytes <= slots.grant_bytes, "budget: an engine holds no more than its grant")
            self.counters["connector_holds"] += bool(client.suspended_bytes)

    def _new_engine(self, place: int) -> SimEngine:
        number, nodes = next(self._numbers), self.cluster.nodes
        pool_bytes = PAGE_BYTES * (pick(self.random, 8, 16, 40) if place else 16)
        hello = EngineHello(number, SERVED, f"engine {place}", 0, pool_bytes, pick(self.random, 2, 8), number)
        return SimEngine(hello, nodes[place % len(nodes)], number)

    def _step(self) -> None:
        """Step the engines. A frontend renews its lease until its answer has ended."""
        model = self.cluster.model
        for engine in self._engines:
            engine.step()
        for handle, engine in list(self._leases.items()):
            if engine.condition == "dead" or all(one.request.handle != handle for one in engine.sequences):
                del self._leases[handle]
                model.cancel(handle)
            else:
                require(model.renew(handle, self.clock.now_s), "faults: a lease lasts while its engine lives")
        self.cluster.poll_soon()
        self.clock.after(STEP_S, self._step)

    def _admit(self, prompt: Tokens, new_tokens: int) -> None:
        core, model = self.cluster.coordinator, self.cluster.model
        scope = Scope(pick(self.random, *core.shares), model=model.model_key)
        request = new_request(next(core.handles), prompt, new_tokens, core.epochs.root(scope), 4, reuse=True)
        request = request._replace(label=core.epochs.label(scope))
        tag, sequences = next(self._numbers), pick(self.random, 1, 1, 3)
        entry = RequestState(
            request, self.clock.now_s, lease_ttl_s=1.0, scope=scope, lease_tag=tag, sequences=sequences
        )
        if model.submit(entry):
            self.clock.after(STEP_S, partial(self._admit, prompt, new_tokens))
        self.cluster.poll_soon()

    def _notice(self, notice: Started | Ended) -> None:
        entry, coordinator = notice.entry, self.cluster.coordinator
        if isinstance(notice, Ended):
            return
        rank = coordinator.cluster.ranks[notice.rank]
        self._unserved -= 1
        self.counters["leases"] += 1
        engine = next((engine for engine in self._engines if engine.hello.pid == rank.pid), None)
        if engine is None:  # it has just been replaced
            self.cluster.model.cancel(entry.handle)
            return
        late_s = self.clock.now_s - engine.changed_s
        require(late_s < NOTICED_S.get(engine.condition, STUCK_S), f"leases: none goes to a {engine.condition} engine")
        leases = len({sequence.request.handle for sequence in engine.sequences})
        require(leases <= 2 * engine.hello.max_batch_size, "leases: they do not pile up at an engine")
        root = coordinator.epochs.root(entry.scope._replace(model=rank.model_key or b""))
        require(entry.request.root == root, "bytes: a lease has the keys of its engine's weights")
        self._leases[entry.handle] = engine
        tag = pick(self.random, entry.lease_tag, NO_TAG)  # not every frontend sends the token
        for _ in range(entry.sequences):
            engine.add(entry.request, tag)

    def _meddle(self) -> None:
        place = int(self.random.integers(len(self._engines)))
        engine, later_s = self._engines[place], 8 * self.random.random()
        act = pick(self.random, "paused", "frozen", "dead", "update", "link", "host", "coordinator")
        self.counters[f"engine_fault_{act}"] += 1
        if act == "coordinator":
            waiting = [entry.request for entry in self.cluster.model.entries.values() if not entry.started]
            self._leases.clear()
            self.cluster.restart_coordinator()
            for request in waiting:
                self._admit(request.tokens, request.left)
        elif act == "host":
            self.cluster.start_host(self.cluster.nodes.index(engine.node))
            for other in self._engines:
                if other.node is engine.node:
                    self.clock.after(later_s, partial(self._reconnect, other))
        elif act == "link":
            engine.link.hang_up()
            self.clock.after(later_s, partial(self._reconnect, engine))
        elif act == "update":
            engine.update_weights(b"weights %d" % self.random.integers(3))
        elif engine.condition == "running":
            self._set(place, cast(Condition, act))
            self.clock.after(later_s, partial(self._set, place, "running"))
            self._unserved += 1  # one more request, for when the coordinator must have noticed
            self.clock.after(NOTICED_S[act] + STEP_S, partial(self._admit, np.zeros(1, np.uint32), 1))

    def _reconnect(self, engine: SimEngine) -> None:
        if engine.condition != "dead" and not engine.link.to_host.open:
            engine.connect(next(self._numbers))

    def _set(self, place: int, condition: Condition) -> None:
        engine = self._engines[place]
        if engine.condition == "dead":
            self._engines[place] = self._new_engine(place)
            return
        engine.condition = condition
        engine.changed_s = self.clock.now_s
        if condition == "dead":
            engine.link.hang_up()
