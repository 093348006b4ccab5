import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.interpreter import InterpretedFunction

from engines.driver import Driver, random_prompts
from kvtide.core.batch import Batch
from kvtide.core.pages.footprint import visible
from kvtide.engines import decode, decode_kernel
from kvtide.engines.attention import Attention
from kvtide.engines.decode import DecodeAttention, plan_attention
from kvtide.engines.hf import LoadedModel
from kvtide.layout.groups import Group, Layout
from kvtide.memory.pool import Pool
from kvtide.ops.paged import PagedKV
from tiny_models import MODELS, build_tiny

BLOCK, BLOCKS, LAYER = 12, 26, 3
GROUPS = {
    "full": Group("full", (1, LAYER), 2, 24),
    "window": Group("window", (1, LAYER), 1, 64, window=100, sinks=3),
    "chunked": Group("chunked", (LAYER,), 2, 32, window=140),
}
DTYPES = {"fp32": (torch.float32, 1e-5), "fp16": (torch.float16, 4e-3), "bf16": (torch.bfloat16, 3e-2)}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(decode, "MIN_SPAN_KEYS", 80)
    if request.param == "cpu":
        # What TRITON_INTERPRET=1 makes of the kernel and of the library's functions, but for this test alone.
        for module, name in (decode_kernel, "attend_span"), (tl, "max"), (tl, "sum"):
            monkeypatch.setattr(module, name, InterpretedFunction(getattr(module, name).fn))
        for name, value in list(vars(tl.core).items()):
            monkeypatch.setattr(tl.core, name, value)  # the interpreter replaces these, and does not put them back
        monkeypatch.setattr(decode, "_has_triton", lambda device: True)
    return request.param


def filled(group, kv_dtype, starts, counts, device="cpu"):
    """A batch over shuffled pages, in a pool where all that the batch may not see is NaN."""
    layout, random = Layout((group,), BLOCK, kv_dtype, 4096, 256), np.random.default_rng(0)
    rows, pages = np.arange(len(starts)), len(starts) * BLOCKS
    kv = PagedKV(Pool(layout, pages * layout.block_bytes, device))
    kv.pool.bytes.fill_(0xFF)
    tables, offsets = 1 + random.permutation(pages).reshape(1, -1, BLOCKS), np.arange(-1, pages) * layout.block_bytes
    batch = Batch(rows, np.array(starts), np.array(counts), rows >= 0, 0 * rows, layout, None, [], tables, offsets)
    for row, start, count in zip(rows, starts, counts, strict=True):
        positions = np.flatnonzero(visible(group, np.arange(start + count), start))
        values = random.normal(size=(group.planes, len(positions), group.kv_heads, group.head_dim))
        kv.write(LAYER, *batch.locate(0, row, positions), *torch.tensor(values, dtype=torch.float32, device=device))
    return kv, batch


@pytest.mark.parametrize("kv_dtype", DTYPES)
@pytest.mark.parametrize(("kind", "softcap", "sinks"), [("full", None, 0), ("window", 2.0, 0), ("chunked", None, 1)])
def test_pages_read_in_place_give_what_gathered_pages_give(kind, softcap, sinks, kv_dtype, device):
    group, (dtype, tolerance) = GROUPS[kind], DTYPES[kv_dtype]
    if (device, kv_dtype) == ("cpu", "bf16"):
        dtype, tolerance = DTYPES["fp32"]  # the interpreter reads bf16, but cannot compute in it
    kv, batch = filled(group, kv_dtype, [299, 0, 30, 138, 101], [1, 1, 9, 3, 1], device)
    heads, generator = 3 * group.kv_heads, torch.Generator().manual_seed(0)
    q = torch.randn(heads, 15, group.head_dim, generator=generator).transpose(0, 1).to(device, dtype)
    arguments = LAYER, q, 0.3, softcap, torch.randn(heads, generator=generator).to(device) if sinks else None
    expected = Attention(kv, batch, 0, heads, dtype)(*arguments)
    gather, gathered = kv.gather, []
    kv.gather = lambda *args: gathered.append(args[1].shape[0]) or gather(*args)
    torch.testing.assert_close(plan_attention(kv, batch, 0, heads, dtype)(*arguments), expected, atol=tolerance, rtol=0)
    assert gathered == [1]  # the prefill alone


def test_a_model_generates_the_same_tokens_in_place(device, monkeypatch):
    model, prompts = LoadedModel(build_tiny(*MODELS["gemma"]), "fp32", device), random_prompts(2, 30)
    in_place = Driver(model, rows=2)
    assert in_place.engine.packed
    tokens = in_place.generate(prompts, 3)
    monkeypatch.setattr(decode, "MAX_TOKENS", 0)
    assert tokens == Driver(model, rows=2).generate(prompts, 3)


@pytest.mark.parametrize(
    ("group", "kv_dtype"),
    [
        (GROUPS["chunked"], "q8_0"),
        (GROUPS["chunked"], "fp8"),
        (Group("mla", (LAYER,), 1, 64), "fp16"),
        (Group("full", (LAYER,), 1, 512), "fp16"),
    ],
)
def test_what_the_kernel_cannot_read_is_gathered(group, kv_dtype, device):
    assert isinstance(plan_attention(*filled(group, kv_dtype, [5], [1], device), 0, 2, torch.float16), Attention)


@pytest.mark.parametrize(("kv_dtype", "head_dim", "softcap"), [("bf16", 128, None), ("fp32", 256, 30.0)])
def test_the_kernel_compiles_for_sm_90_with_16_byte_loads(kv_dtype, head_dim, softcap, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kv, batch = filled(Group("full", (LAYER,), 8, head_dim), kv_dtype, [5], [1])
    constants = DecodeAttention(kv, batch, 0, 32).options(LAYER, softcap, DTYPES[kv_dtype][0])
    options = {"enable_fp_fusion": constants.pop("enable_fp_fusion")}
    pointers = [f"*{kv_dtype}"] * 3 + ["*i32"] * 2 + ["*fp32"] * 2
    types = [*pointers, "i32", "i32", "i32", "fp32", *["constexpr"] * len(constants)]
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    kernel = decode_kernel.attend_span
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    assert "ld.global.v4.b32" in re.findall(r"ld\.global\S*", compiled.asm["ptx"])
    assert compiled.metadata.shared <= 96 << 10  # what the smallest GPU that takes this path has
