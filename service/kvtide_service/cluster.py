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


def confine_ray() -> None:
    """Make any Ray that this process starts stay on loopback. Call it before anything imports Ray."""
    loopback = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # 0 means "one machine", on Linux too
    if "ray" in sys.modules and os.environ.get(loopback) != "0":
        raise InputError(
            "Ray was imported before kvtide could confine it to loopback. Pass ray_address, or start kvtide first."
        )
    os.environ.update({loopback: "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"})
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    from ray._private.node import Node

    # Even with the dashboard and usage stats off, Ray starts a process that probes the metadata addresses, and no
    # setting stops it. The autoscaler's monitor is only dead weight.
    for name in ("start_api_server", "start_monitor"):
        getattr(Node, name)  # raises if a new Ray has renamed it
        setattr(Node, name, lambda *args, **kwargs: None)


@contextmanager
def ray_session(address: str | None) -> Iterator[None]:
    if address is None:
        confine_ray()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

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
            except (ConnectionError, ValueError) as error:
                raise InputError(f"cannot join Ray at {address}: {str(error).splitlines()[0]}") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would exit without draining
        yield
    finally:
        ray.shutdown(wait_for_processes=True)
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
