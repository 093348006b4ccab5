"""A small engine for Llama-style models, on kvtide.KVCache. It batches, reuses prefixes and suspends.

python examples/own_engine.py [MODEL]
"""

import sys
from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from kvtide import Handle, KVCache, Shortfall, Step


def paged_attention(q: Tensor, planes: tuple[Tensor, ...], step: Step, group: int) -> Tensor:
    """Attend with q, [tokens, heads, head_dim]. On a GPU, hand these same tensors to a paged-attention kernel."""
    outputs = []
    for queries, table, length in zip(
        q.split(step.counts.tolist()), step.block_tables[group], step.lengths, strict=True
    ):
        k, v = (pages[table].flatten(0, 1)[:length].transpose(0, 1) for pages in planes)
        causal = torch.arange(length) <= torch.arange(length - len(queries), length)[:, None]
        outputs.append(scaled_dot_product_attention(queries.transpose(0, 1), k, v, causal, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


@torch.inference_mode()
def forward(model: Any, cache: KVCache, step: Step) -> Tensor:
    """Write the step's KV, and return the logits after each sequence's last token."""
    x = model.model.embed_tokens(step.tokens)
    cos, sin = model.model.rotary_emb(x, step.positions[None])
    for number, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        normed = layer.input_layernorm(x)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        q, k, v = (project(normed).unflatten(1, (-1, attention.head_dim)) for project in projections)
        q, k = apply_rotary_pos_emb(q, k, cos[0], sin[0])
        cache.write(step, number, k, v)
        x = x + attention.o_proj(paged_attention(q, cache.view(number), step, cache.group_of(number)).flatten(1))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return model.lm_head(model.model.norm(x[step.query_starts[1:] - 1]))


def generate(model: Any, cache: KVCache, prompts: list[list[int]], count: int) -> list[list[int]]:
    """Return greedy tokens. When the pool is full, the newest sequence is suspended until another has ended."""
    outputs: list[list[int]] = [[] for _ in prompts]
    handles: dict[int, Handle] = {}
    running: list[int] = []
    waiting = deque(range(len(prompts)))
    may_start = True
    while waiting or running:
        if waiting and may_start:
            at = waiting[0]
            if at not in handles and isinstance(opened := cache.open(prompts[at]), Handle):
                handles[at] = opened
            elif at in handles:
                cache.resume(handles[at])  # without room, it stays suspended
            if at in handles and handles[at].state == "running":
                print(f"sequence {at} starts with {handles[at].cached}")
                running.append(waiting.popleft())
        step = cache.extend([handles[at] for at in running], [outputs[at][-1:] for at in running])
        if isinstance(step, Shortfall):
            if len(running) == 1:
                raise SystemExit(f"one sequence alone does not fit: {step}")
            waiting.appendleft(running.pop())
            cache.suspend(handles[waiting[0]])
            may_start = False
            continue
        tokens = forward(model, cache, step).argmax(-1).tolist()
        cache.commit(step)
        for at, token in zip(list(running), tokens, strict=True):
            outputs[at].append(token)
            if len(outputs[at]) == count:
                cache.close(handles[at])
                running.remove(at)
                may_start = True
    return outputs


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    lands = "France", "Spain", "Italy"
    texts = [f"A short guide to the capital cities of Europe. The capital of {land} is" for land in lands]
    with KVCache(model.config, device_tokens=48, host_bytes=64 << 20, block_size=8, kv_dtype="fp32") as cache:
        for text, tokens in zip(texts, generate(model, cache, tokenizer(texts).input_ids, 12), strict=True):
            print(repr(f"{text}{tokenizer.decode(tokens)}"))


if __name__ == "__main__":
    main(*sys.argv[1:])
