"""The chart's commands, config and environment, run for real on a Ray cluster on loopback."""

import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.error import HTTPError, URLError
from urllib.request import urlopen

import psutil
import pytest

from deploy.charts import render, run
from deploy.containers import contacted, fill, prepare, traced
from gateways import Front
from kvtide.errors import InputError
from kvtide.memory.budget import GIB
from kvtide_service import Client, Denied
from kvtide_service.cluster import ray_session
from serving import answer, prompt, small_model, until
from tiny_tokenizers import save_chat_tokenizer
from two_nodes import two_nodes

pytestmark = pytest.mark.deploy

MODEL = """a "model's" $(HOME)"""


def node_options(group):
    """What `ray start` would make of a group's parameters, less its address and port."""
    params = group["rayStartParams"]
    counts = {name.replace("-", "_"): int(params[name]) for name in ("num-cpus", "num-gpus", "object-store-memory")}
    return counts | {"resources": json.loads(*shlex.split(params["resources"]))}


def port(container, name):
    return next(port["containerPort"] for port in container["ports"] if port["name"] == name)


def probe(container, kind):
    """The status that the kubelet would get."""
    get = container[kind]["httpGet"]
    with suppress(URLError):
        try:
            return urlopen(f"http://127.0.0.1:{port(container, get['port'])}{get['path']}", timeout=30).status
        except HTTPError as error:
            return error.code


def worker_bytes(node):
    """The memory of a node's daemons, with pages that they share counted for each."""
    (raylet,) = (p for p in psutil.process_iter(["cmdline"]) if f"--node_id={node}" in (p.info["cmdline"] or ()))
    family = {raylet, *raylet.children(recursive=True)}
    return sum(p.info["memory_info"].rss for p in psutil.process_iter(["memory_info"]) if p in family)


