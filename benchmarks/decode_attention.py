"""One layer's decode attention on a GPU, with the pages read in place and gathered. Prints a Markdown table.

The layer has the shape of Llama 3.1 8B, with random bf16 values in shuffled pages. Each figure is a median, and the
GPU's cache is flushed between calls.
"""

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from tables import print_table
from triton.testing import do_bench

from kvtide.core.batch import Batch
from kvtide.engines.attention import Attention
from kvtide.engines.decode import DecodeAttention
from kvtide.layout.groups import Group, Layout
from kvtide.memory.pool import Pool
from kvtide.ops.paged import PagedKV

HEADS, HEAD_DIM = 32, 128
LAYOUT = Layout((Group("full", (0,), 8, HEAD_DIM),), 32, "bf16", 1 << 17, 256)  # a layer of Llama 3.1 8B


def table() -> Iterator[list[str]]:
    yield ["sequences", "tokens in each", "in place, µs", "GB/s of KV", "gathered, µs"]
    for sequences, tokens in (512, 256), (256, 2048), (16, 8192), (1, 65536):
        rows, pages = np.arange(sequences), sequences * tokens // LAYOUT.block_size
        kv = PagedKV(Pool(LAYOUT, pages * LAYOUT.block_bytes, "cuda"))
        kv.pool.bytes.view(torch.bfloat16).normal_()
        tables = 1 + np.random.default_rng(0).permutation(pages).reshape(1, sequences, -1)
        ones, offsets = np.ones_like(rows), np.arange(-1, pages) * LAYOUT.block_bytes
        batch = Batch(rows, ones * (tokens - 1), ones, ones > 0, 0 * ones, LAYOUT, None, [], tables, offsets)
        q = torch.randn(sequences, HEADS, HEAD_DIM, dtype=torch.bfloat16, device="cuda")
        plans = DecodeAttention(kv, batch, 0, HEADS), Attention(kv, batch, 0, HEADS, q.dtype)
        ways = [partial(plan, 0, q, HEAD_DIM**-0.5) for plan in plans]
        torch.testing.assert_close(*(way() for way in ways), atol=0.01, rtol=0)
        in_place, gathered = (1e3 * do_bench(way, return_mode="median") for way in ways)
        yield [f"{cell:,.0f}" for cell in (sequences, tokens, in_place, len(kv.pool.bytes) / in_place / 1e3, gathered)]


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device")
    print_table(torch.cuda.get_device_name(), table())
