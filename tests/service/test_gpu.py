"""The whole service, with two ranks that share a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from engines.driver import random_prompts, reference
from serving import serve, until
from tiny_models import save_tiny

pytestmark = pytest.mark.gpu

ON_A_GPU = "--device", "cuda", "--ranks", 2
# 16 KiB a token, so that a prompt is a store large enough to pack.
WIDE = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}


def test_two_ranks_match_generate_with_hits_in_both_tiers_and_suspensions(tiny_llama):
    prompts = random_prompts(*range(20, 32))
    sizes = "--device-tokens", 160, "--block-size", 8, "--host-size", "64MiB"
    with serve("--model", tiny_llama, "--dtype", "fp32", *ON_A_GPU, *sizes) as served, ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda tokens: served.client.generate(tokens, 60, ignore_eos=True), prompts))
        results += [served.client.generate(tokens, 60, ignore_eos=True) for tokens in (*prompts, prompts[-1])]
        served.wait_idle()
    expected = reference(tiny_llama, prompts, 60)
    assert [result.tokens for result in results] == [*expected, *expected, expected[-1]]
    assert sum(result.suspensions for result in results) > 0
    assert any(result.cached.host for result in results) and results[-1].cached.device


def test_packed_blocks_give_the_same_tokens_after_an_offload_and_after_a_suspension(tmp_path):
    # In bf16 rounding depends on the batch, so every run is alone, and computes only the prompt's last token.
    (prompt,), options = random_prompts(1025), {"max_new_tokens": 700, "ignore_eos": True}
    sizes = "--device-tokens", 4096, "--host-size", "1GiB"
    with serve("--model", save_tiny("llama", tmp_path, **WIDE), "--dtype", "bf16", *ON_A_GPU, *sizes) as served:
        client = served.client
        client.generate(prompt, 1)
        stayed = client.generate(prompt, **options)
        client.offload(prompt)
        until(lambda: client.lookup(prompt)[0].cached.host == 1024)
        assert client.status().nodes[0].counters["packed_pages"] == 32

        stream = client.stream(prompt, request_id="moved", **options)
        next(stream)
        client.suspend("moved")
        until(lambda: not any(rank.device.held or rank.device.in_flight for rank in client.status().ranks))
        client.resume("moved")
        *_, (_, moved) = stream
        ranks = served.wait_idle().ranks
    assert (stayed.cached.device, moved.cached.host, moved.suspensions) == (1024, 1024, 1)
    assert moved.tokens == stayed.tokens
    assert not any(rank.counters["recomputed_tokens"] or rank.counters["failed_copies"] for rank in ranks)


def test_packed_blocks_give_the_same_tokens_from_the_disk_after_a_restart_and_through_an_export(tmp_path):
    (prompt,), options = random_prompts(1025), {"max_new_tokens": 50, "ignore_eos": True}
    model = "--model", save_tiny("llama", tmp_path / "model", **WIDE), "--dtype", "bf16", "--device", "cuda"
    sizes = "--device-tokens", 4096, "--host-size", "1GiB", "--disk-path", tmp_path / "disk", "--disk-size", "1GiB"
    with serve(*model, *sizes) as served:
        served.client.generate(prompt, 1)
        stayed = served.client.generate(prompt, **options)
    with serve(*model, *sizes) as served:
        client = served.client
        restored = client.generate(prompt, **options)
        assert client.status().nodes[0].counters["disk_read_bytes"] < 0.8 * 1024 * (16 << 10)
        parts = list(client.export_kv(prompt))
        client.invalidate(salt="")
        assert client.import_kv(parts) == 1024
        imported = client.generate(prompt, **options)
    assert (restored.cached.disk, imported.cached.host) == (1024, 1024)
    assert restored.tokens == imported.tokens == stayed.tokens
