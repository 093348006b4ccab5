import numpy as np
import pytest
import torch

from kvtide.errors import InputError
from kvtide.layout.groups import Group, Layout, State
from kvtide.memory.pool import Pool
from kvtide.ops import paged
from kvtide.ops.formats import FORMATS
from kvtide.ops.paged import PagedKV
from kvtide.ops.rope import Rope

BLOCK, PAGES = 4, 24
ERRORS = {"fp32": 1e-6, "fp16": 5e-4, "bf16": 4e-3, "fp8": 0.04, "q8_0": 0.008, "q4_0": 0.11}
FULL = Group("full", (0, 2, 5), 2, 64)
MLA = Group("mla", (0, 2, 5), 1, 96)
SCALES = {0: (0.25, 0.125), 2: (0.0625, 1.0), 5: (0.5, 0.5)}
ROPE = Rope({layer: 100.0 ** -torch.linspace(0, 1, 16) for layer in (0, 5)})
TABLE = np.random.default_rng(0).permutation(PAGES)


def open_kv(kv_dtype, group=FULL, rope=ROPE, **layout):
    layout = Layout((group,), BLOCK, kv_dtype, 4096, 256, **layout)
    pool = Pool(layout, PAGES * layout.block_bytes, "cpu")
    pool.bytes.fill_(0xFF)
    return PagedKV(pool, SCALES, rope)


def at(start, stop):
    blocks, places = np.divmod(np.arange(start, stop), BLOCK)
    return TABLE[blocks], places


def fill(kv, count):
    group = kv.layout.groups[0]
    shape = (len(group.layers), group.planes, count, group.kv_heads, group.head_dim)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for layer, planes in zip(group.layers, values, strict=True):
        kv.write(layer, *at(0, count), *planes)
    return values


def stored(kv, start, stop):
    """[layers, planes, tokens, bytes], by the documented order of a page and not through PagedKV."""
    group = kv.layout.groups[0]
    pages, places = at(start, stop)
    whole = kv.pool.bytes.view(PAGES, len(group.layers), group.planes, BLOCK, -1)
    return whole[pages, :, :, places].permute(1, 2, 0, 3)


def error(got, expected):
    return (got - expected).norm() / expected.norm()


@pytest.mark.parametrize("group", [FULL, MLA], ids=["full", "mla"])
@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_a_read_returns_what_was_written_and_nothing_else_changes(kv_dtype, group):
    kv = open_kv(kv_dtype, group)
    for layer, planes in zip(group.layers, fill(kv, 13), strict=True):
        assert error(torch.stack(kv.read(layer, *map(torch.from_numpy, at(0, 13)))), planes) < ERRORS[kv_dtype]
    assert (stored(kv, 13, PAGES * BLOCK) == 0xFF).all()


def test_fp8_scales_keep_large_values_from_saturating():
    kv = PagedKV(open_kv("fp8").pool, dict.fromkeys(FULL.layers, (64.0, 1.0)))
    large = torch.full((1, 2, 64), 4096.0)
    kv.write(2, *at(0, 1), large, large)
    assert [plane.max() for plane in kv.read(2, *at(0, 1))] == [4096, 448]


@pytest.mark.parametrize(("kv_dtype", "width"), [("bf16", 64), ("q4_0", 36)])
def test_views_show_a_layers_pages_in_place(kv_dtype, width):
    kv = open_kv(kv_dtype, shared_layers=((7, 2),))
    views = kv.view(7)
    values = fill(kv, 13)
    for view, plane in zip(views, values[1], strict=True):
        assert view.shape == (PAGES, BLOCK, 2, width)
        assert torch.equal(view[at(0, 13)], FORMATS[kv_dtype].encode(plane))


def test_state_views_cover_a_page_without_overlap():
    kv = open_kv("q8_0", Group("state", (1, 3), 0, 0, state=State(8, 6, "fp32", "bf16")))
    views = [*kv.state(1), *kv.state(3)]
    for value, view in enumerate(views):
        view[5] = value
    assert [view[5].tolist() for view in views] == [[0] * 8, [1] * 6, [2] * 8, [3] * 6]
    assert (kv.pool.pages(0)[:, 0] != 0xFF).sum(1).tolist() == [0] * 5 + [88] + [0] * 18


@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_a_move_down_keeps_bytes_at_every_alignment_across_batches(kv_dtype, monkeypatch):
    monkeypatch.setattr(paged, "SPLICE_BYTES", 3 * 4 * FULL.elements_per_token)
    for keep in range(BLOCK + 1):
        for discard in range(1, 2 * BLOCK + 1):
            kv = open_kv(kv_dtype)
            fill(kv, 23)
            expected = stored(kv, 0, 40)
            expected[:, :, keep : 23 - discard] = stored(kv, keep + discard, 23)
            kv.splice(0, at(keep + discard, 23), at(keep, 23 - discard))
            assert torch.equal(stored(kv, 0, 40), expected)


@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_a_shift_rotates_k_and_leaves_v_its_source_and_plain_layers_alone(kv_dtype):
    kv = open_kv(kv_dtype)
    values = fill(kv, 21)
    before = stored(kv, 0, 21)
    kv.splice(0, at(0, 21), at(42, 63), -1023)
    after = stored(kv, 42, 63)
    assert torch.equal(stored(kv, 0, 21), before)
    assert torch.equal(after[:, 1], before[:, 1])
    assert torch.equal(after[1], before[1])
    for index, layer in (0, 0), (2, 5):
        expected = ROPE.rotate(layer, values[index, 0], -1023)
        assert error(kv.read(layer, *at(42, 63))[0], expected) < 1.5 * ERRORS[kv_dtype]


def test_a_shift_without_a_rope_is_refused():
    with pytest.raises(InputError, match="RoPE is not known"):
        open_kv("fp32", rope=None).splice(0, at(4, 8), at(0, 4), -4)
