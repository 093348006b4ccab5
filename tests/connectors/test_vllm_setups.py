"""The connector under vLLM's defaults for a GPU, beside other connectors, with tenants, and where it cannot serve."""

import secrets
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import prometheus_client
import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorProm

from connectors import modelless
from connectors.modelless import BLOCK, PAGE_BYTES
from connectors.service import serve_engines, socket_name
from connectors.vllm_rig import fresh, landed, stored
from kvtide.errors import InputError
from kvtide.transfer.cpu import CpuCopier
from kvtide.transfer.device import Staging
from kvtide_service import Client
from kvtide_service.connectors.vllm import KVTideConnector, hooks, worker
from serving import until

ALL = 10 * BLOCK
EXTENSIBLE = "vllm.v1.worker.extensible_kv_cache"
needs_extensible_cache = pytest.mark.skipif(not find_spec(EXTENSIBLE), reason="it came with vLLM 0.36")


class MappedMemory:
    """In place of a range of a GPU's addresses. As there, each segment's view has a storage of its own."""

    physical_bytes = 0

    def __init__(self, size, device, segment_capacities, export_handle_types):
        self._bytes, self._capacities = bytearray(size), segment_capacities

    def resize_segments_(self, sizes, zero_new):
        self._sizes = sizes

    def segment_view(self, at):
        return torch.frombuffer(
            self._bytes, dtype=torch.uint8, offset=sum(self._capacities[:at]), count=self._sizes[at]
        )


@needs_extensible_cache
def test_layers_with_a_storage_each_are_one_page(served, start):
    def allocate(cache, device, layout):
        extensible = module.ExtensibleKVCache(cache, device, layout)
        extensible.commit(cache.num_blocks)
        layers = extensible.committed_views(cache, layout)
        assert len({layer.untyped_storage().data_ptr() for layer in layers.values()}) == modelless.LAYERS
        return layers

    module, tokens = import_module(EXTENSIBLE), fresh()
    with patch.object(module, "ExtensibleTensor", MappedMemory), patch.object(modelless, "allocate_kv_cache", allocate):
        engine = start(shards=2)
    assert stored(served, engine, tokens) == 20
    assert engine.hit(tokens) == start(shards=2).run(tokens) == ALL


@needs_extensible_cache
def test_vllm_leaves_room_for_the_mover_when_it_sizes_its_pool(start):
    module, gib = import_module(EXTENSIBLE), 1 << 30
    start().scheduler.vllm_config.kv_transfer_config.kv_cache_access()
    sizes = {"init_free_memory": 80 * gib, "free_memory": 60 * gib, "committed_bytes": 0, "requested_memory": 80 * gib}
    assert (
        module.measure_kv_cache_bytes(**sizes) == 60 * gib - module.KV_CACHE_MARGIN_FLOOR_BYTES - Staging().device_bytes
    )


def test_it_serves_beside_a_connector_that_has_a_handshake_of_its_own(served, start):
    def configure(config):
        transfer = config.kv_transfer_config
        names = "kv_connector", "kv_connector_module_path", "kv_role", "kv_connector_extra_config"
        ours = {name: getattr(transfer, name) for name in names}
        other = ours | {"kv_connector": "Greeter", "kv_connector_module_path": "connectors.greeter"}
        transfer.kv_connector, transfer.kv_connector_module_path = "MultiConnector", None
        transfer.kv_connector_extra_config = {"connectors": [other, ours]}
        config.scheduler_config.disable_hybrid_kv_cache_manager = True

    engine, tokens = start(configure=configure), fresh()
    assert type(engine.scheduler.connector._connectors[0].heard[0, 0]).__name__ == "Greeting"
    stored(served, start(), tokens)
    assert engine.run(tokens) == ALL
    with patch.object(CpuCopier, "start", side_effect=OSError("no")):
        assert engine.hit(tokens) == 0


def test_workers_that_schedule_for_themselves_or_lie_on_other_nodes_are_refused_at_the_start(start):
    def launch_externally(config):
        config.parallel_config.distributed_executor_backend, config.parallel_config.world_size = "external_launcher", 2

    with pytest.raises(InputError, match="external_launcher"):
        start(configure=launch_externally)
    places = iter([worker.network_namespace(), "another node"])
    refused = pytest.raises(InputError, match="across nodes")
    with patch.object(worker, "network_namespace", places.__next__), patch.object(worker.WorkerSide, "open"), refused:
        start(shards=2)


