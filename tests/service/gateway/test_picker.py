"""`kvtide picker` behind real Envoy, with the config in deploy/."""

import asyncio
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import grpc
import httpx2
import openai
import pytest
import yaml
from aiohttp import web
from grpc_health.v1 import health_pb2, health_pb2_grpc

from connectors.service import ROOT
from gateways import Front
from kvtide_service import Client
from kvtide_service.gateway.picker.server import serve_picker
from kvtide_service.settings.gateway import PickerSettings
from serving import KVTIDE, free_port, until

pytestmark = pytest.mark.deploy

ENVOY = ROOT / ".tools/envoy/envoy/_bin/envoy"
DESTINATION = "x-gateway-destination-endpoint"
FILLS_A_POOL = list(range(1000))

# As a data plane may: name the endpoints that are allowed, and read the choice from the metadata.
DATA_PLANE = """
function envoy_on_request(request)
  local subset = request:headers():get("x-subset")
  if subset then
    local metadata = request:streamInfo():dynamicMetadata()
    metadata:set("envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset", {subset})
  end
end
function envoy_on_response(response)
  local chosen = response:streamInfo():dynamicMetadata():get("envoy.lb")
  if chosen then response:headers():add("x-chosen", chosen["x-gateway-destination-endpoint"]) end
end
"""


def envoy_config(port, picker_port):
    """The second listener has ext_proc in a mode that the picker does not take."""
    text = (ROOT / "deploy/envoy.yaml").read_text().replace("9002", "PICKER").replace("8080", "LISTENER")
    good, bad = (
        yaml.safe_load(one.replace("PICKER", str(picker_port)).replace("LISTENER", str(at)))["static_resources"]
        for one, at in ((text, port), (text.replace("response_body_mode: FULL_DUPLEX_STREAMED", ""), port + 1))
    )
    lua = {"@type": "type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua"}
    filters = good["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"]
    filters.insert(0, {"name": "lua", "typed_config": lua | {"default_source_code": {"inline_string": DATA_PLANE}}})
    good["listeners"] += bad["listeners"]
    return yaml.dump({"static_resources": good})


@pytest.fixture(scope="module")
def envoy(site, secrets, tmp_path_factory):
    port = free_port(4)
    (key := tmp_path_factory.mktemp("picker") / "key").write_text("engine-key\n")
    picker = *KVTIDE, "picker", site.address, "--tls-ca", secrets.ca, "--engine-key-file", key
    picker += "--listen", f"127.0.0.1:{port + 2}", "--metrics-listen", f"127.0.0.1:{port + 3}"
    proxy = ENVOY, "--config-yaml", envoy_config(port, port + 2), "--concurrency", "1", "--disable-hot-restart"
    with ExitStack() as stack:
        for command in picker, (*proxy, "--log-level", "warn"):
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        front, front.misconfigured, front.probes = (Front(f"http://127.0.0.1:{port + offset}") for offset in (0, 1, 3))
        for one in front, front.misconfigured, front.probes:
            stack.enter_context(one.http)
        front.picker = f"127.0.0.1:{port + 2}"

        def answers():
            with suppress(httpx2.TransportError):
                return front.http.get("/v1/models").status_code == 401

        until(answers, 120)
        yield front


@pytest.fixture
def front(envoy, served):
    return envoy


def leases(served):
    return sum(rank.leases for rank in served.client.status().ranks)


def calls(served):
    return [call for engine in served.engines for call in engine.calls]


def test_a_request_goes_to_its_leases_engine_with_the_tenants_salt_and_none_of_its_own_headers(served, front, secrets):
    client, own = front.openai(secrets.tokens["ann"]), {"X-Data-Parallel-Rank": "7", "X-Other": "1"}
    own[DESTINATION] = front.probes.url.removeprefix("http://")
    prompt = "tide" * 40_000  # so that Envoy and the picker both send it in several messages
    raw = client.completions.with_raw_response.create(
        model="free", prompt=prompt, extra_headers=own, extra_body={"cache_salt": "mine"}
    )
    (engine,) = (engine for engine in served.engines if engine.calls)
    ((headers, body),) = engine.calls
    assert raw.parse().id == raw.headers["x-request-id"] == f"cmpl-{headers['X-Request-Id']}"
    assert f"http://{raw.headers['x-chosen']}" == f"http://{headers[DESTINATION]}" == engine.address
    assert (headers["Authorization"], headers.getall("X-Data-Parallel-Rank")) == ("Bearer engine-key", ["0"])
    assert "X-Other" not in headers and body["prompt"] == prompt
    with Client(served.address, **secrets.access("ann")) as kv:
        kv.release(lease := kv.admit([1], 1, salt="mine"))
    assert body["cache_salt"] == lease.cache_salt != "mine"
    assert [model.id for model in client.models.list()] == ["free"]
    until(lambda: front.probes.metric("requests_total", status="200") == 1)


