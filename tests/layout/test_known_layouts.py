"""Configs with the quirks of published ones, and their known layouts."""

import json

import pytest

from kvtide.errors import InputError
from kvtide.layout.resolve import load_config, resolve_layout
from model_configs import EXPECTED, model_folder


@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_has_its_known_layout(name, tmp_path):
    expected, config = EXPECTED[name], load_config(str(model_folder(name, tmp_path)))
    layout = resolve_layout(config, kv_dtype="bf16")
    described = layout.describe()

    assert described["bytes_per_token"] == expected["bytes_per_token_bf16"]
    assert described["groups"] == expected["groups"]
    assert described["mtp_layers"] == expected.get("mtp_layers", 0)
    assert described["kv_shared_layers"] == expected.get("kv_shared_layers", 0)
    indexer_elements = sum(group.elements_per_token for group in layout.groups if group.indexer)
    assert indexer_elements == expected.get("indexer_elements_per_token", 0)
    if with_drafts := expected.get("bytes_per_token_bf16_with_mtp"):
        assert resolve_layout(config, kv_dtype="bf16", draft_layers=True).block_bytes == 32 * with_drafts


def test_compressed_attention_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"}))
    with pytest.raises(InputError, match="deepseek_v4"):
        resolve_layout(load_config(str(tmp_path)), kv_dtype="bf16")
