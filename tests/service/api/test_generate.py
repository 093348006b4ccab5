"""The service on real Ray and gRPC, with the checking engine verifying every byte that is read."""

import asyncio
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from kvtide.core.protocol.lease import LEASE_TOKEN
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import CoordinatorStub
from kvtide_service import AsyncClient, Cached, DeadlineExceeded, InvalidRequest, NotFound, Overloaded
from serving import TOKEN_BYTES, VOCAB, answer, kvtide, logprobs, prompt, serve_checking, until

POOL, BLOCK, QUEUE = 512, 16, 40
ENDLESS = {"max_new_tokens": 10**7, "shift_keep": 0}


@pytest.fixture(scope="module")
def served():
    sizes = "--device-tokens", POOL, "--max-seq-len", POOL, "--block-size", BLOCK, "--host-size", "4MiB"
    with serve_checking("--ranks", 2, *sizes, "--max-queue", QUEUE, "--draft-tokens", 1) as served:
        yield served


@pytest.fixture
def kv(served):
    """Each test must leave nothing held, and no rank may have died of a wrong byte."""
    before = [rank.incarnation for rank in served.client.status().ranks]
    yield served.client
    assert [rank.incarnation for rank in served.wait_idle().ranks] == before


@pytest.fixture
def stub(served):
    with grpc.insecure_channel(served.address) as channel:
        yield CoordinatorStub(channel)


def fill_both_ranks(kv, ttl=60):
    return [kv.admit([1], POOL - 1, ttl=ttl) for _ in range(2)]


def test_a_repeated_prompt_is_a_device_hit_and_another_salt_is_not(kv):
    tokens = prompt(1, 100)
    first, again, salted = (kv.generate(tokens, 20, salt=salt) for salt in (None, None, "other"))
    assert first.tokens == again.tokens == salted.tokens == answer(tokens, 20)
    assert (first.cached, again.cached, salted.cached) == (Cached(), Cached(device=99), Cached())
    assert kv.lookup(tokens)[0] == (first.rank, Cached(device=96))


def test_a_block_written_by_one_rank_is_reused_by_the_other_and_stored_once(kv, served):
    def run_on(rank, tokens):
        leases = fill_both_ranks(kv)
        result = kv.generate(tokens, 1, lease=next(lease for lease in leases if lease.rank == rank))
        for lease in leases:
            kv.release(lease)
        assert (result.rank, result.tokens) == (rank, answer(tokens, 1))
        return result

    def push_out(rank, seed):
        """Fill the rank's pool with a prompt that the host tier has already, once it has been used."""
        run_on(rank, prompt(seed, POOL - 1))
        return served.wait_idle()

    tokens = prompt(2, 10 * BLOCK + 1)
    assert run_on(0, tokens).cached == Cached()
    push_out(0, 100)
    assert [hit.cached for hit in kv.lookup(tokens)] == [Cached(host=10 * BLOCK)] * 2
    push_out(1, 100)
    assert run_on(1, tokens).cached == Cached(host=10 * BLOCK)

    before = served.wait_idle()
    after = push_out(1, 100)
    assert [hit.cached for hit in kv.lookup(tokens)] == [Cached(host=10 * BLOCK)] * 2
    # Rank 1 has evicted the ten blocks too, and had nothing to write.
    written = after.ranks[1].counters["offload_bytes"] - before.ranks[1].counters["offload_bytes"]
    assert after.nodes[0].host.cached - before.nodes[0].host.cached == written < 10 * BLOCK * TOKEN_BYTES


def test_more_than_the_pools_hold_all_finishes_with_no_recompute(kv):
    def total(name):
        return sum(rank.counters[name] for rank in kv.status().ranks)

    prompts, suspended, recomputed = (
        [prompt(seed, 20) for seed in range(200, 230)],
        total("suspensions"),
        total("recomputed_tokens"),
    )
    with ThreadPoolExecutor(len(prompts)) as threads:
        results = list(threads.map(lambda tokens: kv.generate(tokens, 200), prompts))
    assert [result.tokens for result in results] == [answer(tokens, 200) for tokens in prompts]
    assert sum(result.suspensions for result in results) == total("suspensions") - suspended > 0
    assert total("recomputed_tokens") == recomputed


def test_a_stream_yields_the_tokens_and_then_the_result(kv):
    tokens = prompt(3, 30)
    events = list(kv.stream(tokens, 25))
    assert [token for event in events for token in event.tokens] == events[-1].result.tokens == answer(tokens, 25)
    assert all(event.result is None for event in events[:-1])


def test_a_request_that_is_stopped_has_a_result(kv):
    kv.generate(tokens := prompt(31, 40), 1)
    events = kv.stream(tokens, request_id="stopped", **ENDLESS)
    next(events)
    kv.stop("stopped")
    result = list(events)[-1].result
    assert (result.finish_reason, result.cached.total) == ("stop", 32)
    assert result.tokens[:1] == answer(tokens, 1)


