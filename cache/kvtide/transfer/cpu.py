"""Copies between a pool in host memory and the arena."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import cast

import numpy as np
from torch import Tensor

from kvtide.core.packing import PackedFormat
from kvtide.core.protocol.copy import Copy, Part
from kvtide.memory.pinning import PinnedArena
from kvtide.transfer.codec import pack, unpack
from kvtide.transfer.lane import Begun, IssuedCopy

# Only a huge memcpy bypasses the cache. Any other reads the lines that it is about to overwrite, and gets half as far
# on one core, so a part of this size or more is shared with a second thread.
_SHARED_BYTES = 8 << 20
# A smaller page costs more in Python than in copying, so several go at once, through a buffer that stays in the cache.
_SMALL_PAGE_BYTES = 64 << 10
_BUFFER_BYTES = 1 << 20  # with less, the two threads spend their time passing the GIL
# A raw copy of this size takes about as long as handing it to another thread and back.
_AT_ONCE_BYTES = 1 << 20


class CpuCopier:
    """numpy moves the bytes, without the GIL, so a copy is over once it has been issued."""

    def __init__(self, pools: Sequence[Tensor], arena: PinnedArena) -> None:
        """`pools[g]` is uint8 [pages, fragments, fragment_bytes]."""
        self._pools = [pool.numpy() for pool in pools]
        self._page_bytes = [pool.shape[1] * pool.shape[2] for pool in pools]
        self._arena = arena

    def fence(self) -> None:
        """On a CPU, compute has finished by the time its call returns."""

    def begin(self, copy: Copy, after: None) -> Begun:
        size_bytes = sum(len(part.pages) * self._page_bytes[part.group] for part in copy.parts)
        if size_bytes > _AT_ONCE_BYTES or any(part.packed_bytes for part in copy.parts):
            return partial(self.start, copy, after)
        return self.start(copy, after)

    def start(self, copy: Copy, after: None) -> IssuedCopy:
        unpacked = []
        for part in copy.parts:
            move = partial(self._move_packed if part.packed_bytes else self._move_raw, copy.direction == "offload")
            if len(part.pages) * self._page_bytes[part.group] < _SHARED_BYTES:
                unpacked += move(part)
                continue
            half = len(part.pages) // 2
            with ThreadPoolExecutor(1, "kvtide-copy") as second:
                other_half = second.submit(move, part.select(np.s_[half:]))
                unpacked += move(part.select(np.s_[:half])) + other_half.result()
        return IssuedCopy(unpacked=unpacked)

    def _move_packed(self, offload: bool, part: Part) -> list[int]:
        """Returns the slots whose pages did not pack."""
        pool, spills = self._pools[part.group], np.zeros(len(part.pages), np.bool_)
        form = cast(PackedFormat, PackedFormat.of(pool[0].size))
        for nth, (page, offset) in enumerate(zip(part.pages.tolist(), part.offsets.tolist(), strict=True)):
            slot = self._arena.bytes[offset : offset + part.packed_bytes]
            if offload:
                spills[nth] = not pack(pool[page].ravel(), slot, form)
            else:
                pool[page] = unpack(slot, form).reshape(pool.shape[1:])
        self._move_raw(offload, part.select(spills).raw())
        unpacked: list[int] = part.offsets[spills].tolist()
        return unpacked

    def _move_raw(self, offload: bool, part: Part) -> list[int]:
        pool, arena, page_bytes = self._pools[part.group], self._arena.bytes, self._page_bytes[part.group]
        shape = len(arena) - page_bytes + 1, *pool.shape[1:]
        slots = np.ndarray(shape, np.uint8, arena, strides=(1, pool.shape[2], 1))  # the slot at every offset
        order = part.pages.argsort()  # in a pool of one tensor per layer, neighbouring pages are then one stream
        ends = [(pool, part.pages[order]), (slots, part.offsets[order])]
        (source, there), (target, here) = ends if offload else ends[::-1]
        if page_bytes < _SMALL_PAGE_BYTES:
            fragment = np.dtype((np.void, pool.shape[2]))  # as one item, it costs numpy one step of its inner loop
            source, target = source.view(fragment)[..., 0], target.view(fragment)[..., 0]
            step = _BUFFER_BYTES // page_bytes
            for first in range(0, len(order), step):
                target[here[first : first + step]] = source[there[first : first + step]]
        else:
            for to, start in zip(here.tolist(), there.tolist(), strict=True):
                target[to] = source[start]
        return []
