"""A node's host tier as a state machine: `handle` takes each message, and `poll` returns what is to be done."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvtide.core.host.arena_io import SELF, ArenaIO
from kvtide.core.host.connectors import Connectors
from kvtide.core.host.fetch import PageFetcher
from kvtide.core.host.interfaces import HostMemory, LowerTier, PeerStream, Store
from kvtide.core.host.lower import LowerTierManager
from kvtide.core.host.moves import hold_pages, list_hottest
from kvtide.core.host.resizer import ArenaResizer
from kvtide.core.host.shared_slots import SharedSlots
from kvtide.core.host.slots import SlotManager
from kvtide.core.host.store import StoreManager
from kvtide.core.host.tasks import Job, JobDone, JobLate, Level, Tasks
from kvtide.core.packing import Packing
from kvtide.core.pages.keys import Key
from kvtide.core.pages.pool import Effect, Usage
from kvtide.core.pages.slabs import Geometry
from kvtide.core.protocol import host
from kvtide.core.protocol.connector import Attach, Claim, Clear, EngineHello, EngineReport, HoldSuspended, Refused
from kvtide.core.protocol.rank import EvictionConfig, Outcome, Purge, Touch
from kvtide.core.protocol.store import StoreLease

DRIVER = -3  # the source of JobDone, JobLate, PeerCalled, Tick and Refused


class HostConfig(NamedTuple):
    geometry: Geometry
    page_bytes: tuple[int, ...]  # of its ranks. Connectors bring their own
    ranks: int  # 0 for a tier that serves connectors, which come and go
    packing: Packing


class Connected(NamedTuple):
    """A client or the coordinator has connected."""


class Rejected(NamedTuple):
    """A connector's messages are no longer read. It may still be copying, so it keeps its slots until it exits."""


class Disconnected(NamedTuple):
    """A client's process has exited, so nothing more can be written to its slots."""


class PeerCalled(NamedTuple):
    stream: PeerStream


class Tick(NamedTuple):
    """About a second has passed."""


class HostOutput(NamedTuple):
    """What the driver must do, in this order."""

    effects: list[Effect]  # apply them to the arena
    messages: dict[int, list[Any]]  # send them, each list to a client or to COORDINATOR
    jobs: list[Job[Any]]  # start them
    logs: list[tuple[Level, str]]


