"""Packed pages, through every mover, and from each implementation to the other."""

import threading
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvtide.core.packing import TILE, PackedFormat
from kvtide.core.protocol.copy import Copy, Part
from kvtide.transfer.codec import pack, unpack
from kvtide.transfer.codec_kernels import CodecKernel
from kvtide.transfer.device import Staging
from transfer.lazy_device import LazyEvent
from transfer.rig import PAGES, SLAB

KINDS = ["cpu", "staged", pytest.param("staged on cuda", marks=pytest.mark.gpu)]
STAGING = Staging(2, 3 * 4096, least_run_bytes=0)
EVERY_PATTERN = np.arange(1 << 16, dtype=np.uint16)


def normal(rng, *shape):
    """The bits of normally distributed bf16 values."""
    return torch.from_numpy(rng.normal(size=shape)).bfloat16().view(torch.uint16).numpy()


def round_trip_both_ways(values):
    """Whether a page of these bits packs. If so, both packers write the same bytes, and both unpackers restore it."""
    page, form = values.view(np.uint8), PackedFormat.of(values.nbytes)
    slot, piece = np.full(form.size_bytes, 0xEE, np.uint8), torch.full((form.size_bytes,), 0x77, dtype=torch.uint8)
    pool, pages, overflow = torch.tensor(page)[None, None], torch.tensor([0]), torch.ones(1, dtype=torch.uint8)
    arguments = pages, 1, (tally := torch.tensor([0])), overflow, piece
    CodecKernel(pool, form, to_pool=False).staged(*arguments)()
    packed = pack(page, slot, form)
    assert packed != bool(overflow) and not tally
    if packed:
        assert np.array_equal(piece, slot)
        CodecKernel(pool.bitwise_not_(), form, to_pool=True).staged(*arguments)()
        assert np.array_equal(pool.ravel(), page) and np.array_equal(unpack(slot, form), page)
    return packed


def test_every_bit_pattern_survives_inside_a_window(interpreter):
    assert round_trip_both_ways(EVERY_PATTERN[np.argsort(EVERY_PATTERN & 0x7F80, kind="stable")])


def test_every_bit_pattern_survives_among_ordinary_values():
    values = normal(np.random.default_rng(0), 1 << 17).repeat(64)
    values[::128] = EVERY_PATTERN
    page, form = values.view(np.uint8), PackedFormat.of(values.nbytes)
    assert pack(page, slot := np.empty(form.size_bytes, np.uint8), form)
    assert np.array_equal(unpack(slot, form), page)


@pytest.mark.gpu
def test_a_gpu_and_a_cpu_read_every_bit_pattern_in_each_others_pages():
    values = normal(np.random.default_rng(0), 2, 1 << 17).repeat(64, 1)
    values[0, ::128] = values[1, 7::128] = EVERY_PATTERN
    want, form = values.view(np.uint8), PackedFormat.of(values[0].nbytes)
    pool, pages = torch.tensor(want[:, None]).cuda(), torch.arange(2).cuda()
    piece = torch.full((2, form.size_bytes), 0xEE, dtype=torch.uint8).cuda()
    arguments = pages, 2, 0 * pages, torch.ones(2, dtype=torch.uint8).cuda(), piece
    CodecKernel(pool, form, to_pool=False).staged(*arguments)()
    for page, slot, on_device in zip(want, piece.cpu().numpy(), piece, strict=True):
        assert np.array_equal(unpack(slot, form), page)
        tail = np.sort(slot[form.count_at :])  # the same count, exceptions and zeros, in any order
        assert pack(page, slot, form) and np.array_equal(np.sort(slot[form.count_at :]), tail)
        on_device.copy_(torch.from_numpy(slot))
    CodecKernel(pool.zero_(), form, to_pool=True).staged(*arguments)()
    assert np.array_equal(pool[:, 0].cpu(), want)


def test_every_exponent_and_sign_survives_as_an_exception(interpreter):
    values = normal(np.random.default_rng(0), 20 * TILE)
    values[::80] = EVERY_PATTERN[::128] + np.arange(512) % 128
    assert round_trip_both_ways(values)


@pytest.mark.parametrize("bits", [0x0000, 0x8000, 0x7F80, 0x7FC0, 0xFFFF, 0x0001])
def test_a_page_of_zeros_infinities_nans_or_subnormals_packs(interpreter, bits):
    assert round_trip_both_ways(np.full(TILE + 3, bits, np.uint16))


@settings(max_examples=30, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    count=st.integers(200, 2 * TILE + 1),
    scale=st.integers(0, 255),
    strays=st.lists(st.tuples(st.integers(0, 2 * TILE), st.integers(0, 0xFFFF)), max_size=80),
)
def test_any_page_survives_or_is_refused_by_both_implementations(interpreter, count, scale, strays):
    values = normal(np.random.default_rng(count), count) + np.uint16(scale << 7)
    for at, bits in strays:
        values[at % count] = bits
    round_trip_both_ways(values)


