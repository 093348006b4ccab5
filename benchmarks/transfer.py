"""Stores and loads on a GPU through a churned host tier, beside other ways to copy. Prints Markdown tables.

A model's KV is repeated to fill a pool with one tensor for each layer. kvtide's time includes the bookkeeping of both
tiers, which are in one process. The other ways get one pinned buffer and do no bookkeeping. Every round trip is checked
bit for bit, and a figure is the median of five rounds. "alone" is one transfer on an idle link. "sustained" is two at a
time until 8 GiB have moved. "both ways" is that much in each direction at once, and its figure is their sum.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from real_kv import SMOLLM2, real_kv
from tables import print_table
from tiers import OpenMover, Tiers
from torch import Tensor

from kvtide.core.packing import RAW, PackedFormat, Packing
from kvtide.transfer.cuda import CudaDevice
from kvtide.transfer.device import Gpu
from kvtide.transfer.open import open_mover

WAYS = ("kvtide", "one copy", "cuMemcpyBatchAsync", "copy_ loop")
STORE, LOAD = False, True


MIB = 1 << 20


class Pace(NamedTuple):
    """Each phase is timed by itself. It has a queue for each direction that it lists, and they run at once."""

    name: str
    phases: tuple[tuple[bool, ...], ...]
    queue_bytes: int  # that each queue moves, in one transfer after another, and in one at least
    ways: tuple[str, ...] = WAYS[:3]


ALONE = Pace("alone", ((STORE,), (LOAD,)), 0, WAYS)
SUSTAINED = Pace("sustained", ((STORE, STORE), (LOAD, LOAD)), 4 << 30)
BOTH_WAYS = Pace("both ways", ((LOAD, LOAD, STORE, STORE),), 4 << 30)

# Each with the bytes of a transfer. The largest comes last, since it leaves whole slabs free for those after it.
LARGE = [(pace, 256 * MIB) for pace in (SUSTAINED, BOTH_WAYS, ALONE)] + [(ALONE, 1024 * MIB)]
SMALL = [(SUSTAINED, 32 * MIB), (ALONE, 32 * MIB)]
# By the block, as (fragments, fragment_bytes), and by the data. The second block is SmolLM2's own page.
CASES = {(64, 32 << 10): {"bf16 KV": SMALL + LARGE, "random": LARGE}, (1, 737_280): {"bf16 KV": LARGE}}


class Bench(NamedTuple):
    kv: Tensor  # bf16, on the device. It is repeated to fill a pool
    gpu: Gpu
    open_mover: OpenMover
    synchronize: Callable[[], None]  # with the stream that computes
    host_bytes: int
    pool_bytes: int = 2048 * MIB
    rounds: int = 5
    least_bytes: int = RAW.least_bytes

    def seconds(self, job: Callable[[], object]) -> float:
        self.synchronize()
        start = time.perf_counter()
        job()
        self.synchronize()
        return time.perf_counter() - start

    def steps_beside(self, step: Callable[[], object], work: Callable[[], object]) -> list[float]:
        """The time of each step for as long as another thread works."""
        with ThreadPoolExecutor(1) as thread:
            working, seconds = thread.submit(work), []
            while not (seconds and working.done()):
                seconds.append(self.seconds(step))
            working.result()
        return seconds

    def steps_beside_growth(self, step: Callable[[], object], page_bytes: int, budget_bytes: int) -> list[float]:
        pool = self.kv.new_zeros((1, 1, page_bytes), dtype=torch.uint8)
        with closing(Tiers(pool, budget_bytes, RAW, self.open_mover)) as tiers:
            return self.steps_beside(step, tiers.grow)


class Rig:
    """A pool with one tensor per layer, of which random pages move, and each way to move them."""

    def __init__(self, bench: Bench, fragments: int, fragment_bytes: int) -> None:
        self._bench, self._random, size = bench, np.random.default_rng(0), fragments * fragment_bytes
        self._flat = bench.kv.new_zeros((fragments, bench.pool_bytes // size, fragment_bytes), dtype=torch.uint8)
        self._pool, self._streams = self._flat.transpose(0, 1), [bench.gpu.stream() for _ in (STORE, LOAD)]
        self._pinned = self._streams[0].allocate_on_host(bench.pool_bytes // 2)
        packing = Packing({size: PackedFormat.of(size).size_bytes}, bench.least_bytes)
        self.tiers = Tiers(self._pool, bench.host_bytes, packing, bench.open_mover)
        self.tiers.grow()

    def fill(self, data: str) -> None:
        """Put new data in the pool, and churn the emptied host tier with it."""
        pool, real = self._pool, self._bench.kv.view(torch.uint8).flatten()
        if data == "random":
            self._flat.random_(generator=torch.Generator(pool.device).manual_seed(0))
        else:
            pool.copy_(real.repeat(-(-pool.numel() // len(real)))[: pool.numel()].view(pool.shape))
        self._want = pool.clone()
        self.tiers.host.pool.evict(self.tiers.host.pool.cached_bytes)
        self.tiers.churn(lambda: self.choose(2, self._bench.pool_bytes // 8), self._random)

    def choose(self, queues: int, transfer_bytes: int) -> np.ndarray:
        """Give each queue its pages."""
        count = transfer_bytes // self.tiers.page_bytes
        self._pages = self._random.permutation(len(self._pool))[: queues * count].reshape(queues, count)
        self._buffers, self._keys = self._pinned.split(count * self.tiers.page_bytes), [[] for _ in range(queues)]
        return self._pages

    def rates(self, pace: Pace, transfer_bytes: int) -> np.ndarray:
        """The median GB/s of KV, [ways, phases].

        kvtide is timed from the first `offload` or `look_up` until its host tier has heard that the last copy is done.
        """
        transfers = max(1, pace.queue_bytes // transfer_bytes)
        seconds = np.zeros((1 + self._bench.rounds, len(pace.ways), len(pace.phases)))  # the first is not counted
        for times in seconds:
            pages = self.choose(len(pace.phases[0]), transfer_bytes)
            for way, row in zip(pace.ways, times, strict=True):
                if loads := pace.phases[0].count(LOAD):  # something for them to load
                    self.prepare(way, (STORE,) * loads, 1)()
                for at, phase in enumerate(pace.phases):
                    for queue in np.flatnonzero(phase):
                        self._wipe(way, queue)
                    row[at] = self._bench.seconds(self.prepare(way, phase, transfers))
                if not torch.equal(self._pool, self._want):
                    raise RuntimeError(f"a round trip by {way} changed some pages")
        return transfers * pages.size * self.tiers.page_bytes / np.median(seconds[1:], axis=0) / 1e9

    def prepare(self, way: str, phase: tuple[bool, ...], transfers: int) -> Callable[[], None]:
        """Only kvtide does bookkeeping. The other ways get one pinned buffer, and their addresses beforehand."""
        if way == "kvtide":
            start = {STORE: self.tiers.store, LOAD: self.tiers.load}
            queues = zip(phase, self._pages, self._keys, strict=False)
            jobs = [chain(*(start[load](pages, keys) for _ in range(transfers))) for load, pages, keys in queues]
            return partial(self.tiers.run, jobs)
        if way == "copy_ loop":
            return partial(self._loop, *phase)
        batches = [(self._streams[load], self._batch(way, queue, load)) for queue, load in enumerate(phase)]

        def copy() -> None:
            for stream, batch in batches * transfers:
                stream.copy(*batch)
            for load in set(phase):
                self._streams[load].synchronize()

        return copy

    def close(self) -> None:
        self.tiers.close()

    def _batch(self, way: str, queue: int, load: bool) -> tuple[np.ndarray, ...]:
        pool, buffer = self._pool, self._buffers[queue]
        if way == "one copy":
            near, size = np.array([queue * len(buffer)]), len(buffer)
        else:
            near = (self._pages[queue, :, None] * pool.stride(0) + np.arange(pool.shape[1]) * pool.stride(1)).ravel()
            size = pool.shape[2]
        ends = buffer.data_ptr() + np.arange(len(near)) * size, pool.data_ptr() + near
        return *(ends[::-1] if load else ends), np.full(len(near), size)

    def _loop(self, load: bool) -> None:
        for page, slot in zip(self._pages[0].tolist(), self._buffers[0].view(-1, *self._pool.shape[1:]), strict=True):
            for near, far in zip(self._pool[page], slot, strict=True):
                (near if load else far).copy_(far if load else near, non_blocking=True)

    def _wipe(self, way: str, queue: int) -> None:
        """Zero what a load is about to bring back."""
        if way == "one copy":
            self._flat.view(-1).split(len(self._buffers[queue]))[queue].zero_()
        else:
            self._pool[self._pages[queue]] = 0


def rates_table(bench: Bench, cases: dict) -> Iterator[list[str]]:
    yield ["data", "block", "MiB", "pace", "packed", *WAYS, *(f"/ {way}" for way in WAYS[1:3])]
    for (fragments, fragment_bytes), by_data in cases.items():
        with closing(Rig(bench, fragments, fragment_bytes)) as rig:
            counters = rig.tiers.host.counters
            for data, runs in by_data.items():
                rig.fill(data)
                for pace, transfer_bytes in runs:
                    counters.clear()
                    rates = rig.rates(pace, transfer_bytes)
                    yield [
                        data,
                        f"{fragments} x {fragment_bytes:,}",
                        f"{transfer_bytes // MIB:,}",
                        pace.name,
                        f"{counters['packed_pages'] / (counters['packed_pages'] + counters['unpackable_pages']):.0%}",
                        *(" / ".join(f"{rate:.1f}" for rate in way) for way in rates),
                        *[""] * (len(WAYS) - len(rates)),
                        *(" / ".join(f"{ratio:.2f}" for ratio in rates[0] / way) for way in rates[1:3]),
                    ]


def steps_table(bench: Bench) -> Iterator[list[str]]:
    # Like a decode step: tokens go up, many short launches are each bound by reading weights, and tokens come back.
    weights = torch.randn(64, 4096, 8192, dtype=torch.bfloat16, device=bench.kv.device)
    embedding, tokens = weights[0].T.contiguous(), np.arange(64)

    def step() -> Tensor:
        batch = embedding[:, torch.as_tensor(tokens, device=weights.device)]
        return [layer @ batch for layer in weights][-1].argmax(0).cpu()

    def runs() -> Iterator[tuple[str, list[float]]]:
        yield "nothing", [bench.seconds(step) for _ in range(500)][1:]
        for slab_mib in (64, 871):  # the second is Nemotron-H's
            seconds = bench.steps_beside_growth(step, slab_mib * MIB, 4 << 30)
            yield f"the tier growing by 4 GiB, in slabs of {slab_mib} MiB", seconds
        with closing(Rig(bench._replace(host_bytes=4 << 30), *next(iter(CASES)))) as rig:
            rig.fill("bf16 KV")
            for name, phase in zip(("stores", "loads"), SUSTAINED.phases, strict=True):
                rig.prepare("kvtide", phase, 2)()
                for way in WAYS[:2]:
                    yield f"sustained {name} by {way}", bench.steps_beside(step, rig.prepare(way, phase, 64))

    yield ["beside", "steps", "median, ms", "longest, ms"]
    for name, seconds in runs():
        yield [name, f"{len(seconds):,}", f"{np.median(seconds) * 1e3:.2f}", f"{max(seconds) * 1e3:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host-gib", type=int, default=40, help="the host tier, which it commits in full")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--kv", help="a file that real_kv.py has saved, in place of a model")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device. For a CPU, run: kvtide bench transfer")
    device = torch.device("cuda", torch.cuda.current_device())
    kv = (torch.load(args.kv) if args.kv else real_kv(args.model, 1024)).to(device, torch.bfloat16)
    bench = Bench(kv, CudaDevice(device), open_mover, torch.cuda.current_stream().synchronize, args.host_gib << 30)
    print_table(f"GB/s of KV on {torch.cuda.get_device_name(device)}, store / load", rates_table(bench, CASES))
    print_table("A step that is like decoding", steps_table(bench))


if __name__ == "__main__":
    main()
