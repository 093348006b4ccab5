"""The bookkeeping of a lone store and a lone load in a full host tier: before the mover has the copy, and after.

python benchmarks/before_launch.py [--toy]

Times are the CPU's, for the rank and the host tier together. The messages between them are calls here, and the mover
is a stand-in that copies nothing. So it needs no GPU, and only the pages that the tier moves take any memory.
A store's time includes giving its pages new keys, which a rank has done earlier.
"""

import argparse
import time
from contextlib import closing

import numpy as np
import torch
from tables import arguments_for, print_table
from tiers import Tiers

from kvtide.core.packing import RAW, Packing
from kvtide.core.protocol.copy import Report

PAGE_BYTES, POOL_PAGES = 2 << 20, 1024
SIZES = 16, 128
FULL, TOY = {"host_bytes": 40 << 30, "rounds": 300}, {"host_bytes": 4 << 30, "rounds": 3}


class TimingMover:
    def __init__(self, pools, arena, on_done):
        self.submitted_s, self._on_done, self._reports = 0.0, on_done, []

    def submit(self, copy):
        self.submitted_s = time.thread_time()
        self._reports.append(Report(copy.id, True))
        self._on_done()

    def poll(self):
        reports, self._reports = self._reports, []
        return reports

    def grow(self, slabs):
        pass

    def close(self):
        pass


def timed(tiers, job):
    """Microseconds until the mover has the copy, and from then until the host tier is done with it."""
    start_s = time.thread_time()
    tiers.run([job])
    return 1e6 * (tiers.mover.submitted_s - start_s), 1e6 * (time.thread_time() - tiers.mover.submitted_s)


def measure(packing, host_bytes, rounds):
    """Stores of both sizes come in random order. Returns [rounds, store or load, before or after] for each size."""
    pool = torch.empty(POOL_PAGES, 1, PAGE_BYTES, dtype=torch.uint8, device="meta")
    random, times = np.random.default_rng(0), {size: [] for size in SIZES}
    with closing(Tiers(pool, host_bytes, packing, TimingMover)) as tiers:
        tiers.host.committed(tiers.arena.slabs)
        tiers.run([iter(())])  # passes the grant on
        tiers.churn(lambda: [random.permutation(POOL_PAGES)[: max(SIZES)]], random)
        for size in random.permutation(SIZES * rounds):
            pages, keys = random.permutation(POOL_PAGES)[:size], []
            times[size].append([timed(tiers, start(pages, keys)) for start in (tiers.store, tiers.load)])
    return times


def table(host_bytes, rounds):
    yield "slots", "pages", "copy", "before the mover has it: median, us", "p99", "after it has ended: median, us"
    for name, packing in ("raw", RAW), ("packed", Packing.of_sizes([PAGE_BYTES])):
        for size, times in measure(packing, host_bytes, rounds).items():
            for copy, (before, after) in zip(("store", "load"), np.transpose(times, (1, 2, 0)), strict=True):
                figures = *np.percentile(before, [50, 99]), np.median(after)
                yield name, f"{size}", copy, *(f"{figure:,.0f}" for figure in figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments = arguments_for(parser, {"copies": table}, FULL, TOY)
    print_table("copies of pages of 2 MiB", table(arguments.host_bytes, arguments.rounds))


if __name__ == "__main__":
    main()
