"""Copies between a pool on a GPU and the arena, through a ring on the device.

    offload   pool --kernel--> ring --DMA--> slots
    onboard   pool <--kernel-- ring <--DMA-- slots

DMA is fast only in long runs, and a page's fragments can be tiny, so a kernel lays them end to end, and packs
them if their slots are packed. The kernel and the DMA have a stream each, and work on different pieces at once.

Three hazards are fenced:
- Compute may still be using a page. So the kernels wait for an event that `submit` records on the caller's stream.
- A page or a slot is reused once its copy is reported. So the report waits until both streams have passed the copy.
- A piece of the ring may still be being read. So each piece carries the event of its last reader.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtide.core.packing import PackedFormat
from kvtide.core.pages.arrays import Ints
from kvtide.core.protocol.copy import Copy, Part
from kvtide.memory.pinning import PinnedArena
from kvtide.transfer.codec_kernels import CodecKernel
from kvtide.transfer.device import Gpu, Launch, Staging, StreamEvent
from kvtide.transfer.kernels import PageKernel
from kvtide.transfer.lane import Begun, IssuedCopy

_MOST_PAGES = 4096  # in one launch
_DMA_STREAMS = 2
_LONG_BYTES = 512 << 10  # copies of this size fill the link as they are


class Runs(NamedTuple):
    """Ranges of the arena which, laid end to end, are a part's slots."""

    offsets: Ints  # in the arena
    edges: Ints  # run i is the bytes [edges[i], edges[i + 1]) of the slots laid end to end

    @property
    def size_bytes(self) -> int:
        return int(self.edges[-1])

    def cut(self, start: int, stop: int) -> "Runs":
        """The runs of the bytes [start, stop), with edges that count from `start`."""
        first, last = int(self.edges.searchsorted(start, "right")) - 1, int(self.edges.searchsorted(stop))
        offsets, edges = self.offsets[first:last].copy(), self.edges[first : last + 1] - start
        offsets[0] -= edges[0]
        edges[0], edges[-1] = 0, stop - start
        return Runs(offsets, edges)


def coalesce(offsets: Ints, slot_bytes: int, slab_bytes: int, places: Ints | None = None) -> Runs:
    """Join adjacent slots into one DMA copy, except across slabs: the driver refuses a copy over two registrations.

    If the other side has gaps, `places` counts where each slot's bytes lie there, and they must follow too.
    """
    if slot_bytes >= _LONG_BYTES:
        return Runs(offsets, np.arange(0, (len(offsets) + 1) * slot_bytes, slot_bytes))
    slabs, begins = offsets // slab_bytes, np.empty(len(offsets) + 1, np.bool_)
    begins[0] = begins[-1] = True
    begins[1:-1] = (offsets[1:] - offsets[:-1] != slot_bytes) | (slabs[1:] != slabs[:-1])
    if places is not None:
        begins[1:-1] |= places[1:] - places[:-1] != 1
    (firsts,) = begins.nonzero()
    return Runs(offsets[firsts[:-1]], firsts * slot_bytes)


def split(offsets: Ints, places: Ints, sizes: Ints, slab_bytes: int, range_bytes: int) -> tuple[Ints, ...]:
    """Cut copies between `offsets` and `places` wherever they would run on into their slab's next pinned range."""
    room = range_bytes - offsets % slab_bytes % range_bytes
    if not (over := sizes > room).any():
        return offsets, places, sizes
    rest = split((offsets + room)[over], (places + room)[over], (sizes - room)[over], slab_bytes, range_bytes)
    return tuple(map(np.append, (offsets, places, np.minimum(sizes, room)), rest))


class StagedCopier:
    """Every page is read and written by a kernel, so fencing the kernels' stream fences the whole copy."""

    def __init__(self, pools: Sequence[Tensor], arena: PinnedArena, device: Gpu, staging: Staging) -> None:
        """`pools[g]` is uint8 [pages, fragments, fragment_bytes]."""
        self._device = device
        self._pipelines = {
            "offload": _Pipeline(pools, arena, device, staging, to_pool=False),
            "onboard": _Pipeline(pools, arena, device, staging, to_pool=True),
        }

    def fence(self) -> StreamEvent:
        return self._device.fence()

    def begin(self, copy: Copy, after: StreamEvent) -> Begun:
        steps = self._pipelines[copy.direction].issue(copy.parts, after)
        # The first step ends before the first piece. The second ends before the next piece, or before a wait.
        return next(steps) or next(steps) or partial(next, filter(None, steps))


