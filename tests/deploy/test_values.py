"""What the chart makes of its values."""

import json
import shlex
from contextlib import nullcontext
from pathlib import Path

import pytest
from typer.main import get_command

from deploy.charts import CHART, EXAMPLES, render, run
from deploy.containers import prepare
from kvtide.memory.budget import GIB, Limit, NodeMemory, resolve_budget
from kvtide_service.cli import app
from kvtide_service.connectors.options import Options
from kvtide_service.coordinator.api.tenants import Tenants
from kvtide_service.settings.config import Settings, parse_size
from kvtide_service.settings.gateway import GatewaySettings

pytestmark = pytest.mark.deploy

DISK = {"volume": {"hostPath": {"path": "/mnt/kvtide"}}, "size": "1Ti"}
CLAIM = {"persistentVolumeClaim": {"claimName": "shared"}}
SHARED_MEMORY = {
    "extraVolumes": [{"name": "dshm", "emptyDir": {"medium": "Memory"}}],
    "extraVolumeMounts": [{"name": "dshm", "mountPath": "/dev/shm"}],
}
AWKWARD = """it's "a" $(POD_IP) $$ `id` {{ .Values }} # \\ é\n- two: lines"""


def gateway_settings(release):
    """What `kvtide gateway` makes of its container's arguments."""
    arguments = list(release.container("gateway", "gateway")["args"])
    return GatewaySettings(**get_command(app).commands["gateway"].make_context("gateway", arguments).params)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model": ""}, "model"),
        ({"image": {"repository": ""}}, "repository"),
        ({"hostSize": "40 gigs"}, "hostSize"),
        ({"hostSize": "512m"}, "hostSize"),
        ({"hostSize": -1}, "hostSize"),
        ({"hostSize": 40}, "hostSize cannot be 40: with no unit"),
        ({"disk": {"size": "256"}}, "disk.size cannot be 256"),
        ({"vllm": {"memory": 96}}, "vllm.memory cannot be 96"),
        ({"settings": {"device_size": 40960}}, "device_size cannot be 40960"),
        ({"head": {"rayResources": {"limits": {"memory": 2}}}}, "rayResources.limits.memory cannot be 2"),
        ({"settings": {"max_attention_window": [4, 96]}}, "thousands separator"),
        ({"vllm": {"enabled": True, "args": ["--shutdown-timeout=9"]}, "worker": {"gpus": 1}}, "Set drainSeconds"),
        ({"hostsize": "1Gi"}, "hostsize"),
        ({"worker": {"replicas": 0}}, "replicas"),
        ({"worker": {"gpus": 1.5}}, "gpus"),
        ({"worker": {"replicas": 200, "gpus": 8}}, "1600 ranks"),
        ({"worker": {"rankMemory": "512Mi"}}, "at least 1Gi"),
        ({"settings": {"kv_dtype": "fp7"}}, "kv_dtype"),
        ({"settings": {"blok_size": 16}}, "blok_size"),
        ({"settings": {"host_size": "1Ti"}}, "host_size"),
        ({"env": {"KVTIDE_HOST_SIZE": "1Ti"}}, "KVTIDE_HOST_SIZE"),
        ({"env": {"RAY_AUTH_MODE": "disabled"}}, "RAY_AUTH_MODE"),
        ({"auth": {"tenants": ["operator"]}}, "tenants"),
        ({"auth": {"tenants": ["a b"]}}, "tenants"),
        ({"tls": {"enabled": False, "clientCASecret": "clients"}}, "mutual TLS"),
        ({"tls": {"clientCASecret": "clients"}}, "Set gateway.clientSecret"),
        ({"gateway": {"replicas": 0}}, "replicas"),
        ({"gateway": {"resources": {"limits": {"memory": 2}}}}, "gateway.resources.limits.memory cannot be 2"),
        ({"vllm": {"enabled": True}}, "needs GPUs"),
        ({"vllm": {"enabled": True}, "worker": {"gpus": 1}, "settings": {"engine": "vllm"}}, "Keep one of the two"),
        ({"vllm": {"args": ["--port=1"]}}, "args"),
        ({"disk": {"size": "lots"}}, "size"),
        ({"service": {"port": 70000}}, "port"),
        ({"model": "/models/qwen"}, "Set weights.volume"),
        ({"image": {"repository": "kvtide", "digest": "abc"}}, "digest"),
        ({"head": {"rayResources": {"requests": {"memory": "2049Mi"}}}}, "requests 2049Mi of memory"),
        ({"gateway": {"resources": {"limits": {"cpu": "500m"}}}}, "requests 1 of cpu"),
        ({"settings": {"device_size": "3Gi"}}, "Raise worker.rankMemory"),
        ({"settings": {"vllm_args": "--enforce-eager"}}, "needs settings.engine: vllm"),
        ({"settings": {"expert_parallel": True}}, "needs settings.engine: vllm"),
        ({"settings": {"engine": "vllm", "vllm_args": "-tp 16"}}, "cannot set a parallel size"),
        ({"settings": {"engine": "vllm", "expert_parallel": True}, "worker": {"replicas": 1}}, "two ranks"),
        ({"settings": {"events_listen": "0.0.0.0:5557"}}, "clear text"),
        ({"settings": {"events_replay_listen": "127.0.0.1:5557"}}, "needs settings.events_listen"),
        ({"disk": DISK, "hostSize": 0}, "Raise hostSize"),
        ({"disk": DISK | {"size": 0}}, "at least 1Mi"),
        ({"disk": {"volume": CLAIM}}, "one folder for all workers"),
        ({"auth": {"weights": {"nobody": 2}}}, "not in auth.tenants"),
        ({"auth": {"weights": {"default": 0}}}, "weights"),
        ({"auth": {"weights": {"default": 2}, "existingSecret": "mine"}}, "that Secret's tokens.yaml"),
        ({"labels": {"app.kubernetes.io/instance": "other"}}, "app.kubernetes.io/instance"),
        ({"worker": {"podLabels": {"team": "a b"}}}, "podLabels"),
        ({"worker": {"affinity": {"nodeaffinity": {}}}}, "nodeaffinity"),
        ({"worker": {"env": {"RAY_AUTH_MODE": "disabled"}}}, "RAY_AUTH_MODE"),
        ({"worker": {"extraResources": {"memory": "1Gi"}}}, "memory"),
        ({"head": {"extraVolumes": [{"name": "auth", "emptyDir": {}}]}}, "extraVolumes"),
        ({"head": {"extraVolumeMounts": [{"name": "auth", "mountPath": "/auth"}]}}, "not in head.extraVolumes"),
        ({"head": {"extraVolumeMounts": [{"name": "mine", "mountPath": "/etc/kvtide/tls"}]}}, "mountPath"),
        ({"rdma": {"resources": {"rdma/hca": 1}}, "settings": {"peer_transport": "tcp"}}, "would not use"),
        ({"store": {"url": "s3://key:secret@bucket"}}, "store/url"),
        ({"store": {"url": "s3://bucket", "volume": CLAIM}}, "Keep one of the two"),
        ({"store": {"volume": {"emptyDir": {}}}}, "one folder for the head and every worker"),
        ({"store": {"existingSecret": "mine"}}, "store.url, which is missing"),
        ({"gateway": {"engineKeySecret": "mine"}}, "needs daemonSet.enabled"),
        ({"example": "vllm", "env": {"VLLM_API_KEY": "mine"}}, "cannot have VLLM_API_KEY"),
        ({"example": "vllm", "worker": {"env": {"PYTHONPATH": "/mine"}}}, "must include /connector"),
        ({"example": "vllm", "worker": SHARED_MEMORY}, "cannot have /dev/shm"),
        ({"example": "daemonset", "model": "a/b"}, "Leave it out"),
        ({"example": "daemonset", "vllm": {"enabled": True}}, "Keep one of the two"),
        ({"example": "daemonset", "settings": {"prefix_reuse": False}}, "prefix_reuse"),
        ({"example": "daemonset", "settings": {"socket": "mine"}}, "Set daemonSet.socketFolder"),
        ({"example": "daemonset", "daemonSet": {"socketFolder": "/run"}}, "socketFolder"),
        ({"example": "daemonset", "daemonSet": {"socketFolder": "/run/kvtide/.."}}, "socketFolder"),
        ({"example": "daemonset", "daemonSet": {"group": 0}}, "group"),
        ({"example": "daemonset", "podSecurityContext": {"runAsUser": None}}, "runAsUser"),
    ],
)
def test_a_bad_value_is_rejected_by_name(values, cause):
    with pytest.raises(AssertionError, match=f"(?s)Error: .*{cause}"):
        render(**values)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--tensor-parallel-size 16", "needs 16 GPUs"),
        ("--tensor_parallel_size=16", "needs 16 GPUs"),
        ("-tp 4 --enforce-eager -pp=2 -dp 2", "needs 16 GPUs"),
        ("-tp 8 --nnodes 2", "cannot raise --nnodes"),
        ("-tp 8 -dcp 2", "cannot raise --decode-context"),
        ("'-tp 2'", "as one argument"),
        ("--api-key mine", "the gateway would not know it"),
        ("-tp 4 -dp 2 --max-num-seqs 16", None),
        ("-tp 16 -tp 8 --chat-template '- {{ a }}'", None),
        ("-tp 2 -dp 16 -dpl 4", None),
    ],
)
def test_vllms_arguments_must_fit_a_pod_of_eight_gpus(arguments, cause):
    with pytest.raises(AssertionError, match=cause) if cause else nullcontext():
        release = render("vllm", worker={"gpus": 8}, vllm={"args": (words := shlex.split(arguments))})
        assert release.container("worker", "vllm")["args"][1 : 1 + len(words)] == words


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize("tls", [{}, {"enabled": False}, {"clientCASecret": "clients"}])
def test_kvtide_accepts_the_config(example, tls):
    given = {"device_tokens": 12_000_000, "log_requests": True}
    release = render(example, tls=tls, settings=given, gateway={"clientSecret": "mine"})
    settings = Settings(**release.config)
    assert (settings.device_tokens, settings.log_requests) == (12_000_000, True)
    assert settings.nodes == (0 if example == "daemonset" else release.workers["replicas"])
    assert (settings.engine == "none") == (settings.device == "auto") == (example in ("vllm", "daemonset"))
    assert (settings.device == "cpu") == (example == "cpu")
    assert settings.ranks == (4 if settings.expert_parallel else None)  # any other service grows with its workers
    assert settings.allow_plaintext == (settings.tls_cert is None) == ("enabled" in tls)
    assert bool(settings.tls_client_ca) == ("clientCASecret" in tls)

    gateway = gateway_settings(release)
    assert (gateway.allow_plaintext, gateway.log_requests) == (settings.allow_plaintext, True)
    assert bool(gateway.tls_cert) == bool(gateway.tls_ca) == bool(settings.tls_cert)
    assert bool(gateway.tls_client_ca) == bool(gateway.client_cert) == bool(settings.tls_client_ca)
    assert bool(gateway.engine_key_file) == (example == "vllm")


