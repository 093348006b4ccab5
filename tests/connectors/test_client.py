"""The code that both connectors share, against the real service, with neither engine installed."""

import json
import math
import os
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
import torch
from benchmarks.peers.vllm_server import CONNECTOR

from connectors.least import BLOCK, PAGE_BYTES, PAGES, Engine
from connectors.service import host_pid, serve_engines, settled, socket_name, stopped
from connectors.sglang_servers import BACKEND
from kvtide.errors import InputError
from kvtide_service import KVTideError, Unavailable
from kvtide_service.connectors.files import weights_digest
from kvtide_service.connectors.options import Options
from kvtide_service.connectors.pages import as_pool
from kvtide_service.net import compatibility
from manual import samples
from serving import until


@pytest.fixture(scope="module")
def served():
    with serve_engines(socket_name()) as served:
        for call in served.client.describe, lambda: served.client.lookup([1]):
            with pytest.raises(Unavailable, match="waiting for its first engine"):
                call()
        yield served


@pytest.fixture
def start(served):
    with ExitStack() as engines:

        def start(socket=served.socket, **settings):
            engine = Engine(socket, **settings)
            engines.enter_context(closing(engine.client))
            return engine

        yield start


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_engine_loads_what_another_has_stored_packed(served, start, device):
    writer, reader, tokens = start(device=device), start(device=device), [len(device)] * (PAGES * BLOCK)
    if device == "cuda":  # compute that is still running when the store is asked for
        torch.cuda._sleep(10**9)
        writer.kv.mul_(2)
    assert writer.store(tokens)
    until(lambda: reader.load(tokens).all())
    assert torch.equal(reader.kv, writer.kv)
    until(lambda: served.client.status().nodes[0].counters["packed_pages"] >= PAGES)


def test_a_service_whose_engines_are_not_ranks_is_ready(served, start):
    start()
    status = until(lambda: (status := served.client.status()).ready and status)
    assert not status.ranks


def test_a_page_that_is_reused_during_its_copy_is_left_out(start):
    engine, tokens, looks = start(), [5] * (4 * BLOCK), iter(range(100))
    assert engine.store(tokens, lambda at: (at != 2) | (next(looks) == 0))
    assert engine.load(tokens).tolist() == [True, True, False, True]


def test_a_registered_engine_gets_leases_and_lookup_and_invalidate_know_its_blocks(served, start):
    engine, tokens, kv = start(), [6] * (4 * BLOCK), served.client
    engine.register()
    engine.store(tokens)
    until(lambda: [hit.cached.host for hit in kv.lookup(tokens)] == [4 * BLOCK])
    lease = kv.admit([*tokens, 1], 16)
    assert (lease.address, lease.dp_rank, lease.cached.host) == ("http://here", 3, 4 * BLOCK)
    assert (kv.describe().model, kv.status().ranks[0].address) == ("a model", "http://here")
    for call in kv.generate, kv.prefetch, kv.offload:
        with pytest.raises(KVTideError, match="--engine none"):
            call(tokens)

    assert kv.invalidate(model="a model").host_bytes >= 4 * PAGE_BYTES
    engine.call(lambda session: session.peek([]))  # whose answer comes after word of the invalidation
    assert not engine.load(tokens).any()
    until(lambda: settled(served) == 0)


def test_a_tier_that_hangs_or_is_replaced_costs_only_misses(served, start):
    engine, tokens = start(wait_s=1), [7] * (2 * BLOCK)
    engine.store(tokens)
    with stopped(host_pid(served)):
        assert not engine.load(tokens).any()
        until(lambda: engine.client.session is None)
    assert engine.load(tokens).all()

    before = engine.client.session
    os.kill(host_pid(served), signal.SIGKILL)
    until(lambda: engine.client.session not in (None, before))
    assert not engine.load(tokens).any()
    assert engine.store(tokens) and engine.load(tokens).all()


def test_a_tier_that_dies_with_a_heartbeat_unanswered_is_missed_at_once(served, start):
    engine, pid = start(wait_s=3600), host_pid(served)
    before = until(lambda: engine.client.session)
    os.kill(pid, signal.SIGSTOP)
    until(lambda: before._answers)
    os.kill(pid, signal.SIGKILL)
    until(lambda: engine.client.session not in (None, before))


def test_the_log_says_why_an_engine_goes_without(start, caplog, monkeypatch):
    assert start(socket=socket_name()).client.session is None
    assert "nothing listens there" in caplog.text
    until(lambda: start().client.session)
    assert start(page_bytes=1 << 30).client.session is None
    assert "pages of 1,073,741,824 bytes" in caplog.text
    monkeypatch.setattr(compatibility, "VERSION", compatibility.VERSION + 1)
    assert start().client.session is None
    assert "Upgrade the kvtide service" in caplog.text


@pytest.mark.parametrize("given", [{"sock": "a"}, {"socket": "a/b"}, {"wait_s": 0}, {"wait_s": "1"}, {"address": 80}])
def test_a_bad_option_is_refused_by_name(given):
    with pytest.raises(InputError, match=next(iter(given))):
        Options.of(given)


def test_the_manuals_engine_flags_are_json_with_valid_options():
    text = "".join(samples("guides/vllm-fleet", "sh") + samples("connectors", "sh")).replace("\\\n", "")
    vllm, sglang = (json.loads(word) for word in shlex.split(text) if "module_path" in word)
    assert Options.of(vllm.pop("kv_connector_extra_config")).address and vllm == CONNECTOR
    assert Options.of(sglang.pop("kvtide")).address and sglang == BACKEND


def test_pages_whose_pieces_are_not_evenly_spaced_are_refused():
    with pytest.raises(InputError, match="evenly"):
        as_pool(torch.zeros(1000), 2, 4, [(2, 500), (2, 100), (4, 1)])


def test_weights_are_named_by_their_content_or_else_not_shared(tmp_path):
    def named(folder, content):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "model.safetensors").write_text(content)
        return weights_digest(str(tmp_path / folder), None, "", math.inf)

    assert named("a", "one") == named("b", "one") != named("a", "two")
    assert weights_digest("s3://bucket/model", None, "", 0) is None
    assert weights_digest("s3://bucket/model", None, "v1", 0) == weights_digest("elsewhere", None, "v1", 0)


def test_the_client_loads_none_of_the_services_dependencies():
    code = "import sys, kvtide_service.connectors.client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"ray", "grpc", "google.protobuf", "transformers", "pydantic", "xxhash", "zmq"} & set(loaded)
