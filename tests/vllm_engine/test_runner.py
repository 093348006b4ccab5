"""The core drives vLLM's runner in this process, under memory pressure, and gives plain vLLM's tokens."""

import numpy as np
import pytest
import torch

from connectors.tiny_models import VOCAB, Tiny
from kvtide.core.batch import LOGPROB, Sampling
from vllm_engine.rig import V2, HostedVllm, Plain, load_here, tiny_gemma, tiny_llama, tiny_mla

NEW = 20
SYSTEM = np.random.default_rng(0).integers(VOCAB - 1, size=37).tolist()
PROMPTS = [SYSTEM + np.random.default_rng(size).integers(VOCAB - 1, size=size).tolist() for size in (3, 9, 30, 44)]
POISON = VOCAB - 1  # its embedding is NaN, and it is never sampled

v1_only = pytest.mark.skipif(V2, reason="the V2 runner is slow under Triton's interpreter")
v2_only = pytest.mark.skipif(not V2, reason="needs the V2 runner")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = Tiny.random(tmp_path_factory.mktemp("llama"), "llama")
    model._model.model.embed_tokens.weight[POISON] = float("nan")
    model._model.lm_head.weight[POISON] = 0
    return Tiny(model.folder, model._model)


@pytest.fixture(scope="module")
def plain(llama):
    return Plain(llama.folder)


@pytest.fixture(scope="module")
def wanted(plain):
    return plain.generate(PROMPTS, NEW)


@pytest.fixture(scope="module")
def hosted(llama):
    with HostedVllm(llama.folder) as hosted:
        yield hosted


def test_tokens_equal_plain_vllms_through_hits_and_suspensions(hosted, wanted):
    assert hosted.generate(PROMPTS, NEW, meddle=True) == wanted
    assert hosted.rank.counters["suspensions"] and not hosted.rank.counters["recomputed_tokens"]
    assert bool(hosted.launch) == V2 and not hosted.rank.counters["engine_errors"]


