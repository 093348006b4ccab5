"""Values that follow their files while a process runs.

The files are polled. That sees a write in place, an editor's rename and Kubernetes' swap of a link alike.
"""

import asyncio
import logging
import math
import stat
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from kvtide.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")

POLL_S = 0.25
SETTLE_S = 1.0  # for which changed files must stay as they are, since the first half of a file may be valid
RETRY_S = 5.0  # after a failure, whose cause may lie outside the files


class Version(NamedTuple):
    """What tells one state of a file from the next. It is all zeros for a missing file."""

    inode: int = 0
    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0


class Reloaded(Generic[T]):
    """A value that `read` builds from some files. If a later `read` raises, the value stays, and `failure` says why.

    A server keeps its values current with `reloading`. A client, which has no task for that, uses `current`.
    """

    demands: ClassVar[int] = 0  # SIGHUP raises this, and all values are then read at once

    def __init__(self, name: str, files: Iterable[Path | str | None], read: Callable[[], T]) -> None:
        self.name = name
        self.failure = ""
        self.on_change: Callable[[T], None] = lambda value: None  # `reloading` calls it, in the event loop
        paths = [Path(file).expanduser() for file in files if file]
        self._files = [] if any(map(_is_pipe, paths)) else paths  # a pipe can be read only once
        self._read = read
        self._lock = threading.Lock()
        self._demands = Reloaded.demands
        self._seen = self._loaded = self._versions()
        self._seen_s = self._read_s = time.monotonic()
        self._poll_at_s = self._seen_s + POLL_S if self._files else math.inf
        self.value = read()

    @property
    def current(self) -> T:
        if time.monotonic() >= self._poll_at_s:
            self.refresh()
        return self.value

    def refresh(self, *, at_once: bool = False) -> None:
        """Read the files if they have changed, and have settled or `at_once` is set."""
        with self._lock:
            now_s = time.monotonic()
            versions = self._versions()
            if not versions:
                return
            if versions != self._seen:
                self._seen = versions
                self._seen_s = now_s
            demanded = self._demands != Reloaded.demands
            self._demands = Reloaded.demands
            is_due = versions != self._loaded or (self.failure and now_s >= self._read_s + RETRY_S)
            if demanded or (is_due and (at_once or self._has_settled(now_s))):
                self._load(versions)
            self._poll_at_s = now_s + POLL_S

    def _has_settled(self, now_s: float) -> bool:
        """Return whether the files have stopped changing. Their own times count, since a client may poll rarely."""
        changed_s = max(version.changed_ns / 1e9 if version.inode else math.inf for version in self._seen)
        return max(now_s - self._seen_s, time.time() - changed_s) >= SETTLE_S

    def _load(self, versions: list[Version]) -> None:
        value = self.value
        failure = ""
        try:
            value = self._read()
        except InputError as error:
            failure = str(error)
        except Exception as error:  # its message might quote a secret
            failure = f"reading {', '.join(map(str, self._files))} has raised {type(error).__name__}."
        if self._versions() != versions:  # they changed while they were read
            return
        if not failure:
            log.info("reloaded the %s", self.name)
        elif failure != self.failure:
            log.error("cannot reload the %s, so what was read before stays in force: %s", self.name, failure)
        self.value = value
        self.failure = failure
        self._loaded = versions
        self._read_s = time.monotonic()

    def _versions(self) -> list[Version]:
        return [_version(file) for file in self._files]


@asynccontextmanager
async def reloading(values: Iterable[Reloaded[Any]]) -> AsyncIterator[None]:
    """Keep these values current until the block ends."""
    tasks = [asyncio.create_task(_follow(one, one.value)) for one in values]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


async def _follow(reloaded: Reloaded[T], applied: T) -> None:
    while True:
        await asyncio.sleep(POLL_S)
        await asyncio.to_thread(reloaded.refresh)  # a file system may hang
        if reloaded.value is not applied:
            applied = reloaded.value
            try:
                reloaded.on_change(applied)
            except Exception:  # the next change may be one that revokes a token
                log.exception("cannot apply the new %s", reloaded.name)


def _version(file: Path) -> Version:
    try:
        found = file.stat()
    except OSError:
        return Version()
    return Version(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _is_pipe(file: Path) -> bool:
    try:
        return not stat.S_ISREG(file.stat().st_mode)
    except OSError:
        return False
