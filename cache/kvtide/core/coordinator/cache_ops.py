"""The coordinator's side of Invalidate, Prefetch, Offload and Retain."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.key_state import KeyStates
from kvtide.core.coordinator.outputs import CacheTask, Outbox, Target
from kvtide.core.coordinator.prefix_breaks import PrefixBreaks
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.retention import Retention
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import TENANT
from kvtide.core.protocol.epochs import Epochs, Scope
from kvtide.core.protocol.host import ListHottest, Stage
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import CacheOp, EvictionConfig, MoveOp, Offload, Outcome, Prefetch, Purge, ReportProgress

MAX_CACHE_OPS = 64  # of one tenant at one rank. A rank with so many unanswered is sent no more
MAX_TENANT_PURGES = 16  # at a time, of removed tenants. Thousands at once would overflow a disk's queue of writes
VACANT_SHARE = 1e-9  # of a tenant that has been removed, so that its pages are evicted first
EVERYONE = "*"  # in whose name changes of priority are sent

Operation = CacheOp | MoveOp | ReportProgress | EvictionConfig | Stage | ListHottest  # each is answered by an Outcome


@dataclass(eq=False)
class CacheOps:
    """Sends cache operations to the ranks and the host tiers, and collects their answers."""

    _ranks: dict[int, RankView]
    _shares: Mapping[str, float]
    _epochs: Epochs
    _key_states: KeyStates
    _entries: Callable[[], Iterable[RequestState]]
    _handles: Iterator[int]
    _outbox: Outbox

    def __post_init__(self) -> None:
        self.retention = Retention(self._entries)
        self.prefix_breaks = PrefixBreaks(self._shares)
        self.tasks: dict[int, CacheTask] = {}
        self.record_first: Callable[[CacheTask, int, int], None] | None = None  # set by a store's epochs
        self._behind: set[Target] = set()  # ranks that were not sent some change of priority
        self._open: Counter[tuple[str, Target]] = Counter()  # by tenant and target
        self._removed: list[str] = []  # tenants whose pages have yet to be purged
        self._tenant_purges: list[CacheTask] = []

    def invalidate(self, scope: Scope, mask: int, now_s: float) -> CacheTask:
        """From now on no request can hit what the scopes under this mask have stored. The task only frees the room.

        With a store, that holds from when the task no longer waits for the store.
        """
        label, task = self._epochs.label(scope), CacheTask(scope.tenant)
        if self.record_first:
            self.record_first(task, label, mask)
            return task
        self._epochs.begin(label, mask, now_s)
        for entry in self._entries():
            if entry.request.label & mask == label & mask:
                entry.invalidated()
        key_state = self._key_states.next()
        for node in self._key_states.holders:
            if self._open[scope.tenant, node.name] < MAX_CACHE_OPS:
                self._outbox.send(node.name, key_state)
        return self.purge(task, label, mask)

    @contextmanager
    def rekeying(self) -> Iterator[None]:
        """Change the epochs within this. The open requests whose keys change are told, and so are the host tiers."""
        serials = {label: self._epochs.serial(label) for label in {entry.request.label for entry in self._entries()}}
        yield
        changed = {label for label, serial in serials.items() if self._epochs.serial(label) != serial}
        for entry in self._entries():
            if entry.request.label in changed:
                entry.invalidated()
        self.send_key_state()

    def purge(self, task: CacheTask, label: int, mask: int) -> CacheTask:
        """Have the tiers free what an invalidation has put out of reach."""
        purge = Purge(next(self._handles), mask, label & mask)
        self.retention.purge(purge)
        self.prefix_breaks.purge(purge)
        return self._send(task.tenant, purge, [*self._ranks, *(node.name for node in self._key_states.holders)], task)

    def purge_tenants(self, removed: Iterable[str]) -> None:
        """Free what these tenants have stored, for a few of them at a time. Their new epochs must have begun."""
        self._removed += removed
        self._tenant_purges = [task for task in self._tenant_purges if task.waiting]
        while self._removed and len(self._tenant_purges) < MAX_TENANT_PURGES:
            if self.is_removed(tenant := self._removed.pop()):  # or its name is in use again
                task = self.purge(CacheTask(tenant), self._epochs.label(Scope(tenant)), TENANT)
                self._tenant_purges += [task] if task.waiting else []

    def is_removed(self, tenant: str) -> bool:
        return self._shares.get(tenant) == VACANT_SHARE

    def prefetch(self, scope: Scope, keys: list[Key], rank: RankView) -> CacheTask:
        prefetch = Prefetch(next(self._handles), keys, self._epochs.label(scope))
        return self._send(scope.tenant, prefetch, [rank.index] if self._ranks.get(rank.index) is rank else [])

    def offload(self, scope: Scope, keys: list[Key]) -> CacheTask:
        return self._send(scope.tenant, Offload(next(self._handles), keys), self._ranks)

    def copy_out(self, scope: Scope, keys: list[Key], rank: RankView) -> CacheTask:
        return self._send(scope.tenant, Offload(next(self._handles), keys, copy=True), [rank.index])

    def stage(self, scope: Scope, keys: list[Key], rank: RankView) -> CacheTask:
        """Bring these blocks from the disk of a rank's node, or from the store, into its host tier."""
        pages = Prefix.whole(keys, rank.footprint)
        wanted = pages.select(np.ones((len(pages.keys), len(keys)), np.bool_))
        stage = Stage(next(self._handles), wanted, self._epochs.label(scope), recompute_s=math.inf)
        return self._send(scope.tenant, stage, [rank.node.name])

    def ask(self, tenant: str, operation: Operation, target: Target) -> CacheTask:
        """Send an operation to one rank or node, under a new handle."""
        return self._send(tenant, operation._replace(handle=next(self._handles)), [target])

    def send_key_state(self) -> None:
        if self._key_states.begun:
            key_state = self._key_states.next()
            for node in self._key_states.holders:
                self._outbox.send(node.name, key_state)

    def send_eviction_config(self, index: int) -> None:
        self._behind.discard(index)
        shares = [VACANT_SHARE] * len(self._epochs.tenants)
        for tenant, share in self._shares.items():
            shares[self._epochs.number_of(tenant)] = share
        self._outbox.send(index, EvictionConfig(self.retention.priorities(), tuple(shares)))

    def lost(self, target: Target) -> None:
        """Count a lost process's operations as done, since its pages are gone."""
        for handle in list(self.tasks):
            self.answered(target, Outcome(handle))

    def answered(self, target: Target, outcome: Outcome) -> None:
        if (task := self.tasks.get(outcome.handle)) and target in task.waiting:
            task.waiting.remove(target)
            task.outcomes[target] = outcome
            self._open[task.tenant, target] -= 1
            if not task.waiting:
                self._outbox.notices.append(self.tasks.pop(outcome.handle))

    def poll(self, now_s: float) -> None:
        if self._removed:
            self.purge_tenants(())
        if self.retention.is_used and (changes := self.retention.take_changes(now_s)):
            config = EvictionConfig(changes, handle=next(self._handles))
            self._behind |= self._send(EVERYONE, config, self._ranks).skipped
        if self._behind:
            for index in self._ranks.keys() & self._behind:
                if not self._open[EVERYONE, index]:
                    self.send_eviction_config(index)

    def _send(
        self, tenant: str, cache_op: Operation, targets: Iterable[Target], task: CacheTask | None = None
    ) -> CacheTask:
        task = task or CacheTask(tenant)
        for target in targets:
            if self._open[tenant, target] >= MAX_CACHE_OPS:
                task.skipped.add(target)
                continue
            self._open[tenant, target] += 1
            self._outbox.send(target, cache_op)
            task.waiting.add(target)
            self.tasks[cache_op.handle] = task
        return task
