import re

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvtide.core.packing import PackedFormat
from kvtide.transfer.codec_kernels import CodecKernel
from kvtide.transfer.kernels import PageKernel
from transfer.rig import part, random_pool


def compile_for_h100(launch, types):
    """As at a launch, the pointers are known to be aligned to 16 bytes."""
    function, constants = launch.kernel.function, dict(launch.kernel.options)
    options = {name: constants.pop(name) for name in list(constants) if name not in function.arg_names}
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types.values()) if kind.startswith("*")}
    source = ASTSource(function, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    return triton.compile(source, GPUTarget("cuda", 90, 32), options)


def compile_move(kernel, direct):
    types = {"pool": "*u8", "pages": "*i64", "outside": "*i64" if direct else "*u8", "start": "i64", "stop": "i64"}
    return compile_for_h100(kernel.direct(None, 0, None) if direct else kernel.staged(None, 0, 0, None), types)


def compile_codec(pool, to_pool):
    types = {"pool": "*i16", "pages": "*i64", "piece": "*u8", "tallies": "*i64", "overflows": "*u8"}
    codec = CodecKernel(pool, PackedFormat.of(pool[0].numel()), to_pool)
    return compile_for_h100(codec.staged(None, 0, None, None, None), types)


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("to_pool", [False, True])
@pytest.mark.parametrize("direct", [False, True])
def test_the_kernel_compiles_for_sm_90_with_16_byte_accesses(to_pool, direct):
    ptx = compile_move(PageKernel(random_pool(61, 576), to_pool), direct).asm["ptx"]
    assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}
    assert set(re.findall(r"ld\.global\S*", ptx)) == {"ld.global.v4.b32", "ld.global.b64"}


def test_the_kernel_compiles_for_a_pool_with_no_alignment():
    assert compile_move(PageKernel(random_pool(3, 1001), True), direct=False).asm["cubin"]


@pytest.mark.parametrize("kind", ["direct", pytest.param("direct on cuda", marks=pytest.mark.gpu)])
def test_a_few_programs_cover_a_copy_of_many_steps(make_rig, kind):
    rig = make_rig(kind, [(3, 2001)])  # single bytes, so that twelve pages are 36 steps for 16 programs
    assert rig.run("offload", part(range(12), range(0, 12 * 8192, 8192)))
    assert rig.matches()


@pytest.mark.parametrize(("to_pool", "access"), [(False, "ld"), (True, "st")])
def test_the_codec_compiles_for_sm_90_with_16_byte_accesses_to_the_pool(to_pool, access):
    found = set(re.findall(rf"{access}\.global\S*", compile_codec(random_pool(61, 576), to_pool).asm["ptx"]))
    assert found - {"ld.global.b64"} == {f"{access}.global.v4.b32"}
