"""The memory behind a `KVCache`: a pool and a host tier, and finding room in them."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import NO_INTS, Ints, nonzero, spans
from kvtide.core.pages.pool import Shortfall, Usage
from kvtide.core.protocol.host import ReleaseSuspended
from kvtide.core.protocol.request import Request
from kvtide.core.rank.block_tables import Sequence
from kvtide.core.rank.cache_manager import CacheManager
from kvtide.engines.runner import CacheDriver
from kvtide.errors import KVLostError
from kvtide.library.local import LocalHost
from kvtide.memory.pool import Pool
from kvtide.ops.effects import apply_effect
from kvtide.ops.paged import PagedKV, Scales
from kvtide.ops.rope import Rope

Result = TypeVar("Result")

EDITED_KV_LOST = (
    "some of this edited sequence's KV was dropped, and running its tokens again would give other KV. "
    "Close it, or resume it with recompute_edited=True. More host_bytes would have kept it."
)


class TierUsage(NamedTuple):
    device: Usage
    host: Usage


class Tiers:
    """A cache manager with a real pool and host tier. Its methods block until their copies have ended."""

    def __init__(
        self, config: RankConfig, device: torch.device | str, host_bytes: int, scales: Scales | None, rope: Rope | None
    ) -> None:
        self.cache = CacheManager(config, 1)
        self.kv = PagedKV(Pool(config.layout, config.geometry.size_bytes, device), scales, rope)
        driver = CacheDriver(self.cache, lambda effect: apply_effect(self.kv, effect))
        self.host = LocalHost(driver, self.kv.pool, host_bytes)

    def usage(self) -> TierUsage:
        return TierUsage(self.cache.pool.usage(), self.host.tier.state().host)

    def flush(self) -> None:
        """Carry out what the cache manager has decided. Copies to the host tier go on in the background."""
        self.host.plan()

    def with_room(self, attempt: Callable[[bool], Result | Shortfall]) -> Result | Shortfall:
        """Call `attempt(evict)`, and make room until it succeeds. Nothing is evicted for what cannot fit."""
        offloader = self.cache.offloader
        while isinstance(result := attempt(offloader.evicts), Shortfall):
            if shortfall := self._shortfall(result.needed_bytes):
                return shortfall
            offloader.make_room(result.needed_bytes, result.needed_bytes)
            self.host.drain()
        self.flush()
        return result

    def onboard(self, request: Request, *, whole: bool = False) -> tuple[Sequence, int] | Shortfall:
        """Give a new or suspended request a row and its cached KV. Returns the sequence and the host tier's tokens.

        With `whole`, it stays suspended unless all of its KV comes back, and this raises.
        """
        cache = self.cache
        onboarding = cache.look_up(request, 0)
        found = onboarding.search()
        prefix = onboarding.prefix
        if onboarding.tokens < prefix.tokens and prefix.find(self.host.tier.pool).any():  # a miss sends no message
            onboarding.expected_tokens = prefix.tokens
            found = onboarding.search()
        if not found:
            self.host.wait(onboarding.search)
        live = cache.tables.footprint.live(onboarding.tokens)
        needed_bytes = int(live.sum(axis=1) @ cache.tables.footprint.sizes)
        shortfall = self._shortfall(needed_bytes, onboarding.device_pages()[live])
        lost = whole and onboarding.tokens < request.computed
        if lost or shortfall:
            onboarding.close()
            self.flush()
            if shortfall and not lost:
                return shortfall
            raise KVLostError(EDITED_KV_LOST)
        suspended = cache.offloader.suspended.get(request.handle)
        sequence = cache.open(request, onboarding, len(request.tokens))
        while (loaded := cache.load(sequence, onboarding)) is None:
            if copy := onboarding.copying:
                self.host.wait(lambda: copy.ok is not None)
            else:
                cache.offloader.make_room(onboarding.missing_bytes, onboarding.missing_bytes)
                self.host.drain()
        if not loaded and whole and suspended:
            cache.offloader.suspend_without_pages(sequence, suspended.ticket, suspended.private_keys)
            self.flush()
            raise KVLostError(EDITED_KV_LOST)
        if not loaded:  # the copy has failed, so the sequence starts without KV
            cache.tables.close(sequence)
            sequence = cache.tables.open(request, len(request.tokens))
        if suspended:
            cache.host_client.send(ReleaseSuspended(suspended.handle, suspended.private_keys))
            del sequence.keys[cache.tables.computed[sequence.row] // cache.tables.footprint.block_size :]
        self.flush()
        return sequence, onboarding.host_tokens if loaded else 0

    def compact(self) -> int:
        self.host.drain()
        slabs = self.cache.pool.pack()
        self.flush()
        return slabs * self.cache.pool.slabs.slab_bytes

    def shrink(self, pool_bytes: int | None, host_bytes: int | None) -> None:
        page_pool = self.cache.pool
        pool = self.kv.pool
        if pool_bytes is not None:
            surplus = page_pool.total_bytes - max(pool_bytes, page_pool.bytes_of(self._running_pages()))
            slabs = max(0, surplus // page_pool.slabs.slab_bytes)
            # Through the offloader, so that what has to leave goes to the host tier.
            wanted = slabs * page_pool.slabs.slab_bytes
            self.with_room(lambda evict: Shortfall(wanted, 0) if wanted > page_pool.room_bytes(evict=evict) else None)
            self.host.drain()
            page_pool.shrink(max(1, page_pool.slabs.count - slabs))
        self.host.drain()
        self.host.detach()
        try:
            if host_bytes is not None:
                self.host.shrink(host_bytes)
            if (size_bytes := page_pool.slabs.count * page_pool.slabs.slab_bytes) < len(pool.bytes):
                # By way of host memory, because a device that needs a smaller pool has no room for a second one.
                scales = self.kv.scales
                rope = self.kv.rope
                pool.bytes = pool.bytes[:size_bytes].to("cpu", copy=True)
                del self.kv
                pool.bytes = pool.bytes.to(pool.device)
                self.kv = PagedKV(pool, scales, rope)
        finally:
            self.host.attach(pool)
        self.flush()

    def close(self) -> None:
        self.host.close()
        del self.kv

    def _shortfall(self, needed_bytes: int, reused: Ints = NO_INTS) -> Shortfall | None:
        """Return a shortfall if these bytes, which include the `reused` pages, exceed what running sequences leave."""
        page_pool = self.cache.pool
        tables = self.cache.tables
        if needed_bytes <= page_pool.room_bytes(evict=True):
            return None
        if needed_bytes <= page_pool.total_bytes - tables.allocated.sum() * tables.footprint.layout.block_bytes:
            return None  # it fits even if the running sequences share no page
        running = self._running_pages()
        needed_bytes -= page_pool.bytes_of(np.intersect1d(reused, running))
        available_bytes = page_pool.total_bytes - page_pool.bytes_of(running)
        return Shortfall(needed_bytes, available_bytes) if needed_bytes > available_bytes else None

    def _running_pages(self) -> Ints:
        blocks = self.cache.tables.allocated
        used = np.zeros(len(self.cache.pool.sizes), np.bool_)
        used[self.cache.tables.tables[:, np.arange(len(blocks)).repeat(blocks), spans(0 * blocks, blocks)]] = True
        return nonzero(np.flatnonzero(used))
