"""A real `vllm serve` on a service with a store, and then another on a new service with empty tiers."""

import json

import pytest
from benchmarks.peers.vllm_server import CONNECTOR, Server

from connectors.service import serve_engines, socket_name, stopped
from connectors.tiny_models import CACHED, FLAGS, Tiny, fresh
from serving import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:deprecated")]


def test_a_new_service_hits_what_another_stored_and_only_while_it_can_read_the_epochs(tmp_path):
    model, folder, name = Tiny.random(tmp_path / "model", "llama"), tmp_path / "store", socket_name()
    once, twice, leased, later = (fresh() for _ in range(4))
    connector = json.dumps(CONNECTOR | {"kv_connector_extra_config": {"socket": name, "wait_s": 60}})
    with Server(None, *FLAGS, "--kv-transfer-config", connector, model=model.folder) as vllm:
        with serve_engines(name, "--store", folder.as_uri()) as first:
            vllm.wait_ready()
            until(lambda: first.client.status().ranks, 120)
            for prompt in once, twice, leased, later:
                assert model.cached_by(vllm, prompt) == 0
                until(lambda sent=prompt: first.client.lookup(sent)[0].cached.total == CACHED)
            for prompt in twice, leased, later:
                assert model.cached_by(vllm, prompt) == CACHED
            until(lambda: first.client.status().store.pages >= 3 * CACHED // 16)

        until(lambda: vllm.post("/reset_prefix_cache")["success"])
        with serve_engines(name, "--store", folder.as_uri(), "--store-sync-s", 5) as second:
            kv = second.client
            until(lambda: (ranks := kv.status().ranks) and ranks[0].up, 120)
            assert [model.cached_by(vllm, prompt) for prompt in (once, twice)] == [0, CACHED]
            until(lambda: kv.status().cache.hit_tokens["store"] == CACHED)
            lease = kv.admit(leased, 1)
            assert lease.cached.store == CACHED
            kv.release(lease)

            folder.rename(tmp_path / "away")
            until(lambda: not kv.status().store.shares_epochs, 120)
            until(lambda: not vllm.generate(twice, 1)[1])  # although vLLM's own cache and the host tier have it
            (tmp_path / "away").rename(folder)
            until(lambda: not (status := kv.status()).faults and status.store.shares_epochs, 120)
            kv.invalidate(salt="nobody's")  # which is answered once the host tier has passed the epochs on
            assert model.cached_by(vllm, later) == CACHED

            with stopped(second.process.pid):  # the host tier's lease runs out
                until(lambda: not vllm.generate(later, 1)[1], 120)
                assert model.cached_by(vllm, leased) == 0
