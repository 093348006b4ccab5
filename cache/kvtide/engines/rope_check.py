"""Checking a `Rope` on the real model: the same tokens at two positions must give keys that differ by its rotation."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from kvtide.core.pages.arrays import NO_INTS, Ints, Tokens
from kvtide.errors import InputError
from kvtide.ops.rope import Rope

Forward = Callable[[Tokens, Ints, Ints, Cache], object]  # tokens, positions, wanted logits, cache

TOKENS = 6
SHIFT = 500

# Relative errors. A wrong convention is off by about the size of the keys themselves.
TOLERANCES = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.2}


def check_rope(rope: Rope, config: Any, forward: Forward) -> None:
    text = config.get_text_config(decoder=True)
    shift = min(SHIFT, text.max_position_embeddings - TOKENS)
    here, there = (_keys(forward, text.vocab_size // 16, start, latent=rope.start > 0) for start in (0, shift))
    for layer, keys in here.items():
        errors = (rope.rotate(layer, keys, shift) - there[layer]).norm(dim=-1) / keys.float().norm(dim=-1)
        # The median, because rounding sends an occasional token to another expert.
        if (error := errors.nanmedian()) > TOLERANCES[keys.dtype]:
            raise InputError(
                f"cannot shift {text.model_type}'s keys: after rotation, those of layer {layer} differ by {error:.0%} "
                "from the model's own. Recompute them at the new positions."
            )


def _keys(forward: Forward, first_token: int, start: int, latent: bool) -> dict[int, Tensor]:
    """Return each layer's keys [1, kv_heads, tokens, head_dim], as the pool would hold them."""
    keys = {}

    class Recorder(Cache):
        def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            keys[layer_idx] = torch.cat((key_states, value_states), -1) if latent else key_states
            return key_states, value_states

    counting = np.arange(TOKENS)
    forward((first_token + counting).astype(np.uint32), start + counting, NO_INTS, Recorder(layers=[]))
    return keys
