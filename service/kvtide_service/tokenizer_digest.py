"""Where a model's tokenizer is, and its digest, which tells whether two models mean the same by each token id."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache

from kvtide.core.pages.keys import digest

FAST_TOKENIZER = "tokenizer.json"
OTHER_VOCABULARIES = ("*.model", "tokenizer.model.*", "*.tiktoken", "tekken.json", "vocab.*", "added_tokens.json")


def absolute_model(name: str) -> str:
    """Return a name that means this model in any working folder, since ranks and callers each have their own."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


def tokenizer_digest(name: str, revision: str | None = None) -> bytes:
    """Return the digest of the vocabulary of a hub name, a folder or a file in one. It is empty if there is none.

    It leaves out the tokenizer's settings and the layout of its JSON, since saving a checkpoint changes those.
    """
    try:
        folder = _folder(name, revision)
        if (folder / FAST_TOKENIZER).is_file():
            return _fast_tokenizer_digest(folder / FAST_TOKENIZER)
        files = sorted({file for pattern in OTHER_VOCABULARIES for file in folder.glob(pattern)})
        return digest(*(file.read_bytes() for file in files)) if files else b""
    except (OSError, ValueError, LookupError, TypeError):  # no frontend can load a tokenizer from there either
        return b""


def _folder(name: str, revision: str | None) -> Path:
    path = Path(name).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    cached = try_to_load_from_cache(name, FAST_TOKENIZER, revision=revision)
    if isinstance(cached, str):
        return Path(cached).parent
    # A hosted engine downloads no tokenizer, and the digest must not change once a frontend has done so.
    return Path(snapshot_download(name, revision=revision, allow_patterns=[FAST_TOKENIZER, *OTHER_VOCABULARIES]))


def _fast_tokenizer_digest(file: Path) -> bytes:
    tokenizer = json.loads(file.read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, dict):
        texts = {token_id: text for text, token_id in vocabulary.items()}
    else:  # Unigram lists each token with its score
        texts = {token_id: text for token_id, (text, _) in enumerate(vocabulary)}
    for added in tokenizer["added_tokens"]:
        texts[added["id"]] = added["content"]
    return digest(json.dumps(sorted(texts.items())).encode())
