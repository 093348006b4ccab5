"""Copies between a pool on a GPU and the arena, through a ring on the device.

    offload   pool --kernel--> ring --DMA--> slots
    onboard   pool <--kernel-- ring <--DMA-- slots

DMA is fast only in long runs, and a page's fragments can be tiny, so a kernel lays them end to end, and packs
them if their slots are packed. The kernel and the DMA have a stream each, and work on different pieces at once.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from torch import Tensor

from kvtide.core.arrays import Ints
from kvtide.core.copies import Copy, Part
from kvtide.core.packing import PackedFormat
from kvtide.memory.pinning import PinnedArena
from kvtide.transfer.background import Started
from kvtide.transfer.codec_kernels import CodecKernel
from kvtide.transfer.device import Device, Event, Staging
from kvtide.transfer.kernels import PageKernel
from kvtide.transfer.runs import coalesce

_MOST_PACKED_PAGES = 4096  # in one piece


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

    def start(self, copy: Copy, after: Event) -> Started:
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
        self._codecs = {
            group: CodecKernel(kernel.pool, form, to_pool)
            for group, kernel in enumerate(self._kernels)
            if len(kernel.pool) and kernel.unit_bytes > 1 and (form := PackedFormat.of(kernel.page_bytes))
        }
        self._kernel_stream, self._dma_stream = device.stream(), device.stream()
        ring = self._kernel_stream.allocate(staging.pieces * staging.piece_bytes).view(staging.pieces, -1)
        self._overflows = self._kernel_stream.allocate_on_host(_MOST_PACKED_PAGES)
        # Compiling takes seconds, and loading a kernel can stall the device: neither may happen while serving.
        numbers = self._kernel_stream.upload(np.zeros(1, np.int64))
        for kernel in self._kernels:
            if len(kernel.pool):
                self._kernel_stream.launch(partial(kernel.compile, numbers, ring[0]))
        for codec in self._codecs.values():
            self._kernel_stream.launch(partial(codec.staged, numbers, ring[0], self._overflows, 0, 0))
        # Each piece with the event after which it may be filled again, the next one to use first.
        self._ring = deque((piece, self._kernel_stream.record()) for piece in ring)
        self._kernel_stream.synchronize()

    def start(self, parts: Sequence[Part], after: Event) -> Started:
        try:
            self._kernel_stream.wait(after)
            unpacked = []
            for part in parts:
                if part.packed_bytes:
                    unpacked += self._issue_packed(part)
                else:
                    self._issue_raw(part)
            return Started((self._kernel_stream.record(), self._dma_stream.record()), unpacked)
        except Exception:
            # What was issued still runs, and the pages and slots are reused as soon as the failure is reported.
            for stream in (self._kernel_stream, self._dma_stream):
                with suppress(Exception):  # this fails only on a lost device, where nothing runs any more
                    stream.synchronize()
            raise

    def _issue_raw(self, part: Part) -> None:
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
            stop = min(start + self._staging.piece_bytes, runs.size_bytes)
            move = partial(kernel.staged, pages, self._ring[0][0], start, stop)
            if not self._to_pool:
                self._fill(move)
            offsets, edges = runs.cut(start, stop)
            self._cross(offsets, edges[:-1], np.diff(edges), move)

    def _issue_packed(self, part: Part) -> list[int]:
        """Returns the slots whose pages did not pack, and have gone to their fallbacks."""
        codec, size = self._codecs.get(part.group), part.packed_bytes
        step = min(self._staging.piece_bytes // self._kernels[part.group].page_bytes, _MOST_PACKED_PAGES)
        if codec is None or not step:
            raise ValueError(f"group {part.group}'s pages are larger than a piece, or not aligned to 16-bit values")
        pages, unpacked = self._kernel_stream.upload(part.pages), []
        for first in range(0, len(part.pages), step):
            some = part.select(np.s_[first : first + step])
            move = partial(codec.staged, pages, self._ring[0][0], self._overflows, first, len(some.pages))
            spills = self._overflows.numpy()[: len(some.pages)].view(np.bool_)
            spills[:] = False
            if not self._to_pool:
                self._fill(move)
                # Only this thread waits to learn what packed. The link has the ring's other pieces to carry meanwhile.
                self._kernel_stream.record().synchronize()
            if len(places := np.flatnonzero(~spills)):
                offsets, edges = coalesce(some.offsets[places], size, self._arena.slab_bytes, places)
                self._cross(offsets, places[edges[:-1] // size] * size, np.diff(edges), move)
            if spills.any():
                self._issue_raw(some.select(spills).raw())
                unpacked += some.offsets[spills].tolist()
        return unpacked

    def _fill(self, gather: Callable[[], None]) -> None:
        """Gather into the next piece of the ring."""
        self._kernel_stream.wait(self._ring[0][1])
        self._kernel_stream.launch(gather)

    def _cross(self, offsets: Ints, places: Ints, sizes: Ints, scatter: Callable[[], None]) -> None:
        """Copy between the arena and `places` in the next piece, and turn the ring. Only an onboard then scatters."""
        piece, emptied = self._ring[0]
        in_arena, in_piece = self._arena.bytes.ctypes.data + offsets, piece.data_ptr() + places
        kernels, dma = self._kernel_stream, self._dma_stream
        if self._to_pool:
            dma.wait(emptied)
            dma.copy(in_piece, in_arena, sizes)
            kernels.wait(dma.record())
            kernels.launch(scatter)
            emptied = kernels.record()
        else:
            dma.wait(kernels.record())
            dma.copy(in_arena, in_piece, sizes)
            emptied = dma.record()
        self._ring.popleft()
        self._ring.append((piece, emptied))
