"""A rank's part in moving KV between nodes: a suspended sequence piece by piece, or cached blocks."""

from collections.abc import Generator
from itertools import compress

import numpy as np

from kvtide.core.pages.keys import Key, groups_of
from kvtide.core.pages.labels import DEAD
from kvtide.core.pages.pool import ABSENT, Shortfall
from kvtide.core.protocol.host import HoldPages, ReleaseSuspended
from kvtide.core.protocol.prefix import Prefix
from kvtide.core.protocol.rank import CopyOut, MoveOp, OffloadAll, Outcome, ReceivePages, SendPages
from kvtide.core.rank.cache_manager import CacheManager
from kvtide.core.rank.host_client import PendingOp
from kvtide.core.rank.offload import SuspendedSequence

OFFLOAD_PARTS = 8  # an OffloadAll takes this part of the grant at a time


class MoveOps:
    """Runs the operations side by side. Each is a generator that yields while it waits for the host tier or a copy."""

    def __init__(self, cache: CacheManager) -> None:
        self.running: dict[int, Generator[None, None, list[Key]]] = {}  # by handle
        self._pool = cache.pool
        self._footprint = cache.tables.footprint
        self._offloader = cache.offloader
        self._host_client = cache.host_client

    def add(self, message: MoveOp) -> None:
        match message:
            case SendPages():
                self.running[message.handle] = self._send(message)
            case ReceivePages():  # the sequence is added at once, so that a Cancel that follows finds it
                suspended = self._offloader.adopt(message.request, message.ticket)
                self.running[message.handle] = self._receive(message, suspended)
            case CopyOut():
                self.running[message.handle] = self._copy_out(message.keys)
            case OffloadAll():
                self.running[message.handle] = self._offload_all()

    def poll(self) -> list[Outcome]:
        """Advance the operations. Returns the outcomes of those that have ended."""
        outcomes = []
        for handle, operation in list(self.running.items()):
            try:
                next(operation)
            except StopIteration as end:
                del self.running[handle]
                outcomes.append(Outcome(handle, keys=end.value))
        return outcomes

    def _send(self, send: SendPages) -> Generator[None, None, list[Key]]:
        """Return the next piece, once it is in the host tier. The pages that are there already go first."""
        suspended = self._offloader.suspended.get(send.owner)
        while suspended and suspended.offloads:
            yield
        if not (suspended and self._is_current(suspended) and self._host_client.grant_bytes):
            return []
        on_device = np.isin(self._pool.find(send.keys), suspended.pages[suspended.resident])
        piece = list(compress(send.keys, (~on_device).tolist())) or send.keys
        piece = piece[: self._footprint.sizes[groups_of(piece)].cumsum().searchsorted(send.most_bytes, "right") or 1]
        if on_device.all():
            at = np.flatnonzero(suspended.resident & np.isin(suspended.pages, self._pool.find(piece)))
            self._offloader.offload(suspended, at)
            while suspended.offloads:
                yield
            if suspended.resident[at].any():
                if np.isin(self._pool.find(send.keys), suspended.pages[suspended.resident]).all():
                    self._host_client.send(ReleaseSuspended(send.owner, []))  # the earlier pieces take the room
                return []
        yield from self._confirm()
        return piece

    def _receive(self, receive: ReceivePages, suspended: SuspendedSequence) -> Generator[None, None, list[Key]]:
        """Hold a piece that has been staged in the host tier, there or on the device. Returns the keys now held."""
        if not self._host_client.grant_bytes:
            return []
        op = yield from self._look_up(receive.keys)
        found = [receive.keys[index] for index in op.answer.indices.tolist()] if op.answer else []
        if not (found and op.ok is None and self._is_current(suspended)):
            found = []
        elif receive.to_device:
            found = yield from self._onboard(op, found, receive, suspended)
            if receive.request.label == DEAD:  # they were staged under their former label
                self._host_client.send(ReleaseSuspended(receive.handle, receive.keys))
        else:
            self._host_client.send(HoldPages(suspended.handle, found, receive.request.label))
        self._host_client.release(op)
        return found

    def _onboard(
        self, op: PendingOp, keys: list[Key], receive: ReceivePages, suspended: SuspendedSequence
    ) -> Generator[None, None, list[Key]]:
        """Copy the slots that `op` has found to the device, for the sequence to hold. Returns `keys`, or none."""
        assert op.answer
        groups = groups_of(keys)
        pages = self._pool.claim_each(self._footprint.sizes[groups], evict=True)
        if isinstance(pages, Shortfall):
            return []
        self._pool.set_labels(pages, receive.request.label)
        self._host_client.onboard(op, groups, pages, op.answer.offsets)
        self._pool.release(pages)
        while op.ok is None:
            yield
        if not (op.ok and self._is_current(suspended)):
            return []
        self._pool.publish(keys, pages)
        prefix = Prefix.of(receive.request, self._footprint)
        published = self._pool.find(prefix.select(self._footprint.live(prefix.tokens)))
        self._offloader.hold(suspended, np.where(suspended.resident, ABSENT, published))
        return keys

    def _copy_out(self, keys: list[Key]) -> Generator[None, None, list[Key]]:
        if op := self._offloader.store_blocks(keys, "copy"):
            yield from self._finish(op)
        yield from self._confirm()
        return []

    def _offload_all(self) -> Generator[None, None, list[Key]]:
        """Offload the cached pages, coldest first, so that a host tier that is too small ends up with the hottest."""
        left_bytes = self._pool.cached_bytes
        while left_bytes > 0 and (
            op := self._offloader.offload_coldest(self._host_client.grant_bytes // OFFLOAD_PARTS)
        ):
            left_bytes -= self._pool.bytes_of(op.pages)
            yield from self._finish(op)
        yield from self._confirm()
        return []

    def _finish(self, op: PendingOp) -> Generator[None, None, None]:
        """Wait for a store to end, and release it."""
        while op.ok is None:
            yield
        self._host_client.release(op)

    def _confirm(self) -> Generator[None, None, None]:
        """Wait until the host tier has read all that was sent to it. A peer's fetch could overtake the last store."""
        if self._host_client.grant_bytes:
            self._host_client.release((yield from self._look_up([])))

    def _look_up(self, keys: list[Key]) -> Generator[None, None, PendingOp]:
        op = self._host_client.look_up(keys)
        while op.answer is None:
            yield
        return op

    def _is_current(self, suspended: SuspendedSequence) -> bool:
        return self._offloader.suspended.get(suspended.handle) is suspended
