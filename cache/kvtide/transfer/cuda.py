"""The `Gpu` interface over CUDA: torch's streams and events, and the driver's pinning and batched copies."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from kvtide.core.pages.arrays import Ints
from kvtide.transfer.device import Kernel, Launch, StreamEvent

_REGISTER_PORTABLE_AND_MAPPED = 0x1 | 0x2
# CUmemcpyAttributes: read sources in stream order (1), two location hints of two ints each, and flags.
_IN_STREAM_ORDER = (c_int * 6)(1, 0, 0, 0, 0, 0)


class Driver:
    """The calls of the CUDA driver that torch does not offer, in a device's primary context, which torch uses too.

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


class CudaEvent:
    def __init__(self, driver: Driver, stream: torch.cuda.Stream) -> None:
        self._driver = driver
        with driver:
            # Blocking, so that a thread that waits for it sleeps and does not spin.
            self.event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            self.event.record(stream)

    def synchronize(self) -> None:
        with self._driver:
            self.event.synchronize()


class CudaStream:
    def __init__(self, driver: Driver, device: torch.device) -> None:
        self._driver = driver
        self._device = device
        # High priority, or a short gather would queue behind a long compute kernel while the link idles.
        self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self._handle = self._stream.cuda_stream
        self._compiled: dict[Kernel, tuple[Any, list[int]]] = {}

    def allocate(self, size_bytes: int) -> Tensor:
        with self._current():  # torch reuses freed memory only within the stream that it was allocated on
            return torch.zeros(size_bytes, dtype=torch.uint8, device=self._device)

    def allocate_on_host(self, size_bytes: int) -> Tensor:
        with self._current():
            return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

    def upload(self, table: Tensor, numbers: Ints) -> None:
        self._driver.upload(table.data_ptr(), numbers.tobytes(), self._handle)

    def launch(self, launch: Launch) -> None:
        """Only a kernel's first launch goes through torch and Triton's dispatch, which take longer than it runs."""
        kernel, programs, arguments = launch
        if kernel in self._compiled:
            compiled, constants = self._compiled[kernel]
            with self._driver:
                compiled[programs, 1, 1](*arguments, *constants, stream=self._handle)
        else:
            with self._current():
                constants = [kernel.options[name] for name in kernel.function.arg_names[len(arguments) :]]
                self._compiled[kernel] = launch(), constants

    def copy(self, targets: Ints, sources: Ints, sizes: Ints) -> None:
        self._driver.copy(targets, sources, sizes, self._handle)

    def record(self) -> CudaEvent:
        return CudaEvent(self._driver, self._stream)

    def wait(self, event: StreamEvent) -> None:
        with self._driver:
            self._stream.wait_event(cast(CudaEvent, event).event)

    def synchronize(self) -> None:
        with self._driver:
            self._stream.synchronize()

    @contextmanager
    def _current(self) -> Iterator[None]:
        with self._driver, torch.cuda.stream(self._stream):
            yield


class CudaDevice(Driver):
    def __init__(self, device: torch.device) -> None:
        """`device` has an index, as a tensor's does."""
        super().__init__(device.index)
        self._device = device
        gpu: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the PCI fields
        self.pci_address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"

    def stream(self) -> CudaStream:
        return CudaStream(self, self._device)

    def fence(self) -> CudaEvent:
        return CudaEvent(self, torch.cuda.current_stream(self._device))