def test_a_request_is_held_until_a_stream_ends_or_its_client_hangs_up(served, ask):
    may_end = threading.Event()

    async def stream(request):
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        await response.write(b'data: {"choices": [{"text": "a"}]}\n\n')
        while not may_end.is_set():
            await asyncio.sleep(0.01)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    for engine in served.engines:
        engine.answer = stream
    first, second = (ask(prompt=[token, *FILLS_A_POOL], stream=True) for token in (1, 2))
    assert next(first).choices[0].text == next(second).choices[0].text == "a"
    assert [len(engine.calls) for engine in served.engines] == [1, 1]

    with ThreadPoolExecutor() as threads:
        held = threads.submit(ask, prompt=[3, *FILLS_A_POOL], stream=True)
        until(lambda: served.client.status().waiting)
        assert (len(calls(served)), leases(served)) == (2, 2)
        first.close()
        third = held.result()
    assert (len(calls(served)), leases(served)) == (3, 2)

    with pytest.raises(httpx2.ReadTimeout):  # it gives up while it is held
        body, key = {"prompt": [5, *FILLS_A_POOL]}, first.response.request.headers["Authorization"]
        httpx2.post(str(first.response.url), json=body, headers={"Authorization": key}, timeout=1, trust_env=False)
    until(lambda: not served.client.status().waiting)

    may_end.set()
    assert (len(list(second)), len(list(third)), len(calls(served))) == (0, 1, 3)
    until(lambda: not leases(served), 5)


def test_a_cancel_ends_the_engines_request_before_or_within_its_answer(served, ask):
    async def never_or_a_stream(request):
        if (await request.json())["stream"]:
            await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
            await response.write(b'data: {"choices": [{"text": "a"}]}\n\n')
        await asyncio.Future()

    for engine in served.engines:
        engine.answer = never_or_a_stream
    next(stream := ask(stream=True))
    with ThreadPoolExecutor() as threads:
        whole = threads.submit(ask)
        until(lambda: len(calls(served)) == 2)
        assert served.client.cancel_all("ann", reason="it loops").engine_leases == 2
        with pytest.raises(openai.APIStatusError, match="it loops") as caught:
            whole.result()
    assert caught.value.status_code == 410
    until(lambda: not any(engine.open for engine in served.engines))  # though the stream's client has not read on
    with pytest.raises(openai.APIError, match="it loops"):
        list(stream)


def test_requests_that_an_exiting_engine_never_answers_get_a_status_that_clients_retry(add, ask):
    async def exits(request):
        if (await request.json())["stream"]:
            await web.StreamResponse(headers={"Content-Type": "text/event-stream"}).prepare(request)
        await asyncio.Future()

    (engine := add(name="second")).answer = exits
    with ThreadPoolExecutor() as threads:
        answers = []
        for stream in False, True:  # one at a time, since the queue holds only one
            answers.append(threads.submit(ask, model="second", stream=stream))
            until(lambda: len(engine.calls) == len(answers))
        engine.connector.close()
        assert [answer.exception().status_code for answer in answers] == [503, 503]
    until(lambda: not engine.open)


def test_a_model_whose_only_engine_has_just_been_replaced_is_served(add, ask):
    add(name="replaced").stop()
    with pytest.raises(openai.APIStatusError):
        ask(model="replaced")
    add(name="replaced")
    assert ask(model="replaced").choices


def test_an_engine_whose_address_has_a_host_name_gets_an_error_that_says_so(add, ask):
    add(name="named", host="localhost")
    with pytest.raises(openai.InternalServerError, match="http://IP:PORT"):
        ask(model="named")


def test_the_data_planes_subset_is_kept_to(served, front, ask):
    without_lease = front.probes.metric("requests_without_lease_total")
    for engine in served.engines * 2:
        before = len(engine.calls)
        ask(headers={"x-subset": engine.address.removeprefix("http://")})
        assert len(engine.calls) == before + 1
    assert front.probes.metric("requests_without_lease_total") == without_lease
    with pytest.raises(openai.InternalServerError, match="data plane allows") as caught:
        ask(headers={"x-subset": front.picker})
    assert (caught.value.status_code, caught.value.response.headers["Retry-After"]) == (503, "1")


def test_what_the_gateway_refuses_reaches_no_engine(served, front, ask, secrets):
    key = {"Authorization": f"Bearer {secrets.tokens['ann']}"}
    with pytest.raises(openai.BadRequestError, match="kv_transfer_params"):
        ask(kv_transfer_params={"remote_host": "elsewhere"})
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        ask(model="other")
    assert front.http.post("/v1/completions", json={"prompt": [1]}).status_code == 401
    assert front.http.post("/collective_rpc", json={}, headers=key).status_code == 404
    for content in b"", b"{":
        assert "not valid JSON" in front.http.post("/v1/completions", content=content, headers=key).text
    assert "FULL_DUPLEX_STREAMED" in front.misconfigured.http.post("/v1/completions", json={}, headers=key).text
    assert not calls(served)
    with grpc.insecure_channel(front.picker) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


def test_a_picker_without_a_service_is_alive_and_not_ready():
    async def statuses():
        settings = PickerSettings(f"127.0.0.1:{port + 1}", f"127.0.0.1:{port}")
        serving = asyncio.create_task(serve_picker(settings))
        async with grpc.aio.insecure_channel(settings.listen) as channel:
            check = partial(health_pb2_grpc.HealthStub(channel).Check, wait_for_ready=True)
            answers = [await check(health_pb2.HealthCheckRequest(service=name)) for name in ("liveness", "readiness")]
        serving.cancel()
        await asyncio.wait([serving])
        return [answer.ServingStatus.Name(answer.status) for answer in answers]

    port = free_port(2)
    assert asyncio.run(statuses()) == ["SERVING", "NOT_SERVING"]