class _Pipeline:
    """One direction's streams and ring.

    The methods that issue work yield before each piece and before each wait, where another thread may take over.
    """

    def __init__(
        self, pools: Sequence[Tensor], arena: PinnedArena, device: Gpu, staging: Staging, to_pool: bool
    ) -> None:
        self._arena = arena
        self._staging = staging
        self._to_pool = to_pool
        self._last_piece_packed = True  # every page of it
        self._kernels = {group: PageKernel(pool, to_pool) for group, pool in enumerate(pools) if len(pool)}
        self._codecs = {
            group: CodecKernel(pools[group], form, to_pool)
            for group, kernel in self._kernels.items()
            if kernel.unit_bytes > 1 and (form := PackedFormat.of(kernel.page_bytes))
        }
        self._stream = stream = device.stream()
        # A DMA engine stays with a stream that has work, and a step that reads its tokens back would wait for the whole
        # copy. So pieces take turns between two.
        self._dma_streams = deque(device.stream() for _ in range(_DMA_STREAMS))
        ring = stream.allocate(staging.pieces * staging.piece_bytes).view(staging.pieces, -1)
        self._pages, self._slots, self._tallies = stream.allocate(3 * 8 * _MOST_PAGES).view(torch.int64).view(3, -1)
        self._overflows = stream.allocate_on_host(_MOST_PAGES)
        self._spills = self._overflows.numpy().view(np.bool_)
        # Compiling takes seconds, and loading a kernel can stall the device: neither may happen while serving.
        for kernel in self._kernels.values():
            stream.launch(kernel.staged(self._pages, 0, 0, ring[0]))
            stream.launch(kernel.direct(self._pages, 0, self._slots))
        for codec in self._codecs.values():
            stream.launch(codec.staged(self._pages, 0, self._tallies, self._overflows, ring[0]))
        self._crossed = stream.record()  # the end of the latest DMA
        # Each piece with the event after which it may be filled again, the next one to use first.
        self._ring = deque((piece, self._crossed) for piece in ring)
        stream.synchronize()

    def issue(self, parts: Sequence[Part], after: StreamEvent) -> Iterator[IssuedCopy | None]:
        """The last thing that this yields is the issued copy."""
        try:
            self._stream.wait(after)
            unpacked: list[int] = []
            for part in parts:
                if part.packed_bytes:
                    yield from self._issue_packed(part, unpacked)
                else:
                    yield from self._issue_raw(part)
            yield IssuedCopy((self._stream.record(), self._crossed), unpacked)
        except Exception:
            # What was issued still runs, and the pages and slots are reused as soon as the failure is reported.
            for stream in (self._stream, *self._dma_streams):
                with suppress(Exception):  # this fails only on a lost device, where nothing runs any more
                    stream.synchronize()
            raise

    def _issue_raw(self, part: Part) -> Iterator[None]:
        kernel = self._kernels[part.group]
        size, runs = kernel.page_bytes, coalesce(part.offsets, kernel.page_bytes, self._arena.slab_bytes)
        if runs.size_bytes < len(runs.offsets) * self._staging.least_run_bytes:
            slabs, within = np.divmod(part.offsets, self._arena.slab_bytes)
            addresses = self._arena.device_addresses[slabs]
            if addresses.all() and not (within % kernel.unit_bytes).any():  # so the kernel can reach the slots
                yield from self._issue_direct(kernel, part.pages, addresses + within)
                return
        step = min(self._staging.piece_bytes, (_MOST_PAGES - 1) * size)
        for start in range(0, runs.size_bytes, step):
            yield
            stop, first = min(start + step, runs.size_bytes), start // size
            pages = part.pages[first : -(-stop // size)]
            move = partial(kernel.staged, self._pages, start - first * size, stop - first * size)
            if not self._to_pool:
                self._gather(pages, move)
            offsets, edges = runs.cut(start, stop)
            self._cross(offsets, edges[:-1], edges[1:] - edges[:-1], pages, move)

    def _issue_direct(self, kernel: PageKernel, pages: Ints, addresses: Ints) -> Iterator[None]:
        for first in range(0, len(pages), _MOST_PAGES):
            yield
            some = slice(first, first + _MOST_PAGES)
            self._stream.upload(self._pages, pages[some])
            self._stream.upload(self._slots, addresses[some])
            self._stream.launch(kernel.direct(self._pages, len(pages[some]), self._slots))

    def _issue_packed(self, part: Part, unpacked: list[int]) -> Iterator[None]:
        """Adds to `unpacked` the slots whose pages did not pack, and have gone to their fallbacks."""
        codec = self._codecs.get(part.group)
        step = min(self._staging.piece_bytes // self._kernels[part.group].page_bytes, _MOST_PAGES)
        if codec is None or not step:
            raise ValueError(f"group {part.group}'s pages are larger than a piece, or not aligned to 16-bit values")
        for first in range(0, len(part.pages), step):
            yield
            some = part.select(slice(first, first + step))
            move = partial(codec.staged, self._pages, len(some.pages), self._tallies, self._overflows)
            if self._to_pool:
                self._cross_packed(some, move)
            else:
                yield from self._store_piece(some, move, unpacked)

    def _store_piece(self, part: Part, move: Callable[[Tensor], Launch], unpacked: list[int]) -> Iterator[None]:
        """Pack one piece and send it. While pages pack, it is sent before it is known whether these have."""
        packed = self._gather(part.pages, move)
        sent = self._last_piece_packed
        if sent:
            self._cross_packed(part, move)
        yield
        packed.synchronize()
        spills = self._spills[: len(part.pages)].copy()
        self._last_piece_packed = not spills.any()
        if not sent and len(fits := (~spills).nonzero()[0]):
            self._cross_packed(part, move, fits)
        if not self._last_piece_packed:
            yield from self._issue_raw(part.select(spills).raw())
            unpacked += part.offsets[spills].tolist()

    def _cross_packed(self, part: Part, move: Callable[[Tensor], Launch], only: Ints | None = None) -> None:
        """Copy between a piece and its packed slots, or `only` the pages at those indices."""
        size = part.packed_bytes
        offsets = part.offsets if only is None else part.offsets[only]
        offsets, edges = coalesce(offsets, size, self._arena.slab_bytes, only)
        places = edges[:-1] if only is None else only[edges[:-1] // size] * size
        self._cross(offsets, places, edges[1:] - edges[:-1], part.pages, move)

    def _gather(self, pages: Ints, move: Callable[[Tensor], Launch]) -> StreamEvent:
        """Fill the next piece of the ring."""
        piece, emptied = self._ring[0]
        self._stream.upload(self._pages, pages)
        self._stream.wait(emptied)
        self._stream.launch(move(piece))
        self._ring[0] = piece, self._stream.record()
        return self._ring[0][1]

    def _cross(self, offsets: Ints, places: Ints, sizes: Ints, pages: Ints, move: Callable[[Tensor], Launch]) -> None:
        """Copy between the arena and `places` in the next piece, and turn the ring. Only an onboard then scatters."""
        (piece, ready), arena, dma = self._ring[0], self._arena, self._dma_streams[0]
        if arena.slab_bytes > arena.range_bytes:
            offsets, places, sizes = split(offsets, places, sizes, arena.slab_bytes, arena.range_bytes)
        in_arena, in_piece = arena.address + offsets, piece.data_ptr() + places
        targets, sources = (in_piece, in_arena) if self._to_pool else (in_arena, in_piece)
        dma.wait(ready)
        dma.wait(self._crossed)
        dma.copy(targets, sources, sizes)
        self._crossed = emptied = dma.record()
        if self._to_pool:
            self._stream.upload(self._pages, pages)
            self._stream.wait(self._crossed)
            self._stream.launch(move(piece))
            emptied = self._stream.record()
        self._ring[0] = piece, emptied
        self._ring.rotate(-1)
        self._dma_streams.rotate()
