"""Tiny random models, seeded, whose greedy output depends on their whole context."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 256
WINDOW = 24

COMMON = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": False}
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 4096}
LLAMA = SIZES | {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
MIXED = LLAMA | {
    "num_hidden_layers": 3,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
MLA = SIZES | {
    "intermediate_size": 96,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 48,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
    "first_k_dense_replace": 2,
}

# name -> (model type, settings)
MODELS = {
    "llama": ("llama", LLAMA),
    "gpt2": ("gpt2", SIZES),
    "mistral": ("mistral", LLAMA | {"sliding_window": WINDOW}),
    "gemma": ("gemma3_text", MIXED | {"query_pre_attn_scalar": 32}),
    "deepseek": ("deepseek_v3", MLA),
    "softcap": ("gemma2", MIXED | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0}),
    "sink_logits": ("gpt_oss", MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "chunked": (
        "llama4_text",
        LLAMA
        | {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "floor_scale": 16, "attn_scale": 0.5}
        | {"intermediate_size_mlp": 96, "moe_layers": []},
    ),
    "shared_kv": (
        "gemma3n_text",
        MIXED
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 8}
        | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8},
    ),
    "alibi": ("bloom", {"hidden_size": 64, "n_layer": 2, "n_head": 2}),
}


def build_tiny(model_type, settings, seed=0):
    config = AutoConfig.for_model(model_type, **(COMMON | settings))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return randomize(AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32))


@torch.no_grad()
def randomize(model):
    """With the usual small weights attention hardly matters, and a wrong cache would give the same tokens."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=0.16)
        elif "bias" in name or "sinks" in name:
            weight.normal_(std=0.05 if "bias" in name else 2)
    return model.eval()


def save_tiny(name, folder, seed=0, **settings):
    """Write the model into `folder / name`, and return that path. `settings` override its config."""
    model_type, defaults = MODELS[name]
    path = Path(folder) / name
    build_tiny(model_type, defaults | settings, seed).save_pretrained(path)
    return path


def shrunk(model_type):
    """Settings that make most architectures tiny and keep their other defaults."""
    own = AutoConfig.for_model(model_type).to_dict()
    small = LLAMA | {"hidden_size": 128, "num_hidden_layers": 4, "rotary_dim": 16}
    if own.get("kv_lora_rank"):
        small |= MLA | {"head_dim": 16, "qk_head_dim": 48, "num_hidden_layers": 4}
    small |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4)
    small |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"], 32)
    small |= {"num_experts_per_tok": 2, "moe_k": 2, "n_group": 1, "topk_group": 1, "is_decoder": True}
    small |= {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
    if own.get("sliding_window"):
        small["sliding_window"] = WINDOW
    aliases = AutoConfig.for_model(model_type).attribute_map
    return {aliases.get(key, key): value for key, value in small.items() if aliases.get(key, key) in own}