def test_vllms_own_metrics_have_the_connectors_bytes_and_times(served, start):
    engine, tokens = start(), fresh()
    metrics = KVConnectorProm(engine.scheduler.vllm_config, ["engine"], {0: ["0"]})
    taken = engine.scheduler.connector.get_kv_connector_stats

    def observe():
        if stats := taken():
            metrics.observe(KVTideConnector.build_kv_connector_stats(stats.data).data)

    with patch.object(engine.scheduler.connector, "get_kv_connector_stats", observe):
        stored(served, engine, tokens)
        engine.hit(tokens)
    for direction in "load", "store":
        name, value = f"vllm:kvtide_{direction}", prometheus_client.REGISTRY.get_sample_value
        assert value(f"{name}_bytes_total", {"engine": "0"}) == 10 * PAGE_BYTES
        assert value(f"{name}_seconds_total", {"engine": "0"}) > 0
    until(lambda: served.client.status().ranks[0].counters["onboard_bytes"] == 10 * PAGE_BYTES)


def test_the_tests_run_on_versions_that_the_connector_trusts():
    assert hooks.is_tested()


def test_tenants_are_apart_and_keep_their_salts_and_their_cache_through_restarts_and_new_tokens(model, tmp_path):
    def serve(*tenants, disk=("--disk-path", tmp_path / "disk", "--disk-size", "32MiB")):
        keys.update({name: secrets.token_hex(16) for name in ("operator", *tenants)})
        listed = ", ".join(f"{name}: {keys[name]}" for name in tenants)
        (tmp_path / "tokens").write_text(f"operator: {keys['operator']}\ntenants: {{{listed}}}")
        return serve_engines(socket, "--tokens-file", tmp_path / "tokens", *disk, client={"token": keys["operator"]})

    def client(tenant):
        return Client(served.address, token=keys[tenant])

    def salt_of(tenant, salt=None):
        with client(tenant) as kv:
            kv.wait_ready(timeout=60)
            kv.release(lease := kv.admit(tokens, 1, salt=salt))
        return lease.cache_salt

    def cached(tenant):
        with client(tenant) as kv:
            return kv.lookup(tokens)[0].cached.total

    keys, socket, tokens = {}, socket_name(), fresh()
    with serve("ann", "bob") as served, modelless.Engine(model, socket) as engine:
        ann, bob = salt_of("ann"), salt_of("bob")
        assert len({ann, bob, salt_of("bob", ann), salt_of("ann", "x" * 256), salt_of("operator")}) == 5
        assert len(salt_of("ann", "x" * 256)) <= 128
        until(lambda: engine.shards[0].side._client.session)
        stored(served, engine, tokens, cache_salt=ann)
        assert [cached(tenant) for tenant in ("ann", "bob", "operator")] == [ALL, 0, 0]
        with client("bob") as kv:
            assert kv.lookup(tokens, salt=ann)[0].cached.total == 0
            kv.invalidate(salt=""), kv.invalidate(salt=ann), kv.invalidate(adapter="")
        assert [engine.run(tokens, cache_salt=salt) for salt in (ann, bob, None)] == [ALL, 0, 0]
        until(lambda: served.client.status().counters["requests_without_lease_salt"] == 1)
        until(lambda: served.client.status().nodes[0].counters["disk_written_bytes"] >= 30 * PAGE_BYTES)

    with serve("new", "bob", "ann") as served:
        engine = modelless.Engine(model, socket)
        assert (salt_of("ann"), salt_of("bob")) == (ann, bob)
        until(lambda: engine.shards[0].side._client.session)  # it may have dialled while the tier was being set up
        assert engine.run(tokens, cache_salt=ann) == ALL
        with client("ann") as kv:
            kv.invalidate(salt="")
        landed(served, engine)
        assert [engine.run(tokens, cache_salt=salt) for salt in (ann, bob)] == [0, ALL]

    with engine, serve("bob", "ann", disk=()) as served:  # the engine outlives it, and hands the secret on
        assert salt_of("ann") == ann
