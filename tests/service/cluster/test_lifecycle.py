"""Starting and stopping: what the service touches, and what it leaves."""

import ipaddress
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from kvtide_service import Unavailable
from kvtide_service.net.listeners import listen
from kvtide_service.reaper import reaped_folder
from serving import alive, answer, kvtide, prompt, ray_folders, serve_checking, small_model, until


def holders_of(arena_inode):
    def holds(process):
        try:
            return f" {arena_inode} " in "".join(
                line for line in Path(f"/proc/{process.pid}/maps").open() if "kvtide-arena" in line
            )
        except OSError:
            return False

    return [process for process in psutil.process_iter() if holds(process)]


def arena_of(pid):
    return next(
        line.split()[4] for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "kvtide-arena" in line
    )


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_embedded_service_listens_and_connects_on_loopback_only(tmp_path):
    calls, home = tmp_path / "calls", tmp_path / "home"
    home.mkdir()
    strace = (
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-s0",
        "-e",
        "trace=bind,connect,sendto,sendmsg,sendmmsg",
        "-o",
        calls,
    )
    with serve_checking("--device-tokens", 256, prefix=strace, env=os.environ | {"HOME": str(home)}) as served:
        assert served.client.generate([1, 2], 5).tokens == answer([1, 2], 5)
        listening = [
            c.laddr.ip for p in served.descendants() for c in p.net_connections() if c.status == psutil.CONN_LISTEN
        ]
        served.descendants()[0].terminate()
        assert served.process.wait(60) == 0

    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    addressed = re.findall(r'(\w+)\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls.read_text())
    assert {"bind", "connect"} <= {call for call, _ in addressed}
    assert len(listening) >= 5
    assert [address for address in listening + [address for _, address in addressed] if not is_loopback(address)] == []
    assert not (home / ".ray").exists()


def test_ctrl_c_drains_and_leaves_no_process_memory_or_file():
    files = {*Path("/dev/shm").iterdir()}
    with (
        serve_checking("--device-tokens", 4096, "--host-size", "8MiB", "--drain-s", 60) as served,
        ThreadPoolExecutor() as threads,
    ):
        kv, processes = served.client, served.descendants()
        arena = arena_of(kv.status().nodes[0].pid)
        folders = ray_folders(processes)
        lease = kv.admit([1], 4095, ttl=60)
        waiting = threads.submit(kv.generate, prompt(1, 50), 100)
        until(lambda: kv.status().waiting)

        os.killpg(served.process.pid, signal.SIGINT)  # as a terminal does
        until(lambda: not kv.status().ready)
        with pytest.raises(Unavailable, match="draining"):
            kv.generate([1], 1)
        kv.release(lease)
        assert waiting.result().tokens == answer(prompt(1, 50), 100)
        assert served.process.wait(60) == 0
        assert "Traceback" not in served.log
    assert not [process for process in processes if alive(process)]
    assert not holders_of(arena)
    assert folders and not any(Path(folder).exists() for folder in folders)
    assert {*Path("/dev/shm").iterdir()} <= files


def test_a_crash_leaves_no_process_memory_or_file():
    with serve_checking("--device-tokens", 256, "--host-size", "8MiB") as served:
        processes, arena = served.descendants(), arena_of(served.client.status().nodes[0].pid)
        folders = ray_folders(processes)
        assert [process.nice() for process in holders_of(arena)] == [os.nice(0)] * 2
        served.process.kill()
        until(lambda: not any(map(alive, processes)))
    assert not holders_of(arena)
    assert folders and not any(Path(folder).exists() for folder in folders)


def test_a_start_removes_the_folders_of_dead_services_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in "kvtide-dead/kvtide.lock", "kvtide-other/notes":
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    with reaped_folder() as running, reaped_folder():
        assert Path(running, "kvtide.lock").exists() and len(list(tmp_path.iterdir())) == 3
    assert [path.name for path in tmp_path.iterdir()] == ["kvtide-other"]


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_a_listener_on_an_ipv6_socket_takes_ipv4_too():
    with listen(("::ffff:127.0.0.1", 0)) as listener:
        socket.create_connection(("127.0.0.1", listener.getsockname()[1]), 30).close()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--rank", "2"], "No such option: --rank"),
        (["--ranks", "two"], "--ranks cannot be 'two'"),
        (["--host-size", "40 gigs"], "--host-size cannot be '40 gigs': it should be a size"),
        (["--listen", "0.0.0.0:50051"], "loopback"),
        (["--engine", "none", "--no-prefix-reuse"], "each engine decides"),
        (["--listen", "50051"], "HOST:PORT"),
        (["--model", "./no/such/model"], "no/such/model"),
        (["--device-tokens", "3"], "cannot hold one block"),
    ],
)
def test_a_wrong_setting_gives_one_clear_line(tmp_path, arguments, cause):
    ran = kvtide("serve", "--model", small_model(tmp_path), "--listen", "127.0.0.1:0", *arguments)
    (line,) = ran.stderr.splitlines()
    assert ran.returncode and cause in line


def test_a_port_in_use_gives_one_clear_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = kvtide("serve", "--model", small_model(tmp_path), "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    (line,) = ran.stderr.splitlines()
    assert ran.returncode and "already in use" in line


def test_the_client_and_the_help_load_neither_torch_nor_ray():
    script = "import sys, kvtide, kvtide_service.cli; print({'torch', 'ray', 'transformers'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
    assert "--host-size" in kvtide("serve", "--help", env=os.environ | {"COLUMNS": "200", "NO_COLOR": "1"}).stdout
