"""The DaemonSet mode: installed on an API server with no KubeRay, and then run beside a real vLLM's pod."""

import json
import os
import socket
import textwrap
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from benchmarks.peers.vllm_server import ENVIRONMENT, HERE, STAND_INS, VLLM, Server, call

from connectors.tiny_models import CACHED, FLAGS, Tiny, fresh
from deploy.api_server import api_server, create_pod, install, selected
from deploy.charts import ROOT, run
from deploy.containers import contacted, traced
from deploy.pods import NETWORK, Pod, pod_network
from kvtide_service import Client, Denied, KVTideError
from manual import samples
from serving import until
from tiny_tokenizers import save_chat_tokenizer

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]

# Nothing here maps the Service's port to the container's, and the tests call an address that no certificate names.
VALUES = {"hostSize": "256Mi", "service": {"port": 9000}, "tls": {"enabled": False}}
VALUES["store"] = {"volume": {"hostPath": {"path": "/store"}}}
VALUES["gateway"] = {
    "extraVolumes": [{"name": "model", "hostPath": {"path": "/model"}}],  # for the engine's tokenizer
    "extraVolumeMounts": [{"name": "model", "mountPath": "/model"}],
}
SERVICE_IP = f"{NETWORK}.100"
SERVICES = {"kvtide": SERVICE_IP, "kvtide-ray": SERVICE_IP}
ENGINE_USER, OTHER_USER = 2000, 2001
TOKEN_BYTES = 2 * 2 * 2 * 64 * 4  # layers, K and V, heads, their size, and float32
OLDER = 'import kvtide_service; kvtide_service.__version__ = "0.0.1"'
DOCUMENTED = next(text for text in samples("deployment", "yaml") if "supplementalGroups" in text)

# Prints how many files the host tier hands over, and then tries to make a file in the socket's folder.
CALLER = """
import json
import os
from kvtide_service.net.stream import dial, engine_endpoint

for step in lambda: len(dial(engine_endpoint("/run/kvtide/kvtide.sock"))[1]), lambda: os.mkdir("/run/kvtide/mine"):
    try:
        print(step())
    except Exception as error:
        print(error)
"""


class Engine(Server):
    """A vLLM that is already running."""

    def __init__(self, address):
        self.address = address


def engine_spec(user, model):
    """The pod of a vLLM Deployment, with the lines that the manual says to add."""
    spec = yaml.safe_load(DOCUMENTED)
    (container,) = spec["containers"]
    spec["securityContext"] |= {"runAsUser": user, "runAsGroup": user}
    spec["volumes"] += {"name": "tmp", "emptyDir": {}}, {"name": "model", "hostPath": {"path": model}}
    container["volumeMounts"] += {"name": "tmp", "mountPath": "/tmp"}, {"name": "model", "mountPath": "/model"}
    flags = "--dtype", "float32", "--max-model-len", "256", "--block-size", "16", "--enable-prompt-tokens-details"
    container["command"] = [str(VLLM), "serve", "/model", *STAND_INS, *FLAGS, *flags]
    path = os.pathsep.join(map(str, (HERE, ROOT / "cache", ROOT / "service")))
    variables = ENVIRONMENT | {"HOME": "/tmp", "PYTHONPATH": path}
    container["env"] += [{"name": name, "value": value} for name, value in variables.items()]
    return spec


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")):
        yield install("kvtide", "daemonset", **VALUES)


@pytest.fixture(scope="module")
def site(release, tmp_path_factory):
    """The engine starts first, and then the worker, which has no head to join yet."""
    with pod_network(), ExitStack() as stack:
        folder = tmp_path_factory.mktemp("pods")
        site = SimpleNamespace(release=release, folder=folder, stack=stack)
        site.model = Tiny.random(folder / "host/model", "llama")
        save_chat_tokenizer(site.model.folder)
        run("chmod", "-R", "a+rX", site.model.folder)
        (folder / "host/store").mkdir()
        os.chown(folder / "host/store", 10001, 10001)
        engine_pod = add_pod(site, engine_spec(ENGINE_USER, "/model"), 30)
        site.vllm = engine_pod.start("vllm")
        start_worker(site, 20)
        site.worker.wait_for_log("ray", "waiting for the head")
        start_head(site, 10)
        site.engine = Engine(f"http://{engine_pod.ip}:8000")
        until(lambda: is_healthy(site.engine.address) or site.vllm.poll() is not None, 600)
        site.operator = stack.enter_context(client(site, "operator"))
        wait_for_engine(site)
        yield site


