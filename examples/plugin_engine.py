"""Your own engine in kvtide's ranks, here for Llama-style models. kvtide batches, caches and suspends; this computes.

PYTHONPATH=examples kvtide serve --model HuggingFaceTB/SmolLM2-135M-Instruct --engine plugin_engine:load
"""

from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from kvtide.core.batch import Batch, Sampled
from kvtide.engines.eos import read_eos_tokens
from kvtide.engines.sampling import logprobs_of, sample
from kvtide.memory.pool import Pool
from kvtide.ops.effects import apply_effect
from kvtide.ops.paged import PagedKV
from kvtide_service.actors.hosting import Hosted

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Engine:
    def __init__(self, model: Any, kv: PagedKV) -> None:
        self.model = model
        self.kv = kv

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Sampled:
        """One sequence at a time, to be short. A sequence in mid-prompt yields no token."""
        ends = batch.starts + batch.counts
        logits = torch.stack([self.run(batch, *one) for one in zip(batch.rows, batch.starts, ends, strict=True)])
        settings = [batch.sampling[row] for row in batch.rows[batch.samples]]
        tokens = sample(logits[batch.samples], settings, ends[batch.samples])
        logprobs = logprobs_of(logits[batch.samples], settings, tokens) if batch.wants_logprobs else None
        return Sampled(batch.samples.astype(np.int64), tokens, logprobs)

    def run(self, batch: Batch, row: Any, start: int, end: int) -> Tensor:
        """Write the KV of a sequence's tokens from `start` to `end`, and return the logits after the last."""
        body = self.model.model
        positions = torch.arange(end, device=self.model.device)
        pages, places = batch.locate(0, row, np.arange(end))
        x = body.embed_tokens(torch.tensor(batch.history[row, start:end].tolist(), device=positions.device))
        (cos,), (sin,) = body.rotary_emb(x, positions[None, start:])
        for number, layer in enumerate(body.layers):
            at = layer.self_attn
            normed = layer.input_layernorm(x)
            q, k, v = (part(normed).unflatten(1, (-1, at.head_dim)) for part in (at.q_proj, at.k_proj, at.v_proj))
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
            self.kv.write(number, pages[start:], places[start:], k, v)
            heads = (part.transpose(0, 1) for part in (q, *self.kv.read(number, pages, places, x.dtype)))
            seen = scaled_dot_product_attention(*heads, positions <= positions[start:, None], enable_gqa=True)
            x = x + at.o_proj(seen.transpose(0, 1).flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(body.norm(x[-1]))


def load(name: str, dtype: str, device: str) -> Callable[[Pool], Hosted]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[dtype])
    identity = sha256(model.config.to_json_string().encode())  # it must cover all that decides the KV's bytes
    for weight in model.parameters():
        identity.update(weight.detach().view(torch.uint8).numpy())
    model.to(device)
    eos_tokens = read_eos_tokens(name)

    def build(pool: Pool) -> Hosted:
        kv = PagedKV(pool)
        no_shift = "this engine cannot shift a context."
        apply = partial(apply_effect, kv)
        return Hosted(Engine(model, kv), apply, identity.digest(), eos_tokens, no_shift, gives_logprobs=True)

    return build
