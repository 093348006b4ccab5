"""The chart on a real API server. There is no operator, scheduler or kubelet, so no pod runs."""

import gzip
import json
import secrets
import socket
import subprocess
from contextlib import ExitStack

import pytest
import trustme

from deploy.charts import EXAMPLES, Release, helm, run
from serving import until

pytestmark = pytest.mark.deploy

# Enough for the API server to take a ServiceMonitor, though not to check its fields.
SERVICE_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  names: {kind: ServiceMonitor, plural: servicemonitors}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""
EVERYTHING = {
    "image": {"repository": "kvtide", "tag": "1", "pullSecrets": ["pull"]},
    "worker": {"runtimeClassName": "nvidia", "nodeSelector": {"pool": "gpu"}},
    "huggingFace": {"token": "hf_example"},
    "tls": {"clientCASecret": "clients", "testClientSecret": "tester"},
    "gateway": {"clientSecret": "gateway", "service": {"type": "NodePort"}, "chatTemplate": "{{ messages }}"},
    "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "env": {"NOTE": "$(HOME)"},
    "serviceAccountName": "kvtide",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module", autouse=True)
def api_server(pytestconfig, tmp_path_factory):
    if not (crd := pytestconfig.getoption("kuberay_crd")).exists():
        pytest.skip(
            f"there is no {crd}. Gzip ray-operator/config/crd/bases/ray.io_rayclusters.yaml of "
            "ray-project/kuberay 1.7, and name it with --kuberay-crd."
        )
    folder, token, authority = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16), trustme.CA()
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
        kubectl("create -f -", input=gzip.decompress(crd.read_bytes()).decode())
        kubectl("create -f -", input=SERVICE_MONITORS)
        until(lambda: {"rayclusters", "servicemonitors"} <= {*kubectl("api-resources").split()})
        kubectl("label namespace default pod-security.kubernetes.io/enforce=restricted")
        yield


def kubectl(words, **options):
    return run("kubectl", *words.split(), **options)


def install(name, example, **values):
    """Install or upgrade, and return what the API server then holds, with the pod of `helm test`."""
    helm("upgrade --install", name, example, values)
    kinds = "rayclusters,deployments,secrets,services,configmaps,networkpolicies,poddisruptionbudgets"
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


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_installs_and_its_upgrade_replaces_the_pods_but_keeps_the_secrets(example):
    first = install(example, example)
    assert first.cluster["upgradeStrategy"] == {"type": "Recreate"}
    assert install(example, example).cluster == first.cluster  # so an upgrade that changes nothing replaces nothing

    second = install(example, example, settings={"block_size": 16})
    assert second.config["block_size"] == 16
    assert all(second.pods[pod] != first.pods[pod] for pod in ("head", "worker"))
    assert all(second.secret(name) == first.secret(name) for name in ("-auth", "-tls", "-gateway-tls"))
    assert second.pods["gateway"] == first.pods["gateway"]
    for name, template in second.pods.items():
        create_pod(name, template, "--dry-run=server")

    run("helm", "uninstall", example)
    assert not kubectl(f"get rayclusters,secrets,services -l app.kubernetes.io/instance={example} -o name")


def test_tenants_and_names_can_change_without_touching_the_other_tokens():
    before = install("changes", "cpu", auth={"tenants": ["ann", "bob"]})
    after = install("changes", "cpu", auth={"tenants": ["ann", "cy"]}, tls={"extraNames": ["kv.example"]})
    old, new = before.secret("-auth"), after.secret("-auth")
    assert {key for key in new if new[key] == old.get(key)} == {"operator", "auth_token", "tenant-ann"}
    assert old["tenant-bob"] not in "".join(new.values()) and new["tenant-cy"] in new["tokens.yaml"]
    assert after.secret("-tls") != before.secret("-tls") and after.pods["head"] != before.pods["head"]


def test_every_option_installs_under_the_longest_name_and_selects_the_right_pods():
    release = install("9." + "x" * 51, "attention-dp-4gpu", **EVERYTHING)
    for name, template in release.pods.items():
        create_pod(name, template)
    assert selected({"matchLabels": release.find("Service")["spec"]["selector"]}) == ["head"]
    assert selected(release.find("NetworkPolicy")["spec"]["podSelector"]) == ["head", "worker"]
    assert selected(release.find("PodDisruptionBudget")["spec"]["selector"]) == ["head", "worker"]
    for name in "-gateway", "-gateway-metrics":
        assert selected({"matchLabels": release.find("Service", name)["spec"]["selector"]}) == ["gateway"]
    assert selected(release.find("NetworkPolicy", "-gateway")["spec"]["podSelector"]) == ["gateway"]
    assert selected(release.find("PodDisruptionBudget", "-gateway")["spec"]["selector"]) == ["gateway"]
    assert selected(release.find("NetworkPolicy")["spec"]["ingress"][1]["from"][0]["podSelector"]) == [
        "gateway",
        "test",
    ]
    (monitor,) = json.loads(kubectl("get servicemonitors -o json"))["items"]
    for name in "-metrics", "-gateway-metrics":
        assert (
            monitor["spec"]["selector"]["matchLabels"].items()
            <= release.find("Service", name)["metadata"]["labels"].items()
        )


def test_the_namespace_does_enforce_the_restricted_level():
    release = install("lax", "cpu", securityContext={"capabilities": {"add": ["IPC_LOCK"]}})
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        create_pod("lax", release.pods["worker"], "--dry-run=server")