def add_pod(site, spec, number, **options):
    return site.stack.enter_context(Pod(site.release, spec, site.folder, number, SERVICES, **options))


def start_worker(site, number):
    site.worker = add_pod(site, site.release.pods["worker"]["spec"], number)
    site.worker.run("socket-folder").check_returncode()
    site.node = site.worker.start("ray", traced(site.worker.folder / "calls"))


def start_head(site, number):
    site.head = add_pod(site, site.release.pods["head"]["spec"], number, service_ip=SERVICE_IP)
    site.head.start("ray", traced(site.head.folder / "calls"))
    site.head.start("coordinator")


def client(site, key):
    return Client(f"{SERVICE_IP}:9000", token=site.release.secret("-auth")[key], allow_plaintext=True, reconnect_s=0)


def is_healthy(address):
    with suppress(OSError), call(f"{address}/health"):
        return True


def status(site):
    with suppress(KVTideError):
        return site.operator.status()


def wait_for_engine(site, other_than=None):
    """Return the one node, once it has the engine as a rank."""

    def node():
        now = status(site)
        return now and now.ranks and len(now.nodes) == 1 and now.nodes[0].node != other_than and now.nodes[0]

    return until(node, 200)


def stored_prompt(site):
    """Return a new prompt, once the host tier has it and vLLM's own cache does not."""
    before, prompt = status(site).nodes[0].host.cached, fresh()
    assert site.model.cached_by(site.engine, prompt) == 0
    until(lambda: status(site).nodes[0].host.cached >= before + CACHED * TOKEN_BYTES, 200)
    site.engine.forget()
    return prompt


def process_of(parent, words):
    """The deepest process below `parent` whose command has these words."""
    found = [one for one in parent.children(recursive=True) if words in " ".join(one.cmdline())]
    return max(found, key=lambda one: len(one.parents()))


def test_it_installs_with_no_kuberay_and_every_pod_is_admitted(release):
    engine = {"metadata": {}, "spec": yaml.safe_load(DOCUMENTED)}
    engine["spec"]["containers"][0]["image"] = "vllm"
    for name, template in (release.pods | {"engine": engine}).items():
        create_pod(name, template)
    assert release.pods.keys() == {"head", "worker", "gateway", "test"}
    assert selected({"matchLabels": release.find("Service", "-ray")["spec"]["selector"]}) == ["head"]
    assert selected(release.find("PodDisruptionBudget")["spec"]["selector"]) == ["head"]
    assert selected(release.find("NetworkPolicy")["spec"]["podSelector"]) == ["head", "worker"]
    assert textwrap.indent(DOCUMENTED, "  ") in run("helm", "get", "notes", "kvtide")


def test_a_vllm_with_its_own_network_and_user_hits_and_is_leased(site):
    assert site.model.cached_by(site.engine, stored_prompt(site)) == CACHED
    vllm, tier = process_of(site.vllm, "vllm serve"), process_of(site.node, "ray::HostActor")
    assert (vllm.uids().real, tier.uids().real) == (ENGINE_USER, 10001)
    assert len({Path(f"/proc/{pid}/ns/net").readlink() for pid in (vllm.pid, tier.pid, os.getpid())}) == 3
    with client(site, "tenant-default") as tenant:
        tenant.release(lease := tenant.admit(fresh(), 8, timeout=200))
    assert lease.address == site.engine.address
    until(lambda: any((site.folder / "host/store").iterdir()) and not status(site).faults, 200)

    tested = add_pod(site, site.release.pods["test"]["spec"], 40).run("test")
    assert (tested.returncode, tested.stdout) == (0, "1 of 1 host tiers are up; engines have 1 ranks\n"), tested.stderr
    for port in 6380, 9000:  # the readiness probes'
        socket.create_connection((site.head.ip, port)).close()
    socket.create_connection((site.worker.ip, 6380)).close()


