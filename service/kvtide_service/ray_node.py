"""One node of a Ray cluster for kvtide, started without `ray start`, which contacts addresses beyond the cluster.

Ray runs below a child process, which is this file run as a module. Ray cannot start twice in one process, and it ends
a process that has lost its head.
"""

import ipaddress
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any, cast

from kvtide.errors import InputError, first_line
from kvtide_service import __version__
from kvtide_service.cluster import OBJECT_STORE_BYTES, confine_ray
from kvtide_service.logs import LogFormat, configure_logs
from kvtide_service.net.addresses import split_address
from kvtide_service.reaper import MARK, reaped_folder

log = logging.getLogger("kvtide_service.ray_node")  # in the child, __name__ is __main__

HEAD_PORT = 6379
RAYLET_PORT = 6380  # fixed, for a readiness probe
MIN_TOKEN_CHARS = 20
RETRY_S = 1.0
CHECK_S = 1.0
CONNECT_S = 5.0
VERSION_LABEL = "kvtide-version"
CANNOT_START = 3  # the child's exit status


def run_node(ip: str, head: str | None, log_format: LogFormat) -> None:
    """Run the head, or a node that joins `head` and each head that replaces it. Returns on SIGTERM or Ctrl-C."""
    _check(ip, head)
    configure_logs(log_format)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            status = _run_child(ip, _wait_for(head) if head else "", log_format)
            if status == CANNOT_START or not head:
                raise InputError("Ray has stopped on this node, for the reason above.")
            log.warning("this node has left the cluster, and will join %s again", head)
            time.sleep(RETRY_S)


def _check(ip: str, head: str | None) -> None:
    try:
        if ipaddress.IPv4Address(ip).is_unspecified:
            raise ValueError
    except ValueError:
        raise InputError(f"--ip cannot be {ip!r}: give the IPv4 address at which other nodes reach this one.") from None
    if head is not None:
        try:
            split_address(head)
        except ValueError as error:
            raise InputError(f"--join cannot be {head!r}: {error}.") from None
    if len(os.environ.get("RAY_AUTH_TOKEN", "").strip()) < MIN_TOKEN_CHARS:
        raise InputError(
            f"RAY_AUTH_TOKEN must hold the cluster's token, of at least {MIN_TOKEN_CHARS} characters, since whoever "
            "has it can run code on every node. Make one with `openssl rand -hex 32`."
        )


def _wait_for(head: str) -> str:
    """Return the head's IP:PORT once it takes connections. Its name is looked up anew for each try."""
    reported = ""
    while True:
        try:
            with socket.create_connection(split_address(head), CONNECT_S) as connection:
                return "{}:{}".format(*connection.getpeername())
        except OSError as error:
            if (cause := error.strerror or str(error)) != reported:
                log.info("waiting for the head at %s: %s", head, cause)
                reported = cause
        time.sleep(RETRY_S)


def _run_child(ip: str, head_address: str, log_format: LogFormat) -> int:
    """Return its exit status, once none of Ray's processes is left."""
    with reaped_folder() as folder:
        # The reaper knows Ray's processes by the mark. Without SPT_NOENV a worker would write its title over that.
        env = os.environ | {MARK: folder, "SPT_NOENV": "1"}
        command = [sys.executable, "-P", "-m", __name__, ip, head_address, log_format]
        child = subprocess.Popen(command, env=env, start_new_session=True)
        try:
            return child.wait()
        except KeyboardInterrupt:
            child.terminate()  # Ray then tells the head, which need not wait for a health check to fail
            child.wait()
            raise


def _start_ray(ip: str, head_address: str) -> Any:
    os.environ.setdefault("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "0")  # there are no requests here to wait for
    confine_ray()  # with an address of its own, the node is reachable all the same
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    if head_address:
        _check_version(head_address)
    parameters = RayParams(
        node_ip_address=ip,
        gcs_address=head_address or None,
        gcs_server_port=None if head_address else HEAD_PORT,
        node_manager_port=RAYLET_PORT,
        num_cpus=1 if head_address else 0,  # kvtide gives a host tier to each node that has a CPU
        num_gpus=0,
        resources={"TPU": 0},  # the one accelerator whose detection asks a metadata server
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        labels={VERSION_LABEL: __version__},
        temp_dir=os.environ[MARK],
    )
    return Node(parameters, head=not head_address)


def _check_version(head_address: str) -> None:
    """In a rolling upgrade, an old node may find the new head. The coordinator's actors would run the old code."""
    from ray._private.utils import get_all_node_info_until_retrieved
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.core.generated.gcs_service_pb2 import GetAllNodeInfoRequest  # type: ignore[attr-defined]

    selector = GetAllNodeInfoRequest.NodeSelector(is_head_node=True)
    head, *_ = get_all_node_info_until_retrieved(GcsClient(address=head_address), [selector])
    if (theirs := head.labels.get(VERSION_LABEL, "none")) != __version__:
        raise InputError(f"the head has version {theirs} of kvtide, and this node {__version__}. Give both the same")


def _failure(node: Any) -> str:
    """Return why this node is no longer part of a cluster, or "" while it is."""
    from ray import NodeID
    from ray.exceptions import AuthenticationError, RpcError

    for name, process in node.dead_processes():
        if name in ("raylet", "gcs_server"):
            return f"Ray's {name} has exited with status {process.returncode}"
    try:
        (is_alive,) = node.get_gcs_client().check_alive([NodeID.from_hex(node.node_id)], timeout=CONNECT_S)
    except AuthenticationError:  # each head has a cluster id of its own
        return "the head has been replaced"
    except RpcError:  # a head that stays silent for a minute makes the raylet exit
        return ""
    return "" if is_alive else "the head has given this node up"


def _child(ip: str, head_address: str, log_format: str) -> None:
    configure_logs(cast(LogFormat, log_format))
    try:
        node = _start_ray(ip, head_address)
    except Exception as error:  # Ray raises bare ones
        log.error("cannot start Ray: %s.", first_line(error).rstrip("."))
        os._exit(CANNOT_START)
    log.info("node %s %s", node.node_id[:8], f"has joined {head_address}" if head_address else "is the head")
    while not (cause := _failure(node)):
        time.sleep(CHECK_S)
    log.error("%s", cause)
    os._exit(1)


if __name__ == "__main__":
    _child(*sys.argv[1:])
