"""The host tier's process: it owns the arena and the disk, and talks to the ranks, the coordinator and its peers."""

import asyncio
import logging
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Coroutine
from functools import partial
from itertools import count
from pathlib import Path
from socket import socket
from typing import Any, NamedTuple, TypeVar

from kvtide.core.host.connectors import Relay
from kvtide.core.host.tier import HostTier
from kvtide.core.packing import Packing
from kvtide.core.pages.slabs import Geometry
from kvtide.core.protocol.connector import Touch
from kvtide.core.protocol.host import NO_KEY_STATE, HostReport, HostState, KeyState, SetSlabs, Stage, ToNode, Unpin
from kvtide.core.protocol.rank import EvictionConfig, Outcome, Purge
from kvtide.errors import InputError
from kvtide.memory.arena import Arena
from kvtide.memory.disk import Disk
from kvtide.memory.moves import apply_moves
from kvtide_service.actors.host.arena_resizer import ArenaResizer
from kvtide_service.actors.host.connectors import ConnectorLink, Engines
from kvtide_service.actors.host.disk import DiskTier
from kvtide_service.actors.host.local_client import LOCAL_CLIENT, LocalClient
from kvtide_service.actors.host.peers import PageFetcher
from kvtide_service.actors.process import node_listener, run_or_die
from kvtide_service.logs import LogFormat, configure_logs
from kvtide_service.net.listeners import listen
from kvtide_service.net.stream import Endpoint, Link, accept
from kvtide_service.net.wire import Expel, HostHello

log = logging.getLogger(__name__)

T = TypeVar("T")


class HostPlan(NamedTuple):
    geometry: Geometry
    page_bytes: tuple[int, ...]
    ranks: int  # 0 for a tier that serves engines, which come and go
    packing: Packing
    for_ranks: Endpoint
    disk_path: Path | None = None
    disk_bytes: int = 0


class HostActor:
    """Ray gives a restarted actor the same arguments, so the `note` is safe here for a coordinator's successor."""

    def __init__(self, log_format: LogFormat, note: object) -> None:
        configure_logs(log_format)
        self._note = note
        self._endpoint: Endpoint | None = None

    def note(self) -> object:
        return self._note

    def ping(self) -> None:
        pass

    def start(self, plan: HostPlan, slabs: int) -> Endpoint:
        if self._endpoint is None:
            try:
                disk = Disk(plan.disk_path, plan.disk_bytes) if plan.disk_path else None
            except InputError as error:  # the folder was checked before the first start, so it has failed since
                log.error("the host tier goes on without its disk until that can be opened: %s", error)
                disk = Disk(plan.disk_path, plan.disk_bytes, later=True) if plan.disk_path else None
            for_coordinator, for_peers = node_listener(), node_listener()
            self._endpoint = for_coordinator[1]
            run_or_die("the host tier", HostServer(plan, slabs, disk).run(for_coordinator, for_peers))
        return self._endpoint


