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


@pytest.fixture
def transfer(script, interpreter):
    """The GPU benchmark's names, a `Bench` under the interpreter, and its device."""
    names, device = script("transfer.py"), LazyDevice(eagerness=0.5)
    open_mover = partial(staged_mover, device=device, staging=Staging(2, 8192, least_run_bytes=0))
    kv = normal(5000).bfloat16()
    return (
        names,
        names["Bench"](kv, device, open_mover, device.compute.synchronize, 1 << 17, 1 << 15, rounds=1, least_bytes=0),
        device,
    )


def test_the_gpu_benchmark_checks_its_round_trips_at_every_pace(transfer):
    names, bench, _ = transfer
    busy = [(names[pace]._replace(queue_bytes=8192), 4096) for pace in ("SUSTAINED", "BOTH_WAYS")]
    headings, *rows = names["rates_table"](bench, {(2, 2048): {"bf16 KV": busy, "random": [(names["ALONE"], 8192)]}})
    assert [dict(zip(headings, row, strict=True))["packed"] for row in rows] == ["100%", "100%", "0%"]


def test_the_gpu_benchmark_times_steps_while_slabs_are_pinned(transfer):
    (_, bench, device), pinned = transfer, []
    assert bench.steps_beside_growth(lambda: pinned.append(len(device.pinned)), 4096, 1 << 16)
    assert pinned[-1] > pinned[0]


def test_the_capacity_benchmark_counts_only_the_pages_that_pack(script):
    tokens_held = partial(script("packing.py")["tokens_held"], budget_bytes=48 << 20, packs=True)
    kv = normal(64, 1 << 17)
    (more, all_of_them), (fewer, none) = tokens_held(kv), tokens_held(kv * 2 ** (20 * kv.flip(1)))
    assert (all_of_them, none) == (1, 0) and more > fewer
