import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from kvtide.engines.model import LoadedModel
from kvtide.errors import InputError
from kvtide.ops.rope import Rope
from kvtide.ops.rope_conventions import CONVENTIONS, Convention
from tiny_models import LLAMA, MLA, build_tiny, shrunk

SCALED = {"factor": 4.0, "original_max_position_embeddings": 1024}


def rope_settings(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | parameters}


def checked_rope(model_type, settings):
    """`LoadedModel.rope` raises unless rotated keys match the keys that the model's own code computes."""
    return LoadedModel(build_tiny(model_type, settings), "fp32", "cpu").rope()


@pytest.mark.parametrize("model_type", CONVENTIONS)
def test_every_convention_matches_the_models_own_code(model_type):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("newer than this transformers")
    assert checked_rope(model_type, shrunk(model_type)).frequencies


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", LLAMA | rope_settings(rope_type="linear", factor=4.0)),
        ("llama", LLAMA | rope_settings(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED)),
        ("llama", LLAMA | rope_settings(rope_type="yarn", **SCALED)),
        ("phi3", LLAMA | rope_settings(partial_rotary_factor=0.75)),
        ("deepseek_v3", MLA | rope_settings(rope_type="yarn", **SCALED)),
        ("deepseek_v3", MLA | {"rope_interleave": False}),
        ("gemma3_text", LLAMA | {"layer_types": ["sliding_attention", "full_attention"]}),
        ("exaone4", LLAMA | {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
    ],
)
def test_scaled_partial_and_per_layer_kinds_match_the_models_own_code(model_type, settings):
    assert list(checked_rope(model_type, settings).frequencies) == [0, 1]


@pytest.mark.parametrize("wrong", [Convention(interleaved=True), Convention(rotates=lambda config, layer: layer == 0)])
def test_a_convention_that_the_model_contradicts_is_refused(wrong, monkeypatch):
    monkeypatch.setitem(CONVENTIONS, "llama", wrong)
    with pytest.raises(InputError, match=r"differ by .* from the model's own"):
        checked_rope("llama", LLAMA)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("gpt2", {}, "no RoPE"),
        ("bloom", {}, "ALiBi"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("llama", rope_settings(rope_type="dynamic", factor=2.0), "changes its frequencies after 2,048"),
        ("nanochat", {}, "not been verified"),
    ],
)
def test_keys_that_cannot_be_shifted_are_refused_with_the_reason(model_type, settings, reason):
    with pytest.raises(InputError, match=reason):
        Rope.from_config(AutoConfig.for_model(model_type, **settings))


def test_a_long_shift_and_its_opposite_cancel():
    rope = Rope.from_config(AutoConfig.for_model("llama"))
    keys = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(rope.rotate(0, rope.rotate(0, keys, 1_000_000), -1_000_000), keys)
