"""The seeded simulation of two services that share a store, which throttles, is cut off, and has objects damaged."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.coordinator.outputs import CacheTask
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.pages.arrays import Tokens
from kvtide.core.protocol.epochs import BY_ADAPTER, BY_SALT, EVERYTHING, PLAIN, Scope
from kvtide.core.protocol.store import STORE, STORE_COUNTERS
from kvtide.memory.store.pages import StorePages
from kvtide.sim.audit import require
from kvtide.sim.bucket import SimBucket, StoreDriver
from kvtide.sim.cluster import ClusterConfig
from kvtide.sim.controls import Controls
from kvtide.sim.faults import Faults, FaultyWorld
from kvtide.sim.scenarios import pick, random_cluster, random_cost, random_faults

if TYPE_CHECKING:
    from kvtide.sim.seeded import Run

SYNC_S = 3.0
TTL_S = 40.0
STORM_S = 12.0
REQUESTS = 16
SETTLE_S = 6.0  # for pages to be gathered, written and listed
STUCK_S = 120.0


@dataclass
class Invalidation:
    called_s: float
    scope: Scope
    mask: int
    task: CacheTask
    coordinator: Coordinator
    answered_s: float | None = None

    def binds(self, coordinator: Coordinator, arrival_s: float) -> bool:
        """Whether a request that arrives there and then must not hit what it has invalidated."""
        if self.answered_s is None:
            return False
        if coordinator is self.coordinator:
            return self.answered_s < arrival_s
        return self.task.outcomes[STORE].recorded and self.answered_s + SYNC_S < arrival_s


@dataclass
class History:
    """The requests and invalidations of both services."""

    entries: list[RequestState] = field(default_factory=list)
    prompts: dict[int, list[int]] = field(default_factory=dict)
    started_s: dict[int, float] = field(default_factory=dict)
    invalidations: list[Invalidation] = field(default_factory=list)


class SharedControls(Controls):
    """A hit may be the work of either service, and the invalidations of either must keep it out."""

    def __init__(self, run: "Run", history: History) -> None:
        super().__init__(run.cluster, run.random)
        self.entries = history.entries
        self._prompts = history.prompts
        self._started_s = history.started_s
        self._all = history.invalidations

    def invalidate(self, scope: Scope, mask: int) -> None:
        now_s = self._cluster.clock.now_s
        task = self._cache_ops.invalidate(scope, mask, now_s)
        self._all.append(Invalidation(now_s, scope, mask, task, self._cluster.coordinator))

    def note_answers(self) -> None:
        for one in self._all:
            if one.answered_s is None and STORE in one.task.outcomes:
                one.answered_s = self._cluster.clock.now_s

    def started(self, entry: RequestState) -> None:
        binding = (one for one in self._all if one.binds(self._cluster.coordinator, entry.arrival_s))
        self._invalidated = [(one.called_s, one.scope, one.mask, one.task) for one in binding]
        super().started(entry)


class StoreRun:
    def __init__(self, seed: int, new_run: Callable[[ClusterConfig, FaultyWorld], "Run"]) -> None:
        self.random = random = np.random.default_rng([seed, 3])
        config = random_cluster(random)
        self._faults = random_faults(random)
        # With room for a prompt in the quarter of a host tier that may wait to be written.
        config = replace(config, host_bytes=max(1 << 15, 8 * config.ranks * config.rank.pool_bytes), small_pool_bytes=0)
        self.world = FaultyWorld(random_cost(random), seed, Faults())
        self.clock = self.world.clock
        self._objects: dict[str, bytes] = {}
        self._history = History()
        self._writers = count(0, 1 << 32)
        self._buckets = [SimBucket(self.world, self._objects, random.uniform(-2, 2)) for _ in range(2)]
        self._runs: list[Run] = []
        self._drivers: list[StoreDriver] = []
        first, *others = config.weights
        for bucket, weights in zip(self._buckets, (config.weights, (first, *others[::-1])), strict=True):
            own = replace(config, weights=weights, store=partial(self._open, bucket), store_sync_s=SYNC_S)
            run = new_run(own, self.world)
            run.controls = controls = SharedControls(run, self._history)
            self._runs.append(run)
            self._drivers.append(StoreDriver(run.cluster, bucket, controls.note_answers))
        for bucket, other in zip(self._buckets, self._drivers[::-1], strict=True):
            bucket.before_create = other.sync  # so that writers race

    def run(self) -> Counter[str]:
        self._storm()
        self._check_sharing()
        self._check_expiry()
        for driver in self._drivers:
            driver.stopped = True
        counters = Counter[str]()
        for run in self._runs:
            run.calm()
            for node in run.cluster.nodes:
                counters.update(
                    {name: n for name, n in (node.host.state().counters or {}).items() if name in STORE_COUNTERS}
                )
        answers = [one.task.outcomes[STORE] for one in self._history.invalidations if one.answered_s]
        counters["unrecorded_invalidations"] = sum(not outcome.recorded for outcome in answers)
        counters["store_hit_tokens"] = sum(entry.hit.store_tokens for entry in self._history.entries)
        return counters

    def _open(self, bucket: SimBucket) -> StorePages:
        return StorePages(bucket, TTL_S, map, next(self._writers))

    def _storm(self) -> None:
        random = self.random
        self.world.faults = self._faults
        prompts = [self._prompt() for _ in range(2)]
        acts: list[tuple[int, Callable[[Run], object]]] = [
            (REQUESTS, lambda run: run.submit(pick(random, *prompts), 1, scope=run.controls.random_scope())),
            (int(random.integers(3)), lambda run: run.meddle()),
            (int(random.integers(4)), self._invalidate),
            (int(random.integers(4)), self._disturb),
            (int(random.integers(8)), self._damage),
        ]
        for times, act in acts:
            for time_s in random.random(times) * STORM_S:
                self.clock.at(time_s, partial(act, pick(random, *self._runs)))
        self._wait(STORM_S)
        self.world.faults = Faults()
        for bucket in self._buckets:
            bucket.refuses = 0
        self._finish()
        self._wait(2 * SETTLE_S)  # for calls that are late

    def _invalidate(self, run: "Run") -> None:
        run.controls.invalidate(run.controls.random_scope(), pick(self.random, BY_SALT, BY_ADAPTER, EVERYTHING))

    def _disturb(self, run: "Run") -> None:
        self._buckets[self._runs.index(run)].refuses = pick(self.random, 0, 0.2, 1, 1)

    def _damage(self, run: "Run") -> None:
        """Truncate, alter, replace or delete a random object.

        Epochs are never deleted, since a service that starts afterwards could not know that they had existed.
        """
        if names := list(self._objects):
            name, other = (pick(self.random, *names) for _ in range(2))
            content = self._objects[name]
            at = int(self.random.integers(len(content) + 1))
            altered = content[:at] + b"\xff" + content[at + 1 :]
            self._objects[name] = pick(self.random, content[:at], altered, self._objects[other])
            if name.startswith("pages") and self.world.chance(0.25):
                del self._objects[name]

    def _check_sharing(self) -> None:
        """One service stores a prompt, and the other must hit it. After an invalidation it must miss."""
        writer, reader = self._runs if self.world.chance(0.5) else self._runs[::-1]
        prompt = self._prompt()
        for _ in range(2):
            self._hit(writer, prompt)
        self._wait(SETTLE_S)
        if is_damaged := self.world.chance(0.3):
            for name in [name for name in self._objects if name.startswith("pages")]:
                self._objects[name] = self._objects[name][:-16] + bytes(range(16))
        shared = self._hit(reader, prompt)
        require(is_damaged or shared == len(prompt) - 1, "reuse: what one service has stored comes back in another")
        bucket = self._buckets[self._runs.index(reader)]
        bucket.refuses = pick(self.random, 0, 1)
        writer.controls.invalidate(PLAIN, pick(self.random, BY_SALT, EVERYTHING))
        self._wait(SYNC_S + 1)
        require(not self._hit(reader, prompt), "bytes: an invalidation reaches the other service")
        bucket.refuses = 0

    def _check_expiry(self) -> None:
        if self.world.chance(0.2):
            self._wait(2 * TTL_S + 3 * SETTLE_S)
            require(not any(name.startswith("pages") for name in self._objects), "accounting: objects expire")

    def _prompt(self) -> Tokens:
        config = self._runs[0].cluster.config.rank
        size = config.layout.block_size
        blocks = min(config.capacity_bytes // config.layout.block_bytes // 2, config.max_tokens // size - 1)
        prompt = self.random.integers(config.layout.vocab_size, size=max(0, blocks) * size + 1, dtype=np.uint32)
        prompt[0] = len(self._history.entries) and config.layout.vocab_size - 1  # unlike those of the storm
        return prompt

    def _hit(self, run: "Run", prompt: Tokens) -> int:
        client = run.submit(prompt, 1, pinned_rank=0)
        self._finish()
        self._wait(0.5)
        return client.end.entry.hit.tokens if client and client.end else 0

    def _finish(self) -> None:
        end_s = self.clock.now_s + STUCK_S
        while not all(client.end for run in self._runs for client in run.clients.values()):
            require(self.clock.advance() and self.clock.now_s < end_s, "progress: requests finish beside a store")

    def _wait(self, seconds: float) -> None:
        end_s = self.clock.now_s + seconds
        while self.clock.now_s < end_s:
            self.clock.advance()
