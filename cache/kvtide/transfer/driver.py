"""The few calls of the CUDA driver that torch does not offer."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

from kvtide.core.pages.arrays import Ints

_REGISTER_PORTABLE_AND_MAPPED = 0x1 | 0x2
# CUmemcpyAttributes: read sources in stream order (1), two location hints of two ints each, and flags.
_IN_STREAM_ORDER = (c_int * 6)(1, 0, 0, 0, 0, 0)


class Driver:
    """The driver, for the primary context of one device, which is the context that torch uses.

    `with driver:` binds the context to this thread. A new thread has none, and the runtime would make one on device 0.
    """

    def __init__(self, device_index: int, library: str = "libcuda.so.1") -> None:
        self._library = ctypes.CDLL(library)
        # Binding never waits, so it keeps the GIL: getting that back from a busy rank can take milliseconds.
        self._holding_gil = ctypes.PyDLL(library)
        self._context, device = c_void_p(), c_int()
        self._call("cuInit", c_uint(0))
        self._call("cuDeviceGet", byref(device), c_int(device_index))
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)

    def __enter__(self) -> None:
        self._check("cuCtxPushCurrent_v2", self._holding_gil.cuCtxPushCurrent_v2(self._context))

    def __exit__(self, *exception: object) -> None:
        self._check("cuCtxPopCurrent_v2", self._holding_gil.cuCtxPopCurrent_v2(byref(c_void_p())))

    def register(self, address: int, size_bytes: int) -> int:
        mapped = c_uint64()
        with self:
            flags = c_uint(_REGISTER_PORTABLE_AND_MAPPED)
            self._call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size_bytes), flags)
            try:
                self._call("cuMemHostGetDevicePointer_v2", byref(mapped), c_void_p(address), c_uint(0))
            except RuntimeError:
                self.unregister(address)
                raise
        return mapped.value

    def unregister(self, address: int) -> None:
        with self:
            self._call("cuMemHostUnregister", c_void_p(address))

    def upload(self, target: int, data: bytes, stream: int) -> None:
        """Queue a write of at most 64 KiB. The driver puts so few bytes among its commands, so they wait for no DMA."""
        with self:
            self._call("cuMemcpyHtoDAsync_v2", c_uint64(target), data, c_size_t(len(data)), c_void_p(stream))

    def copy(self, targets: Ints, sources: Ints, sizes: Ints, stream: int) -> None:
        """Queue copies between addresses on a stream, which must not be the default one."""
        columns = np.array([targets, sources, sizes], np.uint64)
        first = columns.ctypes.data
        arrays = [c_void_p(first + column * columns.strides[0]) for column in range(3)]
        batch = (*arrays, c_size_t(len(sizes)), _IN_STREAM_ORDER, byref(c_size_t(0)), c_size_t(1))
        with self:
            if hasattr(self._library, "cuMemcpyBatchAsync_v2"):  # CUDA 13
                self._call("cuMemcpyBatchAsync_v2", *batch, c_void_p(stream))
            elif hasattr(self._library, "cuMemcpyBatchAsync"):  # CUDA 12.8, which also says which copy was refused
                self._call("cuMemcpyBatchAsync", *batch, byref(c_size_t()), c_void_p(stream))
            else:
                for target, source, size in columns.T.tolist():
                    self._call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), c_void_p(stream))

    def _call(self, name: str, *arguments: object) -> None:
        self._check(name, getattr(self._library, name)(*arguments))

    def _check(self, name: str, status: int) -> None:
        if status:
            text = c_char_p()
            self._library.cuGetErrorName(status, byref(text))
            raise RuntimeError(f"{name} failed with {(text.value or b'an unknown error').decode()} ({status})")
