"""The identities of weights and tokenizers, and options as other engines' users send them."""

import asyncio
import json

import grpc
import pytest

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import CoordinatorStub
from kvtide_service import AsyncClient, Cancelled, Client, InvalidRequest
from kvtide_service.tokenizer_digest import tokenizer_digest
from serving import answer, prompt, save_tokenizer


def test_a_tokenizers_digest_follows_its_vocabulary_and_not_its_place_or_its_settings(tmp_path):
    first, same, other = (save_tokenizer(tmp_path / str(at), words) for at, words in enumerate(["abc", "abc", "acb"]))
    saved = json.loads((same / "tokenizer.json").read_text())
    (same / "tokenizer.json").write_text(json.dumps(saved | {"truncation": {"max_length": 8}}, indent=7))
    assert tokenizer_digest(str(first)) == tokenizer_digest(str(same / "config.json")) != tokenizer_digest(str(other))
    assert tokenizer_digest(str(tmp_path)) == b""
    (tmp_path / "tokenizer.model").write_bytes(b"pieces")
    assert tokenizer_digest(str(tmp_path))


def test_a_plain_client_carries_an_answer_on_only_under_the_weights_that_began_it(secured, secrets, channel):
    def generate(request_id, **fields):
        request = pb.GenerateRequest(prompt={"token_ids": [5]}, max_new_tokens=6, request_id=request_id, **fields)
        return list(CoordinatorStub(channel).Generate(request, metadata=secrets.header("ann")))

    expected = answer([5], 6)
    weights = generate("here")[0].weights
    assert {rank.weights for rank in secured.client.status().ranks} == {weights}
    events = generate("from elsewhere", resend=True, received=expected[:2], weights=weights)
    assert [token for event in events for token in event.token_ids] == expected[2:]
    for request_id, named, cause in ("here", "00" * 8, "other weights"), ("unknown", "", "Set `weights`"):
        with pytest.raises(grpc.RpcError, match=cause):
            generate(request_id, resend=True, received=expected[:2], weights=named)


def test_a_hosted_engine_refuses_an_adapter_and_points_to_salt(client_of):
    ann = client_of("ann")
    for call in ann.generate, ann.admit:
        with pytest.raises(InvalidRequest, match="set salt"):
            call([1], 2, adapter="poet")
    with pytest.raises(InvalidRequest, match="set salt"):
        ann.lookup([1], adapter="poet")


def test_minus_one_turns_top_k_and_the_seed_off(client_of):
    ann, tokens = client_of("ann"), prompt(801, 9)
    assert ann.generate(tokens, 3, top_k=-1, seed=-1).tokens == answer(tokens, 3)
    assert ann.generate(tokens, 3, seed=-7).tokens == answer(tokens, 3)
    with pytest.raises(InvalidRequest, match="top_k is -2"):
        ann.generate(tokens, 3, top_k=-2)


def test_a_lease_id_survives_being_a_javascript_number(client_of):
    ann = client_of("ann")
    for _ in range(20):
        ann.release(lease := ann.admit([1], 1))
        assert lease.id == int(float(lease.id)) < 2**53


def test_a_closed_client_raises_cancelled_from_calls_under_way_and_later_ones(secured, secrets):
    async def main():
        kv = AsyncClient(secured.address, **secrets.access("operator"))
        watch = kv.watch()
        await anext(watch)

        async def read_on():
            async for _ in watch:
                pass

        under_way = asyncio.create_task(read_on())
        await asyncio.sleep(0)
        await kv.close()
        for call in under_way, kv.generate([1]), kv.describe(), kv.wait_ready(), anext(kv.export_kv([1])):
            with pytest.raises(Cancelled):
                await call

    asyncio.run(main())
    with Client(secured.address) as closed:
        pass
    with pytest.raises(Cancelled):
        closed.wait_ready()
