"""Multimodal models, and models under a model_type of their own, served as text."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from engines.driver import Driver, random_prompts, reference
from kvtide.engines.hf import load_model
from tiny_models import COMMON, LLAMA, MLA, randomize, save_tiny

PROMPTS = random_prompts(9, 33)
NEW_TOKENS = 12

VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
QWEN_TEXT = LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

# model type -> (text config, vision config)
WRAPPERS = {
    "mistral3": (LLAMA | {"model_type": "mistral"}, VISION | {"model_type": "pixtral", "head_dim": 16}),
    "llava": (LLAMA | {"model_type": "llama"}, VISION | {"model_type": "clip_vision_model"}),
    "qwen2_5_vl": (QWEN_TEXT | {"hidden_size": 128}, QWEN_VISION),
    "qwen3_vl": (QWEN_TEXT, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (QWEN_TEXT | EXPERTS, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "kimi_k25": (MLA | {"model_type": "deepseek_v3"}, VISION),
}


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_multimodal_model_gives_transformers_own_tokens(model_type, tmp_path):
    text, vision = WRAPPERS[model_type]
    config = AutoConfig.for_model(model_type, text_config=COMMON | text, vision_config=vision)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager", dtype=torch.float32)
    randomize(model).save_pretrained(tmp_path)
    driver = Driver(load_model(str(tmp_path), "fp32", "cpu"))
    assert driver.engine.packed
    assert driver.generate(PROMPTS, NEW_TOKENS) == reference(tmp_path, PROMPTS, NEW_TOKENS, AutoModelForImageTextToText)


def test_kimi_k2_runs_as_deepseek_v3(tmp_path):
    path = save_tiny("deepseek", tmp_path)
    expected = reference(path, PROMPTS, NEW_TOKENS)
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "a.B"}}))
    assert Driver(load_model(str(path), "fp32", "cpu")).generate(PROMPTS, NEW_TOKENS) == expected
