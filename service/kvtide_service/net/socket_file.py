"""A unix socket as a file, for engines in other network namespaces. Its mode decides who may connect."""

import errno
import fcntl
import grp
import os
import socket
import stat
from contextlib import ExitStack, suppress
from pathlib import Path

from kvtide.errors import InputError
from kvtide_service.net.listeners import BACKLOG


def check_folder(path: Path) -> None:
    """Raise InputError if others could put a socket of their own in this one's place, and so be taken for kvtide."""
    if path.parent.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise InputError(
            f"others may write to {path.parent}, and so could replace the socket. "
            "Put it in a folder that only kvtide's user can write."
        )


def listen_at_file(path: Path, group: str | None) -> socket.socket:
    """Listen for this user, and for the group if there is one. A socket at which nobody listens is replaced.

    Raises OSError with EADDRINUSE while another process listens there, or is about to.
    """
    gid = _group_id(group) if group else None
    with suppress(FileExistsError):
        path.parent.mkdir(0o755, parents=True)
        path.parent.chmod(0o755)  # whatever the umask
    check_folder(path)
    with ExitStack() as stack, ExitStack() as unless_listening:
        # Between the test of an old socket and the call of `listen`, no other kvtide may do the same. The lock is a
        # file that engines cannot open, because any reader of the folder could hold a lock on that for ever.
        lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove_if_stale(path)
        except BlockingIOError:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE)) from None
        sock = unless_listening.enter_context(socket.socket(socket.AF_UNIX))
        sock.bind(str(path))
        if gid is not None:
            try:
                os.chown(path, -1, gid)
            except PermissionError:
                raise InputError(
                    f"kvtide's user is not in the group {group}. Add it, or change --socket-group."
                ) from None
        path.chmod(0o600 if gid is None else 0o660)
        sock.listen(BACKLOG)  # until now every connection was refused, whatever the file's mode
        sock.setblocking(False)
        unless_listening.pop_all()
    return sock


def _remove_if_stale(path: Path) -> None:
    """The file stays if a process listens there, even a frozen one. If its backlog is full, raises BlockingIOError."""
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise InputError(f"{path} is not a socket. Remove it, or set another --socket.")
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()


def _group_id(group: str) -> int:
    try:
        return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise InputError(f"this node has no group {group!r}. Give --socket-group its number.") from None
