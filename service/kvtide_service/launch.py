"""Starting the service from a Python program, such as the driver of a Ray job.

The coordinator is a child process. So it shares no interpreter lock with the program, and touches neither its Ray nor
its signals, logging or environment.
"""

import json
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, Self, Unpack

from kvtide.errors import InputError, advice_for
from kvtide_service.client.channel import Access
from kvtide_service.client.sync import Client

PARENT_POLL_S = 0.5
STOP_S = 30.0  # beyond the drain, after which a coordinator that has not exited is killed


class StartedService:
    """A service that `start_service` has started. It stops with `stop`, with its `with` block, or with the program."""

    def __init__(self, address: str, process: "subprocess.Popen[bytes]", drain_s: float) -> None:
        self.address = address
        self._process = process
        self._drain_s = drain_s
        self._clients = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def client(self, **access: Unpack[Access]) -> Client:
        """Return a new client, which is closed when the service stops."""
        return self._clients.enter_context(Client(self.address, **access))

    def stop(self) -> None:
        """Give open requests `drain_s`, and return once the ranks and the host tiers are released."""
        self._clients.close()
        _stop(self._process, self._drain_s)


def start_service(*, timeout_s: float | None = None, **settings: Any) -> StartedService:
    """Start `kvtide serve` with these settings, and return once it listens. Raises InputError if it cannot start.

    If this process has called `ray.init`, the service joins that cluster, with this job's runtime environment.
    Call it on one of the cluster's nodes, and not through Ray Client. Otherwise it starts a Ray of its own.

    It takes every GPU of the cluster, or the first `ranks` of them, which must be free. It logs to standard error.
    `listen` is by default any free port of loopback. For clients on other nodes, give this node's address, and tokens.
    """
    from kvtide_service.settings.config import Settings  # pydantic is slow to import

    if unknown := settings.keys() - Settings.model_fields.keys():
        raise TypeError(f"unknown setting {min(unknown)!r}; `kvtide serve --help` lists them")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # for an engine of the program's own
    defaults = {"listen": "127.0.0.1:0"}
    if "ray" in sys.modules and (ray := sys.modules["ray"]).is_initialized() and "ray_address" not in settings:
        if ray.util.client.ray.is_connected():
            raise InputError("kvtide cannot start through Ray Client. Call it from a task, or a job, on the cluster.")
        context = ray.get_runtime_context()
        defaults["ray_address"] = context.gcs_address
        environment["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps({"runtime_env": dict(context.runtime_env)})
    try:
        checked = Settings.load(defaults | settings)
    except ModuleNotFoundError as error:
        raise InputError(advice_for(error)) from None

    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as answers:
        try:  # Its own session keeps Ctrl-C from it: the program decides when it stops.
            command = [sys.executable, "-P", "-m", __name__, str(writer)]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=environment, pass_fds=[writer], start_new_session=True
            )
        finally:
            os.close(writer)
        try:
            assert process.stdin
            pickle.dump((checked, os.getpid()), process.stdin)
            process.stdin.close()
            waiting = select.poll()
            waiting.register(answers)
            if not waiting.poll(None if timeout_s is None else 1000 * timeout_s):
                raise TimeoutError(f"kvtide has not started within {timeout_s:g} s")
            answer = json.loads(answers.readline() or "{}")
            if "address" not in answer:
                raise InputError(answer.get("error", "kvtide has exited while it started. Its log says why."))
        except BaseException:
            _stop(process, 0)
            raise
    return StartedService(answer["address"], process, checked.drain_s)


def _stop(process: "subprocess.Popen[bytes]", drain_s: float) -> None:
    process.terminate()
    try:
        process.wait(drain_s + STOP_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _serve(answers: int) -> None:
    """The child. It gets its settings on standard input, and answers with its address or with why it cannot start."""

    def answer(**fields: str) -> None:
        with suppress(BrokenPipeError):
            os.write(answers, f"{json.dumps(fields)}\n".encode())

    os.set_inheritable(answers, False)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as the command does
    settings, parent = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_stop_with, args=(parent,), daemon=True).start()
    try:
        from kvtide_service.commands.serve import serve

        serve(settings, lambda address: answer(address=address))
    except (InputError, ModuleNotFoundError) as error:
        cause = advice_for(error) if isinstance(error, ModuleNotFoundError) else str(error)
        answer(error=cause)
        sys.exit(f"kvtide: {cause}")


def _stop_with(parent: int) -> None:
    """Watch the parent's id and not a pipe, which the workers that it forks would keep open."""
    while os.getppid() == parent:
        time.sleep(PARENT_POLL_S)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
