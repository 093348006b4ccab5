"""Fetches by NIXL between two Ray nodes that have a network namespace each, and the death of either end."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from fleet import Fleet
from namespaces import is_isolated, namespaced_nodes
from serving import Supervised, answer, prompt, small_model, until

pytestmark = [pytest.mark.recovery, pytest.mark.skipif(not is_isolated(), reason="it needs a network of its own")]

POOL_TOKENS, CACHED, TOKEN_BYTES = 2048, 1024, 2048
seeds = count()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    model = small_model(tmp_path_factory.mktemp("model"), hidden_size=256)
    flags = "--model", model, "--device-tokens", POOL_TOKENS, "--max-seq-len", POOL_TOKENS, "--host-size", "32MiB"
    with namespaced_nodes() as cluster:
        flags += "--ray-address", cluster.address, "--nodes", 2, "--peer-transport", "nixl_tcp"
        with Supervised(*flags, env=cluster.env) as service:
            yield SimpleNamespace(cluster=cluster, fleet=Fleet(cluster, service, ""), kv=service.client)
            assert "Traceback" not in service.served.log


@contextmanager
def prefix_on_a_full_node(site):
    """Yields a prompt, the status of the node whose host tier has it, and that of the node where it must run."""
    kv, tokens, status = site.kv, prompt(next(seeds), CACHED + 1), site.fleet.whole()
    rank = kv.generate(tokens, 1).rank
    until(lambda: kv.offload(tokens) and kv.lookup(tokens)[0].cached.host == CACHED)
    lease = kv.admit(tokens, POOL_TOKENS - len(tokens), ttl=60)
    try:
        assert lease.rank == rank
        owner = next(one.node for one in status.ranks if one.rank == rank)
        yield tokens, *sorted(status.nodes, key=lambda node: node.node != owner)
    finally:
        kv.release(lease)
    site.fleet.idle()


def comes_by_nixl(site):
    def by_nixl():
        return sum(node.counters["nixl_fetched_bytes"] for node in site.kv.status().nodes)

    with prefix_on_a_full_node(site) as (tokens, _, _):
        before, result = by_nixl(), site.kv.generate(tokens, 20)
        assert (result.cached.host, result.tokens) == (CACHED, answer(tokens, 20))
        until(lambda: by_nixl() == before + CACHED * TOKEN_BYTES)


@pytest.mark.parametrize("victim", ["owner", "reader"])
def test_killing_either_end_in_the_middle_of_a_read_costs_a_recompute(site, victim):
    comes_by_nixl(site)
    with prefix_on_a_full_node(site) as (tokens, owner, reader), ThreadPoolExecutor(1) as thread:
        link, pid = site.cluster.node_of(owner.pid), (owner if victim == "owner" else reader).pid
        before = link.sent_bytes()
        with link.stalled_after(CACHED * TOKEN_BYTES // 4):
            result = thread.submit(site.kv.generate, tokens, 20)
            until(lambda: link.sent_bytes() > before + CACHED * TOKEN_BYTES // 8)
            os.kill(pid, signal.SIGKILL)
            site.fleet.whole(unlike={pid})
        assert result.result().tokens == answer(tokens, 20) and result.result().cached.host < CACHED
    survivor = (reader if victim == "owner" else owner).pid
    assert survivor in {node.pid for node in site.kv.status().nodes}
    comes_by_nixl(site)


def test_the_benchmark_sets_a_fetch_beside_nixls_plain_read():
    command = sys.executable, Path(__file__).parents[2] / "benchmarks/peer_fetch.py", "--toy"
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    assert re.search(r"^\| 96 \| [\d.]+ \| [\d.]+ \| \d+% \| [\d.]+ \| [\d.]+% \|$", result.stdout, re.MULTILINE)
