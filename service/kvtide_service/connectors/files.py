"""Digests of a model's or an adapter's files. A name or a path is not enough, since its weights can be replaced."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from kvtide.core.pages.keys import Key, digest

WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
CONFIGS = ("config.json", "adapter_config.json", "preprocessor_config.json", "hf_quant_config.json", "params.json")

Stamp = tuple[tuple[Path, int, int, int], ...]  # each file, with its inode, size and time of change


def stamp_of(name: str, revision: str | None = None) -> Stamp:
    """List a model's or an adapter's files, in a folder or in Hugging Face's cache. Empty if none has weights."""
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


def weights_digest(name: str, revision: str | None, stated: str, loaded_after_s: float) -> Key | None:
    """Return the digest of files that an engine loaded after `loaded_after_s`, or None if they have changed since."""
    if stated:
        return digest(b"stated", stated.encode())
    try:
        stamp = stamp_of(name, revision)
        content = content_digest(stamp) if stamp else None
        changed = any(_changed_s(file) > loaded_after_s for file, *_ in stamp)
    except OSError:
        return None
    return None if changed else content


def configs_digest(name: str, revision: str | None, *names: str) -> Key:
    """Return the digest of those of a model's config files that have these names."""
    return content_digest(tuple(file for file in stamp_of(name, revision) if file[0].name in names))


def _changed_s(file: Path) -> float:
    """Return when the bytes at this path last changed. A snapshot in Hugging Face's cache never changes."""
    target = file.resolve()
    if target.parent.name == "blobs":
        return 0
    links = (part for part in (file, *file.absolute().parents) if part.is_symlink())
    return max(part.lstat().st_ctime for part in (target, target.parent, *links))


def _file_digest(file: Path) -> bytes:
    blob = file.resolve()
    if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", blob.name):
        return bytes.fromhex(blob.name)  # Hugging Face's cache names a large file by its SHA-256
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()
