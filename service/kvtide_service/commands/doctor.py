"""`kvtide doctor`: checks of what the service needs from this machine."""

import resource
from collections.abc import Iterator
from contextlib import closing
from typing import Literal, NamedTuple

import torch

from kvtide.core.pages.slabs import HOST_SLAB_BYTES
from kvtide.errors import InputError
from kvtide.memory.arena import Arena
from kvtide.memory.budget import SMALL_TIER_BYTES, NodeMemory, read_memory, resolve_budget
from kvtide.memory.numa import gpu_addresses
from kvtide.transfer.bench import bench_transfer
from kvtide.transfer.cuda import CudaDevice
from kvtide_service.commands.show import out, print_json, size, table
from kvtide_service.limits import MAX_CONNECTIONS

COPY_BYTES = 64 << 20
SLOW_LINK_GBPS = 16  # PCIe 4 x16 gives about 25, and half of its lanes about 12
TO_RAISE = {
    "available_share": "Free memory on the node, or set --host-size.",
    "cgroup": "Raise the container's memory limit.",
    "ray_threshold": "Free memory on the node.",
}


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warning", "failed"]
    observed: str
    advice: str = ""


def doctor(ranks: int | None, host_size_bytes: int | None, *, as_json: bool) -> bool:
    """Print the findings. Returns whether the service can run here."""
    memory = read_memory()
    gpus = torch.cuda.device_count()
    findings = [gpu(gpus), *budget(memory, ranks or gpus or 1, host_size_bytes), arena(), open_files()]
    for index in range(gpus):
        findings += [pinning(index), link(f"cuda:{index}")]
    if not gpus:
        findings.append(link("cpu"))
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        rows = ((found.check, found.verdict, f"{found.observed}. {found.advice}") for found in findings)
        out.print(table(("", "", ""), rows, (0, 1, 2)))
    return all(finding.verdict != "failed" for finding in findings)


def gpu(gpus: int) -> Finding:
    if gpus:
        cards = map(torch.cuda.get_device_properties, range(gpus))
        return Finding("gpu", "ok", "; ".join(f"{card.name} with {size(card.total_memory)}" for card in cards))
    if not gpu_addresses():
        advice = "Ranks will run on CPUs. For GPUs, install NVIDIA's driver, and give the container its devices."
        return Finding("gpu", "warning", "no NVIDIA GPU was found, so pinned memory was not tested", advice)
    if torch.version.cuda is None:
        return Finding(
            "gpu", "failed", f"torch {torch.__version__} was built without CUDA", "Install a CUDA build of torch."
        )
    advice = f"Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {torch.version.cuda} or later."
    return Finding("gpu", "failed", "the NVIDIA driver lists a GPU, but torch cannot use it", advice)


def budget(memory: NodeMemory, ranks: int, host_size_bytes: int | None) -> Iterator[Finding]:
    limits = "; ".join(
        f"{size(limit.used_bytes)} of a {size(limit.limit_bytes)} limit is in use" for limit in memory.cgroups
    )
    free = f"the node has {size(memory.available_bytes)} of {size(memory.total_bytes)} available"
    yield Finding("cgroup", "ok", f"{limits or 'no container memory limit was found'}; {free}")
    found = resolve_budget(memory, ranks=ranks, host_size_bytes=host_size_bytes)
    if found.bytes < (SMALL_TIER_BYTES + 1 if host_size_bytes is None else host_size_bytes):
        yield Finding("budget", "warning", found.explain(), TO_RAISE[found.bound_by])
    else:
        yield Finding("budget", "ok", found.explain())


def arena() -> Finding:
    try:
        with closing(Arena.create(HOST_SLAB_BYTES, 1)) as trial:
            trial.commit(0)
            committed = trial.committed_bytes()
            trial.release(0)
            left = trial.committed_bytes()
    except OSError as error:
        return Finding("arena", "failed", str(error), "Let the container use memfd_create and madvise.")
    observed = f"a test allocated {size(committed)} of shared memory, and {size(left)} remained after freeing it"
    if left:
        return Finding("arena", "warning", observed, "Lowering the host budget will not free memory.")
    return Finding("arena", "ok", observed)


def open_files() -> Finding:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    observed = f"a process may open {most:,} files"
    if most < 2 * MAX_CONNECTIONS:
        return Finding("files", "warning", observed, f"Raise the hard limit (ulimit -Hn) to {2 * MAX_CONNECTIONS:,}.")
    return Finding("files", "ok", observed)


def pinning(index: int) -> Finding:
    check = f"pinning cuda:{index}"
    try:
        with closing(Arena.create(HOST_SLAB_BYTES, 1)) as trial:
            trial.commit(0)
            device = CudaDevice(torch.device("cuda", index))
            device.register(trial.bytes.ctypes.data, HOST_SLAB_BYTES)
            device.unregister(trial.bytes.ctypes.data)
    except (OSError, RuntimeError) as error:
        return Finding(check, "failed", str(error), "Raise the memlock limit (ulimit -l), or set --host-size 0.")
    return Finding(check, "ok", f"the driver pinned {size(HOST_SLAB_BYTES)} of shared memory")


def link(device: str) -> Finding:
    check = f"link {device}"
    try:
        row = next(bench_transfer(device, COPY_BYTES))
    except (InputError, OSError, RuntimeError) as error:
        return Finding(check, "failed", str(error), "Run `kvtide bench transfer` to repeat this test.")
    observed = f"copies run at {row.limit_gbps:.1f} GB/s, and {size(COPY_BYTES)} of test KV came back intact"
    if device != "cpu" and row.limit_gbps < SLOW_LINK_GBPS:
        return Finding(check, "warning", observed, "Check the PCIe generation and width with `nvidia-smi -q`.")
    return Finding(check, "ok", observed)
