"""Running the chart's pods with no kubelet, each with its own network, processes and real user. This needs root.

The pods share a bridge in the caller's network namespace, which has no route beyond it.
"""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from deploy.charts import run
from deploy.containers import fill, sandbox
from serving import until

NETWORK = "192.0.2"  # kept for documentation, so it is no one's
BRIDGE = "pods"


@contextmanager
def pod_network():
    is_root = os.geteuid() == 0 and int(Path("/proc/self/uid_map").read_text().split()[2]) > 1
    if not is_root or psutil.net_if_stats().keys() != {"lo"}:
        pytest.skip("pods with users of their own need root, in a network namespace with only loopback")
    _ip(f"link add name {BRIDGE} up address 02:00:00:00:00:01 type bridge")
    try:
        _ip(f"address add {NETWORK}.1/24 dev {BRIDGE}")
        yield
    finally:
        _ip(f"link delete dev {BRIDGE}")


def _ip(words, prefix=()):
    run(*prefix, "ip", *words.split())


class Pod(ExitStack):
    """Leaving the block kills every process in it. With `service_ip`, it has a Service's address too."""

    def __init__(self, release, spec, folder, number, services, service_ip=None):
        super().__init__()
        self._release, self._spec, self._services = release, spec, services
        self.folder, self.ip = folder / f"pod{number}", f"{NETWORK}.{number}"
        self.folder.mkdir()
        self.callback(lambda: [print(f"--- {log}\n{log.read_text()}") for log in self.folder.glob("*.log")])
        # The shell is the pod's first process, which reaps orphans.
        first = "sh", "-c", f"hostname pod{number}; echo; sleep infinity & wait"
        command = "unshare", "--net", "--pid", "--uts", "--mount-proc", "--kill-child", *first
        self._holder = holder = self.enter_context(psutil.Popen(command, stdout=subprocess.PIPE))
        self.callback(self._kill)
        holder.stdout.readline()
        self._enter = ["nsenter", f"--target={holder.children()[0].pid}", "--net", "--pid", "--uts", "--mount"]
        # A Service's address keeps its MAC address as it moves, so that nobody's ARP entry is stale.
        mac = f"02:00:00:00:00:{int((service_ip or self.ip).rpartition('.')[2]):02x}"
        _ip(f"link add name pod{number} up master {BRIDGE} type veth peer name eth0 address {mac} netns {holder.pid}")
        self.callback(subprocess.run, ["ip", "link", "delete", f"pod{number}"], capture_output=True)
        for address in filter(None, (self.ip, service_ip)):
            _ip(f"address add {address}/24 dev eth0", self._enter)
        for link in "lo", "eth0":
            _ip(f"link set {link} up", self._enter)

    def run(self, name, *command):
        """Run a container to its end, or this command in it."""
        prefix, own_command, env = self._container(name)
        return subprocess.run([*prefix, *(command or own_command)], env=env, capture_output=True, text=True)

    def start(self, name, outer=(), **variables):
        """Start a container, below the command `outer`, and return that process."""
        prefix, command, env = self._container(name)
        with (self.folder / f"{name}.log").open("a") as log:
            process = psutil.Popen([*outer, *prefix, *command], env=env | variables, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(self._kill)
        return process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_for_log(self, name, text, times=1):
        until(lambda: self.log(name).count(text) >= times, 200)

    def update(self, release):
        """Bring the mounted files up to date."""
        self._release = release
        for volume in self._spec["volumes"]:
            fill(release, volume, self.folder)

    def _kill(self):
        if self._holder.poll() is None:
            self._holder.kill()

    def _container(self, name):
        spec = self._spec
        container = next(one for one in spec["containers"] + spec.get("initContainers", []) if one["name"] == name)
        prefix, command, env = sandbox(self._release, spec, container, self.folder, self.ip, self._services)
        context = spec["securityContext"] | container.get("securityContext", {})
        groups = [context["runAsGroup"], *context.get("supplementalGroups", [])]
        added = "".join(f",+{name.lower()}" for name in context.get("capabilities", {}).get("add", []))
        user = ["setpriv", f"--reuid={context['runAsUser']}", f"--regid={context['runAsGroup']}", "--no-new-privs"]
        user += f"--groups={','.join(map(str, groups))}", "--inh-caps=-all", f"--bounding-set=-all{added}"
        return [*self._enter, *prefix, "--cap-add", "ALL", *user], command, env