def test_the_gateway_sends_a_request_to_the_engines_pod(site):
    prompt = stored_prompt(site)
    with add_pod(site, site.release.pods["gateway"]["spec"], 50) as pod:
        pod.start("gateway")
        until(lambda: is_healthy(f"http://{pod.ip}:9091"), 200)
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 1}
        key = {"Authorization": f"Bearer {site.release.secret('-auth')['tenant-default']}"}
        with call(f"http://{pod.ip}:8080/v1/completions", body, key) as response:
            usage = json.load(response)["usage"]
    assert usage["completion_tokens"] == 1
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0  # the tenant has a cache of its own


@pytest.mark.parametrize(("number", "in_group"), [(41, True), (42, False)])
def test_only_the_group_gets_the_arena_and_nobody_can_write_the_folder(site, number, in_group):
    spec = engine_spec(OTHER_USER, "/model")
    spec["containers"][0]["volumeMounts"][0]["readOnly"] = False
    if not in_group:
        del spec["securityContext"]["supplementalGroups"]
    called, wrote = add_pod(site, spec, number).run("vllm", "python", "-c", CALLER).stdout.splitlines()
    assert called == "1" if in_group else "Permission denied" in called
    assert "Permission denied" in wrote


@pytest.mark.parametrize(
    ("number", "script", "cause"),
    [
        (43, "RAY_AUTH_TOKEN= kvtide node", "RAY_AUTH_TOKEN must hold"),
        (44, f"RAY_AUTH_TOKEN={'0123456789' * 3} kvtide node", "token is missing or incorrect"),
        (45, f"PYTHONPATH=/tmp:$PYTHONPATH; echo '{OLDER}' > /tmp/sitecustomize.py; kvtide node", "this node 0.0.1"),
    ],
    ids=["no token", "wrong token", "older"],
)
def test_a_node_without_the_token_or_of_another_version_cannot_join(site, number, script, cause):
    pod = add_pod(site, site.release.pods["worker"]["spec"], number)
    ran = pod.run("ray", "sh", "-c", f"{script} --ip {pod.ip} --join kvtide-ray.default.svc:6379")
    assert ran.returncode == 1 and cause in ran.stderr, ran.stderr


def test_a_new_tenant_restarts_nothing_and_a_new_setting_only_the_coordinator(site):
    def upgrade(**values):
        site.release = install("kvtide", "daemonset", **VALUES, auth={"tenants": ["default", "ann"]}, **values)
        site.head.update(site.release)

    def is_known(tenant):
        with suppress(Denied):
            return tenant.describe()

    prompt, node = stored_prompt(site), wait_for_engine(site)
    starts = site.head.log("coordinator").count("listening on")
    upgrade()
    with client(site, "tenant-ann") as ann:
        until(lambda: is_known(ann), 200)
    assert site.head.log("coordinator").count("listening on") == starts

    upgrade(settings={"max_queue": 99})
    site.head.wait_for_log("coordinator", "listening on", starts + 1)
    assert wait_for_engine(site).incarnation == node.incarnation
    with call(f"http://{site.head.ip}:9090/metrics") as metrics:
        assert b"kvtide_queue_limit 99" in metrics.read()
    assert site.model.cached_by(site.engine, prompt) == CACHED


def test_the_worker_joins_a_new_head_and_the_engine_a_new_worker(site):
    first = wait_for_engine(site)
    site.head.close()
    assert site.model.cached_by(site.engine, fresh()) == 0  # the engine goes on meanwhile
    start_head(site, 11)
    second = wait_for_engine(site, other_than=first.node)
    assert site.model.cached_by(site.engine, stored_prompt(site)) == CACHED

    process_of(site.node, "kvtide node").terminate()
    assert site.node.wait(200) == 0  # which strace does only once all of Ray's processes are gone
    assert not list((site.worker.folder / "tmp").glob("kvtide-*"))
    start_worker(site, 21)
    wait_for_engine(site, other_than=second.node)
    assert site.model.cached_by(site.engine, stored_prompt(site)) == CACHED


def test_the_nodes_have_contacted_only_each_other(site):
    files = list(site.folder.glob("pod*/calls"))
    own = {"127.0.0.1", SERVICE_IP, *(f"{NETWORK}.{number}" for number in (10, 11, 20, 21))}
    assert files and all(set() < contacted(file) <= own for file in files)
