"""Starting or joining Ray, with no contact beyond the cluster.

Left to its defaults, Ray binds every interface, finds its address through a public DNS server, asks cloud metadata
addresses what it runs on, and writes a token into the home folder.
"""

import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from kvtide.errors import InputError

NAMESPACE = "kvtide"
OBJECT_STORE_BYTES = 80 << 20  # Ray's least; KV never passes through it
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
    # setting stops it. The autoscaler's monitor is only dead weight.
    for name in ("start_api_server", "start_monitor"):
        getattr(Node, name)  # raises if a new Ray has renamed it
        setattr(Node, name, lambda *args, **kwargs: None)


@contextmanager
def ray_session(address: str | None) -> Iterator[None]:
    os.environ["RAY_DEDUP_LOGS"] = "0"  # it would merge the lines of different ranks
    if address is None:
        confine_ray()
    elif address != "auto" and ":" not in address:  # Ray would take "" or "local" as an order to start, unconfined
        raise InputError(f"--ray-address cannot be {address!r}: it should be the head's HOST:PORT, or auto.")
    # A process that joins takes its address from the node it runs on, so it needs no DNS server to find one.
    os.environ.update(_NO_CONTACT)
    import ray
    from ray.exceptions import AuthenticationError

    folder, on_sigterm = None, signal.getsignal(signal.SIGTERM)
    try:
        if address is None:
            folder = tempfile.mkdtemp(prefix="kvtide-", dir="/tmp")  # Ray's sockets need a short path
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
        else:
            try:
                ray.init(address=address, namespace=NAMESPACE, logging_level=logging.ERROR)
            except (AuthenticationError, ConnectionError, RuntimeError, ValueError) as error:
                cause = str(error).splitlines()[0].rstrip(".")
                raise InputError(
                    f"cannot join Ray at {address}: {cause}. Run kvtide on one of the cluster's nodes, with the "
                    "cluster's RAY_AUTH_MODE and RAY_AUTH_TOKEN."
                ) from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would exit without draining
        yield
    finally:
        ray.shutdown(wait_for_processes=True)
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
