"""vLLM's real kernels and CUDA graphs on kvtide's pool. Run these where `pip install -e '.[dev,vllm]'` has been run.

In 16 bits a near tie depends on the batch. So plain vLLM scores the hosted tokens, and the logprobs must agree.
"""

import numpy as np
import pytest

from connectors.tiny_models import VOCAB
from kvtide.core.batch import LOGPROB, Sampling
from serving import serve, until
from vllm_engine.rig import HostedVllm, Plain, tiny_deepseek, tiny_gemma, tiny_llama

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

DEVICE, BLOCK, NEW = "cuda", 64, 80
PROMPTS = [np.random.default_rng(0).integers(VOCAB, size=size).tolist() for size in (70, 100, 150, 200)]


def error(plain, prompt, tokens, logprobs):
    """The mean difference from plain vLLM's logprobs of the same tokens."""
    return np.abs(np.subtract(logprobs, plain.score(prompt + tokens)[-len(tokens) :])).mean()


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8"])
@pytest.mark.parametrize("make", [tiny_llama, tiny_gemma, tiny_deepseek])
def test_logprobs_are_plain_vllms_through_suspensions_with_two_steps_in_flight(make, kv_dtype, tmp_path):
    model = make(tmp_path).folder
    settings = {"dtype": "bf16", "kv_dtype": kv_dtype, "block_size": BLOCK, "device_tokens": 512}
    with HostedVllm(model, device=DEVICE, **settings) as hosted:
        found = hosted.generate(PROMPTS, NEW, meddle=True, sampling=Sampling(1.0, seed=7, logprobs=0))
    counters = hosted.rank.counters
    assert hosted.launch and counters["suspensions"] and not counters["recomputed_tokens"] + counters["engine_errors"]
    # Only now, since a second vLLM in a process replaces the workspace that the first one's CUDA graphs use.
    plain = Plain(model, DEVICE, dtype="bfloat16", block_size=BLOCK, kv_cache_dtype=kv_dtype.replace("bf16", "auto"))
    for prompt, tokens, data in zip(PROMPTS, found, hosted.logprobs.values(), strict=True):
        logprobs = np.frombuffer(data, LOGPROB)["logprob"]
        assert error(plain, prompt, tokens, logprobs) < 0.25 < error(plain, prompt[::-1], tokens, logprobs)


def test_a_service_measures_its_pool_and_loads_a_prefix_from_the_host_tier(tmp_path):
    model, prompt = tiny_llama(tmp_path).folder, PROMPTS[-1]
    flags = "--engine", "vllm", "--model", model, "--dtype", "bf16", "--ranks", 1, "--device-fraction", 0.2
    with serve(*flags, "--device", DEVICE, "--host-size", "1GiB") as served:
        kv = served.client
        kv.generate(prompt, 1)
        kv.offload(prompt)
        until(lambda: (hits := kv.lookup(prompt)) and hits[0].cached == (0, 192, 0, 0))
        result = kv.generate(prompt, NEW, ignore_eos=True, logprobs=0)
        assert result.cached.host == 192 and kv.status().ranks[0].device.total > 1 << 30
    assert error(Plain(model, DEVICE, dtype="bfloat16"), prompt, result.tokens, result.logprobs) < 0.25
