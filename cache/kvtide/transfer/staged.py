"""Copies between a pool on a GPU and the arena, through a ring on the device.

    offload   pool --kernel--> ring --DMA--> slots
    onboard   pool <--kernel-- ring <--DMA-- slots

DMA is fast only in long runs, and a page's fragments can be tiny, so a kernel lays them end to end. The kernel and the
DMA have a stream each, and work on different pieces of the ring at once.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvtide.core.copies import Copy, Part
from kvtide.memory.pinning import PinnedArena
from kvtide.transfer.device import Device, Event
from kvtide.transfer.kernels import PageKernel
from kvtide.transfer.runs import Runs, coalesce


class Staging(NamedTuple):
    pieces: int = 3  # in each direction's ring
    piece_bytes: int = 16 << 20  # a multiple of 16
    # On an H100, batched DMA of 32 KiB runs reaches 70% of the link, and a kernel on host memory 90% at any size. So
    # a part whose runs are shorter than this, on average, goes straight between the pool and its slots.
    least_run_bytes: int = 64 << 10


class StagedCopier:
    """Every page is read and written by a kernel, so fencing the kernels' stream fences the whole copy."""

    def __init__(self, pools: Sequence[Tensor], arena: PinnedArena, device: Device, staging: Staging) -> None:
        """`pools[g]` is uint8 [pages, fragments, fragment_bytes]."""
        self._device = device
        self._pipelines = {
            "offload": _Pipeline(pools, arena, device, staging, to_pool=False),
            "onboard": _Pipeline(pools, arena, device, staging, to_pool=True),
        }

    def fence(self) -> Event:
        return self._device.fence()

    def start(self, copy: Copy, after: Event) -> Sequence[Event]:
        return self._pipelines[copy.direction].start(copy.parts, after)


class _Pipeline:
    """One direction's streams and ring."""

    def __init__(
        self, pools: Sequence[Tensor], arena: PinnedArena, device: Device, staging: Staging, to_pool: bool
    ) -> None:
        self._arena = arena
        self._staging = staging
        self._to_pool = to_pool
        self._kernels = [PageKernel(pool, to_pool) for pool in pools]
        self._kernel_stream, self._dma_stream = device.stream(), device.stream()
        ring = self._kernel_stream.allocate(staging.pieces * staging.piece_bytes).view(staging.pieces, -1)
        # Compiling takes seconds, and loading a kernel can stall the device: neither may happen while serving.
        numbers = self._kernel_stream.upload(np.zeros(1, np.int64))
        for kernel in self._kernels:
            if len(kernel.pool):
                self._kernel_stream.launch(partial(kernel.compile, numbers, ring[0]))
        # Each piece with the event after which it may be filled again, the next one to use first.
        self._ring = deque((piece, self._kernel_stream.record()) for piece in ring)
        self._kernel_stream.synchronize()

    def start(self, parts: Sequence[Part], after: Event) -> Sequence[Event]:
        try:
            self._kernel_stream.wait(after)
            for part in parts:
                self._issue(part)
            return self._kernel_stream.record(), self._dma_stream.record()
        except Exception:
            # What was issued still runs, and the pages and slots are reused as soon as the failure is reported.
            for stream in (self._kernel_stream, self._dma_stream):
                with suppress(Exception):  # this fails only on a lost device, where nothing runs any more
                    stream.synchronize()
            raise

    def _issue(self, part: Part) -> None:
        kernel = self._kernels[part.group]
        pages = self._kernel_stream.upload(part.pages)
        runs = coalesce(part.offsets, kernel.page_bytes, self._arena.slab_bytes)
        short = runs.size_bytes < len(runs.offsets) * self._staging.least_run_bytes
        if short and not (part.offsets % kernel.unit_bytes).any():
            slabs, within = np.divmod(part.offsets, self._arena.slab_bytes)
            slots = self._kernel_stream.upload(self._arena.device_addresses[slabs] + within)
            self._kernel_stream.launch(partial(kernel.direct, pages, slots))
            return
        for start in range(0, runs.size_bytes, self._staging.piece_bytes):
            self._stage(kernel, pages, runs, start, min(start + self._staging.piece_bytes, runs.size_bytes))

    def _stage(self, kernel: PageKernel, pages: Tensor, runs: Runs, start: int, stop: int) -> None:
        """Pass the bytes [start, stop) of `pages` (int64 [n]), laid end to end, through the next piece of the ring."""
        piece, emptied = self._ring[0]
        offsets, edges = runs.cut(start, stop)
        in_arena, in_piece = self._arena.bytes.ctypes.data + offsets, piece.data_ptr() + edges[:-1]
        move = partial(kernel.staged, pages, piece, start, stop)
        kernels, dma = self._kernel_stream, self._dma_stream
        if self._to_pool:
            dma.wait(emptied)
            dma.copy(in_piece, in_arena, np.diff(edges))
            kernels.wait(dma.record())
            kernels.launch(move)
            emptied = kernels.record()
        else:
            kernels.wait(emptied)
            kernels.launch(move)
            dma.wait(kernels.record())
            dma.copy(in_arena, in_piece, np.diff(edges))
            emptied = dma.record()
        self._ring.popleft()
        self._ring.append((piece, emptied))
