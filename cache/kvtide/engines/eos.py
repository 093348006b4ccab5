"""The tokens that end a model's answers."""

import logging
from typing import Any, TypeVar

from pydantic import BaseModel, RootModel, StrictInt, ValidationError

from kvtide.errors import InputError
from kvtide.layout.files import find_file, read_json
from kvtide.layout.resolve import load_config

log = logging.getLogger(__name__)


class _Config(BaseModel):
    """config.json or generation_config.json."""

    eos_token_id: StrictInt | list[StrictInt] | None = None
    text_config: "_Config | None" = None

    def eos_ids(self) -> list[int]:
        own = [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []
        return own + (self.text_config.eos_ids() if self.text_config else [])


class _Token(BaseModel):
    content: str


class _TokenizerConfig(BaseModel):
    """tokenizer_config.json or special_tokens_map.json."""

    eos_token: str | _Token | None = None
    added_tokens_decoder: dict[int, _Token] = {}


class _AddedToken(_Token):
    id: int


class _TokenizerModel(BaseModel):
    vocab: dict[str, int] | list[tuple[str, float]]  # a unigram model lists its pieces in the order of their ids


class _Tokenizer(BaseModel):
    """tokenizer.json."""

    added_tokens: list[_AddedToken] = []
    model: _TokenizerModel


_Vocabulary = RootModel[dict[str, int]]
_File = TypeVar("_File", bound=BaseModel)


def read_eos_tokens(model: str) -> tuple[int, ...]:
    """Return every EOS token that a model's generation config, config or tokenizer names.

    They often disagree. A chat fine-tune may keep its base model's configs, and name the end of a turn only in its
    tokenizer. The defaults of transformers' classes do not count, since they may be ordinary tokens of this model.
    """
    configs = [_read(model, name, _Config) for name in ("generation_config.json", "config.json")]
    ids = [token for config in configs if config for token in config.eos_ids()] + _tokenizer_eos_ids(model)
    vocab_size = load_config(model).get_text_config(decoder=True).vocab_size
    return tuple(token for token in dict.fromkeys(ids) if 0 <= token < vocab_size)


def _tokenizer_eos_ids(model: str) -> list[int]:
    """Read the JSON files directly, because many tokenizers can be built only by running the model's own code."""
    found = (_read(model, name, _TokenizerConfig) for name in ("tokenizer_config.json", "special_tokens_map.json"))
    configs = [config for config in found if config]
    vocabulary = _vocabulary(model)
    for config in configs:
        vocabulary |= {token.content: token_id for token_id, token in config.added_tokens_decoder.items()}
    ids = []
    for config in configs:
        text = config.eos_token.content if isinstance(config.eos_token, _Token) else config.eos_token
        if text in vocabulary:
            ids.append(vocabulary[text])
        elif text:
            log.warning("the EOS token %r will not stop answers, because no JSON file of %s gives its id", text, model)
    return ids


def _vocabulary(model: str) -> dict[str, int]:
    if tokenizer := _read(model, "tokenizer.json", _Tokenizer):
        vocab = tokenizer.model.vocab
        ids = vocab if isinstance(vocab, dict) else {piece: token_id for token_id, (piece, _) in enumerate(vocab)}
        return ids | {token.content: token.id for token in tokenizer.added_tokens}
    files = (_read(model, name, _Vocabulary) for name in ("vocab.json", "added_tokens.json"))
    return {text: token_id for file in files if file for text, token_id in file.root.items()}


def _read(model: str, name: str, kind: type[_File]) -> _File | None:
    file = find_file(model, name)
    if file is None:
        return None
    content: Any = read_json(file)
    if not isinstance(content, dict):
        raise InputError(f"{file} should hold a JSON object. Use the file that the model is published with.")
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{file} has an invalid {first['loc'][0]}: {first['msg']}.") from error
