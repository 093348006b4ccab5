"""A service with no hosted model, started from any environment."""

import os
import secrets
import signal
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import serving

ROOT = Path(__file__).parents[2]
PYTHON = sys.executable if find_spec("ray") else str(ROOT / ".venv/bin/python")


def socket_name():
    return f"kvtide-test-{secrets.token_hex(6)}"


@contextmanager
def serve_engines(socket, *arguments, host_size="256MiB", env=os.environ, **options):
    """An engine's environment lacks Ray, and has another version of the engine on its path."""
    if sys.executable != PYTHON:
        env = env | {"PYTHONPATH": os.pathsep.join(str(ROOT / part) for part in ("cache", "service", "proto"))}
    flags = "--engine", "none", "--socket", socket, "--host-size", host_size, *arguments
    with (
        patch.object(serving, "KVTIDE", [PYTHON, *serving.KVTIDE[1:]]),
        serving.serve(*flags, env=env, **options) as served,
    ):
        served.socket = socket
        yield served


def host_pid(served):
    return serving.until(lambda: (nodes := served.client.status().nodes) and nodes[0].incarnation and nodes[0].pid)


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        threads = list(Path(f"/proc/{pid}/task").iterdir())  # each stops only when it next runs
        serving.until(lambda: all(map(_is_stopped, threads)))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def _is_stopped(thread):
    with suppress(OSError):
        return "T (stopped)" in (thread / "status").read_text()
    return True  # it has exited


def settled(served):
    """Wait until no copy is under way and nothing is held, and return the bytes that the host tier has."""

    def cached():
        tiers = [node.host for node in served.client.status().nodes]
        return [tier.cached for tier in tiers if tier.total and tier.free + tier.cached == tier.total]

    return serving.until(cached)[0]
