"""The connector between vLLM's real scheduler and the real service."""

import asyncio
import inspect
import os
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from unittest.mock import Mock, patch

import msgpack
import msgspec
import numpy as np
import pytest
import torch
import vllm
import zmq
from vllm.distributed.kv_events import KVEventBatch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import RepetitionDetectionParams, SamplingParams
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.engine.core import DPEngineCoreProc, EngineCoreProc
from vllm.v1.request import RequestStatus

from connectors.modelless import BLOCK, CHUNKED, FULL, MLA, PAGE_BYTES, SHORT_WINDOW, STATE, WINDOW, model_folder
from connectors.service import host_pid, socket_name, stopped
from connectors.vllm_rig import fresh, landed, stored
from kvtide.errors import InputError
from kvtide.transfer import cpu
from kvtide.transfer.cpu import CpuCopier
from kvtide.transfer.lane import IssuedCopy
from kvtide_service import DeadlineExceeded
from kvtide_service.connectors import pages
from kvtide_service.connectors.vllm import KVTideConnector, scheduler, worker
from kvtide_service.connectors.vllm.hooks import EngineHooks
from kvtide_service.connectors.vllm.scheduler import MAX_LOOKUPS
from serving import until

SINCE_0_36 = "supports_lookahead_block_hashes", "kv_cache_access", "supports_transfer_polling"


def test_each_method_that_the_connector_overrides_is_one_of_vllms_with_the_same_parameters():
    for name, method in vars(KVTideConnector).items():
        if not name.startswith("_") and (name not in SINCE_0_36 or vllm.__version__ >= "0.36"):
            theirs = inspect.getattr_static(SupportsHMA if "all_groups" in name else KVConnectorBase_V1, name)
            ours, theirs = (
                inspect.signature(getattr(one, "fget", None) or getattr(one, "__func__", one))
                for one in (method, theirs)
            )
            assert list(ours.parameters) == list(theirs.parameters), name


@pytest.mark.parametrize("layout", kv.KVCacheLayout.__members__)
def test_a_prompt_comes_back_under_every_layout_and_to_another_instance(served, start, layout):
    first, second, tokens = start(layout=layout), start(layout=layout), fresh()
    assert stored(served, first, tokens) == 10
    assert first.hit(tokens) == second.hit(tokens) == 10 * BLOCK
    assert second.hit(tokens[: 4 * BLOCK]) == 3 * BLOCK  # the last token is always run


