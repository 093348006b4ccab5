"""What a rank does to its cache on request: Prefetch, Offload and Purge. None of it holds up a sequence."""

from collections import Counter, deque
from collections.abc import Generator

import numpy as np

from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import NO_INTS, Flags, Ints
from kvtide.core.pages.eviction import DEPTH_BITS, EvictionBonus
from kvtide.core.pages.pool import ABSENT, Shortfall
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import CacheOp, Declined, Event, Offload, Outcome, Prefetch, Purge
from kvtide.core.protocol.request import WaitReason
from kvtide.core.rank.active import ActiveSequences
from kvtide.core.rank.admit import Admitter
from kvtide.core.rank.block_tables import BlockTables
from kvtide.core.rank.host_client import HostClient, PendingOp
from kvtide.core.rank.offload import Offloader

Work = Generator[None, None, Outcome]  # it yields whenever it waits for the host tier or the mover


class CacheOps:
    """One at a time, in order. While one waits it holds only pages that are being copied."""

    def __init__(
        self,
        config: RankConfig,
        sequences: BlockTables,
        active: ActiveSequences,
        offloader: Offloader,
        admitter: Admitter,
        host_client: HostClient,
        events: list[Event],
    ) -> None:
        self.open: deque[tuple[CacheOp, Work]] = deque()
        self._config, self._sequences, self._active, self._offloader = config, sequences, active, offloader
        self._admitter, self._host_client, self._events = admitter, host_client, events
        self._pool, self._footprint = sequences.pool, config.footprint

    def add(self, cache_op: CacheOp) -> None:
        match cache_op:
            case Prefetch():
                work = self._prefetch(cache_op)
            case Offload():
                work = self._offload(cache_op)
            case Purge():  # at once, since the offers that follow it are of the new epoch
                work = self._purged(cache_op, self._purge(cache_op), self._host_client.purge(cache_op))
        self.open.append((cache_op, work))

    def run(self) -> None:
        while self.open:
            try:
                next(self.open[0][1])
                return
            except StopIteration as end:
                self._events.append(end.value)
                self.open.popleft()

    def _purge(self, purge: Purge) -> int:
        for request in [candidate.offer.request for candidate in self._admitter.pending]:
            if purge.covers(request.label):
                self._admitter.withdraw(request.handle)
                self._events.append(Declined(request.handle, WaitReason("paused")))  # which is offered again at once
        return self._sequences.purge(purge.mask, purge.bits)

    def _purged(self, purge: Purge, device_bytes: int, op: PendingOp) -> Work:
        while op.answer is None:
            yield
        self._host_client.drop(op)
        return Outcome(purge.handle, device_bytes, int(op.answer.sizes.sum()))

    def _offload(self, offload: Offload) -> Work:
        pool, results = self._pool, list[bool]()

        def then(ok: bool) -> None:
            results.append(ok)
            if not ok:
                pool.hold(pages)  # or a move would evict them as it ends

        pages = self._offloader.write_out(offload.keys, "copy" if offload.copy else "move", then)
        if not (size_bytes := pool.bytes_of(pages)):
            return Outcome(offload.handle)
        while not results:
            yield
        if not results[0]:
            pool.release(pages)
        return Outcome(offload.handle, size_bytes * results[0])

    def _prefetch(self, prefetch: Prefetch) -> Work:
        pool, prefix, moved_bytes = self._pool, Prefix.whole(prefetch.keys, self._footprint), 0
        asked = prefix.find(pool) == ABSENT
        if self._host_client.grant_bytes and asked.any():
            op = self._host_client.look_up(prefix.select(asked))
            while op.answer is None:
                yield
            offsets = np.full(asked.shape, -1)  # [groups, blocks] of the slots that the host tier has
            blocks, groups = (axis[op.answer.indices] for axis in np.nonzero(asked.T))
            offsets[groups, blocks] = op.answer.offsets
            yield from self._make_room(prefix, offsets >= 0)
            if not any(isinstance(later, Purge) and later.covers(prefetch.label) for later, _ in self.open):
                moved_bytes = yield from self._load(prefix, op, offsets, prefetch.label)
            self._host_client.drop(op)
        pages = self._hold(prefix)
        pool.release(pages[pages != ABSENT])
        return Outcome(prefetch.handle, moved_bytes, tokens=prefix.longest_hit(pages != ABSENT, self._footprint))

    def _make_room(self, prefix: Prefix, on_host: Flags) -> Generator[None, None, None]:
        """Write out as many of the coldest pages as the prefix needs the room of."""
        pool, ended = self._pool, list[bool]()
        pages = self._hold(prefix)
        needed = int(self._holes(prefix, pages != ABSENT, on_host).sum(axis=1) @ self._footprint.sizes)
        short = min(needed - self._room_bytes(pool.bytes_of(pages.ravel())), self._host_client.grant_bytes)
        cold = pool.hold_coldest(short) if needed else NO_INTS
        pool.release(pages[pages != ABSENT])
        if len(cold):
            self._host_client.offload(cold, None, ended.append)
            pool.release(cold)
            while not ended:
                yield

    def _load(self, prefix: Prefix, op: PendingOp, offsets: Ints, label: int) -> Generator[None, None, int]:
        """Onboard as long a prefix as there is room for. Returns the bytes that arrived."""
        pool, sizes, results = self._pool, self._footprint.sizes, list[bool]()
        on_device, on_host = prefix.find(pool) != ABSENT, offsets >= 0
        holes = self._holes(prefix, on_device, on_host)
        fitting = (sizes @ holes).cumsum() <= self._room_bytes()
        groups, blocks = np.nonzero(self._holes(prefix, on_device, holes & fitting))
        claimed, pages = pool.claim(Counter(sizes[groups].tolist()), evict=False), np.zeros_like(groups)
        if isinstance(claimed, Shortfall) or not claimed:
            return 0
        for size, some in claimed.items():
            pages[sizes[groups] == size] = some
        pool.set_labels(pages, label)
        keys = [prefix.keys[group][block] for group, block in zip(groups.tolist(), blocks.tolist(), strict=True)]

        def then(ok: bool) -> None:
            results.append(ok)
            if ok:
                pool.publish(keys, pages)

        self._host_client.onboard(op, groups, pages, offsets[groups, blocks], then)
        pool.release(pages)
        while not results:
            yield
        return int(sizes[groups].sum()) * results[0]

    def _holes(self, prefix: Prefix, on_device: Flags, on_host: Flags) -> Flags:
        """[groups, blocks] the pages that the longest hit would take from the host tier."""
        live = self._footprint.live(prefix.longest_hit(on_device | on_host, self._footprint))
        holes: Flags = np.pad(live, ((0, 0), (0, on_host.shape[1] - live.shape[1]))) & ~on_device
        return holes

    def _hold(self, prefix: Prefix) -> Ints:
        """[groups, blocks] Hold the prefix's pages on the device, and keep them as long as any that it has."""
        pages = prefix.find(self._pool)
        self._pool.hold(pages[pages != ABSENT])
        latest = max(self._sequences.clock + 1, self._pool.max_evict_order >> DEPTH_BITS)
        self._pool.raise_evict_order(pages, EvictionBonus().evict_order(latest, 0, pages.shape[1], 0))
        return pages

    def _room_bytes(self, own_bytes: int = 0) -> int:
        """Free, and owed to no sequence or lease. The errand itself is holding up to `own_bytes`."""
        suspended = np.concatenate([NO_INTS, *(one.pages[one.resident] for one in self._offloader.suspended.values())])
        reserved = self._active.demand_bytes(self._config.headroom_tokens) + sum(self._admitter.leases.values())
        filled = self._pool.usage().held - own_bytes - self._pool.bytes_of(suspended)
        return self._pool.free_bytes - max(0, reserved - max(0, filled))
