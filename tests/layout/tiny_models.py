"""Runs tiny random models, and compares what they cache and attend to with their layouts.

`python tests/layout/tiny_models.py [MODEL_TYPE...]` checks the named architectures, or all that kvtide accepts.
"""

import copy
import dataclasses
import sys

import torch
import transformers

from kvtide.layout.architectures import KNOWN, MLA, POSITION_TABLE
from kvtide.layout.resolve import resolve_layout

TOKENS = 21
POSITIONS = 32

# Sizes differ from each other, so that reading the wrong one shows.
# fmt: off
TINY = {
    "hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 8, "vocab_size": 128,
    "max_position_embeddings": POSITIONS, "max_seq_len": POSITIONS, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "rotary_dim": 8, "word_embed_proj_dim": 96, "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2,
    # windows
    "sliding_window": 6, "use_sliding_window": True, "max_window_layers": 2, "attention_chunk_size": 8,
    "window_size": 6, "local_attention": 12, "local_attention_window": 6,
    # MLA
    "kv_lora_rank": 40, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 16,
    "index_head_dim": 20, "index_n_heads": 2, "index_topk": 64, "head_dim": 16,
    # state
    "linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 6,
    "linear_head_dim": 10, "linear_num_heads": 3, "mamba_n_heads": 16, "mamba_d_head": 12, "mamba_d_ssm": 192,
    "mamba_d_state": 10, "mamba_n_groups": 2, "mamba_chunk_size": 8, "mamba_num_heads": 16, "mamba_head_dim": 12,
    "ssm_state_size": 10, "state_size": 10, "n_groups": 2, "num_heads": 16, "chunk_size": 8,
    # feed-forward
    "intermediate_size": 32, "intermediate_size_mlp": 32, "dense_intermediate_size": 32, "ffn_dim": 32, "dff": 32,
    "ffn_hidden_size": 32, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16,
    "shared_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16, "num_experts": 4,
    "num_local_experts": 4, "n_routed_experts": 4, "moe_num_experts": 4, "n_shared_experts": 1,
    "num_experts_per_tok": 2, "moe_k": 2, "n_group": 1, "topk_group": 1,
}
# fmt: on

MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 4, 4]}}

# A name is a model_type, with a label after a colon if it has several cases.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96, "hidden_size": 96},
    },
    "falcon:grouped": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon:multi-head": {"multi_query": False},
    "gemma4_text": {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm4v_moe_text": MROPE | {"head_dim": 48},
    "glm4v_text": MROPE,
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 4},
    "gpt_bigcode:multi-head": {"multi_query": False},
    "gpt_neo": {"attention_types": [[["global", "local"], 4]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 4},
    "helium": {"head_dim": 24},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 4},
    "llama:stray-window": {"sliding_window": 6},
    "mamba2": {"head_dim": 12},
    "qwen2:undeclared-head-dim": {"head_dim": 16},
    "qwen2_5_vl_text": MROPE,
    "qwen2_vl_text": MROPE,
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 4},
}


def tiny_config(name, **settings):
    model_type = name.partition(":")[0]
    cls = transformers.CONFIG_MAPPING[model_type]
    fields = {field.name for field in dataclasses.fields(cls)}
    tiny = {}
    for key, value in TINY.items():
        for spelling in (key, cls.attribute_map.get(key)):
            if spelling in fields:
                tiny.setdefault(spelling, value)
    if model_type in MLA:
        tiny["num_key_value_heads"] = 4
    return cls(**tiny | copy.deepcopy(SPECIAL.get(name, {})) | settings)


def build(config):
    torch.manual_seed(0)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.bfloat16}
    return auto.from_config(copy.deepcopy(config), **options).eval()


def observed(model):
    """What each layer has cached after a prompt, and the tokens that each attention layer's queries gave weight to."""
    with torch.no_grad():
        output = model(input_ids=torch.arange(3, 3 + TOKENS)[None], use_cache=True, output_attentions=True)
    kept = {}
    for index, layer in enumerate((output.get("past_key_values") or output["cache_params"]).layers):
        if (keys := getattr(layer, "keys", None)) is not None and keys.numel():
            kept[index, "kv"] = (keys.shape[1], keys.shape[3] + layer.values.shape[3])
        for states in getattr(layer, "compressed_states", {}).values():
            kept[index, "indexer"] = (1, states.numel() // TOKENS)
        # transformers keeps one more input of a convolution than the next token needs.
        conv = [t[..., 1:] for t in getattr(layer, "conv_states", {}).values() if t is not None]
        recurrent = [t for t in getattr(layer, "recurrent_states", {}).values() if t is not None]
        if conv or recurrent:
            kept[index, "state"] = sum(t.numel() * t.element_size() for t in conv + recurrent)
    weights = [w for w in output.get("attentions") or () if w is not None and w.shape[-2:] == (TOKENS, TOKENS)]
    return kept, [(w[0] > 0).any(0).sum(-1).tolist() for w in weights]


def predicted(layout):
    kept, reach = {}, {}
    for group in layout.groups:
        for index in group.layers:
            if group.state:
                kept[index, "state"] = group.state.bytes
                continue
            kept[index, "indexer" if group.indexer else "kv"] = (group.kv_heads, group.planes * group.head_dim)
            span = group.window or TOKENS
            reach[index] = [p % span + 1 if group.kind == "chunked" else min(p + 1, span) for p in range(TOKENS)]
    reach |= {reader: reach[owner] for reader, owner in layout.shared_layers}
    return kept, [reach[index] for index in sorted(reach)]


def runs_past_its_length(model):
    try:
        with torch.no_grad():
            model(input_ids=torch.full((1, POSITIONS + 8), 3))
    except (IndexError, RuntimeError):
        return False
    return True


def check(name, **settings):
    config = tiny_config(name, **settings)
    model = build(config)
    (kept, reach), (real_kept, real_reach) = predicted(resolve_layout(config, kv_dtype="bf16")), observed(model)
    assert kept == real_kept, f"the layout keeps {kept}, the model {real_kept}"
    assert reach == real_reach, f"the layout attends to {reach}, the model to {real_reach}"
    assert runs_past_its_length(model) == (config.model_type not in POSITION_TABLE), "POSITION_TABLE is wrong"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    names, failures = sys.argv[1:] or sorted(KNOWN | SPECIAL.keys()), 0
    for name in names:
        try:
            check(name)
        except Exception as error:
            failures += 1
            print(f"{name}: {error!r:.400}", flush=True)
    print(f"{len(names) - failures} of {len(names)} agree")
    sys.exit(failures > 0)
