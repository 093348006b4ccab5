"""Prefetch, Offload and Purge on a rank. None of them delays a sequence."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvtide.core.pages.arrays import NO_INTS, Ints, nonzero
from kvtide.core.pages.eviction import DEPTH_BITS, EvictionBonus
from kvtide.core.pages.pool import ABSENT, Shortfall
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import CacheOp, Offload, Outcome, Prefetch, Purge
from kvtide.core.rank.cache_manager import CacheManager
from kvtide.core.rank.host_client import PendingOp, StoreMode
from kvtide.core.rank.onboard import Onboarding


@dataclass
class QueuedOp:
    message: CacheOp
    host_op: PendingOp | None = None  # the purge or the offload that it waits for
    freed_bytes: int = 0  # on the device, by a Purge
    onboarding: Onboarding | None = None  # of a Prefetch
    made_room: bool = False  # a Prefetch does so only once
    purged: bool = False  # a later Purge covers this Prefetch


class CacheOps:
    """Runs the operations one at a time, in order. While one waits, it holds only pages that are being copied."""

    def __init__(self, cache: CacheManager, unreserved_bytes: Callable[[], int]) -> None:
        self.queue: deque[QueuedOp] = deque()
        self._cache = cache
        self._pool = cache.pool
        self._footprint = cache.tables.footprint
        self._unreserved_bytes = unreserved_bytes

    def add(self, message: CacheOp) -> None:
        queued = QueuedOp(message)
        if isinstance(message, Purge):  # it acts at once, since the offers that follow it are of the new epoch
            queued.freed_bytes = self._cache.tables.purge(message.mask, message.bits)
            queued.host_op = self._cache.host_client.purge(message)
            for earlier in self.queue:
                earlier.purged |= isinstance(earlier.message, Prefetch) and message.covers(earlier.message.label)
        self.queue.append(queued)

    def poll(self) -> list[Outcome]:
        """Advance the operations. Returns the outcomes of those that have ended."""
        outcomes = []
        while self.queue and (outcome := self._advance(self.queue[0])):
            outcomes.append(outcome)
            self.queue.popleft()
        return outcomes

    def _advance(self, queued: QueuedOp) -> Outcome | None:
        match queued.message:
            case Prefetch() as prefetch:
                return self._prefetch(queued, prefetch)
            case Offload() as offload:
                return self._offload(queued, offload)
            case Purge(handle) if queued.host_op and queued.host_op.answer:
                self._cache.host_client.release(queued.host_op)
                return Outcome(handle, queued.freed_bytes, int(queued.host_op.answer.sizes.sum()))
        return None

    def _offload(self, queued: QueuedOp, offload: Offload) -> Outcome | None:
        mode: StoreMode = "copy" if offload.copy else "move"
        op = queued.host_op = queued.host_op or self._cache.offloader.store_blocks(offload.keys, mode)
        if op is None:
            return Outcome(offload.handle)
        if op.ok is None:
            return None
        outcome = Outcome(offload.handle, self._pool.bytes_of(op.pages) if op.ok else 0)
        kept = NO_INTS if op.ok else op.pages  # a move that has failed must not evict its pages
        self._pool.hold(kept)
        self._cache.host_client.release(op)
        self._pool.release(kept)
        return outcome

    def _prefetch(self, queued: QueuedOp, prefetch: Prefetch) -> Outcome | None:
        """Search, offload colder pages if that is needed, and onboard as much as fits."""
        if queued.onboarding is None:
            whole = Prefix.whole(prefetch.keys, self._footprint)
            queued.onboarding = Onboarding(whole, whole.tokens, self._cache.tables, self._cache.host_client)
        onboarding = queued.onboarding
        if queued.host_op:
            if queued.host_op.ok is None:
                return None
            self._cache.host_client.release(queued.host_op)
            queued.host_op = None
        if not onboarding.copying:
            if not onboarding.search():
                return None
            onboarding.find_missing()
            if onboarding.missing_bytes and not queued.made_room:
                queued.made_room = True
                queued.host_op = self._make_room(onboarding)
                if queued.host_op:
                    return None
            if onboarding.missing_bytes and not queued.purged:
                self._start_copy(onboarding, prefetch.label)
        moved_bytes = 0
        if copy := onboarding.copying:
            if copy.ok is None:
                return None
            if copy.ok:
                self._pool.publish(onboarding.prefix.select(onboarding.missing), copy.pages)
                moved_bytes = self._pool.bytes_of(copy.pages)
        onboarding.close()
        self._pool.release(self._hold_as_newest(onboarding.prefix))
        onboarding.search_device()
        return Outcome(prefetch.handle, moved_bytes, tokens=onboarding.tokens)

    def _make_room(self, onboarding: Onboarding) -> PendingOp | None:
        """Start to offload the coldest pages whose room the prefix needs."""
        own = self._hold_as_newest(onboarding.prefix)
        op = self._cache.offloader.offload_coldest(onboarding.missing_bytes - self._room_bytes(own))
        self._pool.release(own)
        return op

    def _start_copy(self, onboarding: Onboarding, label: int) -> None:
        onboarding.shorten(self._room_bytes())
        groups, _ = onboarding.missing.nonzero()
        pages = self._pool.claim_each(self._footprint.sizes[groups], evict=False)
        if isinstance(pages, Shortfall) or not len(pages):
            return
        table = np.zeros(onboarding.missing.shape, np.int64)
        table[onboarding.missing] = pages
        self._pool.set_labels(pages, label)
        onboarding.copy(table)
        self._pool.release(pages)

    def _hold_as_newest(self, prefix: Prefix) -> Ints:
        """Hold and return the prefix's pages on the device, and make them the last to be evicted."""
        table = prefix.find(self._pool)
        self._pool.hold(table[table != ABSENT])
        newest = max(self._cache.tables.clock + 1, self._pool.max_evict_order >> DEPTH_BITS)
        self._pool.raise_evict_order(table, EvictionBonus().evict_order(newest, 0, table.shape[1], 0))
        return nonzero(table.ravel())

    def _room_bytes(self, own: Ints = NO_INTS) -> int:
        """Return the free bytes that no sequence or lease has reserved. The prefetch itself holds the pages `own`."""
        suspended = (one.pages[one.resident] for one in self._cache.offloader.suspended.values())
        filled = self._pool.usage().held - self._pool.bytes_of(np.concatenate([own, *suspended]))
        reserved = self._pool.total_bytes - self._unreserved_bytes()
        return self._pool.free_bytes - max(0, reserved - max(0, filled))
