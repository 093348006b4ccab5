import functools

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from engines.driver import on_each_device, random_prompts
from engines.hosted import Hosted
from kvtide.core.batch import Sampling
from kvtide.core.pages.footprint import Footprint
from kvtide.core.protocol.shifts import shift_range
from kvtide.engines import hf
from kvtide.engines.hf import LoadedModel
from kvtide.layout.resolve import resolve_layout
from tiny_models import MODELS, WINDOW, build_tiny

BLOCK = 8
# Few tokens, so that prompt look-up finds drafts.
PROMPTS = [np.random.default_rng(length).integers(3, 7, length).tolist() for length in (3, 9, 14, 20)]
NEW = 30


@functools.cache
def tiny(name, device="cpu", **settings):
    """The model to serve, and a second one to ask."""
    model_type, defaults = MODELS[name]
    served, asked = (build_tiny(model_type, defaults | {"vocab_size": 16} | settings) for _ in range(2))
    asked.generation_config.eos_token_id = None
    return LoadedModel(served, "fp32", device), asked


@functools.cache
def _generated(model, prompt, new):
    ids = torch.tensor([prompt])
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False, pad_token_id=0)
    return out[0, -new:].tolist()


def generated(model, prompts, new):
    return [_generated(model, tuple(prompt), new) for prompt in prompts]


def layout_of(model, **settings):
    return resolve_layout(model.config, block_size=BLOCK, kv_dtype="fp32", **settings)


def room_for(layout, tokens, sequences=1):
    return int(sequences * Footprint(layout, 2).sequence_bytes(tokens))


@on_each_device
@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("name", MODELS)
def test_models_match_generate_under_memory_pressure(name, drafts, device):
    model, asked = tiny(name, device)
    layout = layout_of(model)
    pool_bytes = room_for(layout, 50, 2.2)
    with Hosted(model, layout, pool_bytes, 10 * pool_bytes, draft_tokens=drafts, max_prefill_tokens=16) as hosted:
        assert hosted.generate(PROMPTS, NEW, meddle=True) == generated(asked, PROMPTS, NEW)
    counters = hosted.rank.counters
    assert counters["suspensions"] and counters["onboard_bytes"] and not counters["recomputed_tokens"]


@pytest.mark.parametrize(
    ("name", "token_bytes"),
    # What the tiny configs come to, in fp32: (full, windowed). DeepSeek's is its latent, and no K or V.
    [
        ("mistral", (0, 2 * 2 * 2 * 32 * 4)),
        ("gemma", (2 * 2 * 32 * 4, 2 * 2 * 2 * 32 * 4)),
        ("deepseek", (2 * 64 * 4, 0)),
    ],
)
def test_a_pool_holds_the_bytes_that_the_layout_says(name, token_bytes):
    model, layout = tiny(name)[0], layout_of(tiny(name)[0])
    assert layout.bytes_per_token == sum(token_bytes)
    with Hosted(model, layout, 512 * layout.bytes_per_token) as hosted:
        held = []
        hosted.on_step = lambda: held.append(hosted.rank.pool.usage().held)
        hosted.generate([[5] * 64], 2)
        # No page is wider than its tokens: exactly the bytes of the 65 that were run have been written.
        assert int((hosted.pool.bytes.view(torch.int32) != -1).sum()) * 4 == 65 * sum(token_bytes)
    assert held[0] in (blocks * BLOCK * token_bytes[0] + WINDOW * token_bytes[1] for blocks in (8, 9))
    assert 512 <= len(hosted.pool.bytes) / layout.bytes_per_token <= 512 + 2 * BLOCK


def test_a_window_longer_than_the_context_starts_and_generates():
    kinds = ("full_attention", "sliding_attention")
    settings = MODELS["mistral"][1] | {"sliding_window": 32768, "layer_types": list(kinds)}
    model, asked = (build_tiny("ministral", settings | {"max_position_embeddings": 131072}) for _ in range(2))
    model, prompts = LoadedModel(model, "fp32", "cpu"), random_prompts(508)
    layout = resolve_layout(model.config, kv_dtype="fp32", max_seq_len=512)
    with Hosted(model, layout, 512 * layout.bytes_per_token) as hosted:
        assert hosted.generate(prompts, 4) == generated(asked, prompts, 4)


