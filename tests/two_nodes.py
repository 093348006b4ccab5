"""A Ray cluster of two nodes on loopback, for `kvtide serve --ray-address`.

It has its own process, which is this file run as a script: Ray must be confined before it is imported.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress


class Cluster:
    """Give `--ray-address address` and `env` to kvtide. `nodes` has the ids of the live nodes, the head's first."""

    def __init__(self, process, env):
        self._process, self.env, self.nodes = process, env, []

    def add_node(self, **options):
        """Takes the options of Ray's `Cluster.add_node`, and returns the node's id."""
        self.address, node = self._call("add", options)
        self.nodes.append(node)
        return node

    def kill_node(self, node):
        """As a crash would. Not for the head."""
        self._call("kill", node)
        self.nodes.remove(node)

    def terminate_node(self, node):
        """As a SIGTERM to `ray start --block` does. Returns when the node has gone. Not for the head."""
        self._call("terminate", node)
        self.nodes.remove(node)

    def _call(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        assert reply, "the Ray cluster's process has ended"
        return json.loads(reply)


@contextmanager
def two_nodes(head=None, worker=None, *, env=None, prefix=()):
    """Each node has one CPU unless its options say otherwise, and a dead one is noticed within seconds."""
    env = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "500",
        **(os.environ if env is None else env),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Leaving the block closes the process's input, and waits while it stops the nodes.
    with subprocess.Popen([*prefix, sys.executable, __file__], env=env, **pipes) as process:
        cluster = Cluster(process, env)
        cluster.add_node(**head or {})
        cluster.add_node(**worker or {})
        yield cluster


def _run():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what Ray prints must not pass for a reply

    from kvtide_service.cluster import OBJECT_STORE_BYTES, confine_ray

    confine_ray()
    from ray import cluster_utils

    cluster, nodes = cluster_utils.Cluster(), {}
    defaults = {"resources": {"TPU": 0}, "object_store_memory": OBJECT_STORE_BYTES}
    try:
        for verb, argument in map(json.loads, sys.stdin):
            if verb == "add":
                node = cluster.add_node(**defaults | argument)
                nodes[node.node_id] = node
            elif verb == "terminate":
                cluster.worker_nodes.remove(node := nodes.pop(argument))
                node._register_shutdown_hooks()  # the nodes share this process, and so its one handler
                with suppress(SystemExit):
                    signal.raise_signal(signal.SIGTERM)
            else:
                node = nodes.pop(argument)
                cluster.remove_node(node, allow_graceful=False)
            print(json.dumps([cluster.address, node.node_id]), file=replies, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="kvtide-", dir="/tmp") as folder:  # Ray's sockets need a short path
        os.environ["RAY_TMPDIR"] = folder
        _run()
