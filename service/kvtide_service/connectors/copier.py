"""Runs a mover's copies from the client's thread, ordered after the compute that the engine's thread has issued."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from kvtide.core.pages.arrays import Ints
from kvtide.core.protocol.copy import Copy, Direction, Report, parts_of
from kvtide.core.protocol.host import Slots
from kvtide.memory.arena import Arena
from kvtide.transfer.open import open_mover

Fence = torch.cuda.Event | None


def fence(device: torch.device) -> Fence:
    """Mark the compute that the calling thread has issued. On a CPU that has finished already."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


class Copier:
    def __init__(self, pools: Sequence[Tensor], arena: Arena, counters: Counter[str]) -> None:
        loop = asyncio.get_running_loop()
        device = pools[0].device

        def wake() -> None:
            loop.call_soon_threadsafe(self._collect)

        self.page_bytes = [pool[0].numel() for pool in pools]
        self._counters = counters
        self._reports: dict[int, asyncio.Future[Report]] = {}
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self.mover = open_mover(pools, arena, wake)

    async def copy(self, direction: Direction, pools: Ints, pages: Ints, slots: Slots, after: Fence) -> Report:
        """Move page `pages[n]` of pool `pools[n]` to or from the nth of these slots."""
        report = self._reports[slots.op] = asyncio.Future[Report]()
        began_ns = time.monotonic_ns()
        with ExitStack() as stack:
            if self._stream and after:  # a mover waits for the stream that is current when it is called
                self._stream.wait_event(after)
                stack.enter_context(torch.cuda.stream(self._stream))
            self.mover.submit(Copy(slots.op, direction, parts_of(pools, pages, slots, self.page_bytes)))
        self._collect()  # a small copy on a CPU has ended already
        if (await report).ok:
            self._counters[f"{direction}_bytes"] += sum(map(self.page_bytes.__getitem__, pools.tolist()))
            self._counters[f"{direction}_ns"] += time.monotonic_ns() - began_ns
        elif direction == "offload":  # a failed load is counted for its request
            self._counters["failed_copies"] += 1
        return report.result()

    def close(self) -> None:
        """Returns once every copy has ended."""
        self.mover.close()
        self._collect()

    def _collect(self) -> None:
        for report in self.mover.poll():
            if not (waiting := self._reports.pop(report.id)).done():
                waiting.set_result(report)
