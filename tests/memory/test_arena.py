import ctypes
import errno
import os
import socket
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from kvtide.memory import arena as arena_module
from kvtide.memory.arena import Arena

SLAB = 37 * 4096

CREATOR = """
import socket, sys
from kvtide.memory.arena import Arena
arena, link = Arena.create(int(sys.argv[2]), 3), socket.socket(fileno=int(sys.argv[1]))
arena.commit(1)
arena.slab(1)[:] = 7
socket.send_fds(link, [b"torch" if "torch" in sys.modules else b"small"], [arena.fd])
link.recv(1)
"""

MAPPER = """
import sys
from kvtide.memory.arena import Arena
arena = Arena(int(sys.argv[1]), int(sys.argv[2]), 3)
print(arena.slab(1).min(), flush=True)
sys.stdin.read()
"""


def refuse_advice(monkeypatch, code):
    def madvise(*_):
        ctypes.set_errno(code)
        return -1

    monkeypatch.setattr(arena_module, "_madvise", madvise)


def watch_for_release(fd):
    """A stream that has something to read once the kernel has destroyed the file. It does not keep the file alive."""
    libc, delete_self = ctypes.CDLL(None), 0x400
    watcher = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    assert libc.inotify_add_watch(watcher, f"/proc/self/fd/{fd}".encode(), delete_self) >= 0
    return os.fdopen(watcher, "rb", buffering=0)


def test_an_odd_size_costs_exactly_that_size_one_slab_at_a_time():
    with closing(Arena.create(SLAB, 11)) as arena:
        for slab in range(11):
            assert arena.committed_bytes() == slab * SLAB
            arena.commit(slab)
        arena.bytes[:] = 1
        assert arena.committed_bytes() == len(arena.bytes) == 11 * SLAB


def test_committing_a_slab_again_keeps_its_bytes():
    with closing(Arena.create(SLAB, 2)) as arena:
        arena.slab(1)[:] = 9
        arena.commit(1)
        assert (arena.slab(1) == 9).all()


def test_other_threads_run_while_a_slab_is_committed():
    slab_bytes, seen = 64 << 20, set()
    with closing(Arena.create(slab_bytes, 2)) as arena:
        grower = threading.Thread(target=lambda: [arena.commit(slab) for slab in range(2)])
        grower.start()
        while grower.is_alive():
            seen.add(arena.committed_bytes())
    assert any(size % slab_bytes for size in seen)


def test_a_refused_commit_raises_with_the_cause(monkeypatch):
    refuse_advice(monkeypatch, errno.ENOMEM)
    with closing(Arena.create(SLAB, 1)) as arena, pytest.raises(OSError, match="slab 0") as refusal:
        arena.commit(0)
    assert refusal.value.errno == errno.ENOMEM


def test_a_kernel_without_the_populate_advice_still_commits(monkeypatch):
    refuse_advice(monkeypatch, errno.EINVAL)
    with closing(Arena.create(SLAB, 3)) as arena:
        arena.commit(2)
        assert arena.committed_bytes() == SLAB


@pytest.mark.parametrize("slab", [-1, 2])
def test_a_slab_outside_the_arena_is_refused(slab):
    with closing(Arena.create(SLAB, 2)) as arena, pytest.raises(IndexError):
        arena.commit(slab)


@pytest.mark.parametrize(("slab_bytes", "slabs"), [(0, 1), (4097, 1), (4096, -1)])
def test_an_impossible_shape_is_refused(slab_bytes, slabs):
    with pytest.raises(ValueError, match="cannot make"):
        Arena.create(slab_bytes, slabs)


def test_a_mapper_with_the_wrong_shape_is_refused():
    with closing(Arena.create(SLAB, 2)) as arena, pytest.raises(ValueError, match="not 3 slabs"):
        Arena(arena.fd, SLAB, 3)


def test_an_arena_may_have_no_slabs():
    with closing(Arena.create(SLAB, 0)) as arena, closing(Arena(os.dup(arena.fd), SLAB, 0)) as mapped:
        assert len(mapped.bytes) == mapped.committed_bytes() == 0


@pytest.mark.parametrize("size", [SLAB, 3 * SLAB])
def test_no_holder_can_resize_the_arena(size):
    with closing(Arena.create(SLAB, 2)) as arena, pytest.raises(PermissionError):
        os.ftruncate(arena.fd, size)


def test_a_view_outlives_close_and_the_memory_goes_with_it():
    arena = Arena.create(SLAB, 1)
    view = arena.slab(0)
    with watch_for_release(arena.fd) as released:
        arena.close()
        arena.close()
        view[:] = 1
        assert not released.read(64)
        del view
        assert released.read(64)


def test_killing_the_creator_and_the_mappers_leaves_nothing_behind():
    def start(script, fd, **pipes):
        return subprocess.Popen([sys.executable, "-c", script, str(fd), str(SLAB)], pass_fds=[fd], **pipes)

    ours, theirs = socket.socketpair()
    with start(CREATOR, theirs.fileno()) as creator, ours:
        theirs.close()
        footprint, (fd,), _, _ = socket.recv_fds(ours, 5, 1)
        creator.kill()
    assert footprint == b"small"
    assert Path(f"/proc/self/fd/{fd}").readlink().name.startswith("memfd:")
    with watch_for_release(fd) as released:
        with start(MAPPER, fd, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as mapper:
            os.close(fd)
            assert mapper.stdout.readline() == b"7\n"
            assert not released.read(64)
            mapper.kill()
        assert released.read(64)
