"""A disk under the simulated host tier. It keeps real bytes, is slow, and sometimes spoils a page."""

from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np

from kvtide.core.host.tier import HostTier
from kvtide.core.pages.keys import Key
from kvtide.core.pages.labels import DEAD
from kvtide.core.pages.pool import ABSENT, Change, Usage
from kvtide.core.protocol.host import Complete, PrepareStore, Slots, Stage
from kvtide.core.protocol.rank import Outcome, Purge
from kvtide.sim.world import Bytes, World

CLIENT = -1  # its name at the host tier
SPOILS = 0.05


class SimDisk:
    def __init__(self, world: World, size_bytes: int, flush: Callable[[], None]) -> None:
        self.pages: dict[Key, tuple[Bytes, int]] = {}  # with their labels, oldest first
        self.changes: list[Change] = []
        self.outcomes: list[Outcome] = []
        self._world, self._size_bytes, self._flush = world, size_bytes, flush
        self._ops = count()

    def attach(self, host: HostTier, arena: Bytes) -> None:
        self._host, self._arena, host.on_disk = host, arena, self.pages
        self._staging: dict[int, tuple[int, list[Key], list[Bytes]]] = {}  # by ask
        host.join(CLIENT)

    def usage(self) -> Usage:
        used = sum(len(page) for page, _ in self.pages.values())
        return Usage(self._size_bytes - used, used, total=self._size_bytes)

    def store(self) -> None:
        pool, keys, self._host.for_disk = self._host.pool, self._host.for_disk, []
        for key, slot in zip(keys, pool.find(keys).tolist(), strict=True):
            if slot != ABSENT and (label := int(pool.labels[slot])) != DEAD:
                self.pages[key] = self._arena[pool.offsets[slot] :][: pool.sizes[slot]].copy(), label
                self.changes.append(Change(True, [key]))
        while self.usage().free < 0:
            self._drop(next(iter(self.pages)))

    def purge(self, purge: Purge) -> None:
        for key in [key for key, (_, label) in self.pages.items() if purge.covers(label)]:
            self._drop(key)

    def stage(self, stage: Stage) -> None:
        keys, op = [key for key in stage.keys if key in self.pages], next(self._ops)
        pages = [self.pages[key][0] for key in keys]
        self._staging[op], sizes = (stage.handle, keys, pages), np.array(list(map(len, pages)), np.int64)
        labels = np.full(len(keys), stage.label)
        self._host.handle(CLIENT, PrepareStore(op, keys, sizes, None, labels=labels, as_they_are=True))

    def answered(self, slots: Slots) -> None:
        if slots.op in self._staging:
            self._world.clock.after(10 * self._world.message_s(), partial(self._read, self._host, slots))

    def _read(self, host: HostTier, slots: Slots) -> None:
        if host is not self._host:
            return
        (handle, keys, pages), spoiled = self._staging.pop(slots.op), []
        for index, offset in zip(slots.indices.tolist(), slots.offsets.tolist(), strict=True):
            if self._world.random.random() < SPOILS:
                spoiled.append(offset)
                self._drop(keys[index])
            else:
                self._arena[offset : offset + len(pages[index])] = pages[index]
                host.counters["disk_read_bytes"] += len(pages[index])
        host.handle(CLIENT, Complete(slots.op, True, spoiled=tuple(spoiled)))
        self.outcomes.append(Outcome(handle))
        self._flush()

    def _drop(self, key: Key) -> None:
        if self.pages.pop(key, None):
            self.changes.append(Change(False, [key]))
