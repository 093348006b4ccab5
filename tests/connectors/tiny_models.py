"""Tiny random models for real vLLM servers, and what Transformers generates with them when nothing is cached."""

import copy
import json
from itertools import count

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from connectors.service import settled
from serving import until

VOCAB = 32  # so few that a draft from the prompt is often right
NEW_TOKENS, CACHED = 24, 96
FLAGS = "--skip-tokenizer-init", "--served-model-name", "tiny", "--kv-cache-memory-bytes", "16777216"
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,  # with less, a model repeats one token whatever its KV holds
    "tie_word_embeddings": False,
}
seeds = count()


def fresh():
    return np.random.default_rng(next(seeds)).integers(VOCAB, size=CACHED + 5).tolist()


def has_stored(served, before, tokens=CACHED):
    until(lambda: settled(served) >= before + tokens * served.client.status().bytes_per_token)


class Tiny:
    """A model, saved in a folder."""

    def __init__(self, folder, model):
        self.folder, self._model = folder, model.eval().requires_grad_(False)
        model.save_pretrained(folder)

    @classmethod
    def random(cls, folder, model_type, seed=0, **config):
        torch.manual_seed(seed)
        return cls(folder, AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | config)))

    def changed(self, folder, change):
        """`change` is given the first layer of a copy, so the KV of the second changes."""
        model = copy.deepcopy(self._model)
        change(model.model.layers[0])
        return Tiny(folder, model)

    def with_adapter(self, folder, seed=0):
        """Save a LoRA adapter of the first layer's values, and return the model with that merged in."""
        torch.manual_seed(seed)
        down, up = torch.randn(8, SHAPE["hidden_size"]) / 4, torch.randn(SHAPE["hidden_size"], 8) / 4
        name = "base_model.model.model.layers.0.self_attn.v_proj"
        folder.mkdir()
        save_file({f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}))
        return self.changed(folder / "merged", lambda layer: layer.self_attn.v_proj.weight.add_(up @ down))

    def answer(self, prompt):
        tokens = list(prompt)
        for _ in range(NEW_TOKENS):
            tokens.append(int(self._model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
        return tokens[len(prompt) :]

    def cached_by(self, server, prompt, **options):
        """Check that the server answers as this model does, and return how many tokens it found cached."""
        tokens, cached = server.generate(prompt, NEW_TOKENS, **options)
        assert tokens == self.answer(prompt)
        return cached
