"""What the hosted engine must refuse, and a probe of a few tokens would not show."""

from typing import Any

from kvtide.errors import InputError
from kvtide.layout.groups import Layout
from kvtide.layout.resolve import resolve_layout
from kvtide.ops.rope import steady_length


def check_layout(config: Any, layout: Layout) -> None:
    for group in layout.groups:
        if group.state or group.indexer:
            what = "keeps recurrent state" if group.state else "picks its keys with a sparse indexer"
            raise InputError(
                f"the hosted engine cannot run {config.model_type}: layer {group.layers[0]} {what}. "
                "Give --engine your own."
            )
    if (steady := steady_length(config)) is not None and layout.max_seq_len > steady:
        raise InputError(
            f"{config.model_type}'s RoPE changes its frequencies after {steady:,} tokens, which would make cached "
            f"keys stale. Set --max-seq-len to {steady} or less."
        )


def check_own_windows(config: Any, layout: Layout) -> None:
    """A model that builds its own masks knows only its own windows."""
    own = resolve_layout(config, kv_dtype=layout.kv_dtype, max_seq_len=layout.max_seq_len)
    if _reaches(own) != _reaches(layout):
        raise InputError(
            f"{config.model_type} builds its own attention masks, so the hosted engine cannot change its windows. "
            "Leave out --max-attention-window and sink tokens."
        )


def _reaches(layout: Layout) -> dict[int, tuple[int, int]]:
    return {
        layer: (group.window, group.sinks)
        for group in layout.groups
        for layer in group.layers
        if group.window and group.window < layout.max_seq_len and not group.draft
    }