@pytest.mark.parametrize("name", ["mistral", "gemma"])
@pytest.mark.parametrize("window", [2, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1])
def test_every_window_and_context_around_a_block_edge_generates_in_the_least_pool(name, window):
    model, asked = tiny(name, sliding_window=window)
    (tokens,) = generated(asked, [PROMPTS[0]], 2 * BLOCK - 2)
    for max_seq_len in (BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1):
        layout, whole = layout_of(model, max_seq_len=max_seq_len), (PROMPTS[0] + tokens)[:max_seq_len]
        with Hosted(model, layout, Footprint(layout).sequence_bytes(max_seq_len)) as hosted:
            assert hosted.generate([whole[:-3]], 3) == [whole[-3:]]


@pytest.mark.parametrize(("name", "drafts"), [("mistral", 0), ("gemma", 2), ("chunked", 0), ("llama", 2)])
@pytest.mark.parametrize("postpone", [1, 12])
def test_what_a_windowed_or_speculative_model_offloads_comes_back_right_however_late_the_copy(name, drafts, postpone):
    model, asked = tiny(name)
    layout, (first, *others) = layout_of(model), np.random.default_rng(0).integers(3, 9, (4, 41)).tolist()
    pool_bytes = room_for(layout, 72, 1.3)
    with Hosted(model, layout, pool_bytes, 20 * pool_bytes, postpone, draft_tokens=drafts) as hosted:
        (answer,) = hosted.generate([first], 30)
        hosted.generate(others, 8)
        # The prompt's window slid out while the answer was decoded, and the next turn needs the answer's own.
        for prompt in (first, first + answer):
            assert hosted.generate([prompt], 2) == generated(asked, [prompt], 2)
            (entry,) = hosted.entries
            assert entry.hit.host_tokens > 0 or prompt != first
            assert entry.hit.device_tokens + entry.hit.host_tokens >= (len(prompt) - 2) // BLOCK * BLOCK


def shifting(model, layout, prompt, new, keep):
    """Greedy tokens from transformers' own dense cache, shifted by hand with the model's own rotary embedding."""
    start, end = shift_range(layout, keep)
    cache, tokens, fresh = DynamicCache(), [], prompt
    with torch.inference_mode():
        while len(tokens) < new:
            if cache.get_seq_length() + len(fresh) == layout.max_seq_len:
                for number, layer in enumerate(cache.layers):
                    kind = model.config.layer_types[number : number + 1] if "gemma" in model.config.model_type else ()
                    cos, sin = model.model.rotary_emb(layer.keys, torch.tensor([[start - end]]), *kind)
                    x, y = (moved := layer.keys[:, :, end:]).chunk(2, -1)
                    layer.keys = torch.cat([layer.keys[:, :, :start], moved * cos + torch.cat([-y, x], -1) * sin], 2)
                    layer.values = torch.cat([layer.values[:, :, :start], layer.values[:, :, end:]], 2)
            fresh = [int(model(torch.tensor([fresh]), past_key_values=cache).logits[0, -1].argmax())]
            tokens += fresh
    return tokens


@on_each_device
@pytest.mark.filterwarnings("ignore:`past_key_values`")
@pytest.mark.parametrize(("name", "drafts"), [("llama", 0), ("llama", 2), ("gemma", 0)])
def test_a_request_that_keeps_its_start_generates_past_the_context(name, drafts, device):
    model, asked = tiny(name, device)
    layout, prompts = layout_of(model, max_seq_len=45), PROMPTS[2:]
    pool_bytes = room_for(layout, 45, 1.9)
    with Hosted(model, layout, pool_bytes, 10 * pool_bytes, draft_tokens=drafts) as hosted:
        tokens = hosted.generate(prompts, 70, keep=3, meddle=True)
    assert tokens == [shifting(asked, layout, prompt, 70, 3) for prompt in prompts]
    assert hosted.rank.counters["shifts"] >= 4
    assert hosted.rank.counters["suspensions"]


def test_sampling_counts_on_through_shifts_and_so_never_repeats_its_random_numbers(monkeypatch):
    model, sample, counted = tiny("llama")[0], hf.sample, []
    monkeypatch.setattr(hf, "sample", lambda *args: counted.extend(args[2].tolist()) or sample(*args))
    layout = layout_of(model, max_seq_len=16)
    with Hosted(model, layout, room_for(layout, 16)) as hosted:
        hosted.generate([PROMPTS[1]], 40, keep=1, sampling=Sampling(1.0, seed=7))
    assert counted == list(range(9, 49))
