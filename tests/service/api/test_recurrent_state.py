"""A hybrid model in the real service, with the checking engine, which verifies each state that it starts from."""

from kvtide_service import Cached
from serving import answer, prompt, serve, small_model

LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


def test_an_answers_snapshot_is_exported_alone_and_comes_back_from_the_host_tier(tmp_path):
    model = small_model(
        tmp_path, model_type="qwen3_next", num_hidden_layers=4, num_key_value_heads=1, head_dim=8, **LINEAR
    )
    flags = "--engine", "checking", "--device", "cpu", "--ranks", 1, "--device-tokens", 8192, "--host-size", "64MiB"
    with serve("--model", model, *flags) as served:
        kv, tokens = served.client, prompt(0, 1000)
        kv.wait_ready(timeout=60)
        tokens += kv.generate(tokens, 40).tokens
        parts = list(kv.export_kv(tokens))
        snapshot_bytes = sum(len(part.data) for part in parts) - 1024 * kv.status().bytes_per_token
        assert 1 < snapshot_bytes / (3 * 2 * 32 * 32 * 4) < 2  # of three recurrent layers, with their convolutions
        kv.invalidate(salt="")
        assert kv.lookup(tokens)[0].cached == Cached()
        assert kv.import_kv(parts) == 1024
        result = kv.generate(tokens, 20)
        assert (result.cached, result.tokens) == (Cached(host=1024), answer(tokens, 20))