class HostServer:
    def __init__(self, plan: HostPlan, slabs: int, disk: Disk | None) -> None:
        self.tier = HostTier(time.time_ns(), plan.geometry, plan.page_bytes, plan.ranks or 1, plan.packing)
        self.arena, self._plan = Arena.create(*plan.geometry), plan
        self.key_state = disk.folder.key_state if disk else NO_KEY_STATE
        self.local_client = LocalClient(self.tier, self.arena, self._flush)
        self._disk = DiskTier(disk, self.local_client, self._spawn) if disk else None
        self.fetcher = PageFetcher(self.local_client, self._disk)
        relay, fetcher = Relay(self.tier, plan.page_bytes), self.fetcher if disk else None
        self._engines = None if plan.ranks else Engines(relay, fetcher, self._spawn, self._flush)
        self._ranks: dict[int, Link] = {}
        self._coordinator: Link | None = None
        self._told: HostState | None = None
        self._connections = count()
        self._outcomes: list[Outcome] = []
        self._recording: Awaitable[bool] | None = None  # the latest Memo, on the disk
        self._resizer = ArenaResizer(self.tier, self.arena, plan.ranks, self._ranks, self._flush)
        self._resizer.set_budget(slabs)

    async def run(self, for_coordinator: tuple[socket, Endpoint], for_peers: tuple[socket, Endpoint]) -> None:
        for_ranks, holder = self._plan.for_ranks, self._disk.disk.folder.name if self._disk else secrets.token_hex(8)
        peers = for_peers[1].address, for_peers[1].secret
        self._hello = HostHello(self.tier.incarnation, os.getpid(), holder, NO_KEY_STATE, peers)
        async with asyncio.TaskGroup() as self._tasks:
            self._spawn(accept(for_coordinator[0], for_coordinator[1].secret, self._serve_coordinator))
            self._spawn(accept(for_peers[0], for_peers[1].secret, self.fetcher.serve))
            self._spawn(accept(listen(for_ranks.address), for_ranks.secret, self._serve_rank, [self.arena.fd]))
            self._spawn(self._resizer.run())
            if self._disk:
                self._spawn(self._disk.watch(self._flush))

    def _spawn(self, work: Coroutine[None, None, T]) -> "asyncio.Task[T]":
        return self._tasks.create_task(work)

    async def _serve_coordinator(self, sock: socket) -> None:
        link = await Link.over(sock, self._from_coordinator)
        self._coordinator, self._told = link, None
        self.tier.pool.report_all_keys()
        on_disk = self._disk.disk.take_changes(all_over=True) if self._disk else []
        link.send([self._hello._replace(key_state=self.key_state), self._report()._replace(disk_changes=on_disk)])
        if self._engines:
            self._engines.relay.coordinator_changed()
            self._flush()
        await link.closed.wait()

    async def _serve_rank(self, sock: socket) -> None:
        """A rank says nothing before its grant, and hangs up only by exiting."""
        rank = next(self._connections)
        # It joins before anything is read, since a faulty connector may speak at once.
        link = ConnectorLink(partial(self._receive, rank)) if self._engines else Link(partial(self._receive, rank))
        await link.open(sock, partial(self._join, rank, link))
        await link.closed.wait()
        if self._engines and isinstance(link, ConnectorLink):
            self._engines.leave(rank)
            if link.rejected:
                self.tier.counters["rejected_connectors"] += 1
            self._flush()
            await link.hung_up.wait()
        del self._ranks[rank]
        self._resizer.left(rank)
        self.tier.leave(rank)
        self._flush()

    def _join(self, rank: int, link: Link) -> None:
        self._ranks[rank] = link
        self._resizer.joined()
        self.tier.join(rank)
        self._flush()

    def _from_coordinator(self, messages: list[SetSlabs | ToNode | Touch | EvictionConfig | Expel]) -> None:
        for message in messages:
            match message:
                case SetSlabs(slabs):
                    self._resizer.set_budget(slabs)
                case KeyState():
                    self.key_state = message
                    self._recording = self._spawn(self._disk.remember(message)) if self._disk else None
                    if self._engines:
                        self._engines.relay.remember(message)
                case Touch() | EvictionConfig() if self._engines:
                    self._engines.handle(LOCAL_CLIENT, message)
                case Expel() if link := self._ranks.get(message.engine):
                    link.reject(message.why)
                case Stage():
                    self._spawn(self._stage(message))
                case Purge():
                    self._spawn(self._purge(message, self._recording))
        self._flush()

    async def _stage(self, stage: Stage) -> None:
        await self.fetcher.stage(stage.keys, stage.label, Endpoint(*stage.peer) if stage.peer else None)
        self._outcomes.append(Outcome(stage.handle))
        self._flush()

    async def _purge(self, purge: Purge, recording: Awaitable[bool] | None) -> None:
        """The ranks pass it on too, each behind its own stores, and that is what frees the arena. Engines do not."""
        used_bytes = self.tier.pool.used_bytes
        if self._engines:
            self.tier.handle(LOCAL_CLIENT, purge)
        outcome = Outcome(purge.handle, host_bytes=max(0, used_bytes - self.tier.pool.used_bytes))
        disk_bytes = await self._disk.purge(purge) if self._disk else 0
        recorded = await recording if recording else not self._plan.disk_path
        self._outcomes.append(outcome._replace(disk_bytes=disk_bytes, recorded=recorded))
        self._flush()

    def _receive(self, rank: int, messages: list[Any]) -> None:
        for message in messages:
            if isinstance(message, Unpin):
                self._resizer.unpinned(rank, message)
                continue
            (self._engines or self.tier).handle(rank, message)
            if self._disk and isinstance(message, Purge):
                self._spawn(self._disk.purge(message))
            if self.tier.for_disk:
                self._flush()
        self._flush()

    def _flush(self) -> None:
        tier = self.tier
        apply_moves(self.arena.bytes, tier.pool.take_effects())
        if self._disk and tier.for_disk:
            keys, tier.for_disk = tier.for_disk, []
            self._disk.store(keys)
        by_rank: dict[int, list[object]] = defaultdict(list)
        for rank, message in tier.outbox:
            if rank == LOCAL_CLIENT:
                self.local_client.hear(message)
            else:
                by_rank[rank].append(message)
        tier.outbox.clear()
        to_engines, relayed = self._engines.relay.take() if self._engines else ([], [])
        for rank, answer in to_engines:
            by_rank[rank].append(answer)
        for rank, messages in by_rank.items():
            self._ranks[rank].send(messages)
        report = self._report()
        news = relayed or report.changes or report.disk_changes or report.outcomes or report.state != self._told
        if self._coordinator and news:
            self._told = report.state
            self._coordinator.send([*relayed, report])
        self._resizer.changed.set()

    def _report(self) -> HostReport:
        report, outcomes, self._outcomes = self.tier.report(), self._outcomes, []
        committed_bytes = self._resizer.backed_slabs * self.arena.slab_bytes
        state = report.state._replace(committed_bytes=committed_bytes, awaiting_ranks=self._resizer.awaited > 0)
        if self._engines:
            state = state._replace(cache_only_engines=len(self._engines.relay.cache_only))
        if self._disk:
            disk = self._disk.disk
            counters = {**self.tier.counters, **disk.counters}
            state = state._replace(disk=disk.usage(), counters=counters, disk_failure=self._disk.failure)
            report = report._replace(disk_changes=disk.take_changes())
        return report._replace(state=state, outcomes=outcomes)
