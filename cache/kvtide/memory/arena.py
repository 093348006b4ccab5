"""The host bytes of one node. This module must not import torch: the host tier's process stays small."""

import ctypes
import errno
import fcntl
import mmap
import os
from contextlib import suppress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvtide.memory.budget import read_memory, room_to_grow
from kvtide.memory.numa import gpu_addresses, near

_MADV_POPULATE_WRITE = 23
_POPULATE_BYTES = 4 << 20  # in one call, which holds up every thread that maps or unmaps memory

# mmap.madvise would hold the GIL while the kernel zeroes a whole slab. A call through ctypes releases it.
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Arena:
    """A memfd cut into equal slabs, as one process maps it.

    It has no name in any file system, so the kernel frees it with its last holder, however that holder ends. A slab
    costs nothing until it is committed.
    """

    def __init__(self, fd: int, slab_bytes: int, slabs: int) -> None:
        """Map an arena that another process created. The arena owns `fd` from here on."""
        size_bytes, file_bytes = slab_bytes * slabs, os.fstat(fd).st_size
        if file_bytes != size_bytes:
            raise ValueError(f"the arena holds {file_bytes:,} bytes, not {slabs:,} slabs of {slab_bytes:,}")
        self.fd = fd
        self.slab_bytes = slab_bytes
        self.slabs = slabs
        self.bytes = _map(fd, size_bytes)
        self._closed = False

    @classmethod
    def create(cls, slab_bytes: int, slabs: int) -> Self:
        if slab_bytes <= 0 or slab_bytes % 4096 or slabs < 0:
            raise ValueError(f"cannot make {slabs:,} slabs of {slab_bytes:,} bytes: a slab is a multiple of 4,096")
        fd = os.memfd_create("kvtide-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(fd, slab_bytes * slabs)
            # Shrinking would kill the other mappers with SIGBUS, and growing would break the budget.
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            return cls(fd, slab_bytes, slabs)
        except BaseException:
            os.close(fd)
            raise

    def slab(self, slab: int) -> NDArray[np.uint8]:
        if not 0 <= slab < self.slabs:
            raise IndexError(f"there is no slab {slab} in an arena of {self.slabs}")
        if self._closed:
            raise OSError(errno.EBADF, "the arena is closed")
        return self.bytes[slab * self.slab_bytes : (slab + 1) * self.slab_bytes]

    def commit(self, slab: int) -> None:
        """Back a slab with memory and enter it in this process's page tables, keeping its contents.

        Other threads run meanwhile. Raises OSError if the kernel refuses. Every rank reads every slab, so the slabs
        are spread over the GPUs' NUMA nodes in turn.
        """
        gpus = gpu_addresses()
        with near(gpus[slab % len(gpus)] if gpus else None):
            self._populate(slab)

    def has_room(self) -> bool:
        """Whether the node can spare another slab now."""
        return room_to_grow(read_memory()) >= self.slab_bytes

    def try_commit(self, slab: int) -> bool:
        """Commit a slab, unless the node cannot spare it or the kernel refuses."""
        with suppress(OSError):
            if self.has_room():
                self.commit(slab)
                return True
        return False

    def _populate(self, slab: int) -> None:
        view = self.slab(slab)
        start, stop = view.ctypes.data, view.ctypes.data + len(view)
        start -= start % mmap.PAGESIZE  # which changes it only where the kernel's pages are larger than 4 KiB
        steps = range(start, stop, _POPULATE_BYTES)
        if not any(_madvise(at, min(steps.step, stop - at), _MADV_POPULATE_WRITE) for at in steps):
            return
        code = ctypes.get_errno()
        if code != errno.EINVAL:
            raise OSError(code, f"cannot commit slab {slab} of {self.slab_bytes:,} bytes: {os.strerror(code)}")
        os.posix_fallocate(self.fd, slab * self.slab_bytes, self.slab_bytes)  # Linux before 5.14 lacks the advice

    def release(self, first_slab: int) -> None:
        """Hand the slabs from this one on back to the kernel. No process may have them pinned."""
        start = first_slab * self.slab_bytes
        top = self.bytes[start + -start % mmap.PAGESIZE :]
        if len(top) and _madvise(top.ctypes.data, len(top), mmap.MADV_REMOVE):
            code = ctypes.get_errno()
            raise OSError(code, f"cannot release the slabs from {first_slab} on: {os.strerror(code)}")

    def committed_bytes(self) -> int:
        """The memory behind the arena, as the kernel counts it."""
        return os.fstat(self.fd).st_blocks * 512

    def close(self) -> None:
        """Let go of the arena. The mapping ends with the last view of `bytes`, so that no view ever dangles."""
        if not self._closed:
            self._closed = True
            self.bytes = np.empty(0, np.uint8)
            os.close(self.fd)


def _map(fd: int, size_bytes: int) -> NDArray[np.uint8]:
    if size_bytes == 0:
        return np.empty(0, np.uint8)
    region = mmap.mmap(fd, size_bytes)
    # A core dump would read, and so commit, every slab. Huge pages would round the arena up past its budget.
    for advice in (mmap.MADV_DONTDUMP, mmap.MADV_NOHUGEPAGE):
        with suppress(OSError):  # a kernel built without the feature refuses the advice
            region.madvise(advice)
    return np.frombuffer(region, np.uint8)
