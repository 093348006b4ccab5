"""Loading a transformers causal LM, and hashing its weights and config."""

import hashlib
import inspect
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Cache,
    GenerationConfig,
)
from transformers.utils import logging

from kvtide.core.pages.arrays import Ints, Tokens
from kvtide.engines.eos import read_eos_tokens
from kvtide.engines.linear import prepack_linears
from kvtide.engines.rope_check import check_rope
from kvtide.errors import InputError, first_line
from kvtide.layout.files import local_folder, read_json
from kvtide.layout.groups import Dtype
from kvtide.layout.resolve import load_config
from kvtide.ops.formats import FORMATS
from kvtide.ops.rope import Rope

HASH_PIECE_BYTES = 32 << 20
NOT_IDENTITY = ("_name_or_path", "_commit_hash", "transformers_version")


class LoadedModel:
    """A model on its device. Engines switch `module`'s attention to their own, so do not call it directly."""

    def __init__(self, module: Any, dtype: Dtype, device: torch.device | str, eos_tokens: tuple[int, ...] = ()) -> None:
        self.identity = _identity(module)  # while the weights are still in host memory
        self.module = module.to(device).eval().requires_grad_(False)
        prepack_linears(self.module)
        self.config = module.config
        self.name: str = module.config.model_type
        self.dtype = dtype
        self.device: torch.device = module.device
        self.eos_tokens = eos_tokens
        self._forward_parameters = set(inspect.signature(module.forward).parameters)
        self._attention: str | None = None
        self._rope: Rope | None = None

    def rope(self) -> Rope:
        """Return the rotation that shifts this model's keys. Raises `InputError` if they cannot be shifted."""
        if self._rope is None:
            rope = Rope.from_config(self.config)
            check_rope(rope, self.config, partial(self.logits, "eager"))
            self._rope = rope
        return self._rope

    def logits(self, attention: str, tokens: Tokens, positions: Ints, wanted: Ints, cache: Cache | None) -> Tensor:
        """Run one forward pass over [1, tokens] with the named attention, and return the logits [wanted, vocab]."""
        if attention != self._attention:
            with _quiet():
                self.module.set_attn_implementation(attention)
            self._attention = attention
        ids, position_ids = torch.as_tensor(np.stack((tokens, positions)), device=self.device)[:, None]
        keep = torch.as_tensor(wanted, device=self.device)
        optional = {"position_ids": position_ids, "logits_to_keep": keep}
        arguments: dict[str, object] = {
            name: value for name, value in optional.items() if name in self._forward_parameters
        }
        arguments["cache" if "cache" in self._forward_parameters else "past_key_values"] = cache
        logits: Tensor = self.module(input_ids=ids, use_cache=cache is not None, **arguments).logits[0]
        return logits if "logits_to_keep" in self._forward_parameters else logits[keep]


def load_model(name: str, dtype: Dtype, device: torch.device | str) -> LoadedModel:
    """Load a hub name or a folder. Only safetensors are read, and no code that comes with the model is run.

    A multimodal model is loaded whole, and is given only text.
    """
    with _quiet():
        config = load_config(name)
        eos_tokens = read_eos_tokens(name)
        auto_class: Any = AutoModelForCausalLM
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and config.get_text_config(decoder=True) is not config:
            auto_class = AutoModelForImageTextToText
        try:
            loaded = auto_class.from_pretrained(
                local_folder(name) or name,
                config=config,
                # Nothing calls `generate`, so settings that transformers would reject there must not stop the load.
                generation_config=GenerationConfig(),  # type: ignore[no-untyped-call]
                dtype=FORMATS[dtype].storage,
                attn_implementation="eager",
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except Exception as error:  # the hub, safetensors and every model class raise their own kinds
            _check_weight_files(name)
            raise InputError(f"cannot load {name} as a causal LM from safetensors: {first_line(error)}") from error
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        # transformers fills them at random, and differently on every rank.
        raise InputError(f"{name} lacks {len(missing)} weights, such as {missing[0]}. Use a complete checkpoint.")
    try:
        return LoadedModel(module, dtype, device, eos_tokens)
    except torch.OutOfMemoryError as error:
        raise InputError(f"{name} does not fit on {device} in {dtype}: {first_line(error)}") from error


def _check_weight_files(name: str) -> None:
    """Name the file that made a folder fail to load, which transformers' errors do not."""
    folder = local_folder(name)
    if folder is None:
        return
    for index in folder.glob("model.safetensors.index.json"):
        read_json(index)
    for file in sorted(folder.glob("model*.safetensors")):
        try:
            with safe_open(file, "pt"):
                pass
        except (SafetensorError, OSError) as error:
            raise InputError(f"cannot load {file}: {first_line(error)}. Download it again.") from error


def _identity(module: Any) -> bytes:
    """Return the SHA-256 of the config, and of every weight's name, dtype, shape and bytes."""
    weights = sorted(module.state_dict().items())
    shapes = [(name, str(weight.dtype), weight.shape) for name, weight in weights]
    settings = _without_provenance(json.loads(module.config.to_json_string(use_diff=False)))
    digest = hashlib.sha256(json.dumps([settings, shapes], sort_keys=True).encode())
    pieces = (piece for _, weight in weights for piece in weight.flatten().view(torch.uint8).split(HASH_PIECE_BYTES))
    with ThreadPoolExecutor() as threads:
        for part in threads.map(lambda piece: hashlib.sha256(piece.cpu().numpy().data).digest(), pieces):
            digest.update(part)
    return digest.digest()


def _without_provenance(settings: object) -> object:
    if not isinstance(settings, dict):
        return settings
    return {key: _without_provenance(value) for key, value in settings.items() if key not in NOT_IDENTITY}


@contextmanager
def _quiet() -> Iterator[None]:
    controls: Any = logging
    verbosity = controls.get_verbosity()
    bars = controls.is_progress_bar_enabled()
    controls.set_verbosity_error()
    controls.disable_progress_bar()
    try:
        yield
    finally:
        controls.set_verbosity(verbosity)
        if bars:
            controls.enable_progress_bar()
