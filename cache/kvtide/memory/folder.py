"""The disk tier's folder: who owns it, and its Memo. See docs/disk.md."""

import fcntl
import os
import secrets
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from kvtide.core.messages import NO_MEMO, Memo
from kvtide.errors import InputError
from kvtide.memory.segments import aligned, opened, write_at
from kvtide.memory.vectors import CHECKSUM_BYTES, checksum

FORMAT = 1
LOCK_S = 5.0  # a host tier that was killed just now may still have the lock


class Folder:
    """A folder of kvtide's own within the one that the operator named, locked for as long as this is open."""

    def __init__(self, parent: Path) -> None:
        parent = Path(os.path.expandvars(parent))  # so that nodes with one file system can each have their own
        self.path = parent / f"kvtide-{FORMAT}"
        try:
            self._lock = self._take(parent)
        except OSError as error:
            raise InputError(f"cannot use --disk-path {parent}: {error.strerror}.") from None
        self.name, self.memo, self.memo_bytes = secrets.token_hex(8), NO_MEMO, 0
        if stored := self._read("memo"):
            self.name, version, holders, tenants, epochs = stored
            self.memo = Memo(version, holders, tenants, np.frombuffer(epochs, "<i8"), *self._read("engines"))

    def close(self) -> None:
        os.close(self._lock)

    def encode(self, memo: Memo) -> dict[str, bytes]:
        """The contents of its files, by name. What only engines behind a connector need is in one of its own."""
        files: dict[str, object] = {"engines": [memo.secret, memo.model_keys]} if memo.secret else {}
        files["memo"] = [self.name, memo.version, memo.holders, memo.tenants, memo.epochs.astype("<i8").tobytes()]
        bodies = {name: msgpack.packb(fields) for name, fields in files.items()}
        return {name: checksum(name.encode(), memoryview(body)) + body for name, body in bodies.items()}

    def replace_memo(self, encoded: dict[str, bytes]) -> None:
        """When this returns, it outlasts a loss of power."""
        for name, content in encoded.items():
            with opened(self.path / "memo.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
                write_at(fd, 0, [memoryview(content)])
                os.fsync(fd)
            (self.path / "memo.new").replace(self.path / name)
        with opened(self.path, os.O_RDONLY) as fd:
            os.fsync(fd)

    def _read(self, name: str) -> tuple[Any, ...]:
        """The fields of one of the Memo's files, or none if it is missing or damaged."""
        with suppress(OSError), opened(self.path / name, os.O_RDONLY) as fd:
            stored = memoryview(os.read(fd, os.fstat(fd).st_size))
            self.memo_bytes += aligned(len(stored))
            if checksum(name.encode(), stored[CHECKSUM_BYTES:]) == stored[:CHECKSUM_BYTES]:
                return tuple(msgpack.unpackb(stored[CHECKSUM_BYTES:], use_list=False))
        return ()

    def _take(self, parent: Path) -> int:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        for other in parent.glob("kvtide-*"):
            if (version := other.name.removeprefix("kvtide-")).isdecimal() and int(version) > FORMAT:
                raise InputError(f"{other} was written by a newer kvtide. Upgrade, or delete it.")
        self.path.mkdir(0o700, exist_ok=True)
        if not stat.S_ISDIR((found := self.path.lstat()).st_mode) or found.st_uid != os.geteuid():
            raise InputError(f"{self.path} is not a folder of this user's. Set --disk-path to another.")
        self.path.chmod(0o700)
        lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        deadline_s = time.monotonic() + LOCK_S
        while time.monotonic() < deadline_s:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
            time.sleep(0.05)
        os.close(lock)
        raise InputError(f"another kvtide is using {parent}. Give each service and each node its own --disk-path.")
