"""Finds a model's config and reads it with transformers' own classes."""

from __future__ import annotations

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Literal

from kvtide.errors import InputError
from kvtide.layout.groups import Dtype

if TYPE_CHECKING:
    from transformers import PretrainedConfig

DTYPE_NAMES: dict[str, Dtype] = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def load_config(model: str) -> PretrainedConfig:
    """The config of a hub name, a folder or a config.json. No code that comes with the model is run."""
    path = Path(model).expanduser()
    if not (path.exists() or model.startswith((".", "/", "~")) or model.endswith(".json") or model.count("/") > 1):
        return _from_pretrained(model, f"model {model!r}")
    file = path / "config.json" if path.is_dir() else path
    # transformers cannot read past a byte-order mark, and reads some models rightly only from a file.
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_read_json(file)))
        config = _from_pretrained(folder, str(file))
    config.name_or_path = str(file.parent)
    return config


def model_dtype(config: PretrainedConfig, requested: Literal["auto"] | Dtype) -> Dtype:
    """The dtype that the model computes in. `auto` is the config's own, or bf16 if it names none."""
    if requested != "auto":
        return requested
    own = config.dtype or config.get_text_config(decoder=True).dtype or "bfloat16"
    name = str(own).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        raise InputError(f"the model's config names the dtype {name}. Set --dtype to fp32, fp16 or bf16.")
    return DTYPE_NAMES[name]


def _read_json(file: Path) -> dict[str, object]:
    try:
        settings = json.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(
            f"cannot read {file}: {error.strerror}. Set --model to a hub name, a model's folder or its config.json."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{file}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}).") from error
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise InputError(f"{file} names no model_type. Use the config.json that the model is published with.")
    return settings


def _from_pretrained(source: str, name: str) -> PretrainedConfig:
    import transformers  # takes seconds, so a wrong path is reported first

    try:
        settings, _ = transformers.PretrainedConfig.get_config_dict(source)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name} is no folder or file here, and the hub gave no config for it: {_gist(error)}. "
            "Check the name, the network and, for a gated model, HF_TOKEN."
        ) from error
    model_type = settings.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name} has the model_type {model_type!r}, which transformers {transformers.__version__} does not know. "
            "kvtide runs no code that comes with a model: upgrade transformers, or use another model."
        )
    try:
        config: PretrainedConfig = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # config classes reject a value with whatever its first use raises
        raise InputError(f"{name} is not a valid {model_type} config: {_gist(error)}.") from error
    return config


def _gist(error: Exception) -> str:
    """The first sentence of a library's message, on one line."""
    return " ".join(str(error).split()).split(". ")[0].split(" If ")[0].rstrip(".")[:300]
