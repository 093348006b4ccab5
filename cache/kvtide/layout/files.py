"""Reading a model's own files, so that a broken one is refused by name."""

import json
import os
from pathlib import Path
from typing import Any

from kvtide.errors import InputError


def local_folder(model: str) -> Path | None:
    """The folder of a model that is given as a folder or a config.json. None for a hub name."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    return path.parent if path.is_file() else None


def find_file(model: str, name: str) -> Path | None:
    """One of a model's files, downloaded if `model` is a hub name. None if the model has no such file."""
    if name == "config.json" and (given := Path(model).expanduser()).is_file():
        return given  # whatever its own name
    if folder := local_folder(model):
        # A link whose target is gone is a broken file, not an absent one.
        return folder / name if os.path.lexists(folder / name) else None
    from transformers.utils.hub import cached_file

    try:
        found = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    except OSError as error:
        raise InputError(f"cannot download {name} of {model}: {gist(error)}.") from error
    return Path(found) if found else None


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(
            f"cannot read {file}: {error.strerror}. Set --model to a hub name, a model's folder or its config.json."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{file}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}).") from error


def gist(error: Exception) -> str:
    """The first sentence of a library's message, on one line."""
    return " ".join(str(error).split()).split(". ")[0].split(" If ")[0].rstrip(".")[:300]
