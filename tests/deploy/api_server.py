"""A real API server, and installing the chart on it. There is no operator, scheduler or kubelet, so no pod runs."""

import json
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
import trustme

from deploy.charts import Release, helm, run
from serving import until

KINDS = "deployments,daemonsets,secrets,services,configmaps,networkpolicies,poddisruptionbudgets"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def api_server(folder):
    token, authority = secrets.token_hex(16), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "pem")
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    etcd = f"""etcd --data-dir {folder}/etcd --listen-client-urls {store} --advertise-client-urls {store}
        --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"""
    server = f"""kube-apiserver --etcd-servers {store} --bind-address 127.0.0.1 --advertise-address 127.0.0.1
        --secure-port {port} --tls-cert-file {pem} --tls-private-key-file {pem} --token-auth-file {folder}/tokens
        --service-account-issuer test --service-account-key-file {pem} --service-account-signing-key-file {pem}
        --endpoint-reconciler-type none --disable-admission-plugins ServiceAccount,RuntimeClass"""
    with ExitStack() as stack:
        environment = stack.enter_context(pytest.MonkeyPatch.context())
        environment.setenv("KUBECONFIG", str(folder / "config"))
        environment.setenv("HOME", str(folder))  # for kubectl's and helm's caches
        log = stack.enter_context((folder / "log").open("w"))
        for command in (etcd, server):
            stack.callback(stack.enter_context(subprocess.Popen(command.split(), stdout=log, stderr=log)).kill)
        kubectl(f"config set-cluster test --server https://127.0.0.1:{port} --certificate-authority {folder}/ca")
        kubectl(f"config set-credentials test --token {token}")
        kubectl("config set-context test --cluster test --user test")
        kubectl("config use-context test")
        until(lambda: subprocess.run(["kubectl", "get", "--raw", "/readyz"], capture_output=True).returncode == 0, 120)
        yield


def kubectl(words, **options):
    return run("kubectl", *words.split(), **options)


def install(name, example, **values):
    """Install or upgrade, and return what the API server then holds, with the pod of `helm test`."""
    helm("upgrade --install", name, example, values)
    kinds = KINDS if example == "daemonset" else f"rayclusters,{KINDS}"
    stored = json.loads(kubectl(f"get {kinds} -l app.kubernetes.io/instance={name} -o json"))["items"]
    return Release("\n---\n".join([*map(json.dumps, stored), run("helm", "get", "hooks", name)]))


def create_pod(name, template, *flags):
    pod = template | {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": name}}
    run("kubectl", "create", "--validate=strict", "-f", "-", *flags, input=json.dumps(pod))


def selected(selector):
    """The pods that the API server finds with a label selector."""
    terms = [f"{key}={value}" for key, value in selector["matchLabels"].items()]
    terms += [f"{term['key']} in ({','.join(term['values'])})" for term in selector.get("matchExpressions", [])]
    return run("kubectl", "get", "pods", "-l", ",".join(terms), "-o", "jsonpath={..metadata.name}").split()
