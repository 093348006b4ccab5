"""The `Gpu` interface over CUDA: torch's streams and events, and the driver's pinning and batched copies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from kvtide.core.pages.arrays import Ints
from kvtide.transfer.device import Kernel, Launch, StreamEvent
from kvtide.transfer.driver import Driver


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


class CudaDevice:
    def __init__(self, device: torch.device) -> None:
        """`device` has an index, as a tensor's does."""
        self._device = device
        self._driver = Driver(device.index)
        gpu: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the PCI fields
        self.pci_address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"

    def register(self, address: int, size_bytes: int) -> int:
        return self._driver.register(address, size_bytes)

    def unregister(self, address: int) -> None:
        self._driver.unregister(address)

    def stream(self) -> CudaStream:
        return CudaStream(self._driver, self._device)

    def fence(self) -> CudaEvent:
        return CudaEvent(self._driver, torch.cuda.current_stream(self._device))
