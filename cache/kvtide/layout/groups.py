"""What a model keeps per token, as groups of layers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from kvtide.errors import InputError

Kind = Literal["full", "window", "chunked", "mla", "state"]
Dtype = Literal["fp32", "fp16", "bf16"]
KVDtype = Literal["fp32", "fp16", "bf16", "fp8", "q8_0", "q4_0"]

# fp8's scales are per layer and live outside the pages.
ELEMENT_BYTES: dict[KVDtype, int] = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1}

# ggml's formats pack a run of values behind one fp16 scale.
RUN_ELEMENTS = 32
RUN_BYTES: dict[KVDtype, int] = {"q8_0": 34, "q4_0": 18}

# A snapshot of recurrent state that saves this many tokens is cached as long as KV is. Sizes allow for one in so many.
SNAPSHOT_TOKENS = 4096


def vector_bytes(kv_dtype: KVDtype, elements: int) -> int:
    """The bytes of one head's vector for one token."""
    if kv_dtype in ELEMENT_BYTES:
        return elements * ELEMENT_BYTES[kv_dtype]
    if elements % RUN_ELEMENTS:
        raise InputError(
            f"{kv_dtype} packs {RUN_ELEMENTS} values at a time, and this model's head_dim is {elements}. "
            f"Set --kv-dtype to one of {', '.join(ELEMENT_BYTES)}."
        )
    return elements // RUN_ELEMENTS * RUN_BYTES[kv_dtype]


class State(NamedTuple):
    """What one recurrent layer carries from token to token. Errors in it compound, so it is never quantized."""

    recurrent_elements: int
    conv_elements: int
    recurrent_dtype: Dtype
    conv_dtype: Dtype

    @property
    def bytes(self) -> int:
        recurrent = vector_bytes(self.recurrent_dtype, self.recurrent_elements)
        return recurrent + vector_bytes(self.conv_dtype, self.conv_elements)


@dataclass(frozen=True)
class Group:
    """The layers that share one KV shape and one retention rule.

    A page is [layers, planes, block_size, kv_heads, vector_bytes]. A state group has no heads: its page is one
    snapshot of its layers' state, whatever the block size.
    """

    kind: Kind
    layers: tuple[int, ...]
    kv_heads: int
    head_dim: int
    window: int | None = None  # the tokens that one token attends to, itself included; or the size of a chunk
    sinks: int = 0  # leading tokens that the window never drops
    state: State | None = None
    indexer: bool = False  # holds the keys by which sparse attention picks its tokens, beside the layers' KV
    draft: bool = False  # multi-token-prediction layers, numbered on from the model's last layer

    @property
    def planes(self) -> int:
        """Tensors per layer: K and V, or MLA's one latent."""
        return 1 if self.kind == "mla" else 2

    @property
    def elements_per_token(self) -> int:
        return len(self.layers) * self.planes * self.kv_heads * self.head_dim

    def token_bytes(self, kv_dtype: KVDtype) -> int:
        """What one token adds to a page. State does not grow with the tokens, so for a state group this is 0."""
        return len(self.layers) * self.planes * self.kv_heads * vector_bytes(kv_dtype, self.head_dim)

    def page_bytes(self, kv_dtype: KVDtype, block_size: int) -> int:
        return len(self.layers) * self.state.bytes if self.state else block_size * self.token_bytes(kv_dtype)

    def describe(self) -> dict[str, object]:
        """The group as JSON. Keys after the first five appear only where they apply."""
        described: dict[str, object] = {
            "layers": len(self.layers),
            "kind": self.kind,
            "window": self.window,
            "kv_heads": None if self.state else self.kv_heads,
            "head_dim": None if self.state else self.head_dim,
        }
        if self.state:
            described["recurrent_elements_per_layer"] = self.state.recurrent_elements
            described["conv_elements_per_layer"] = self.state.conv_elements
        extras = {"sinks": self.sinks, "indexer": self.indexer, "draft": self.draft}
        return described | {key: value for key, value in extras.items() if value}


def _rounded(state_bytes: int, attention_bytes: int) -> int:
    """A state page, larger by at most 1/16 if that brings its common multiple with the attention pages down.

    A pool is cut into slabs of that multiple. Unrounded, Nemotron-H's would be 68 GiB.
    """
    unit = attention_bytes
    while unit > state_bytes // 16 and unit % 8 == 0:
        unit //= 2
    rounded = state_bytes + -state_bytes % unit if unit <= state_bytes // 16 else state_bytes
    return min(state_bytes, rounded, key=lambda size: math.lcm(size, attention_bytes))


@dataclass(frozen=True)
class Layout:
    """Everything that sizes a cache. It is resolved once, and all else reads it."""

    groups: tuple[Group, ...]
    block_size: int
    kv_dtype: KVDtype
    max_seq_len: int
    vocab_size: int
    shared_layers: tuple[tuple[int, int], ...] = ()  # (reader, owner): the reader attends to the owner's KV
    draft_layers: int = 0  # how many the model has; they are in `groups` only if they were asked for

    @cached_property
    def page_bytes(self) -> tuple[int, ...]:
        """The size of one page of each group."""
        sizes = [(g, g.page_bytes(self.kv_dtype, self.block_size)) for g in self.groups]
        attention = math.lcm(4, *(size for g, size in sizes if not g.state))
        return tuple(_rounded(size, attention) if g.state else size for g, size in sizes)

    @cached_property
    def block_bytes(self) -> int:
        """One page of every group."""
        return sum(self.page_bytes)

    @cached_property
    def state_bytes(self) -> int:
        """One snapshot of all recurrent state."""
        return sum(size for group, size in zip(self.groups, self.page_bytes, strict=True) if group.kind == "state")

    @cached_property
    def cached_block_bytes(self) -> int:
        """What a block takes in a cache: a page of every attention group, and its share of a snapshot."""
        blocks = max(1, min(SNAPSHOT_TOKENS, self.max_seq_len) // self.block_size)
        return self.block_bytes - self.state_bytes + -(-self.state_bytes // blocks)

    @cached_property
    def bytes_per_token(self) -> int:
        """The usual measure of a model: all attention layers, windows ignored; no draft layers, indexer or state."""
        return sum(g.token_bytes(self.kv_dtype) for g in self.groups if not (g.indexer or g.draft))

    def bytes_for(self, tokens: int) -> int:
        """The bytes that this many tokens take in a cache."""
        return tokens * self.cached_block_bytes // self.block_size

    def tokens_in(self, size_bytes: int) -> int:
        """The tokens that a cache of this size holds, in whole blocks, with any indexer and recurrent state."""
        return size_bytes // self.cached_block_bytes * self.block_size

    def describe(self) -> dict[str, object]:
        """The layout as JSON. `groups` are the model's own layers; `extra_groups` are an indexer's and the drafts'."""
        return {
            "bytes_per_token": self.bytes_per_token,
            "block_bytes": self.cached_block_bytes,
            "snapshot_bytes": self.state_bytes,
            "groups": [g.describe() for g in self.groups if not (g.indexer or g.draft)],
            "extra_groups": [g.describe() for g in self.groups if g.indexer or g.draft],
            "kv_shared_layers": len(self.shared_layers),
            "mtp_layers": self.draft_layers,
        }
