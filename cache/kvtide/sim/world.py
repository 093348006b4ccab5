"""What the simulated cluster runs on: virtual time, how long things take, and what goes wrong."""

import heapq
import math
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray

from kvtide.core.batch import Batch, Sampled
from kvtide.core.packing import Packing
from kvtide.core.pages.arrays import Ints, spans, total
from kvtide.core.pages.footprint import UNBOUNDED, first_visible
from kvtide.core.pages.pool import Effect
from kvtide.core.protocol.copy import Copy, Report
from kvtide.core.rank.scheduler import Rank
from kvtide.engines.engine import Engine
from kvtide.engines.runner import Runner
from kvtide.layout.groups import Group, Layout
from kvtide.transfer.mover import Mover

Bytes = NDArray[np.uint8]


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._serial = count()

    def at(self, time_s: float, action: Callable[[], object]) -> None:
        """Actions for the same time run in the order in which they were set."""
        heapq.heappush(self._events, (max(time_s, self.now_s), next(self._serial), action))

    def after(self, delay_s: float, action: Callable[[], object]) -> None:
        self.at(self.now_s + delay_s, action)

    def advance(self) -> bool:
        """Run the next action. Returns False if there is none."""
        if not self._events:
            return False
        self.now_s, _, action = heapq.heappop(self._events)
        action()
        return True


class Link:
    """An ordered stream between two processes. What is on its way when it is cut is lost."""

    def __init__(self, clock: Clock, delay_s: Callable[[], float]) -> None:
        self.open = True
        self._clock = clock
        self._delay_s = delay_s
        self._last_s = 0.0

    def send(self, deliver: Callable[[], object]) -> None:
        self._last_s = max(self._last_s, self._clock.now_s + self._delay_s())
        self._clock.at(self._last_s, lambda: self.open and deliver())


class CrashError(Exception):
    """What a simulated engine raises, at every call, once a request has broken it for good."""


@dataclass(frozen=True)
class CostModel:
    """A step takes `step_s`, plus its prompt tokens at the prefill rate. Copies queue on each rank's link.

    If their rates are set, a step also takes the time to read its sequences' KV, and for its prompt tokens to attend
    to the tokens before them.
    """

    step_s: float = 0.03
    prefill_tokens_per_s: float = 30_000
    link_bytes_per_s: float = 50e9
    message_s: float = 1e-4
    commit_bytes_per_s: float = 3e9
    lockstep: bool = False  # whether ranks step together, as under attention DP with shared experts
    draft_acceptance: float = 0.7
    packing: float = 1.0  # how many times smaller every page is in the host tier and on the link
    kv_bytes_per_s: float | None = None
    attention_pairs_per_s: float | None = None  # of a prompt token and one that it attends to, in every layer
    disk_bytes_per_s: float = 5e9  # reads and writes share it
    disk_latency_s: float = 1e-3

    def duration_s(self, batch: Batch, steps_later: int = 0) -> float:
        """Return how long a batch takes, or the step that decodes the same rows this many steps later."""
        prompt_tokens = total(batch.counts) - len(batch.counts)
        duration_s = self.step_s + prompt_tokens / self.prefill_tokens_per_s
        if self.kv_bytes_per_s:
            duration_s += _kv_bytes(batch.layout, batch.starts + steps_later, batch.counts) / self.kv_bytes_per_s
        if self.attention_pairs_per_s and prompt_tokens:
            duration_s += _attention_pairs(batch) / self.attention_pairs_per_s
        return duration_s


def attention_groups(layout: Layout) -> list[Group]:
    return [group for group in layout.groups if not (group.state or group.indexer or group.draft)]


def _kv_bytes(layout: Layout, starts: Ints, counts: Ints) -> float:
    """Return the bytes that a step reads: each sequence's recurrent state, and the KV within each group's window."""
    ends = starts + counts
    return sum(
        page_bytes * (len(ends) if group.state else total(ends - first_visible(group, starts)) / layout.block_size)
        for group, page_bytes in zip(layout.groups, layout.page_bytes, strict=True)
    )


def _attention_pairs(batch: Batch) -> float:
    """Return how many tokens a step's prompt tokens attend to, as the mean over the attention layers."""
    positions = spans(batch.starts, batch.counts - 1)
    groups = attention_groups(batch.layout)
    pairs = sum(len(group.layers) * total(positions + 1 - first_visible(group, positions)) for group in groups)
    return pairs / max(1, sum(len(group.layers) for group in groups))


