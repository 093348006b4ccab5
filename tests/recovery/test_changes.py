"""A service on a Ray cluster whose config and nodes change, and a job on that cluster that starts its own."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import yaml

from fleet import Load
from kvtide_service import Unavailable
from manual import ROOT
from serving import Supervised, alive, mount, prompt, small_model, until
from two_nodes import two_nodes

pytestmark = pytest.mark.recovery

MIB = 1 << 20


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as cluster:
        yield cluster


def test_a_setting_restarts_only_the_coordinator_and_drains_and_budgets_outlive_it(cluster, tmp_path):
    def configure(**changes):
        config.update(changes)
        mount(tmp_path, {"kvtide.yaml": yaml.dump(config).encode()})

    def status_when(condition):
        def check():
            with suppress(Unavailable):
                return (status := kv.status()).ready and condition(status) and status

        return until(check, 120)

    def restart_with(**changes):
        starts = service.served.log.count("listening on")
        configure(**changes)
        until(lambda: service.served.log.count("listening on") > starts, 120)

    def budgets(status):
        return [node.host_budget.bytes for node in status.nodes]

    config = {"follow_config": True, "nodes": 2, "host_size": "4MiB", "device_tokens": 2048}
    configure()
    head, worker = cluster.nodes
    flags = "--config", tmp_path / "kvtide.yaml", "--ray-address", cluster.address
    with Supervised(*flags, env=cluster.env) as service:
        kv = service.client
        kv.set_budget(3 * MIB)
        kv.set_budget(2 * MIB, node=head)
        kv.drain(worker)
        pid = status_when(lambda status: status.drained_nodes).ranks[0].pid
        kv.generate(prompt(1000, 65), 1)
        stream = kv.stream(prompt(1, 8), 1500)
        next(stream)
        restart_with(max_queue=100)
        assert len(list(stream)[-1].result.tokens) == 1500
        status = status_when(lambda status: status.ranks)
        assert [rank.pid for rank in status.ranks] == [pid]
        assert (status.drained_nodes, budgets(status)) == ([worker], [2 * MIB])
        assert kv.generate(prompt(1000, 65), 1).cached.total == 64

        kv.drain(worker, undo=True)
        assert sorted(budgets(status_when(lambda status: len(status.ranks) == 2))) == [2 * MIB, 3 * MIB]
        restart_with(host_size="5MiB")
        status = status_when(lambda status: len(status.ranks) == 2)
        assert budgets(status) == [5 * MIB] * 2 and pid in [rank.pid for rank in status.ranks]

        with Load(kv, pause_s=0.05):
            cluster.kill_node(worker)
            status_when(lambda status: [fault.part for fault in status.faults] == ["node"])
            configure(nodes=1)
            status_when(lambda status: not status.faults)
        assert service.served.log.count("restarting, since") == 2 and "Traceback" not in service.served.log


def job(cluster, *arguments, **options):
    return subprocess.Popen([sys.executable, *arguments], env=cluster.env, stdout=subprocess.PIPE, text=True, **options)


def test_the_example_of_a_ray_job_runs(cluster, tmp_path):
    settings = f"model={small_model(tmp_path)}", "engine=checking", "ranks=1", "device_tokens=2048"
    with job(cluster, ROOT / "examples/in_ray_job.py", cluster.address, *settings) as running:
        lines = running.stdout.read().splitlines()
    assert running.returncode == 0 and lines[-2].endswith("64 prompt tokens cached")
    assert lines[-1] == "the job goes on: 1.0"


JOB = """
import logging, os, signal, sys
import ray
from kvtide import InputError
from kvtide_service import start_service

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return handlers, list(logging.root.handlers), dict(os.environ), ray.get_runtime_context().get_job_id()

ray.init(address=sys.argv[1], runtime_env={"env_vars": {"OF_THE_JOB": "yes"}})
before = state()
try:
    start_service(model="/no/such/model")
except InputError as error:
    print(error)
service = start_service(model=sys.argv[2], engine="checking", ranks=1, device_tokens=2048)
assert state() == before
print(service.client().status().ranks[0].pid, flush=True)
input()
"""


def test_a_job_is_told_why_a_start_fails_keeps_its_own_state_and_takes_the_service_with_it(cluster, tmp_path):
    with job(cluster, "-c", JOB, cluster.address, small_model(tmp_path), stdin=subprocess.PIPE) as running:
        assert "/no/such/model" in running.stdout.readline()
        rank = psutil.Process(int(running.stdout.readline()))
        assert rank.environ()["OF_THE_JOB"] == "yes" and "OF_THE_JOB" not in os.environ
        processes = [rank, *psutil.Process(running.pid).children()]
        running.kill()
    until(lambda: not any(map(alive, processes)), 60)
