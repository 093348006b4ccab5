"""How each architecture applies RoPE to the keys that it caches. No config says so.

The tests check every entry against the model's own code. An architecture that is not here is refused.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Convention(NamedTuple):
    interleaved: bool = False
    latent: bool = False  # MLA: the rotary part lies behind the latent
    rotates: Callable[[Any, int], bool] = lambda config, layer: True
    embedding: str = ""  # the class that computes the frequencies, unless it is named after the config's


def _sliding(config: Any, layer: int) -> bool:
    return bool(config.layer_types[layer] == "sliding_attention")


def _sliding_if_any(config: Any, layer: int) -> bool:
    return config.sliding_window is None or _sliding(config, layer)


def _listed(config: Any, layer: int) -> bool:
    return bool(config.no_rope_layers[layer])  # despite the name, 1 means that the layer has RoPE


_LIKE_LLAMA = """
    apertus arcee aria_text bitnet cwm diffllama doge falcon flex_olmo gemma gemma2 gemma4_text gemma4_unified_text
    glm4_moe gpt_neox gpt_neox_japanese gpt_oss granite granitemoe granitemoeshared hunyuan_v1_dense hunyuan_v1_moe
    hy_v3 hyperclovax jais2 jetmoe laguna llama mellum minimax_m2 ministral ministral3 mistral mixtral
    modernbert-decoder nemotron olmo olmo2 olmo3 olmoe persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe
    seed_oss solar_open stablelm starcoder2 vaultgemma
"""
_LIKE_GPTJ = "codegen cohere ernie4_5 ernie4_5_moe glm glm4 gptj helium"
# Some of these read interleaved pairs from their weights, but all cache them as halves.
_LIKE_DEEPSEEK_V3 = "axk1 deepseek_v3 glm4_moe_lite minicpm3 youtu"

CONVENTIONS: dict[str, Convention] = {
    **dict.fromkeys(_LIKE_LLAMA.split(), Convention()),
    **dict.fromkeys(_LIKE_GPTJ.split(), Convention(interleaved=True)),
    **dict.fromkeys(_LIKE_DEEPSEEK_V3.split(), Convention(latent=True)),
    "afmoe": Convention(rotates=_sliding),
    "cohere2": Convention(interleaved=True, rotates=_sliding),
    "deepseek_v2": Convention(interleaved=True, latent=True),
    "exaone4": Convention(rotates=_sliding_if_any),
    "exaone_moe": Convention(rotates=_sliding_if_any),
    "gemma3_text": Convention(embedding="Gemma3RotaryEmbedding"),
    "gemma3n_text": Convention(embedding="Gemma3nRotaryEmbedding"),
    "llama4_text": Convention(interleaved=True, rotates=_listed),
    "smollm3": Convention(rotates=_listed),
}