def test_the_deepseek_example_hosts_vllm_on_the_ranks_that_hold_the_gpus():
    release = render("deepseek-r1", settings={"vllm_args": shlex.join(["--hf-overrides", AWKWARD])})
    settings = Settings(**release.config)
    assert (settings.engine, settings.expert_parallel, settings.kv_dtype) == ("vllm", True, "fp8")
    assert shlex.split(settings.vllm_args) == ["--hf-overrides", AWKWARD]
    assert settings.host_size >= settings.ranks * settings.device_size
    (ray,) = release.pods["worker"]["spec"]["containers"]
    assert ray["resources"]["limits"]["nvidia.com/gpu"] == settings.ranks


def test_every_setting_of_serve_is_in_the_schema_or_made_by_the_chart():
    offered = json.loads((CHART / "values.schema.json").read_text())["properties"]["settings"]["properties"]
    values = {"tls": {"clientCASecret": "clients"}, "disk": DISK, "store": {"volume": CLAIM}}
    made = {"ray_address", "gateway_listen"}  # the chart's gateways have pods of their own
    for example in "deepseek-r1", "daemonset":
        made |= render(example, gateway={"enabled": False}, **values).config.keys()
    assert offered.keys() | made == Settings.model_fields.keys()


@pytest.mark.parametrize("size", ["0", "512Mi", "1.5GiB", "40GB", "40G", 40_000_000_000, "2Ti"])
@pytest.mark.parametrize("gpus", [0, 8])
def test_the_budget_comes_out_at_host_size_under_the_pods_limit(size, gpus):
    release = render(hostSize=size, worker={"gpus": gpus, "rankMemory": "1Gi"})
    resources = release.container("worker", "ray")["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"]

    pod = Limit(parse_size("the limit", resources["limits"]["memory"]), used_bytes=GIB)
    memory = NodeMemory(4096 * GIB, 4000 * GIB, (pod,))
    budget = resolve_budget(memory, ranks=max(1, gpus), host_size_bytes=release.config["host_size"])
    assert (budget.bytes, budget.bound_by) == (parse_size("hostSize", str(size)), "host_size")
    assert budget.terms["cgroup"] <= max(budget.bytes + (1 << 20), 256 << 20)  # and the limit wastes nothing


