import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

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


@pytest.mark.parametrize(("given", "expected"), [(7, (7,)), ([7, 9], (7, 9)), (None, ())])
def test_stop_tokens_come_from_the_generation_config(given, expected, path):
    edit(path / "generation_config.json", eos_token_id=given, _from_model_config=False)
    assert load_model(str(path), "fp32", "cpu").eos_tokens == expected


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
