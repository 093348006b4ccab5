"""Real models through the whole service."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvtide_service import InvalidRequest
from serving import kvtide, serve

GPT2 = "openai-community/gpt2"


def test_the_demo_matches_generate_with_hits_in_both_tiers_and_suspensions():
    ran = kvtide("demo", "--json")
    assert ran.returncode == 0, ran.stderr
    summary = json.loads(ran.stdout)
    assert summary["identical"] is True
    assert min(summary["suspensions"], summary["cached_tokens"]["device"], summary["cached_tokens"]["host"]) > 0


@pytest.fixture(scope="module")
def gpt2():
    with serve(
        "--model", GPT2, "--dtype", "fp32", "--device-tokens", 96, "--block-size", 8, "--host-size", "64MiB"
    ) as served:
        yield served.client


def test_gpt2_matches_generate_under_memory_pressure(gpt2):
    tokenizer, model = AutoTokenizer.from_pretrained(GPT2), AutoModelForCausalLM.from_pretrained(GPT2)
    prompts = [
        tokenizer.encode(f"Long ago, by the sea, there lived {who} who")
        for who in ("a king", "two cats", "an old sailor", "a girl")
    ]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda tokens: gpt2.generate(tokens, 24, logprobs=0), prompts))
    for tokens, result in zip(prompts, results, strict=True):
        expected = model.generate(torch.tensor([tokens]), max_new_tokens=24, do_sample=False)
        assert result.tokens == expected[0, len(tokens) :].tolist()
        logprobs = model(expected).logits[0, len(tokens) - 1 : -1].log_softmax(-1)
        assert result.logprobs == pytest.approx(logprobs[range(24), result.tokens].tolist(), abs=1e-3)
    assert sum(result.suspensions for result in results) > 0


def test_a_seed_gives_the_same_sample_alone_or_in_a_batch(gpt2):
    options = {"max_new_tokens": 8, "temperature": 1.0, "top_p": 0.95, "ignore_eos": True}
    together = [result.tokens for result in gpt2.generate_n([464, 3290], 3, seed=7, **options)]
    assert together == [gpt2.generate([464, 3290], seed=seed, **options).tokens for seed in (7, 8, 9)]
    assert len(set(map(tuple, together))) == 3


def test_a_model_with_no_rope_refuses_to_shift(gpt2):
    with pytest.raises(InvalidRequest, match="gpt2"):
        gpt2.generate([1], 5, shift_keep=1)
