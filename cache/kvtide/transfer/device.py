"""All that staging needs of a GPU. `cuda.py` is the real one; tests bring one that runs its streams out of order."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from kvtide.core.arrays import Ints
from kvtide.core.packing import PIECE_BYTES
from kvtide.memory.pinning import Registry


class Staging(NamedTuple):
    pieces: int = 3  # in each direction's ring
    piece_bytes: int = PIECE_BYTES  # a multiple of 16
    # On an H100, batched DMA of 32 KiB runs reaches 70% of the link, and a kernel on host memory 90% at any size. So
    # a raw part whose runs are shorter than this, on average, goes straight between the pool and its slots.
    least_run_bytes: int = 64 << 10

    @property
    def device_bytes(self) -> int:
        """What a mover's two rings take."""
        return 2 * self.pieces * self.piece_bytes


class Event(Protocol):
    """A point in a stream."""

    def synchronize(self) -> None:
        """Block this thread until the stream has passed the point."""


class Stream(Protocol):
    """Work that runs later, in order. Only `wait` orders it against another stream's."""

    def allocate(self, size_bytes: int) -> Tensor:
        """Device memory, uint8 [size_bytes], that no other stream's unfinished work uses."""

    def allocate_on_host(self, size_bytes: int) -> Tensor:
        """Pinned memory, uint8 [size_bytes], which kernels write without waiting for the DMA engines."""

    def upload(self, numbers: Ints) -> Tensor:
        """A device copy of `numbers`, for later work on this stream only."""

    def launch(self, kernel: Callable[[], None]) -> None: ...

    def copy(self, targets: Ints, sources: Ints, sizes: Ints) -> None:
        """A batch of DMA copies between addresses. No range may span two registered ones."""

    def record(self) -> Event: ...

    def wait(self, event: Event) -> None:
        """Hold back later work until `event` has passed. The calling thread does not wait."""

    def synchronize(self) -> None: ...


class Device(Registry, Protocol):
    def stream(self) -> Stream:
        """A new stream, beside the one that computes."""

    def fence(self) -> Event:
        """The present end of the calling thread's compute stream."""
