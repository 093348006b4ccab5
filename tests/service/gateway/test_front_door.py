"""Who may call the gateway, and its limits on what they send."""

import logging
import socket
from contextlib import suppress
from secrets import token_hex
from urllib.parse import urlsplit

import openai
import pytest
from aiohttp import web

from gateways import Front, gateway
from kvtide.errors import InputError
from kvtide_service import AsyncClient, Client
from kvtide_service.gateway import bodies, server
from kvtide_service.settings.config import Settings
from kvtide_service.settings.gateway import GatewaySettings
from serving import free_port, until


def connect(front):
    return socket.create_connection(("127.0.0.1", urlsplit(front.url).port), timeout=30)


def head(secrets, *headers):
    lines = "POST /v1/completions HTTP/1.1", "Host: here", f"Authorization: Bearer {secrets.tokens['ann']}", *headers
    return "\r\n".join([*lines, "", ""]).encode()


def status(front, data):
    with connect(front) as sock:
        sock.sendall(data)
        return int(sock.recv(1024).split()[1])


def test_serve_starts_a_gateway_with_its_own_tls_and_again_if_that_dies(served, secrets):
    front = Front.in_log(lambda: served.log, secrets.ca)
    assert front.url.startswith("https://") and front.healthy()
    assert [model.id for model in front.openai(secrets.tokens["bob"]).models.list()] == ["free"]
    (child,) = [one for one in served.descendants() if "--multiprocessing-fork" in one.cmdline()]
    child.kill()
    until(lambda: "the gateway has exited" in served.log)
    assert [model.id for model in front.openai(secrets.tokens["bob"]).models.list()] == ["free"]


def test_a_key_is_a_tenants_token_and_the_gateways_environment_lends_none(served, secrets, start, monkeypatch):
    monkeypatch.setenv("KVTIDE_TOKEN", secrets.tokens["operator"])
    front = start()
    for header in "", "Bearer", "Bearer wrong", "Bearer two words", f"Basic {secrets.tokens['ann']}":
        for method, path in ("POST", "/v1/completions"), ("GET", "/v1/models"):
            response = front.http.request(method, path, json={"prompt": [1]}, headers={"Authorization": header})
            assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert front.healthy() and not any(engine.calls for engine in served.engines)


def test_a_key_that_is_removed_loses_its_open_stream_and_another_key_of_its_tenant_does_not(
    served, secrets, front, monkeypatch
):
    leases, admit = [], AsyncClient.admit

    async def noted(kv, *arguments, **options):
        leases.append(await admit(kv, *arguments, **options))
        return leases[-1]

    def ask(key, **options):
        create = front.openai(key).completions.create
        return create(model="free", prompt=[1, 2, 3], max_tokens=100, **options)

    def is_known(key):
        with suppress(openai.AuthenticationError):
            return ask(key)
        return False

    before, ann, key = secrets.file.read_text(), secrets.tokens["ann"], token_hex(16)
    monkeypatch.setattr(AsyncClient, "admit", noted)
    slowly = {"stream": True, "extra_body": {"pause_ms": 60_000}}
    try:
        secrets.file.write_text(before.replace(ann, f"[{ann}, {key}]"))
        until(lambda: is_known(key))
        removed, kept = ask(key, **slowly), ask(ann, **slowly)
    finally:
        secrets.file.write_text(before)
    with removed, kept:
        with pytest.raises(openai.APIError, match="API key has been removed"):
            list(removed)
        assert not is_known(key)
        until(lambda: sum(engine.open for engine in served.engines) == 1)
    with Client(served.address, **secrets.access("ann")) as kv:
        kv.release(leases[-2])  # the gateway has no key left for it, so it would last for its term


def test_the_engines_key_is_reloaded_and_a_broken_file_is_counted(served, secrets, start, tmp_path):
    def key_sent():
        answer = front.openai(secrets.tokens["ann"]).completions.create(model="free", prompt=[1], max_tokens=1)
        calls = (call for engine in served.engines for call in engine.calls)
        return next(headers["Authorization"] for headers, body in calls if body["request_id"] == answer.id)

    (file := tmp_path / "key").write_text("first")
    front = start(engine_key_file=file)
    assert key_sent() == "Bearer first"
    file.write_text("")
    until(lambda: "kvtide_gateway_file_faults 1.0" in front.http.get("/metrics").text)
    assert key_sent() == "Bearer first"
    file.write_text("second\n")
    until(lambda: key_sent() == "Bearer second")


