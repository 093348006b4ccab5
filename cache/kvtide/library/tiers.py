"""The memory behind a `KVCache`: a pool and a host tier, and finding room in them."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from kvtide.core.config import RankConfig
from kvtide.core.pages.arrays import NO_INTS, Ints, nonzero, spans
from kvtide.core.pages.pool import Shortfall, Usage
from kvtide.core.protocol.request import Request
from kvtide.core.rank import edits
from kvtide.core.rank.block_tables import Sequence
from kvtide.core.rank.onboard import Onboarding
from kvtide.core.rank.scheduler import Rank
from kvtide.engines.runner import Runner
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
    """A rank that is offered no requests. It schedules nothing, and goes on writing cold pages out as any rank does."""

    def __init__(
        self, config: RankConfig, device: torch.device | str, host_bytes: int, scales: Scales | None, rope: Rope | None
    ) -> None:
        self.rank = Rank(config, 1)
        self.kv = PagedKV(Pool(config.layout, config.geometry.size_bytes, device), scales, rope)
        runner = Runner(self.rank, lambda effect: apply_effect(self.kv, effect), None)
        self.host = LocalHost(runner, self.kv.pool, host_bytes)

    def usage(self) -> TierUsage:
        return TierUsage(self.rank.pool.usage(), self.host.tier.state().host)

    def settle(self) -> None:
        """Carry out what the core has decided. Copies to the host tier go on in the background."""
        self.host.plan()
        # No coordinator collects these.
        self.rank.pool.take_changes()
        self.host.tier.pool.take_changes()
        self.rank.offloader.touched.clear()

    def claim(self, attempt: Callable[[bool], Result | Shortfall]) -> Result | Shortfall:
        """`attempt(evict)`, after making room for it if need be. No room is made for what cannot fit."""
        offloader = self.rank.offloader
        while isinstance(result := attempt(offloader.evicts), Shortfall):
            if shortfall := self._shortfall(result.needed_bytes):
                return shortfall
            offloader.make_room(result.needed_bytes, result.needed_bytes)
            self.host.drain()
        self.settle()
        return result

    def onboard(self, request: Request, *, whole: bool = False) -> tuple[Sequence, int] | Shortfall:
        """Give a new or suspended sequence a row, and what the tiers have of its KV. Also returns the host's tokens.

        With `whole`, it stays suspended unless all of its KV comes back, and this raises.
        """
        book, offloader = self.rank.sequences, self.rank.offloader
        onboarding = Onboarding(request, len(request.tokens), book, self.rank.host_client)
        if not onboarding.search():
            self.host.wait(onboarding.search)
        if whole and onboarding.tokens < request.computed:
            onboarding.abandon()
            self.settle()
            raise KVLostError(EDITED_KV_LOST)
        live = book.footprint.live(onboarding.tokens)
        if shortfall := self._shortfall(int(live.sum(axis=1) @ book.footprint.sizes), onboarding.device_pages()[live]):
            onboarding.abandon()
            self.settle()
            return shortfall
        sequence = book.open(request, len(request.tokens))
        onboarding.attach(sequence)
        suspended = offloader.release_suspended(request.handle)

        def load(evict: bool) -> Shortfall | None:
            onboarding.load(evict=evict)
            return Shortfall(onboarding.missing_bytes, 0) if onboarding.missing_bytes else None

        if onboarding.missing_bytes:
            self.claim(load)
            self.host.wait(lambda: onboarding.state != "copying")
        host_tokens = onboarding.host_tokens
        if onboarding.state == "failed":  # which costs a recompute
            book.close(sequence)
            if whole and suspended:
                offloader.remember(suspended.handle, suspended.ticket, NO_INTS, NO_INTS > 0, suspended.private_keys)
                self.settle()
                raise KVLostError(EDITED_KV_LOST)
            sequence, host_tokens = book.open(request, len(request.tokens)), 0
        else:
            edits.reuse_part_of_block(book, sequence, evict=offloader.evicts)
        if suspended:
            offloader.forget(suspended.handle, suspended.private_keys)
            del sequence.keys[book.computed[sequence.row] // book.footprint.block_size :]
        self.settle()
        return sequence, host_tokens

    def compact(self) -> int:
        self.host.drain()
        slabs = self.rank.pool.pack()
        self.settle()
        return slabs * self.rank.pool.slabs.slab_bytes

    def shrink(self, pool_bytes: int | None, host_bytes: int | None) -> None:
        page_pool, pool = self.rank.pool, self.kv.pool
        if pool_bytes is not None:
            surplus = page_pool.total_bytes - max(pool_bytes, page_pool.bytes_of(self._running_pages()))
            slabs = max(0, surplus // page_pool.slabs.slab_bytes)
            # Through the offloader, so that what has to leave goes to the host tier.
            wanted = slabs * page_pool.slabs.slab_bytes
            self.claim(lambda evict: Shortfall(wanted, 0) if wanted > page_pool.room_bytes(evict=evict) else None)
            self.host.drain()
            page_pool.shrink(max(1, page_pool.slabs.count - slabs))
        self.host.drain()
        self.host.detach()
        try:
            if host_bytes is not None:
                self.host.shrink(host_bytes)
            if (size_bytes := page_pool.slabs.count * page_pool.slabs.slab_bytes) < len(pool.bytes):
                # By way of host memory, because a device that needs a smaller pool has no room for a second one.
                scales, rope, pool.bytes = self.kv.scales, self.kv.rope, pool.bytes[:size_bytes].to("cpu", copy=True)
                del self.kv
                pool.bytes = pool.bytes.to(pool.device)
                self.kv = PagedKV(pool, scales, rope)
        finally:
            self.host.attach(pool)
        self.settle()

    def close(self) -> None:
        self.host.close()
        del self.kv

    def _shortfall(self, needed_bytes: int, reused: Ints = NO_INTS) -> Shortfall | None:
        """Whether these bytes, which include the `reused` pages, are more than the running sequences leave."""
        page_pool, book = self.rank.pool, self.rank.sequences
        if needed_bytes <= page_pool.room_bytes(evict=True):
            return None
        if needed_bytes <= page_pool.total_bytes - book.allocated.sum() * book.footprint.layout.block_bytes:
            return None  # even if they share nothing, so their pages need not be listed
        running = self._running_pages()
        needed_bytes -= page_pool.bytes_of(np.intersect1d(reused, running))
        available_bytes = page_pool.total_bytes - page_pool.bytes_of(running)
        return Shortfall(needed_bytes, available_bytes) if needed_bytes > available_bytes else None

    def _running_pages(self) -> Ints:
        tables, blocks = self.rank.sequences.tables, self.rank.sequences.allocated
        used = np.zeros(len(self.rank.pool.sizes), np.bool_)
        used[tables[:, np.arange(len(blocks)).repeat(blocks), spans(0 * blocks, blocks)]] = True
        return nonzero(np.flatnonzero(used))
