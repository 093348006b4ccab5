"""A Ray head in this network namespace, and two nodes in namespaces of their own, with a direct link between them."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from serving import KVTIDE, until

HEAD, NODES = "10.77.0.1", ("10.77.0.2", "10.77.0.3")
# It keeps a node's namespaces until its input ends. UCX looks for the interfaces in /sys, so that is mounted anew.
HOLDER = "unshare", "--net", "--mount", "sh", "-c", "mount -t sysfs sysfs /sys && echo ready && exec cat"


def is_isolated():
    """Whether this process has a network of its own, with only loopback. No other is ever changed."""
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolate():
    """Start this program again in such a network, unless it has one."""
    if not is_isolated():
        unshare = "unshare", "-n" if os.geteuid() == 0 else "-rn"
        os.execvp("unshare", [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "--", *sys.orig_argv])


class Node:
    def __init__(self, ip, pid):
        self.ip, self.pid = ip, pid
        self.prefix = "nsenter", f"--target={pid}", "--net", "--mount", "--wd"

    def run(self, command):
        return _run(command, *self.prefix)

    def sent_bytes(self):
        """To the other node."""
        return json.loads(self.run("ip -json -stats link show direct"))[0]["stats64"]["tx"]["bytes"]

    @contextmanager
    def stalled_after(self, size_bytes):
        """Let about so many more bytes through to the other node, and then next to none."""
        self.run(f"tc qdisc add dev direct root tbf rate 8kbit burst {size_bytes} limit 64m")
        try:
            yield
        finally:
            self.run("tc qdisc del dev direct root")


class Cluster:
    """Give `--ray-address address` and `env` to kvtide."""

    address = f"{HEAD}:6379"

    def __init__(self, nodes, env):
        self.nodes, self.env = nodes, env

    def node_of(self, pid):
        return next(node for node in self.nodes if _network(node.pid) == _network(pid))


@contextmanager
def namespaced_nodes(**variables):
    assert is_isolated()
    env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)} | variables
    with ExitStack() as stack:
        nodes = []
        for number, ip in enumerate(NODES):
            holder = stack.enter_context(subprocess.Popen(HOLDER, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline()
            nodes.append(Node(ip, holder.pid))
            _run(f"ip link add name node{number} type veth peer name head netns {holder.pid}")
            stack.callback(_run, f"ip link del node{number}")
            _run(f"ip address add {HEAD} peer {ip} dev node{number}")
            _run(f"ip link set node{number} up")
        nodes[0].run(f"ip link add name direct type veth peer name direct netns {nodes[1].pid}")
        for node in nodes:
            node.run(f"ip address add {node.ip}/24 dev direct")
            for link in "lo", "direct", "head":
                node.run(f"ip link set {link} up")
            node.run(f"ip route add {HEAD} dev head src {node.ip}")
        stack.enter_context(_ray_node(env, [], "--ip", HEAD))()
        joins = [_ray_node(env, node.prefix, "--ip", node.ip, "--join", Cluster.address) for node in nodes]
        for wait_until_joined in list(map(stack.enter_context, joins)):
            wait_until_joined()
        yield Cluster(nodes, env)


@contextmanager
def _ray_node(env, prefix, *arguments):
    def has_started():
        text = Path(log.name).read_text()
        assert process.poll() is None, text
        return "has joined" in text or "is the head" in text

    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*prefix, *KVTIDE, "node", *arguments], env=env, stdout=log, stderr=log) as process,
    ):
        try:
            yield lambda: until(has_started, 200)
        finally:
            process.terminate()


def _run(command, *prefix):
    return subprocess.run([*prefix, *command.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


def _network(pid):
    return Path(f"/proc/{pid}/ns/net").stat().st_ino
