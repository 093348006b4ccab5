import functools
import itertools

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from engines.driver import Driver, on_each_device, random_prompts, reference
from kvtide.core.batch import Sampling
from kvtide.engines import attention, serial
from kvtide.engines.hf import LoadedModel, load_model
from kvtide.errors import InputError
from kvtide.ops.formats import FORMATS
from tiny_models import LLAMA, MODELS, WINDOW, build_tiny, save_tiny, shrunk

PROMPTS = random_prompts(1, 9, 33, 70)
# Every pair of its few tokens has come before, so look-up drafts right and wrong.
REPETITIVE = np.random.default_rng(0).integers(0, 4, (4, 60)).tolist()
KEY_ERRORS = {"fp32": 1e-4, "fp16": 1e-3, "bf16": 0.006, "fp8": 0.06, "q8_0": 0.012, "q4_0": 0.16}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: str(save_tiny(name, tmp_path_factory.mktemp(name))))


@pytest.fixture(scope="module")
def tiny(folder):
    return functools.cache(lambda name, dtype="fp32", device="cpu": load_model(folder(name), dtype, device))


def prompt_logits(driver, prompt, *cuts):
    driver.history[0, : len(prompt)] = prompt
    edges = [0, *cuts, len(prompt)]
    return torch.cat([driver.engine.logits(driver.batch([0], a, b - a)) for a, b in itertools.pairwise(edges)])


def error(got, expected):
    return (got - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", MODELS)
def test_mixed_batches_match_generate_past_every_window(name, tiny, folder):
    driver = Driver(tiny(name))
    assert driver.engine.packed == (name != "alibi")
    assert driver.generate(PROMPTS, 30) == reference(folder(name), PROMPTS, 30)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_match_generate(name):
    texts = ["The capital of France is", "Rivers flow to the sea because water always seeks the lowest ground, and so"]
    prompts = AutoTokenizer.from_pretrained(name)(texts).input_ids
    driver = Driver(load_model(name, "fp32", "cpu"), rows=2, tokens=32)
    assert driver.engine.packed
    assert driver.generate(prompts, 8, chunk=7) == reference(name, prompts, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_gives_the_tokens_of_a_cpu(name, tiny):
    sampling = [Sampling(row / 2, 50, 0.9, row) for row in range(4)]
    cpu, gpu = (Driver(tiny(name, "fp32", d)).generate(PROMPTS, 20, sampling=sampling) for d in ("cpu", "cuda"))
    assert gpu == cpu


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "gemma", "deepseek"])
def test_tiny_models_notice_a_change_far_back(name, tiny):
    prompt = PROMPTS[2]
    original, changed = Driver(tiny(name)).generate([prompt, [5] * 8 + prompt[8:]], 20)
    assert original != changed


@pytest.mark.parametrize("name", ["gemma", "deepseek", "alibi"])
def test_a_long_prefill_in_pieces_matches_generate(name, tiny, folder, monkeypatch):
    monkeypatch.setattr(attention, "TILE_QUERIES", 32)
    monkeypatch.setattr(attention, "KEPT_MASK_ELEMENTS", 0)
    monkeypatch.setattr(serial, "PIECE_TOKENS", 32)
    prompts = random_prompts(150, 3, 97)
    assert Driver(tiny(name)).generate(prompts, 4, chunk=150) == reference(folder(name), prompts, 4)


def test_one_long_sequence_does_not_pad_the_short_ones(tiny, monkeypatch):
    driver = Driver(tiny("llama"), rows=16, tokens=1024, block_size=64)
    driver.engine.kv.pool.bytes.zero_()  # the step attends to KV that no earlier one has written
    gather, sizes = driver.engine.kv.gather, []
    monkeypatch.setattr(driver.engine.kv, "gather", lambda *args: sizes.append(args[1].shape) or gather(*args))
    driver.engine.forward(driver.batch(range(16), [1023, *range(15)], 1))
    assert sizes == [(1, 1024), (15, 16)] * 2


@pytest.mark.parametrize(("window", "sinks"), [(1, 0), (7, 0), (8, 3), (9, 8), (12, 11)])
def test_a_narrowed_window_and_its_sinks_match_a_dense_mask(window, sinks, tiny):
    driver = Driver(tiny("llama"), max_attention_window=[window], sink_tokens=sinks)
    prompt = PROMPTS[2]
    (tokens,) = driver.generate([prompt], 20, chunk=5)
    key = torch.arange(len(prompt) + 20)
    visible = (key <= key[:, None]) & ((key > key[:, None] - window) | (key < sinks))
    dense = build_tiny(*MODELS["llama"])(torch.tensor([prompt + tokens]), attention_mask=visible.log()[None, None])
    assert dense.logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == tokens


@pytest.mark.parametrize("max_seq_len", [WINDOW - 1, WINDOW, WINDOW + 1])
def test_a_window_around_max_seq_len_generates(max_seq_len, tiny, folder):
    prompts = random_prompts(max_seq_len - 5)
    driver = Driver(tiny("mistral"), max_seq_len=max_seq_len)
    assert driver.generate(prompts, 5) == reference(folder("mistral"), prompts, 5)


