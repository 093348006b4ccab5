"""What the chart makes of its values."""

import json
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from deploy.charts import CHART, EXAMPLES, render, run
from deploy.containers import prepare
from kvtide.memory.budget import GIB, Limit, NodeMemory, resolve_budget
from kvtide_service.cli import app
from kvtide_service.connectors.options import Options
from kvtide_service.settings.config import Settings, parse_size
from kvtide_service.settings.gateway import GatewaySettings

pytestmark = pytest.mark.deploy

DISK = {"volume": {"hostPath": {"path": "/mnt/kvtide"}}, "size": "1Ti"}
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
    ],
)
def test_a_bad_value_is_rejected_by_name(values, cause):
    with pytest.raises(AssertionError, match=f"(?s)Error: .*{cause}"):
        render(**values)


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize("tls", [{}, {"enabled": False}, {"clientCASecret": "clients"}])
def test_kvtide_accepts_the_config(example, tls):
    given = {"device_tokens": 12_000_000, "log_requests": True}
    release = render(example, tls=tls, settings=given, gateway={"clientSecret": "mine"})
    settings = Settings(**release.config)
    assert (settings.device_tokens, settings.log_requests) == (12_000_000, True)
    assert settings.nodes == release.workers["replicas"]
    assert (settings.device, settings.ranks) == {"cpu": ("cpu", 2), "vllm": ("auto", None)}.get(example, ("cuda", 4))
    assert (settings.engine == "none") == (example == "vllm")
    assert settings.allow_plaintext == (settings.tls_cert is None) == ("enabled" in tls)
    assert bool(settings.tls_client_ca) == ("clientCASecret" in tls)

    gateway = gateway_settings(release)
    assert (gateway.allow_plaintext, gateway.log_requests) == (settings.allow_plaintext, True)
    assert bool(gateway.tls_cert) == bool(gateway.tls_ca) == bool(settings.tls_cert)
    assert bool(gateway.tls_client_ca) == bool(gateway.client_cert) == bool(settings.tls_client_ca)
    assert bool(gateway.engine_key_file) == (example == "vllm")


def test_the_deepseek_example_hosts_vllm_on_the_ranks_that_hold_the_gpus():
    release = render("deepseek-r1", settings={"vllm_args": shlex.join(["--hf-overrides", AWKWARD])})
    settings = Settings.load(release.config)
    assert (settings.engine, settings.expert_parallel, settings.kv_dtype) == ("vllm", True, "fp8")
    assert shlex.split(settings.vllm_args) == ["--hf-overrides", AWKWARD]
    assert settings.host_size >= settings.ranks * settings.device_size
    (ray,) = release.pods["worker"]["spec"]["containers"]
    assert ray["resources"]["limits"]["nvidia.com/gpu"] == settings.ranks


def test_every_setting_of_serve_is_in_the_schema_or_made_by_the_chart():
    offered = json.loads((CHART / "values.schema.json").read_text())["properties"]["settings"]["properties"]
    release = render(tls={"clientCASecret": "clients"}, disk=DISK, gateway={"enabled": False})
    made = release.config.keys() | {"ray_address", "gateway_listen"}  # the chart's gateways have pods of their own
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
        auth={"tenants": ["no", "007"]},
        gateway={"tokenizer": AWKWARD, "chatTemplate": AWKWARD},
    )
    assert f"--tokenizer={AWKWARD}" in prepare(release, "gateway", "gateway", tmp_path).command
    assert (tmp_path / "config" / Path(gateway_settings(release).chat_template).name).read_text() == AWKWARD
    coordinator = prepare(release, "head", "coordinator", tmp_path)
    assert release.config["model"] == coordinator.env["NOTE"] == coordinator.env["HF_TOKEN"] == AWKWARD
    assert release.pods["worker"]["metadata"]["annotations"]["note"] == AWKWARD
    assert {"tenant-no", "tenant-007"} < release.secret("-auth").keys()
    assert coordinator.command == prepare(render(), "head", "coordinator", tmp_path).command


def test_existing_secrets_replace_the_charts_own():
    release = render(**{key: {"existingSecret": "mine"} for key in ("auth", "tls", "huggingFace")})
    assert "Secret" not in {item["kind"] for item in release.objects}
    assert not any(f"kvtide-{name}" in json.dumps(release.objects) for name in ("auth", "tls", "hf"))


def test_ray_outlives_the_drain_and_the_pods_outlive_ray():
    release = render(drainSeconds=100)
    for pod in ("head", "worker"):
        _, seconds = release.container(pod, "ray")["lifecycle"]["preStop"]["exec"]["command"]
        assert release.config["drain_s"] < int(seconds) < release.pods[pod]["spec"]["terminationGracePeriodSeconds"]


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
