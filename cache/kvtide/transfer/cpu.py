"""Copies between a pool in host memory and the arena."""

from collections.abc import Sequence

from torch import Tensor

from kvtide.core.copies import Copy, Part
from kvtide.memory.pinning import PinnedArena
from kvtide.transfer.native import CopyPages


class CpuCopier:
    """Copies on the thread that calls `start`, with one native call a part or, failing that, one numpy call a page."""

    def __init__(self, pools: Sequence[Tensor], arena: PinnedArena, copy_pages: CopyPages | None) -> None:
        """`pools[g]` is uint8 [pages, fragments, fragment_bytes]."""
        self._pools = [pool.numpy() for pool in pools]
        self._arena = arena
        self._copy_pages = copy_pages

    def fence(self) -> None:
        """On a CPU, compute has finished by the time its call returns."""

    def start(self, copy: Copy, after: None) -> tuple[()]:
        for part in copy.parts:
            if self._copy_pages is None:
                self._copy_with_numpy(part, copy.direction == "offload")
            else:
                self._copy_natively(part, copy.direction == "offload", self._copy_pages)
        return ()

    def _copy_natively(self, part: Part, offload: bool, copy_pages: CopyPages) -> None:
        pool = self._pools[part.group]
        _, fragments, fragment_bytes = pool.shape
        # In a pool of one tensor per layer, neighbouring pages share cache lines of the page tables: go in their order.
        order = part.pages.argsort() if pool.strides[0] < pool.strides[1] else slice(None)
        pages = (pool.ctypes.data + part.pages[order] * pool.strides[0], pool.strides[1])
        slots = (self._arena.bytes.ctypes.data + part.offsets[order], fragment_bytes)
        (targets, target_stride), (sources, source_stride) = (slots, pages) if offload else (pages, slots)
        copy_pages(
            targets.ctypes.data,
            sources.ctypes.data,
            len(targets),
            target_stride,
            source_stride,
            fragments,
            fragment_bytes,
        )

    def _copy_with_numpy(self, part: Part, offload: bool) -> None:
        pool, host = self._pools[part.group], self._arena.bytes
        shape, page_bytes = pool.shape[1:], pool[0].size
        for page, offset in zip(part.pages.tolist(), part.offsets.tolist(), strict=True):
            slot = host[offset : offset + page_bytes].reshape(shape)
            if offload:
                slot[:] = pool[page]
            else:
                pool[page] = slot
