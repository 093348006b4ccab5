"""Turns a config and the user's settings into the one layout that everything else reads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, get_args

from kvtide.errors import InputError
from kvtide.layout.architectures import POSITION_TABLE
from kvtide.layout.config import DTYPE_NAMES, load_config, model_dtype
from kvtide.layout.groups import Dtype, Group, Kind, KVDtype, Layout, vector_bytes
from kvtide.layout.layers import Layers

if TYPE_CHECKING:
    from transformers import PretrainedConfig

__all__ = ["load_config", "model_dtype", "resolve_layout"]

UNSTATED_SEQ_LEN = 8192  # for models with no positions, such as Mamba and BLOOM, whose configs give no length


def resolve_layout(
    config: PretrainedConfig,
    *,
    block_size: int = 32,
    kv_dtype: KVDtype,
    max_seq_len: int | None = None,
    max_attention_window: Sequence[int] | None = None,
    sink_tokens: int = 0,
    draft_layers: bool = False,
    dtype: Dtype | None = None,
) -> Layout:
    """The groups and bytes of a model, or an `InputError` that says why it cannot be sized.

    `max_attention_window` repeats over the layers, and only narrows them. `dtype` is the one that the model computes
    in, and so keeps conv state in: by default `kv_dtype` or, if that is quantized, the config's own.
    """
    _require("--block-size", [block_size], 1)
    _require("--max-seq-len", [] if max_seq_len is None else [max_seq_len], 1)
    _require("--max-attention-window", max_attention_window or [], 1)
    _require("the number of sink tokens", [sink_tokens], 0)
    layers = Layers(config)
    seq_len = _seq_len(layers, max_seq_len)
    dtype = dtype or next((d for d in DTYPE_NAMES.values() if d == kv_dtype), None) or model_dtype(config, "auto")

    groups = layers.groups(dtype)
    if not groups:
        raise layers.refusal("none of its layers keeps anything")
    if draft_layers:
        groups += layers.draft_groups(groups)
    # Unless a length is asked for, a window as long as the model's own context stays as the model states it.
    groups = [_clamp(group, max_seq_len or seq_len + 1) for group in groups]
    if caps := max_attention_window:
        groups = [_narrow(group, caps[group.layers[0] % len(caps)], seq_len) for group in groups]
    groups = [replace(group, sinks=sink_tokens) if group.kind == "window" else group for group in groups]
    for group in groups:
        vector_bytes(kv_dtype, group.head_dim)  # so that a format that does not fit is refused here, not at first use
    return Layout(
        _merge(groups),
        block_size,
        kv_dtype,
        seq_len,
        layers.size(layers.text, "vocab_size"),
        shared_layers=tuple(layers.shared().items()),
        draft_layers=layers.draft_count(),
    )


def _require(setting: str, values: Iterable[int], least: int) -> None:
    for value in values:
        if value < least:
            raise InputError(f"{setting} is {value}. Make it at least {least}.")


def _seq_len(layers: Layers, requested: int | None) -> int:
    key = "max_seq_len" if layers.name == "mpt" else "max_position_embeddings"
    own = UNSTATED_SEQ_LEN if getattr(layers.text, key, None) is None else layers.size(layers.text, key)
    if requested and requested > own and layers.name in POSITION_TABLE:
        raise InputError(
            f"{layers.name} has a table of {own:,} positions, and --max-seq-len is {requested:,}. "
            f"Lower it to {own} or less."
        )
    return requested or own


def _clamp(group: Group, seq_len: int) -> Group:
    """A window or a chunk that holds the longest sequence is full attention."""
    return replace(group, kind="full", window=None) if group.window and group.window >= seq_len else group


def _narrow(group: Group, cap: int, seq_len: int) -> Group:
    if group.kind == "state" or cap >= (group.window or seq_len):
        return group
    if group.kind in ("chunked", "mla"):
        raise InputError(
            f"--max-attention-window gives layer {group.layers[0]} a window of {cap:,}, and {group.kind} attention "
            f"cannot take one. Raise it to {group.window or seq_len} for that layer."
        )
    return replace(group, kind="window", window=cap)


def _merge(groups: Iterable[Group]) -> tuple[Group, ...]:
    """Join the groups that differ only in their layers. The model's own come first, and of those full attention."""
    layers: dict[Group, tuple[int, ...]] = {}
    for group in groups:
        shape = replace(group, layers=())
        layers[shape] = layers.get(shape, ()) + group.layers
    shapes = sorted(layers, key=lambda shape: (shape.draft, shape.indexer, get_args(Kind).index(shape.kind)))
    return tuple(replace(shape, layers=layers[shape]) for shape in shapes)
