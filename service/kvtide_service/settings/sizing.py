"""From the settings to a layout and a rank's config."""

from typing import NamedTuple

from kvtide.core.config import RankConfig, pool_bytes_for
from kvtide.layout.groups import Dtype, Layout
from kvtide.layout.resolve import load_config, model_dtype, resolve_layout
from kvtide_service.settings.config import Sizing


class Model(NamedTuple):
    layout: Layout
    dtype: Dtype


def resolve_model(sizing: Sizing) -> Model:
    config = load_config(sizing.model)
    dtype = model_dtype(config, sizing.dtype)
    layout = resolve_layout(
        config,
        block_size=sizing.block_size,
        kv_dtype=dtype if sizing.kv_dtype == "auto" else sizing.kv_dtype,
        dtype=dtype,
        max_seq_len=sizing.max_seq_len,
        max_attention_window=sizing.max_attention_window,
        sink_tokens=sizing.sink_tokens,
    )
    return Model(layout, dtype)


def stated_pool_bytes(sizing: Sizing, layout: Layout) -> int | None:
    """The pool's size, if the settings give one."""
    sizes = [] if sizing.device_size is None else [int(sizing.device_size)]
    if sizing.device_tokens is not None:
        sizes.append(pool_bytes_for(layout, sizing.device_tokens))
    return min(sizes, default=None)


def rank_config(sizing: Sizing, layout: Layout, pool_bytes: int) -> RankConfig:
    return RankConfig(
        layout, pool_bytes, sizing.policy, sizing.max_batch_size, sizing.max_prefill_tokens, sizing.draft_tokens
    )
