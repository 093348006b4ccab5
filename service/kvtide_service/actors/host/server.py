"""The host tier's process: its sockets, its threads, the arena and the disk."""

import asyncio
import logging
import os
import secrets
import time
from functools import partial
from itertools import count
from pathlib import Path
from socket import socket
from typing import Any, NamedTuple

from kvtide.core.host.interfaces import Store
from kvtide.core.host.tasks import Job, JobLate, Timer
from kvtide.core.host.tier import DRIVER, HostConfig, HostTier, PeerCalled, Rejected, Tick
from kvtide.core.packing import Packing
from kvtide.core.pages.slabs import Geometry
from kvtide.core.protocol.connector import Expel, Refused
from kvtide.core.protocol.host import COORDINATOR, NO_KEY_STATE, SetSlabs
from kvtide.errors import InputError
from kvtide.memory.arena import Arena
from kvtide.memory.disk import Disk
from kvtide.memory.host_driver import HostDriver, JobThreads
from kvtide.memory.moves import apply_moves
from kvtide.memory.store.bucket import ObjectStore
from kvtide.memory.store.pages import StorePages
from kvtide_service.actors.host.connectors import ConnectorLink, accept_connectors, listen_for_engines
from kvtide_service.actors.host.peers import Peers, Transport
from kvtide_service.actors.process import node_address, node_listener, run_or_die
from kvtide_service.logs import LogFormat, configure_logs
from kvtide_service.net.compatibility import Greeting
from kvtide_service.net.listeners import listen
from kvtide_service.net.stream import Endpoint, Link, accept
from kvtide_service.net.wire import HostHello

log = logging.getLogger(__name__)

TICK_S = 1.0


class HostPlan(NamedTuple):
    geometry: Geometry
    page_bytes: tuple[int, ...]
    ranks: int  # 0 for a tier that serves connectors, which come and go
    packing: Packing
    for_ranks: Endpoint
    disk_path: Path | None = None
    disk_bytes: int = 0
    peer_transport: Transport = "tcp"
    socket_group: str | None = None  # whose members may open a socket file
    store_url: str | None = None
    store_ttl_s: float = 0

    def listen_for_clients(self) -> socket:
        if self.ranks:
            return listen(self.for_ranks.address)
        return listen_for_engines(str(self.for_ranks.address).removeprefix("\0"), self.socket_group)


class HostActor:
    """The host tier's Ray actor. It keeps a `note` for the next coordinator, which survives the actor's restarts."""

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
            for_clients = plan.listen_for_clients()  # first, since it fails if the node has another host tier
            try:
                disk = Disk(plan.disk_path, plan.disk_bytes) if plan.disk_path else None
            except InputError as error:  # the folder was checked before the first start, so it has failed since
                log.error("the host tier goes on without its disk until that can be opened: %s", error)
                disk = Disk(plan.disk_path, plan.disk_bytes, later=True) if plan.disk_path else None
            store = StorePages(ObjectStore(plan.store_url), plan.store_ttl_s) if plan.store_url else None
            for_coordinator, for_peers = node_listener(), node_listener()
            self._endpoint = for_coordinator[1]
            server = HostServer(plan, slabs, disk, node_address(), store)
            run_or_die("the host tier", server.run(for_coordinator, for_peers, for_clients))
        return self._endpoint


