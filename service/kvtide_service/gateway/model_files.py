"""Loading each model's tokenizer and chat template, and again when a new version has others."""

import asyncio
import gc
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvtide.errors import InputError
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.gateway.prompts import Prompts
from kvtide_service.gateway.served import ServedModels, has_ranks
from kvtide_service.settings.files import read_file
from kvtide_service.settings.gateway import GatewaySettings

log = logging.getLogger(__name__)

MODEL_FIELD = "{model}"  # in --tokenizer and --chat-template

_thread = ThreadPoolExecutor(1, "load-tokenizer")  # transformers cannot be imported by several at once


class Files(NamedTuple):
    """Everything that a model's `Prompts` depend on. It is the key under which they are cached."""

    name: str
    source: str
    tokenizer: str
    engine: str
    max_seq_len: int
    is_alone: bool  # it is the only model, so settings without `{model}` apply to it


class ModelFiles:
    """Applies --tokenizer and --chat-template.

    A value that contains `{model}` applies to each model for which that path exists. Any other value applies only while
    there is a single model.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        self._tokenizer = settings.tokenizer
        self._template_path = str(settings.chat_template or "")
        is_plain = settings.chat_template and MODEL_FIELD not in self._template_path
        self._template = _read_template(Path(self._template_path)) if is_plain else None
        self._has_plain = bool(is_plain or (self._tokenizer and MODEL_FIELD not in self._tokenizer))
        self._loading: dict[Files, asyncio.Future[Prompts | None]] = {}

    def load(self, served: ServedModels, model: pb.Description) -> "asyncio.Future[Prompts | None]":
        """Return the prompts of the model's main version. Those of its other versions are loaded ahead of need."""
        main, *others = self._files_of(served, model)
        if new := [files for files in (main, *others) if files not in self._loading]:
            wanted = {files for one in served.by_name.values() for files in self._files_of(served, one)} | {main}
            self._loading = {files: loading for files, loading in self._loading.items() if files in wanted}
            for files in dict.fromkeys(new):
                self._loading[files] = asyncio.get_running_loop().run_in_executor(_thread, self._load, files)
        return self._loading[main]

    def forget(self) -> None:
        self._loading = {}

    def _files_of(self, served: ServedModels, model: pb.Description) -> list[Files]:
        is_alone = self._has_plain and sum(map(has_ranks, served.by_name.values())) == 1
        versions: list[pb.Description | pb.Version] = [model, *model.versions]
        return [
            Files(model.served_name, one.tokenizer_source, one.tokenizer, one.engine, model.max_seq_len, is_alone)
            for one in versions
        ]

    def _load(self, files: Files) -> Prompts | None:
        if self._has_plain and not files.is_alone:
            log.warning("with several models, --tokenizer and --chat-template apply only if they have %s", MODEL_FIELD)
        plain = self._tokenizer if files.is_alone and MODEL_FIELD not in self._tokenizer else ""
        if not (source := plain or _path_for(files.name, self._tokenizer) or files.source):
            log.warning("%r has no tokenizer, so only prompts of token ids are placed by their prefixes", files.name)
            return None
        try:
            path = _path_for(files.name, self._template_path)
            template = _read_template(Path(path)) if path else self._template if files.is_alone else None
            prompts = Prompts(source, files.max_seq_len, template, files.engine)
        except Exception as error:  # transformers raises errors of every kind
            log.error("cannot load the tokenizer of %r. Check --tokenizer and --chat-template: %s", source, error)
            return None
        if problem := prompts.template.syntax_error():
            log.error("the chat template of %r is not valid Jinja, so no chat is tokenized: %s", files.name, problem)
        gc.freeze()  # or each full collection would walk transformers, and hold up every stream
        return prompts


def _path_for(name: str, pattern: str) -> str:
    """Return the pattern's path for a served name, if it exists. No name leads out of the pattern's folder."""
    if MODEL_FIELD not in pattern or ".." in name.split("/"):
        return ""
    path = Path(str(Path(pattern).expanduser()).replace(MODEL_FIELD, name.strip("/")))
    with suppress(OSError):  # the name may be too long
        return str(path) if path.exists() else ""
    return ""


def _read_template(path: Path) -> str:
    try:
        template = read_file(path).decode()
    except UnicodeDecodeError:
        raise InputError(f"the chat template {path} is not UTF-8 text.") from None
    if not template.strip():
        raise InputError(f"the chat template {path} is empty.")
    return template
