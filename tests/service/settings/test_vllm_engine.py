"""What --engine vllm decides without vLLM. tests/vllm_engine has the rest."""

import pytest

from kvtide.errors import InputError
from kvtide.layout.groups import Group, Layout
from kvtide_service.settings.config import Settings
from kvtide_service.settings.sizing import Model, resolve_model
from kvtide_service.vllm_engine import load
from kvtide_service.vllm_engine.layout import vllm_model
from serving import small_model

WINDOWS = {"model_type": "gemma3_text", "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}


def layouts(folder, config=(), **flags):
    model = small_model(folder, **{"hidden_size": 32} | dict(config))
    settings = Settings.load({"model": str(model), "engine": "vllm"} | flags)
    own = resolve_model(settings)
    return own.layout, vllm_model(settings, own).layout


def test_windowed_layers_are_kept_whole_in_one_page_with_the_others(tmp_path):
    own, hosted = layouts(tmp_path, WINDOWS | {"sliding_window": 64, "num_key_value_heads": 1})
    assert len(own.groups) == 2 and hosted.page_bytes == (own.block_bytes,)
    assert (hosted.groups[0].kind, hosted.groups[0].window) == ("full", None)


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ({"model_type": "mamba"}, {}, "layer 0 keeps recurrent state.*connector"),
        ({}, {"kv_dtype": "q4_0"}, "cannot keep KV in q4_0.*connector"),
        ({}, {"kv_dtype": "bf16"}, "Set --kv-dtype to fp32 or fp8"),
        ({}, {"draft_tokens": 2}, "--draft-tokens.*connector"),
        ({}, {"max_attention_window": "64"}, "Leave out --max-attention-window"),
        ({}, {"vllm_args": "--hf-overrides '{"}, "--vllm-args cannot be .* No closing quotation"),
        ({}, {"vllm_args": "--enforce-eager", "engine": "transformers"}, "--vllm-args has no effect"),
    ],
)
def test_what_does_not_map_is_refused_before_anything_starts(tmp_path, config, flags, cause):
    with pytest.raises(InputError, match=cause):
        layouts(tmp_path, config, **flags)


def test_only_a_tested_version_of_vllm_is_taken(monkeypatch):
    monkeypatch.setattr(load, "version", lambda name: f"{load.VERSIONS[0]}+cu129")
    load.check_version()
    monkeypatch.setattr(load, "version", lambda name: "0.34.0")
    with pytest.raises(InputError, match=r"not been tested with vLLM 0\.34\.0\. Install 0\.33\.0 or .*connector"):
        load.check_version()


@pytest.mark.parametrize(("given", "block_size"), [({}, 64), ({"block_size": 32}, 32)])
def test_mla_has_the_blocks_of_flash_mla_unless_a_size_is_given(given, block_size):
    model = Model(Layout((Group("mla", (0,), 1, 576),), 32, "bf16", 4096, 100), "bf16")
    settings = Settings.load({"model": "any", "engine": "vllm", **given})
    assert vllm_model(settings, model).layout.block_size == block_size
