import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtide_service.gateway.encoder import Encoder, TooLong
from tiny_tokenizers import FRAGMENTS, KINDS, WORDS, prose, tiny_tokenizer

CUT_KINDS = sorted(KINDS.keys() - {"t5"})


class Counted:
    """A tokenizer that counts the characters that it is given."""

    def __init__(self, kind):
        self._tokenizer = tiny_tokenizer(kind)
        self.chars = self.calls = 0

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def encode_batch_fast(self, texts, **options):
        self.calls += 1
        self.chars += sum(map(len, texts))
        return self._tokenizer.encode_batch_fast(texts, **options)


def awkward(rng):
    """Added tokens, parts of them, and runs that are longer than a piece's context."""
    fragment = rng.choice(FRAGMENTS if rng.random() < 0.05 else [*WORDS, *" " * 20])
    if rng.random() < 0.1:
        return fragment[: rng.randrange(len(fragment) + 1)]
    return fragment * rng.randrange(300 // len(fragment)) if rng.random() < 0.01 else fragment


@pytest.mark.parametrize("kind", KINDS)
def test_each_turn_of_a_text_that_grows_and_is_edited_has_the_tokenizers_own_tokens(kind):
    tokenizer, rng = tiny_tokenizer(kind), random.Random(kind)
    encoder = Encoder(tiny_tokenizer(kind), piece_chars=1)
    for _ in range(60):
        text = ""
        for _ in range(8):
            keep = rng.randrange(len(text) + 1) if rng.random() < 0.2 else len(text)
            text = text[:keep] + "".join(awkward(rng) for _ in range(rng.randrange(80)))
            special = rng.random() < 0.5
            assert (
                encoder.encode(text, "ann", special).tolist() == tokenizer.encode(text, add_special_tokens=special).ids
            )


@pytest.mark.parametrize("kind", CUT_KINDS)
def test_the_next_turn_tokenizes_little_more_than_what_is_new(kind):
    tokenizer, history = Counted(kind), prose(0, 12_000)
    encoder = Encoder(tokenizer, piece_chars=256)
    encoder.encode(history, "ann")
    tokenizer.chars = 0
    encoder.encode(history + prose(1, 50), "ann")
    assert 0 < tokenizer.chars < len(history) / 10


def test_a_new_text_reaches_the_tokenizer_in_batches_that_it_can_spread_over_its_threads():
    tokenizer = Counted("qwen")
    Encoder(tokenizer, piece_chars=256).encode(prose(0, 3000), "ann", limit=100_000)
    assert tokenizer.chars / tokenizer.calls > 10 * 256


def test_one_owners_text_costs_another_owner_as_much():
    tokenizer, text = Counted("qwen"), prose(0, 3000)
    encoder = Encoder(tokenizer)
    encoder.encode(text, "ann")
    cold = tokenizer.chars
    encoder.encode(text, "ann")
    assert tokenizer.chars == cold
    encoder.encode(text, "bob")
    assert tokenizer.chars == 2 * cold


@pytest.mark.parametrize("text", ["a long token " * 2000, "".join(f"{number}the " for number in range(5000))], ids=len)
def test_a_text_with_a_token_across_every_cut_has_the_same_tokens_after_a_few_passes(text):
    tokenizer = Counted("llama2")
    assert Encoder(tokenizer).encode(text, "ann").tolist() == tokenizer.encode(text, add_special_tokens=False).ids
    assert tokenizer.chars < 4 * len(text)


def test_the_cache_stays_within_its_bytes_while_threads_share_it():
    tokenizer, texts = tiny_tokenizer("qwen"), [prose(seed % 12, 1500) for seed in range(24)]
    encoder = Encoder(tiny_tokenizer("qwen"), piece_chars=256, cache_bytes=100_000)

    def right(text):
        return encoder.encode(text, "ann").tolist() == tokenizer.encode(text, add_special_tokens=False).ids

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(right, texts))
    tracemalloc.start()
    for text in texts[:6]:
        encoder.encode(text, "bob")
    used_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 50_000 < used_bytes < 110_000


@pytest.mark.parametrize("text", [prose(0, 20_000), "x" * 200_000], ids=len)
def test_a_text_far_past_the_limit_is_refused_after_its_start(text):
    tokenizer = Counted("qwen")
    with pytest.raises(TooLong):
        Encoder(tokenizer).encode(text, "ann", limit=1000)
    assert tokenizer.chars < len(text) / 5
