"""Finds a model's config and reads it with transformers' own classes."""

from __future__ import annotations

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal

from kvtide.errors import InputError
from kvtide.layout.files import gist, read_json
from kvtide.layout.groups import Dtype

if TYPE_CHECKING:
    from transformers import PretrainedConfig

DTYPE_NAMES: dict[str, Dtype] = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def load_config(model: str) -> PretrainedConfig:
    """The config of a hub name, a folder or a config.json. No code that comes with the model is run."""
    path = Path(model).expanduser()
    if not (path.exists() or model.startswith((".", "/", "~")) or model.endswith(".json") or model.count("/") > 1):
        return _from_hub(model)
    file = path / "config.json" if path.is_dir() else path
    settings = read_json(file)
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise InputError(f"{file} names no model_type. Use the config.json that the model is published with.")
    return _from_settings(settings, str(file), str(file.parent))


def model_dtype(config: PretrainedConfig, requested: Literal["auto"] | Dtype) -> Dtype:
    """The dtype that the model computes in. `auto` is the config's own, or bf16 if it names none."""
    if requested != "auto":
        return requested
    own = config.dtype or config.get_text_config(decoder=True).dtype or "bfloat16"
    name = str(own).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        raise InputError(f"the model's config names the dtype {name}. Set --dtype to fp32, fp16 or bf16.")
    return DTYPE_NAMES[name]


def _from_hub(model: str) -> PretrainedConfig:
    import transformers

    try:
        settings, _ = transformers.PretrainedConfig.get_config_dict(model)
    except (OSError, ValueError) as error:
        raise InputError(
            f"model {model!r} is no folder or file here, and the hub gave no config for it: {gist(error)}. "
            "Check the name, the network and, for a gated model, HF_TOKEN."
        ) from error
    return _from_settings(settings, f"model {model!r}", model)


def _from_settings(settings: dict[str, Any], name: str, name_or_path: str) -> PretrainedConfig:
    import transformers  # takes seconds, so a wrong path is reported first

    settings = _with_known_model_type(settings)
    model_type = settings.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name} has the model_type {model_type!r}, which transformers {transformers.__version__} does not know. "
            "kvtide runs no code that comes with a model: upgrade transformers, or use another model."
        )
    with TemporaryDirectory() as folder:  # transformers reads some models correctly only from a file
        Path(folder, "config.json").write_text(json.dumps(settings))
        try:
            config: PretrainedConfig = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # config classes reject a value with whatever its first use raises
            raise InputError(f"{name} is not a valid {model_type} config: {gist(error)}.") from error
    config.name_or_path = name_or_path
    return config


def _with_known_model_type(settings: dict[str, Any]) -> dict[str, Any]:
    """Replace a model_type that transformers lacks by that of the class that `architectures` names, if it has that.

    vLLM and SGLang also choose the model by its class. Kimi K2, for one, is a DeepseekV3ForCausalLM.
    """
    from transformers import CONFIG_MAPPING

    if isinstance(settings.get("text_config"), dict):
        settings = settings | {"text_config": _with_known_model_type(settings["text_config"])}
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type in CONFIG_MAPPING:
        return settings
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )

    classes = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    candidates = [known for known, name in classes.items() if settings.get("architectures") == [name]]
    if not candidates:
        return settings
    # Several types may borrow one class, each with defaults of its own. The class's own type is named like it,
    # and where a multimodal type shares that name, the longer one, ending in _text, is the class's own.
    class_name = classes[candidates[0]].lower().replace("_", "")
    own = [known for known in candidates if class_name.startswith(known.removesuffix("_text").replace("_", ""))]
    return settings | {"model_type": max(own or candidates, key=len)}
