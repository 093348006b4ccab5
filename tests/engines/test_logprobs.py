"""The transformers engine's logprobs, against the model's own log-softmax over the whole answer."""

import numpy as np
import pytest
import torch

from engines.driver import on_each_device
from engines.hosted import Hosted
from engines.test_hosted import NEW, PROMPTS, layout_of, room_for, tiny
from kvtide.core.batch import LOGPROB, Sampling
from kvtide.engines import sampling


def check(hosted, model, answers, top):
    for prompt, tokens, data in zip(PROMPTS, answers, hosted.logprobs.values(), strict=True):
        with torch.no_grad():
            wanted = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        found = np.frombuffer(data, LOGPROB).reshape(len(tokens), 1 + top)
        assert found["token"][:, 0].tolist() == tokens
        of_those_tokens = np.take_along_axis(wanted.numpy(), found["token"], 1)
        np.testing.assert_allclose(found["logprob"], of_those_tokens, atol=1e-4)
        np.testing.assert_allclose(found["logprob"][:, 1:], wanted.topk(top).values, atol=1e-4)


@on_each_device
@pytest.mark.parametrize(
    "settings", [Sampling(logprobs=3), Sampling(0.5, 4, 0.9, seed=1, logprobs=0)], ids=["greedy", "sampled"]
)
def test_logprobs_are_the_models_own_through_chunks_drafts_suspensions_hits_and_stops(settings, device):
    model, asked = tiny("llama", device)
    layout = layout_of(model)
    pool_bytes = room_for(layout, 50, 2.2)
    with Hosted(model, layout, pool_bytes, 10 * pool_bytes, draft_tokens=2, max_prefill_tokens=8) as hosted:
        answers = hosted.generate(PROMPTS, NEW, meddle=True, sampling=settings)
        check(hosted, asked, answers, settings.logprobs)
        assert hosted.rank.counters["suspensions"]

        stopped = hosted.generate(PROMPTS, NEW, sampling=settings, stop_tokens=(answers[-1][NEW // 2],))
        check(hosted, asked, stopped, settings.logprobs)
        assert len(stopped[-1]) < NEW and hosted.entries[-1].hit.tokens


def test_rows_that_ask_get_theirs_among_rows_that_do_not(monkeypatch):
    monkeypatch.setattr(sampling, "SCORES_AT_ONCE", 1)
    logits = torch.randn(3, 9, generator=torch.Generator().manual_seed(0)).bfloat16()
    settings = [Sampling(logprobs=0), Sampling(), Sampling(logprobs=2)]
    found = sampling.logprobs_of(logits, settings, np.array([4, 5, 6], np.uint32))
    wanted = logits.float().log_softmax(-1)
    assert found["logprob"][[0, 2], 0].tolist() == pytest.approx(wanted[[0, 2], [4, 6]].tolist(), abs=1e-6)
    assert found["token"][2, 1:].tolist() == wanted[2].topk(2).indices.tolist()
