"""Keeps threads, and so the memory that they touch first, on a GPU's NUMA node."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")


@cache
def gpu_addresses() -> list[str]:
    """Return the PCI address of each GPU that the driver shows this process, found without starting CUDA."""
    return sorted(path.name for path in NVIDIA_GPUS.glob("*"))


@contextmanager
def near(pci_address: str | None) -> Iterator[None]:
    """Run this thread on a device's NUMA node, if it may run there. Threads that it starts meanwhile stay there."""
    allowed = os.sched_getaffinity(0)
    listing = PCI_DEVICES / str(pci_address) / "local_cpus"
    mask = int(listing.read_text().replace(",", ""), 16) if listing.exists() else 0
    os.sched_setaffinity(0, {cpu for cpu in allowed if mask >> cpu & 1} or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
