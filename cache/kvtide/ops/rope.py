"""Moving keys to other positions, by the model's own rotary embedding."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

import torch
from torch import Tensor

from kvtide.errors import InputError
from kvtide.ops.rope_conventions import CONVENTIONS


@dataclass(frozen=True, eq=False)
class Rope:
    """Which parts of a cached key turn with its position, and how fast."""

    frequencies: Mapping[int, Tensor]  # layer -> [pairs] radians per position; layers without RoPE are left out
    interleaved: bool = False  # pair i is (2i, 2i + 1), and not (i, i + pairs)
    start: int = 0  # where the rotary part of a key begins: MLA keeps it behind the latent

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Return the RoPE of a transformers config. Raises `InputError` if its keys cannot be shifted."""
        text = config.get_text_config(decoder=True)
        if reason := _why_not_shiftable(text):
            raise InputError(f"cannot shift {text.model_type}'s keys: {reason}. Recompute them at the new positions.")
        convention = CONVENTIONS[text.model_type]
        every = _frequencies(text)
        rotated = {layer: every[layer] for layer in range(text.num_hidden_layers) if convention.rotates(text, layer)}
        return cls(rotated, convention.interleaved, text.kv_lora_rank if convention.latent else 0)

    def rotates(self, layer: int) -> bool:
        return layer in self.frequencies

    def rotate(self, layer: int, keys: Tensor, shift: int) -> Tensor:
        """Return keys [..., head_dim] in fp32, as they would be `shift` positions later.

        This only rotates. The attention factor of YaRN and similar kinds is in the keys already.
        """
        rotated = keys.to(torch.float32, copy=True)
        if self.rotates(layer):
            angles = self.frequencies[layer].double() * shift
            cos, sin = torch.stack((angles.cos(), angles.sin())).to(rotated)
            part = rotated[..., self.start : self.start + 2 * len(angles)]
            x, y = (part[..., 0::2], part[..., 1::2]) if self.interleaved else part.chunk(2, -1)
            x[...], y[...] = x * cos - y * sin, x * sin + y * cos
        return rotated


def _why_not_shiftable(text: Any) -> str | None:
    if getattr(text, "alibi", False) or text.model_type in ("bloom", "mpt"):
        return "it uses ALiBi, not RoPE"
    if (length := steady_length(text)) is not None:
        return f"its RoPE changes its frequencies after {length:,} tokens"
    if text.model_type in CONVENTIONS:
        return None
    if getattr(text, "rope_parameters", None):
        return "the way it applies RoPE has not been verified"
    return "its config describes no RoPE"


def _frequencies(text: Any) -> list[Tensor]:
    """Return each layer's frequencies from the model's own code, which handles partial and scaled RoPE."""
    code = import_module(type(text).__module__.replace(".configuration_", ".modeling_"))
    if hasattr(text, "rotary_dim") and hasattr(code, "create_sinusoidal_positions"):
        sin, cos = code.create_sinusoidal_positions(2, text.rotary_dim)[1].chunk(2)
        return [torch.atan2(sin, cos)] * int(text.num_hidden_layers)
    embedding = getattr(code, type(text).__name__.removesuffix("Config") + "RotaryEmbedding", None)
    rotary = (embedding or getattr(code, CONVENTIONS[text.model_type].embedding))(text)
    if hasattr(rotary, "inv_freq"):
        return [rotary.inv_freq] * int(text.num_hidden_layers)
    return [getattr(rotary, f"{kind}_inv_freq") for kind in text.layer_types]


def steady_length(config: Any) -> int | None:
    """Return the length past which a model's RoPE switches frequencies, or None if it never does."""
    text = config.get_text_config(decoder=True)
    parameters = getattr(text, "rope_parameters", None) or {}
    kinds = [kind for kind in parameters.values() if isinstance(kind, dict)] or [parameters]
    lengths = [text.max_position_embeddings for kind in kinds if "dynamic" in kind.get("rope_type", "")]
    lengths += [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]
    return min(lengths, default=None)