class World:
    """A world with no bytes and no faults, which is what `kvtide simulate` runs in."""

    def __init__(self, cost: CostModel, seed: int = 0) -> None:
        self.cost = cost
        self.clock = Clock()
        self.random = np.random.default_rng(seed)
        self.incarnations = count(1 << 32, 1 << 32)

    def message_s(self) -> float:
        return self.cost.message_s

    def io_s(self) -> float:
        """Return how long one call to a disk or a peer takes, beside the time for its bytes."""
        return self.cost.disk_latency_s

    def packing(self, page_bytes: tuple[int, ...]) -> Packing:
        sizes = {size: math.ceil(size / self.cost.packing) for size in page_bytes}
        return Packing({raw: packed for raw, packed in sizes.items() if packed < raw})

    def arena(self, size_bytes: int) -> Bytes:
        """Return an arena that takes no memory, but whose slots have their sizes."""
        return np.broadcast_to(np.uint8(0), size_bytes)

    def save_page(self, slot: memoryview) -> bytes:
        """Return what a disk or a peer keeps of a page."""
        return b""

    def restore_page(self, saved: bytes, slot: memoryview | None) -> bool:
        """Put a saved page into a slot, if it has one. Returns whether the page is intact."""
        return True

    def apply_to_arena(self, arena: Bytes, effects: list[Effect]) -> None:
        pass

    def equip(self, rank: Rank) -> tuple[Runner, Engine]:
        return Runner(rank, lambda effect: None), CountingEngine(rank, self)

    def mover(self, runner: Runner, arena: Bytes, wake: Callable[[], None]) -> Mover:
        return TimedMover(self, runner.core.config.layout.page_bytes, wake)


class CountingEngine:
    """Yields 1, 2, 3 and so on, so a request whose stop token is n ends after n tokens."""

    def __init__(self, rank: Rank, world: World) -> None:
        self._active = rank.active
        self._drafts = rank.config.draft_tokens
        self._world = world

    def forward(self, batch: Batch) -> Sampled:
        counts = batch.samples.astype(np.int64)
        if not self._drafts:
            return Sampled(counts, self._next_tokens(batch)[batch.samples].astype(np.uint32))
        lucky = self._world.random.random((self._drafts, len(counts))) < self._world.cost.draft_acceptance
        counts += np.minimum(lucky.cumprod(axis=0).sum(axis=0), batch.drafts)
        return Sampled(counts, spans(self._next_tokens(batch), counts).astype(np.uint32))

    def decode(self, batch: Batch, steps: int) -> Sampled:
        """Return the tokens of this many decode steps of the batch's rows."""
        tokens = np.add.outer(self._next_tokens(batch), np.arange(steps))
        return Sampled(batch.counts * steps, tokens.astype(np.uint32).ravel())

    def steps_before_stop(self, batch: Batch) -> int:
        """Return how many decode steps, from this one on, yield no stop token."""
        if not self._active.stop_width:
            return UNBOUNDED
        steps = self._active.stop_tokens[0, batch.rows] - self._next_tokens(batch)
        return int(steps.min(initial=UNBOUNDED, where=steps >= 0))

    def _next_tokens(self, batch: Batch) -> Ints:
        tokens: Ints = (self._active.max_new_tokens - self._active.remaining)[batch.rows] + 1
        return tokens


class TimedMover:
    """Each direction moves one copy at a time, background ones last. Every page that is offered a packed slot packs."""

    def __init__(self, world: World, page_bytes: tuple[int, ...], wake: Callable[[], None]) -> None:
        self.moving: dict[int, Copy] = {}
        self._world = world
        self._page_bytes = page_bytes
        self._wake = wake
        self._lanes: dict[str, list[Copy]] = {"offload": [], "onboard": []}  # the first is on the link
        self._reports: list[Report] = []

    def submit(self, copy: Copy) -> None:
        lane = self._lanes[copy.direction]
        self.moving[copy.id] = copy
        insort(lane, copy, lo=min(1, len(lane)), key=lambda queued: queued.background)
        if len(lane) == 1:
            self._start(lane)

    def _start(self, lane: list[Copy]) -> None:
        parts = lane[0].parts
        size_bytes = sum(len(part.pages) * (part.packed_bytes or self._page_bytes[part.group]) for part in parts)
        self._world.clock.after(size_bytes / self._world.cost.link_bytes_per_s, lambda: self._end(lane))

    def _end(self, lane: list[Copy]) -> None:
        self.finish(Report(lane.pop(0).id, True))
        if lane:
            self._start(lane)

    def finish(self, report: Report) -> None:
        self.moving.pop(report.id, None)
        self._reports.append(report)
        self._wake()

    def poll(self) -> list[Report]:
        reports = self._reports
        self._reports = []
        return reports

    def busy(self, copy_id: int) -> bool:
        return copy_id in self.moving or any(report.id == copy_id for report in self._reports)
