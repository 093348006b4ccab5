"""Lets vLLM's official wheel, which is built for CUDA, generate on a CPU: torch stands in for the missing kernels.

Name `Worker` as the worker's class. The scheduler, the model runner and the connector's calls are vLLM's own. Pages
have K and V side by side on their last axis, as under the GPU backends. It knows only causal, full attention.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _custom_ops
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.worker import cpu_worker


class Worker(cpu_worker.CPUWorker):
    pass


def map_slots(starts, positions, table, slots, block_size):
    positions, rows = positions[: int(starts[-1])], torch.repeat_interleave(starts.diff().long())
    slots[: len(positions)] = table[rows, positions // block_size].long() * block_size + positions % block_size


def write(self, layer, keys, values, cache, slots):
    """`cache` is [blocks, heads, block_size, 2 x head_dim]."""
    cache[slots // cache.shape[2], :, slots % cache.shape[2]] = torch.cat([keys, values], -1)[: len(slots)]


def attend(self, layer, queries, keys, values, cache, batch, output, output_scale=None, output_block_scale=None):
    if batch is None:
        return output
    assert self.sliding_window == -1 and batch.causal
    starts = batch.query_start_loc.tolist()
    for row, length in enumerate(batch.seq_lens.tolist()):
        new = slice(starts[row], starts[row + 1])
        pages = cache[batch.block_table[row, : -(-length // cache.shape[2])].long()]
        keys, values = pages.transpose(0, 1).flatten(1, 2)[None, :, :length].chunk(2, -1)
        mask = torch.ones(new.stop - new.start, length, dtype=torch.bool).tril(length - (new.stop - new.start))
        asked = queries[None, new].transpose(1, 2)
        found = scaled_dot_product_attention(asked, keys, values, mask, scale=self.scale, enable_gqa=True)
        output[new] = found[0].transpose(0, 1)
    return output


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
_custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
cpu_attn.CPUAttentionBackendImpl.do_kv_cache_update = write
cpu_attn.CPUAttentionBackendImpl.forward = attend
cpu_attn.CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(
    lambda kv_cache_spec=None: [MultipleOf(16)]
)
cpu_attn.CPUAttentionBackend.supported_kv_cache_layouts = classmethod(lambda cls: tuple(KVCacheLayout))
cpu_worker.get_visible_memory_node = lambda *_: [0]  # it wants a NUMA node for each DP rank
