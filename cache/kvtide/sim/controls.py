"""Random calls of Invalidate, Prefetch, Offload and Retain for the seeded simulation, and a check of every hit."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from kvtide.core.coordinator.cache_ops import CacheOps
from kvtide.core.coordinator.outputs import CacheTask
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.retention import Range
from kvtide.core.protocol.epochs import BY_ADAPTER, BY_MODEL, BY_SALT, Scope
from kvtide.sim.audit import require
from kvtide.sim.cluster import Cluster
from kvtide.sim.scenarios import pick


class Controls:
    def __init__(self, cluster: Cluster, random: Generator) -> None:
        self.entries: list[RequestState] = []  # all that were ever submitted
        self._cluster = cluster
        self._random = random
        self._prompts: dict[int, list[int]] = {}
        self._started_s: dict[int, float] = {}
        self._invalidated: list[tuple[float, Scope, int, CacheTask]] = []

    @property
    def _cache_ops(self) -> CacheOps:
        return self._cluster.coordinator.cache_ops

    def coordinator_lost(self) -> None:
        """Forget the invalidations that no host tier has recorded, since those have not succeeded."""
        self._invalidated = [one for one in self._invalidated if one[-1].recorded]

    def random_scope(self) -> Scope:
        """Return a random scope. It is mostly the same one, so that prompts are shared."""
        tenants = [Scope(tenant) for tenant in self._cluster.coordinator.shares]
        return pick(self._random, *[tenants[0]] * 5, *tenants, tenants[0]._replace(salt="s", adapter="a"))

    def submitted(self, entry: RequestState) -> None:
        self.entries.append(entry)
        self._prompts[entry.handle] = entry.request.tokens.tolist()

    def call(self) -> None:
        if not self.entries:
            return
        random = self._random
        entry = pick(self._random, *self.entries)
        now_s = self._cluster.clock.now_s
        match pick(random, "invalidate", "prefetch", "prefetch", "offload", "offload", "retain"):
            case "invalidate":
                self.invalidate(entry.scope, pick(random, BY_SALT, BY_ADAPTER, BY_MODEL))
            case "prefetch":
                self._prefetch(entry)
            case "offload":
                self._cache_ops.offload(entry.scope, entry.request.keys)
                self._cluster.clock.after(random.random() / 4, lambda: self._prefetch(entry))
            case "retain":
                edge = int(random.integers(20))
                priorities = random.integers(101, size=2).tolist()
                ranges = Range(0, edge, priorities[0], random.random()), Range(edge, 99, priorities[1], 99)
                block_size = self._cluster.model.footprint.block_size
                self._cache_ops.retention.retain(entry.scope.tenant, entry.request, ranges, block_size, now_s)
        self._cluster.poll_soon()

    def invalidate(self, scope: Scope, mask: int) -> None:
        now_s = self._cluster.clock.now_s
        self._invalidated.append((now_s, scope, mask, self._cache_ops.invalidate(scope, mask, now_s)))
        self._cluster.poll_soon()

    def started(self, entry: RequestState) -> None:
        """Check that a request hits only what its own scope has computed since the last invalidation."""
        if entry.handle in self._started_s:
            return
        self._started_s[entry.handle] = self._cluster.clock.now_s
        times = (at_s for at_s, scope, mask, _ in self._invalidated if _covers(scope, mask, entry.scope))
        since_s = max((at_s for at_s in times if at_s < entry.arrival_s), default=0)
        reaches = (
            _shared_tokens(self._prompts[other.handle], self._prompts[entry.handle])
            for other in self.entries
            if other is not entry or entry.losses  # a rank may run it, and die before its Accepted arrives
            if other.scope == entry.scope
            if self._started_s.get(other.handle, math.inf) >= since_s
        )
        hit = entry.hit.tokens
        require(not hit or hit <= max(reaches, default=0), "bytes: nothing invalidated, or of another scope, is hit")

    def _prefetch(self, entry: RequestState) -> None:
        if rank := self._cluster.model.best_hit(entry.request.keys)[0]:
            self._cache_ops.prefetch(entry.scope, entry.request.keys, rank)
            self._cluster.poll_soon()


def _covers(named: Scope, mask: int, scope: Scope) -> bool:
    same = named.salt == scope.salt if mask == BY_SALT else named.adapter == scope.adapter
    return mask == BY_MODEL or (named.tenant == scope.tenant and same)


def _shared_tokens(earlier: Sequence[int], later: Sequence[int]) -> float:
    """Return the most tokens that two requests can share. If a prompt starts the other, its answer may match too."""
    differing = np.flatnonzero(np.not_equal(earlier[: len(later)], later[: len(earlier)]))
    return int(differing[0]) if len(differing) else math.inf