def test_exceptions_are_pooled_so_that_one_tile_can_fill_the_room_but_not_exceed_it(interpreter):
    values = np.full(4 * TILE, 0x3F80, np.uint16)
    form = PackedFormat.of(values.nbytes)
    values[TILE:][: form.size_bytes - form.exceptions] = 0x3000
    assert round_trip_both_ways(values)
    values[-1] = 0x3000
    assert not round_trip_both_ways(values)


@pytest.mark.parametrize("scale", [2.0**8, 2.0**20])
def test_outlier_channels_do_not_stop_a_page_from_packing(interpreter, scale):
    values = torch.randn(32, 256, generator=torch.Generator().manual_seed(0))
    values[:, [3, 77]] *= scale
    assert round_trip_both_ways(values.bfloat16().view(torch.uint16).numpy().ravel())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "form"), [((5, 576), {}), ((1, 4096), {"by_layer": False}), ((3, 1402), {"gap": 6, "lead": 2})]
)
def test_pages_that_pack_and_pages_that_do_not_come_back_from_one_copy(make_rig, kind, shape, form):
    rig, rng = make_rig(kind, [shape], staging=STAGING, **form), np.random.default_rng(0)
    (pool,), (want,), layout = rig.pools, rig.want_pools, PackedFormat.of(shape[0] * shape[1])
    pages, fits = rng.permutation(PAGES)[:9], np.array([1, 0, 1, 0, 0, 0, 1, 1, 1], np.bool_)
    want[pages[fits]] = torch.from_numpy(normal(rng, 5, shape[0], shape[1] // 2).view(np.uint8))
    pool.copy_(want)
    nth = np.arange(9)
    stored = Part(0, pages, nth * layout.size_bytes, layout.size_bytes, (1 + nth % 3) * SLAB + nth // 3 * 8192)

    rig.mover.submit(Copy(0, "offload", (stored,)))
    assert rig.reports(1) == {0: True}
    assert sorted(rig.polled[0].unpacked) == stored.offsets[~fits].tolist()
    rig.expect(Copy(0, "offload", (stored.select(~fits).raw(),)))
    for page, offset in zip(pages[fits], stored.offsets[fits], strict=True):
        slot = rig.want_arena[offset : offset + layout.size_bytes] = rig.arena.bytes[offset:][: layout.size_bytes]
        assert np.array_equal(unpack(slot, layout), want[page].ravel())
    for offset in stored.offsets[~fits]:  # the packed slot of a page that did not pack may hold anything
        rig.want_arena[offset : offset + layout.size_bytes] = rig.arena.bytes[offset:][: layout.size_bytes]
    assert rig.matches()
    if kind == "staged":
        in_vain = sum(map(sum, rig.device.batches)) - 5 * layout.size_bytes - 4 * want[0].numel()
        pieces = np.split(fits, range(0, 9, STAGING.piece_bytes // want[0].numel()))
        sent_early = [piece for before, piece in pairwise(pieces) if before.all()]
        assert in_vain == sum((~piece).sum() for piece in sent_early) * layout.size_bytes

    pool[pages] = 0
    packed = Part(0, pages[fits], stored.offsets[fits], layout.size_bytes)
    rig.mover.submit(Copy(1, "onboard", (packed, stored.select(~fits).raw())))
    assert rig.reports(1) == {1: True}
    assert rig.matches()


def test_an_unsound_packed_part_fails_the_copy_and_moves_nothing(make_rig):
    rig, size, page = make_rig("cpu"), PackedFormat.of(3 * 576).size_bytes, np.array([0])
    for bad in (
        Part(0, page, np.array([0]), size - 64, np.array([SLAB])),
        Part(0, page, np.array([0]), size),
        Part(0, page, np.array([0]), size, np.array([size - 1])),
        Part(0, page, np.array([0]), size, np.array([SLAB - size])),
    ):
        assert not rig.run("offload", bad) and rig.matches(), bad


def test_a_piece_is_sent_before_its_verdict_only_while_pages_have_been_packing(make_rig, monkeypatch):
    rig, layout = make_rig("staged", [(1, 4096)], staging=STAGING), PackedFormat.of(4096)
    rig.pools[0][0] = 0
    rig.mover.arena.wait([0, 1])
    caller, synchronize = threading.current_thread(), LazyEvent.synchronize
    monkeypatch.setattr(
        LazyEvent, "synchronize", lambda e: 1 / (threading.current_thread() != caller) and synchronize(e)
    )

    def bytes_sent(page):
        rig.device.batches.clear()
        stored = Part(0, np.array([page]), np.array([0]), layout.size_bytes, np.array([SLAB]))
        rig.mover.submit(Copy(0, "offload", (stored,)))
        assert rig.reports(1) == {0: True}  # so the caller's thread has waited for nothing
        return sum(map(sum, rig.device.batches))

    packed = layout.size_bytes
    assert [bytes_sent(page) for page in (0, 1, 2, 0, 1)] == [packed, packed + 4096, 4096, packed, packed + 4096]
