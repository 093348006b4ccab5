"""The models and settings that the transformers engine refuses, and that a probe of a few tokens would not reveal."""

from typing import Any

from kvtide.errors import InputError
from kvtide.layout.groups import Layout
from kvtide.layout.resolve import resolve_layout
from kvtide.ops.rope import steady_length

OTHER_ENGINES = "Use vLLM or SGLang with kvtide's connector, or give --engine your own."


def check_layout(config: Any, layout: Layout) -> None:
    for group in layout.groups:
        if group.state or group.indexer:
            what = "keeps recurrent state" if group.state else "picks its keys with a sparse indexer"
            raise InputError(
                f"the transformers engine cannot run {config.model_type}: layer {group.layers[0]} {what}. "
                f"{OTHER_ENGINES}"
            )
    if (steady := steady_length(config)) is not None and layout.max_seq_len > steady:
        raise InputError(
            f"{config.model_type}'s RoPE changes its frequencies after {steady:,} tokens, which would make cached "
            f"keys stale. Set --max-seq-len to {steady} or less."
        )


def check_own_windows(config: Any, layout: Layout) -> None:
    """Refuse windows that differ from the config's, for a model that builds its own masks."""
    own = resolve_layout(config, kv_dtype=layout.kv_dtype, max_seq_len=layout.max_seq_len)
    if _windows(own) != _windows(layout):
        raise InputError(
            f"{config.model_type} builds its own attention masks, so kvtide cannot change its windows. "
            "Leave out --max-attention-window and --sink-tokens."
        )


def _windows(layout: Layout) -> dict[int, tuple[int, int]]:
    return {
        layer: (group.window, group.sinks)
        for group in layout.groups
        for layer in group.layers
        if group.window and group.window < layout.max_seq_len and not group.draft
    }
