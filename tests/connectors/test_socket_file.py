"""Engines in other pods: other users, in other network and pid namespaces, which share only a folder with kvtide."""

import errno
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil
import pytest

from connectors.least import BLOCK, PAGE_BYTES, Engine
from connectors.service import host_pid, serve_engines
from kvtide.errors import InputError
from kvtide_service.actors.host import connectors
from kvtide_service.actors.host.connectors import listen_for_engines
from kvtide_service.net.socket_file import listen_at_file
from kvtide_service.settings.config import Settings
from serving import until

GROUP, TOKENS = 23456, [3] * (4 * BLOCK)
# It loads its modules as root, since they may lie where others cannot read. It then answers each line with its value.
POD = """
import logging, os, sys
import numpy as np
from connectors.least import Engine
from kvtide.core.protocol.host import PrepareStore
from serving import until
import concurrent.futures.thread, numpy.ma
logging.basicConfig(stream=sys.stderr)
path, uid, *groups = sys.argv[1:]
os.setgroups(list(map(int, groups)))
os.setgid(int(uid))
os.setuid(int(uid))
os.environ["HOME"] = "/nonexistent"
engine = Engine(path)
for line in sys.stdin:
    print(eval(line), flush=True)
"""


@pytest.fixture
def path():
    """In a folder that others can reach, unlike pytest's."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder, "run/socket")


@contextmanager
def pod(path, uid, *groups):
    command = ["unshare", "--net", "--pid", "--ipc", "--fork", sys.executable, "-c", POD, path, uid, *groups]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(list(map(str, command)), env=env, text=True, **pipes) as process:

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return process.stdout.readline().strip() or pytest.fail(process.stderr.read())

        process.ask = ask
        try:
            yield process
        finally:
            kill(process)


def kill(pod):
    if pod.poll() is None:
        for engine in psutil.Process(pod.pid).children():
            engine.kill()
        pod.wait()


def can_make_pods():
    if os.geteuid() or not shutil.which("unshare"):
        return False
    return not subprocess.run(["unshare", "--net", "--pid", "--ipc", "--fork", "true"], capture_output=True).returncode


@pytest.mark.engines
@pytest.mark.skipif(not can_make_pods(), reason="it needs root, and the right to make namespaces")
def test_pods_of_the_group_share_kv_across_a_replaced_host_tier_and_any_other_gets_nothing(path):
    with ExitStack() as stack:
        one, other, outsider = (stack.enter_context(pod(path, *ids)) for ids in ((1001, GROUP), (1002, GROUP), (1003,)))
        with serve_engines(str(path), "--socket-group", str(GROUP)) as served:
            assert [engine.ask("os.getpid()") for engine in (one, other)] == ["1", "1"]
            assert one.ask(f"engine.store({TOKENS})") == "True"
            until(lambda: other.ask(f"engine.load({TOKENS}).all()") == "True")
            assert one.ask("engine.kv[:, :4].double().sum()") == other.ask("engine.kv[:, :4].double().sum()")
            for engine in one, other:
                engine.ask("engine.register()")
            until(lambda: len(served.client.status().ranks) == 2)

            until(lambda: "may not use it" in outsider.ask("engine.client._problem or None"))
            has_arena = "'kvtide-arena' in open('/proc/self/maps').read()"
            assert (one.ask(has_arena), outsider.ask(has_arena)) == ("True", "False")
            assert one.ask(f"os.access('{path.parent}', os.W_OK) or os.access('{path}.lock', os.R_OK)") == "False"

            store = f"PrepareStore(0, [bytes(32)], np.array([{PAGE_BYTES}]), None)"
            assert other.ask(f"engine.call(lambda session: session.request({store})).granted") == "True"
            until(lambda: served.client.status().nodes[0].host.in_flight == PAGE_BYTES)
            kill(other)
            until(lambda: not served.client.status().nodes[0].host.in_flight)

            one.ask("(first := engine.client.session)")
            os.kill(host_pid(served), signal.SIGKILL)
            until(lambda: one.ask("engine.client.session not in (None, first)") == "True")
        until(lambda: one.ask("engine.client.session") == "None")
        with serve_engines(str(path), "--socket-group", str(GROUP)):
            assert one.ask(f"engine.store({TOKENS}) and engine.load({TOKENS}).all()") == "True"


def test_only_the_owner_may_open_the_socket_unless_a_group_is_named_whatever_the_umask(path):
    def modes():
        return [stat.S_IMODE(file.stat().st_mode) for file in (path.parent, path, path.with_suffix(".lock"))]

    for umask, group, mode in (0o077, None, 0o600), (0, None, 0o600), (0o077, str(os.getegid()), 0o660):
        before = os.umask(umask)
        try:
            listen_at_file(path, group).close()
        finally:
            os.umask(before)
        assert modes() == [0o755, mode, 0o600]


def test_a_stale_socket_is_replaced_and_a_live_one_is_not_even_if_it_accepts_nobody(path, monkeypatch):
    monkeypatch.setattr(connectors, "SOCKET_BUSY_S", 0)
    listen_at_file(path, None).close()
    with listen_for_engines(str(path), None) as live:
        live.listen(0)
        for _ in range(3):  # the first call fills its backlog
            with pytest.raises(InputError, match="another process listens"):
                listen_for_engines(str(path), None)
        live.accept()[0].close()
        with socket.socket(socket.AF_UNIX) as caller:
            caller.connect(str(path))
            live.accept()[0].close()


def test_a_socket_that_another_kvtide_has_bound_and_does_not_listen_at_yet_is_left_to_it(path, monkeypatch):
    def chmod(file, mode):
        if file == path:
            with pytest.raises(OSError, match=os.strerror(errno.EADDRINUSE)):
                listen_at_file(path, None)
            tried.append(file)

    tried = []
    monkeypatch.setattr(Path, "chmod", chmod)
    listen_at_file(path, None).close()
    assert tried


@pytest.mark.parametrize("kind", ["file", "link"])
def test_whatever_else_lies_at_the_path_is_kept(path, kind):
    path.parent.mkdir(0o755)
    (data := path.with_name("data")).write_text("kept")
    path.symlink_to(data) if kind == "link" else data.rename(path)
    with pytest.raises(InputError, match="not a socket"):
        listen_for_engines(str(path), None)
    assert path.read_text() == "kept"


@pytest.mark.parametrize("mode", [0o775, 0o1777])
def test_neither_side_uses_a_folder_in_which_others_could_replace_the_socket(path, mode, caplog):
    with listen_at_file(path, None):
        path.parent.chmod(mode)
        with pytest.raises(InputError, match="others may write"):
            listen_for_engines(str(path), None)
        with closing(Engine(str(path)).client):
            assert "others may write" in caplog.text


def test_a_group_that_cannot_apply_is_refused(path):
    with pytest.raises(InputError, match="has no group 'no-such-group'"):
        listen_for_engines(str(path), "no-such-group")
    with pytest.raises(InputError, match="needs a socket file"):
        Settings.load({"engine": "none", "socket_group": "7"})
    for group in "", "-1", 1 << 32, True, "a b":
        with pytest.raises(InputError, match="--socket-group cannot be"):
            Settings.load({"engine": "none", "socket": str(path), "socket_group": group})
    assert Settings.load({"engine": "none", "socket": str(path), "socket_group": 0}).socket_group == "0"
