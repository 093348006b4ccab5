"""Stores and loads on a GPU through a churned host tier, beside other ways to copy. Prints Markdown tables."""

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
from kvtide.transfer.device import Device
from kvtide.transfer.open import open_mover

WAYS = ("kvtide", "one copy", "cuMemcpyBatchAsync", "copy_ loop")
STORE, LOAD = False, True


class Case(NamedTuple):
    real: bool  # or else random bytes
    fragments: int
    fragment_bytes: int
    total_bytes: int


def cases_of(total_bytes: int) -> list[Case]:
    # The first has SmolLM2's own pages.
    return [Case(True, 1, 737_280, total_bytes), *(Case(real, 64, 32 << 10, total_bytes) for real in (True, False))]


CASES = [*cases_of(256 << 20), Case(True, 64, 32 << 10, 32 << 20)]


class Pace(NamedTuple):
    """Each phase is timed by itself. It has a queue for each direction that it lists, and they run at once."""

    title: str
    phases: tuple[tuple[bool, ...], ...]
    queue_bytes: int  # that each queue moves, in one transfer after another, and in one at least
    ways: tuple[str, ...] = WAYS[:3]
    cases: list[Case] = CASES


PACES = {
    "single": Pace(
        "One transfer on an idle link, store / load", ((STORE,), (LOAD,)), 0, WAYS, cases_of(1 << 30) + CASES
    ),
    "sustained": Pace("8 GiB, two transfers at a time, store / load", ((STORE, STORE), (LOAD, LOAD)), 4 << 30),
    "duplex": Pace("8 GiB each way at once, both together", ((LOAD, LOAD, STORE, STORE),), 4 << 30),
}


class Rig:
    """A pool with one tensor per layer, of which random pages move, and each way to move them."""

    def __init__(self, bench: "Bench", case: Case, phase: tuple[bool, ...]) -> None:
        """The host tier is churned by as many stores at once as `phase` has."""
        queues, stores = len(phase), phase.count(STORE)
        size, self._random = case.fragments * case.fragment_bytes, np.random.default_rng(0)
        self.count = case.total_bytes // size
        self.want = bench.pages(case, max(2, queues) * self.count)
        self._flat = self.want.transpose(0, 1).clone(memory_format=torch.contiguous_format)
        self.pool, self._streams = self._flat.transpose(0, 1), [bench.gpu.stream() for _ in (STORE, LOAD)]
        self._buffers = [self._streams[0].allocate_on_host(self.count * size) for _ in range(queues)]
        self.keys = [[] for _ in range(queues)]
        packing = Packing({size: PackedFormat.of(size).size_bytes}, bench.least_bytes)
        self.tiers = Tiers(self.pool, 8 * stores * case.total_bytes, packing, bench.open_mover)
        self.tiers.grow()
        self.tiers.churn(lambda: self.shuffle()[:stores], self._random)

    def shuffle(self) -> np.ndarray:
        """Choose each queue's pages."""
        self.pages = self._random.permutation(len(self.pool)).reshape(-1, self.count)[: len(self.keys)]
        return self.pages

    def prepare(self, way: str, phase: tuple[bool, ...], transfers: int) -> Callable[[], None]:
        """Only kvtide keeps books. The other ways get one pinned buffer a queue, and their addresses beforehand."""
        if way == "kvtide":
            queues = list(zip(phase, self.pages, self.keys, strict=False))
            start = {STORE: self.tiers.store, LOAD: self.tiers.load}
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
        pool, buffer = self.pool, self._buffers[queue]
        if way == "one copy":
            near, size = np.array([queue * len(buffer)]), len(buffer)
        else:
            near = (self.pages[queue, :, None] * pool.stride(0) + np.arange(pool.shape[1]) * pool.stride(1)).ravel()
            size = pool.shape[2]
        ends = buffer.data_ptr() + np.arange(len(near)) * size, pool.data_ptr() + near
        return *(ends[::-1] if load else ends), np.full(len(near), size)

    def _loop(self, load: bool) -> None:
        for page, slot in zip(self.pages[0].tolist(), self._buffers[0].view(-1, *self.pool.shape[1:]), strict=True):
            for near, far in zip(self.pool[page], slot, strict=True):
                (near if load else far).copy_(far if load else near, non_blocking=True)

    def wipe(self, way: str, queue: int) -> None:
        """Zero what a load is about to bring back."""
        if way == "one copy":
            self._flat.view(-1, len(self._buffers[queue]))[queue] = 0
        else:
            self.pool[self.pages[queue]] = 0