@on_each_device
@pytest.mark.parametrize("name", ["llama", "deepseek", "alibi"])
@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_every_format_stays_close_to_fp32(kv_dtype, name, device, tiny):
    exact = prompt_logits(Driver(tiny(name)), PROMPTS[2])
    stored = prompt_logits(Driver(tiny(name, "fp32", device), kv_dtype=kv_dtype), PROMPTS[2], 20, 21).cpu()
    assert error(stored, exact) < 4 * KEY_ERRORS[kv_dtype]


@on_each_device
@pytest.mark.parametrize("name", ["gemma", "deepseek", "sink_logits"])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_models_run_packed_in_16_bits(dtype, name, device, tiny):
    driver = Driver(tiny(name, dtype, device))
    assert driver.engine.packed
    assert driver.engine.kv.rope
    logits = prompt_logits(driver, PROMPTS[2], 20, 21).cpu()
    assert error(logits, prompt_logits(Driver(tiny(name)), PROMPTS[2])) < 0.1


def test_ranks_agree_on_fp8_scales_and_the_identity_covers_them(tiny, folder):
    first = Driver(tiny("llama"), kv_dtype="fp8").engine
    second = Driver(load_model(folder("llama"), "fp32", "cpu"), kv_dtype="fp8", block_size=16).engine
    assert first.kv.scales == second.kv.scales
    assert first.identity == second.identity != first.model.identity


@pytest.mark.parametrize("name", ["llama", "deepseek"])
@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_shifted_keys_match_keys_computed_at_the_new_positions(kv_dtype, name, tiny):
    # Only the first layer's keys depend on nothing but the token and its position.
    prompt = PROMPTS[3]
    shifted, fresh = Driver(tiny(name), kv_dtype=kv_dtype), Driver(tiny(name))
    prompt_logits(shifted, prompt)
    prompt_logits(fresh, prompt[:1] + prompt[30:])
    source, target = (shifted.batch([0], 0, 1).locate(0, 0, np.arange(start, start + 40)) for start in (30, 1))
    shifted.engine.kv.splice(0, source, target, -29)
    assert error(shifted.engine.kv.read(0, *target)[0], fresh.engine.kv.read(0, *target)[0]) < KEY_ERRORS[kv_dtype]


def test_a_model_without_rope_runs_and_refuses_to_shift(tiny):
    assert Driver(tiny("gpt2")).engine.kv.rope is None
    with pytest.raises(InputError, match=r"gpt2.*no RoPE"):
        tiny("gpt2").rope()


@pytest.mark.parametrize("name", ["llama", "gemma", "deepseek", "alibi"])
@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_drafts_save_steps_and_change_no_token(temperature, name):
    model_type, settings = MODELS[name]
    driver = Driver(LoadedModel(build_tiny(model_type, settings | {"vocab_size": 8}), "fp32", "cpu"))
    sampling = [Sampling(temperature, seed=row) for row in range(4)]
    plain, plain_steps = driver.generate(REPETITIVE, 40, sampling=sampling), driver.steps
    assert driver.generate(REPETITIVE, 40, drafts=3, sampling=sampling) == plain
    assert driver.steps < plain_steps


def test_a_seeded_request_goes_on_alike_in_another_batch(tiny):
    driver, seeded = Driver(tiny("llama")), Sampling(1.0, 40, 0.9, 2**64 - 1)
    whole = driver.generate(PROMPTS, 20, sampling=[seeded] * 4)[1]
    assert driver.generate([PROMPTS[1] + whole[:8]], 12, sampling=[seeded]) == [whole[8:]]
    assert driver.generate(PROMPTS, 20)[1] != whole


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("mamba", {"hidden_size": 32, "num_hidden_layers": 1}, "mamba: layer 0 keeps recurrent state"),
        ("deepseek_v32", None, "deepseek_v32: layer 0 picks its keys with a sparse indexer"),
        ("llama", LLAMA | {"is_causal": False}, "llama"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(model_type, settings, reason):
    with pytest.raises(InputError, match=reason):
        Driver(LoadedModel(build_tiny(model_type, settings or shrunk(model_type)), "fp32", "cpu"))


def test_the_probe_refuses_a_model_whose_tokens_mix_outside_attention():
    module = build_tiny(*MODELS["llama"])
    module.model.embed_tokens.register_forward_hook(lambda _, inputs, output: output.cumsum(1))
    with pytest.raises(InputError, match="cannot run llama: its logits are off by"):
        Driver(LoadedModel(module, "fp32", "cpu"))


def test_rope_that_depends_on_the_length_runs_only_while_it_is_steady(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    path = str(save_tiny("llama", tmp_path, rope_parameters=rope, max_position_embeddings=80))
    model = load_model(path, "fp32", "cpu")
    assert Driver(model).generate(PROMPTS, 10) == reference(path, PROMPTS, 10)
    with pytest.raises(InputError, match="--max-seq-len to 80 or less"):
        Driver(model, max_seq_len=81)


def test_a_model_with_its_own_masks_refuses_another_window(tiny):
    with pytest.raises(InputError, match="bloom builds its own attention masks"):
        Driver(tiny("alibi"), max_attention_window=[16])
