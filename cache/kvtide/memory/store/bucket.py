"""The object store behind `--store`, through obstore."""

import errno
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import unquote, urlsplit

import numpy as np

from kvtide.core.host.batches import MOST_PAGES
from kvtide.errors import InputError
from kvtide.memory.vectors import exhaust

if TYPE_CHECKING:
    import obstore.store

FOLDER = "kvtide"  # within the URL. Nothing beside it is touched
MAX_RETRIES = 2
RETRY_S = 3.0
LIST_CHUNK = 1000
# The parts of the library's errors that are safe to show. The rest may quote a URL or a signed request.
CAUSES = re.compile(
    r"status code: (\d{3}[A-Za-z ]*)|<Code>(\w{1,64})</Code>|([A-Z][A-Za-z -]+) \(os error \d+\)"
    r'|message: "(Connection [a-z ]+|Network is unreachable)"|(dns error|timed out|invalid peer certificate)'
)


class Bucket(Protocol):
    """Its methods may be called from any thread. All but the clocks block, and raise OSError."""

    def wall_s(self) -> float: ...
    def monotonic_s(self) -> float: ...

    def get(self, name: str, span: range | None = None) -> memoryview:
        """Return an object, or as much of these bytes as it has. Raises FileNotFoundError if there is none."""

    def read_into(self, name: str, start: int, buffers: Sequence[memoryview]) -> bool:
        """Fill the buffers from this offset of an object, with one request. Returns False if it is too short."""

    def put(self, name: str, data: bytes | memoryview, *, if_absent: bool = False) -> None:
        """Write an object, which appears whole or not at all. With `if_absent` it may raise FileExistsError."""

    def names(self, folder: str, after: str | None = None) -> Iterator[str]:
        """Yield the full names of the objects under a folder, or of those that sort after a name, in any order."""

    def delete(self, name: str) -> None:
        """Delete an object, if it is there."""


class ObjectStore:
    """A `Bucket` at a URL that the settings have checked. Opening it makes no request."""

    wall_s = staticmethod(time.time)
    monotonic_s = staticmethod(time.monotonic)

    def __init__(self, url: str) -> None:
        try:
            import obstore.store
        except ImportError:
            raise InputError("--store needs obstore. Install kvtide[store].") from None
        self._obstore = obstore
        parts = urlsplit(url)
        self._root = Path(unquote(parts.path)) if parts.scheme == "file" else None
        if self._root is None:
            retries: obstore.store.RetryConfig = {
                "max_retries": MAX_RETRIES,
                "retry_timeout": timedelta(seconds=RETRY_S),
            }
            try:
                self._remote = obstore.store.from_url(f"{url.rstrip('/')}/{FOLDER}", retry_config=retries)
            except (obstore.exceptions.BaseError, OSError, ValueError):
                hint = "AWS_*, GOOGLE_* or AZURE_* variables, such as AZURE_STORAGE_ACCOUNT_NAME"
                raise InputError(f"cannot open --store {url}. Check the {hint}.") from None

    def make_folder(self) -> None:
        """Make the folder that a file:// URL names. Later calls fail without it, as its file system may have gone."""
        if self._root:
            self._root.mkdir(0o700, parents=True, exist_ok=True)

    def get(self, name: str, span: range | None = None) -> memoryview:
        with suppress(EOFError), self._errors():
            if span is None:
                return memoryview(self._obstore.get(self._store(), name).bytes())
            return memoryview(self._obstore.get_range(self._store(), name, start=span.start, end=span.stop))
        return memoryview(b"")

    def read_into(self, name: str, start: int, buffers: Sequence[memoryview]) -> bool:
        if self._root is None:
            return scatter(self.get(name, range(start, start + sum(map(len, buffers)))), buffers)
        # obstore cannot read into a buffer, and beside a fast file system the second copy would halve the rate.
        with (self._folder(self._root) / name).open("rb", buffering=0) as file:
            try:
                exhaust(lambda left, done: os.preadv(file.fileno(), left[:MOST_PAGES], start + done), buffers)
            except ConnectionResetError:  # as `exhaust` calls the end of the data
                return False
        return True

    def put(self, name: str, data: bytes | memoryview, *, if_absent: bool = False) -> None:
        with self._errors():
            mode = "create" if if_absent else None
            self._obstore.put(self._store(), name, data, mode=mode, use_multipart=False)  # type: ignore[arg-type]

    def names(self, folder: str, after: str | None = None) -> Iterator[str]:
        with self._errors():
            for chunk in self._obstore.list(self._store(), folder, offset=after, chunk_size=LIST_CHUNK):
                yield from (meta["path"] for meta in chunk)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._errors():
            self._obstore.delete(self._store(), name)

    def _store(self) -> "obstore.store.ObjectStore":
        if self._root is None:
            return self._remote
        return self._obstore.store.LocalStore(self._folder(self._root), automatic_cleanup=True)

    def _folder(self, root: Path) -> Path:
        try:
            (root / FOLDER).mkdir(0o700, exist_ok=True)
        except (FileNotFoundError, FileExistsError):
            raise OSError(errno.ENODEV, f"{root} is missing, or {FOLDER} in it is not a folder") from None
        return root / FOLDER

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Raise the library's errors as OSError, without their text."""
        exceptions = self._obstore.exceptions
        try:
            yield
        except exceptions.AlreadyExistsError:
            raise FileExistsError(errno.EEXIST, "the object exists") from None
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "the bucket or the object does not exist") from None
        except exceptions.BaseError as error:
            text = str(error)
            if "StartTooLarge" in text or "status code: 416" in text:
                raise EOFError from None
            raise OSError(errno.EIO, _cause(text)) from None


def scatter(data: memoryview, buffers: Sequence[memoryview]) -> bool:
    """Copy the data into the buffers, end to end. Returns False if there is too little."""
    source, start = np.frombuffer(data, np.uint8), 0
    if len(source) < sum(map(len, buffers)):
        return False
    for buffer in buffers:
        np.frombuffer(buffer, np.uint8)[:] = source[start : start + len(buffer)]  # numpy copies without the GIL
        start += len(buffer)
    return True


def _cause(text: str) -> str:
    if "BadScheme" in text:
        return "its endpoint is not HTTPS. To allow that, set AWS_ALLOW_HTTP=true, or GOOGLE_ or AZURE_ALLOW_HTTP"
    causes = dict.fromkeys("".join(groups).strip() for groups in CAUSES.findall(text))
    return ", ".join(causes) or "the request has failed. Check the endpoint and the credentials"
