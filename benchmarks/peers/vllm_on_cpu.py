"""Lets vLLM's official wheel, which is built for CUDA, generate on a CPU: torch stands in for the missing kernels.

Name `Worker` as the worker's class. The scheduler, the model runner and the connector's calls are vLLM's own. Pages
have K and V side by side on their last axis, as under the GPU backends. It knows only causal attention: full,
in a sliding window, or MLA; and LFM2's convolution. KV may be fp8, with scales of 1. The V2 runner needs Triton
on the path, CUDA_VISIBLE_DEVICES set and empty, and TRITON_INTERPRET=1.
"""

from itertools import pairwise

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention, silu
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.mla import cpu_mla
from vllm.v1.kv_cache_interface import KVCacheLayout
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker import cpu_worker
from vllm.v1.worker.gpu.sample import sampler, states


class Worker(cpu_worker.CPUWorker):
    pass


def map_slots(starts, positions, table, slots, block_size):
    positions, rows = positions[: int(starts[-1])], torch.repeat_interleave(starts.diff().long())
    slots[: len(positions)] = table[rows, positions // block_size].long() * block_size + positions % block_size


def write(self, layer, keys, values, cache, slots):
    """`cache` is [blocks, heads, block_size, 2 x head_dim]."""
    new = torch.cat([keys, values], -1)[: len(slots)]
    if cache.dtype == torch.uint8:
        new = new.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    cache[slots // cache.shape[2], :, slots % cache.shape[2]] = new


def attend(self, layer, queries, keys, values, cache, batch, output, output_scale=None, output_block_scale=None):
    if batch is None:
        return output
    assert batch.causal
    starts = batch.query_start_loc.tolist()
    for row, length in enumerate(batch.seq_lens.tolist()):
        new = slice(starts[row], starts[row + 1])
        first_new = length - (new.stop - new.start)
        window = length if self.sliding_window == -1 else self.sliding_window
        first = max(0, first_new + 1 - window)  # the pages before that may have been freed
        pages = cache[batch.block_table[row, : -(-length // cache.shape[2])].long()]
        if pages.dtype == torch.uint8:
            pages = pages.view(torch.float8_e4m3fn).to(queries.dtype)
        keys, values = pages.transpose(0, 1).flatten(1, 2)[None, :, first:length].chunk(2, -1)
        mask = torch.ones(length - first_new, length, dtype=torch.bool).tril(first_new).triu(first_new + 1 - window)
        asked = queries[None, new].transpose(1, 2)
        found = scaled_dot_product_attention(asked, keys, values, mask[:, first:], scale=self.scale, enable_gqa=True)
        output[new] = found[0].transpose(0, 1)
    return output


def write_latents(self, latents, rotated, cache, slots, *_, **__):
    """`cache` is [blocks, block_size, latent + rotated]. vLLM's own code for a CPU takes it to be contiguous."""
    if cache.numel():
        slots = slots.flatten()
        cache[slots // cache.shape[1], slots % cache.shape[1]] = torch.cat([latents, rotated[:, 0]], -1)[: len(slots)]


def read_latents(cache, table, start, end):
    positions = torch.arange(start, end)
    return cache[table[positions // cache.shape[1]].long(), positions % cache.shape[1]]


def gather_latents(*, src_cache, dst, block_table, starts, cu_seq_lens):
    for table, start, (first, last) in zip(block_table, starts.tolist(), pairwise(cu_seq_lens.tolist()), strict=False):
        dst[first:last] = read_latents(src_cache, table, start, start + last - first)


def attend_latents(output, queries, cache, scale, tables, lengths):
    for row, length in enumerate(lengths.tolist()):
        latents = read_latents(cache, tables[row], 0, length)
        output[row] = (queries[row] @ latents.T * scale).softmax(-1) @ latents[:, : output.shape[-1]]


def sample(logits, seeds):
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    return torch.cat(
        [row.multinomial(1, generator=one) for row, one in zip(logits.softmax(-1), generators, strict=True)]
    )


def accept_drafts(output, ends, drafts, wanted, bonus, is_greedy, max_drafts):
    """Each request gets the model's own tokens, up to the first that differs from its draft."""
    for row, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        accepted = int((drafts[start:end] == wanted[start:end]).cumprod(0).sum())
        output[row, : accepted + 1] = torch.cat([wanted[start:end], bonus[row].flatten()])[: accepted + 1]


def run_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
    """`expert_map` has each expert's index on this rank, or -1 if another rank adds that expert's part."""
    experts = topk_ids if expert_map is None else expert_map[topk_ids]
    gate, up = torch.einsum("th,tkih->tki", hidden_states, w1[experts]).chunk(2, -1)
    output.copy_(torch.einsum("tki,tkhi,tk->th", silu(gate) * up, w2[experts], topk_weights * (experts >= 0)))


def convolve(inputs, states, weights, bias, activation, conv_state_indices):
    """One decode step of LFM2's short convolution, with vLLM's own code for Arm."""
    state = states[conv_state_indices]
    outputs = causal_conv1d.causal_conv1d_update_torch(inputs[..., None], state, weights, bias, activation)
    states[conv_state_indices] = state
    return outputs[..., 0]


def gather_tokens(self, tensors, dim, sizes):
    gathered = [None] * self.world_size
    dist.all_gather_object(gathered, tensors, self.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*gathered, strict=True)]


def scatter_tokens(self, tensor, dim, sizes):
    return self.all_reduce(tensor).split(sizes, dim)[self.rank_in_group]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather_tokens, scatter_tokens
causal_conv1d.causal_conv1d_update_cpu = convolve
torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
CPUUnquantizedExperts.apply = run_experts
torch.ops._C.rejection_greedy_sample_kernel_impl = accept_drafts
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
torch.ops._C.fused_gumbel_argmax = sample
torch.ops._C.mla_decode_kvcache = attend_latents
cpu_mla.CPUMLAImpl.do_kv_cache_update = write_latents
getattr(mla_attention, "cpu_ops", mla_attention.ops).gather_mla_context_cache_cpu = gather_latents
cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda cls, dtype: True)
cpu_attn.CPUAttentionBackendImpl.do_kv_cache_update = write
cpu_attn.CPUAttentionBackendImpl.forward = attend
cpu_attn.CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(
    lambda kv_cache_spec=None: [MultipleOf(16)]
)
cpu_attn.CPUAttentionBackend.supported_kv_cache_layouts = classmethod(lambda cls: tuple(KVCacheLayout))
sampler.apply_top_k_top_p = states.apply_top_k_top_p = lambda *arguments, **_: apply_top_k_top_p_pytorch(*arguments)
sampler.get_num_nans = lambda logits: logits.isnan().sum(-1, dtype=torch.int32)  # the interpreter lacks isnan
cpu_worker.get_visible_memory_node = lambda *_: [0]  # it wants a NUMA node for each DP rank
