"""Logprobs on real Ray and gRPC. The checking engine gives each token values of its own, so a slip by one shows."""

import asyncio

import pytest

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import CoordinatorStub
from kvtide_service import AsyncClient, InvalidRequest
from serving import answer, logprobs, prompt, until


@pytest.fixture
def kv(client_of, secured):
    yield client_of("ann")
    until(lambda: not secured.metric("request_memory_bytes"))


def test_both_clients_get_what_each_request_asks_for_in_one_batch(kv, secured, secrets):
    async def main():
        async with AsyncClient(secured.address, **secrets.access("ann")) as client:
            results = await asyncio.gather(*(client.generate(tokens, 40, logprobs=top) for top in tops))
            return results, [event async for event in client.stream(tokens, 40, logprobs=2)]

    tokens, tops = prompt(70, 50), [None, 0, 1, 20]
    wanted = answer(tokens, 40)
    results, async_events = asyncio.run(main())
    assert (results[0].logprobs, results[0].top_logprobs) == (None, None)
    for result, top in zip(results[1:], tops[1:], strict=True):
        assert (result.tokens, result.logprobs, result.top_logprobs) == (wanted, *logprobs(wanted, top))
    for events in async_events, list(kv.stream(tokens, 40, logprobs=2)):
        for part in *events, events[-1].result:
            assert (part.logprobs, part.top_logprobs) == logprobs(part.tokens, 2)
        assert events[-1].result.tokens == wanted
    assert kv.generate(tokens, 40, logprobs=0, stop_tokens=wanted[:1]).logprobs == logprobs(wanted[:1], 0)[0]


def test_plain_generate_gives_those_of_the_new_tokens_after_a_resend(kv, channel, secrets):
    wanted = answer([7], 30)
    request = pb.GenerateRequest(prompt=pb.Prompt(token_ids=[7]), max_new_tokens=30, request_id="lp", logprobs=2)
    for received in 0, 12:
        request.resend = True
        request.received[:] = wanted[:received]
        whole = pb.GenerateEvent()
        for event in CoordinatorStub(channel).Generate(request, metadata=secrets.header("ann")):
            assert len(event.logprobs.values) == len(event.token_ids)
            whole.MergeFrom(event)
        values, tops = logprobs(wanted[received:], 2)
        assert whole.logprobs.values == values
        assert whole.logprobs.top_token_ids == [token for top in tops for token in top]
        assert whole.logprobs.top_values == [value for top in tops for value in top.values()]


@pytest.mark.parametrize(("top", "cause"), [(21, "logprobs is 21, and must be from 0 to 20"), (-1, "out of range")])
def test_a_count_beyond_the_limit_is_refused(kv, top, cause):
    with pytest.raises(InvalidRequest, match=cause):
        kv.generate([1], 1, logprobs=top)
