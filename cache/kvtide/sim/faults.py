"""A world with real bytes, in which copies, messages and steps go wrong."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvtide.core.batch import Batch, Sampled
from kvtide.core.host.lower import DEADLINE_S
from kvtide.core.packing import Packing
from kvtide.core.pages.arrays import Flags, Ints
from kvtide.core.pages.pool import Effect, Freed
from kvtide.core.protocol.copy import Copy, Part, Report
from kvtide.core.rank.host_client import HOST_TIMEOUT_S
from kvtide.core.rank.scheduler import Rank
from kvtide.engines.checking import POISON, RECORD, CheckingEngine
from kvtide.engines.runner import Runner
from kvtide.errors import NotFiniteError
from kvtide.memory.moves import apply_moves
from kvtide.sim.world import Bytes, CostModel, CrashError, TimedMover, World

SPOILS = 0.05  # the chance that a page is damaged when it is read from a disk or received from a peer
UNPACKABLE = 0.25  # the share of pages that travel raw although they would pack
RAISES, NOT_FINITE, CRASHES = BAD_TOKENS = 1 << 20, 1 << 21, 1 << 22  # what each does to an engine that runs it


@dataclass(frozen=True)
class Faults:
    """The chance of each fault, for each copy, message or step."""

    copy_slow: float = 0
    copy_fails: float = 0
    report_lost: float = 0
    report_doubled: float = 0
    message_slow: float = 0
    message_stalls: float = 0
    shared_step_raises: float = 0  # as for want of memory, which no single request is to blame for


class FaultyWorld(World):
    def __init__(self, cost: CostModel, seed: int, faults: Faults) -> None:
        super().__init__(cost, seed)
        self.faults = faults
        self.spoils = True  # whether pages are damaged even while there are no other faults
        self.pools: dict[int, Bytes] = {}  # by the rank's incarnation

    def chance(self, probability: float) -> bool:
        return probability > 0 and self.random.random() < probability

    def message_s(self) -> float:
        if self.chance(self.faults.message_stalls):
            return 1.5 * HOST_TIMEOUT_S
        return self.random.random() * (
            5 * self.cost.step_s if self.chance(self.faults.message_slow) else self.cost.message_s
        )

    def io_s(self) -> float:
        """Return a random duration, which sometimes exceeds the call's deadline."""
        return 1.5 * DEADLINE_S if self.chance(self.faults.message_slow / 50) else self.message_s()

    def packing(self, page_bytes: tuple[int, ...]) -> Packing:
        """Pack every store of more than one page. These tiny pages would never reach the usual minimum."""
        return super().packing(page_bytes)._replace(least_bytes=min(page_bytes) + 1)

    def arena(self, size_bytes: int) -> Bytes:
        return np.full(size_bytes, POISON, np.uint8)

    def save_page(self, slot: memoryview) -> bytes:
        return bytes(slot)

    def restore_page(self, saved: bytes, slot: memoryview | None) -> bool:
        intact = not (self.spoils and self.chance(SPOILS))
        if slot:
            slot[:] = saved if intact else bytes([POISON]) * len(saved)
        return intact

    def apply_to_arena(self, arena: Bytes, effects: list[Effect]) -> None:
        for effect in effects:
            apply_moves(arena, [effect])
            if isinstance(effect, Freed):
                arena[effect.offsets[:, None] + np.arange(effect.size)] = POISON

    def equip(self, rank: Rank) -> tuple[Runner, CheckingEngine]:
        pool = self.pools[rank.incarnation] = np.empty(rank.config.geometry.size_bytes, np.uint8)
        engine = FaultyEngine(self, rank, pool)
        return Runner(rank, engine.apply), engine

    def mover(self, runner: Runner, arena: Bytes, wake: Callable[[], None]) -> "FaultyMover":
        if isinstance(runner.mover, FaultyMover):
            runner.mover.moving.clear()  # closing a mover ends its copies
        return FaultyMover(self, runner.core, arena, wake)


