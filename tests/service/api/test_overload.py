"""More load than every tier can hold, and processes that die under it, on real Ray and gRPC."""

import asyncio
import itertools
import os
import signal
import sys

import pytest

from kvtide_service import AsyncClient
from serving import TOKEN_BYTES, answer, logprobs, prompt, serve_checking, until

RANKS, STREAMS, PROMPT, OUTPUT = 4, 2048, 8, 64
# As in the full-size case, a pool holds 130 whole sequences, and the host tier as much as the pools.
POOL = 130 * (PROMPT + OUTPUT)


@pytest.fixture(scope="module")
def served():
    sizes = "--device-tokens", POOL, "--host-size", RANKS * POOL * TOKEN_BYTES, "--block-size", 4
    engine, env = (
        ("--engine", "paced:load", "--draft-tokens", 1),
        os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    with serve_checking("--ranks", RANKS, *sizes, *engine, "--no-prefix-reuse", env=env) as served:
        yield served


def flood(served, count, meanwhile=None):
    async def main():
        async with AsyncClient(served.address) as client:
            asked = zip(prompts, itertools.cycle([2, None, None, None]))
            calls = asyncio.gather(*(client.generate(tokens, OUTPUT, logprobs=top) for tokens, top in asked))
            if meanwhile:
                await asyncio.to_thread(meanwhile)
            return await calls

    prompts = [prompt(seed, PROMPT) for seed in range(count)]
    results = asyncio.run(main())
    assert [result.tokens for result in results] == [answer(tokens, OUTPUT) for tokens in prompts]
    assert all((result.logprobs, result.top_logprobs) == logprobs(result.tokens, 2) for result in results[::4])
    return results


def test_2048_streams_that_outgrow_four_pools_all_finish_with_every_byte_checked(served):
    before = served.client.status()
    results = flood(served, STREAMS)
    after = served.wait_idle()
    # A rank that reads a wrong byte dies, and would be back under a new incarnation.
    assert [rank.incarnation for rank in after.ranks] == [rank.incarnation for rank in before.ranks]
    assert {result.rank for result in results} == set(range(RANKS))
    assert sum(result.suspensions for result in results) > 0
    assert sum(rank.counters["onboard_bytes"] for rank in after.ranks) > 0
    # In real time, with uneven drafts and a tier this small, an offload is now and then refused or late.
    assert sum(rank.counters["recomputed_tokens"] for rank in after.ranks) < 0.05 * STREAMS * OUTPUT


@pytest.mark.parametrize("victim", ["ranks", "nodes"])
def test_killing_a_rank_or_the_host_tier_under_load_changes_no_token(served, victim):
    def kill():
        until(lambda: all(rank.running for rank in served.client.status().ranks))
        os.kill(before.pid, signal.SIGKILL)

    def restarted():
        status = served.client.status()
        return (
            len(status.ranks) == RANKS
            and getattr(status, victim)[0].incarnation > before.incarnation
            and all(rank.grant_bytes for rank in status.ranks)
        )

    before = getattr(served.client.status(), victim)[0]
    flood(served, 1024, kill)
    until(restarted, 90)
    served.wait_idle()
