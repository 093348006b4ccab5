"""A tiny mixture of experts on two ranks that each hold half of the experts, compared with plain vLLM on one.

Under the V2 runner the requests are seeded, and two steps are in flight.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from connectors.tiny_models import Tiny, fresh
from kvtide.errors import InputError
from kvtide_service.vllm_engine.load import check_experts
from serving import until
from vllm_engine.rig import V2, Plain, serve_vllm

pytestmark = pytest.mark.timeout(900)

POOL_TOKENS, PROMPT, CACHED = 128, 37, 32
SHORT = 4
LONG = 24 if V2 else 80  # a test must catch a stream before its end, and V2 is slow on a CPU
SAMPLING = {"temperature": 1.0, "seed": 7} if V2 else {}
OPTIONS = SAMPLING | {"ignore_eos": True}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = Tiny.random(tmp_path_factory.mktemp("experts"), "mixtral", num_local_experts=4).folder
    plain = Plain(folder)
    flags = "--expert-parallel", "--ranks", 2, "--device-tokens", POOL_TOKENS
    with serve_vllm(folder, *flags, vllm_args=["--async-scheduling"]) as served:
        yield SimpleNamespace(kv=served.client, expected=partial(plain.generate, **SAMPLING))


def rest_of(stream):
    events = list(stream)
    return [token for event in events for token in event.tokens], events[-1].result


def test_one_busy_rank_answers_from_the_device_and_from_the_host_tier(site):
    kv, prompt = site.kv, fresh()[:PROMPT]
    results = [kv.generate(prompt, SHORT, **OPTIONS) for _ in range(2)]
    kv.offload(prompt)
    until(lambda: [hit.cached.host for hit in kv.lookup(prompt)] == [CACHED] * 2)
    results.append(kv.generate(prompt, SHORT, **OPTIONS))
    assert [(result.cached.device, result.cached.host) for result in results] == [(0, 0), (CACHED, 0), (0, CACHED)]
    assert [result.tokens for result in results] == site.expected([prompt], SHORT) * 3


def test_both_ranks_run_more_than_their_pools_hold(site):
    prompts = [fresh()[:15] for _ in range(8)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        results = list(threads.map(partial(site.kv.generate, max_new_tokens=LONG, **OPTIONS), prompts))
    assert [result.tokens for result in results] == site.expected(prompts, LONG)
    assert {result.rank for result in results} == {0, 1} and any(result.suspensions for result in results)


def test_a_suspended_request_moves_to_the_other_rank(site):
    kv, prompt = site.kv, fresh()[:PROMPT]
    stream = kv.stream(prompt, LONG, request_id="moves", **OPTIONS)
    first = next(stream).tokens
    kv.suspend("moves")
    home = until(lambda: [rank for rank in kv.status().ranks if rank.suspended and not rank.device.held])[0].rank
    leases = {(lease := kv.admit([1], POOL_TOKENS - 1)).rank: lease for _ in range(2)}
    kv.release(leases[1 - home])
    kv.resume("moves")
    rest, result = rest_of(stream)
    kv.release(leases[home])
    assert [first + rest] == site.expected([prompt], LONG) and result.rank == 1 - home
    assert not any(rank.counters["recomputed_tokens"] for rank in kv.status().ranks)


def test_the_ranks_listen_only_on_the_address_of_their_node(site):
    sockets = [one for rank in site.kv.status().ranks for one in psutil.Process(rank.pid).net_connections("tcp")]
    assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}


def test_a_killed_rank_restarts_the_group_and_loses_no_request(site):
    kv, prompts = site.kv, [fresh()[:PROMPT] for _ in range(2)]
    pids = {rank.pid for rank in kv.status().ranks}
    streams = [kv.stream(prompt, LONG, **OPTIONS) for prompt in prompts]
    firsts = [next(stream).tokens for stream in streams]
    os.kill(max(pids), signal.SIGKILL)
    answers = [first + rest_of(stream)[0] for first, stream in zip(firsts, streams, strict=True)]
    assert answers == site.expected(prompts, LONG)
    ranks = until(lambda: len(ranks := kv.status().ranks) == 2 and ranks)
    assert pids.isdisjoint(rank.pid for rank in ranks) and any(rank.counters["generated_tokens"] for rank in ranks)


@pytest.mark.parametrize(("kind", "cause"), [("llama", "this model is dense"), ("mixtral", "needs GPUs")])
def test_a_dense_model_and_the_cpu_kernels_are_refused(site, tmp_path, kind, cause):
    from vllm import EngineArgs  # after `site`, since vLLM reads its variables once in a process

    with pytest.raises(InputError, match=cause):
        check_experts(EngineArgs(str(Tiny.random(tmp_path, kind).folder), skip_tokenizer_init=True), "cpu")
