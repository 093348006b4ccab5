"""The object store behind `--store`, through obstore."""

import errno
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import unquote, urlsplit

from kvtide.core.host.batches import MOST_PAGES
from kvtide.errors import InputError
from kvtide.memory.segments import opened
from kvtide.memory.vectors import exhaust, read_direct, scatter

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
# Errors whose own text does not say what to change, by a word in that text.
ADVICE = {
    "BadScheme": "its endpoint is not HTTPS. To allow that, set AWS_ALLOW_HTTP=true, or GOOGLE_ or AZURE_ALLOW_HTTP",
    "BareRedirect": "the bucket is in another region. Set AWS_REGION",
    "NotPartial": "its server does not answer requests for a range of bytes",
    "EmptySegment": f"an object under {FOLDER}/ has // in its name. Delete it",
    "BadSegment": f"an object under {FOLDER}/ has . or .. or a control character in its name. Delete it",
    "NonUnicode": f"a file under {FOLDER}/ has a name that is not UTF-8. Delete it",
}
VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}  # the prefix of each cloud's environment variables


class Bucket(Protocol):
    """Its methods may be called from any thread. All except the two clocks block, and may raise OSError."""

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
            _clean_environment(VARIABLES[parts.scheme])
            retries: obstore.store.RetryConfig = {
                "max_retries": MAX_RETRIES,
                "retry_timeout": timedelta(seconds=RETRY_S),
            }
            # By default obstore deletes even one object with DeleteObjects, which some S3 servers lack.
            options: dict[str, Any] = {"disable_bulk_delete": True} if parts.scheme == "s3" else {}
            try:
                self._remote = obstore.store.from_url(f"{url.rstrip('/')}/{FOLDER}", retry_config=retries, **options)
            except (obstore.exceptions.BaseError, OSError, ValueError):
                needed = ", and that AZURE_STORAGE_ACCOUNT_NAME is set" if parts.scheme == "az" else ""
                hint = f"Check its name, the {VARIABLES[parts.scheme]}* variables and any file that they name{needed}"
                raise InputError(f"cannot open --store {url}. {hint}.") from None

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
            return scatter(self.get(name, range(start, start + sum(map(len, buffers)))), buffers) == len(buffers)
        # obstore can neither read into a buffer nor bypass the page cache.
        with (self._folder(self._root) / name).open("rb", buffering=0) as file:
            if not _is_cached(file.fileno(), start):
                return read_direct(file.fileno(), start, buffers) == len(buffers)
            try:
                exhaust(lambda left, done: os.preadv(file.fileno(), left[:MOST_PAGES], start + done), buffers)
            except ConnectionResetError:  # `exhaust` raises this at the end of the file
                return False
        return True

    def put(self, name: str, data: bytes | memoryview, *, if_absent: bool = False) -> None:
        with self._errors():
            mode = "create" if if_absent else None
            self._obstore.put(self._store(), name, data, mode=mode, use_multipart=False)  # type: ignore[arg-type]
        if self._root and if_absent:  # obstore syncs no file, and a loss of power must not undo an invalidation
            path = self._root / FOLDER / name
            for synced in path, path.parent, path.parent.parent:
                _sync(synced)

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
        except NotImplementedError:
            raise OSError(errno.ENOTSUP, "kvtide needs conditional writes. Unset AWS_CONDITIONAL_PUT") from None
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # a panic in Rust, whose class cannot be imported
                raise
            raise OSError(errno.EINVAL, "its endpoint, region or credentials are malformed") from None


def _clean_environment(prefix: str) -> None:
    """Strip the variables that obstore reads, and unset the empty ones, as it panics on either.

    A Kubernetes Secret that was made from a file usually ends in a newline.
    """
    for name in [name for name in os.environ if name.startswith(prefix)]:
        if not (value := os.environ[name].strip()):
            del os.environ[name]
        elif name.startswith("AWS_ENDPOINT") and not value.lower().startswith(("http://", "https://")):
            raise InputError(f"{name} should begin with https:// or http://.")
        elif value != os.environ[name]:
            os.environ[name] = value


def _sync(path: Path) -> None:
    with opened(path.resolve(), os.O_RDONLY) as fd:
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
                raise


def _is_cached(fd: int, offset: int) -> bool:
    """Return whether the page cache has this byte of a file, as it may on the node that wrote the file."""
    try:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # or asking would start a read-ahead
        return bool(os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT))
    except OSError:  # it would have to wait, or the file system cannot tell
        return False


def _cause(text: str) -> str:
    for word, advice in ADVICE.items():
        if word in text:
            return advice
    causes = dict.fromkeys("".join(groups).strip() for groups in CAUSES.findall(text))
    return ", ".join(causes) or "the request has failed. Check the endpoint and the credentials"
