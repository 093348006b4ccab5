"""Running a container of the rendered chart with no kubelet.

bubblewrap gives it its volumes, user and read-only root. The programs are this machine's. So is the network, unless the
container is in one of the pods of `pods.py`.
"""

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from deploy.charts import ROOT


class Container(NamedTuple):
    prefix: list[str]
    command: list[str]
    env: dict[str, str]


def prepare(release, pod, name, folder):
    """Each volume is the subfolder of `folder` that has its name. The container's user is ours under another number."""
    spec, container = release.pods[pod]["spec"], release.container(pod, name)
    hosts = {release.find("Service")["metadata"]["name"]: "127.0.0.1"}
    prefix, command, env = sandbox(release, spec, container, folder, "127.0.0.1", hosts)
    prefix += "--unshare-user", "--uid", str(spec["securityContext"]["runAsUser"])
    prefix += [] if spec.get("shareProcessNamespace") else ["--unshare-pid"]
    return Container(prefix, command, env)


def sandbox(release, spec, container, folder, ip, services):
    """Return a container with its files and variables. `services` has the Services' addresses, by name."""
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "USER": "kvtide"}
    env["PYTHONPATH"] = os.pathsep.join(str(ROOT / part) for part in ("cache", "service", "proto"))
    env["GRPC_DNS_RESOLVER"] = "native"  # it finds the Services in the file below, and asks no name server
    for variable in container.get("env", []):
        env[variable["name"]] = _value(release, variable, env, ip)

    hosts = folder / "hosts"
    hosts.write_text("127.0.0.1 localhost\n" + "".join(f"{at} {name}.default.svc\n" for name, at in services.items()))
    prefix = ["bwrap", "--die-with-parent"]
    for path in (*Path("/").iterdir(), *Path("/etc").iterdir()):
        if path.name not in ("dev", "etc", "hosts", "proc", "root", "run", "tmp"):
            prefix += _bind("--ro-bind-try", path, path)
    prefix += "--dev", "/dev", "--chmod", "1777", "/dev/shm", "--proc", "/proc"
    prefix += "--ro-bind", hosts, "/etc/hosts", "--chdir", "/"
    volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
    for mount in container.get("volumeMounts", []):
        source = fill(release, volumes[mount["name"]], folder) / mount.get("subPath", "")
        prefix += _bind("--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"])
    for path in ROOT, sys.base_prefix:  # a volume may have covered these, or they may be in root's home
        prefix += _bind("--ro-bind", path, path)
    prefix += ["--remount-ro", "/"] if container.get("securityContext", {}).get("readOnlyRootFilesystem") else []
    command = [_expand(word, env) for word in container.get("command", []) + container.get("args", [])]
    return Container(list(map(str, prefix)), command, env)


def _bind(how, source, path):
    """Left to itself, bubblewrap makes parents that only their owner can enter."""
    return "--dir", Path(path).parent, how, source, path


def _value(release, variable, env, ip):
    match variable:
        case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
            return release.secret(name)[key]
        case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
            return ip
    return _expand(variable["value"], env)


def _expand(text, env):
    """As Kubernetes does: $(NAME) is an earlier variable, and $$ is $."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


def fill(release, volume, pod_folder):
    """Make or update a volume as the kubelet would, and return its folder. Host paths lie beside the pod's folder."""
    if "hostPath" in volume:
        folder = Path(f"{pod_folder.parent}/host{volume['hostPath']['path']}")
        folder.mkdir(0o755, parents=True, exist_ok=True)
        return folder
    files = {}
    if "configMap" in volume:
        files = release.find("ConfigMap", volume["configMap"]["name"])["data"]
    elif secret := volume.get("secret"):
        files = release.secret(secret["secretName"])
        files = {item["path"]: files[item["key"]] for item in secret.get("items", [])} or files
    (folder := pod_folder / volume["name"]).mkdir(exist_ok=True)
    folder.chmod(0o777)
    for name, text in files.items():
        if not (folder / name).exists() or (folder / name).read_text() != text:
            (folder / "new").write_text(text)
            (folder / "new").replace(folder / name)
    return folder


def traced(file):
    """A prefix that records whom a command contacts."""
    calls = "trace=connect,sendto,sendmsg,sendmmsg"
    return ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", calls, "-o", file]


def contacted(file):
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', file.read_text())
    return {"127.0.0.1" if address == "::1" else address.removeprefix("::ffff:") for address in addresses}
