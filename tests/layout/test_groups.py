import subprocess
import sys

import pytest

from kvtide.errors import InputError
from kvtide.layout.groups import Group, Layout, State, vector_bytes


@pytest.mark.parametrize(
    ("kv_dtype", "size"), [("fp32", 512), ("fp16", 256), ("bf16", 256), ("fp8", 128), ("q8_0", 136), ("q4_0", 72)]
)
def test_a_vector_takes_its_formats_bytes(kv_dtype, size):
    assert vector_bytes(kv_dtype, 128) == size
    layout = Layout((Group("full", (0, 1, 2), 4, 128),), 16, kv_dtype, 4096, 1000)
    assert layout.page_bytes == (3 * 2 * 16 * 4 * size,)


def test_a_packed_format_refuses_a_head_that_it_cannot_divide():
    with pytest.raises(InputError, match=r"q4_0.*head_dim is 80"):
        vector_bytes("q4_0", 80)


@pytest.mark.parametrize(("block_size", "kv_dtype"), [(1, "fp32"), (64, "q4_0")])
def test_a_state_page_is_one_snapshot_whatever_the_block_and_format(block_size, kv_dtype):
    group = Group("state", (0, 1), 0, 0, state=State(100, 10, "fp32", "bf16"))
    layout = Layout((group,), block_size, kv_dtype, 4096, 1000)
    assert (layout.page_bytes, layout.bytes_per_token) == ((2 * 420,), 0)


def test_importing_the_layout_loads_neither_torch_nor_transformers():
    code = "import sys, kvtide.layout.resolve; sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)