def test_a_stop_token_ends_the_answer(kv):
    expected = answer(tokens := prompt(4, 9), 12)
    result = kv.generate(tokens, 100, stop_tokens=[expected[-1]])
    assert (result.tokens, result.finish_reason) == (expected, "stop")


def test_samples_of_one_prompt_compute_it_once(kv):
    results = kv.generate_n(prompt(5, 200), 4, 1)
    assert [result.cached.device // BLOCK for result in results] == [0, 12, 12, 12]


def test_closing_a_stream_frees_everything(kv):
    stream = kv.stream(prompt(6, 50), **ENDLESS)
    assert next(stream).tokens
    assert sum(rank.running for rank in kv.status().ranks) == 1
    stream.close()


def test_a_deadline_frees_everything_whether_running_or_waiting(kv):
    with pytest.raises(DeadlineExceeded):
        kv.generate(prompt(7, 50), timeout=0.2, **ENDLESS)
    leases = fill_both_ranks(kv)
    with pytest.raises(DeadlineExceeded):
        kv.generate(prompt(7, 50), 5, timeout=0.2)
    with pytest.raises(DeadlineExceeded):
        kv.admit(prompt(7, 50), 5, timeout=0.2)
    for lease in leases:
        kv.release(lease)


def test_a_start_timeout_ends_a_wait_and_not_a_request_that_runs(kv):
    stream = kv.stream(prompt(7, 50), start_timeout=1, request_id="outlasts it", **ENDLESS)
    next(stream)
    with pytest.raises(DeadlineExceeded):
        kv.generate(prompt(8, 50), timeout=1, **ENDLESS)
    kv.suspend("outlasts it")  # only an open request can be
    stream.close()
    leases = fill_both_ranks(kv)
    with pytest.raises(DeadlineExceeded):
        kv.generate(prompt(7, 50), 5, start_timeout=0.2)
    for lease in leases:
        kv.release(lease)
    with pytest.raises(InvalidRequest, match="Set one"):
        kv.generate([1], timeout=1, start_timeout=1)


def test_a_client_that_is_killed_frees_its_request_and_its_lease(kv, served):
    script = (
        f"from kvtide_service import Client; kv = Client({served.address!r}); kv.admit([1], 9, ttl=1);"
        f"stream = kv.stream([1], **{ENDLESS}); next(stream); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        assert sum(rank.running for rank in kv.status().ranks) == 1
        client.kill()


def test_a_stream_that_is_not_read_loses_its_request_and_is_told_to_send_it_again(kv, served):
    """The client's process is alive and answers pings."""
    request = pb.GenerateRequest(prompt=pb.Prompt(token_ids=[1]), max_new_tokens=10**7, shift_keep=0)
    with grpc.insecure_channel(
        served.address, [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64)]
    ) as channel:
        events = CoordinatorStub(channel).Generate(request)
        next(events)
        until(lambda: any(rank.running for rank in kv.status().ranks))
        until(lambda: not any(rank.running for rank in kv.status().ranks), 60)
        with pytest.raises(grpc.RpcError, match=r"(?s)UNAVAILABLE.*not been read"):
            list(events)


def test_the_largest_request_runs_and_one_more_token_is_refused_with_the_numbers(kv):
    tokens = prompt(8, POOL - 4)
    assert kv.generate(tokens, 4).tokens == answer(tokens, 4)
    with pytest.raises(InvalidRequest, match=r"513 tokens .* 512"):
        kv.generate(tokens, 5)


@pytest.mark.parametrize(
    ("tokens", "options", "cause"),
    [
        ([], {}, "length is 0"),
        ([VOCAB], {}, "outside the vocabulary"),
        ([-1], {}, "token ids"),
        ("text", {}, "not text"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"stop_tokens": range(17)}, "stop tokens"),
        ([1], {"priority": 101}, "priority"),
        ([1], {"shift_keep": POOL}, "nothing to discard"),
    ],
)
def test_a_bad_request_is_refused_by_its_cause(kv, tokens, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        kv.generate(tokens, **options)


def test_a_full_queue_turns_requests_away_and_status_says_what_each_waits_for(kv, served):
    async def main():
        async with AsyncClient(served.address) as client:
            await client.wait_ready()
            waiting = [
                asyncio.create_task(client.generate([index], 30, request_id=f"r{index}")) for index in range(QUEUE)
            ]
            while {wait.cause for wait in (await client.status()).waiting} != {"device", "queue"}:
                await asyncio.sleep(0.02)
            with pytest.raises(Overloaded, match="40 requests are waiting"):
                await client.generate([1], 30)
            waits = (await client.status()).waiting
            assert [wait.request_id for wait in waits] == [f"r{index}" for index in range(QUEUE)]
            assert waits[0].needed > waits[0].available == 0
            assert f"{waits[0].needed:,} bytes" in waits[0].explanation
            assert "r0" in (await asyncio.to_thread(kvtide, "status", served.address)).stdout
            for lease in leases:
                await client.release(lease)
            return await asyncio.gather(*waiting)

    leases = fill_both_ranks(kv)
    assert [result.tokens for result in asyncio.run(main())] == [answer([index], 30) for index in range(QUEUE)]


def test_a_lease_keeps_its_token_and_on_a_hosted_rank_stands_for_one_sequence(kv):
    first, second = kv.admit([1, 2, 3], 4), kv.admit([1, 2, 3], 4)
    assert LEASE_TOKEN.fullmatch(first.request_id)
    assert kv.renew(first).request_id == first.request_id != second.request_id
    with pytest.raises(NotFound):
        kv.suspend(first.request_id)
    kv.release(first)
    kv.release(second)
    with pytest.raises(InvalidRequest, match="sequences is 2"):
        kv.admit([1, 2, 3], 4, sequences=2)


def test_a_lease_lasts_while_it_is_renewed_and_then_expires(kv):
    lease = kv.admit(prompt(9, 10), 10, ttl=1)
    for _ in range(6):
        time.sleep(0.2)
        assert 0 < kv.renew(lease).expires_in_s <= 1
    until(lambda: not kv.status().ranks[lease.rank].leases)
    with pytest.raises(NotFound):
        kv.renew(lease)
    with pytest.raises(NotFound):
        kv.generate([1], 1, lease=lease)
    kv.release(lease)


def test_a_suspended_request_leaves_the_device_and_resumes_on_the_other_rank(kv):
    before = kv.status()
    stream = kv.stream(prompt(10, 100), request_id="chat", logprobs=1, **ENDLESS)
    next(stream)
    kv.suspend("chat")

    def suspended():
        status = kv.status()
        return (
            status.nodes[0].host.held
            and not any(rank.device.held or rank.device.in_flight for rank in status.ranks)
            and status
        )

    status = until(suspended)
    assert [(wait.request_id, wait.cause) for wait in status.waiting] == [("chat", "paused")]
    home = next(rank.rank for rank in status.ranks if rank.suspended)
    leases = sorted(fill_both_ranks(kv), key=lambda lease: lease.rank == home)
    kv.release(leases[0])
    kv.resume("chat")
    until(
        lambda: (
            kv.status().ranks[1 - home].counters["generated_tokens"]
            > status.ranks[1 - home].counters["generated_tokens"]
        )
    )
    assert (
        kv.status().ranks[1 - home].counters["recomputed_tokens"]
        == status.ranks[1 - home].counters["recomputed_tokens"]
    )
    kv.release(leases[1])
    unread = status.ranks[home].counters["generated_tokens"] - before.ranks[home].counters["generated_tokens"]
    while unread >= 0:  # up to the tokens of the other rank
        event = next(stream)
        assert (event.logprobs, event.top_logprobs) == logprobs(event.tokens, 1)
        unread -= len(event.tokens)
    stream.close()
    with pytest.raises(NotFound):
        kv.suspend("no such request")


def test_plain_generate_serves_any_grpc_client_and_carries_on_from_received_tokens(kv, stub):
    expected = answer(tokens := prompt(11, 40), 30)
    request = pb.GenerateRequest(prompt=pb.Prompt(token_ids=tokens), max_new_tokens=30, request_id="plain")
    events = list(stub.Generate(request))
    assert [token for event in events for token in event.token_ids] == expected
    assert events[-1].summary.finish_reason == pb.FINISH_REASON_LENGTH
    for received in (12, 30):
        request.MergeFrom(pb.GenerateRequest(resend=True))
        request.received[:] = expected[:received]
        assert [token for event in stub.Generate(request) for token in event.token_ids] == expected[received:]


def test_an_id_in_use_is_refused_and_cancelling_plain_generate_frees_it(kv, stub):
    call = stub.Generate(pb.GenerateRequest(prompt=pb.Prompt(token_ids=[1]), request_id="mine", **ENDLESS))
    next(call)
    with pytest.raises(InvalidRequest, match="has this id"):
        kv.generate([1], 1, request_id="mine")
    call.cancel()


def test_health_and_reflection_are_served(served):
    with grpc.insecure_channel(served.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        until(lambda: check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING)
        assert "kvtide.v1.Coordinator" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_status_as_json_has_every_tier_and_the_budget_with_its_terms(kv, served):
    status = json.loads(kvtide("status", served.address, "--json").stdout)
    assert [
        sum(rank["device"][state] for state in ("free", "cached", "held", "in_flight")) for rank in status["ranks"]
    ] == [POOL * TOKEN_BYTES] * 2
    (node,) = status["nodes"]
    assert (node["host"]["total"], node["disk"]["total"]) == (4 << 20, 0)
    assert node["host_budget"]["bytes"] == node["host_budget"]["terms"][node["host_budget"]["bound_by"]] == 4 << 20
    assert "bound by host_size" in served.log


def test_the_deadline_of_admit_does_not_shorten_its_lease(client_of):
    lease = client_of("ann").admit([1], 1, ttl=300, timeout=60)
    client_of("ann").release(lease)
    assert lease.expires_in_s > 60
