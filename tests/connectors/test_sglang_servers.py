"""Whole SGLang servers go through updates of their weights, with one real service below them."""

import base64
import json
import os
import pickle
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace

import pytest

from connectors.service import serve_engines, settled, socket_name
from connectors.sglang_servers import HIDDEN, LAYERS, PAGE, random_weights, save_model, sglang_server
from kvtide_service import DeadlineExceeded
from serving import prompt, until

pytestmark = pytest.mark.timeout(600)

TOKENS = 6 * PAGE + 1
HIT = TOKENS - 1
OUTPUT = "model.layers.0.self_attn.o_proj.weight"  # it changes the KV of every head of the next layer
PAGE_BYTES = PAGE * LAYERS * 2 * HIDDEN * 4
NAMED = "--served-model-name", "replicas"  # the others go by their path
seeds = count()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two replicas that start with different weights, servers with two shards and two stages, and a later SGLang."""
    folder = tmp_path_factory.mktemp("models")
    shard = random_weights(0)
    shard[OUTPUT][:, HIDDEN // 2 :] *= -1  # the second worker's half
    weights = {"old": random_weights(0), "new": random_weights(1), "shard": shard}
    models = SimpleNamespace(**{name: save_model(folder / name, tensors) for name, tensors in weights.items()})
    with serve_engines(socket_name()) as served, ExitStack() as stack:

        def start(model, *flags, **options):
            return stack.enter_context(sglang_server(model, served.socket, *flags, **options))

        halves = "--page-size", 2 * PAGE
        servers = {
            "one": start(models.old, *NAMED, is_rank=True),
            "other": start(models.new, *NAMED),
            "sharded": start(models.old, "--tp-size", 2, *halves, is_rank=True),
            "pipelined": start(models.old, "--pp-size", 2, *halves, is_rank=True),
            "untested": start(models.old, env=with_version(folder, "99.0.0")),
        }
        for server in servers.values():
            server.wait_ready()
        yield SimpleNamespace(served=served, models=models, weights=weights, **servers)


@pytest.fixture
def replicas(site):
    for server in site.one, site.other:
        update(server, site.models.old)
    return site.one, site.other


@pytest.fixture
def tokens():
    return prompt(next(seeds), TOKENS)


def with_version(folder, version):
    """An environment in which the installed SGLang has this version number."""
    metadata = folder / f"sglang-{version}.dist-info" / "METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: sglang\nVersion: {version}\n")
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def update(server, model, **options):
    server.flush()
    server.post("/update_weights_from_disk", model_path=str(model), **options)


def cached(server, tokens):
    """The tokens of a request that were hits. Its answer must be that of a cold run, with a salt of its own."""
    warm, cold = (server.generate(tokens, cache_salt=salt).json() for salt in (None, f"cold {next(seeds)}"))
    assert cold["meta_info"]["cached_tokens"] == 0
    assert warm["output_ids"] == cold["output_ids"]
    logprobs = ([logprob for logprob, *_ in answer["meta_info"]["output_token_logprobs"]] for answer in (warm, cold))
    assert next(logprobs) == pytest.approx(next(logprobs), abs=1e-3)
    return warm["meta_info"]["cached_tokens"]


def stored(server, tokens):
    """Like `cached`, and then only kvtide has the request's pages."""
    hit = cached(server, tokens)
    server.flush()
    return hit


def running(server, tokens, count):
    """Returns once the request has its first token. The result reads the rest, and returns the whole answer."""
    events = (line for line in server.generate(tokens, count, stream=True).iter_lines() if line.startswith(b"data: {"))
    next(events)
    return lambda: json.loads(list(events)[-1].removeprefix(b"data: "))


def test_replicas_are_updated_one_after_the_other(site, replicas, tokens):
    one, other = replicas
    assert (stored(one, tokens), stored(other, tokens)) == (0, HIT)
    update(one, site.models.new)
    later = prompt(next(seeds), TOKENS)
    assert (stored(one, tokens), stored(one, later)) == (0, 0)
    assert (stored(other, tokens), stored(other, later)) == (HIT, 0)
    update(other, site.models.new)
    last = prompt(next(seeds), TOKENS)
    assert (stored(other, tokens), stored(other, last), stored(one, last)) == (HIT, 0, HIT)


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_a_pause_loses_no_hit(replicas, tokens, mode):
    one, other = replicas
    own = prompt(next(seeds), TOKENS)
    assert (stored(other, tokens), cached(one, own)) == (0, 0)
    one.post("/pause_generation", mode=mode)
    one.post("/continue_generation")
    assert (cached(one, tokens), stored(one, own), cached(other, own)) == (HIT, HIT, HIT)


def test_releasing_memory_and_loading_the_same_weights_loses_no_hit(site, replicas, tokens):
    one, _ = replicas
    assert stored(one, tokens) == 0
    one.post("/release_memory_occupation")
    one.post("/resume_memory_occupation")
    assert stored(one, tokens) == HIT
    update(one, site.models.old)
    assert stored(one, tokens) == HIT


def test_an_update_with_no_flush_leaves_no_old_kv_in_the_engine(site, replicas, tokens):
    one, other = replicas
    assert cached(one, tokens) == 0
    one.post("/update_weights_from_disk", model_path=str(site.models.new), flush_cache=False)
    assert (stored(one, tokens), stored(other, tokens)) == (0, HIT)
    update(other, site.models.new)
    assert stored(other, tokens) == HIT


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_request_that_runs_across_an_update_with_no_flush_stores_no_old_kv(site, replicas, tokens, mode):
    one, other = replicas
    update(other, site.models.new)
    finish = running(one, tokens, 500)
    one.post("/pause_generation", mode=mode)
    one.post("/update_weights_from_disk", model_path=str(site.models.new), flush_cache=False, weight_version=mode)
    one.post("/continue_generation")
    cached(one, tokens)
    answer = finish()
    assert answer["meta_info"]["weight_version"] == mode
    one.flush()
    whole = tokens + answer["output_ids"]
    assert cached(other, whole) == (len(whole) - 1) // PAGE * PAGE


