"""Two ranks on real Ray and gRPC give plain vLLM's tokens, whatever happens to a request's KV.

Under the V1 runner the model is SmolLM2, greedy. Under V2 it is a tiny MLA model, seeded, with two steps in flight.
"""

import os
import signal
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from benchmarks.peers.vllm_server import SMOLLM2
from transformers import AutoTokenizer

from connectors.service import host_pid
from connectors.tiny_models import VOCAB
from kvtide_service import Cached, InvalidRequest
from serving import until
from vllm_engine.rig import V2, Plain, serve_vllm, tiny_mla

pytestmark = pytest.mark.timeout(900)

POOL, PROMPT, CACHED, NEW = 128, 37, 32, 24
SAMPLING = {"temperature": 1.0, "seed": 7} if V2 else {}
QUESTIONS = [
    f"The secret password is {word}. Paris is the capital of France, and the Seine flows through it. Many people walk "
    "along it on Sundays, and so do I. Now I say the secret password again, and then I tell a long story about it"
    for word in ("tangerine", "walnut")
]
salts = map(str, count())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if V2:
        model = tiny_mla(tmp_path_factory.mktemp("mla")).folder
        prompts = np.random.default_rng(0).integers(VOCAB, size=(2, PROMPT)).tolist()
    else:
        model = SMOLLM2
        prompts = [tokens[:PROMPT] for tokens in AutoTokenizer.from_pretrained(model)(QUESTIONS).input_ids]
    with serve_vllm(model, "--ranks", 2, "--device-tokens", POOL, vllm_args=["--async-scheduling"]) as served:
        wanted = Plain(model).generate(prompts, NEW, **SAMPLING)
        assert wanted[0] != wanted[1] and min(len(set(tokens)) for tokens in wanted) > 8
        yield SimpleNamespace(served=served, prompts=prompts, prompt=prompts[0], wanted=wanted)


@pytest.fixture
def kv(site):
    yield site.served.client
    assert not sum(rank.counters["engine_errors"] for rank in site.served.wait_idle().ranks)


@pytest.fixture
def options():
    """With a salt of its own, so that no test finds another's KV."""
    return {"salt": next(salts), "ignore_eos": True} | SAMPLING


def counted(kv, name):
    return sum(rank.counters[name] for rank in kv.status().ranks)


def store(kv, prompt, options):
    """Leave the prompt's blocks in the host tier, and on no device."""
    kv.generate(prompt, 1, **options)
    kv.offload(prompt, salt=options["salt"])
    until(lambda: {hit.cached for hit in kv.lookup(prompt, salt=options["salt"])} == {Cached(host=CACHED)})


def finish(first, stream):
    events = [first, *stream]
    return [token for event in events for token in event.tokens], events[-1].result


def test_a_miss_and_a_device_hit(site, kv, options):
    cold, warm = (kv.generate(site.prompt, new, **options) for new in (NEW, 8))
    assert cold.tokens == site.wanted[0] and warm.tokens == site.wanted[0][:8]
    assert not cold.cached.total and warm.cached.device >= CACHED


def test_a_host_hit(site, kv, options):
    store(kv, site.prompt, options)
    result = kv.generate(site.prompt, 8, **options)
    assert result.tokens == site.wanted[0][:8] and result.cached.host == CACHED


def test_wrong_bytes_in_the_host_tier_would_change_the_tokens(site, kv, options):
    store(kv, site.prompt, options)
    files = Path(f"/proc/{host_pid(site.served)}/fd").iterdir()
    with next(file for file in files if "memfd:kvtide" in str(file.readlink())).open("r+b") as arena:
        arena.write(bytes(kv.status().nodes[0].committed_bytes))
    result = kv.generate(site.prompt, 8, **options)
    assert result.tokens != site.wanted[0][:8] and result.cached.host == CACHED


def test_a_suspended_request_goes_on_on_the_other_rank_and_recomputes_nothing(site, kv, options):
    recomputed = counted(kv, "recomputed_tokens")
    stream = kv.stream(site.prompt, NEW, request_id="moved", **options)
    first = next(stream)
    kv.suspend("moved")

    def home():
        ranks = kv.status().ranks
        left = not any(rank.device.held or rank.device.in_flight for rank in ranks)
        return left and [rank.rank for rank in ranks if rank.suspended]

    (rank,) = until(home)
    elsewhere, at_home = sorted((kv.admit([1], POOL - 1) for _ in range(2)), key=lambda lease: lease.rank == rank)
    kv.release(elsewhere)
    kv.resume("moved")
    tokens, result = finish(first, stream)
    kv.release(at_home)
    assert tokens == site.wanted[0] and (result.rank, result.suspensions) == (1 - rank, 1)
    assert counted(kv, "recomputed_tokens") == recomputed


def test_logprobs_come_with_the_tokens(site, kv, options):
    result = kv.generate(site.prompt, 3, logprobs=2, **options)
    assert result.tokens == site.wanted[0][:3] and len(result.logprobs) == 3


def test_what_the_runner_cannot_do_exactly_is_refused(kv):
    with pytest.raises(InvalidRequest, match="cannot shift a context"):
        kv.generate([1], 1, shift_keep=0)
    if not V2:
        with pytest.raises(InvalidRequest, match=r"seed is set, but .* V1 runner"):
            kv.generate([1], 1, temperature=1, seed=3)


def test_a_request_outlives_its_rank_which_comes_back(site, kv, options):
    stream = kv.stream(site.prompt, NEW, **options)
    first = next(stream)
    (lost,) = until(lambda: [rank for rank in kv.status().ranks if rank.running])
    os.kill(lost.pid, signal.SIGKILL)
    tokens, result = finish(first, stream)
    assert tokens == site.wanted[0] and result.rank != lost.rank

    until(lambda: len([rank for rank in kv.status().ranks if rank.pid not in (0, lost.pid)]) == 2, 300)
    leases = [kv.admit([1], POOL - 1) for _ in range(2)]
    kv.release(next(lease for lease in leases if lease.rank == lost.rank))
    result = kv.generate(site.prompts[1], 4, **options)
    kv.release(next(lease for lease in leases if lease.rank != lost.rank))
    assert (result.tokens, result.rank) == (site.wanted[1][:4], lost.rank)
