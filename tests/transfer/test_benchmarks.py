"""The scripts in benchmarks/, at toy size."""

from functools import partial
from pathlib import Path
from runpy import run_path

import pytest
import torch

from kvtide.transfer.device import Staging
from kvtide.transfer.open import staged_mover
from transfer.lazy_device import LazyDevice

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return lambda name: run_path(str(BENCHMARKS / name))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_the_gpu_benchmark_runs_under_the_interpreter(script, interpreter):
    transfer, device = script("transfer.py"), LazyDevice(eagerness=0.5)
    open_mover = partial(staged_mover, device=device, staging=Staging(2, 8192, least_run_bytes=0))
    bench = transfer["Bench"](normal(5000).bfloat16(), device, open_mover, rounds=1, least_bytes=0)
    _, real, random = transfer["table"](bench, [transfer["Case"](real, 2, 2048, 8192) for real in (True, False)])
    assert "| 100% |" in real and "| 0% |" in random

    pinned = []
    _, beside = bench.step_seconds(1 << 16, lambda: pinned.append(len(device.pinned)))
    assert beside and pinned[-1] > pinned[0]


def test_the_capacity_benchmark_counts_only_the_pages_that_pack(script):
    tokens_held = partial(script("packing.py")["tokens_held"], budget_bytes=48 << 20, packs=True)
    kv = normal(64, 1 << 17)
    (more, all_of_them), (fewer, none) = tokens_held(kv), tokens_held(kv * 2 ** (20 * kv.flip(1)))
    assert (all_of_them, none) == (1, 0) and more > fewer