def test_an_update_of_one_tensor_is_followed_while_requests_run_amid_it(site, replicas, tokens):
    one, other = replicas
    assert cached(one, tokens) == 0
    tensors = base64.b64encode(pickle.dumps([(OUTPUT, site.weights["shard"][OUTPUT])])).decode()
    one.post("/begin_weight_update")
    one.post("/update_weights_from_tensor", serialized_named_tensors=[tensors], flush_cache=False)
    assert (cached(one, tokens), cached(one, tokens)) == (0, HIT)
    one.post("/end_weight_update")
    assert stored(one, tokens) == 0
    update(other, site.models.shard)
    assert stored(other, tokens) == HIT


def test_an_update_of_one_shard_changes_the_keys_of_all(site, tokens):
    sharded = site.sharded
    assert (stored(sharded, tokens), stored(sharded, tokens)) == (0, HIT)
    update(sharded, site.models.shard)
    assert (stored(sharded, tokens), stored(sharded, tokens)) == (0, HIT)
    finish = running(sharded, tokens, 100)
    sharded.post("/pause_generation", mode="in_place")
    sharded.post("/update_weights_from_disk", model_path=str(site.models.old), flush_cache=False)
    sharded.post("/continue_generation")
    finish()
    sharded.flush()
    assert stored(sharded, tokens) == HIT


def test_an_update_of_one_stage_changes_the_keys_of_all(site, tokens):
    pipelined = site.pipelined
    assert (stored(pipelined, tokens), stored(pipelined, tokens)) == (0, HIT)
    update(pipelined, site.models.shard)
    assert (stored(pipelined, tokens), cached(pipelined, tokens)) == (0, HIT)
    pipelined.post("/update_weights_from_disk", model_path=str(site.models.old), flush_cache=False)
    assert (stored(pipelined, tokens), stored(pipelined, tokens)) == (0, HIT)


def test_an_untested_version_shares_until_the_first_sign_of_a_change(site, tokens):
    untested, before = site.untested, settled(site.served)
    assert cached(untested, tokens) == 0
    until(lambda: settled(site.served) > before)
    untested.post("/update_weights_from_disk", model_path=str(site.models.new), flush_cache=False)
    untested.flush()
    assert (stored(untested, tokens), stored(untested, tokens)) == (0, 0)


def test_a_backend_that_is_attached_later_shares_by_the_weights_that_are_loaded(site, replicas, tokens):
    one, other = replicas
    assert stored(other, tokens) == 0
    one.detach()
    assert cached(one, tokens) == 0
    one.post("/update_weights_from_disk", model_path=str(site.models.new), flush_cache=False)
    one.attach()
    assert (stored(one, tokens), stored(other, tokens)) == (0, HIT)
    update(other, site.models.new)
    assert stored(other, tokens) == HIT


def test_clearing_the_backend_empties_the_store_and_sharing_goes_on(site, replicas, tokens):
    one, other = replicas
    assert stored(other, tokens) == 0
    one.post("/hicache/storage-backend/clear")
    until(lambda: site.served.client.status().nodes[0].model_bytes["replicas"] == 0)
    assert (stored(other, tokens), stored(one, tokens)) == (0, HIT)


def the_rank(kv):
    return until(lambda: [rank for rank in kv.status().ranks if rank.up and rank.model == "replicas"])[0]


def test_a_server_with_an_address_gets_leases_whose_requests_are_found_by_their_token(site, replicas, tokens):
    (one, _), kv = replicas, site.served.client
    assert (the_rank(kv).device.total, the_rank(kv).grant_bytes) == (4096 // PAGE * PAGE_BYTES, 0)
    leases = [kv.admit(prompt(next(seeds), 1500), 500, salt="ours", ttl=60, model="replicas") for _ in range(2)]
    assert {lease.address for lease in leases} == {one.address}
    for salt in "theirs", "ours":
        with pytest.raises(DeadlineExceeded):
            kv.admit(tokens, 1500, timeout=0.5, model="replicas")
        one.generate([tokens, tokens[1:]], rid=leases[0].request_id, cache_salt=salt).json()
    for lease in kv.admit(tokens, 1500, timeout=30, model="replicas"), *leases:
        kv.release(lease)


def test_a_rank_reports_its_requests_and_pauses_and_the_prompts_that_it_has_had(site, replicas, tokens):
    (one, _), kv = replicas, site.served.client
    finish = running(one, tokens, 1500)
    one.post("/pause_generation", mode="in_place")
    until(lambda: [(rank.running, rank.unavailable) for rank in [the_rank(kv)]] == [(1, "it is paused")])
    assert the_rank(kv).device.held >= 6 * PAGE_BYTES
    one.post("/continue_generation")
    one.post("/abort_request", abort_all=True)
    finish()
    until(lambda: not the_rank(kv).running)
    until(lambda: [hit.cached.device for hit in kv.lookup(tokens, model="replicas")] == [HIT])
    one.flush()
    until(lambda: not any(hit.cached.device for hit in kv.lookup(tokens, model="replicas")))


def test_one_worker_speaks_for_a_server_with_several(site):
    ranks = until(lambda: (ranks := site.served.client.status().ranks) and len(ranks) == 3 and ranks)
    assert {rank.address for rank in ranks} == {server.address for server in (site.one, site.sharded, site.pipelined)}
