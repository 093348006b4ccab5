"""Chooses the mover for a pool's device."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kvtide.errors import InputError
from kvtide.memory.arena import Arena
from kvtide.memory.pinning import PinnedArena
from kvtide.transfer.background import BackgroundMover, Copier
from kvtide.transfer.checks import check_pools
from kvtide.transfer.cpu import CpuCopier
from kvtide.transfer.cuda import CudaDevice


def open_mover(pools: Sequence[Tensor], arena: Arena, on_done: Callable[[], None]) -> BackgroundMover:
    """A mover between `pools` and `arena`. The caller closes it.

    `pools[g]` is group g's pages, uint8 [pages, fragments, fragment_bytes], with any strides in the first two
    dimensions. A slot holds a page's fragments end to end. `on_done` is called, from any thread, whenever `poll` has
    something new. On CUDA an `Arena` object serves one mover at a time: a range can be registered only once.
    """
    pools = tuple(pools)
    check_pools(pools)
    device = pools[0].device
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"kvtide cannot move pages on {device}. Use cpu or cuda.")
    gpu = CudaDevice(device) if device.type == "cuda" else None
    pinned = PinnedArena(arena, gpu)
    try:
        copier: Copier[Any]
        if gpu is None:
            copier = CpuCopier(pools, pinned)
        else:
            from kvtide.transfer.staged import StagedCopier, Staging  # a CPU build of torch comes without Triton

            copier = StagedCopier(pools, pinned, gpu, Staging())
    except BaseException:
        pinned.close()
        raise
    return BackgroundMover(pools, pinned, copier, on_done)
