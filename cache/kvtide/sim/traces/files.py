"""Opening a trace's files, which may be compressed."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

_OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}


def inner_suffix(path: Path) -> str:
    """The suffix that tells the format: `.csv` for `trace.csv` and for `trace.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def open_text(path: Path) -> IO[str]:
    opener = _OPENERS.get(path.suffix.lower(), Path.open)
    stream: IO[str] = opener(path, "rt", encoding="utf-8-sig", newline="")
    return stream
