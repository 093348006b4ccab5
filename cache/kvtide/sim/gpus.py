"""A cost model estimated from a GPU's published peaks and a model's config. It has not been checked on any GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from kvtide.errors import InputError
from kvtide.layout.files import gist
from kvtide.layout.groups import ELEMENT_BYTES, Dtype, Layout
from kvtide.sim.world import CostModel, attention_groups

if TYPE_CHECKING:
    from transformers import PretrainedConfig

BANDWIDTH_SHARE = 0.8  # of the peak, that a decode step is taken to reach
FLOPS_SHARE = 0.5  # likewise for a prefill


class Gpu(NamedTuple):
    memory_bytes_per_s: float
    flops: float  # dense, in bf16
    link_bytes_per_s: float  # what copies reach over its PCIe link, each way


GPUS = {
    "a100": Gpu(2.04e12, 312e12, 25e9),
    "l40s": Gpu(0.864e12, 362e12, 25e9),
    "h100": Gpu(3.35e12, 989e12, 50e9),
    "h200": Gpu(4.8e12, 989e12, 50e9),
    "b200": Gpu(7.7e12, 2250e12, 50e9),
    "mi300x": Gpu(5.3e12, 1307e12, 50e9),
}


def estimate_cost(gpu: Gpu, config: PretrainedConfig, layout: Layout, dtype: Dtype) -> CostModel:
    """Estimate the rates. Decoding is bound by the bytes that it reads, and prefill by its multiplications.

    A step reads the active weights and its sequences' KV. A prompt token takes two operations for each active weight,
    and those of `_attention_flops` for each token that it attends to.
    """
    config = config.get_text_config(decoder=True)
    weights = active_weights(config)
    bytes_per_s = BANDWIDTH_SHARE * gpu.memory_bytes_per_s
    flops = FLOPS_SHARE * gpu.flops
    pair_flops = _attention_flops(config, layout)
    return CostModel(
        step_s=weights * ELEMENT_BYTES[dtype] / bytes_per_s,
        kv_bytes_per_s=bytes_per_s,
        prefill_tokens_per_s=flops / (2 * weights),
        attention_pairs_per_s=flops / pair_flops if pair_flops else None,
        link_bytes_per_s=gpu.link_bytes_per_s,
    )


def active_weights(config: PretrainedConfig) -> float:
    """Return how many weights a token is multiplied by. That leaves out embeddings, and the experts that it skips."""
    import torch
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    except Exception as error:  # a model's class rejects a config with whatever its first use raises
        raise InputError(
            f"--gpu cannot count this model's weights: {gist(error)}. Set --step-ms and --prefill-rate in its place."
        ) from error
    weights = 0.0
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Embedding):
            share = config.num_experts_per_tok / module.num_experts if name.endswith(".experts") else 1
            weights += share * sum(parameter.numel() for parameter in module.parameters(recurse=False))
    return weights


def _attention_flops(config: PretrainedConfig, layout: Layout) -> int:
    """Return the operations for one token to attend to one other in every layer: its score, and its value's share."""
    flops = 0
    for group in attention_groups(layout):
        head_values = config.qk_head_dim + config.v_head_dim if group.kind == "mla" else 2 * group.head_dim
        flops += 2 * head_values * config.num_attention_heads * len(group.layers)
    return flops
