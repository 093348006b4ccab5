"""Keeping a coordinator's epochs the same as those in the store, which other services change too."""

import math
from collections import defaultdict
from collections.abc import Callable

from kvtide.core.coordinator.cache_ops import CacheOps
from kvtide.core.coordinator.key_state import KeyStates
from kvtide.core.coordinator.outputs import CacheTask, LogLine, Outbox
from kvtide.core.protocol.epochs import Epochs
from kvtide.core.protocol.rank import Outcome
from kvtide.core.protocol.store import STORE, WHOLE_CACHE, Place, Proposal, SharedKeys


class StoreEpochs:
    """Its driver gives each `proposal` to the store's `EpochLog`, one at a time, and then calls `synced` or `failed`.

    The service has the store's epochs for `sync_s` from the start of its last sync. Without them it has an epoch of
    its own. No page from the store can then be hit, wherever it lies by now, and so no invalidation can be missed.
    """

    def __init__(
        self, sync_s: float, epochs: Epochs, key_states: KeyStates, cache_ops: CacheOps, outbox: Outbox
    ) -> None:
        self.sync_s = sync_s
        self.is_shared = False  # the service's epochs are the store's
        self.failure = ""  # why the last sync failed
        self.attempts = 0
        self.wake: Callable[[], None] = lambda: None  # the driver should sync now
        self._epochs = epochs
        self._key_states = key_states
        self._cache_ops = cache_ops
        self._outbox = outbox
        self._read: SharedKeys | None = None  # at the last sync
        self._followed: SharedKeys | None = None  # the last that the service has had
        self._followed_tenants: tuple[str, ...] = ()
        self._fresh_until_s = -math.inf
        self._now_s = -math.inf
        self._calls = 0
        cache_ops.record_first = self._record
        self._unrecorded: dict[Place, int] = {}  # invalidations, each with the number of its latest call
        self._begun_here: dict[Place, int] = {}  # those of them that have an epoch of the service's own meanwhile
        self._tasks: dict[Place, list[CacheTask]] = defaultdict(list)  # that wait for the store

    def valid_s(self, now_s: float) -> float:
        """Return for how long the service's epochs may be used without another word from the store."""
        if not self._key_states.begun:
            return 0
        return self._fresh_until_s - now_s if self.is_shared else self.sync_s

    def begin(self, *, warm: bool) -> None:
        """A cache from before the service named a store has nothing of the store's, and stays valid until it has."""
        self._key_states.uses_store = not warm
        if self._read and self._now_s < self._fresh_until_s:
            if warm:
                self._log(
                    LogLine("WARNING", "the store has epochs already, so what was cached before is no longer hit")
                )
            self._follow(self._read, {})
        self.wake()

    def proposal(self) -> Proposal:
        key_states = self._key_states
        if not key_states.begun:
            return Proposal()
        seed = None if self._followed else SharedKeys(0, self._epochs.by_place(), b"", {})
        return Proposal(seed, dict(self._unrecorded), key_states.secret, dict(key_states.model_keys))

    def synced(self, proposal: Proposal, shared: SharedKeys | None, began_s: float, now_s: float) -> None:
        self._now_s = now_s
        self.attempts += 1
        if self.failure:
            self._log(LogLine("INFO", "the store's epochs can be read again"))
        self.failure = ""
        answered = {}
        for place, call in proposal.invalidated.items():
            if self._begun_here.get(place, math.inf) <= call:
                del self._begun_here[place]
            if self._unrecorded[place] == call:
                del self._unrecorded[place]
                answered[place] = self._tasks.pop(place, [])
        if shared and not self._begun_here and now_s < began_s + self.sync_s:
            self._read = shared
            self._fresh_until_s = began_s + self.sync_s
            if self._key_states.begun:
                self._follow(shared, answered)
        else:
            self._begin_here(answered, recorded=True)
        if self._unrecorded:
            self.wake()

    def failed(self, cause: str, now_s: float) -> None:
        """A sync has failed, or is taking too long. It may still end with `synced`."""
        self._now_s = now_s
        self.attempts += 1
        if not self.failure:
            self._log(LogLine("ERROR", f"cannot read or write the store's epochs: {cause}"))
        self.failure = cause
        tasks, self._tasks = self._tasks, defaultdict(list)
        self._begun_here.update((place, self._unrecorded[place]) for place in tasks)
        self._begin_here(tasks, recorded=False)

    def poll(self, now_s: float) -> bool:
        """Call it before any request is placed. Returns whether the service has just left the store's epochs."""
        self._now_s = now_s
        if not self.is_shared or now_s < self._fresh_until_s:
            return False
        self.is_shared = False
        text = f"the store's epochs have not been read for {self.sync_s:g} s, so the cache starts cold until they are"
        self._log(LogLine("ERROR", text))
        with self._cache_ops.rekeying():
            self._epochs.begin(*self._epochs.label_at(WHOLE_CACHE), now_s)
        return True

    def follow_tenants(self) -> None:
        """Take the epochs of any tenant that has been added."""
        if self.is_shared and self._followed and not self._begun_here:
            self._follow(self._followed, {})
        elif self.is_shared:  # the store is failing, and its table would undo an invalidation
            self._fresh_until_s = -math.inf

    def _record(self, task: CacheTask, label: int, mask: int) -> None:
        """Take an invalidation. Its epoch begins once the store has recorded it, or has failed to."""
        place = self._epochs.place_of(label, mask)
        self._calls += 1
        self._unrecorded[place] = self._calls
        self._tasks[place].append(task)
        task.waiting.add(STORE)
        self.wake()

    def _follow(self, shared: SharedKeys, answered: dict[Place, list[CacheTask]]) -> None:
        before, tenants = self._followed, self._epochs.tenants
        if not (self.is_shared and shared == before and tenants == self._followed_tenants):
            if before and not self.is_shared:
                self._log(LogLine("INFO", "the service has the store's epochs again"))
            self.is_shared = True
            self._followed, self._followed_tenants = shared, tenants
            self._key_states.follow(shared)
            with self._cache_ops.rekeying():
                self._epochs.follow(shared.epochs, self._now_s if before else -math.inf)
            for place, _ in sorted(shared.epochs.items() - before.epochs.items()) if before else ():
                if self._epochs.has_tenant_of(place) and place not in answered:
                    self._cache_ops.purge(CacheTask(STORE), *self._epochs.label_at(place))
        self._answer(answered, recorded=True)

    def _begin_here(self, tasks: dict[Place, list[CacheTask]], *, recorded: bool) -> None:
        if tasks:
            with self._cache_ops.rekeying():
                for place in tasks:
                    self._epochs.begin(*self._epochs.label_at(place), self._now_s)
            self._answer(tasks, recorded=recorded)

    def _answer(self, tasks: dict[Place, list[CacheTask]], *, recorded: bool) -> None:
        for place, some in tasks.items():
            for task in some:
                task.waiting.remove(STORE)
                task.outcomes[STORE] = Outcome(0, recorded=recorded)
                if self._cache_ops.is_removed(task.tenant):
                    self._cache_ops.purge_tenants([task.tenant])
                else:
                    self._cache_ops.purge(task, *self._epochs.label_at(place))
                if not task.waiting:
                    self._outbox.notices.append(task)

    def _log(self, line: LogLine) -> None:
        self._outbox.notices.append(line)