def test_the_rendered_pods_wait_for_their_workers_serve_scale_drain_and_contact_nobody(tmp_path):
    values = {
        "model": f"/models/{MODEL}",
        "weights": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
        "hostSize": "64Mi",
        "settings": {"engine": "checking", "device_tokens": 4096},
        "service": {"port": 9000},  # nothing here maps the Service's port to the container's
    }
    release = render(**values)
    (tmp_path / "weights" / MODEL).mkdir(parents=True)
    save_chat_tokenizer(small_model(tmp_path / "weights" / MODEL))
    containers = ("head", "ray"), ("head", "coordinator"), ("test", "test"), ("gateway", "gateway")
    ray, serve, test, gateway = (prepare(release, pod, name, tmp_path) for pod, name in containers)
    gateway_spec = release.container("gateway", "gateway")
    spec, tokens = release.container("head", "coordinator"), release.secret("-auth")
    head, worker = node_options(release.head) | {"gcs_server_port": 6379}, node_options(release.workers)

    with ExitStack() as stack:
        prefix = [*traced(tmp_path / "ray.calls"), *ray.prefix]
        cluster = stack.enter_context(two_nodes(head, worker, env=ray.env, prefix=prefix))
        log = tmp_path / "log"
        stack.callback(lambda: print(log.read_text()))
        command = [*traced(tmp_path / "serve.calls"), *serve.prefix, *serve.command]
        process = stack.enter_context(psutil.Popen(command, env=serve.env, stderr=stack.enter_context(log.open("w"))))
        stack.callback(lambda: process.poll() is None and [child.kill() for child in process.children()])
        front = stack.enter_context(
            psutil.Popen([*traced(tmp_path / "gateway.calls"), *gateway.prefix, *gateway.command], env=gateway.env)
        )
        stack.callback(lambda: front.poll() is None and [child.kill() for child in front.children()])

        until(lambda: "1 of 2 have joined" in log.read_text() or process.poll(), 120)
        assert [probe(spec, f"{kind}Probe") for kind in ("startup", "liveness", "readiness")] == [200, 200, 503]
        until(lambda: probe(gateway_spec, "startupProbe") == 200, 120)
        assert [probe(gateway_spec, f"{kind}Probe") for kind in ("liveness", "readiness")] == [200, 503]
        assert worker_bytes(cluster.nodes[1]) < GIB / 2  # half of what the chart allows for them
        cluster.add_node(**worker)
        until(lambda: probe(spec, "readinessProbe") == 200, 120)

        operator, tenant, stranger = (
            stack.enter_context(Client(f"localhost:{port(spec, 'grpc')}", token=token, tls_ca=tmp_path / "tls/ca.crt"))
            for token in (tokens["operator"], tokens["tenant-default"], None)
        )
        assert tenant.generate(prompt(1, 100), 20).tokens == answer(prompt(1, 100), 20)
        with pytest.raises(Denied):
            stranger.generate([1], 1)
        budgets = {node.node: node.host_budget.bytes for node in operator.status().nodes}
        assert budgets == dict.fromkeys(cluster.nodes[1:], 64 << 20)  # and nothing on the head
        assert "2 of 2 ranks" in run(*test.prefix, *test.command, env=test.env)

        until(lambda: probe(gateway_spec, "readinessProbe") == 200, 120)
        (tmp_path / "gateway-ca").write_text(release.secret("-gateway-tls")["ca.crt"])
        api = Front(f"https://localhost:{port(gateway_spec, 'api')}", tmp_path / "gateway-ca")
        with api.openai(tokens["tenant-default"]) as client:
            chat = {"model": client.models.list().data[0].id, "messages": [{"role": "user", "content": "Hello"}]}
            assert client.chat.completions.create(max_tokens=5, **chat).usage.completion_tokens == 5
        front.children(recursive=True)[-1].terminate()
        assert front.wait(60) == 0

        config = next(volume for volume in release.pods["head"]["spec"]["volumes"] if volume["name"] == "config")
        fill(render(**values, worker={"replicas": 3}), config, tmp_path)
        cluster.add_node(**worker)
        until(lambda: "reloaded" in log.read_text() and len(operator.status().ranks) == 3, 120)
        assert log.read_text().count("listening on") == 1

        leases = [tenant.admit([1], 4095, ttl=60) for _ in range(3)]  # which fill the pools
        waiting = stack.enter_context(ThreadPoolExecutor()).submit(tenant.generate, prompt(2, 50), 50)
        until(lambda: operator.status().waiting)
        process.children(recursive=True)[1].terminate()  # kvtide, below strace and bubblewrap
        until(lambda: probe(spec, "readinessProbe") == 503)
        tenant.release(leases[0])
        assert waiting.result().tokens == answer(prompt(2, 50), 50)
        assert process.wait(60) == 0

    for name in ("ray", "serve", "gateway"):
        assert contacted(tmp_path / f"{name}.calls") == {"127.0.0.1"}


def test_rays_usage_module_finds_nothing_to_contact_in_the_head_pod(tmp_path):
    """`ray start` runs this module, which the cluster above leaves out. Here any use of a socket is refused."""
    script = """
import os, sys
from ray._common.usage import usage_lib

def refuse(event, arguments):
    if event.startswith("socket."):
        os._exit(1)

sys.addaudithook(refuse)
usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
try:
    usage_lib.UsageReportClient().report_usage_data(
        usage_lib._usage_stats_report_url(), usage_lib.generate_disabled_report_data()
    )
except ValueError as error:
    print(usage_lib.usage_stats_enabled(), error)
"""
    ray = prepare(render(), "head", "ray", tmp_path)
    assert run(*ray.prefix, sys.executable, "-c", script, env=ray.env).startswith("False Invalid URL")


@pytest.mark.parametrize("address", ["local", ""])
def test_an_address_that_would_start_ray_unconfined_is_refused(address, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # so that Ray cannot start, whatever happens
    with pytest.raises(InputError, match="HOST:PORT"), ray_session(address):
        pass
