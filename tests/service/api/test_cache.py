"""Invalidate, Prefetch, Offload, Retain and tenants' shares, on the real service."""

import asyncio
import math
from contextlib import ExitStack

import psutil
import pytest

from kvtide_service import AsyncClient, Cached, InvalidRequest, NotFound, Overloaded, Range
from kvtide_service.coordinator.api.tenants import Tenants
from serving import TOKEN_BYTES, answer, prompt, until

BYTES = 64 * TOKEN_BYTES


def test_a_prompt_goes_to_the_host_tier_and_back(secured, client_of):
    ann, tokens = client_of("ann"), prompt(700, 65)
    before = secured.metric("control_bytes_total")
    ann.generate(tokens, 1)
    assert ann.offload(tokens).moved_bytes == BYTES
    until(lambda: ann.lookup(tokens)[0].cached == Cached(host=64))
    fetched = ann.prefetch(tokens)
    assert (fetched.device_tokens, fetched.moved_bytes) == (64, BYTES)
    result = ann.generate(tokens, 3)
    assert (result.rank, result.cached, result.tokens) == (fetched.rank, Cached(device=64), answer(tokens, 3))
    until(lambda: secured.metric("control_bytes_total") == before + 2 * BYTES)


@pytest.mark.parametrize("what", ["salt", "model"])
def test_invalidation_has_reached_both_tiers_when_it_answers(secured, client_of, what):
    ann, prompts, names = client_of("ann"), [prompt(701, 65), prompt(702, 65)], {"salt": what}
    for tokens in prompts:
        ann.generate(tokens, 1, **names)
    ann.offload(prompts[0], **names)
    assert ann.lookup(prompts[1], salt="another")[0].cached == Cached()
    freed = secured.client.invalidate(model=ann.describe().model) if what == "model" else ann.invalidate(**{what: what})
    assert min(freed.device_bytes, freed.host_bytes) >= BYTES and not freed.unanswered_ranks
    assert [ann.generate(tokens, 1, **names).cached.total for tokens in prompts * 2] == [0, 0, 64, 64]


def test_invalidation_holds_while_the_ranks_are_stopped(secured, client_of, secrets):
    ann, tokens = client_of("ann"), prompt(703, 65)
    ann.generate(tokens, 1, salt="stopped")

    async def main():
        async with AsyncClient(secured.address, **secrets.access("ann")) as client:
            with ExitStack() as stack:
                for rank in secured.client.status().ranks:
                    (process := psutil.Process(rank.pid)).suspend()
                    stack.callback(process.resume)
                call = asyncio.create_task(client.invalidate(salt="stopped"))
                await asyncio.to_thread(until, lambda: ann.lookup(tokens, salt="stopped")[0].cached == Cached())
                assert not call.done()
            return await call

    assert asyncio.run(main()).device_bytes == BYTES


def test_a_retained_prompt_stays_on_the_device_through_a_flood(secured, client_of):
    ann, kept, other = client_of("ann"), prompt(704, 65), prompt(705, 65)
    assert ann.retain(kept, [Range(90, 60)], salt="kept") == 4
    for tokens in kept, other, *(prompt(seed, 1000) for seed in range(710, 734)):
        ann.generate(tokens, 1, salt="kept")
    assert [ann.lookup(tokens, salt="kept")[0].cached.device for tokens in (kept, other)] == [64, 0]
    until(lambda: secured.metric("retained_blocks") >= 4)
    ann.invalidate(salt="kept")


@pytest.mark.parametrize(
    ("ranges", "cause"),
    [
        ([], "number of ranges"),
        ([Range(50, start=at, end=at + 1) for at in range(65)], "number of ranges"),
        ([Range(101)], "priority is 101"),
        ([Range(-1)], "cannot make this request"),
        ([Range(50, math.nan)], "duration_s"),
        ([Range(50, end=66)], "end is 66"),
        ([Range(50, start=9, end=9)], "start is 9"),
        ([Range(50, end=20), Range(60, start=19)], "overlap"),
    ],
)
def test_bad_ranges_are_refused(client_of, ranges, cause):
    with pytest.raises(InvalidRequest, match=cause):
        client_of("ann").retain(prompt(706, 65), ranges)


def test_invalidate_must_name_one_thing_that_exists(secured):
    for names in {}, {"salt": "a", "adapter": "b"}, {"adapter": "x" * 257}:
        with pytest.raises(InvalidRequest):
            secured.client.invalidate(**names)
    with pytest.raises(NotFound, match="Describe gives"):
        secured.client.invalidate(model="")


def test_a_tenant_that_fills_the_queue_locks_nobody_else_out(secured, secrets):
    async def main():
        ann, bob = (AsyncClient(secured.address, **secrets.access(name)) for name in ("ann", "bob"))
        async with ann, bob:
            leases = [await bob.admit([1], 4095, ttl=60) for _ in range(2)]
            flood = [asyncio.create_task(bob.generate([1], 2000, priority=100)) for _ in range(400)]
            with pytest.raises(Overloaded):
                await flood[-1]
            hers = asyncio.create_task(ann.generate([1, 2], 5, priority=-100))
            await asyncio.to_thread(until, lambda: "ann" in [wait.tenant for wait in secured.client.status().waiting])
            for lease in leases:
                await bob.release(lease)
            result, left = await hers, sum(not call.done() for call in flood)
        await asyncio.gather(*flood, return_exceptions=True)
        return result.tokens, left

    tokens, left = asyncio.run(main())
    assert tokens == answer([1, 2], 5) and left > 150


def test_weights_come_from_the_tokens_file(secrets, tmp_path):
    (file := tmp_path / "tokens").write_text(secrets.file.read_text() + "weights: {bob: 3}\n")
    assert Tenants(file).weights == {"operator": 1, "ann": 1, "bob": 3}
