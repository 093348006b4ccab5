"""What a model keeps per token, as groups of layers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Kind = Literal["full", "mla"]
KVDtype = Literal["fp32", "fp16", "bf16", "fp8"]

ELEMENT_BYTES: dict[KVDtype, int] = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1}


@dataclass(frozen=True)
class Group:
    """The layers that share one KV shape and one retention rule."""

    kind: Kind
    layers: tuple[int, ...]
    kv_heads: int
    head_dim: int

    @property
    def planes(self) -> int:
        """Tensors per layer: K and V, or MLA's one latent."""
        return 1 if self.kind == "mla" else 2

    @property
    def elements_per_token(self) -> int:
        return len(self.layers) * self.planes * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Layout:
    """Everything that sizes a cache. It is resolved once, and all else reads it."""

    groups: tuple[Group, ...]
    block_size: int
    kv_dtype: KVDtype
    max_seq_len: int
    vocab_size: int

    @cached_property
    def page_bytes(self) -> tuple[int, ...]:
        """The size of one page of each group."""
        return tuple(g.elements_per_token * self.block_size * ELEMENT_BYTES[self.kv_dtype] for g in self.groups)

    @cached_property
    def block_bytes(self) -> int:
        """One page of every group."""
        return sum(self.page_bytes)

    @property
    def bytes_per_token(self) -> int:
        return self.block_bytes // self.block_size
