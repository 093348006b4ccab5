"""Configs of invented models, each with a quirk that published configs have, and the layout that it must give.

If a `shared` folder lies beside the repository, its published configs are tested too.
"""

import json
import math
from pathlib import Path

PUBLISHED = Path(__file__).parents[2] / "shared/data/models"
COMMON = {"num_hidden_layers": 6, "hidden_size": 768, "num_attention_heads": 12, "max_position_embeddings": 16384}
GQA = COMMON | {"num_key_value_heads": 3}
MLA = COMMON | {"num_key_value_heads": 12, "kv_lora_rank": 256, "qk_rope_head_dim": 32, "num_nextn_predict_layers": 1}
FULL, SLIDING = "full_attention", "sliding_attention"


def group(kind, layers, kv_heads=3, head_dim=64, window=None):
    return {"layers": layers, "kind": kind, "window": window, "kv_heads": kv_heads, "head_dim": head_dim}


def state(layers, recurrent, conv):
    sizes = {"recurrent_elements_per_layer": recurrent, "conv_elements_per_layer": conv}
    return group("state", layers, None, None) | sizes


def case(model_type, config, bytes_per_token, *groups, **others):
    expected = {"bytes_per_token_bf16": bytes_per_token, "groups": list(groups)} | others
    return {"model_type": model_type} | config, expected


OURS = {
    "old key names": case("gpt2", {"n_layer": 5, "n_head": 4, "n_embd": 256}, 5120, group("full", 5, 4)),
    "no head_dim": case("llama", GQA, 4608, group("full", 6)),
    "head_dim is not hidden_size over heads": case(
        "qwen3", GQA | {"head_dim": 96}, 6912, group("full", 6, head_dim=96)
    ),
    "a window that is switched off": case(
        "qwen2", GQA | {"sliding_window": 2048, "use_sliding_window": False}, 4608, group("full", 6)
    ),
    "a window on every layer": case("mistral", GQA | {"sliding_window": 2048}, 4608, group("window", 6, window=2048)),
    "mistral with layer types and a window as long as the context": case(
        "mistral",
        GQA | {"head_dim": 64, "sliding_window": 16384, "layer_types": [FULL, SLIDING, SLIDING] * 2},
        4608,
        group("full", 2),
        group("window", 4, window=16384),
    ),
    "alternation that the model type implies": case(
        "gemma2",
        GQA | {"head_dim": 128, "sliding_window": 512, "torch_dtype": "float32"},
        9216,
        group("full", 3, head_dim=128),
        group("window", 3, head_dim=128, window=512),
    ),
    "a nested text config with a default pattern": case(
        "gemma3",
        {"text_config": GQA | {"model_type": "gemma3_text", "head_dim": 64, "sliding_window": 256}},
        4608,
        group("full", 1),
        group("window", 5, window=256),
    ),
    "quantized weights and no dtype": case(
        "gpt_oss",
        GQA
        | {"head_dim": 64, "sliding_window": 64, "layer_types": [SLIDING, FULL] * 3}
        | {"quantization_config": {"quant_method": "mxfp4"}},
        4608,
        group("full", 3),
        group("window", 3, window=64),
    ),
    "MLA with a draft layer": case(
        "deepseek_v3", MLA, 3456, group("mla", 6, 1, 288), mtp_layers=1, bytes_per_token_bf16_with_mtp=4032
    ),
    "MLA with an indexer": case(
        "deepseek_v32",
        MLA | {"index_head_dim": 64},
        3456,
        group("mla", 6, 1, 288),
        mtp_layers=1,
        indexer_elements_per_token=384,
    ),
    "multi_query that another key overrides": case(
        "falcon",
        COMMON | {"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 2},
        3072,
        group("full", 6, 2),
    ),
    "chunked attention": case(
        "llama4",
        {"text_config": GQA | {"model_type": "llama4_text", "head_dim": 64, "attention_chunk_size": 1024}},
        4608,
        group("full", 1),
        group("chunked", 5, window=1024),
    ),
    "linear attention at an interval": case(
        "qwen3_next",
        GQA
        | {"head_dim": 64, "full_attention_interval": 3, "linear_conv_kernel_dim": 4}
        | {"linear_num_key_heads": 4, "linear_key_head_dim": 64}
        | {"linear_num_value_heads": 8, "linear_value_head_dim": 64},
        1536,
        group("full", 2),
        state(4, 8 * 64 * 64, (2 * 4 + 8) * 64 * 3),
    ),
    "a pattern of Mamba, MLP and attention layers, and a bare Infinity": case(
        "nemotron_h",
        GQA
        | {"head_dim": 64, "hybrid_override_pattern": "M-M*-M", "time_step_limit": [0.0, math.inf]}
        | {"mamba_num_heads": 24, "mamba_head_dim": 64, "ssm_state_size": 32, "n_groups": 2, "conv_kernel": 4},
        768,
        group("full", 1),
        state(3, 24 * 64 * 32, (24 * 64 + 2 * 2 * 32) * 3),
    ),
    "layers that share KV, and a head_dim for each layer type": case(
        "gemma4_text",
        GQA
        | {"head_dim": 64, "global_head_dim": 128, "sliding_window": 128, "num_kv_shared_layers": 3}
        | {"layer_types": [SLIDING, SLIDING, FULL] * 2},
        3072,
        group("full", 1, head_dim=128),
        group("window", 2, window=128),
        kv_shared_layers=3,
    ),
}
EXPECTED = {name: expected for name, (_, expected) in OURS.items()}
if PUBLISHED.is_dir():
    EXPECTED |= json.loads((PUBLISHED / "expected.json").read_text())


def model_folder(name, tmp_path):
    """Return a folder with the config of one of the models in `EXPECTED`."""
    if name not in OURS:
        return PUBLISHED / name
    (tmp_path / "config.json").write_text(json.dumps(OURS[name][0]))
    return tmp_path
