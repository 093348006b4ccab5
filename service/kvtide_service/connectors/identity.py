"""Naming weights by their content, since a name or a path can come to mean other weights."""

import hashlib
import json
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from kvtide.core.keys import Key, digest

log = logging.getLogger(__name__)

WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
CONFIGS = ("config.json", "adapter_config.json", "preprocessor_config.json", "hf_quant_config.json", "params.json")

Stamp = tuple[tuple[Path, int, int, int], ...]  # each file, with its inode, size and time of change


def stamp_of(name: str, revision: str | None = None) -> Stamp:
    """The files of a model or an adapter, in a folder or in Hugging Face's cache. Empty if it has no weights here."""
    try:
        path = Path(name).expanduser()
        if not path.exists():
            found = (try_to_load_from_cache(name, config, revision=revision) for config in CONFIGS)
            path = next(Path(config).parent for config in found if isinstance(config, str))
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        if not any(file.suffix in WEIGHTS for file in files):
            return ()
        stats = ((file, file.stat()) for file in files if file.suffix in WEIGHTS or file.name in CONFIGS)
        return tuple((file, stat.st_ino, stat.st_size, stat.st_ctime_ns) for file, stat in stats)
    except (OSError, ValueError, StopIteration):
        return ()


def content_digest(stamp: Stamp) -> Key:
    with ThreadPoolExecutor() as threads:
        return digest(*threads.map(_file_digest, (file for file, *_ in stamp)))


def weights_digest(name: str, revision: str | None, stated: str) -> Key:
    """One that no other process arrives at, if the content cannot be known."""
    if stated:
        return digest(b"stated", stated.encode())
    if stamp := stamp_of(name, revision):
        return content_digest(stamp)
    log.warning(
        "kvtide finds no weight files for %r, so only this process can reuse its KV. "
        "To share it, name their content with the connector's option `weights`.",
        name,
    )
    return private_key()


def settings_digest(*settings: object) -> Key:
    return digest(json.dumps(settings, default=str).encode())


def private_key() -> Key:
    return os.urandom(32)


def _file_digest(file: Path) -> bytes:
    blob = file.resolve()
    if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", blob.name):
        return bytes.fromhex(blob.name)  # Hugging Face's cache names a large file by its SHA-256
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()
