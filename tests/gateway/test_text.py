import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from kvtide_service.gateway.hosted.text import AnswerText
from kvtide_service.gateway.vocabulary import Vocabulary
from tiny_tokenizers import prose, tiny_tokenizer


def byte_fallback_tokenizer():
    names = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(
        models.BPE({name: token for token, name in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    return tokenizer


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "byte_fallback"])
def test_the_bytes_of_tokens_end_to_end_are_the_text_that_they_add(kind):
    tokenizer = byte_fallback_tokenizer() if kind == "byte_fallback" else tiny_tokenizer(kind)
    vocabulary = Vocabulary(tokenizer)
    first, *rest = tokenizer.encode(f"a {prose(0, 500)} ǂ\ufffd 𝄞<|im_end|>", add_special_tokens=False).ids
    added = b"".join(vocabulary[token] for token in rest).decode()
    assert tokenizer.decode([first]) + added == tokenizer.decode([first, *rest], skip_special_tokens=False)
    assert vocabulary[10**6] == b""


def first_stop(text, stops, keeps_stop):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end if keeps_stop else end - max(map(len, ending))], True
    return text, False


def test_the_text_is_the_same_however_tokens_cut_its_characters_and_stop_strings():
    rng = random.Random(0)
    for _ in range(3000):
        data = b"".join(rng.choices([b"a", b"b", "é".encode(), "🙂".encode(), b"\xf0\x9f"], k=rng.randrange(12)))
        stops = ["".join(rng.choices("abé🙂", k=rng.randint(1, 4))) for _ in range(rng.randrange(3))]
        keeps_stop = rng.random() < 0.5
        text, sent, left = AnswerText(stops, keeps_stop), "", data
        while not text.stopped and left:
            size = rng.randint(1, 5)
            sent += text.add(left[:size], last=size >= len(left))
            left = left[size:]
        assert (sent, text.stopped) == first_stop(data.decode(errors="replace"), stops, keeps_stop)


def test_only_what_may_become_a_stop_string_is_held_back():
    text = AnswerText(["Observation:"], keeps_stop=False)
    assert [text.add(data) for data in (b"An Ob", b"serv", b"er ", b"\xc3", b"\xa9")] == [
        "An ",
        "",
        "Observer ",
        "",
        "é",
    ]
