"""Tracks vLLM's block pool: which blocks it reuses, and which of kvtide's keys its cached blocks have."""

from collections import Counter, deque
from collections.abc import Callable
from itertools import groupby
from typing import Any

from kvtide.core.pages.keys import Key, page_keys
from kvtide.core.pages.pool import Change
from kvtide_service.connectors.vllm.layout import Plan
from kvtide_service.connectors.vllm.messages import Block


class Device:
    """The scheduler's thread changes it, and the client's thread reads it."""

    def __init__(self, pool: Any, plan: Plan, on_reset: Callable[[], None]) -> None:
        self.pool = pool
        self._on_reset = on_reset
        self.reused: list[int] = []  # since the last step
        self.keys = [Counter[Key]() for _ in plan.tracks]  # vLLM may have a block twice
        self._groups = [[n for n, lane in enumerate(plan.lanes) if lane.track == t] for t in range(len(plan.tracks))]
        self._by_id: dict[int, Block] = {}
        self._changes: deque[tuple[bool, int, Key]] = deque()
        # vLLM reports neither allocations nor resets to a connector. Every block that it overwrites is allocated here.
        self._get_new_blocks, pool.get_new_blocks = pool.get_new_blocks, self._hand_out
        self._reset_prefix_cache, pool.reset_prefix_cache = pool.reset_prefix_cache, self._reset

    @property
    def keyed_blocks(self) -> int:
        return len(self._by_id)

    def record(self, block: Block) -> None:
        """Record the key of a block that vLLM has cached."""
        if self._by_id.get(block.id) != block:
            self._forget(block.id)
            self._by_id[block.id] = block
            self.keys[block.track][block.key] += 1
            self._changes.append((True, block.track, block.key))

    def purge(self, covers: Callable[[int], bool]) -> None:
        self.evict({block.id for block in self._by_id.values() if covers(block.label)})

    def evict(self, ids: set[int]) -> None:
        """Remove these blocks from vLLM's prefix cache. Requests that hold them keep them."""
        self.pool.evict_blocks(ids)
        for block_id in ids:
            self._forget(block_id)

    def take_changes(self) -> list[Change]:
        changes = [self._changes.popleft() for _ in range(len(self._changes))]
        runs = groupby(changes, lambda change: change[:2])
        return [self._change(stored, track, [key for *_, key in run]) for (stored, track), run in runs]

    def all_keys(self) -> list[Change]:
        return [self._change(True, track, list(keys)) for track, keys in enumerate(self.keys)]

    def _change(self, stored: bool, track: int, keys: list[Key]) -> Change:
        return Change(stored, [key for group in self._groups[track] for key in page_keys(keys, group)])

    def _hand_out(self, *args: Any, **options: Any) -> Any:
        blocks = self._get_new_blocks(*args, **options)
        for block in blocks:
            self.reused.append(block.block_id)
            self._forget(block.block_id)
        return blocks

    def _reset(self) -> Any:
        self._on_reset()
        if done := self._reset_prefix_cache():
            for block_id in list(self._by_id):
                self._forget(block_id)
        return done

    def _forget(self, block_id: int) -> None:
        if block := self._by_id.pop(block_id, None):
            keys = self.keys[block.track]
            keys[block.key] -= 1
            if not keys[block.key]:
                del keys[block.key]
                self._changes.append((False, block.track, block.key))
