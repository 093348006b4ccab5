"""Starting or joining Ray, with no contact beyond the cluster.

Left to its defaults, Ray binds every interface, finds its address through a public DNS server, asks cloud metadata
addresses what it runs on, and writes a token into the home folder.
"""

import asyncio
import logging
import os
import secrets
import signal
import sys
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from kvtide.errors import InputError, first_line
from kvtide_service.reaper import MARK, reaped_folder

T = TypeVar("T")
WATCH_S = 0.5
NAMESPACE = "kvtide"
OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum; KV never passes through it
_LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # 0 means "my address is loopback", on Linux too
_NO_CONTACT = {_LOOPBACK: "0", "RAY_USAGE_STATS_ENABLED": "0"}
# Ray would run the ranks at nice 15, and its memory monitor, which counts no shared memory as freed, would kill more
# of them than it must. A cluster that we join has to set these itself, as the chart does.
_FOR_RANKS = {"RAY_worker_niceness": "0", "RAY_max_kill_memory_buffer_bytes": "0"}


def confine_ray() -> None:
    """Make any Ray that this process starts stay on loopback. Call it before anything imports Ray."""
    if "ray" in sys.modules and os.environ.get(_LOOPBACK) != "0":
        raise InputError(
            "Ray was imported before kvtide could confine it to loopback. Pass ray_address, or start kvtide first."
        )
    os.environ.update(_NO_CONTACT | _FOR_RANKS, RAY_AUTH_MODE="token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    from ray._private.node import Node

    # Even with the dashboard and usage stats off, Ray starts a process that probes the metadata addresses, and no
    # setting stops it. The autoscaler's monitor is not needed either.
    for name in ("start_api_server", "start_monitor"):
        getattr(Node, name)  # raises if a new Ray has renamed it
        setattr(Node, name, lambda *args, **kwargs: None)


class RayFailed(InputError):
    """Ray cannot be used any more. A call to it may never return, so the process must end without waiting for one."""


class RaySession:
    def __init__(self) -> None:
        self.failed = False

    async def guard(self, work: Awaitable[T]) -> T:
        """Await `work`. If Ray fails first, cancel it and raise RayFailed."""
        from ray.exceptions import RayError

        working = asyncio.ensure_future(work)
        tasks = working, asyncio.create_task(_own_process_ends()), asyncio.create_task(_own_node_is_lost())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if working in done:
                return working.result()
            cause = done.pop().result()
        except RayError as error:
            cause = first_line(error)
        finally:
            for task in tasks:
                task.cancel()
        self.failed = True
        raise RayFailed(f"Ray has failed: {cause}. Check this machine's memory and load, and start kvtide again.")


@contextmanager
def ray_session(address: str | None) -> Iterator[RaySession]:
    os.environ["RAY_DEDUP_LOGS"] = "0"  # it would merge the lines of different ranks
    if address is None:
        confine_ray()
    elif address != "auto" and ":" not in address:  # Ray would take "" or "local" as an order to start, unconfined
        raise InputError(f"--ray-address cannot be {address!r}: it should be the head's HOST:PORT, or auto.")
    # A process that joins takes its address from the node it runs on, so it needs no DNS server to find one.
    os.environ.update(_NO_CONTACT)
    import ray

    session = RaySession()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        try:
            if address is None:
                _start(stack)
            else:
                _join(address)
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would exit without draining
            yield session
        finally:
            if not session.failed:
                ray.shutdown(wait_for_processes=True)


def _start(stack: ExitStack) -> None:
    import ray

    try:
        folder = stack.enter_context(reaped_folder())
    except OSError as error:
        raise InputError(f"cannot make a folder for Ray: {error.strerror}. Set TMPDIR to a writable one.") from None
    # Ray's processes inherit both. A worker would otherwise write its title over the mark.
    os.environ.update({MARK: folder, "SPT_NOENV": "1"})
    # They inherit this too. A terminal sends SIGHUP to all of them, and they must live on until we have drained.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        ray.init(
            address="local",
            namespace=NAMESPACE,
            include_dashboard=False,
            num_cpus=1,  # Ray starts an idle worker for each, and kvtide's actors ask for none
            resources={"TPU": 0},  # the one accelerator whose detection asks a metadata server
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            _temp_dir=folder,
        )
    except Exception as error:  # when its start takes too long, Ray raises a bare Exception
        advice = "Check this machine's load, memory and TMPDIR, and try again."
        raise InputError(f"cannot start Ray: {first_line(error)}. {advice}") from None
    finally:
        del os.environ[MARK]
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address=address, namespace=NAMESPACE, logging_level=logging.ERROR)
    except Exception as error:
        raise InputError(
            f"cannot join Ray at {address}: {first_line(error)}. Run kvtide on one of the cluster's nodes, with the "
            "cluster's RAY_AUTH_MODE and RAY_AUTH_TOKEN."
        ) from None


async def _own_process_ends() -> str:
    """Wait until the raylet or the GCS of a Ray that we have started is gone. No call to Ray is needed to see that."""
    from ray._private import worker

    while True:
        node: Any = worker._global_node
        for name, process in node.dead_processes():
            if name in ("raylet", "gcs_server"):
                return f"its {name} has exited with status {process.returncode}"
        await asyncio.sleep(WATCH_S)


async def _own_node_is_lost() -> str:
    """Wait until Ray has given up on this process's node, after which nothing can be started from here."""
    import ray

    own = ray.get_runtime_context().get_node_id()
    while any(node["Alive"] and node["NodeID"] == own for node in await asyncio.to_thread(ray.nodes)):
        await asyncio.sleep(WATCH_S)
    return "the raylet of this node has stopped answering"
