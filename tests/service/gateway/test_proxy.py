"""What the gateway sends to an engine, and what it does when that one fails."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from aiohttp import web
from benchmarks.free_server import CONTEXT
from grpc import StatusCode

from kvtide.core.protocol.connector import Load
from kvtide_service import Client
from kvtide_service.client.errors import error_for
from kvtide_service.gateway import callers, engines, routing
from kvtide_service.gateway.demand import REFUSED_FIELDS
from serving import until

FILLS_A_POOL = {"max_tokens": 1000, "pause_ms": 60_000, "stream": True}


def calls(served):
    return [call for engine in served.engines for call in engine.calls]


def leases(served):
    return sum(rank.leases for rank in served.client.status().ranks)


def test_the_engine_gets_the_whole_body_with_the_gateways_salt_id_and_rank(served, secrets, ask):
    forged = {"X-Request-Id": "mine", "X-data-parallel-rank": "7", "x-override-bootstrap-host": "elsewhere"}
    body = {"top_k": 3, "structured_outputs": {"regex": "é+"}, "rid": "mine", "request_id": "mine"}
    answer = ask(headers=forged | {"X-Session-ID": "s", "traceparent": "00-1"}, **body)
    ((headers, sent),) = calls(served)
    with Client(served.address, **secrets.access("ann")) as ann:
        ann.release(lease := ann.admit([1], 1))
    ours = {"cache_salt": lease.cache_salt, "rid": answer.id, "request_id": answer.id}
    assert sent == {"model": "free", "prompt": [1, 2, 3], "stream": False} | body | ours
    assert answer.id == answer._request_id == f"cmpl-{headers['X-Request-Id']}"
    assert [headers[name] for name in ("X-data-parallel-rank", "X-Session-ID", "traceparent")] == ["0", "s", "00-1"]
    assert "Authorization" not in headers and "x-override-bootstrap-host" not in headers


def test_each_tenant_and_each_of_its_own_salts_has_a_salt_of_its_own(served, ask):
    def salt(tenant, own=None):
        answer = ask(tenant, cache_salt=own)
        return next(body["cache_salt"] for _, body in calls(served) if body["rid"] == answer.id)

    salts = [salt("ann"), salt("ann", "a"), salt("ann", "b"), salt("bob"), salt("bob", "a")]
    salts.append(salt("bob", salts[0]))
    assert len(set(salts)) == len(salts) and salt("ann", "a") == salts[1]


@pytest.mark.parametrize("field", ["messages", "input"])
def test_tenants_that_give_an_image_the_same_id_do_not_share_it(served, ask, field):
    tools = [{"function": {"name": "find", "parameters": {"uuid": "1"}}}]

    def sent_id(tenant, uuid):
        answer = ask(tenant, tools=tools, **{field: [{"content": ["text", {"image_url": None, "uuid": uuid}]}]})
        body = next(body for _, body in calls(served) if body["rid"] == answer.id)
        assert body["tools"] == tools
        return body[field][0]["content"][1]["uuid"]

    ids = [sent_id("ann", "1"), sent_id("ann", "2"), sent_id("bob", "1")]
    assert len({*ids, sent_id("bob", ids[0])}) == 4 and sent_id("ann", "1") == ids[0]


def test_fields_that_steer_kv_are_refused_by_name(served, ask):
    bodies = [(name, {name: 0}) for name in REFUSED_FIELDS]
    for name, body in [*bodies, ("kv_transfer_params", {"vllm_xargs": {"kv_transfer_params": "x"}})]:
        with pytest.raises(openai.BadRequestError, match=name) as refusal:
            ask(**body)
        assert refusal.value.param == name
    assert not calls(served)
    ask(kv_transfer_params=None)


def test_no_other_path_reaches_an_engine(served, secrets, front):
    key = {"Authorization": f"Bearer {secrets.tokens['operator']}"}
    for path in "/collective_rpc", "/v1/load_lora_adapter", "/v1/completions/%2e%2e/load_lora_adapter", "/v1/messages":
        response = front.http.post(path, json={}, headers=key)
        assert (response.status_code, response.json()["error"]["type"]) == (404, "invalid_request_error")
    assert not calls(served)


def test_the_model_field_chooses_the_engines_that_have_an_adapter(served, secrets, front, ask, monkeypatch):
    monkeypatch.setattr(engines, "LIST_S", 0)
    with pytest.raises(openai.NotFoundError, match="'sql' does not exist"):
        ask(model="sql")
    for name, engine in zip(("sql", "chat"), served.engines, strict=True):
        engine.models.append({"id": name, "parent": "free"})
    for name in "sql", "chat", "free:sql", "chat":
        ask(model=name)
    chosen = [[body["model"] for _, body in engine.calls] for engine in served.engines]
    assert chosen == [["sql", "free:sql"], ["chat", "chat"]] and front.metric("requests_without_lease_total") == 0
    models = front.openai(secrets.tokens["ann"]).models
    assert {(model.id, model.parent) for model in models.list()} == {("free", None), ("sql", "free"), ("chat", "free")}
    assert models.retrieve("sql").parent == "free"


def test_a_body_that_the_gateway_cannot_tokenize_is_left_to_the_engine(served, secrets, front, ask):
    ask(prompt="tide")
    assert front.metric("untokenized_requests_total") == 0
    ask(prompt=None, prompt_embeds="AAAA")
    front.openai(secrets.tokens["ann"]).responses.with_raw_response.create(
        model="free", input="tide", max_output_tokens=4
    )
    assert front.metric("untokenized_requests_total") == len(calls(served)) - 1 == 2


async def hangs_up(request):
    request.transport.abort()
    return web.Response()


async def answers_500(request):
    return web.json_response({"error": {"message": "the engine is dead"}}, status=500)


async def streams_an_error(request):
    event = 'data: {"error": {"message": "the engine is dead", "code": 500}}\n\n'
    return web.Response(text=event, content_type="text/event-stream")


async def hangs_up_after_its_headers(request):
    await web.StreamResponse(headers={"Content-Type": "text/event-stream"}).prepare(request)
    return await hangs_up(request)


@pytest.mark.parametrize("failure", [hangs_up, answers_500, streams_an_error, hangs_up_after_its_headers])
def test_a_request_that_has_had_no_byte_goes_to_another_engine(served, front, ask, failure):
    for broken in served.engines:  # whichever the coordinator prefers
        broken.answer = failure
        assert len(list(ask(stream=True, max_tokens=3))) == 3
        broken.answer = None
    assert front.metric("engine_failures_total") >= 1 and front.metric("requests_without_lease_total") == 0
    assert len({body["cache_salt"] for _, body in calls(served)}) == 1
    for engine in served.engines:
        engine.answer = failure
    with pytest.raises(openai.APIError, match=r"the engine is dead|no engine could be reached"):
        list(ask(stream=True))


def test_a_request_leaves_an_engine_that_has_stalled_unless_it_has_had_a_byte(served, front, ask, monkeypatch):
    async def hangs_once(request):
        for engine in served.engines:
            engine.answer = None
        await asyncio.Future()

    monkeypatch.setattr(routing, "RENEWALS_PER_TERM", 200)
    begun = ask(stream=True, max_tokens=12, pause_ms=100)
    monkeypatch.setattr(routing, "STALLED_S", 0.3)
    for engine in served.engines:
        engine.answer = hangs_once
        monkeypatch.setattr(engine, "load", Load.of([(1, 0, 1, 1, 0, 0)], 0, 0, steps=0, paused=False))
    answer = ask()
    assert [sum(body["rid"] == answer.id for _, body in engine.calls) for engine in served.engines] == [1, 1]
    assert len(list(begun)) == 12 and front.metric("engine_failures_total") == 1
    monkeypatch.undo()


def test_a_name_that_only_the_working_engine_lists_is_served(served, start, secrets):
    for broken, working in served.engines, served.engines[::-1]:
        broken.answer, broken.models[1:] = hangs_up, []
        working.answer, working.models[1:] = None, [{"id": "alias"}]
        assert start().openai(secrets.tokens["ann"]).completions.create(model="alias", prompt=[1]).choices


def test_an_engines_refusal_is_passed_on_and_not_tried_again(served, ask):
    async def refuses(request):
        return web.json_response({"error": {"message": "top_p is too high", "param": "top_p"}}, status=400)

    for engine in served.engines:
        engine.answer = refuses
    with pytest.raises(openai.BadRequestError, match="top_p is too high"):
        ask(stream=True)
    assert len(calls(served)) == 1


def test_an_engines_own_overload_has_retry_after(served, ask):
    async def is_full(request):
        return web.json_response({"error": {"message": "the queue is full"}}, status=429)

    for engine in served.engines:
        engine.answer = is_full
    with pytest.raises(openai.RateLimitError) as refusal:
        ask()
    assert refusal.value.response.headers["Retry-After"] == "1"


def test_a_stream_that_breaks_ends_in_an_error(served, front, ask):
    async def dies(request):
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        await response.write(b'data: {"choices": []}\n\n')
        while not read:
            await asyncio.sleep(0.01)
        return await hangs_up(request)

    read = []
    for engine in served.engines:
        engine.answer = dies
    with pytest.raises(openai.APIError, match="in the middle of its answer"):
        for chunk in ask(stream=True):
            read.append(chunk)
    assert len(calls(served)) == len(read) == front.metric("requests_total", status="502") == 1


def test_the_engines_key_is_the_gateways_own(served, secrets, start, ask, tmp_path):
    async def checks_key(request):
        return web.json_response({}, status=200 if request.headers.get("Authorization") == "Bearer sesame" else 401)

    for engine in served.engines:
        engine.answer = checks_key
    with pytest.raises(openai.InternalServerError, match="--engine-key-file"):
        ask()
    (key := tmp_path / "key").write_text("\ufeffsesame\r\n")
    start(engine_key_file=key).openai(secrets.tokens["ann"]).completions.create(model="free", prompt=[1])


def test_a_long_request_renews_its_lease_and_hanging_up_releases_it(served, ask, monkeypatch):
    renewals, renew = [], routing.AsyncClient.renew

    async def counted(kv, lease):
        renewals.append(await renew(kv, lease))
        return renewals[-1]

    monkeypatch.setattr(routing, "RENEWALS_PER_TERM", 500)
    monkeypatch.setattr(routing.AsyncClient, "renew", counted)
    with ask(**FILLS_A_POOL):
        until(lambda: len(renewals) >= 2)
        assert leases(served) == 1


def test_overload_is_a_429_and_a_waiting_request_is_listed_by_its_id_and_starts_when_there_is_room(served, ask):
    with ThreadPoolExecutor() as threads, ask(**FILLS_A_POOL), ask(**FILLS_A_POOL):
        asking = [threads.submit(ask, max_tokens=1000) for _ in range(4)]
        until(lambda: sum(one.done() for one in asking) + len(served.client.status().waiting) == len(asking))
        listed = {one.request_id for one in served.client.status().waiting}
        refusals = [one.exception() for one in asking if one.done()]
    assert {one.result().id for one in asking if not one.exception()} == listed != set()
    assert {(type(one), one.response.headers["Retry-After"]) for one in refusals} == {(openai.RateLimitError, "1")}


def test_a_wait_ends_at_the_clients_deadline_or_when_it_hangs_up(served, ask):
    with ask(**FILLS_A_POOL), ask(**FILLS_A_POOL):
        for header in "X-Stainless-Read-Timeout", "X-Stainless-Timeout":
            with pytest.raises(openai.InternalServerError, match=r"504"):
                ask(max_tokens=1000, headers={"X-Stainless-Read-Timeout": openai.omit} | {header: "0.1"})
            until(lambda: not served.client.status().waiting)
        with pytest.raises(openai.APITimeoutError):
            ask(max_tokens=1000, timeout=0.2, headers={"X-Stainless-Read-Timeout": "600"})
        until(lambda: not served.client.status().waiting)
    assert len(calls(served)) == 2


def test_a_stream_may_outlast_the_timeout_of_one_read(ask):
    chunks = ask(stream=True, max_tokens=25, pause_ms=50, headers={"X-Stainless-Read-Timeout": "1"})
    assert len(list(chunks)) == 25


def test_the_lease_has_the_requests_size_and_its_session(ask, monkeypatch):
    asked, admit = [], routing.AsyncClient.admit

    async def noted(kv, tokens, max_new_tokens, **options):
        asked.append((list(tokens), max_new_tokens, options["sequences"], options["session"], options["ends_session"]))
        return await admit(kv, tokens, max_new_tokens, **options)

    monkeypatch.setattr(routing.AsyncClient, "admit", noted)
    ask(prompt="tide", headers={"X-Session-ID": "s"})
    ask(prompt=[[1], [1, 0]], n=3, max_tokens=5, session_id="t", kv_hints={"actions": [{"action_type": "cpu.release"}]})
    assert asked == [([1], 16, 1, "s", False), ([1, 0], 5, 6, "t", True)]


def test_the_engine_judges_a_prompt_or_an_answer_that_may_not_fit_its_pool_or_the_context(served, ask):
    ask(max_tokens=None)
    ask(max_tokens=CONTEXT)
    ask(prompt=[1] * (CONTEXT + 1))
    assert len(calls(served)) == 3


def test_health_does_not_wait_for_an_engine_that_hangs(front, monkeypatch):
    until(front.healthy)
    monkeypatch.setattr(engines, "LIST_S", 0)
    monkeypatch.setattr(engines.Engines, "_list", lambda *_: asyncio.sleep(3600))
    assert front.healthy()


def test_while_the_service_is_down_no_request_waits_for_it_and_a_key_that_it_then_denies_is_refused(
    front, ask, monkeypatch
):
    async def list_models(kv, timeout):
        while not codes:
            await asyncio.sleep(0.01)
        raise error_for(codes.pop(), "no")

    def is_refused():
        try:
            ask()
        except openai.AuthenticationError:
            return True

    ask()
    codes = [StatusCode.DEADLINE_EXCEEDED]
    monkeypatch.setattr(callers, "RECHECK_S", 0)
    monkeypatch.setattr(callers.AsyncClient, "list_models", list_models)
    assert ask() and ask() and front.healthy()
    assert front.metric("requests_without_lease_total", reason="service_down") == 2
    codes += [StatusCode.UNAUTHENTICATED] * 2
    until(is_refused)
