"""Gateways in front of two engines that compute nothing, as each of the processes is killed under load."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx2
import openai
import pytest

from connectors.service import ROOT, serve_engines, socket_name
from gateways import gateway
from serving import Secrets, alive, free_port, until

pytestmark = pytest.mark.recovery

STREAMS, CHUNKS = 8, 60
STREAM = {"model": "free", "stream": True, "max_tokens": CHUNKS, "pause_ms": 50}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        site = SimpleNamespace(stack=stack, socket=socket_name(), address=f"127.0.0.1:{free_port()}", engines={})
        site.secrets = Secrets(tmp_path_factory.mktemp("secrets"))
        for port in free_port(), free_port():
            command = sys.executable, ROOT / "benchmarks/free_server.py", site.socket, str(port)
            site.engines[port] = stack.enter_context(subprocess.Popen(command))
            stack.callback(site.engines[port].kill)
        site.front, site.spare = (stack.enter_context(gateway(site.address)) for _ in range(2))
        start_service(site)
        yield site


def start_service(site):
    flags = "--listen", site.address, "--tokens-file", site.secrets.file
    client = {"token": site.secrets.tokens["operator"]}
    site.served = site.stack.enter_context(serve_engines(site.socket, *flags, client=client))
    until(lambda: [rank.up for rank in site.served.client.status().ranks] == [True, True], 120)
    until(site.front.healthy)


def ask(site, tenant="ann", **body):
    """Return the salt that the engine was given."""
    create = site.front.openai(site.secrets.tokens[tenant]).completions.create
    return create(model="free", prompt=[1, 2], extra_body=body).system_fingerprint.split()[1]


def open_streams(site, front):
    """Return each stream's engine, and a function that says whether the rest of it has come."""

    def open_stream(number):
        key = dict(site.secrets.header("ann"))
        call = front.http.stream("POST", "/v1/completions", json=STREAM | {"prompt": [number] * 500}, headers=key)
        lines = site.stack.enter_context(call).iter_lines()
        port = int(json.loads(next(lines).removeprefix("data: "))["system_fingerprint"].split()[0])

        def is_whole():
            try:
                return sum(map(bool, lines)) == CHUNKS  # with [DONE], and without the first
            except httpx2.TransportError:
                return False

        return port, is_whole

    with ThreadPoolExecutor(STREAMS) as threads:
        return list(threads.map(open_stream, range(STREAMS)))


@contextmanager
def load(site):
    """Short requests, none of which may fail."""

    def run():
        while not stop.wait(0.02):
            ask(site)

    stop = threading.Event()
    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(run) for _ in range(4)]
        try:
            yield
        finally:
            stop.set()
    for one in runs:
        one.result()


def test_a_killed_gateway_fails_only_its_own_streams_and_its_leases_expire(site):
    with load(site):
        kept, lost = open_streams(site, site.front), open_streams(site, site.spare)
        site.spare.process.kill()
        assert [is_whole() for _, is_whole in kept + lost] == [True] * STREAMS + [False] * STREAMS
    site.served.wait_idle()


def test_without_the_coordinator_known_keys_are_served_under_their_salts_and_no_stream_fails(site):
    salts = ask(site), ask(site, cache_salt="own")
    with load(site):
        streams, processes = open_streams(site, site.front), site.served.descendants()
        site.served.process.kill()
        assert all(is_whole() for _, is_whole in streams)
        assert (ask(site), ask(site, cache_salt="own")) == salts and site.front.healthy()
        new = ask(site, cache_salt="new")
        assert new.startswith(salts[0]) and new not in (*salts, ask(site, cache_salt="newer"))
        with pytest.raises(openai.InternalServerError, match="not ready"):
            ask(site, "bob")
        until(lambda: not any(map(alive, processes)))
        start_service(site)
        leased = site.front.metric("lease_wait_seconds_count")
        until(lambda: site.front.metric("lease_wait_seconds_count") > leased)
    assert (ask(site), ask(site, cache_salt="own")) == salts != (ask(site, "bob"), salts[1])
    site.served.wait_idle()


def test_a_killed_engine_fails_only_the_streams_that_it_had_begun(site):
    with load(site):
        streams = open_streams(site, site.front)
        assert {port for port, _ in streams} == site.engines.keys()
        site.engines[dead := streams[0][0]].kill()
        assert [is_whole() for _, is_whole in streams] == [port != dead for port, _ in streams]
        until(lambda: len(site.served.client.status().ranks) == 1)
    site.served.wait_idle()


def test_a_gateway_that_is_told_to_stop_finishes_its_streams(site):
    streams = open_streams(site, site.front)
    site.front.process.terminate()
    assert all(is_whole() for _, is_whole in streams)
    assert site.front.process.wait(30) == 0 and "Traceback" not in site.front.read_log()
    assert not any(rank.leases for rank in site.served.client.status().ranks)