class Bench(NamedTuple):
    kv: Tensor  # bf16, on the device. It is repeated to fill a pool
    gpu: Device
    open_mover: OpenMover
    synchronize: Callable[[], None]  # with the stream that computes
    rounds: int = 5
    least_bytes: int = RAW.least_bytes

    def rates(self, case: Case, pace: Pace) -> tuple[np.ndarray, float]:
        """The median GB/s of KV, [ways, phases], and the share of kvtide's pages that packed.

        kvtide is timed from the first `offload` or `look_up` until its host tier has heard that the last copy is done.
        """
        queues, warm_up = len(pace.phases[0]), 1
        transfers = max(1, pace.queue_bytes // case.total_bytes)
        seconds = np.zeros((warm_up + self.rounds, len(pace.ways), len(pace.phases)))
        with closing(Rig(self, case, pace.phases[0])) as rig:
            for times in seconds:
                rig.shuffle()
                for way, row in zip(pace.ways, times, strict=True):
                    if loads := sum(pace.phases[0]):  # something for them to load
                        rig.prepare(way, (STORE,) * loads, 1)()
                    for at, phase in enumerate(pace.phases):
                        for queue in np.flatnonzero(phase):
                            rig.wipe(way, queue)
                        row[at] = self.seconds(rig.prepare(way, phase, transfers))
                    if not torch.equal(rig.pool, rig.want):
                        raise RuntimeError(f"a round trip by {way} changed some pages")
            packed, unpackable = (rig.tiers.host.counters[name] for name in ("packed_pages", "unpackable_pages"))
            moved_bytes = queues * transfers * rig.count * rig.tiers.page_bytes
        return moved_bytes / np.median(seconds[warm_up:], axis=0) / 1e9, packed / max(1, packed + unpackable)

    def steps_beside(self, step: Callable[[], object], work: Callable[[], object]) -> list[float]:
        """The time of each step for as long as another thread works."""
        with ThreadPoolExecutor(1) as thread:
            working, seconds = thread.submit(work), []
            while not (seconds and working.done()):
                seconds.append(self.seconds(step))
            working.result()
        return seconds

    def steps_beside_growth(self, step: Callable[[], object], page_bytes: int, budget_bytes: int) -> list[float]:
        pool = self.pages(Case(True, 1, page_bytes, 0), 1)
        with closing(Tiers(pool, budget_bytes, RAW, self.open_mover)) as tiers:
            return self.steps_beside(step, tiers.grow)

    def pages(self, case: Case, count: int) -> Tensor:
        shape, real = (count, case.fragments, case.fragment_bytes), self.kv.view(torch.uint8).flatten()
        size_bytes = count * case.fragments * case.fragment_bytes
        if case.real:
            return real.repeat(-(-size_bytes // len(real)))[:size_bytes].view(shape)
        generator = torch.Generator(real.device).manual_seed(0)
        return torch.randint(256, shape, dtype=torch.uint8, device=real.device, generator=generator)

    def seconds(self, job: Callable[[], object]) -> float:
        self.synchronize()
        start = time.perf_counter()
        job()
        self.synchronize()
        return time.perf_counter() - start


def rates_table(bench: Bench, pace: Pace) -> Iterator[list[str]]:
    yield ["data", "block", "MiB", "packed", *(f"{way}, GB/s" for way in pace.ways), *(f"/ {way}" for way in WAYS[1:3])]
    for case in pace.cases:
        rates, share = bench.rates(case, pace)
        yield [
            "bf16 KV" if case.real else "random",
            f"{case.fragments} x {case.fragment_bytes:,}",
            f"{case.total_bytes >> 20}",
            f"{share:.0%}",
            *(" / ".join(f"{rate:.1f}" for rate in way) for way in rates),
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
            seconds = bench.steps_beside_growth(step, slab_mib << 20, 4 << 30)
            yield f"the tier growing by 4 GiB, in slabs of {slab_mib} MiB", seconds
        with closing(Rig(bench, CASES[0], (STORE, STORE))) as rig:
            for name, phase in zip(("stores", "loads"), PACES["sustained"].phases, strict=True):
                rig.prepare("kvtide", phase, 2)()
                for way in WAYS[:2]:
                    yield f"sustained {name} of 256 MiB by {way}", bench.steps_beside(step, rig.prepare(way, phase, 64))

    yield ["beside", "steps", "median, ms", "longest, ms"]
    for name, seconds in runs():
        yield [name, f"{len(seconds):,}", f"{np.median(seconds) * 1e3:.2f}", f"{max(seconds) * 1e3:.2f}"]


def main() -> None:
    parser, tables = argparse.ArgumentParser(description=__doc__), [*PACES, "steps"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--kv", help="a file that real_kv.py has saved, in place of a model")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device. For a CPU, run: kvtide bench transfer")
    device = torch.device("cuda", torch.cuda.current_device())
    kv = (torch.load(args.kv) if args.kv else real_kv(args.model, 1024)).to(device, torch.bfloat16)
    bench = Bench(kv, CudaDevice(device), open_mover, torch.cuda.current_stream(device).synchronize)
    print(torch.cuda.get_device_name(device))
    for name in args.tables:
        if pace := PACES.get(name):
            print_table(pace.title, rates_table(bench, pace))
        else:
            print_table("A step that is like decoding", steps_table(bench))


if __name__ == "__main__":
    main()
