"""KVCache on a GPU, where its host tier packs."""

import pytest
import torch

from kvtide import KVCache
from kvtide.layout.groups import Group, Layout
from kvtide.ops.rope import Rope

pytestmark = pytest.mark.gpu

TOKENS = 2048
LAYOUT = Layout((Group("full", (0, 1), 8, 128),), 32, "bf16", 4096, 256)
ROPE = Rope({0: 100.0 ** -torch.linspace(0, 1, 64)})


@pytest.fixture
def cache():
    with (
        torch.inference_mode(),
        KVCache(LAYOUT, device_tokens=TOKENS + 32, host_bytes=1 << 30, device="cuda", rope=ROPE) as cache,
    ):
        yield cache


def filled(cache, token):
    """A sequence and its KV, of which every fourth block spans too many exponents to pack."""
    kv = torch.randn(2, 2, TOKENS, 8, 128, generator=torch.Generator().manual_seed(token))
    kv.unflatten(2, (-1, 32))[:, :, ::4] **= 21
    kv, sequence = kv.to("cuda", torch.bfloat16), cache.open([token] * TOKENS)
    step = cache.extend([sequence])
    for layer, planes in enumerate(kv):
        cache.write(step, layer, *planes)
    cache.commit(step)
    return sequence, kv


def held(cache, sequence):
    return torch.stack([torch.stack(cache.read(sequence, layer, torch.bfloat16)) for layer in range(2)])


def test_a_suspended_sequence_is_packed_and_comes_back_bit_for_bit(cache):
    sequence, kv = filled(cache, 1)
    cache.suspend(sequence)
    assert 0.8 < cache.usage().host.held / kv.nbytes < 0.85
    cache.close(filled(cache, 2)[0])
    assert cache.resume(sequence) is None
    assert sequence.cached.host == TOKENS
    assert torch.equal(held(cache, sequence), kv)


def test_an_evicted_prompt_comes_back_from_the_host_tier_after_both_tiers_have_shrunk(cache):
    sequence, kv = filled(cache, 1)
    cache.close(sequence)
    cache.close(filled(cache, 2)[0])
    cache.shrink(device_bytes=kv.nbytes, host_bytes=4 * kv.nbytes)
    again = cache.open([1] * (TOKENS + 1))
    assert again.cached.host == TOKENS
    assert torch.equal(held(cache, again), kv)


def test_a_shift_rotates_keys_and_moves_values_as_they_are(cache):
    sequence, kv = filled(cache, 1)
    assert cache.shift(sequence, 0, 1000) is None
    kv = kv[:, :, 1000:]
    kv[0, 0] = ROPE.rotate(0, kv[0, 0], -1000)
    assert torch.equal(held(cache, sequence), kv)
