"""Logits that are NaN or infinite fail their request, and only that one."""

import pytest
import torch

from engines.hosted import Hosted
from kvtide.core.batch import Sampling
from kvtide.core.coordinator.outputs import Ended
from kvtide.engines.hf import LoadedModel
from kvtide.engines.sampling import sample
from kvtide.errors import NotFiniteError
from kvtide.layout.resolve import resolve_layout
from tiny_models import MODELS, build_tiny

BAD = 200


@pytest.mark.parametrize("settings", [Sampling(), Sampling(1.0, 2, 0.5)], ids=["greedy", "drawn"])
def test_no_token_is_picked_from_logits_that_are_not_finite(settings):
    positions = torch.zeros(2, dtype=torch.int64).numpy()
    for row in [0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3:
        with pytest.raises(NotFiniteError):
            sample(torch.tensor([[0.0, 1, 2], row]), [settings] * 2, positions)
    assert sample(torch.tensor([[-torch.inf, 1, -torch.inf]] * 2), [settings] * 2, positions).tolist() == [1, 1]


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize(("at", "drafts", "kv_dtype"), [(3, 0, "fp32"), (20, 2, "q8_0"), (59, 2, "fp8")])
def test_a_nan_in_any_chunk_fails_its_request_caches_nothing_and_changes_no_other(name, at, drafts, kv_dtype):
    model = LoadedModel(build_tiny(*MODELS[name]), "fp32", "cpu")
    layout, good = resolve_layout(model.config, block_size=8, kv_dtype=kv_dtype), [[5, 6, 7, 5, 6], [9] * 20]
    with Hosted(model, layout, 512 * layout.bytes_per_token, max_prefill_tokens=16, draft_tokens=drafts) as hosted:
        model.module.get_input_embeddings().weight[BAD, 0] = torch.nan
        bad = [BAD if position == at else 10 + position for position in range(60)]
        assert hosted.generate([bad], 4) == [[]] and hosted.rank.pool.used_bytes == 0
        together = hosted.generate([*good, bad], 12)
        assert together == [*hosted.generate(good, 12), []]
    causes = [notice.cause for notice in hosted.notices if isinstance(notice, Ended) and notice.cause]
    assert len(causes) == 2 and all("not finite" in cause for cause in causes)