class HostServer:
    def __init__(
        self, plan: HostPlan, slabs: int, disk: Disk | None, host: str = "127.0.0.1", store: Store | None = None
    ) -> None:
        self.arena = Arena.create(*plan.geometry)
        self._peers = Peers(plan.peer_transport, self.arena, host)
        self.memory = self._peers.agent or self.arena
        config = HostConfig(plan.geometry, plan.page_bytes, plan.ranks, plan.packing)
        lower_tiers = [disk] if disk else []
        key_state = disk.folder.key_state if disk else NO_KEY_STATE
        self.tier = HostTier(time.time_ns(), config, self.memory, lower_tiers, key_state, self._peers.dial, store)
        self.driver = HostDriver(self.tier, partial(apply_moves, self.arena.bytes), self._start)
        self._plan = plan
        self._first_budget = SetSlabs(slabs)
        self._holder = disk.folder.name if disk else secrets.token_hex(8)
        self._threads = JobThreads()
        self._links: dict[int, Link] = {}
        self._client_ids = count()

    async def run(
        self,
        for_coordinator: tuple[socket, Endpoint],
        for_peers: tuple[socket, Endpoint],
        for_clients: socket | None = None,
    ) -> None:
        for_clients = for_clients or self._plan.listen_for_clients()
        address, secret = for_peers[0].getsockname()[:2], for_peers[1].secret
        for_nixl = listen((address[0], 0)) if self._peers.agent else None
        self.peer_address = address, secret, for_nixl.getsockname()[1] if for_nixl else 0
        async with asyncio.TaskGroup() as self._tasks:
            self.driver.receive(COORDINATOR, [self._first_budget])
            spawn = self._tasks.create_task
            spawn(accept(for_coordinator[0], for_coordinator[1].secret, self._serve_coordinator))
            spawn(accept(for_peers[0], secret, self._serve_peer))
            if for_nixl:
                spawn(accept(for_nixl, secret, partial(self._serve_peer, by_nixl=True)))
            if self._plan.ranks:
                spawn(accept(for_clients, self._plan.for_ranks.secret, self._serve_client, [self.arena.fd]))
            else:
                spawn(accept_connectors(for_clients, self._serve_client, self._refused, [self.arena.fd]))
            while True:
                self.driver.receive(DRIVER, [Tick()])
                await asyncio.sleep(TICK_S)

    async def _serve_coordinator(self, sock: socket) -> None:
        link = await Link.over(sock, self._from_coordinator)
        hello = HostHello(self.tier.incarnation, os.getpid(), self._holder, self.tier.key_state, self.peer_address)
        link.send([hello])
        self.driver.connect(COORDINATOR, link.send)
        await link.closed.wait()

    def _from_coordinator(self, messages: list[object]) -> None:
        self.driver.receive(COORDINATOR, [message for message in messages if not isinstance(message, Expel)])
        for message in messages:
            if isinstance(message, Expel) and (link := self._links.get(message.engine)):
                link.reject(message.why)

    def _refused(self, why: str) -> None:
        if why not in self.tier.state().refused:
            log.error("%s", why)
        self.driver.receive(DRIVER, [Refused(why)])

    async def _serve_client(self, sock: socket, greeting: Greeting | None = None) -> None:
        """Serve a rank, or with a greeting a connector."""
        client = next(self._client_ids)
        receive = partial(self.driver.receive, client)
        link = self._links[client] = ConnectorLink(receive, greeting) if greeting else Link(receive)
        # It is connected before anything is read, since a faulty connector may not wait for its Grant.
        await link.open(sock, partial(self.driver.connect, client, link.send))
        await link.closed.wait()
        if isinstance(link, ConnectorLink) and link.rejected:
            receive([Rejected()])
            await link.hung_up.wait()
        del self._links[client]
        self.driver.disconnect(client)

    async def _serve_peer(self, sock: socket, *, by_nixl: bool = False) -> None:
        self.driver.receive(DRIVER, [PeerCalled(self._peers.accept(sock, by_nixl=by_nixl))])

    def _start(self, job: Job[Any]) -> None:
        if isinstance(job, Timer):
            done: asyncio.Future[Any] = self._tasks.create_task(asyncio.sleep(job.delay_s, job.run()))
        else:
            done = asyncio.wrap_future(self._threads.submit(job))
        self._tasks.create_task(self._report(job, done))

    async def _report(self, job: Job[Any], done: asyncio.Future[Any]) -> None:
        await asyncio.wait([done], timeout=job.timeout_s)
        if not done.done():
            self.driver.receive(DRIVER, [JobLate(job)])
        self.driver.receive(DRIVER, [await done])
