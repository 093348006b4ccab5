"""The disk tier's folder: its lock, and its saved KeyState.

The folder is named `kvtide-FORMAT`, and one of a later format is refused. Besides the segments (see `segments`) it has:

    lock     Empty. The host tier holds it with flock.
    memo     The tier's name; the KeyState's version; the names of the tiers that were sent it; the tenants; and the
             epochs, as little-endian int64 triples of mask, bits and serial. A tenant's index in the list is its
             number in the labels, and `*` marks a number that is not in use.
    engines  Only with `--engine none`. The secret behind the leases' salts; and pairs of a digest of loaded weights
             and their model key.

The last two hold the XXH3-128 of the file's name and the rest of the file, and then their fields as a msgpack list.
"""

import errno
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

from kvtide.core.protocol.host import NO_KEY_STATE, KeyState
from kvtide.errors import InputError
from kvtide.memory.segments import opened, write_at
from kvtide.memory.vectors import CHECKSUM_BYTES, aligned, checksum

FORMAT = 1
LOCK_S = 5.0  # a host tier that was killed just now may still have the lock


def key_state_files(key_state: KeyState) -> set[str]:
    return {"memo", "engines"} if key_state.secret else {"memo"}


class Folder:
    """A folder of kvtide's own within the one that the operator named, locked for as long as this is open.

    With `later`, nothing is created or locked until `take_again`.
    """

    def __init__(self, parent: Path, *, later: bool = False) -> None:
        parent = Path(os.path.expandvars(parent))  # so that nodes with one file system can each have their own
        self.path = parent / f"kvtide-{FORMAT}"
        real_path = Path(os.path.realpath(self.path))
        self._mount_point = next(path for path in real_path.parents if os.path.ismount(path))
        self._lock: int | None = None
        self.name = secrets.token_hex(8)
        self.key_state = NO_KEY_STATE
        self.key_state_bytes = 0
        if later:
            return
        try:
            self._lock = self._take(parent, LOCK_S)
        except OSError as error:
            raise InputError(f"cannot use --disk-path {parent}: {error.strerror}.") from None
        if stored := self._read("memo"):
            self.name, version, holders, tenants, epochs = stored
            self.key_state = KeyState(version, holders, tenants, np.frombuffer(epochs, "<i8"), *self._read("engines"))

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None

    def is_locked(self) -> bool:
        """Return whether the lock is held, and its file has been neither deleted nor replaced."""
        with suppress(OSError):
            return self._lock is not None and os.path.samestat(os.fstat(self._lock), (self.path / "lock").lstat())
        return False

    def take_again(self) -> None:
        """Make the folder if it is missing, and lock it. Raises OSError."""
        self.close()
        if not os.path.ismount(self._mount_point):  # or the pages would fill the file system beneath it
            raise OSError(errno.ENODEV, f"{self._mount_point} is no longer mounted")
        try:
            self._lock = self._take(self.path.parent, 0)
        except InputError as error:
            raise OSError(errno.EACCES, str(error).rstrip(".")) from None

    def encode(self, key_state: KeyState) -> dict[str, bytes]:
        """Return the contents of a KeyState's files, by name. What only connectors need is in a file of its own."""
        files: dict[str, object] = {"engines": [key_state.secret, key_state.model_keys]} if key_state.secret else {}
        epochs = key_state.epochs.astype("<i8").tobytes()
        files["memo"] = [self.name, key_state.version, key_state.holders, key_state.tenants, epochs]
        bodies = {name: msgpack.packb(fields) for name, fields in files.items()}
        return {name: checksum(name.encode(), memoryview(body)) + body for name, body in bodies.items()}

    def replace_key_state(self, encoded: dict[str, bytes]) -> None:
        """Replace the KeyState's files, so that the new ones outlast a loss of power."""
        for name, content in encoded.items():
            with opened(self.path / "memo.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
                write_at(fd, 0, [memoryview(content)])
                os.fsync(fd)
            (self.path / "memo.new").replace(self.path / name)
        with opened(self.path, os.O_RDONLY) as fd:
            os.fsync(fd)

    def _read(self, name: str) -> tuple[Any, ...]:
        """Return the fields of one of the KeyState's files, or none if it is missing or damaged."""
        with suppress(OSError), opened(self.path / name, os.O_RDONLY) as fd:
            stored = memoryview(os.read(fd, os.fstat(fd).st_size))
            self.key_state_bytes += aligned(len(stored))
            if checksum(name.encode(), stored[CHECKSUM_BYTES:]) == stored[:CHECKSUM_BYTES]:
                return tuple(msgpack.unpackb(stored[CHECKSUM_BYTES:], use_list=False))
        return ()

    def _take(self, parent: Path, wait_s: float) -> int:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        for other in parent.glob("kvtide-*"):
            if (version := other.name.removeprefix("kvtide-")).isdecimal() and int(version) > FORMAT:
                raise InputError(f"{other} was written by a newer kvtide. Upgrade, or delete it.")
        self.path.mkdir(0o700, exist_ok=True)
        if not stat.S_ISDIR((found := self.path.lstat()).st_mode) or found.st_uid != os.geteuid():
            raise InputError(f"{self.path} is not a folder of this user's. Set --disk-path to another.")
        self.path.chmod(0o700)
        lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        deadline_s = time.monotonic() + wait_s
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
            if time.monotonic() >= deadline_s:
                break
            time.sleep(0.05)
        os.close(lock)
        raise InputError(f"another kvtide is using {parent}. Give each service and each node its own --disk-path.")
