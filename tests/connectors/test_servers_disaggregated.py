"""Two real `vllm serve`, each with kvtide's connector and NixlConnector, in turn as prefill and as decode server."""

import json
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from benchmarks.peers.vllm_server import CONNECTOR, ENVIRONMENT, Server, free_port

from connectors.service import serve_engines, settled, socket_name
from connectors.tiny_models import CACHED, FLAGS, NEW_TOKENS, Tiny, fresh, has_stored
from serving import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
LOOPBACK = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disaggregated")
    model = Tiny.random(folder / "base", "llama")
    with serve_engines(socket_name()) as served, ExitStack() as stack:
        ours, servers = CONNECTOR | {"kv_connector_extra_config": {"socket": served.socket}}, []
        for order in [ours, NIXL], [NIXL, ours]:
            both = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
            flags = "--kv-transfer-config", json.dumps(both | {"kv_connector_extra_config": {"connectors": order}})
            with patch.dict(ENVIRONMENT, LOOPBACK, VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port())):
                servers.append(stack.enter_context(Server(None, *FLAGS, *flags, model=model.folder)))
        for server in servers:
            server.wait_ready()
        until(lambda: len(served.client.status().ranks) == 2)
        yield SimpleNamespace(served=served, servers=servers, model=model, folder=folder)
        print(*(server.log for server in servers))  # which pytest shows if a test fails


def split(prefill, decode, prompt):
    """As vLLM's proxies do. Returns the new tokens, and how many of the prompt's the prefill server had cached."""
    before = decode.metric("vllm:nixl_bytes_transferred_sum")
    with prefill.open(prompt, 1, kv_transfer_params={"do_remote_decode": True}) as response:
        first = json.load(response)
    tokens, _ = decode.generate(prompt, NEW_TOKENS, kv_transfer_params=first["kv_transfer_params"])
    until(lambda: decode.metric("vllm:nixl_bytes_transferred_sum") > before)
    return tokens, first["usage"]["prompt_tokens_details"]["cached_tokens"]


def forget(site):
    for server in site.servers:
        until(lambda: server.post("/reset_prefix_cache")["success"])  # noqa: B023


@pytest.mark.parametrize("order", [1, -1])
def test_the_prefill_server_hits_kvtide_and_the_decode_server_gets_all_by_nixl(site, order):
    (prefill, decode), prompt, before = site.servers[::order], fresh(), settled(site.served)
    assert split(prefill, decode, prompt) == (site.model.answer(prompt), 0)
    has_stored(site.served, before)
    forget(site)
    longer, loaded = prompt + fresh(), decode.metric("vllm:kvtide_load_bytes_total")
    assert split(prefill, decode, longer) == (site.model.answer(longer), CACHED)
    until(lambda: prefill.metric("vllm:kvtide_load_bytes_total"))
    assert decode.metric("vllm:kvtide_load_bytes_total") == loaded
    forget(site)
    assert site.model.cached_by(decode, prompt) == CACHED  # a request that is not split


def test_kv_from_a_prefill_server_with_other_weights_is_not_stored_as_the_decode_servers(site):
    prefill, decode = site.servers
    other = site.model.changed(site.folder / "other", lambda layer: layer.mlp.down_proj.weight.mul_(-3))
    prefill.reload_weights(other.folder)
    prompt = fresh()
    assert split(prefill, decode, prompt)[0] != site.model.answer(prompt)
    assert decode.generate(longer := prompt + fresh(), 1)[1] == CACHED  # vLLM's own cache has the received KV
    forget(site)
    assert site.model.cached_by(decode, longer) == 0
