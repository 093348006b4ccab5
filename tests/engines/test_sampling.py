import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvtide.core.batch import Sampling
from kvtide.engines.sampling import sample

DRAWS = 20_000


def random_logits(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 5, 1), (2.0, 0, 0.6), (1.5, 8, 0.7)])
def test_frequencies_follow_transformers_distribution(temperature, top_k, top_p, varying):
    logits = scores = random_logits(1, 20)
    for warp in TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 20), TopPLogitsWarper(top_p):
        scores = warp(None, scores)
    chances = scores.softmax(-1)[0].numpy()
    settings = [Sampling(temperature, top_k, top_p, draw * (varying == "seed")) for draw in range(DRAWS)]
    tokens = sample(logits.expand(DRAWS, -1), settings, np.arange(DRAWS) * (varying == "position"))
    assert (abs(np.bincount(tokens, minlength=20) - chances * DRAWS) <= 4 * np.sqrt(chances * DRAWS)).all()


def test_a_pick_does_not_depend_on_its_batch():
    logits, positions = random_logits(60, 500), np.arange(60) % 7
    settings = [Sampling(n % 4 / 2, n % 3 * 9, [1, 0.3, 0.9, 1, 1][n % 5], 2**64 - 1 - n) for n in range(60)]
    alone = [sample(logits[n : n + 1], settings[n : n + 1], positions[n : n + 1])[0] for n in range(60)]
    assert sample(logits, settings, positions).tolist() == alone


def test_every_process_and_version_draws_the_same_tokens():
    settings = [Sampling(1.0, seed=seed) for seed in (0, 0, 2**32, 2**63, 2**64 - 1)]
    assert sample(torch.zeros(5, 1000), settings, np.array([0, 1, 0, 0, 0])).tolist() == [791, 351, 645, 537, 425]


@pytest.mark.parametrize("settings", [Sampling(5e-324), Sampling(1e-20), Sampling(1e300, 1), Sampling(9.0, 0, 0.0)])
def test_extreme_settings_give_the_best_token(settings):
    logits = random_logits(8, 100) * 50
    logits[:, :10] = -torch.inf
    assert sample(logits, [settings] * 8, np.arange(8)).tolist() == logits.argmax(-1).tolist()