def test_a_request_that_gives_up_a_duplicate_page_goes_on_from_the_other(hosted, plain):
    """Both compute the same blocks. The pages that one frees are overwritten, so a stale table would show."""
    prompt, edits = PROMPTS[0][::-1][:12], hosted.rank.cache.tables.table_edits.sum()
    apply, pages = hosted.runner._apply, hosted.pool.pages(0)

    def overwrite_freed(effect):
        apply(effect)
        if type(effect).__name__ == "Freed":
            pages[effect.offsets // effect.size] = 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hosted.runner, "_apply", overwrite_freed)
        assert hosted.generate([prompt] * 2, 12) == plain.generate([prompt], 12) * 2
    assert hosted.rank.cache.tables.table_edits.sum() > edits


def test_a_stop_token_ends_a_request_and_its_row_serves_the_next(hosted, wanted):
    stop = wanted[0][3]
    cut = [tokens[: tokens.index(stop) + 1] if stop in tokens[:6] else tokens[:6] for tokens in wanted]
    assert hosted.generate(PROMPTS, 6, stop_tokens=(stop,)) == cut


def test_only_the_request_whose_logits_are_nan_fails(hosted, wanted):
    failed = hosted.rank.counters["failed_requests"]
    found = hosted.generate([PROMPTS[0], [1, POISON, 2], PROMPTS[1]], 5)
    assert found == [wanted[0][:5], [], wanted[1][:5]]
    assert hosted.rank.counters["failed_requests"] == failed + 1
    hosted.generate([PROMPTS[0]], 1)  # the pages that were freed last are zeroed as the next step is planned
    assert not hosted.pool.bytes.view(torch.float32).isnan().any()


@v2_only
@pytest.mark.parametrize("when", ["launch", "wait"])
def test_a_step_that_fails_with_another_in_flight_is_run_again(hosted, wanted, when, monkeypatch):
    launch, steps = hosted.launch, []

    def fails_once(batch):
        steps.append(batch)
        if len(steps) == 3 and when == "launch":
            raise RuntimeError("no memory")
        wait = launch(batch)
        return (lambda: 1 / 0) if len(steps) == 3 else wait

    monkeypatch.setattr(hosted, "launch", fails_once)
    assert hosted.generate(PROMPTS[:2], 6) == [tokens[:6] for tokens in wanted[:2]]
    assert steps[2].number in [batch.number for batch in steps[3:]]


@v2_only
def test_seeded_tokens_equal_plain_vllms_through_suspensions(hosted, plain, wanted):
    suspensions = hosted.rank.counters["suspensions"]
    seeded = plain.generate(PROMPTS[:2], NEW, temperature=1.5, top_k=20, seed=-7)
    sampling = Sampling(1.5, top_k=20, seed=2**64 - 7)
    assert hosted.generate(PROMPTS[:2], NEW, meddle=True, sampling=sampling) == seeded != wanted[:2]
    assert hosted.rank.counters["suspensions"] > suspensions


def test_a_rank_that_restarts_does_not_repeat_its_unseeded_samples(llama):
    def samples():
        with HostedVllm(llama.folder) as hosted:
            assert bool(hosted.hosted.cannot_seed) != V2
            return hosted.generate([[1]], 12, sampling=Sampling(4.0, top_k=8, seed_given=False))

    assert samples() != samples()


def test_logprobs_equal_plain_vllms(hosted, plain):
    hosted.generate(PROMPTS[::3], 4, sampling=Sampling(logprobs=3))
    for data, output in zip(hosted.logprobs.values(), plain.outputs(PROMPTS[::3], 4, logprobs=3), strict=True):
        found = np.frombuffer(data, LOGPROB).reshape(4, 4)
        assert found["token"][:, 0].tolist() == list(output.token_ids)
        for top, theirs in zip(found[:, 1:], output.logprobs, strict=True):
            assert dict(top.tolist()) == pytest.approx({token: one.logprob for token, one in theirs.items()}, abs=1e-3)


@v1_only
def test_a_sequence_may_fill_a_pool_that_is_shorter_than_the_context(hosted, plain):
    prompt = (SYSTEM * 6)[: hosted.config.max_tokens - 3]
    assert hosted.generate([prompt], 3) == plain.generate([prompt], 3)


@v1_only
@pytest.mark.parametrize(
    ("make", "settings", "arguments"),
    [
        pytest.param(tiny_mla, {}, {}, id="mla"),
        pytest.param(tiny_gemma, {}, {}, id="some windows"),
        pytest.param(lambda folder: Tiny.random(folder, "mistral", sliding_window=20), {}, {}, id="all windows"),
        pytest.param(tiny_llama, {"dtype": "bf16"}, {"dtype": "bfloat16"}, id="bf16"),
        pytest.param(tiny_llama, {"kv_dtype": "fp8"}, {"kv_cache_dtype": "fp8"}, id="fp8"),
    ],
)
def test_other_models_and_formats_give_plain_vllms_tokens(make, settings, arguments, tmp_path):
    model = make(tmp_path)
    wanted = Plain(model.folder, **arguments).generate(PROMPTS, NEW)
    assert arguments or wanted == [model.answer(prompt)[:NEW] for prompt in PROMPTS]  # the stand-ins are right too
    with HostedVllm(model.folder, **settings) as hosted:
        assert hosted.generate(PROMPTS, NEW, meddle=True) == wanted
        assert hosted.rank.counters["suspensions"] and not hosted.rank.counters["recomputed_tokens"]


@v1_only
def test_the_identity_follows_the_weights_and_the_settings_that_change_kv(llama, tmp_path):
    def identity(folder, *arguments, **settings):
        return load_here(folder, *arguments, **settings)[1].build(None).identity

    first = identity(llama.folder)
    assert identity(llama.folder, "--safetensors-load-strategy", "eager", device_tokens=64, max_batch_size=2) == first
    assert identity(llama.folder, "--hf-overrides", '{"rms_norm_eps": 0.01}') != first
    assert identity(llama.changed(tmp_path, lambda layer: layer.mlp.up_proj.weight.mul_(2)).folder) != first