class FaultyEngine(CheckingEngine):
    """Raises only after it has written the step's KV, which is the harder case to recover from."""

    def __init__(self, world: FaultyWorld, rank: Rank, pool: Bytes) -> None:
        super().__init__(rank.config.layout, pool, world.cost.draft_acceptance, int(world.random.integers(1 << 32)))
        self._world = world
        self._crashed = False

    def forward(self, batch: Batch) -> Sampled:
        sampled = super().forward(batch)
        worst = batch.input_ids().max()
        self._crashed |= worst == CRASHES
        if self._crashed:
            raise CrashError
        if worst == NOT_FINITE:
            raise NotFiniteError("the logits are not finite")
        if worst == RAISES or (len(batch.rows) > 1 and self._world.chance(self._world.faults.shared_step_raises)):
            raise MemoryError("out of memory")
        return sampled


class FaultyMover(TimedMover):
    """Moves the bytes at some time between `submit` and the report, so copies overtake each other and the steps.

    The checking engine repeats each token's record, so this packs a page by dropping every other record.
    """

    def __init__(self, world: FaultyWorld, rank: Rank, arena: Bytes, wake: Callable[[], None]) -> None:
        super().__init__(world, rank.config.layout.page_bytes, wake)
        self._faulty = world
        self._pool = world.pools[rank.incarnation]
        self._arena = arena

    def submit(self, copy: Copy) -> None:
        world = self._faulty
        self.moving[copy.id] = copy
        delay_s = world.random.random() * world.cost.step_s * (60 if world.chance(world.faults.copy_slow) else 1)
        spills = [self._spills(part) for part in copy.parts]
        unpacked = [at for part, spill in zip(copy.parts, spills, strict=True) for at in part.offsets[spill].tolist()]
        report = Report(copy.id, not world.chance(world.faults.copy_fails), tuple(unpacked))
        world.clock.after(delay_s * world.random.random(), lambda: self._move(copy, spills, report.ok))
        world.clock.after(delay_s, lambda: self._report(report))

    def _spills(self, part: Part) -> Flags:
        """Return which pages will not pack: those that cannot, and others by chance."""
        size = self._page_bytes[part.group]
        if not len(part.fallbacks):
            return np.zeros(len(part.pages), np.bool_)
        pages = self._pool[_ranges(part.pages * size, size)]
        kept, sources = _halved(size)
        lossy = (pages != pages[:, sources]).any(axis=1) | (len(kept) > part.packed_bytes)
        spills: Flags = lossy | (self._faulty.random.random(len(pages)) < UNPACKABLE)
        return spills

    def _move(self, copy: Copy, spills: list[Flags], ok: bool) -> None:
        if copy.id not in self.moving:
            return
        for part, spill in zip(copy.parts, spills, strict=True):
            if spill.any():
                self._move_part(copy, part.select(spill).raw(), ok)
            if not spill.all():
                self._move_part(copy, part.select(~spill), ok)

    def _move_part(self, copy: Copy, part: Part, ok: bool) -> None:
        """Copy one part. A failed copy stops at a random page, and leaves garbage from there on."""
        size = self._page_bytes[part.group]
        in_page = _ranges(part.pages * size, size)
        if not part.packed_bytes:
            in_slot = _ranges(part.offsets, size)
        else:
            kept, sources = _halved(size)
            in_slot = part.offsets[:, None] + kept.searchsorted(sources)
        ends = [(self._pool, in_page), (self._arena, in_slot)]
        (source, there), (target, here) = ends if copy.direction == "offload" else ends[::-1]
        target[here] = source[there]
        if not ok:
            target[here[self._faulty.random.integers(len(here)) :]] = POISON

    def _report(self, report: Report) -> None:
        world = self._faulty
        if self.moving.pop(report.id, None) and not world.chance(world.faults.report_lost):
            self.finish(report)
            if world.chance(world.faults.report_doubled):
                world.clock.after(world.random.random() * 10 * world.cost.step_s, lambda: self.finish(report))


def _ranges(starts: Ints, size: int) -> Ints:
    return starts[:, None] + np.arange(size)


def _halved(page_bytes: int) -> tuple[Ints, Ints]:
    """The bytes of a page that packing keeps, and for each byte of the page the kept one that it is restored from."""
    sources = np.arange(page_bytes) & ~RECORD.itemsize
    return np.unique(sources), sources
