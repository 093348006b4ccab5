"""KVCache under real models."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from engines.driver import random_prompts, reference
from kvtide import KVCache
from kvtide.ops.formats import FORMATS
from tiny_models import MODELS, build_tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/own_engine.py"))


def test_the_example_runs(capsys):
    EXAMPLE["main"]()
    out = capsys.readouterr().out
    assert all(f"is {city}" in out for city in ("Paris", "Madrid", "Rome"))


@pytest.mark.parametrize("host_bytes", [0, 1 << 20])
def test_the_example_engine_matches_generate_in_a_pool_that_is_too_small(host_bytes, tiny_llama, capsys):
    model, (stem, *tails) = build_tiny(*MODELS["llama"]), random_prompts(19, 2, 9, 5, 1)
    prompts = [stem + tail for tail in tails]
    with KVCache(tiny_llama, device_tokens=80, host_bytes=host_bytes, block_size=8) as cache:
        assert EXAMPLE["generate"](model, cache, prompts, 24) == reference(tiny_llama, prompts, 24)
    starts = capsys.readouterr().out.splitlines()
    assert len(starts) > len(prompts)
    assert any("host=0" not in line for line in starts) == bool(host_bytes)


@pytest.fixture(scope="module")
def smol():
    """The first layers of the real model, and their K, before RoPE, and V on 2,056 tokens of prose."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, num_hidden_layers=4)
    tokens = AutoTokenizer.from_pretrained(SMOL)((Path(__file__).parents[2] / "LICENSE").read_text()).input_ids[:2057]
    planes = []
    projections = [part for layer in model.model.layers for part in (layer.self_attn.k_proj, layer.self_attn.v_proj)]
    hooks = [
        part.register_forward_hook(lambda *call: planes.append(call[2][0].unflatten(1, (3, 64))))
        for part in projections
    ]
    with torch.inference_mode():
        model.model(torch.tensor([tokens[:2056]]))
    for hook in hooks:
        hook.remove()
    return model, tokens, list(zip(planes[::2], planes[1::2], strict=True))


def at_positions(model, keys):
    cos, sin = model.model.rotary_emb(keys, torch.arange(len(keys))[None])
    return apply_rotary_pos_emb(keys, keys, cos[0], sin[0])[1]


def error(got, expected):
    return (got - expected).norm() / expected.norm()


@pytest.mark.parametrize("context", [1024, 2048, 2056])
def test_a_full_q4_0_context_shifts_compacts_and_goes_on(context, smol):
    model, tokens, layers = smol
    q4_0, end = FORMATS["q4_0"], 1 + (context - 1) // 2
    kept = [0, *range(end, context)]
    with KVCache(model.config, device_tokens=context + 31, kv_dtype="q4_0", max_seq_len=context) as cache:
        sequence = cache.open(tokens[:context])
        step = cache.extend([sequence])
        for layer, (k, v) in enumerate(layers):
            cache.write(step, layer, at_positions(model, k[:context]), v[:context])
        cache.commit(step)

        assert cache.shift(sequence, 1, end) is None
        cache.compact()
        cache.shrink(device_bytes=(len(kept) // 32 + 1) * cache.layout.block_bytes)  # which moves the upper half down
        step = cache.extend([sequence], [tokens[context : context + 1]])
        assert step.positions.tolist() == [len(kept)]
        assert step.block_tables[0].max() == len(kept) // 32

        for layer, (k, v) in enumerate(layers):
            got_k, got_v = (plane[:-1] for plane in cache.read(sequence, layer))
            wanted_k = at_positions(model, k[kept])
            assert torch.equal(got_v, q4_0.decode(q4_0.encode(v[kept])))
            # Two roundings in place of one. Token by token too, so that no single key can be misplaced.
            assert error(got_k, wanted_k) < 1.6 * error(q4_0.decode(q4_0.encode(wanted_k)), wanted_k)
            assert ((got_k - wanted_k).norm(dim=(1, 2)) / wanted_k.norm(dim=(1, 2))).max() < 0.25

        # The model goes on from these pages as it does from the same tokens' exact KV at their new positions.
        with KVCache(model.config, device_tokens=context, kv_dtype="fp32") as exact:
            twin = exact.open(np.array(tokens)[kept])
            filling = exact.extend([twin])
            for layer, (k, v) in enumerate(layers):
                exact.write(filling, layer, at_positions(model, k[kept]), v[kept])
            exact.commit(filling)
            expected = EXAMPLE["forward"](model, exact, exact.extend([twin], [tokens[context : context + 1]]))
        view = cache.view
        cache.view = lambda layer: [q4_0.decode(plane) for plane in view(layer)]
        assert error(EXAMPLE["forward"](model, cache, step), expected) < 0.2
        cache.commit(step)
        assert sequence.computed == len(kept) + 1
