"""The architectures that kvtide can size, by the model_type of their text model.

A config does not say how its model reads it, and models that look alike keep different things. So each name here
has been compared with the cache of a running model (tests/layout/tiny_models.py), and any other is refused.
The comparison covers KV shapes, state bytes, the tokens that each layer attends to, and whether the model can run past
its length. It does not run draft layers.

To add an architecture, name it here and run `python tests/layout/tiny_models.py MODEL_TYPE`.
"""

from collections.abc import Callable
from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# K and V of one size for each KV head.
ATTENTION = _names("""
    afmoe apertus apertus1p5_text arcee aria_text beam biogpt bitnet bloom codegen cohere cohere2 cohere2_moe ctrl cwm
    dbrx diffllama doge dots1 ergo ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon flex_olmo flint gemma gemma2
    gemma3_text gemma3n_text gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4v_moe_text glm4v_text gpt2
    gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gpt_oss gptj granite granite_swa granitemoe granitemoe_swa
    granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2
    jetmoe kolibri1 laguna llama llama4_text mellum minicpm5_moe minimax_m2 ministral ministral3 mistral mixtral
    modernbert-decoder mpt nanochat nemotron olmo olmo2 olmo3 olmoe opt param2moe persimmon phi phi3 phimoe qwen2
    qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 qwen3_moe qwen3_vl_moe_text qwen3_vl_text sarvam_moe seed_oss smollm3
    solar_open stablelm starcoder2 vaultgemma xglm
""")

# One latent for all heads.
MLA = _names("""
    axk1 axk2 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa hy_v4 kimi_linear minicpm3
    sarvam_mla youtu
""")

# Positions index a table, learned or computed once, so these cannot run past their own length.
POSITION_TABLE = _names("biogpt codegen ctrl gpt2 gpt_bigcode gpt_neo gptj mpt opt")


def _gated_delta(key_heads: int, key_dim: int, value_heads: int, value_dim: int, kernel: int) -> tuple[int, int]:
    return value_heads * key_dim * value_dim, (2 * key_heads * key_dim + value_heads * value_dim) * (kernel - 1)


def _mamba(width: int, state_size: int, groups: int, kernel: int) -> tuple[int, int]:
    """Mamba-2 also convolves B and C, once for each of its groups. Mamba-1 does not, and has 0 groups here."""
    return width * state_size, (width + 2 * groups * state_size) * (kernel - 1)


# The recurrent and the conv elements of one state layer. A convolution needs its last `kernel - 1` inputs.
_STATE: dict[str, Callable[[Any], tuple[int, int]]] = {
    "lara_mini olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next": lambda c: _gated_delta(
        c.linear_num_key_heads,
        c.linear_key_head_dim,
        c.linear_num_value_heads,
        c.linear_value_head_dim,
        c.linear_conv_kernel_dim,
    ),
    "bailing_hybrid kimi_linear": lambda c: _gated_delta(
        c.linear_num_heads, c.linear_head_dim, c.linear_num_heads, c.linear_head_dim, c.linear_conv_kernel_dim
    ),
    "falcon_mamba mamba": lambda c: _mamba(c.intermediate_size, c.state_size, 0, c.conv_kernel),
    "jamba zamba": lambda c: _mamba(c.mamba_expand * c.hidden_size, c.mamba_d_state, 0, c.mamba_d_conv),
    "mamba2": lambda c: _mamba(c.num_heads * c.head_dim, c.state_size, c.n_groups, c.conv_kernel),
    "bamba falcon_h1 granitemoehybrid": lambda c: _mamba(
        c.mamba_n_heads * c.mamba_d_head, c.mamba_d_state, c.mamba_n_groups, c.mamba_d_conv
    ),
    "nemotron_h": lambda c: _mamba(c.mamba_num_heads * c.mamba_head_dim, c.ssm_state_size, c.n_groups, c.conv_kernel),
    "zamba2": lambda c: _mamba(c.mamba_expand * c.hidden_size, c.mamba_d_state, c.mamba_ngroups, c.mamba_d_conv),
    "lfm2 lfm2_moe lfm3": lambda c: (0, c.hidden_size * (c.conv_L_cache - 1)),
}
STATE = {name: sizes for names, sizes in _STATE.items() for name in names.split()}

KNOWN = ATTENTION | MLA | STATE.keys()
