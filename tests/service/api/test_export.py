"""Export and Import, with one tenant as the prefill side and another as the decode side."""

import asyncio

import grpc
import pytest

from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service import AsyncClient, Cached, InvalidRequest, KVTideError
from serving import TOKEN_BYTES, answer, prompt


@pytest.fixture
def exported(client_of, request):
    tokens = prompt(list(request.node.name.encode()), 200)
    client_of("ann").generate(tokens, 1, salt="s")
    return tokens, list(client_of("ann").export_kv(tokens, salt="s"))


def test_the_decode_side_goes_on_from_the_prefill_sides_kv(exported, client_of):
    (tokens, parts), bob = exported, client_of("bob")
    assert sum(len(part.data) for part in parts) == 192 * TOKEN_BYTES
    assert bob.import_kv(iter(parts)) == bob.import_kv(parts) == 192
    assert bob.lookup(tokens)[0].cached == Cached()
    result = bob.generate(tokens, 20, salt="s")
    assert (result.cached, result.tokens) == (Cached(host=192), answer(tokens, 20))


def test_one_async_client_feeds_another_with_as_much_as_is_cached(exported, secured, secrets):
    async def main(tokens):
        async with (
            AsyncClient(secured.address, **secrets.access("ann")) as ann,
            AsyncClient(secured.address, **secrets.access("bob")) as bob,
        ):
            return await bob.import_kv(ann.export_kv(tokens, salt="s"))

    assert [asyncio.run(main(tokens)) for tokens in (exported[0][:100] + prompt(0, 99), [1] * 40)] == [96, 0]


def changed(part, **fields):
    copy = pb.KVPart()
    copy.CopyFrom(part)
    copy.MergeFrom(pb.KVPart(**fields))
    return copy


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda head, body: [changed(head, header={"model_key": b"x"}), body], "other weights"),
        (lambda head, body: [changed(head, header={"model_key": b"x", "layout": "fp8"}), body], "'fp8', not fp32 KV"),
        (lambda head, body: [changed(head, header={"prompt": {"packed_tokens": bytes(768)}}), body], "another prompt"),
        (lambda head, body: [changed(head, header={"prompt": {"packed_tokens": bytes(4)}}), body], "not whole blocks"),
        (lambda head, body: [head, changed(body, data=body.data[:-1] + b"x")], "damaged"),
        (lambda head, body: [head], "ends before"),
        (lambda head, body: [body], "must have the header"),
    ],
)
def test_an_export_that_does_not_fit_or_is_damaged_is_refused_and_nothing_is_kept(exported, client_of, change, cause):
    (tokens, parts), bob = exported, client_of("bob")
    with pytest.raises(KVTideError, match=cause):
        bob.import_kv(change(*parts))
    assert {bob.lookup(one, salt="s")[0].cached for one in (tokens, [0] * 192)} == {Cached()}


def test_a_failure_of_the_export_is_what_the_import_raises(client_of):
    with pytest.raises(InvalidRequest, match="vocabulary") as raised:
        client_of("bob").import_kv(client_of("ann").export_kv([10**6]))
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT
