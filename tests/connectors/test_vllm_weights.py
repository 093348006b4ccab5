"""Keys follow the weights that vLLM has loaded, and whatever else decides its KV."""

import dataclasses
import math
import os
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import vllm
from torch.distributed import HashStore
from vllm.config import AuxOutputConfig, CacheConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from connectors.modelless import BLOCK, FULL, STATE, WINDOW, model_folder
from connectors.service import socket_name
from connectors.vllm_rig import fresh, landed, stored
from kvtide_service.connectors.vllm import hooks, settings
from serving import until

ALL = 10 * BLOCK

UPDATES = {
    "a call to the workers": lambda engine, weights: engine.update(weights),
    "load_weights": lambda engine, weights: [shard.model.load_weights(weights) for shard in engine.shards],
    "a copy and a reset": lambda engine, weights: (
        [shard.overwrite(weights) for shard in engine.shards],
        engine.reset_prefix_cache(),
    ),
    "a copy within a pause": lambda engine, weights: (
        engine.pause_scheduler(),
        engine.step(),
        [shard.overwrite(weights) for shard in engine.shards],
        engine.resume_scheduler(),
    ),
}


@pytest.mark.parametrize("way", UPDATES)
def test_replicas_are_updated_one_after_the_other_and_share_again(served, start, way):
    first, second, old, new = start(shards=2), start(shards=2), fresh(), fresh()
    stored(served, first, old)
    UPDATES[way](first, way.encode())
    assert [stored(served, first, tokens) for tokens in (old, new)] == [20, 20]
    assert (second.run(old), second.run(new)) == (ALL, 0)
    UPDATES[way](second, way.encode())
    stored(served, first, latest := fresh())
    assert (second.run(new), second.run(latest)) == (ALL, ALL)


def test_the_checking_model_notices_an_update_that_the_connector_has_not(served, start):
    engine, tokens = start(), fresh()
    stored(served, engine, tokens)
    engine.shards[0].overwrite(b"unnoticed")
    with pytest.raises(AssertionError, match="wrong KV"):
        engine.run(tokens)


def test_a_reset_a_pause_and_an_update_to_the_same_weights_lose_no_hit(served, start):
    engine, tokens = start(), fresh()
    stored(served, engine, tokens)
    assert engine.reset_prefix_cache(reset_connector=True) and engine.run(tokens) == ALL
    request = engine.add(fresh(), 3 * BLOCK)
    until(lambda: engine.step() or request.num_output_tokens)
    engine.pause_scheduler("keep")
    engine.update(b"weights")
    engine.resume_scheduler()
    engine.finish()
    landed(served, engine)
    assert start().run(list(request.all_token_ids)) == 13 * BLOCK
    assert engine.run(tokens) == ALL


def test_the_calls_of_ordinary_serving_cost_no_digest_of_the_weights(start):
    engine = start()
    with patch.object(engine.model_executor, "collective_rpc", return_value=[False]):
        engine.collective_rpc("release_late_interaction_query_cache", args=([],))
        if hasattr(engine, "is_inference_ready"):
            assert engine.is_inference_ready()
    assert not engine.scheduler.connector._hooks.stale


@pytest.mark.skipif(not hasattr(AuxOutputConfig, "object_key_prefix"), reason="it needs vLLM 0.36")
@pytest.mark.parametrize("salt", [None, "a tenant's"])
def test_a_salt_that_vllm_wraps_in_its_object_prefix_is_read_as_it_was_sent(start, salt):
    from vllm.distributed.aux_output_connector.params import prepare_object_request

    config = start().vllm_config
    plain = settings.describe(config, "weights", math.inf, False)
    vars(config.aux_output_config).update(enable_return_routed_experts=True, object_key_prefix="run")
    request = SimpleNamespace(cache_salt=salt, sampling_params=SimpleNamespace(stop=None), resumable=False)
    prepare_object_request(config, request)
    assert request.cache_salt != salt and settings.given_salt(config, request) == (salt or "")
    assert set(settings.describe(config, "weights", math.inf, False)).isdisjoint(plain)


def test_an_update_of_one_shard_changes_the_keys_of_all(served, start):
    engine, other, tokens = start(shards=2), start(shards=2), fresh()
    stored(served, engine, tokens)
    engine.update(b"one shard", 1)
    assert stored(served, engine, tokens) == 20
    other.update(b"one shard", 0)
    assert other.run(tokens) == 0


@pytest.mark.parametrize("overlapped", [False, True])
def test_a_request_that_runs_through_an_update_leaves_nothing_behind(served, start, overlapped):
    engine = start(overlapped=overlapped)
    requests = [engine.add(fresh(length), 3 * BLOCK) for length in (40, 600)]
    until(lambda: engine.step() or requests[1].num_computed_tokens)  # one decodes, and the other is in its prefill
    engine.update(b"meanwhile")
    before = landed(served, engine)
    engine.finish()
    assert landed(served, engine) == before
    assert [engine.run(list(request.all_token_ids)) for request in requests] == [0, 0]


@pytest.mark.parametrize("caching", [False, True])
def test_a_preempted_request_does_not_load_what_it_looked_up_under_the_old_weights(served, start, caching):
    engine = start(blocks=24, caching=caching)
    _, second = engine.add(fresh(), 200), engine.add(fresh(), 200)
    sequence = engine.scheduler.connector._scheduler._sequences[second.request_id]
    until(lambda: engine.step() or (sequence.lookup and sequence.loadable and not sequence.lookup.blocks.start))
    engine.pause_scheduler("keep")
    engine.update(b"after the look-up")
    engine.resume_scheduler()
    engine.finish()
    assert second.status.name == "FINISHED_LENGTH_CAPPED"


@pytest.mark.parametrize("restarted_first", [False, True])
def test_a_replica_that_starts_from_the_updated_files_shares_with_those_updated_in_place(
    served, start, tmp_path, restarted_first
):
    weights, updated, tokens = b"saved %d" % restarted_first, start(), fresh()
    restart = partial(start, folder=model_folder(tmp_path / "new", weights), weights="the new checkpoint")
    writer = restart() if restarted_first else updated
    updated.update(weights)
    stored(served, writer, tokens)
    assert (updated if restarted_first else restart()).run(tokens) == ALL


def test_admit_and_lookup_follow_each_ranks_own_weights(served, start):
    engines, tokens, kv = {name: start(address=name) for name in ("old", "new")}, fresh(), served.client
    engines["new"].update(b"for admit")
    stored(served, engines["new"], tokens)
    until(lambda: sorted(hit.cached for hit in kv.lookup(tokens)) == [(0, 0, 0, 0), (ALL, 0, 0, 0)])
    served.wait_idle()
    assert len({rank.weights for rank in kv.status().ranks}) == 2
    lease = kv.admit(tokens, 1)
    assert (lease.address, lease.cached.device) == ("new", ALL)


def test_a_load_in_a_worker_that_the_scheduler_has_not_heard_of_stores_nothing(served, start):
    engine, tokens = start(), fresh()
    engine.run(fresh())
    with patch.object(hooks.WorkerWeights, "loads_in_this_process", hooks.WorkerWeights.loads_in_this_process):
        engine.shards[0].model.load_weights(b"in another process")
    assert stored(served, engine, tokens) == 0
    assert stored(served, engine, tokens) == 10
    assert start().run(tokens) == 0


def test_dp_ranks_that_share_experts_follow_each_others_updates(served, start):
    def configure(config):
        config.parallel_config.data_parallel_size = 2
        config.model_config.model_arch_config.num_experts = 2

    store, engines, tokens = HashStore(), [], fresh()
    store.set("kvtide/digest/1", b"a digest")  # until that rank is up
    with patch.object(hooks.dist.distributed_c10d, "_get_default_store", lambda: store):
        for rank in range(2):
            with patch.multiple(hooks.dist, get_rank=lambda rank=rank: rank, get_world_size=lambda: 2):
                engines.append(start(configure=configure))
    first, second = engines
    first.expert_ranks = second.expert_ranks = engines
    first.reset_prefix_cache(), second.reset_prefix_cache(), second.execute_dummy_batch()
    stored(served, first, tokens)
    assert second.run(tokens) == ALL

    second.update(b"other experts")
    first.reset_prefix_cache()
    request = first.add(tokens)
    for _ in range(5):
        first.step()
    assert not request.num_computed_tokens
    second.execute_dummy_batch()
    first.finish()
    landed(served, first)
    assert second.run(tokens) == ALL

    with patch.object(hooks.WorkerWeights, "loads_in_this_process", hooks.WorkerWeights.loads_in_this_process):
        second.shards[0].model.load_weights(b"experts that its scheduler has not heard of")
    first.reset_prefix_cache(), second.execute_dummy_batch()
    request = first.add(tokens)
    until(lambda: first.step() or request.is_finished())
    first.finish()

    second.update(b"yet other experts")
    assert stored(served, first, fresh()) == 0  # it has had no sign of its own


@pytest.mark.parametrize("cause", ["version", "core"])
def test_an_engine_whose_parameters_cannot_be_read_stops_sharing_at_the_first_sign(served, start, tmp_path, cause):
    with ExitStack() as stack:
        if cause == "version":
            stack.enter_context(patch.object(vllm, "__version__", "0.99.0"))
        else:
            stack.enter_context(patch.object(hooks, "calling_instance", lambda *_: None))
        first, second, tokens = start(weights="unread"), start(weights="unread"), fresh()
        stored(served, first, tokens)
        assert second.run(tokens) == ALL
        assert [first.hit(tokens), second.hit(tokens)] == [0, 0]


def test_media_is_not_shared_while_vllm_may_have_encodings_from_the_old_weights(served, start):
    image = {"mm_features": [MultiModalFeatureSpec(None, "image", "a" * 64, PlaceholderRange(offset=3, length=20))]}
    engine = start()
    with patch.object(type(engine.add([1])), "has_encoder_inputs", False):
        running = engine.add(fresh(), 400, **image)
        until(lambda: engine.step() or running.num_output_tokens)
        with patch.object(engine.model_executor, "reset_encoder_cache") as reset:
            engine.update(b"another encoder")
            engine.step()
            assert stored(served, engine, fresh(), **image) == 0 and not reset.called
            assert stored(served, engine, fresh(), **image) == 10 and reset.called


def test_an_adapter_is_what_its_files_were_when_vllm_loaded_it(served, start, tmp_path):
    file, engine, tokens = tmp_path / "adapter_model.safetensors", start(), fresh()
    file.write_text("loaded")
    engine.add_lora(lora := LoRARequest("early", 1, str(tmp_path)))
    file.write_text("replaced")
    assert stored(served, engine, tokens, lora_request=lora, meaning="loaded") == 0
    engine.add_lora(LoRARequest("early", 1, str(tmp_path), load_inplace=True))
    assert stored(served, engine, tokens, lora_request=lora, meaning="replaced") == 10
    assert start().run(tokens, lora_request=lora, meaning="replaced") == ALL


@pytest.mark.parametrize(
    ("specs", "shards", "key"),
    [((FULL,), 1, "de9540d23aacfe9a2b898bf8fa2fe105"), ((FULL, WINDOW, STATE), 2, "e905fcaf3bc9943be8554b6adea1e559")],
)
def test_the_model_key_is_the_one_that_released_versions_have_written_to_disk(
    start, tmp_path, monkeypatch, specs, shards, key
):
    def configure(config):
        config.model_config.hf_config.to_dict = lambda: {"model_type": "llama"}  # it varies with Transformers

    monkeypatch.setattr("vllm.config.VllmConfig.use_v2_model_runner", False, raising=False)
    monkeypatch.setattr(settings, "version", lambda _: "0.33.0")
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: math.inf)  # as if the files were older than it
    engine = start(*specs, shards=shards, folder=model_folder(tmp_path), socket=socket_name(), configure=configure)
    assert engine.scheduler.connector._scheduler._keys.model_key.hex()[:32] == key


@dataclasses.dataclass(init=False)
class LaterCacheConfig(CacheConfig):
    rotate_keys: bool = False


def setting(section, name, value):
    def configure(config):
        if name == "rotate_keys":
            config.cache_config.__class__ = LaterCacheConfig
        setattr(getattr(config, section), name, value)

    return {"configure": configure}


@pytest.mark.parametrize(
    ("section", "name", "value", "shared"),
    [
        ("cache_config", "mamba_ssm_cache_dtype", "float16", False),
        ("cache_config", "kv_cache_dtype_skip_layers", ["0"], False),
        ("cache_config", "rotate_keys", True, False),
        ("cache_config", "rotate_keys", False, True),
        ("model_config", "quantization_config", {"linear": "fp8"}, False),
        ("load_config", "model_loader_extra_config", {"tensorizer_uri": "elsewhere"}, False),
        ("cache_config", "gpu_memory_utilization", 0.5, True),
        ("", "VLLM_SSM_CONV_STATE_LAYOUT", "DS", False),
        ("", "VLLM_BATCH_INVARIANT", "1", False),
        ("", "VLLM_NIXL_SIDE_CHANNEL_PORT", "5601", True),
    ],
)
def test_a_setting_that_may_change_the_bytes_changes_the_keys(served, start, monkeypatch, section, name, value, shared):
    monkeypatch.setattr("vllm.config.VllmConfig.use_v2_model_runner", False, raising=False)
    tokens = fresh()
    stored(served, start(FULL, STATE), tokens)
    with patch.dict(os.environ, {} if section else {name: value}):
        other = start(FULL, STATE, **setting(section, name, value) if section else {})
    assert other.run(tokens) == ALL * shared
