"""Agents whose contexts are nearly three times the cache, and who give no hints."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
from benchmarks.agent_load import Turn, run_agents

from kvtide_service import AsyncClient, DeadlineExceeded
from serving import TOKEN_BYTES, prompt, serve_checking

AGENTS, TURNS, TOKENS = 16, 12, 1000
SERVICE = "--engine", "paced:load_for_prefills", "--ranks", 1, "--block-size", 16
SERVICE += "--device-tokens", 2400, "--host-size", f"{3600 * TOKEN_BYTES >> 10}KiB"
WORKLOAD = [
    [Turn(0.01, prompt([agent, turn], 4 if turn else TOKENS), 2) for turn in range(TURNS)] for agent in range(AGENTS)
]
SEEDS = count()


async def is_deferred(kv, timeout=None):
    """Whether `Status` ever shows a new conversation's `Admit` waiting for other conversations."""
    seed = next(SEEDS)
    call = asyncio.ensure_future(kv.admit(prompt(seed, TOKENS), 1, timeout=timeout, request_id=f"new-{seed}-"))
    while not call.done():
        deferred = [one.request_id for one in (await kv.status()).waiting if one.cause == "conversations"]
        if any(name.startswith(f"new-{seed}-") for name in deferred):
            return call.cancel()
        await asyncio.sleep(0.01)
    with suppress(DeadlineExceeded):
        await kv.release(call.result())
    return False


async def only_an_admit_that_can_wait_is_deferred(kv):
    while not await is_deferred(kv):
        pass
    assert not await is_deferred(kv, timeout=0.25)


def computed_tokens(*flags, meanwhile=None):
    async def run(address):
        async with AsyncClient(address) as kv:
            check = asyncio.create_task(meanwhile(kv) if meanwhile else asyncio.sleep(0))
            await run_agents(WORKLOAD, AGENTS, lambda *request: (one.tokens async for one in kv.stream(*request)))
            assert check.done(), "no request was deferred"
            check.result()

    with serve_checking(*SERVICE, *flags, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}) as served:
        served.client.wait_ready(200)
        asyncio.run(run(served.address))
        return served.wait_idle().ranks[0].counters["prefill_tokens"]


@pytest.mark.engines  # for its time: it starts two services
def test_the_default_order_defers_conversations_and_computes_far_fewer_prompt_tokens_than_arrival_order():
    with ThreadPoolExecutor() as threads:  # the engines mostly sleep
        arrival = threads.submit(computed_tokens, "--order", "arrival", "--eviction", "lru")
        ours = computed_tokens(meanwhile=only_an_admit_that_can_wait_is_deferred)
    assert ours < 0.6 * arrival.result()