def test_the_checking_model_notices_a_load_of_wrong_bytes(served, start):
    engine, tokens = start(), fresh()
    stored(served, engine, tokens)
    engine.run(fresh(255 * BLOCK // 2)), engine.run(fresh(255 * BLOCK // 2))
    with patch.object(CpuCopier, "_move_raw", return_value=[]), pytest.raises(AssertionError, match="wrong KV"):
        engine.hit(tokens)


@pytest.mark.parametrize("caching", [True, False])
def test_an_answers_blocks_are_stored_and_only_what_vllm_lacks_is_loaded(served, start, caching):
    first, second, tokens = start(caching=caching), start(caching=caching), fresh(3 * BLOCK)
    request = first.add(tokens, 2 * BLOCK + 1)
    first.finish()
    landed(served, first)
    stored(served, second, tokens[: 2 * BLOCK])
    assert second.run(list(request.all_token_ids)) == 5 * BLOCK


def test_mla_is_stored_once_however_many_shards_hold_it(served, start):
    engine, tokens = start(MLA, shards=4), fresh()
    assert stored(served, engine, tokens) == 10
    assert engine.hit(tokens) == 10 * BLOCK


def test_a_hit_needs_every_shard(served, start):
    engine, whole, torn = start(shards=2), fresh(), fresh()
    assert stored(served, engine, whole) == 20
    assert engine.hit(whole) == 10 * BLOCK

    assert stored(served, engine, torn[: 3 * BLOCK]) == 6
    engine.shards[1].connector.unregister_kv_caches()
    assert stored(served, engine, torn) == 7
    engine.shards[1].connector.restore_kv_caches()
    engine.shards[1].connector._worker._client.settle()
    assert engine.hit(torn) == 3 * BLOCK


@pytest.mark.parametrize("other", [WINDOW, SHORT_WINDOW, CHUNKED, STATE], ids=["window", "short", "chunked", "state"])
def test_hybrid_groups_come_back(served, start, other, monkeypatch):
    monkeypatch.setattr("vllm.config.VllmConfig.use_v2_model_runner", False, raising=False)
    engine, tokens = start(FULL, other), fresh(37 * BLOCK + 5)
    stored(served, engine, tokens)
    assert engine.hit(tokens, new_tokens=3) == engine.hit(tokens + fresh(40)) == 37 * BLOCK


@pytest.mark.parametrize(
    ("specs", "second"),
    [((FULL, WINDOW), 0), ((FULL, SHORT_WINDOW), 0), ((FULL, STATE), 0), ((WINDOW,), 20 * BLOCK)],
    ids=["window", "short", "state", "only a window"],
)
def test_a_system_prompt_is_hit_by_an_engine_that_has_not_seen_it(served, start, specs, second, monkeypatch):
    monkeypatch.setattr("vllm.config.VllmConfig.use_v2_model_runner", False, raising=False)
    engine, system, hits = start(*specs), fresh(20 * BLOCK + 3), []
    for _ in range(3):
        hits.append(engine.hit(system + fresh()))
        landed(served, engine)
    assert hits == [0, second, 20 * BLOCK]


@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize("specs", [(FULL,), (FULL, WINDOW)], ids=["full", "hybrid"])
def test_preempted_and_cancelled_requests_leave_only_right_bytes(served, start, specs, overlapped):
    engine, rng = start(*specs, shards=2, blocks=48, overlapped=overlapped), np.random.default_rng(0)
    stems = [fresh(9 * BLOCK) for _ in range(4)]
    prompts = [stems[rng.integers(4)][: rng.integers(20, 144)] + fresh(rng.integers(1, 40)) for _ in range(16)]
    requests = [engine.add(tokens, 70) for tokens in prompts]
    loading = []
    while engine.scheduler.has_unfinished_requests():
        engine.step()
        loading += [request for request in requests if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS]
        if loading and not loading[0].is_finished():
            engine.scheduler.finish_requests(loading[0].request_id, RequestStatus.FINISHED_ABORTED)
    engine.finish()
    assert any(request.num_preemptions for request in loading)
    assert {request.status.name for request in requests} == {"FINISHED_LENGTH_CAPPED", "FINISHED_ABORTED"}
    assert sum(engine.hit(list(request.all_token_ids)) for request in requests) > 0


def preempt_the_second(served, engine):
    """Two requests outgrow a pool of 24 blocks. Returns them once the host tier holds the second's pages."""
    requests = [engine.add(fresh(8 * BLOCK), 8 * BLOCK) for _ in range(2)]
    until(lambda: served.client.status().ranks)
    while not requests[1].num_preemptions:
        engine.step()
    until(lambda: held_blocks(served) >= 11)
    return requests


def held_blocks(served):
    return served.client.status().nodes[0].host.held // PAGE_BYTES


def test_a_preempted_request_is_held_in_the_host_tier_until_it_resumes(served, start):
    engine = start(blocks=25)
    requests = preempt_the_second(served, engine)
    while requests[1].status != RequestStatus.RUNNING:
        engine.step()
    until(lambda: not held_blocks(served))
    engine.finish()
    recomputed = engine.computed_tokens - 2 * (16 * BLOCK - 1)
    assert recomputed <= 2 * BLOCK
    until(lambda: served.client.status().ranks[0].counters["suspensions"] == 1)
    until(lambda: served.client.status().ranks[0].counters["recomputed_tokens"] == recomputed)


@pytest.fixture
def slow_stores(monkeypatch):
    async def slow_store(*arguments):
        await asyncio.sleep(0.2)
        return await pages.store(*arguments)

    monkeypatch.setattr(worker, "store", slow_store)
    monkeypatch.setattr(worker, "PREEMPTION_WAIT_S", 30)
    monkeypatch.setattr(scheduler, "PREEMPTION_WAIT_S", 30)


def answer_look_ups(engine):
    """So that the requests start in one step, however slow the host tier is."""
    side = engine.scheduler.connector._scheduler
    side._client.flush()
    for sequence in side._sequences.values():
        sequence.lookup.hold.result()
    side._keys.follow_epochs()  # or word of an earlier invalidation would cost the first of them a step


@pytest.mark.parametrize("overlapped", [False, True])
def test_an_idle_engine_runs_a_hit_in_the_step_after_the_one_that_loads_it(served, start, monkeypatch, overlapped):
    async def slow_load(*arguments):
        await asyncio.sleep(0.05)
        return await pages.load(*arguments)

    monkeypatch.setattr(worker, "load", slow_load)
    monkeypatch.setattr(worker, "IDLE_LOAD_WAIT_S", 30)
    tokens, engine = fresh(), start(overlapped=overlapped)
    stored(served, start(), tokens)
    request = engine.add(tokens)
    until(lambda: engine.step() or request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    assert engine.scheduler.connector._hooks.skip_sleep
    engine.step()
    assert engine.computed_tokens == 5


@pytest.mark.parametrize(
    ("kind", "fetches_drafts", "expected"),
    [
        (EngineCoreProc, False, [True, False]),
        (EngineCoreProc, True, [False] * 2),
        (DPEngineCoreProc, False, [False] * 2),
    ],
)
def test_vllms_loop_does_not_sleep_after_a_load_where_that_is_safe(kind, fetches_drafts, expected):
    class Core(kind):
        def __init__(self):
            self.hooks, self.loads = EngineHooks(), [True, False]
            self.step_fn, self.scheduler, self.model_executor = self.step, Mock(), Mock()
            self.check_for_draft_tokens, self.async_scheduling = fetches_drafts, False

        def step(self):
            self.hooks.skip_sleep |= self.loads.pop(0)
            return {}, False

    core = Core()
    assert [core._process_engine_step() for _ in range(2)] == expected  # it sleeps if this is false
    core.model_executor.take_draft_token_ids.assert_not_called()


def test_the_last_steps_blocks_are_stored_although_no_step_follows(served, start):
    """vLLM's offline interface stops stepping as soon as its requests have finished."""
    engine, tokens = start(), fresh()
    request = engine.add(tokens)
    until(lambda: engine.step() or request.is_finished())
    other = start()
    until(lambda: any(hit.cached.host == 10 * BLOCK for hit in served.client.lookup(tokens)))
    assert other.run(tokens) == 10 * BLOCK


def test_an_engine_with_other_work_does_not_wait_for_a_load(served, start, monkeypatch):
    async def held_load(*arguments):
        await asyncio.to_thread(may_load.wait, 30)
        return await pages.load(*arguments)

    monkeypatch.setattr(worker, "load", held_load)
    monkeypatch.setattr(worker, "IDLE_LOAD_WAIT_S", 60)
    tokens, engine, may_load = fresh(), start(), threading.Event()
    stored(served, start(), tokens)
    hit, other = engine.add(tokens), engine.add(fresh(), 3)
    answer_look_ups(engine)
    until(lambda: engine.step() or other.is_finished())
    assert hit.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    may_load.set()
    engine.finish()


def test_a_preempted_request_does_not_go_by_a_look_up_from_before_its_stores_ended(served, start, slow_stores):
    """The first request preempts the last, and the two others overwrite two of its blocks a few steps later."""
    engine = start(blocks=17)
    lengths = 2 * BLOCK, 2 * BLOCK - 4, 2 * BLOCK - 4, 9 * BLOCK + 3
    requests = [engine.add(fresh(length), 8) for length in lengths]
    answer_look_ups(engine)
    engine.finish()
    assert requests[-1].num_preemptions
    assert engine.computed_tokens == sum(lengths) + 4 * 7 + 3  # only its last block, which is not full, is recomputed


def test_a_request_that_is_preempted_while_its_prompt_is_being_stored_loses_none_of_it(served, start, slow_stores):
    engine = start(blocks=17)
    requests = [engine.add(fresh(4 * BLOCK), 3) for _ in range(4)]
    answer_look_ups(engine)
    engine.finish()
    assert requests[-1].num_preemptions
    assert engine.computed_tokens == 4 * (4 * BLOCK + 2)


@pytest.mark.parametrize("end", ["abort", "update", "invalidate"])
def test_a_preempted_request_is_held_no_longer_once_its_pages_are_of_no_use(served, start, end):
    engine = start(blocks=25)
    _, preempted = preempt_the_second(served, engine)
    if end == "abort":
        engine.scheduler.finish_requests(preempted.request_id, RequestStatus.FINISHED_ABORTED)
    elif end == "update":
        engine.update(b"other weights")
    else:
        served.client.invalidate(salt="")
    until(lambda: engine.step() or not held_blocks(served))
    assert preempted.status != RequestStatus.RUNNING
    engine.finish()


def test_a_leases_token_is_found_in_the_ids_of_its_requests_and_counts_only_with_its_salt(served, start):
    engine, kv = start(), served.client
    until(lambda: [rank for rank in kv.status().ranks if rank.up])
    lease = kv.admit(fresh(1500), 10, salt="ours", sequences=2, ttl=60)

    def fits_beside_it(salt):
        names = (f"{choice}_cmpl-{lease.request_id}-0-{salt}" for choice in range(2))
        for name in names:
            engine.add(fresh(30), request_id=name, cache_salt=salt)
        until(lambda: kv.status().ranks[0].running == 2)
        engine.finish()
        until(lambda: not kv.status().ranks[0].running)
        with suppress(DeadlineExceeded):
            kv.release(kv.admit(fresh(2000), 40, timeout=0.5))
            return True

    assert not fits_beside_it("theirs")
    assert fits_beside_it(lease.cache_salt)
    kv.release(lease)


def test_a_deep_queue_is_looked_up_a_few_at_a_time_and_loses_no_hit(served, start):
    engine, stem = start(batch=8, caching=False), fresh(2 * BLOCK)
    stored(served, engine, stem)
    before, requests = engine.computed_tokens, [engine.add([*stem, token]) for token in range(3 * MAX_LOOKUPS)]
    engine.step()
    assert sum(bool(one.lookup) for one in engine.scheduler.connector._scheduler._sequences.values()) <= MAX_LOOKUPS
    engine.finish()
    assert engine.computed_tokens - before == len(requests)


def test_a_page_that_is_reused_while_it_is_being_stored_is_not_published(served, start):
    engine, tokens, other = start(blocks=12), fresh(), fresh(4 * BLOCK + 5)
    with stopped(host_pid(served)):
        for some in tokens, other:  # the second overwrites the first's last four blocks
            engine.run(some, sampling={"skip_reading_prefix_cache": True})
    landed(served, engine)
    assert (engine.hit(tokens), engine.hit(other)) == (6 * BLOCK, 4 * BLOCK)


@pytest.mark.parametrize(
    "difference",
    [{"weights": b"others"}, {"rope_theta": 5e5}, {"layout": "LBNHC"}, {"backend": "B"}, {"shards": 2}],
    ids=lambda difference: next(iter(difference)),
)
def test_engines_whose_bytes_differ_share_nothing(served, start, difference, tmp_path):
    tokens, in_model = fresh(), difference.keys() & {"weights", "rope_theta"}
    stored(served, start(), tokens)
    assert start(folder=model_folder(tmp_path / "copy")).run(tokens) == 10 * BLOCK
    changed = {"folder": model_folder(tmp_path / "copy", **difference)} if in_model else difference
    assert start(**changed).run(tokens) == 0


def test_salts_and_media_keep_prompts_apart(served, start):
    def image(identifier):
        place = PlaceholderRange(offset=4 * BLOCK + 3, length=20)
        return {"mm_features": [MultiModalFeatureSpec(None, "image", identifier, place)]}

    engine, tokens = start(), fresh()
    with patch.object(type(engine.add([1])), "has_encoder_inputs", False):
        engine.finish()
        for options in {"cache_salt": "a"}, image("a" * 64):
            assert stored(served, engine, tokens, **options) == 10
            assert engine.hit(tokens, **options) == 10 * BLOCK
        assert engine.hit(tokens, cache_salt="b") == 0
        assert engine.hit(tokens, **image("a" * 63 + "b")) == 4 * BLOCK
        assert stored(served, engine, fresh(), **image("request-1-image-0")) == 0
    assert stored(served, engine, fresh(), prompt_embeds=torch.zeros(10 * BLOCK + 5, 2)) == 0


def test_an_adapter_is_known_by_its_content(served, start, tmp_path):
    def adapter(number, weights=None):
        if weights:
            (tmp_path / "adapter_model.safetensors").write_text(weights)
        meaning = (tmp_path / "adapter_model.safetensors").read_text()
        return {"lora_request": LoRARequest("mine", number, str(tmp_path)), "meaning": meaning}

    engine, tokens = start(), fresh()
    stored(served, engine, tokens)
    assert stored(served, engine, tokens, **adapter(1, "old")) == 10
    assert start().run(tokens, **adapter(7)) == 10 * BLOCK
    until(lambda: any(hit.cached.device == 10 * BLOCK for hit in served.client.lookup(tokens, adapter="mine")))
    assert engine.run(tokens, **adapter(2, "new")) == 0  # although vLLM's own hashes are the same as before
    assert stored(served, engine, fresh(), **adapter(2, "newer")) == 0  # there is no telling which it has loaded


def test_an_adapter_whose_files_have_gone_is_still_what_vllm_loaded(served, start, tmp_path):
    (file := tmp_path / "adapter_model.safetensors").write_text("gone")
    options = {"lora_request": LoRARequest("gone", 1, str(tmp_path)), "meaning": "gone"}
    engine, tokens = start(), fresh()
    assert stored(served, engine, tokens, **options) == 10
    file.unlink()
    assert engine.run(tokens, **options) == 10 * BLOCK
    assert stored(served, engine, fresh(), **options) == 10


def test_requests_that_start_together_store_their_common_prefix_once(served, start):
    engine, stem = start(), fresh(4 * BLOCK)
    before, session = landed(served, engine), engine.shards[0].connector._worker._client.session
    for _ in range(2):
        for _ in range(3):
            engine.add(stem + fresh(BLOCK + 1))
        engine.finish()
    assert landed(served, engine) - before == 4 + 6
    assert engine.shards[0].connector._worker._client.session is session


def test_a_failed_load_is_recomputed_once(served, start):
    engine, tokens = start(shards=2), fresh()
    stored(served, engine, tokens)
    with patch.object(CpuCopier, "start", side_effect=OSError("no")):
        assert engine.hit(tokens) == 0


def test_lookup_follows_the_engine_and_invalidate_reaches_its_own_cache(served, start):
    engine, tokens, kv = start(), fresh(), served.client
    for salt in "a", "b":
        stored(served, engine, tokens, cache_salt=salt)
    until(lambda: [hit.cached for hit in kv.lookup(tokens, salt="b")] == [(10 * BLOCK, 0, 0, 0)])
    before = kv.status().cache.missed_tokens["invalidated"]
    kv.invalidate(salt="a")
    assert [engine.run(tokens, cache_salt=salt) for salt in "ab"] == [0, 10 * BLOCK]
    until(lambda: kv.status().cache.missed_tokens["invalidated"] == before + 10 * BLOCK)
    assert engine.scheduler.reset_prefix_cache()
    until(lambda: kv.lookup(tokens, salt="b")[0].cached == (0, 10 * BLOCK, 0, 0))


def test_hits_are_counted_by_tier(served, start):
    def counted():
        cache = served.client.status().cache
        return np.array([cache.hit_tokens["device"], cache.hit_tokens["host"], cache.missed_tokens["never_seen"]])

    engine, tokens, before = start(), fresh(), counted()
    stored(served, engine, tokens)
    engine.run(tokens), engine.hit(tokens)
    until(lambda: list(counted() - before) == [10 * BLOCK, 10 * BLOCK, 10 * BLOCK + 15])


def test_admit_goes_where_the_prefix_is_and_waits_for_room(served, start):
    engines, kv = {name: start(address=name, blocks=33) for name in ("one", "two")}, served.client
    tokens = fresh()
    stored(served, engines["two"], tokens)
    until(lambda: len(hits := kv.lookup(tokens)) == 2 and hits[0].cached.device)
    served.wait_idle()  # a report can bring the keys while their request still takes the room
    lease = kv.admit(tokens, 300)
    assert (lease.address, lease.cached.device) == ("two", 10 * BLOCK)

    engines["one"].add(fresh(), 300)  # with no lease
    engines["one"].step()
    until(lambda: any(rank.running for rank in kv.status().ranks))
    with pytest.raises(DeadlineExceeded):
        kv.admit(fresh(25 * BLOCK), 50, timeout=0.5)
    engines["one"].finish()
    later = kv.admit(fresh(25 * BLOCK), 50, timeout=30)
    assert later.address == "one"
    kv.release(lease)
    kv.release(later)


def test_vllms_own_decoder_reads_all_of_our_events(served, start, tmp_path):
    def read():
        while events.poll(50):
            payload = events.recv_multipart()[2]
            batch, (_, sent, rank) = msgspec.msgpack.decode(payload, type=KVEventBatch), msgpack.unpackb(payload)
            assert batch.data_parallel_rank == rank == 0
            for theirs, ours in zip(batch.events, sent, strict=True):
                assert type(theirs).__name__ == ours["type"]
                fields = {name: getattr(theirs, name) for name in ours.keys() - {"type"}}
                assert msgpack.unpackb(msgpack.packb(fields)) | {"type": ours["type"]} == ours
                seen.append(theirs)
        return {(type(event).__name__, getattr(event, "medium", "")) for event in seen}

    (tmp_path / "adapter_model.safetensors").write_text("weights")
    seen, tokens = [], fresh()
    with zmq.Context() as context, context.socket(zmq.SUB) as events:
        events.subscribe(b"")
        events.connect(served.events)
        time.sleep(0.5)  # a subscription takes a moment, and nothing says when
        engine = start()
        engine.run(tokens, cache_salt="pepper", lora_request=LoRARequest("mine", 1, str(tmp_path)))
        until(lambda: {("AllBlocksCleared", ""), ("BlockStored", "GPU"), ("BlockStored", "CPU")} <= read())
        assert engine.scheduler.reset_prefix_cache()
        until(lambda: ("BlockRemoved", "GPU") in read())
    ours = next(event for event in seen if getattr(event, "token_ids", [])[:BLOCK] == tokens[:BLOCK])
    assert (ours.lora_name, ours.extra_keys[0], ours.block_size) == ("mine", ("mine", "pepper"), BLOCK)


def test_a_request_that_ignores_eos_has_an_exact_length_unless_something_else_can_stop_it(start):
    engine, repetition = start(), RepetitionDetectionParams(max_pattern_size=2, min_count=2)
    for sampling in {}, {"stop_token_ids": [1]}, {"repetition_detection": repetition}:
        engine.add(fresh(), sampling=sampling)
    assert engine.scheduler.connector._scheduler._reporter._load().exact.tolist() == [True, False, False]


def test_without_kvtide_the_engine_runs(start):
    engine = start(socket=socket_name())
    assert engine.run(fresh(), 20) == 0


def test_a_host_tier_that_hangs_or_dies_fails_no_request_and_is_used_again(served, start, monkeypatch):
    engine, tokens = start(wait_s=1), fresh()
    stored(served, engine, tokens)
    with stopped(host_pid(served)):
        assert [engine.hit(tokens), engine.hit(tokens)] == [0, 0]
        request = engine.add(fresh())
        engine.step()
        assert request.is_finished()  # it is known to be silent now, so nothing waits for it
    until(lambda: engine.hit(tokens) == 10 * BLOCK)

    assert engine.scheduler.reset_prefix_cache()
    request = engine.add(tokens, 20)
    monkeypatch.setattr(cpu, "_AT_ONCE_BYTES", 0)  # so that the link can close while the copy is under way
    with patch.object(CpuCopier, "start", lambda *_: os.kill(pid, signal.SIGKILL) or time.sleep(0.2) or IssuedCopy()):
        pid = host_pid(served)
        until(lambda: engine.step() or request.status == RequestStatus.RUNNING)
    engine.finish()
    assert request.status.name == "FINISHED_LENGTH_CAPPED"
    until(lambda: engine.hit(tokens) == 10 * BLOCK, 60)
    until(lambda: served.client.lookup(tokens))


def test_what_was_being_loaded_during_an_invalidation_is_not_hit_afterwards(served, start):
    engine, tokens = start(), fresh()
    stored(served, engine, tokens, cache_salt="late")
    assert engine.scheduler.reset_prefix_cache()
    loading = engine.add(tokens, 200, cache_salt="late")
    until(lambda: engine.step() or loading.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    landed(served, engine)
    served.client.invalidate(salt="late")
    landed(served, engine)
    engine.add([1])  # at which the scheduler hears of it
    until(lambda: engine.step() or loading.num_output_tokens)
    before, later = engine.computed_tokens, engine.add(tokens, cache_salt="late")
    until(lambda: engine.step() or later.is_finished())
    assert engine.computed_tokens - before >= len(tokens)
    engine.finish()


def test_a_request_for_prompt_logprobs_is_not_looked_up(served, start):
    engine, tokens = start(), fresh()
    stored(served, start(), tokens)
    request = engine.add(tokens, sampling={"prompt_logprobs": 1})
    assert engine.scheduler.connector._scheduler._sequences[request.request_id].lookup is None
    engine.finish()
    assert engine.computed_tokens == len(tokens)


@pytest.mark.skipif(not hasattr(SamplingParams, "prompt_logprob_start"), reason="it needs vLLM 0.36")
def test_a_request_that_vllm_will_not_hold_back_does_not_store_an_invalidated_hit(served, start):
    engine, tokens = start(), fresh()
    stored(served, engine, tokens, cache_salt="scored")
    engine.add(tokens, cache_salt="scored", sampling={"prompt_logprobs": 1, "prompt_logprob_start": 5 * BLOCK})
    served.client.invalidate(salt="scored")
    client = engine.scheduler.connector._scheduler._client
    heard = client.post(partial(client.session.peek, []))
    client.flush()
    heard.result()
    engine.finish()
    landed(served, engine)
    assert start().run(tokens, cache_salt="scored") == 0


def test_an_idle_engine_obeys_an_invalidation_though_kvtide_is_gone_by_its_next_request(served, start):
    engine, tokens = start(), fresh()
    stored(served, engine, tokens, cache_salt="idle")
    served.client.invalidate(salt="idle")
    client = engine.scheduler.connector._scheduler._client
    heard = client.post(partial(client.session.peek, []))
    client.flush()
    heard.result()
    os.kill(host_pid(served), signal.SIGKILL)
    until(lambda: client.session is None)
    assert engine.run(tokens, cache_salt="idle") == 0
    until(lambda: client.session and served.client.status().ranks, 60)


def test_what_the_connector_cannot_serve_is_refused_at_the_start(start):
    with pytest.raises(InputError, match="no option 'sockets'"):
        start(sockets="x")
    with pytest.raises(InputError, match="enable-prefix-caching"):
        start(FULL, WINDOW, caching=False)
