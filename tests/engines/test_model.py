import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from kvtide.engines.eos import read_eos_tokens
from kvtide.engines.hf import load_model
from kvtide.errors import InputError
from tiny_models import save_tiny


@pytest.fixture
def path(tmp_path):
    return save_tiny("llama", tmp_path)


def identity(path, dtype="fp32"):
    return load_model(str(path), dtype, "cpu").identity


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_identity_ignores_where_a_model_lies(path, tmp_path):
    assert identity(shutil.copytree(path, tmp_path / "elsewhere")) == identity(path) == identity(path / "config.json")


def test_identity_covers_every_weight_the_dtype_and_rope(path):
    seen = [identity(path), identity(path, "bf16"), identity(path, "fp16")]
    edit(path / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    seen.append(identity(path))
    weights = {name: weight.clone() for name, weight in load_file(path / "model.safetensors").items()}
    weights["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1e-6
    save_file(weights, path / "model.safetensors")
    assert len({*seen, identity(path)}) == 5


@pytest.mark.parametrize(("given", "expected"), [(7, (7, 2)), ([7, 9], (7, 9, 2)), (None, (2,)), ([2, -1, 999], (2,))])
def test_the_eos_of_the_generation_config_and_of_the_config_both_stop(given, expected, path):
    edit(path / "generation_config.json", eos_token_id=given, _from_model_config=False)
    assert load_model(str(path), "fp32", "cpu").eos_tokens == expected


NAMED = {"tokenizer_config.json": {"eos_token": "<end>"}}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": "<end>", "added_tokens_decoder": {"1": {"content": "<end>"}}}},
        NAMED | {"tokenizer.json": {"added_tokens": [{"id": 1, "content": "<end>"}], "model": {"vocab": {"a": 0}}}},
        NAMED | {"tokenizer.json": {"model": {"vocab": [["a", -1.5], ["<end>", 0]]}}},
        NAMED | {"vocab.json": {"a": 0}, "added_tokens.json": {"<end>": 1}},
        {"special_tokens_map.json": {"eos_token": {"content": "<end>"}}, "vocab.json": {"<end>": 1}},
    ],
)
def test_the_tokenizers_eos_stops_too(files, path):
    for name, content in files.items():
        (path / name).write_text(json.dumps(content), encoding="utf-8-sig")
    assert read_eos_tokens(str(path)) == (2, 1)


def test_a_text_configs_eos_stops_and_a_default_that_no_file_names_does_not(tmp_path):
    for text_config, expected in ({"eos_token_id": [5, 6]}, (5, 6)), ({}, ()):
        config = {"model_type": "llava", "text_config": {"model_type": "llama"} | text_config}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert read_eos_tokens(str(tmp_path)) == expected


def test_a_config_under_another_name_gives_its_own_eos(path):
    edit(shutil.copy(path / "config.json", path / "tuned.json"), eos_token_id=7)
    assert read_eos_tokens(str(path / "tuned.json")) == (2, 7)


def test_a_hub_models_eos_is_its_tokenizers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert read_eos_tokens(name) == (AutoTokenizer.from_pretrained(name).eos_token_id,)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("generation_config.json", '{"eos_token_id": 7,}', "line 1, column"),
        ("generation_config.json", "[7]", "JSON object"),
        ("generation_config.json", '{"eos_token_id": "<end>"}', "eos_token_id"),
        ("tokenizer_config.json", "", "not JSON"),
        ("special_tokens_map.json", '{"eos_token": 7}', "eos_token"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "not JSON"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "Download it again"),
        ("model.safetensors.index.json", "{", "not JSON"),
    ],
)
def test_a_broken_file_is_refused_by_name(name, content, cause, path):
    (path / "model.safetensors").unlink()
    (path / name).write_text(content)
    with pytest.raises(InputError, match=f"{path / name}.*{cause}"):
        identity(path)


def test_a_link_to_nothing_is_a_broken_file(path):
    (path / "tokenizer_config.json").symlink_to("gone")
    with pytest.raises(InputError, match=r"cannot read .*tokenizer_config\.json"):
        identity(path)


def test_loading_prints_nothing(path, capfd):
    capfd.readouterr()
    load_model(str(path), "fp32", "cpu")
    assert capfd.readouterr() == ("", "")


def test_a_pickled_checkpoint_is_refused(path):
    torch.save(load_file(path / "model.safetensors"), path / "pytorch_model.bin")
    (path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        identity(path)


def test_a_truncated_checkpoint_is_refused_in_one_line(path):
    (path / "model.safetensors").write_bytes((path / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"\Acannot load [^\n]*\Z"):
        identity(path)


def test_missing_weights_are_refused_and_not_made_up(path):
    edit(path / "config.json", num_hidden_layers=3)
    with pytest.raises(InputError, match=r"lacks 9 weights, such as model\.layers\.2"):
        identity(path)
