"""A request through the gateway, as the operator sees and ends it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import openai
import pytest
from aiohttp import web

from collector import new_trace
from kvtide_service import AsyncClient
from kvtide_service.client.errors import closed
from kvtide_service.gateway import routing
from serving import until

FILLS_A_POOL = {"max_tokens": 1000, "pause_ms": 60_000, "stream": True}


def calls(served):
    return [call for engine in served.engines for call in engine.calls]


@pytest.mark.parametrize("learns_by", ["WatchCancels", "Renew"])
def test_a_cancel_closes_the_engines_stream_and_tells_the_client_why(served, ask, monkeypatch, learns_by):
    monkeypatch.setattr(routing, "RENEWALS_PER_TERM", 100 if learns_by == "Renew" else 0.01)
    if learns_by == "Renew":
        monkeypatch.setattr(AsyncClient, "watch_cancels", Mock(side_effect=closed()))
    stream = ask(**FILLS_A_POOL)
    request_id = next(stream).id
    (lease,) = served.client.list_requests().requests
    assert (lease.request_id, lease.tenant, lease.model, lease.state) == (request_id, "ann", "free", "leased")
    assert served.client.cancel(request_id, reason="it loops").engine_leases == 1
    with pytest.raises(openai.APIError, match="cancelled by the operator: it loops"):
        list(stream)
    until(lambda: not any(engine.open for engine in served.engines))


def test_a_request_that_has_moved_to_another_engine_can_be_cancelled(served, ask):
    async def fails_once(request):
        if len(calls(served)) > 1:
            await asyncio.Future()
        return web.Response(status=500)

    for engine in served.engines:
        engine.answer = fails_once
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(ask)
        until(lambda: all(engine.calls for engine in served.engines))
        served.client.cancel(calls(served)[0][1]["rid"])
        assert answer.exception().status_code == 410


def test_openais_client_does_not_send_a_cancelled_request_again_whether_it_ran_or_waited(served, front, secrets):
    async def never(request):
        await asyncio.Future()

    for engine in served.engines:
        engine.answer = never
    create = front.openai(secrets.tokens["ann"]).with_options(max_retries=3).completions.create
    with ThreadPoolExecutor() as threads:
        answers = []
        for token in range(3):  # two fill the pools, and the last waits
            answers.append(threads.submit(create, model="free", prompt=[token], max_tokens=1000))
            until(
                lambda: len(calls(served)) + len(served.client.status().waiting) * (len(answers) == 3) == len(answers)
            )
        assert served.client.cancel_all("ann").cancelled == 3
        for answer in answers:
            with pytest.raises(openai.APIStatusError, match="cancelled by the operator") as caught:
                answer.result()
            assert (caught.value.status_code, caught.value.code) == (410, "request_cancelled")
    assert len(calls(served)) == 2 and front.metric("requests_total", status="410") == 3


@pytest.mark.parametrize(("given", "queued"), [(None, 0), (-3, 3), (10**9, -100)])
def test_vllms_priority_reaches_the_queue_and_the_engine(served, ask, given, queued):
    answer = ask(priority=given)
    assert served.client.explain(answer.id).requests[0].priority == queued and calls(served)[0][1]["priority"] == given


def test_sglangs_lora_path_and_priority_reach_admit(served, ask, monkeypatch):
    list_models, admit, admitted = AsyncClient.list_models, AsyncClient.admit, []

    async def as_sglang(client, **options):
        for model in (models := await list_models(client, **options)):
            model.engine = "sglang 0.5"
        return models

    async def noted(client, *arguments, **options):
        admitted.append((options["adapter"], options["priority"]))
        return await admit(client, *arguments, **options)

    monkeypatch.setattr(AsyncClient, "list_models", as_sglang)
    monkeypatch.setattr(AsyncClient, "admit", noted)
    served.engines[1].models.append({"id": "sql", "parent": "free"})
    for lora_path in "sql", ["sql"]:
        ask(lora_path=lora_path, priority=7)
    assert admitted == [("sql", 7)] * 2 and len(served.engines[1].calls) == 2


def test_a_priority_that_is_no_number_is_refused(served, ask):
    with pytest.raises(openai.BadRequestError, match="priority"):
        ask(priority="high")


def test_the_spans_of_the_gateway_the_lease_and_the_engine_are_in_the_clients_trace(
    served, start, secrets, collector, monkeypatch
):
    def ask(trace):
        create = start().openai(secrets.tokens["ann"]).completions.create
        answer = create(model="free", prompt=[1], extra_headers=trace.headers)
        return answer.id, calls(served)[-1][0]["traceparent"]

    passed_on, joined = new_trace(), new_trace()
    assert ask(passed_on)[1] == passed_on.headers["traceparent"]  # this gateway exports no spans
    for name, value in collector.variables.items():
        monkeypatch.setenv(name, value)
    request_id, to_engine = ask(joined)
    spans = collector.wait_for(joined.id, "POST /v1/completions", "kvtide.lease")
    gateway, lease = spans["POST /v1/completions"], spans["kvtide.lease"]
    assert (gateway.service, gateway.parent, lease.parent) == ("kvtide-gateway", joined.span_id, gateway.id)
    assert to_engine.startswith(f"00-{joined.id}-{gateway.id}-")
    assert gateway.attributes["kvtide.request_id"] == lease.attributes["kvtide.request_id"] == request_id
    assert collector.wait_for(passed_on.id, "kvtide.lease")["kvtide.lease"].parent == passed_on.span_id
