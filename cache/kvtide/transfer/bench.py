"""Times the mover beside one contiguous copy of as many bytes."""

import ctypes
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from kvtide.core.protocol.copy import Copy, Direction, Part, Report
from kvtide.errors import InputError
from kvtide.memory.arena import Arena
from kvtide.memory.pool import free_device_bytes
from kvtide.transfer.open import open_mover

# Blocks, as (fragments, fragment_bytes): from one token of MLA per layer to a page that is all in one piece.
SHAPES = ((61, 576), (48, 4096), (61, 9216), (64, 32768), (1, 2 << 20))

_SLAB_BYTES = 64 << 20
_ROUNDS = 7


class TransferRates(NamedTuple):
    """GB/s, each the best of several rounds, since other work on the machine only ever slows a copy.

    The limit is one contiguous copy, in whichever direction is faster.
    """

    case: str
    store_gbps: float
    load_gbps: float
    limit_gbps: float


def bench_transfer(device: str, total_bytes: int) -> Iterator[TransferRates]:
    """One row for each shape, moving `total_bytes` rounded down to whole blocks, and at least one block."""
    target = _parse_device(device)
    if total_bytes <= 0:
        raise InputError(f"cannot time a transfer of {total_bytes:,} bytes. Raise --size.")
    for fragments, fragment_bytes in SHAPES:
        count = max(1, total_bytes // (fragments * fragment_bytes))
        _check_room(target, count * fragments * fragment_bytes)
        yield _bench(target, count, fragments, fragment_bytes)


def _parse_device(name: str) -> torch.device:
    known = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    known += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in known:
        raise InputError(f"this machine has no device {name!r}. Set --device to one of: {', '.join(known)}.")
    return torch.device(name)


def _check_room(device: torch.device, size_bytes: int) -> None:
    # The pool and the arena hold twice the transfer each. The rest is the expected bytes, the bytes to compare with
    # them and, for a GPU, the contiguous copy's pinned buffer, which torch may round up to twice its size.
    host_bytes = psutil.virtual_memory().available
    needs = [("host", 6 * size_bytes, host_bytes)]
    if device.type == "cuda":
        needs = [("host", 4 * size_bytes, host_bytes), ("GPU", 5 * size_bytes, free_device_bytes(device))]
    for name, needed, free in needs:
        if needed > free:
            raise InputError(f"the benchmark needs {needed:,} bytes of {name} memory; {free:,} are free. Lower --size.")


def _bench(device: torch.device, count: int, fragments: int, fragment_bytes: int) -> TransferRates:
    """Move `count` blocks between a random half of a pool and a random half of an arena, as long churn leaves them."""
    page_bytes = fragments * fragment_bytes
    size_bytes = count * page_bytes
    flat = _page_aligned(2 * size_bytes, device)
    pool = flat.view(fragments, 2 * count, fragment_bytes).transpose(0, 1)  # one tensor per layer
    slab_bytes = min(_SLAB_BYTES, math.ceil(2 * size_bytes / 4096) * 4096)
    slots_per_slab = slab_bytes // page_bytes
    rng = np.random.default_rng(0)
    slabs, slots = np.divmod(rng.permutation(2 * count)[:count], slots_per_slab)
    part = Part(0, rng.permutation(2 * count)[:count], slabs * slab_bytes + slots * page_bytes)
    pages = torch.from_numpy(part.pages).to(device)
    expected = torch.empty(count, fragments, fragment_bytes, dtype=torch.uint8, device=device)
    expected.view(torch.int64).random_(-(2**63), None, generator=torch.Generator(device).manual_seed(0))
    done = threading.Event()
    with (
        closing(Arena.create(slab_bytes, math.ceil(2 * count / slots_per_slab))) as arena,
        closing(open_mover([pool], arena, done.set)) as mover,
    ):
        mover.grow(arena.slabs)
        # On a GPU one copy cannot span the arena's slabs, so the limit gets a buffer that is pinned in one piece.
        cuda = device.type == "cuda"
        host = torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True) if cuda else torch.from_numpy(arena.bytes)
        near, far = flat[:size_bytes], host[:size_bytes]

        def move(direction: Direction) -> None:
            done.clear()
            mover.submit(Copy(0, direction, (part,)))
            done.wait()
            if mover.poll() != [Report(0, True)]:
                raise RuntimeError(f"the {direction} of {count:,} blocks failed")

        rounds = []
        for _ in range(1 + _ROUNDS):  # the first one pins the slabs and is not counted
            # New bytes, so that the last round's cannot pass for them.
            pool.view(torch.int64)[pages] = expected.bitwise_not_().view(torch.int64)
            out = _seconds(device, lambda: _contiguous_copy(far, near))
            store = _seconds(device, lambda: move("offload"))
            flat.zero_()
            back = _seconds(device, lambda: _contiguous_copy(near, far))
            load = _seconds(device, lambda: move("onboard"))
            if not torch.equal(pool.view(torch.int64)[pages], expected.view(torch.int64)):
                raise RuntimeError(f"a round trip changed blocks of {fragments} x {fragment_bytes:,} bytes")
            rounds.append((store, load, out, back))
    store, load, out, back = (size_bytes / min(times) / 1e9 for times in zip(*rounds[1:], strict=True))
    return TransferRates(f"{fragments} x {fragment_bytes:,} B", store, load, max(out, back))


def _page_aligned(size_bytes: int, device: torch.device) -> Tensor:
    """uint8 [size_bytes], aligned as the arena is: glibc's memcpy is several times slower at some small offsets."""
    spare = torch.zeros(size_bytes + 4096, dtype=torch.uint8, device=device)
    return spare[-spare.data_ptr() % 4096 :][:size_bytes]


def _contiguous_copy(target: Tensor, source: Tensor) -> None:
    """One DMA or one memcpy, of uint8 [bytes]."""
    if target.is_cuda or source.is_cuda:
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize(target.device if target.is_cuda else source.device)
    else:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), len(source))


def _seconds(device: torch.device, job: Callable[[], None]) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    job()
    return time.perf_counter() - start
