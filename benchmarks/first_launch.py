"""The time from a mover's `submit` to its first launch or DMA, on a stand-in for a GPU whose calls do nothing.

python benchmarks/first_launch.py

It needs no GPU, and so leaves out the time of CUDA's own calls.
"""

import threading
import time
from contextlib import closing

import numpy as np
import torch
from tables import print_table

from kvtide.core.packing import PackedFormat
from kvtide.core.protocol.copy import Copy, Part
from kvtide.memory.arena import Arena
from kvtide.transfer.device import Staging
from kvtide.transfer.open import staged_mover

PAGES, SHAPE, SLAB_BYTES, SLABS = 128, (64, 4096), 16 << 20, 8
COPIES, IDLE_S = 200, 0.005


class IdleGpu:
    """A device, its streams and its events in one. It notes the time of each launch and DMA."""

    def __init__(self):
        self.launched_s = []

    def launch(self, *_):
        self.launched_s.append(time.perf_counter())

    def allocate(self, size_bytes):
        return torch.zeros(size_bytes, dtype=torch.uint8)

    def register(self, address, size_bytes):
        return address

    def nothing(self, *_):
        return self

    copy, allocate_on_host = launch, allocate
    stream = fence = record = wait = upload = synchronize = unregister = nothing


def measure():
    """The median µs for each kind of copy. Pages and slots are scattered, and the mover is idle before each."""
    random, gpu, done = np.random.default_rng(0), IdleGpu(), threading.Event()
    page_bytes = SHAPE[0] * SHAPE[1]
    pool = torch.empty(4 * PAGES, *SHAPE, dtype=torch.uint8)
    medians = {}
    with (
        closing(Arena.create(SLAB_BYTES, SLABS)) as arena,
        closing(staged_mover([pool], arena, done.set, gpu, Staging())) as mover,
    ):
        mover.grow(SLABS)
        mover.arena.wait(range(SLABS))
        for packed_bytes in PackedFormat.of(page_bytes).size_bytes, 0:
            for direction in "offload", "onboard":
                seconds = []
                for _ in range(COPIES):
                    slots = random.permutation(SLABS * SLAB_BYTES // page_bytes) * page_bytes
                    part = Part(0, random.permutation(len(pool))[:PAGES], slots[:PAGES], packed_bytes)
                    if packed_bytes and direction == "offload":
                        part = part._replace(fallbacks=slots[-PAGES:])
                    copy = Copy(0, direction, (part,))
                    done.clear()
                    gpu.launched_s.clear()
                    time.sleep(IDLE_S)
                    start_s = time.perf_counter()
                    mover.submit(copy)
                    done.wait()
                    assert mover.poll()[0].ok
                    seconds.append(gpu.launched_s[0] - start_s)
                medians[f"{direction}, {'packed' if packed_bytes else 'raw'}"] = np.median(seconds) * 1e6
    return medians


if __name__ == "__main__":
    print_table(f"{PAGES} pages", [("copy", "median, µs"), *((name, f"{us:.1f}") for name, us in measure().items())])
