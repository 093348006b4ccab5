"""The chart on a real API server."""

import copy
import gzip
import json
from string import Template

import pytest

from deploy.api_server import api_server, create_pod, install, kubectl, selected
from deploy.charts import EXAMPLES, run
from serving import until

pytestmark = pytest.mark.deploy

# Enough for the API server to take an object of this kind, though not to check its fields.
UNCHECKED_CRD = Template("""
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: $plural.$group}
spec:
  group: $group
  names: {kind: $kind, plural: $plural}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
""")
RAY_CLUSTERS = UNCHECKED_CRD.substitute(group="ray.io", kind="RayCluster", plural="rayclusters")
SERVICE_MONITORS = UNCHECKED_CRD.substitute(
    group="monitoring.coreos.com", kind="ServiceMonitor", plural="servicemonitors"
)
POD = {
    "affinity": {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "Exists"}]}]
            }
        }
    },
    "priorityClassName": "system-cluster-critical",
    "podLabels": {"tier": "007"},
    "podAnnotations": {"a": "true"},
    "env": {"KEY": {"secretKeyRef": {"name": "mine", "key": "key"}}},
    "extraVolumes": [{"name": "scratch", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
}
EVERYTHING = {
    "image": {"repository": "kvtide", "tag": "1", "digest": "sha256:" + "a" * 64, "pullSecrets": ["pull"]},
    "head": POD,
    "worker": POD | {"runtimeClassName": "nvidia", "extraResources": {"ephemeral-storage": "9Gi"}},
    "labels": {"team": "no"},
    "rdma": {"resources": {"rdma/hca": 1}},
    "store": {"url": "s3://bucket/kv", "existingSecret": "bucket"},
    "networkPolicy": {"extraEgress": [{"to": [{"ipBlock": {"cidr": "192.0.2.1/32"}}]}]},
    "huggingFace": {"token": "hf_example"},
    "tls": {"clientCASecret": "clients", "testClientSecret": "tester"},
    "gateway": POD | {"clientSecret": "gateway", "service": {"type": "NodePort"}, "chatTemplate": "{{ messages }}"},
    "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "env": {"NOTE": "$(HOME)", "OMP_WAIT_POLICY": "ACTIVE"},
    "serviceAccountName": "kvtide",
}


@pytest.fixture(scope="module", autouse=True)
def cluster(pytestconfig, tmp_path_factory):
    crd = pytestconfig.getoption("kuberay_crd")
    with api_server(tmp_path_factory.mktemp("kubernetes")):
        kubectl("create -f -", input=gzip.decompress(crd.read_bytes()).decode() if crd.exists() else RAY_CLUSTERS)
        kubectl("create -f -", input=SERVICE_MONITORS)
        until(lambda: {"rayclusters", "servicemonitors"} <= {*kubectl("api-resources").split()})
        kubectl("label namespace default pod-security.kubernetes.io/enforce=restricted")
        yield


@pytest.mark.parametrize("example", sorted({*EXAMPLES} - {"daemonset"}))  # which has a file of its own
def test_an_example_installs_and_an_upgrade_that_changes_nothing_keeps_its_pods_and_secrets(example):
    first, second = install(example, example), install(example, example)
    assert not replaced(first, second)
    assert all(second.secret(name) == first.secret(name) for name in ("-auth", "-tls", "-gateway-tls"))
    for name, template in second.pods.items():
        create_pod(name, template, "--dry-run=server")

    run("helm", "uninstall", example)
    assert not kubectl(f"get rayclusters,secrets,services -l app.kubernetes.io/instance={example} -o name")


def replaced(before, after):
    """What an upgrade restarts: the pods of which kinds, and "coordinator" if its settings have changed."""
    pods = {name for name in ("head", "worker", "gateway") if before.pods[name] != after.pods[name]}
    if hasattr(before, "cluster"):
        assert after.cluster["upgradeStrategy"] == {"type": "Recreate"}
        if hashed_by_kuberay(before.cluster) != hashed_by_kuberay(after.cluster):
            pods |= {"head", "worker"}
    settings = [release.config | {"nodes": None} for release in (before, after)]  # it follows `nodes` as it runs
    return pods | ({"coordinator"} if settings[0] != settings[1] else set())


def hashed_by_kuberay(cluster):
    """KubeRay replaces all of a RayCluster's pods when a hash of its spec changes, which leaves out the replicas."""
    cluster = copy.deepcopy(cluster)
    for group in cluster["workerGroupSpecs"]:
        del group["replicas"], group["minReplicas"], group["maxReplicas"]
    return cluster


RAY = {"head", "worker"}
CHANGES = [  # each with what it restarts under KubeRay, and as a DaemonSet
    ({"worker": {"replicas": 3}, "gateway": {"replicas": 5}}, set(), set()),
    ({"auth": {"tenants": ["default", "ann"], "weights": {"ann": 4}}}, set(), set()),
    ({"tls": {"extraNames": ["kv.example"]}, "gateway": {"extraNames": ["api.example"]}}, set(), set()),
    ({"settings": {"max_queue": 99}}, {"coordinator"}, {"coordinator"}),
    ({"gateway": {"chatTemplate": "{{ messages }}"}}, {"gateway"}, {"gateway"}),
    ({"head": {"priorityClassName": "high"}}, RAY, {"head"}),
    ({"hostSize": "3Gi"}, RAY | {"coordinator"}, {"worker", "coordinator"}),
    ({"image": {"repository": "kvtide", "digest": "sha256:" + "a" * 64}}, RAY | {"gateway"}, RAY | {"gateway"}),
]


@pytest.mark.parametrize("example", ["cpu", "daemonset"])
def test_each_kind_of_change_replaces_only_the_pods_that_it_must(example):
    name, values = f"changing-{example}", {}
    before = install(name, example)
    for change, under_kuberay, as_daemonset in CHANGES:
        values |= {key: values.get(key, {}) | new if isinstance(new, dict) else new for key, new in change.items()}
        after = install(name, example, **values)
        assert replaced(before, after) == (as_daemonset if example == "daemonset" else under_kuberay), change
        assert contents(after) != contents(before), change
        before = after


def contents(release):
    return [item.get("spec") or item["data"] for item in release.objects]


def test_tenants_and_names_can_change_without_touching_the_other_tokens():
    before = install("changes", "cpu", auth={"tenants": ["ann", "bob"]})
    after = install("changes", "cpu", auth={"tenants": ["ann", "cy"]}, tls={"extraNames": ["kv.example"]})
    old, new = before.secret("-auth"), after.secret("-auth")
    assert {key for key in new if new[key] == old.get(key)} == {"operator", "auth_token", "tenant-ann"}
    assert old["tenant-bob"] not in "".join(new.values()) and new["tenant-cy"] in new["tokens.yaml"]
    assert after.secret("-tls") != before.secret("-tls")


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
