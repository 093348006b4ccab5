"""Parallelism, LoRA, sliding windows, drafts and experts, through the connector in a real `vllm serve`."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from benchmarks.peers.vllm_server import Server

from connectors.service import serve_engines, socket_name
from connectors.tiny_models import CACHED, FLAGS, NEW_TOKENS, SHAPE, Tiny, fresh
from gateways import gateway
from serving import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

DP_2 = "--data-parallel-size", "2", "--api-server-count", "1"
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


@contextmanager
def two_ranks(model, *flags):
    with (
        serve_engines(socket_name()) as served,
        Server(served.socket, *FLAGS, *DP_2, *flags, model=model.folder) as vllm,
    ):
        vllm.wait_ready()
        until(lambda: len(served.client.status().ranks) == 2)
        yield SimpleNamespace(served=served, vllm=vllm, model=model)
        print(vllm.log)  # which pytest shows if a test fails


def moves_between_ranks(site, expected, prompt, **options):
    """The first DP rank computes a prompt, and the second loads it. Both answer as `expected` does."""
    assert expected.cached_by(site.vllm, prompt, dp_rank=0, **options) == 0
    wait_for_host_tier(site, prompt, adapter=options.get("model", ""))
    assert expected.cached_by(site.vllm, prompt, dp_rank=1, **options) == CACHED


def wait_for_host_tier(site, tokens, **scope):
    """Until both ranks would find the tokens there, and nowhere else."""
    site.vllm.generate([1], 1, dp_rank=1)  # a step, after which the coordinator knows this rank's weights
    until(lambda: site.vllm.post("/reset_prefix_cache")["success"])
    whole = [len(tokens) // 16 * 16] * 2
    until(lambda: [hit.cached.host for hit in site.served.client.lookup(tokens, **scope)] == whole)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """DP 2 and TP 2, with LoRA and drafts. The model has a layer of full attention, and then one with a window."""
    folder, window = tmp_path_factory.mktemp("dense"), {"sliding_window": 40, "query_pre_attn_scalar": 64}
    model = Tiny.random(folder / "base", "gemma3_text", layer_types=["full_attention", "sliding_attention"], **window)
    adapted = model.with_adapter(folder / "adapter")
    flags = "--tensor-parallel-size", "2", "--speculative-config", json.dumps(DRAFTS)
    flags += "--prefix-cache-retention-interval", "16"  # by default vLLM keeps no window of generated tokens
    with two_ranks(model, *flags, "--enable-lora", "--lora-modules", f"adapter={folder / 'adapter'}") as site:
        site.adapted = adapted
        yield site


def test_shards_and_windows_move_between_dp_ranks(dense):
    moves_between_ranks(dense, dense.model, prompt := fresh())
    assert dense.model.cached_by(dense.vllm, prompt, dp_rank=0) == CACHED
    until(lambda: dense.served.client.status().cache.hit_tokens["host"] >= 2 * CACHED)
    assert "kvtide shares this engine's KV only" not in dense.vllm.log


def test_an_adapter_has_kv_of_its_own(dense):
    prompt = fresh()
    assert dense.adapted.answer(prompt) != dense.model.answer(prompt)
    moves_between_ranks(dense, dense.model, prompt)
    moves_between_ranks(dense, dense.adapted, prompt, model="adapter")


def test_a_gateway_finds_the_adapter_and_calls_the_dp_rank_that_has_its_prefix(dense):
    kv = dense.served.client
    with gateway(dense.served.address) as front:
        assert [model.id for model in front.openai().models.list()] == ["tiny", "adapter"]
        for dp_rank in 0, 1:
            dense.vllm.generate(prompt := fresh(), 1, dp_rank=dp_rank, model="adapter")
            until(lambda prompt=prompt: kv.lookup(prompt, adapter="adapter")[0].cached.device == CACHED)
            # A rank that still counts as loaded would lose the request to the other, which has a hit in the host tier.
            hits = dense.served.wait_idle().cache.hit_tokens["device"]
            body = {"model": "adapter", "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
            answer = front.http.post("/v1/completions", json=body | {"ignore_eos": True, "return_token_ids": True})
            assert answer.json()["choices"][0]["token_ids"] == dense.adapted.answer(prompt)
            until(lambda hits=hits: kv.status().cache.hit_tokens["device"] == hits + CACHED)
        assert front.metric("untokenized_requests_total") == front.metric("requests_without_lease_total") == 0


def test_blocks_that_accepted_and_rejected_drafts_have_filled_are_hit(dense):
    def drafts():
        names = "vllm:spec_decode_num_accepted_tokens_total", "vllm:spec_decode_num_draft_tokens_total"
        return [dense.vllm.metric(name) for name in names]

    before, prompt = drafts(), fresh()
    tokens = prompt + dense.vllm.generate(prompt, 4 * NEW_TOKENS, dp_rank=0)[0]
    accepted, drafted = (now - then for then, now in zip(before, drafts(), strict=True))
    assert 0 < accepted < drafted
    wait_for_host_tier(dense, tokens)
    assert dense.model.cached_by(dense.vllm, tokens, dp_rank=1) == len(tokens) // 16 * 16


def test_an_update_of_a_single_tp_shard_changes_the_keys_of_both(dense, tmp_path):
    half = SHAPE["intermediate_size"] // 2
    updated = [
        dense.model.changed(tmp_path / str(shard.start), lambda layer, at=shard: layer.mlp.up_proj.weight[at].neg_())
        for shard in (slice(half, None), slice(half))
    ]
    prompts = (fresh() for _ in range(20))  # half of one matrix does not change every answer
    prompt = next(one for one in prompts if all(new.answer(one) != dense.model.answer(one) for new in updated))
    moves_between_ranks(dense, dense.model, prompt)
    for new in updated:
        dense.vllm.reload_weights(new.folder)
        moves_between_ranks(dense, new, prompt)
    dense.vllm.reload_weights(dense.model.folder)
    assert dense.model.cached_by(dense.vllm, prompt, dp_rank=1) == CACHED


def test_dp_ranks_that_each_hold_a_part_of_the_experts_share_and_follow_an_update_of_one_part(tmp_path):
    old, prompt = Tiny.random(tmp_path / "old", "mixtral", num_local_experts=4), fresh()
    half = SHAPE["intermediate_size"] // 2
    new = old.changed(tmp_path / "new", lambda layer: layer.mlp.experts.down_proj[..., half:].neg_())
    assert new.answer(prompt) != old.answer(prompt)
    with two_ranks(old) as site:
        moves_between_ranks(site, old, prompt)
        site.vllm.reload_weights(new.folder)  # the first rank's own parameters stay as they were
        moves_between_ranks(site, new, prompt)
        site.vllm.post("/pause")
        site.vllm.post("/resume")
        assert new.cached_by(site.vllm, prompt, dp_rank=0) == CACHED