def test_awkward_text_stays_text(tmp_path):
    release = render(
        model=AWKWARD,
        env={"NOTE": AWKWARD},
        huggingFace={"token": AWKWARD},
        podAnnotations={"note": AWKWARD},
        labels={"team": "no"},
        head={"env": {"OWN": AWKWARD}, "podLabels": {"tier": "1e3"}, "podAnnotations": {"own": AWKWARD}},
        auth={"tenants": ["no", "007"], "weights": {"007": 1000}},
        gateway={"tokenizer": AWKWARD, "chatTemplate": AWKWARD},
    )
    assert f"--tokenizer={AWKWARD}" in prepare(release, "gateway", "gateway", tmp_path).command
    assert (tmp_path / "config" / Path(gateway_settings(release).chat_template).name).read_text() == AWKWARD
    coordinator = prepare(release, "head", "coordinator", tmp_path)
    assert release.config["model"] == coordinator.env["NOTE"] == coordinator.env["HF_TOKEN"] == AWKWARD
    assert release.pods["worker"]["metadata"]["annotations"]["note"] == AWKWARD
    head = release.pods["head"]["metadata"]
    assert coordinator.env["OWN"] == head["annotations"]["own"] == AWKWARD
    assert (head["labels"]["team"], head["labels"]["tier"]) == ("no", "1e3")
    assert Tenants(tmp_path / "auth/tokens.yaml").weights == {"operator": 1, "no": 1, "007": 1000}
    assert {"tenant-no", "tenant-007"} < release.secret("-auth").keys()
    assert coordinator.command == prepare(render(), "head", "coordinator", tmp_path).command


