"""The host tier's process: it owns the arena, and grows and shrinks it within the budget."""

import asyncio
import logging
import os
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import count
from socket import socket

from kvtide.core.host import HostTier
from kvtide.core.messages import FromHost, ToHost
from kvtide.core.packing import Packing
from kvtide.core.slabs import Geometry
from kvtide.memory.arena import Arena
from kvtide.memory.budget import read_memory, room_to_grow
from kvtide.memory.moves import apply_moves
from kvtide_service.actors.process import coordinator_listener, run_or_die
from kvtide_service.link import Endpoint, Link, accept
from kvtide_service.listeners import listen
from kvtide_service.logs import LogFormat, configure_logs
from kvtide_service.wire import HostHello, SetSlabs, Unpin

log = logging.getLogger(__name__)

REGROW_S = 5.0  # after memory has run short, how long until the tier tries to grow again
SHRINK_BYTES = 256 << 20  # at a time, since moving pages down holds up the answers to the ranks
SHRINK_PAUSE_S = 0.05


class HostActor:
    def __init__(self, log_format: LogFormat) -> None:
        configure_logs(log_format)
        self._endpoint: Endpoint | None = None

    def start(
        self,
        geometry: Geometry,
        slabs: int,
        page_bytes: tuple[int, ...],
        ranks: int,
        packing: Packing,
        for_ranks: Endpoint,
    ) -> Endpoint:
        if self._endpoint is None:
            listener, self._endpoint = coordinator_listener()
            server = HostServer(HostTier(time.time_ns(), geometry, page_bytes, ranks, packing))
            server.tier.set_budget(slabs)
            run_or_die("the host tier", server.run(listener, self._endpoint.secret, for_ranks))
        return self._endpoint


class HostServer:
    def __init__(self, tier: HostTier) -> None:
        self.tier, self.arena = tier, Arena.create(*tier.geometry)
        self._ranks: dict[int, Link] = {}
        self._coordinator: Link | None = None
        self._connections = count()
        self._changed = asyncio.Event()
        self._backed_slabs = 0  # those with memory behind them: after a shrink, more than the ledger has
        self._unpin = Unpin(0, 0)  # the latest
        self._pinning: set[int] = set()  # the ranks that have not answered it
        self._short = asyncio.Event()  # of memory

    async def run(self, listener: socket, secret: bytes, for_ranks: Endpoint) -> None:
        await asyncio.gather(
            accept(listener, secret, self._serve_coordinator),
            accept(listen(for_ranks.address), for_ranks.secret, self._serve_rank, [self.arena.fd]),
            self._resize(),
            self._regrow(),
        )

    async def _serve_coordinator(self, sock: socket) -> None:
        link = self._coordinator = await Link.over(sock, self._from_coordinator)
        link.send([HostHello(self.tier.incarnation, os.getpid())])
        self.tier.ledger.repeat_changes()
        self._flush()
        await link.closed.wait()

    async def _serve_rank(self, sock: socket) -> None:
        """A rank says nothing before its grant, and hangs up only by exiting."""
        rank = next(self._connections)
        link = self._ranks[rank] = await Link.over(sock, partial(self._receive, rank))
        self.tier.join(rank)
        self._flush()
        await link.closed.wait()
        del self._ranks[rank]
        self._pinning.discard(rank)
        self.tier.leave(rank)
        self._flush()

    def _from_coordinator(self, messages: list[SetSlabs]) -> None:
        self.tier.set_budget(messages[-1].slabs)
        self._flush()

    def _receive(self, rank: int, messages: list[ToHost | Unpin]) -> None:
        for message in messages:
            if not isinstance(message, Unpin):
                self.tier.handle(rank, message)
            elif message == self._unpin:
                self._pinning.discard(rank)
        self._flush()

    def _flush(self) -> None:
        apply_moves(self.arena.bytes, self.tier.ledger.take_effects())
        by_rank: dict[int, list[FromHost]] = defaultdict(list)
        for rank, message in self.tier.outbox:
            by_rank[rank].append(message)
        self.tier.outbox.clear()
        for rank, messages in by_rank.items():
            self._ranks[rank].send(messages)
        report = self.tier.report()
        if self._coordinator:
            state = report.state._replace(committed_bytes=self._backed_slabs * self.arena.slab_bytes)
            self._coordinator.send([report._replace(state=state)])
        self._changed.set()

    async def _resize(self) -> None:
        """One task does all of it, so that no slab is committed while it is being released."""
        tier = self.tier
        while True:
            if (slabs := tier.ledger.slabs.count) < self._backed_slabs and not self._pinning:
                await asyncio.to_thread(self.arena.release, slabs)
                self._backed_slabs = slabs
            elif slabs > tier.budget_slabs:
                await self._shrink(slabs)
            elif slabs < tier.wanted_slabs():
                await self._grow(slabs)
            else:
                self._changed.clear()
                await self._changed.wait()
                continue
            self._flush()

    async def _shrink(self, slabs: int) -> None:
        """A device keeps pinned pages even once they are released, so every rank must first answer or exit."""
        self.tier.shrink(max(1, SHRINK_BYTES // self.arena.slab_bytes))
        self._flush()
        if (left := self.tier.ledger.slabs.count) < slabs:
            self._unpin, self._pinning = Unpin(self._unpin.serial + 1, left), set(self._ranks)
            for link in self._ranks.values():
                link.send([self._unpin])
        await asyncio.sleep(SHRINK_PAUSE_S)

    async def _grow(self, slab: int) -> None:
        if await asyncio.to_thread(self._commit, slab):
            self._backed_slabs = max(self._backed_slabs, slab + 1)
            self.tier.committed(slab + 1)
        else:
            size = f"{self.tier.ledger.total_bytes:,}"
            log.warning("memory is short, so the host tier stays at %s bytes for now", size)
            self.tier.limit(slab)
            self._short.set()

    async def _regrow(self) -> None:
        while await self._short.wait():
            while not self._slabs_that_fit():
                await asyncio.sleep(REGROW_S)
            await asyncio.sleep(REGROW_S)
            self._short.clear()
            self.tier.limit(self.tier.budget_slabs)
            self._flush()

    def _slabs_that_fit(self) -> int:
        return room_to_grow(read_memory()) // self.arena.slab_bytes

    def _commit(self, slab: int) -> bool:
        with suppress(OSError):
            if self._slabs_that_fit():
                self.arena.commit(slab)
                return True
        return False
