"""The folder of a Ray that kvtide starts, and a process that removes both of them however kvtide ends.

Ray's agents outlive a killed driver by minutes, and its folder for good.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

MARK = "RAY_TMPDIR"  # each process of that Ray has the folder in this variable, and no other process does
PREFIX = "kvtide-"
LOCK = "kvtide.lock"
MAX_FOLDER_BYTES = 40  # a socket's path has at most 107, and Ray adds the rest
KILL_S = 10.0
POLL_S = 0.02


@contextmanager
def reaped_folder() -> Iterator[str]:
    """Yield a new folder within TMPDIR. It and the marked processes go when the block ends or this process dies."""
    _remove_abandoned(Path(tempfile.gettempdir()))
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=PREFIX, ignore_cleanup_errors=True))
        lock = stack.enter_context(Path(folder, f"{LOCK}.new").open("w"))
        fcntl.flock(lock, fcntl.LOCK_EX)
        Path(lock.name).rename(Path(folder, LOCK))  # so that nobody finds it before it is locked
        short_name = folder
        if len(os.fsencode(folder)) > MAX_FOLDER_BYTES:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            short_name = f"/proc/{os.getpid()}/fd/{descriptor}"
        # Its own session keeps it from a signal to our process group. Leaving the block closes its input, and waits.
        command = [sys.executable, "-P", __file__, folder, short_name]
        stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        yield short_name


def _remove_abandoned(parent: Path) -> None:
    """Remove the folders of services that were killed together with their reapers, as a whole container is."""
    for path in parent.glob(f"{PREFIX}*/{LOCK}"):
        with suppress(OSError):
            if path.parent.lstat().st_uid == os.geteuid():
                with path.open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path.parent)


def _kill_marked(mark: str) -> bool:
    """Kill the processes that have this mark. Returns whether there were any."""
    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == mark:
                process.kill()
                found = True
    return found


def _reap(folder: str, mark: str) -> None:
    sys.stdin.read()
    deadline_s = time.monotonic() + KILL_S
    while _kill_marked(mark) and time.monotonic() < deadline_s:
        time.sleep(POLL_S)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(*sys.argv[1:])
