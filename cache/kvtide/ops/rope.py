"""Moving keys to other positions, by the model's own rotary embedding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rope:
    """Which parts of a cached key turn with its position, and how fast."""

    frequencies: Mapping[int, Tensor]  # layer -> [pairs] radians per position; layers without RoPE are left out
    interleaved: bool = False  # pair i is (2i, 2i + 1), and not (i, i + pairs)
    start: int = 0  # where the rotary part of a key begins: MLA keeps it behind the latent

    def rotates(self, layer: int) -> bool:
        return layer in self.frequencies

    def rotate(self, layer: int, keys: Tensor, shift: int) -> Tensor:
        """Keys [..., head_dim] in fp32, as they would be `shift` positions later.

        A pure rotation: the attention factor of scaled kinds is in the keys already.
        """
        rotated = keys.to(torch.float32, copy=True)
        if self.rotates(layer):
            angles = self.frequencies[layer].double() * shift
            cos, sin = torch.stack((angles.cos(), angles.sin())).to(rotated)
            part = rotated[..., self.start : self.start + 2 * len(angles)]
            x, y = (part[..., 0::2], part[..., 1::2]) if self.interleaved else part.chunk(2, -1)
            x[...], y[...] = x * cos - y * sin, x * sin + y * cos
        return rotated


def steady_length(config: Any) -> int | None:
    """The length past which a model's RoPE switches frequencies, or None if it never does."""
    text = config.get_text_config(decoder=True)
    parameters = getattr(text, "rope_parameters", None) or {}
    kinds = [kind for kind in parameters.values() if isinstance(kind, dict)] or [parameters]
    lengths = [text.max_position_embeddings for kind in kinds if "dynamic" in kind.get("rope_type", "")]
    lengths += [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]
    return min(lengths, default=None)
