"""Running a container of the rendered chart with no kubelet.

bubblewrap gives it its volumes, user and read-only root. The programs are this machine's, and so is the network.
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
    """Each volume is the subfolder of `folder` that has its name."""
    spec, container = release.pods[pod]["spec"], release.container(pod, name)
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "USER": "kvtide"}
    env["GRPC_DNS_RESOLVER"] = "native"  # it finds the Service in the file below, and asks no name server
    for variable in container.get("env", []):
        env[variable["name"]] = _value(release, variable, env)

    hosts = folder / "hosts"
    hosts.write_text(f"127.0.0.1 localhost {release.find('Service')['metadata']['name']}.default.svc\n")
    prefix = ["bwrap", "--die-with-parent", "--unshare-user", "--uid", spec["securityContext"]["runAsUser"]]
    prefix += [] if spec.get("shareProcessNamespace") else ["--unshare-pid"]
    for path in (*Path("/").iterdir(), *Path("/etc").iterdir()):
        if path.name not in ("dev", "etc", "hosts", "proc", "tmp"):
            prefix += "--ro-bind-try", path, path
    prefix += "--dev", "/dev", "--proc", "/proc", "--ro-bind", hosts, "/etc/hosts", "--chdir", "/"
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    for mount in container["volumeMounts"]:
        source = _fill(release, volumes[mount["name"]], folder / mount["name"])
        prefix += "--bind", source / mount.get("subPath", ""), mount["mountPath"]
    prefix += "--ro-bind", ROOT, ROOT  # a volume may have covered it
    prefix += ["--remount-ro", "/"] if container["securityContext"]["readOnlyRootFilesystem"] else []
    command = [_expand(word, env) for word in container.get("command", []) + container.get("args", [])]
    return Container(list(map(str, prefix)), command, env)


def _value(release, variable, env):
    match variable:
        case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
            return release.secret(name)[key]
        case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
            return "127.0.0.1"
    return _expand(variable["value"], env)


def _expand(text, env):
    """As Kubernetes does: $(NAME) is an earlier variable, and $$ is $."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


def _fill(release, volume, folder):
    files = {}
    if "configMap" in volume:
        files = release.find("ConfigMap", volume["configMap"]["name"])["data"]
    elif secret := volume.get("secret"):
        files = release.secret(secret["secretName"])
        files = {item["path"]: files[item["key"]] for item in secret.get("items", [])} or files
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder
