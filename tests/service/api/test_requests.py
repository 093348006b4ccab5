"""Listing, explaining and cancelling hosted requests and leases."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import grpc
import pytest
from typer.testing import CliRunner

import kvtide_service
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_proto.v1.coordinator_pb2_grpc import CoordinatorStub
from kvtide_service import AsyncClient, Cancelled, InvalidRequest, NotFound
from kvtide_service.cli import app
from kvtide_service.commands import requests as commands
from kvtide_service.commands.status import status
from serving import prompt, until

HOSTILE = "id\n\x1b[2J[bold]" + "x" * 200


@pytest.fixture
def endless(client_of):
    with ExitStack() as stack:

        def start(tenant, request_id):
            stream = client_of(tenant).stream([1], 10**7, shift_keep=0, request_id=request_id)
            next(stack.enter_context(closing(stream)))
            return stream

        yield start


def listed(client, **filters):
    return [(one.tenant, one.request_id, one.state) for one in client.list_requests(**filters).requests]


def test_the_commands_find_a_runaway_request_and_end_it(secured, command, endless):
    stream = endless("ann", "runaway")
    (shown,) = json.loads(command("requests", "--json").stdout)
    assert (shown["request_id"], shown["tenant"], shown["state"]) == ("runaway", "ann", "running")
    assert shown["model"] == secured.client.describe().served_name and shown["generated_tokens"] > 0
    assert command("cancel", "--reason", "it loops", "runaway").stdout == "1 cancelled\n"
    with pytest.raises(Cancelled, match="by the operator: it loops"):
        list(stream)
    secured.wait_idle()
    (ended,) = secured.client.explain("runaway").requests
    assert (ended.state, ended.outcome, ended.prompt_tokens, listed(secured.client)) == ("ended", "aborted", 1, [])


def test_an_id_that_two_tenants_use_needs_the_tenant(secured, client_of, endless):
    anns, bobs = endless("ann", "same"), endless("bob", "same")
    assert listed(client_of("bob")) == listed(secured.client, tenant="bob") == [("bob", "same", "running")]
    with pytest.raises(InvalidRequest, match="ann, bob"):
        secured.client.cancel("same")
    with pytest.raises(NotFound, match="no tenant is called 'anne'"):
        secured.client.cancel_all("anne")
    secured.client.cancel("same", tenant="ann")
    with pytest.raises(Cancelled):
        list(anns)
    assert listed(secured.client) == [("bob", "same", "running")]
    assert [(one.tenant, one.state) for one in secured.client.explain("same").requests] == [
        ("bob", "running"),
        ("ann", "ended"),
    ]
    client_of("bob").cancel("same")
    with pytest.raises(Cancelled, match="by its tenant"):
        list(bobs)


def test_all_of_a_tenants_requests_end_in_whatever_state_and_no_others(secured, client_of, endless):
    ann, streams = client_of("ann"), [endless("ann", "paused")]
    ann.suspend("paused")
    until(lambda: listed(ann, state="paused"))
    leases = [client.admit([1], 4095, ttl=120) for client in (ann, client_of("bob"))]
    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(ann.generate_n, [1], 2, 5, request_id="two"), threads.submit(ann.admit, [1], 9)]
        until(lambda: len(listed(ann)) == 5)
        assert sorted(state for *_, state in listed(ann)) == ["leased", "paused", "waiting", "waiting", "waiting"]
        oldest = secured.client.list_requests(limit=1)
        assert (oldest.total, [one.request_id for one in oldest.requests]) == (6, ["paused"])
        assert listed(ann, min_age_s=3600) == listed(ann, model="another") == []
        assert [one.request_id for one in ann.explain("two").requests] == ["two/0", "two/1"]
        assert secured.client.cancel_all("ann").cancelled == 5
        for call in (*(future.result for future in waiting), lambda: list(streams[0]), lambda: ann.renew(leases[0])):
            with pytest.raises(Cancelled, match="by the operator"):
                call()
    assert listed(secured.client) == [("bob", leases[1].request_id, "leased")]
    client_of("bob").release(leases[1])


def test_a_client_that_has_missed_the_cancel_cannot_undo_it(secured, client_of, channel, secrets, endless):
    endless("ann", "missed")
    ann = client_of("ann")
    lease = ann.admit([1], 9, request_id="missed-")
    assert [secured.client.cancel(name).cancelled for name in ("missed", "missed-")] == [1, 1]
    resent = pb.GenerateRequest(prompt=pb.Prompt(token_ids=[1]), max_new_tokens=1, request_id="missed", resend=True)

    def resend():
        return list(CoordinatorStub(channel).Generate(resent, metadata=secrets.header("ann")))

    with pytest.raises(grpc.RpcError, match="ABORTED"):
        resend()
    with pytest.raises(Cancelled):
        ann.generate([1], 1, lease=lease)
    with pytest.raises(Cancelled):
        ann.admit([1], 9, request_id=lease.request_id)
    assert ann.generate([1], 1, request_id="missed").tokens and resend()  # a new request may have the id


def test_a_request_is_explained_while_it_waits_and_after_its_end_as_the_log_has_it(secured, client_of, capsys):
    ann, tokens = client_of("ann"), prompt(7200, 100)
    leases = [secured.client.admit([1], 4095, ttl=120) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        first = threads.submit(ann.generate, tokens, 5, request_id=HOSTILE)
        until(lambda: [one for one in ann.list_requests().requests if one.waits_s.get("device")])
        (own,), (operators,) = (client.explain(HOSTILE).requests for client in (ann, secured.client))
        commands.requests(secured.client)
        for lease in leases:
            secured.client.release(lease)
        first = first.result()
    assert (own.state, own.waits_for, own.explanation, own.HasField("started_s")) == ("waiting", "device", "", False)
    assert operators.explanation

    second = ann.generate(tokens, 5, request_id=HOSTILE)
    hit, cold = ann.explain(HOSTILE).requests
    assert (cold.outcome, cold.prompt_tokens, cold.generated_tokens, cold.rank) == ("ok", 100, 5, first.rank)
    assert sum(cold.waits_s.values()) == pytest.approx(first.queued_s, abs=1e-3) == cold.started_s
    assert 0 < cold.waits_s["device"] <= cold.started_s <= cold.first_token_s <= cold.elapsed_s
    assert (cold.cached_tokens, cold.missed_tokens) == (0, {"never_seen": 100})
    assert (hit.hit_tokens["device"], hit.missed_tokens) == (second.cached.device, {"never_seen": 4})

    commands.explain(ann, HOSTILE)
    shown = capsys.readouterr().out
    assert "waiting (device)" in shown and "s for room in the pool (device)" in shown
    assert "96 tokens from the device" in shown
    assert shown.count("[bold]" + "x" * 200) == 3 and "\x1b" not in shown
    commands.explain(ann, HOSTILE, as_json=True)
    explained = json.loads(capsys.readouterr().out)[0]
    logged = json.loads([line for line in secured.log.splitlines() if json.dumps(HOSTILE) in line][-1])
    assert {name: value for name, value in explained.items() if value and name != "state"}.items() <= logged.items()


def test_a_refusal_and_the_ends_of_leases_are_explained(client_of):
    ann = client_of("ann")
    with pytest.raises(InvalidRequest):
        ann.generate([1], 10**6, request_id="ends")
    with pytest.raises(InvalidRequest):
        ann.admit([1], 10**6, request_id="ends")
    ann.generate([1], 1, lease=ann.admit([1], 1, request_id="ends"))
    ann.admit([1], 1, ttl=0.01, request_id="ends")
    until(lambda: not listed(ann))
    records = ann.explain("ends").requests
    assert [(one.kind, one.outcome) for one in reversed(records)] == [
        *(("request", "invalid_argument"), ("lease", "invalid_argument")),
        *(("lease", "released"), ("lease", "expired")),
    ]
    assert "do not fit" in records[-1].cause


def test_the_async_client_lists_explains_and_cancels(secured, secrets):
    async def main():
        async with AsyncClient(secured.address, **secrets.access("ann")) as ann:
            await anext(stream := ann.stream([1], 10**7, shift_keep=0, request_id="async"))
            assert (await ann.list_requests()).total == (await ann.explain("async")).total == 1
            assert (await ann.cancel_all("ann")).cancelled == 1
            with pytest.raises(Cancelled):
                [event async for event in stream]
            with pytest.raises(NotFound):
                await ann.cancel("async")

    asyncio.run(main())


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("list_requests", {"state": "stuck"}, "one of waiting"),
        ("list_requests", {"limit": 10**6}, "limit"),
        ("list_requests", {"limit": -1}, "cannot make"),
        ("list_requests", {"min_age_s": float("nan")}, "min_age_s"),
        ("explain", {"request_id": "x" * 300}, "request_id"),
        ("cancel", {"request_id": "", "tenant": "ann"}, "request_id is empty"),
        ("cancel", {"request_id": "x", "reason": "x" * 300}, "reason"),
        ("cancel_all", {"tenant": ""}, "Name the tenant"),
    ],
)
def test_bad_input_is_refused_with_its_cause(secured, method, arguments, cause):
    with pytest.raises(InvalidRequest, match=cause):
        getattr(secured.client, method)(**arguments)


def test_the_command_and_the_service_give_their_versions(secured, capsys):
    assert CliRunner().invoke(app, ["--version"]).stdout == f"kvtide {kvtide_service.__version__}\n"
    status(secured.client)
    assert f"kvtide {kvtide_service.__version__}" in capsys.readouterr().out
