"""The host tier's process: it owns the arena, and grows it within the budget."""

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
from kvtide.core.slabs import Geometry
from kvtide.memory.arena import Arena
from kvtide.memory.budget import read_memory, room_to_grow
from kvtide.memory.moves import apply_moves
from kvtide_service.actors.process import coordinator_listener, run_or_die
from kvtide_service.link import Endpoint, Link, accept, listen
from kvtide_service.wire import HostHello

log = logging.getLogger(__name__)

REGROW_S = 5.0  # after memory has run short, how long until the tier tries to grow again


class HostActor:
    def __init__(self) -> None:
        self._endpoint: Endpoint | None = None

    def start(self, geometry: Geometry, page_bytes: tuple[int, ...], ranks: int, for_ranks: Endpoint) -> Endpoint:
        if self._endpoint is None:
            listener, self._endpoint = coordinator_listener()
            server = HostServer(HostTier(time.time_ns(), geometry, page_bytes, ranks))
            run_or_die("the host tier", server.run(listener, self._endpoint.secret, for_ranks))
        return self._endpoint


class HostServer:
    def __init__(self, tier: HostTier) -> None:
        self.tier, self.arena = tier, Arena.create(*tier.geometry)
        self._ranks: dict[int, Link] = {}
        self._coordinator: Link | None = None
        self._connections = count()
        self._changed = asyncio.Event()

    async def run(self, listener: socket, secret: bytes, for_ranks: Endpoint) -> None:
        await asyncio.gather(
            accept(listener, secret, self._serve_coordinator),
            accept(listen(for_ranks.address), for_ranks.secret, self._serve_rank, [self.arena.fd]),
            self._grow(),
        )

    async def _serve_coordinator(self, sock: socket) -> None:
        link = self._coordinator = await Link.over(sock, lambda messages: None)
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
        self.tier.leave(rank)
        self._flush()

    def _receive(self, rank: int, messages: list[ToHost]) -> None:
        for message in messages:
            self.tier.handle(rank, message)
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
            self._coordinator.send([report])
        self._changed.set()

    async def _grow(self) -> None:
        tier = self.tier
        while True:
            if (slab := tier.ledger.slabs.count) >= tier.wanted_slabs():
                self._changed.clear()
                await self._changed.wait()
            elif await asyncio.to_thread(self._commit, slab):
                tier.committed(slab + 1)
                self._flush()
            else:
                log.warning(
                    "memory is short, so the host tier stays at %s bytes for now", f"{tier.ledger.total_bytes:,}"
                )
                tier.limit(slab)
                self._flush()
                while not self._slabs_that_fit():
                    await asyncio.sleep(REGROW_S)
                await asyncio.sleep(REGROW_S)
                tier.limit(tier.geometry.slabs)
                self._flush()

    def _slabs_that_fit(self) -> int:
        return room_to_grow(read_memory()) // self.arena.slab_bytes

    def _commit(self, slab: int) -> bool:
        with suppress(OSError):
            if self._slabs_that_fit():
                self.arena.commit(slab)
                return True
        return False
