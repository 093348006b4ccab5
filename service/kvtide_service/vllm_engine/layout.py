"""The layout of a model under vLLM's runner, and the settings that cannot apply to it. This needs no vLLM."""

from dataclasses import replace

from kvtide.errors import InputError
from kvtide.layout.groups import Group, Layout
from kvtide_service.settings.config import Settings
from kvtide_service.settings.sizing import Model

USE_CONNECTOR = "Run `vllm serve` with kvtide's connector, beside --engine none: see docs/connectors.md."
MLA_BLOCK_SIZE = 64  # FlashMLA takes no other, and vLLM would fall back to a slower kernel
CANNOT_SHIFT = (
    "shift_keep is set, but --engine vllm cannot shift a context. Leave it out, or use --engine transformers."
)


def vllm_model(settings: Settings, model: Model) -> Model:
    """Return the model with one group, whose page is one of vLLM's blocks. Raises InputError if it does not map."""
    layout = model.layout
    for group in layout.groups:
        if group.state or group.indexer:
            what = "keeps recurrent state" if group.state else "picks its keys with a sparse indexer"
            raise InputError(f"--engine vllm cannot run this model: layer {group.layers[0]} {what}. {USE_CONNECTOR}")
    if layout.kv_dtype not in (model.dtype, "fp8"):
        raise InputError(
            f"--engine vllm cannot keep KV in {layout.kv_dtype}. Set --kv-dtype to {model.dtype} or fp8. "
            f"For vLLM's other formats: {USE_CONNECTOR}"
        )
    if settings.draft_tokens:
        raise InputError(f"--engine vllm does not speculate. Leave out --draft-tokens. Or: {USE_CONNECTOR}")
    if settings.max_attention_window or settings.sink_tokens:
        raise InputError(
            "--engine vllm attends as the model's config says. Leave out --max-attention-window and --sink-tokens."
        )
    if layout.groups[0].kind == "mla" and "block_size" not in settings.model_fields_set:
        layout = replace(layout, block_size=MLA_BLOCK_SIZE)
    return model._replace(layout=replace(layout, groups=(_one_group(layout),)))


def _one_group(layout: Layout) -> Group:
    """Join all layers. A windowed layer keeps all its tokens, and vLLM's kernel applies the window."""
    groups = layout.groups
    if len({(group.planes, group.kv_heads, group.head_dim) for group in groups}) > 1:
        # kvtide only copies these pages, so their size is all that matters.
        return Group("mla", (0,), 1, sum(group.elements_per_token for group in groups))
    layers = tuple(sorted(layer for group in groups for layer in group.layers))
    return Group("mla" if groups[0].kind == "mla" else "full", layers, groups[0].kv_heads, groups[0].head_dim)
