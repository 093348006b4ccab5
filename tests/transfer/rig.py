"""A mover of any kind with its pools and arena, and a plain model of what they should hold."""

import threading

import numpy as np
import pytest
import torch

from kvtide.core.protocol.copy import Copy, Part
from kvtide.memory.arena import Arena
from kvtide.transfer.cuda import CudaDevice
from kvtide.transfer.device import Staging
from kvtide.transfer.open import open_mover, staged_mover
from transfer.lazy_device import LazyDevice

SLAB, SLABS, PAGES = 8 * 4096, 4, 12

# A ring so small that most copies go round it several times, and many pages are larger than a piece.
STAGINGS = {"staged": Staging(2, 4112, least_run_bytes=0), "direct": Staging(2, 4112, least_run_bytes=SLAB + 1)}
LAZY = ["staged", "direct"]
GPU = [pytest.param(f"{name} on cuda", marks=pytest.mark.gpu) for name in LAZY]
KINDS = ["cpu", *LAZY, *GPU]


def random_pool(fragments, fragment_bytes, device="cpu", by_layer=True, lead=0, gap=0):
    """uint8 [PAGES, fragments, fragment_bytes], which starts `lead` bytes into its storage."""
    shape = (fragments, PAGES) if by_layer else (PAGES, fragments)
    size = lead + PAGES * fragments * (fragment_bytes + gap)
    flat = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size)).to(device)
    pool = flat[lead:].view(*shape, -1)[:, :, :fragment_bytes]
    return pool.transpose(0, 1) if by_layer else pool


def part(pages, offsets, group=0):
    return Part(group, np.array(pages, np.int64), np.array(offsets, np.int64))


def storage(pool):
    return torch.empty(0, dtype=torch.uint8, device=pool.device).set_(pool.untyped_storage())


class Rig:
    def __init__(self, kind, shapes, eagerness=0.5, staging=None, **form):
        name, _, device = kind.partition(" on ")
        self.pools = [random_pool(*shape, device or "cpu", **form) for shape in shapes]
        self.arena = Arena.create(SLAB, SLABS)
        self.arena.bytes[:] = np.random.default_rng(1).integers(256, size=SLAB * SLABS)
        self.want_arena = self.arena.bytes.copy()
        self.want_pools = [
            storage(pool).cpu().clone().as_strided(pool.shape, pool.stride(), pool.storage_offset())
            for pool in self.pools
        ]
        self.woken = threading.Semaphore(0)
        if kind == "cpu":
            self.mover = open_mover(self.pools, self.arena, self.woken.release)
            return
        self.device = CudaDevice(self.pools[0].device) if device else LazyDevice(eagerness)
        self.mover = staged_mover(self.pools, self.arena, self.woken.release, self.device, staging or STAGINGS[name])

    def reports(self, count):
        for _ in range(count):
            assert self.woken.acquire(timeout=60)
        self.polled = self.mover.poll()
        return {report.id: report.ok for report in self.polled}

    def run(self, direction, *parts):
        """Whether the copy succeeded. If so, the model follows it."""
        copy = Copy(0, direction, parts)
        self.mover.submit(copy)
        succeeded = self.reports(1)[0]
        if succeeded:
            self.expect(copy)
        return succeeded

    def expect(self, copy):
        for group, pages, offsets, _, _ in copy.parts:
            for page, offset in zip(pages, offsets, strict=True):
                want = self.want_pools[group][page]
                slot = torch.from_numpy(self.want_arena[offset : offset + want.numel()]).view(want.shape)
                slot.copy_(want) if copy.direction == "offload" else want.copy_(slot)

    def matches(self):
        """Whether every byte is as the model says, those between and around the pages included."""
        pools = zip(self.pools, self.want_pools, strict=True)
        return np.array_equal(self.arena.bytes, self.want_arena) and all(
            torch.equal(storage(pool).cpu(), storage(want)) for pool, want in pools
        )

    def close(self):
        self.mover.close()
        self.arena.close()
