"""Small tokenizers, trained on the spot, with the pipelines of real models."""

import json
import random
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
ODD_TOKENS = [
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<Both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("tide", single_word=True),
    AddedToken("of the sea", normalized=False),
    AddedToken("a long token " * 8, normalized=False),
    AddedToken("\n\n\n", normalized=False),
]
WORDS = ["the", "of", "sea", "tide", "tides", "a", "cache", "block", "token", "Rank", "it's", "we'll", "1", "12345"]
WORDS += ["3.14", "x_y", "()", "...", "café", "cafe\u0301", "İ", "ﬁn"]
WORDS += ["你好", "世界", "。", "🙂", "👩‍👩‍👧", "ΟΔΟΣ", "▁", "\r\n", "\n", "\t", "\u00a0", "  "]
FRAGMENTS = [*WORDS, *SPECIAL, *(token.content for token in ODD_TOKENS)]

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONFIG = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def prose(seed, words):
    rng = random.Random(seed)
    return "".join(rng.choice(WORDS) + rng.choice([" ", " ", " ", ""]) for _ in range(words))


def _byte_level(prefix_space=False, words=None):
    split = [pre_tokenizers.Split(Regex(words), "isolated")] if words else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=not words)
    return pre_tokenizers.Sequence([*split, to_bytes])


_SPACES = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
_FOLDED = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()])

# name -> (model, normalizer, pre-tokenizer). Without a split into words, tokens span spaces.
KINDS = {
    "gpt2": ("bytes", None, _byte_level()),
    "roberta": ("bytes", None, _byte_level(prefix_space=True)),
    "qwen": ("bytes", normalizers.NFC(), _byte_level(words=LLAMA3_WORDS)),
    "llama2": ("characters", _SPACES, None),
    "mistral": ("characters", None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "folded": ("characters", _FOLDED, pre_tokenizers.Metaspace(prepend_scheme="always")),
    "t5": ("unigram", normalizers.NFKC(), pre_tokenizers.Metaspace()),
}


@cache
def _trained(kind):
    model, normalizer, pre_tokenizer = KINDS[kind]
    tokenizer = Tokenizer(models.Unigram() if model == "unigram" else models.BPE(byte_fallback=model == "characters"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    options = {"special_tokens": SPECIAL, "show_progress": False}
    if model == "unigram":
        trainer = trainers.UnigramTrainer(vocab_size=200, unk_token="<unk>", **options)
    elif model == "bytes":
        trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    else:
        trainer = trainers.BpeTrainer(vocab_size=400, **options)
    tokenizer.train_from_iterator((prose(seed, 30) for seed in range(100)), trainer)
    tokenizer.decoder = decoders.ByteLevel() if model == "bytes" else decoders.Metaspace()
    single = "<s> $A </s>" if kind in ("roberta", "t5") else "<s> $A"
    tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.add_tokens(ODD_TOKENS)
    return tokenizer.to_str()


def tiny_tokenizer(kind):
    return Tokenizer.from_str(_trained(kind))


def save_chat_tokenizer(folder, tokenizer=None):
    (tokenizer or tiny_tokenizer("qwen")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(CONFIG))
    (folder / "chat_template.jinja").write_text(CHATML)
    return folder