class HostTier:
    """Its public attributes are for reading only. `dial` connects to a peer's address, and blocks."""

    def __init__(
        self,
        incarnation: int,
        config: HostConfig,
        memory: HostMemory,
        lower_tiers: Sequence[LowerTier] = (),
        key_state: host.KeyState = host.NO_KEY_STATE,
        dial: Callable[[Any], PeerStream] | None = None,
        store: Store | None = None,
    ) -> None:
        self.incarnation = incarnation
        self.key_state = key_state
        self._serves_connectors = not config.ranks
        self._lower_tiers = lower_tiers
        self._messages: dict[int, list[Any]] = defaultdict(list)
        self._outcomes: list[Outcome] = []
        self._has_coordinator = False
        self._reported: host.HostState | None = None  # None until the coordinator has been told of every key
        self._should_report = True  # at the next poll
        self._slab_warning = ""
        self._tasks = Tasks()
        geometry, page_bytes, ranks, packing = config
        self.slots = (SharedSlots if self._serves_connectors else SlotManager)(
            incarnation, geometry, page_bytes, ranks or 1, packing, self._send, lower_tiers, self._write_through
        )
        self.pool = self.slots.pool
        self.counters = self.slots.counters
        self._arena = ArenaIO(self.slots, memory, self._tasks)
        self._lower = [LowerTierManager(tier, self._arena, self._tasks) for tier in lower_tiers]
        self._fetcher = PageFetcher(self._arena, self._lower, dial, self._tasks)
        self._connectors = Connectors(self.slots, self._load_from_below, self._send)
        self._store = StoreManager(store, self._arena, self._tasks, self._connectors.broadcast) if store else None
        self.slots.store = self._store.writer if self._store else None
        self.resizer = ArenaResizer(self.slots, memory, ranks, self._tasks, self._send)
        self.slots.join(SELF)

    def handle(self, source: int, message: object) -> None:
        """Take a message from a client, COORDINATOR or DRIVER. Raises BadMessage for a connector's bad one."""
        if not self._only_changes_pins(message):
            self._should_report = True
        match message:
            # From a client.
            case host.PrepareStore() if self._serves_connectors:
                self._connectors.check(source, message)
                if self._store:
                    self._store.writer.used(message.keys)
                self._connectors.store(source, message)
            case host.PrepareLoad() if self._serves_connectors:
                self._connectors.check(source, message)
                if self._lower or self._store:
                    self._tasks.spawn(self._connectors.load(source, message))
                else:
                    self.slots.handle(source, message)
            case HoldSuspended():
                self._connectors.hold(source, message)
            case host.ReleaseSuspended() if self._serves_connectors:
                self._connectors.release(source, message)
            case host.Complete():
                self._connectors.cancel_load(source, message.op)
                self.slots.handle(source, message)
            case host.PrepareStore(backup=True) if self._store:
                self._store.writer.used(message.keys)
                self.slots.handle(source, message)
            case host.PrepareStore() | host.PrepareLoad() | host.ReleaseSuspended() | EvictionConfig():
                self.slots.handle(source, message)
            case Purge() if source != host.COORDINATOR:
                self.slots.handle(source, message)
                for lower in self._lower:
                    self._tasks.spawn(lower.purge(message))
            case host.HoldPages():
                hold_pages(self.slots, source, message)
            case host.Unpin():
                self.resizer.unpinned(source, message)
            case Attach():
                key_state = self._store.engine_key_state if self._store else self.key_state
                self._connectors.attach(source, message, key_state)
            case EngineHello() | EngineReport() | Claim() | Clear():
                self._connectors.relay(source, message)
            case Touch():  # or from the coordinator
                self._connectors.touch(message)
            case Connected() if source != host.COORDINATOR:
                self.resizer.joined(source)
                self.slots.join(source)
            case Rejected():
                self.counters["rejected_connectors"] += 1
                self._connectors.detach(source)
            case Disconnected():
                self._connectors.detach(source)
                self.resizer.left(source)
                self.slots.leave(source)
            # From the coordinator.
            case Connected():
                self._has_coordinator = True
                self._reported = None
                self.pool.report_all_keys()
                self._connectors.coordinator_changed()
                if self._store:
                    self._store.coordinator_changed()
            case host.SetSlabs():
                self.resizer.set_budget(message.slabs)
            case host.KeyState():
                self.key_state = message
                if self._store:
                    self._store.key_state_changed(message)
                else:
                    self._connectors.broadcast(message)
                for lower in self._lower:
                    lower.save_key_state(message)
            case StoreLease() if self._store:
                self._store.leased(message)
            case host.Stage():
                self._tasks.spawn(self._stage(message))
            case host.ListHottest():
                self._outcomes.append(list_hottest(self.pool, message))
            case Purge():
                self._tasks.spawn(self._purge(message))
            # From the driver.
            case JobDone(job, value):
                job.value = value
                job.done = True
            case JobLate(job):
                job.late = True
            case PeerCalled():
                self._tasks.spawn(self._fetcher.serve(message.stream))
            case Refused(why):  # an engine that it has turned away before it became a client
                self._connectors.refused(why)
            case Tick():
                self._connectors.tick()
                self._check_slabs()
                for lower in self._lower:
                    lower.check()
                if self._store:
                    self._store.check()

    def poll(self) -> HostOutput:
        jobs, logs = self._tasks.run()
        if self._should_report:
            self._should_report = False
            self._report()
        messages, self._messages = self._messages, defaultdict(list)
        return HostOutput(self.pool.take_effects(), messages, jobs, logs)

    def state(self) -> host.HostState:
        slots = self.slots
        counters = dict(self.counters)
        for tier in self._lower_tiers:
            counters.update(tier.counters)
        if self._store:
            counters.update(self._store.counters())
        usage, total_bytes = self.pool.usage(), slots.total_bytes
        return host.HostState(
            host=Usage(total_bytes - self.pool.used_bytes, usage.cached, usage.held, usage.in_flight, total_bytes),
            committed_bytes=self.resizer.backed_slabs * slots.geometry.slab_bytes,
            grant_bytes=slots.grant_bytes,
            borrowed_bytes=sum([max(0, one.suspended_bytes - slots.grant_bytes) for one in slots.clients.values()]),
            counters=counters,
            disk=Usage(*map(sum, zip(*[tier.usage() for tier in self._lower_tiers], strict=True))),
            awaiting_ranks=self.resizer.awaited_ranks > 0,
            disk_failure="; ".join([lower.failure for lower in self._lower if lower.failure]),
            store=self._store.state() if self._store else None,
            cache_only_engines=len(self._connectors.cache_only),
            model_bytes=tuple(sorted(slots.models.cached_bytes.items())) if isinstance(slots, SharedSlots) else (),
            refused=tuple(self._connectors.refusals),
        )

    def _only_changes_pins(self, message: object) -> bool:
        """Return whether the coordinator can wait for the next other message or Tick to hear of this one's effect.

        So a hit on an idle tier sends the coordinator nothing. A rank's Complete need not be deferred, as it usually
        restores the state that was last reported. A connector pins a hit's pages twice, so its first Complete does not.
        """
        if isinstance(message, host.Complete):
            return self._serves_connectors and not message.written
        return isinstance(message, host.PrepareLoad)

    def _report(self) -> None:
        """Tell the coordinator what has changed. With no coordinator the changes are dropped, or they would pile up."""
        changes = self.pool.take_changes()
        everything = self._has_coordinator and self._reported is None
        below = [change for tier in self._lower_tiers for change in tier.take_changes(everything=everything)]
        outcomes, self._outcomes = self._outcomes, []
        in_store, loaded = self._store.take_report() if self._store else ([], [])
        news = changes, below, outcomes, in_store, loaded
        if self._has_coordinator and ((state := self.state()) != self._reported or any(news)):
            self._reported = state
            self._send(host.COORDINATOR, host.HostReport(self.incarnation, state, *news))

    def _check_slabs(self) -> None:
        """Warn if there are more page sizes than slabs. A store then has to evict nearly everything to free a slab."""
        sizes = len(set(self.slots.slot_bytes))
        warning = ""
        if 0 < (slabs := self.slots.budget_slabs) < sizes:
            warning = (
                f"the host tier can cache very little: it has {slabs} slabs for {sizes} page sizes, and a slab holds "
                "one size. Give it 256MiB or more for each size, or run fewer models on this node."
            )
        if warning and warning != self._slab_warning:
            self._tasks.log("warning", warning)
        self._slab_warning = warning

    def _send(self, target: int, message: object) -> None:
        if target == SELF:
            if isinstance(message, host.Slots):
                self._arena.answered(message)
        elif target != host.COORDINATOR or self._has_coordinator:
            self._messages[target].append(message)

    def _write_through(self, keys: list[Key]) -> None:
        self._connectors.stored(keys)
        for lower in self._lower:
            lower.store(keys)
        if self._store:
            self._store.writer.stored(keys)

    async def _load_from_below(self, load: host.PrepareLoad) -> None:
        """Load the pages that a connector looks up from the lower tiers. The store's writer counts a hit as a reuse."""
        await self._fetcher.stage(load.keys)
        if self._store and load.keys:
            await self._store.load(load.keys, None, load.recompute_s, load.wait_s)
            self._store.writer.hit(load.keys)

    async def _stage(self, stage: host.Stage) -> None:
        await self._fetcher.stage(stage.keys, stage.label, stage.peer, private=stage.private)
        if self._store and not stage.private:
            self._store.writer.see(stage.keys)
            await self._store.load(stage.keys, stage.label, stage.recompute_s)
        self._outcomes.append(Outcome(stage.handle))

    async def _purge(self, purge: Purge) -> None:
        """Purge for the coordinator. Hosted ranks purge the arena themselves, each after its own stores."""
        host_bytes = self.slots.purge(purge) if self._serves_connectors else 0
        below = [await lower.purge_and_report(purge) for lower in self._lower]
        disk_bytes = sum(outcome.disk_bytes for outcome in below)
        recorded = all(outcome.recorded for outcome in below)
        self._outcomes.append(Outcome(purge.handle, host_bytes=host_bytes, disk_bytes=disk_bytes, recorded=recorded))
