import json

import pytest
import transformers

from kvtide.errors import InputError
from kvtide.layout.resolve import load_config, model_dtype, resolve_layout

LLAMA = {"model_type": "llama", "num_hidden_layers": 3}


def refusal(model):
    with pytest.raises(InputError) as caught:
        load_config(str(model))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_folder_and_a_file_saved_on_windows_both_load(tmp_path):
    file = tmp_path / "config.json"
    file.write_text(json.dumps(LLAMA, indent=2), encoding="utf-8-sig", newline="\r\n")
    for model in (tmp_path, file):
        config = load_config(str(model))
        assert (config.num_hidden_layers, config.name_or_path) == (3, str(tmp_path))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{\n"model_type": "llama",\n oops}', "line 3"),
        (b"", "line 1"),
        (b"[]", "no model_type"),
        (json.dumps(LLAMA).encode("utf-16"), "not UTF-8"),
        (b'{"model_type": "lama"}', "'lama'"),
        (b'{"model_type": "llama", "num_hidden_layers": "three"}', "num_hidden_layers"),
    ],
)
def test_a_malformed_config_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "config.json").write_bytes(content)
    message = refusal(tmp_path)
    assert str(tmp_path / "config.json") in message
    assert cause in message


@pytest.mark.parametrize("name", ["", "absent", "absent.json"])
def test_a_missing_config_is_named(tmp_path, name):
    assert f"cannot read {tmp_path / name}" in refusal(tmp_path / name)


def test_a_name_that_no_hub_could_hold_is_refused():
    assert "'not a name!'" in refusal("not a name!")


def test_code_that_comes_with_a_model_is_neither_run_nor_trusted(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    custom = {"auto_map": {"AutoConfig": "custom.Config"}, "architectures": ["CustomForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(custom | {"model_type": "custom"}))
    assert "runs no code" in refusal(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(custom | LLAMA))
    with pytest.raises(InputError, match="CustomForCausalLM is the model's own code"):
        resolve_layout(load_config(str(tmp_path)), kv_dtype="bf16")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("own", "requested", "dtype"),
    [("float16", "auto", "fp16"), ("float32", "auto", "fp32"), (None, "auto", "bf16"), ("float16", "fp32", "fp32")],
)
def test_auto_is_the_configs_own_dtype(own, requested, dtype):
    assert model_dtype(transformers.LlamaConfig(dtype=own), requested) == dtype


def test_a_dtype_that_no_engine_computes_in_is_refused():
    with pytest.raises(InputError, match=r"float64.*--dtype"):
        model_dtype(transformers.LlamaConfig(dtype="float64"), "auto")


KIMI_K2 = {
    "model_type": "kimi_k2",
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {"AutoConfig": "own.Config"},
    "num_hidden_layers": 61,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
}
KIMI_K25 = {
    "model_type": "kimi_k25",
    "architectures": ["KimiK25ForConditionalGeneration"],
    "auto_map": {"AutoConfig": "own.Config"},
    "text_config": KIMI_K2,
}
RENAMED_LLAMA = {"model_type": "ours", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 3}


@pytest.mark.parametrize(
    ("settings", "elements"),
    [
        (KIMI_K2, 61 * 576),
        (KIMI_K25, 61 * 576),
        (RENAMED_LLAMA, 3 * 2 * 4096),
        ({"model_type": "ours", "architectures": ["Qwen3_5ForCausalLM"], "num_hidden_layers": 4}, 2 * 4 * 256),
        ({"model_type": "llava", "text_config": RENAMED_LLAMA}, 3 * 2 * 4096),
    ],
)
def test_a_known_class_under_another_model_type_is_sized_as_that_class(tmp_path, settings, elements):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert resolve_layout(load_config(str(tmp_path)), kv_dtype="bf16").bytes_per_token == 2 * elements
