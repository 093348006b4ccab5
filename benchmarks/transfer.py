"""Stores and loads on a GPU through a churned host tier, beside other ways to copy. Prints a Markdown table."""

import argparse
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from real_kv import SMOLLM2, real_kv
from tiers import OpenMover, Tiers
from torch import Tensor

from kvtide.core.packing import RAW, PackedFormat, Packing
from kvtide.transfer.cuda import CudaDevice
from kvtide.transfer.device import Device
from kvtide.transfer.open import open_mover

WAYS = ("kvtide", "one copy", "cuMemcpyBatchAsync", "copy_ loop")


class Case(NamedTuple):
    real: bool  # or else random bytes
    fragments: int
    fragment_bytes: int
    total_bytes: int


CASES = [
    Case(True, 1, 737_280, 1 << 30),  # SmolLM2's own pages
    Case(True, 1, 2 << 20, 1 << 30),
    Case(True, 1, 2 << 20, 256 << 20),
    Case(True, 64, 32 << 10, 1 << 30),
    Case(True, 64, 32 << 10, 256 << 20),
    Case(False, 64, 32 << 10, 1 << 30),
    Case(True, 64, 32 << 10, 32 << 20),
]


class Bench(NamedTuple):
    kv: Tensor  # bf16, on the device. It is repeated to fill a pool
    gpu: Device
    open_mover: OpenMover
    rounds: int = 7
    least_bytes: int = RAW.least_bytes

    def rates(self, case: Case) -> tuple[dict[str, list[float]], float]:
        """Each way's median GB/s of KV, as [store, load], and the share of kvtide's pages that packed.

        A random half of a pool with one tensor per layer moves. kvtide is timed from `offload` or `look_up` until its
        host tier has heard that the copy is done. The other ways get one pinned buffer, and keep no books.
        """
        size, random = case.fragments * case.fragment_bytes, np.random.default_rng(0)
        count = case.total_bytes // size
        want = self._pages(case, 2 * count)
        flat = want.transpose(0, 1).clone(memory_format=torch.contiguous_format)
        pool, stream = flat.transpose(0, 1), self.gpu.stream()
        host = stream.allocate_on_host(count * size)
        packing = Packing({size: PackedFormat.of(size).size_bytes}, self.least_bytes)

        def half() -> np.ndarray:
            return random.permutation(2 * count)[:count]

        def kvtide(load: bool) -> None:
            if load:
                tiers.load(keys, pages)
            else:
                keys[:] = tiers.store(pages)

        def copy(near: Tensor, far: Tensor, load: bool) -> None:
            (near if load else far).copy_(far if load else near, non_blocking=True)

        def one_copy(load: bool) -> None:
            copy(flat.view(-1)[: len(host)], host, load)

        def batch(load: bool) -> None:
            near = pool.data_ptr() + (pages[:, None] * pool.stride(0) + np.arange(case.fragments) * pool.stride(1))
            far = host.data_ptr() + np.arange(near.size) * case.fragment_bytes
            stream.copy(
                *((near.ravel(), far) if load else (far, near.ravel())), np.full(near.size, case.fragment_bytes)
            )
            stream.synchronize()

        def loop(load: bool) -> None:
            for page, slot in zip(pages.tolist(), host.view(count, *pool.shape[1:]), strict=True):
                for near, far in zip(pool[page], slot, strict=True):
                    copy(near, far, load)

        seconds, keys = np.zeros((self.rounds, len(WAYS), 2)), []
        with closing(Tiers(pool, 8 * case.total_bytes, packing, self.open_mover)) as tiers:
            tiers.grow()
            tiers.churn(half, random)
            tiers.host.counters.clear()
            for times in seconds:
                pages = half()
                for at, way in enumerate((kvtide, one_copy, batch, loop)):
                    times[at, 0] = self._seconds(partial(way, False))
                    if way is not one_copy:
                        pool[pages] = 0
                    times[at, 1] = self._seconds(partial(way, True))
                    if not torch.equal(pool, want):
                        raise RuntimeError(f"a round trip by {WAYS[at]} changed some pages")
            share = tiers.host.counters["packed_pages"] / (self.rounds * count)
        return dict(zip(WAYS, (count * size / np.median(seconds, axis=0) / 1e9).tolist(), strict=True)), share

    def step_seconds(self, budget_bytes: int, step: Callable[[], object]) -> tuple[list[float], list[float]]:
        """The times of a step alone, and while a tier is committed and pinned."""
        alone, beside = [self._seconds(step) for _ in range(30 * self.rounds)], []
        pool = self._pages(Case(True, 1, 4096, 0), 1)
        with closing(Tiers(pool, budget_bytes, RAW, self.open_mover)) as tiers, ThreadPoolExecutor(1) as thread:
            growth = thread.submit(tiers.grow)
            while not (beside and growth.done()):
                beside.append(self._seconds(step))
            growth.result()
        return alone, beside

    def _pages(self, case: Case, count: int) -> Tensor:
        shape, real = (count, case.fragments, case.fragment_bytes), self.kv.view(torch.uint8).flatten()
        size_bytes = count * case.fragments * case.fragment_bytes
        if case.real:
            return real.repeat(-(-size_bytes // len(real)))[:size_bytes].view(shape)
        generator = torch.Generator(real.device).manual_seed(0)
        return torch.randint(256, shape, dtype=torch.uint8, device=real.device, generator=generator)

    def _seconds(self, job: Callable[[], object]) -> float:
        self.gpu.fence().synchronize()
        start = time.perf_counter()
        job()
        self.gpu.fence().synchronize()
        return time.perf_counter() - start


def table(bench: Bench, cases: list[Case]) -> Iterator[str]:
    columns = ["data", "block", "MiB", "packed", *(f"{way}, GB/s" for way in WAYS), *(f"/ {way}" for way in WAYS[1:3])]
    yield f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
    for case in cases:
        rates, share = bench.rates(case)
        pairs = [*rates.values(), *(np.divide(rates["kvtide"], rates[way]) for way in WAYS[1:3])]
        cells = [
            "bf16 KV" if case.real else "random",
            f"{case.fragments} x {case.fragment_bytes:,}",
            f"{case.total_bytes >> 20}",
            f"{share:.0%}",
            *(f"{store:.2f} / {load:.2f}" for store, load in pairs),
        ]
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device. For a CPU, run: kvtide bench transfer")
    device = torch.device("cuda", torch.cuda.current_device())
    bench = Bench(real_kv(args.model, 1024).to(device, torch.bfloat16), CudaDevice(device), open_mover)
    print(f"{torch.cuda.get_device_name(device)}, store / load\n")
    for line in table(bench, CASES):
        print(line, flush=True)

    # Like a decode step: many short launches, each bound by reading its weights.
    weights = torch.randn(64, 4096, 8192, dtype=torch.bfloat16, device=device)
    batch = torch.randn(8192, 64, dtype=torch.bfloat16, device=device)
    alone, beside = bench.step_seconds(8 << 30, lambda: [layer @ batch for layer in weights])
    usual = np.median(alone)
    print(f"\nA step takes {usual * 1e3:.1f} ms. The longest of {len(beside)} while the tier grew by 8 GiB was delayed")
    print(f"by {(max(beside) - usual) * 1e3:.1f} ms, and the longest alone by {(max(alone[1:]) - usual) * 1e3:.1f} ms.")


if __name__ == "__main__":
    main()
