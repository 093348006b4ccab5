"""A world with real bytes, in which copies and messages go wrong."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvtide.core.copies import Copy
from kvtide.core.ledger import Effect, Freed
from kvtide.core.rank import Rank
from kvtide.core.transfers import HOST_TIMEOUT_S
from kvtide.engines.checking import POISON, CheckingEngine
from kvtide.engines.runner import Runner
from kvtide.memory.moves import apply_moves
from kvtide.sim.world import Bytes, CostModel, TimedMover, World


@dataclass(frozen=True)
class Faults:
    """The chance of each fault, for each copy or message."""

    copy_slow: float = 0
    copy_fails: float = 0
    report_lost: float = 0
    report_doubled: float = 0
    message_slow: float = 0
    message_stalls: float = 0


class FaultyWorld(World):
    def __init__(self, cost: CostModel, seed: int, faults: Faults) -> None:
        super().__init__(cost, seed)
        self.faults = faults
        self.pools: dict[int, Bytes] = {}  # by the rank's incarnation

    def chance(self, probability: float) -> bool:
        return probability > 0 and self.random.random() < probability

    def message_s(self) -> float:
        if self.chance(self.faults.message_stalls):
            return 1.5 * HOST_TIMEOUT_S
        return self.random.random() * (
            5 * self.cost.step_s if self.chance(self.faults.message_slow) else self.cost.message_s
        )

    def arena(self, size_bytes: int) -> Bytes:
        return np.full(size_bytes, POISON, np.uint8)

    def apply_to_arena(self, arena: Bytes, effects: list[Effect]) -> None:
        for effect in effects:
            apply_moves(arena, [effect])
            if isinstance(effect, Freed):
                arena[effect.offsets[:, None] + np.arange(effect.size)] = POISON

    def runner(self, rank: Rank) -> Runner:
        pool = self.pools[rank.incarnation] = np.empty(rank.config.geometry.size_bytes, np.uint8)
        engine = CheckingEngine(
            rank.config.layout, pool, self.cost.draft_acceptance, int(self.random.integers(1 << 32))
        )
        return Runner(rank, engine, engine.apply, None)

    def mover(self, runner: Runner, arena: Bytes, wake: Callable[[], None]) -> "FaultyMover":
        if isinstance(runner.mover, FaultyMover):
            runner.mover.moving.clear()  # closing a mover ends its copies
        return FaultyMover(self, runner.rank, arena, wake)


class FaultyMover(TimedMover):
    """Moves the bytes at some time between `submit` and the report, so copies overtake each other and the steps."""

    def __init__(self, world: FaultyWorld, rank: Rank, arena: Bytes, wake: Callable[[], None]) -> None:
        super().__init__(world, rank.config.layout.page_bytes, wake)
        self._faulty, self._pool, self._arena = world, world.pools[rank.incarnation], arena

    def submit(self, copy: Copy) -> None:
        world = self._faulty
        self.moving[copy.id] = copy
        delay_s = world.random.random() * world.cost.step_s * (60 if world.chance(world.faults.copy_slow) else 1)
        ok = not world.chance(world.faults.copy_fails)
        world.clock.after(delay_s * world.random.random(), lambda: self._move(copy, ok))
        world.clock.after(delay_s, lambda: self._report(copy, ok))

    def _move(self, copy: Copy, ok: bool) -> None:
        """A failed copy gets some way, and leaves rubbish after that."""
        if copy.id not in self.moving:
            return
        for group, pages, offsets in copy.parts:
            size = self._page_bytes[group]
            ends = [
                (self._pool, pages[:, None] * size + np.arange(size)),
                (self._arena, offsets[:, None] + np.arange(size)),
            ]
            (source, there), (target, here) = ends if copy.direction == "offload" else ends[::-1]
            target[here] = source[there]
            if not ok:
                target[here[self._faulty.random.integers(len(pages)) :]] = POISON

    def _report(self, copy: Copy, ok: bool) -> None:
        world = self._faulty
        if self.moving.pop(copy.id, None) and not world.chance(world.faults.report_lost):
            self.finish(copy.id, ok=ok)
            if world.chance(world.faults.report_doubled):
                world.clock.after(world.random.random() * 10 * world.cost.step_s, lambda: self.finish(copy.id, ok=ok))