def test_beyond_loopback_it_needs_tls_and_a_service_with_tokens():
    with pytest.raises(InputError, match="--tls-cert"):
        GatewaySettings(listen="0.0.0.0:8080")
    with pytest.raises(InputError, match="--tokens-file"):
        Settings.load({"engine": "none", "gateway_listen": "0.0.0.0:8080", "allow_plaintext": True})
    with pytest.raises(InputError, match="--listen cannot be '8080'"):
        GatewaySettings(listen="8080")


def test_without_a_service_it_is_alive_but_not_healthy_and_trusts_no_key(secrets):
    with gateway(f"127.0.0.1:{free_port()}") as front:
        assert [front.http.get(path).status_code for path in ("/livez", "/health")] == [200, 503]
        with pytest.raises(openai.InternalServerError, match="is not ready") as refusal:
            front.openai(secrets.tokens["ann"]).completions.create(model="free", prompt=[1])
        assert refusal.value.response.headers["Retry-After"] == "1"
        front.process.terminate()
        assert front.process.wait(30) == 0 and "Traceback" not in front.read_log()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[]", "a JSON object"),
        (b'{"prompt": [1], "x": ' + b"[" * 500 + b"]" * 500 + b"}", "nested too deeply"),
        (b'{"model": 3}', "model must be"),
        (b'{"cache_salt": ["a"]}', "cache_salt must be"),
        (b'{"kv_hints": {"actions": [3]}}', "kv_hints must be"),
        (b'{"prompt": [99999999]}', "outside the vocabulary"),
    ],
)
def test_a_malformed_body_is_a_400_that_names_the_cause(front, secrets, body, cause):
    response = front.http.post("/v1/completions", content=body, headers=dict(secrets.header("ann")))
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_bodies_and_headers_have_limits_of_size_and_time(secrets, start, monkeypatch):
    monkeypatch.setattr(server, "IDLE_S", 0.5)
    front = start()
    assert status(front, head(secrets, f"Content-Length: {bodies.MAX_BODY_BYTES + 1}")) == 413
    assert status(front, head(secrets, "Content-Length: 2", "Content-Encoding: gzip") + b"{}") == 415
    assert status(front, head(secrets, "X: " + "x" * server.MAX_LINE_BYTES + "x")) == 400
    assert status(front, head(secrets, *["X: x"] * server.MAX_HEADERS)) == 400
    chunked = head(secrets, "Transfer-Encoding: chunked") + b"65\r\n" + b" " * 101 + b"\r\n"
    for name, limit, expected in ("MAX_BODY_BYTES", 100, 413), ("MAX_OPEN_BYTES", 100, 429), ("BODY_S", 0.05, 408):
        with monkeypatch.context() as patch:
            patch.setattr(bodies, name, limit)
            assert status(front, chunked) == expected
    with connect(front) as sock:
        sock.sendall(b"POST /v1/completions HTTP/1.1\r\nHost")
        assert sock.recv(1) == b""


def test_a_client_that_does_not_read_loses_its_connection_and_its_room(served, secrets, start, monkeypatch):
    async def floods(request):
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        while True:
            await response.write(b"data: {}\n\n" * 10_000)

    for engine in served.engines:
        engine.answer = floods
    monkeypatch.setattr(server, "STALLED_READER_S", 0.3)
    front, body = start(), b'{"prompt": [1], "stream": true}'
    until(front.healthy)  # or the connection could be older than the limit
    with connect(front) as sock:
        sock.sendall(head(secrets, f"Content-Length: {len(body)}") + body)
        until(lambda: front.metric("requests_total", status="499") == 1)


def test_a_log_line_has_the_responses_id_and_nothing_that_the_client_wrote(secrets, start, caplog):
    caplog.set_level(logging.INFO, "kvtide_service")
    create = start(log_requests=True).openai(secrets.tokens["ann"]).completions.create
    answer = create(model="free", prompt="tide", extra_body={"cache_salt": "pepper"})
    (facts,) = until(lambda: [record.fields for record in caplog.records if record.message == "request ended"])
    assert facts | {"elapsed_s": 0} == {"request_id": answer.id, "tenant": "ann", "status": 200, "elapsed_s": 0}


def test_metrics_can_have_a_port_of_their_own(start):
    front, probes = start(metrics_listen=f"127.0.0.1:{(port := free_port())}"), Front(f"http://127.0.0.1:{port}")
    with probes.http:
        until(probes.healthy)
        assert probes.metric("open_requests") == 0
        assert front.http.get("/metrics").status_code == probes.http.get("/v1/models").status_code == 404