def test_existing_secrets_replace_the_charts_own():
    release = render(**{key: {"existingSecret": "mine"} for key in ("auth", "tls", "huggingFace")})
    assert "Secret" not in {item["kind"] for item in release.objects}
    assert not any(f"kvtide-{name}" in json.dumps(release.objects) for name in ("auth", "tls", "hf"))


def test_ray_outlives_the_drain_and_the_pods_outlive_ray():
    release = render(drainSeconds=100)
    head, worker = (release.container(pod, "ray") for pod in ("head", "worker"))
    assert "lifecycle" not in worker  # its SIGTERM is what tells the coordinator to move its requests
    variables = {variable["name"]: variable.get("value") for variable in worker["env"]}
    waits_s = head["lifecycle"]["preStop"]["exec"]["command"][1], variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]
    for pod, seconds in zip(("head", "worker"), waits_s, strict=True):
        assert release.config["drain_s"] < int(seconds) < release.pods[pod]["spec"]["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("example", ["vllm", "daemonset"])
@pytest.mark.parametrize("component", ["head", "worker", "gateway"])
def test_a_components_values_reach_its_pod_and_no_other(example, component):
    apart = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "noisy"}}}
    own = {
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}},
        "priorityClassName": "high",
        "podLabels": {"tier": "cache"},
        "env": {"KEY": {"secretKeyRef": {"name": "mine", "key": "key"}}},
        "extraVolumes": [{"name": "scratch", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
    }
    plain, release = render(example, env={"KEY": "all"}), render(example, env={"KEY": "all"}, **{component: own})
    assert {name for name in plain.pods if plain.pods[name] != release.pods[name]} == {component}
    spec = release.pods[component]["spec"]
    assert spec["priorityClassName"] == "high" and own["extraVolumes"][0] in spec["volumes"]
    assert release.pods[component]["metadata"]["labels"]["tier"] == "cache"
    (rules,) = spec["affinity"]["podAntiAffinity"].values()
    assert rules[0] == apart and len(rules) == (2 if (example, component) == ("vllm", "worker") else 1)
    for container in spec["containers"]:
        (variable,) = (one for one in container["env"] if one["name"] == "KEY")
        assert variable["valueFrom"] == own["env"]["KEY"]
        assert own["extraVolumeMounts"][0] in container["volumeMounts"]


def test_a_users_variable_replaces_the_charts_default_and_no_name_comes_twice():
    own = {"OMP_WAIT_POLICY": "ACTIVE", "VLLM_NO_USAGE_STATS": "0", "PYTHONPATH": "/connector:/mine"}
    pods = render("vllm", env=own).pods
    for component in "head", "worker", "gateway":
        for container in pods[component]["spec"]["containers"]:
            variables = {one["name"]: one.get("value") for one in container["env"]}
            assert len(variables) == len(container["env"]) and own.items() <= variables.items()


def test_labels_reach_every_object_and_the_digest_every_container():
    digest = "sha256:" + "a" * 64
    release = render("daemonset", labels={"team": "kv"}, image={"repository": "kvtide", "digest": digest})
    assert all(item["metadata"]["labels"]["team"] == "kv" for item in (*release.objects, *release.pods.values()))
    specs = [pod["spec"] for pod in release.pods.values()]
    images = {one["image"] for spec in specs for one in spec["containers"] + spec.get("initContainers", [])}
    assert images == {f"kvtide:0.1.0@{digest}"}


@pytest.mark.parametrize("user", [0, 10001])
def test_the_host_tiers_container_gets_the_rdma_devices_and_as_root_may_lock_memory(user):
    values = {"rdma": {"resources": {"rdma/hca": 1}}, "worker": {"extraResources": {"ephemeral-storage": "9Gi"}}}
    release = render("vllm", podSecurityContext={"runAsUser": user, "runAsNonRoot": bool(user)}, **values)
    ray, vllm = (release.container("worker", name) for name in ("ray", "vllm"))
    assert ray["resources"]["limits"].items() > {"rdma/hca": 1, "ephemeral-storage": "9Gi"}.items()
    assert "rdma/hca" not in vllm["resources"]["limits"] and "add" not in vllm["securityContext"]["capabilities"]
    assert ray["securityContext"]["capabilities"].get("add") == (None if user else ["IPC_LOCK"])
    assert Settings(**release.config).peer_transport == "nixl"


def test_the_coordinator_and_the_host_tiers_get_the_store_and_gateways_and_vllm_do_not():
    users = ("head", "coordinator"), ("worker", "ray")
    bucket = render("vllm", store={"url": "gs://kv", "existingSecret": "key"})
    folder = render("vllm", store={"volume": CLAIM})
    assert (Settings(**bucket.config).store, Settings(**folder.config).store) == ("gs://kv", "file:///store")
    for pod, name in (*users, ("gateway", "gateway"), ("worker", "vllm")):
        has_key = bucket.container(pod, name).get("envFrom") == [{"secretRef": {"name": "key"}}]
        has_folder = {"name": "store", "mountPath": "/store"} in folder.container(pod, name)["volumeMounts"]
        assert has_key == has_folder == ((pod, name) in users)
    assert all({"name": "store"} | CLAIM in folder.pods[pod]["spec"]["volumes"] for pod, _ in users)


def test_what_reloads_is_mounted_so_that_kubernetes_updates_it():
    release = render("vllm", tls={"clientCASecret": "clients"}, gateway={"clientSecret": "mine"})
    for pod, name in ("head", "coordinator"), ("gateway", "gateway"):
        assert not any("subPath" in mount for mount in release.container(pod, name)["volumeMounts"])
    assert Settings(**release.config).follow_config


def test_a_gateway_beside_a_daemonset_gets_the_engines_key():
    release = render("daemonset", gateway={"engineKeySecret": "engines"})
    assert gateway_settings(release).engine_key_file == Path("/etc/kvtide/engine/key")
    volume = {"name": "engine", "secret": {"secretName": "engines", "items": [{"key": "key", "path": "key"}]}}
    assert volume in release.pods["gateway"]["spec"]["volumes"]


def test_vllm_drains_while_the_host_tier_and_the_pod_are_still_there():
    release = render("vllm", drainSeconds=100)
    vllm, ray = (release.container("worker", name) for name in ("vllm", "ray"))
    vllm_wait_s, ray_wait_s = (int(one["lifecycle"]["preStop"]["exec"]["command"][1]) for one in (vllm, ray))
    assert "--shutdown-timeout=100" in vllm["args"]
    assert 100 < vllm_wait_s + 100 < ray_wait_s < release.pods["worker"]["spec"]["terminationGracePeriodSeconds"]


def test_the_network_policy_opens_every_port_only_between_the_head_and_the_workers():
    policy = render().find("NetworkPolicy")["spec"]
    (unlimited,) = (rule for rule in policy["ingress"] if "ports" not in rule)
    assert unlimited["from"] == [{"podSelector": policy["podSelector"]}]
    closed = render(networkPolicy={"clients": [], "scrapers": []}, gateway={"clients": []})
    assert all(rule["from"] for rule in closed.find("NetworkPolicy")["spec"]["ingress"])  # none would admit everyone
    assert not closed.find("NetworkPolicy", "-gateway")["spec"]["ingress"]


def test_a_gateway_sees_the_engines_key_but_no_token_and_not_the_coordinators_private_key(tmp_path):
    release = render("vllm")
    gateway = prepare(release, "gateway", "gateway", tmp_path)
    seen = {*gateway.env.values(), *(file.read_text() for file in tmp_path.glob("*/*"))}
    secrets = release.secret("-auth") | release.secret("-tls")
    assert {key for key, value in secrets.items() if value in seen} == {"vllm", "ca.crt"}


def test_an_upgrade_stops_a_gateway_only_when_its_replacement_is_ready():
    strategy = render(gateway={"replicas": 8}).find("Deployment", "-gateway")["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxUnavailable": 0, "maxSurge": 1}


def test_the_gateway_can_be_left_out():
    assert "gateway" not in json.dumps([item["metadata"] for item in render(gateway={"enabled": False}).objects])


def test_the_disks_folder_is_mounted_where_the_host_tier_runs_and_no_two_workers_share_it():
    release = render(disk=DISK)
    spec, settings = release.pods["worker"]["spec"], Settings(**release.config)
    assert {"name": "disk", "mountPath": str(settings.disk_path)} in release.container("worker", "ray")["volumeMounts"]
    assert {"name": "disk"} | DISK["volume"] in spec["volumes"]
    assert settings.disk_size == 1 << 40 and "podAntiAffinity" in spec["affinity"]


def test_vllm_gets_the_gpus_its_own_address_and_a_connector_that_it_can_import(tmp_path):
    release = render("vllm", model=AWKWARD, vllm={"options": {"weights": AWKWARD}})
    limits = {name: release.container("worker", name)["resources"]["limits"] for name in ("ray", "vllm")}
    assert [limit.get("nvidia.com/gpu") for limit in limits.values()] == [None, 4]

    copier, vllm = (prepare(release, "worker", name, tmp_path) for name in ("connector", "vllm"))
    assert vllm.command[:5] == ["vllm", "serve", AWKWARD, "--data-parallel-size", "4"]
    assert vllm.env["VLLM_API_KEY"] == release.secret("-auth")["vllm"]
    given = json.loads(vllm.command[-1])["kv_connector_extra_config"]
    assert Options.of(given) == Options(address="http://127.0.0.1:8000", weights=AWKWARD)

    run(*copier.prefix, *copier.command, env=copier.env)
    found = "from kvtide_service.connectors import client; import kvtide, msgpack; print(client, kvtide, msgpack)"
    assert run(*vllm.prefix, "python", "-c", found, env=vllm.env).count("'/connector/") == 3
