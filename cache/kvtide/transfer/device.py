"""All that staging needs of a GPU. `cuda.py` is the real one; tests bring one that runs its streams out of order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from kvtide.core.packing import PIECE_BYTES
from kvtide.core.pages.arrays import Ints
from kvtide.memory.pinning import Registry


class Staging(NamedTuple):
    pieces: int = 3  # in each direction's ring
    # A multiple of 16. The link must not run dry while the rank holds the GIL for a millisecond or two.
    piece_bytes: int = 2 * PIECE_BYTES
    # Issuing a run by DMA takes as long as the link needs for 24 KiB, and a kernel on host memory is as fast at any
    # size. So a raw part whose runs are shorter than this, on average, goes straight between the pool and its slots.
    least_run_bytes: int = 32 << 10

    @property
    def device_bytes(self) -> int:
        """What a mover's two rings take."""
        return 2 * self.pieces * self.piece_bytes


@dataclass(frozen=True, eq=False)
class Kernel:
    """A Triton function, and what it is compiled for."""

    function: Any
    options: Mapping[str, int]


class Launch(NamedTuple):
    """In every launch of one kernel, the tensors have the same types and the same alignment, up to 16 bytes."""

    kernel: Kernel
    programs: int
    arguments: tuple[Tensor | int, ...]

    def __call__(self) -> Any:
        """Launch on the current stream, compiling if need be. Returns the compiled kernel."""
        return self.kernel.function[(self.programs,)](*self.arguments, **self.kernel.options)


class StreamEvent(Protocol):
    """A point in a stream."""

    def synchronize(self) -> None:
        """Block this thread until the stream has passed the point."""


class Stream(Protocol):
    """Work that runs later, in order. Only `wait` orders it against another stream's."""

    def allocate(self, size_bytes: int) -> Tensor:
        """Zeroed device memory, uint8 [size_bytes], that no other stream's unfinished work uses."""

    def allocate_on_host(self, size_bytes: int) -> Tensor:
        """Pinned memory, uint8 [size_bytes], which kernels write without waiting for the DMA engines."""

    def upload(self, table: Tensor, numbers: Ints) -> None:
        """Write a few thousand numbers to the start of `table` (int64 [n]). They are read before this returns."""

    def launch(self, launch: Launch) -> None: ...

    def copy(self, targets: Ints, sources: Ints, sizes: Ints) -> None:
        """A batch of DMA copies between addresses. No range may span two registered ones."""

    def record(self) -> StreamEvent: ...

    def wait(self, event: StreamEvent) -> None:
        """Hold back later work until `event` has passed. The calling thread does not wait."""

    def synchronize(self) -> None: ...


class Gpu(Registry, Protocol):
    def stream(self) -> Stream:
        """A new stream, beside the one that computes."""

    def fence(self) -> StreamEvent:
        """The present end of the calling thread's compute stream."""
