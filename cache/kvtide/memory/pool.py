"""The device bytes of one rank."""

import torch
from torch import Tensor

from kvtide.errors import InputError, first_line
from kvtide.layout.groups import Layout


class Pool:
    """One flat buffer that all groups share.

    Page n of group g is the bytes [n * page_bytes[g], (n + 1) * page_bytes[g]). The groups' views overlap: the core
    decides which ranges belong to which group.
    """

    def __init__(
        self, layout: Layout, size_bytes: int, device: torch.device | str, memory: Tensor | None = None
    ) -> None:
        """`memory` is uint8 [at least size_bytes], from an engine that allocates its own cache."""
        self.layout = layout
        try:
            # Zeroed, because attention that masks a page's unwritten tail would still turn stray NaNs into NaN output.
            self.bytes = (
                torch.zeros(size_bytes, dtype=torch.uint8, device=device)
                if memory is None
                else memory.narrow(0, 0, size_bytes).zero_()
            )
        except RuntimeError as error:
            raise InputError(
                f"cannot allocate a pool of {size_bytes:,} bytes ({layout.tokens_in(size_bytes):,} tokens) "
                f"on {device}. Lower --device-tokens. The allocator said: {first_line(error)}."
            ) from error
        self.device = self.bytes.device

    def pages(self, group: int) -> Tensor:
        """A view of the whole pool as one group's pages, in the form that movers take: uint8 [pages, 1, page_bytes]."""
        page_bytes = self.layout.page_bytes[group]
        count = len(self.bytes) // page_bytes
        return self.bytes[: count * page_bytes].view(count, 1, page_bytes)


def free_device_bytes(device: torch.device | str) -> int:
    """Return the memory of a CUDA device that no process holds, once torch has handed back what it only caches."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
