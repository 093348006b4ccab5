"""The connector in `vllm serve` on a GPU. Run these where `pip install -e '.[dev,vllm]'` has been run.

In 16 bits the rounding depends on the batch. So a host hit is compared with a hit in vLLM's own prefix cache, which
runs the same batches.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from benchmarks.peers.vllm_server import Server

from connectors.service import serve_engines, settled, socket_name
from connectors.tiny_models import CACHED, FLAGS, NEW_TOKENS, fresh
from serving import until
from vllm_engine.rig import tiny_deepseek, tiny_gemma, tiny_llama

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

POOL_BLOCKS, CLIENTS = 160, 32  # so few blocks that vLLM preempts


def answer(vllm, prompt, new_tokens=NEW_TOKENS):
    """Return the new tokens, their logprobs, and how many of the prompt's tokens were cached."""
    with vllm.open(prompt, new_tokens, logprobs=0, return_tokens_as_token_ids=True) as response:
        body = json.load(response)
    (choice,) = body["choices"]
    cached = body["usage"]["prompt_tokens_details"]["cached_tokens"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"], cached


def empty_gpu_cache(vllm):
    until(lambda: vllm.post("/reset_prefix_cache")["success"])


@pytest.fixture(scope="module", params=["llama", "llama-fp8", "gemma", "deepseek"])
def site(request, tmp_path_factory):
    name, _, kv_dtype = request.param.partition("-")
    model = {"llama": tiny_llama, "gemma": tiny_gemma, "deepseek": tiny_deepseek}[name](tmp_path_factory.mktemp(name))
    flags = "--dtype", "bfloat16", "--kv-cache-dtype", kv_dtype or "auto", "--max-num-seqs", str(CLIENTS)
    flags += "--num-gpu-blocks-override", str(POOL_BLOCKS), "--max-model-len", "512"
    with (
        serve_engines(socket_name()) as served,
        Server(served.socket, *FLAGS, *flags, model=model.folder, on_gpu=True) as vllm,
    ):
        vllm.wait_ready()
        until(lambda: served.client.status().ranks)
        yield served, vllm
        print(vllm.log)  # which pytest shows if a test fails


def in_host_tier(served, prompt):
    return [hit.cached.host for hit in served.client.lookup(prompt)] == [CACHED]


def test_a_host_hit_gives_the_tokens_and_logprobs_of_a_gpu_hit(site):
    served, vllm = site
    prompt = fresh()
    assert answer(vllm, prompt)[2] == 0
    tokens, logprobs, cached = answer(vllm, prompt)
    assert cached == CACHED
    settled(served)
    empty_gpu_cache(vllm)
    until(lambda: in_host_tier(served, prompt))
    assert answer(vllm, prompt) == (tokens, logprobs, CACHED)
    until(lambda: served.client.status().cache.hit_tokens["host"] == CACHED)


def test_kv_that_was_stored_while_vllm_preempted_is_that_of_its_prompt(site):
    served, vllm = site
    prompts = [fresh() for _ in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(lambda prompt: answer(vllm, prompt, 200), prompts))
    assert vllm.metric("vllm:num_preemptions_total")
    settled(served)
    empty_gpu_cache(vllm)
    for prompt in prompts:
        (_,), (loaded,), cached = answer(vllm, prompt, 1)
        with vllm.open(prompt, 1, logprobs=0, return_tokens_as_token_ids=True, cache_salt="apart") as response:
            (computed,) = json.load(response)["choices"][0]["logprobs"]["token_logprobs"]
        assert cached == CACHED and np.isclose(loaded, computed, atol=0.25)
