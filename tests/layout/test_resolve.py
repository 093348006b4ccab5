import pytest
from transformers import AutoConfig

from kvtide.errors import InputError
from kvtide.layout.resolve import UNSTATED_SEQ_LEN, resolve_layout

config = AutoConfig.for_model


def resolve(model, kv_dtype="bf16", **settings):
    return resolve_layout(model, kv_dtype=kv_dtype, **settings)


def retention(layout):
    return [(group.kind, group.window, group.layers) for group in layout.groups]


def alternating(window):
    types = ["sliding_attention", "full_attention"] * 2
    return config(
        "ministral", num_hidden_layers=4, layer_types=types, sliding_window=window, max_position_embeddings=32768
    )


@pytest.mark.parametrize(("window", "max_seq_len"), [(32768, 512), (32768, 32768), (64, 64), (64, 63), (40000, None)])
def test_a_window_that_holds_the_longest_sequence_merges_into_full_attention(window, max_seq_len):
    assert retention(resolve(alternating(window), max_seq_len=max_seq_len)) == [("full", None, (0, 1, 2, 3))]


@pytest.mark.parametrize(("window", "max_seq_len"), [(64, 65), (1, 512), (32768, None)])
def test_any_other_window_is_a_group_of_its_own(window, max_seq_len):
    layout = resolve(alternating(window), max_seq_len=max_seq_len)
    assert retention(layout) == [("full", None, (1, 3)), ("window", window, (0, 2))]


def test_chunks_are_clamped_like_windows():
    model = config("llama4_text", num_hidden_layers=4, attention_chunk_size=64)
    assert retention(resolve(model, max_seq_len=65)) == [("full", None, (3,)), ("chunked", 64, (0, 1, 2))]
    assert retention(resolve(model, max_seq_len=64)) == [("full", None, (0, 1, 2, 3))]


def test_the_override_repeats_over_the_layers_and_only_narrows():
    layout = resolve(alternating(64), max_seq_len=512, max_attention_window=[100, 512, 16], sink_tokens=4)
    assert retention(layout) == [
        ("full", None, (1,)),
        ("window", 64, (0,)),
        ("window", 16, (2,)),
        ("window", 100, (3,)),
    ]
    assert [group.sinks for group in layout.groups] == [0, 4, 4, 4]
    assert layout.bytes_per_token == resolve(alternating(64)).bytes_per_token


def test_an_indexer_and_draft_layers_take_pages_but_are_not_in_bytes_per_token():
    model = config("deepseek_v32", num_nextn_predict_layers=1)
    plain, drafting = resolve(model, "fp8"), resolve(model, "fp8", draft_layers=True)
    assert plain.bytes_per_token == drafting.bytes_per_token == 61 * 576
    assert plain.draft_layers == 1
    assert plain.page_bytes == (32 * 61 * 576, 32 * 61 * 128)
    assert drafting.page_bytes == (*plain.page_bytes, 32 * 576, 32 * 128)
    assert drafting.groups[-1].layers == (61,)


def test_a_layer_that_shares_kv_reads_the_last_owner_of_its_type():
    types = ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"]
    layout = resolve(config("gemma4_text", num_hidden_layers=5, layer_types=types, num_kv_shared_layers=2))
    assert layout.shared_layers == ((3, 1), (4, 2))
    assert [group.layers for group in layout.groups] == [(2,), (0, 1)]


def test_state_keeps_the_models_dtype_under_a_quantized_cache():
    model = config("qwen3_next", dtype="float16")
    assert resolve(model, "q4_0").groups[1].state[2:] == ("fp32", "fp16")
    assert resolve(model, "q4_0", dtype="fp32").groups[1].state[2:] == ("fp32", "fp32")


def test_only_a_table_of_positions_limits_the_length():
    assert resolve(config("gpt2")).max_seq_len == resolve(config("gpt2"), max_seq_len=1024).max_seq_len == 1024
    assert resolve(config("llama"), max_seq_len=10**6).max_seq_len == 10**6
    assert resolve(config("bloom")).max_seq_len == UNSTATED_SEQ_LEN


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (config("t5"), {}, "t5: it attends to an encoder"),
        (config("bert"), {}, "bert: it is not among"),
        (config("mimo_v2_flash"), {}, "mimo_v2_flash: it is not among"),
        (config("gemma3_text", use_bidirectional_attention=True), {}, "bidirectional"),
        (config("llama", num_hidden_layers=0), {}, "num_hidden_layers is 0"),
        (config("llama", num_key_value_heads=5), {}, "32 attention heads .* 5 KV heads"),
        (config("gpt_oss", num_nextn_predict_layers=1), {"draft_layers": True}, "draft layers"),
        (config("llama"), {"block_size": 0}, "--block-size is 0"),
        (config("llama", head_dim=80), {"kv_dtype": "q8_0"}, "q8_0.*head_dim is 80"),
        (config("gpt2"), {"max_seq_len": 1025}, "1,024 positions"),
        (config("llama"), {"max_seq_len": 0}, "--max-seq-len is 0"),
        (config("llama"), {"max_attention_window": [64, 0]}, "--max-attention-window is 0"),
        (config("llama"), {"sink_tokens": -1}, "sink tokens is -1"),
        (config("deepseek_v3"), {"max_attention_window": [64]}, "mla attention cannot take one"),
        (config("llama4_text"), {"max_attention_window": [64]}, "chunked attention cannot take one"),
    ],
)
def test_what_cannot_be_sized_rightly_is_refused_by_name(model, settings, cause):
    with pytest.raises(InputError, match=cause):
        resolve(model, **settings)
