"""Chooses the mover for a pool's device."""

from collections.abc import Callable, Sequence

from torch import Tensor

from kvtide.errors import InputError
from kvtide.memory.arena import Arena
from kvtide.memory.numa import near
from kvtide.memory.pinning import PinnedArena
from kvtide.transfer.background import BackgroundMover
from kvtide.transfer.checks import check_pools
from kvtide.transfer.cpu import CpuCopier
from kvtide.transfer.cuda import CudaDevice
from kvtide.transfer.device import Gpu, Staging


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
    if device.type == "cpu":
        pinned = PinnedArena(arena, None)
        return BackgroundMover(pools, pinned, CpuCopier(pools, pinned), on_done)
    gpu = CudaDevice(device)
    with near(gpu.pci_address):
        return staged_mover(pools, arena, on_done, gpu, Staging())


def staged_mover(
    pools: Sequence[Tensor], arena: Arena, on_done: Callable[[], None], device: Gpu, staging: Staging
) -> BackgroundMover:
    """A staging mover, on a real GPU or a simulated one."""
    from kvtide.transfer.staged import StagedCopier  # a CPU build of torch comes without Triton

    pinned = PinnedArena(arena, device)
    try:
        return BackgroundMover(pools, pinned, StagedCopier(pools, pinned, device, staging), on_done)
    except BaseException:
        pinned.close()
        raise
