"""Two real nodes, and the loss of each kind of process under load. Every answer is checked, token for token."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fleet import Load, fleet
from kvtide_service import AsyncClient, Cached, InvalidRequest, NotFound
from serving import TOKEN_BYTES, answer, kvtide, logprobs, prompt, until
from soak import soak

pytestmark = pytest.mark.recovery


@pytest.fixture(scope="module")
def _fleet():
    with fleet("--hung-s", 6) as running:
        yield running


@pytest.fixture
def two(_fleet):
    yield _fleet
    _fleet.idle()
    assert "Traceback" not in _fleet.service.served.log


def node_of(kv, rank):
    """A node that joins before its forerunner is missed gets a new rank, so no test may count on the numbers."""
    return next(one.node for one in kv.status().ranks if one.rank == rank)


def on_disk(kv, tokens):
    """Generate, and wait until the disk has the prompt. Returns the node."""

    def written():
        return sum(node.counters["disk_written_bytes"] for node in kv.status().nodes)

    before, node = written(), node_of(kv, kv.generate(tokens, 1).rank)
    until(lambda: written() >= before + (len(tokens) - 1) * TOKEN_BYTES)
    return node


@pytest.mark.parametrize("fault", ["kill_rank", "kill_host_tier", "kill_node", "freeze_rank", "freeze_host_tier"])
def test_requests_go_on_with_the_same_tokens_and_the_lost_process_comes_back(two, fault):
    with Load(two.kv, pause_s=0.05) as load:
        endless = [two.kv.stream(prompt(seed, 8), 700) for seed in range(2)]
        firsts = [next(stream).tokens for stream in endless]
        getattr(two, fault)()
        load.progress()
    for seed, (first, stream) in enumerate(zip(firsts, endless, strict=True)):
        assert first + [token for event in stream for token in event.tokens] == answer(prompt(seed, 8), 700)
    assert not load.counts["turned_away"]


def test_a_new_coordinator_keeps_the_actors_and_the_cache_and_both_clients_carry_on(two):
    kv, kept = two.kv, prompt(1001, 65)
    kv.invalidate(salt="")  # so its keys are those of an epoch that only the memo tells of
    kv.generate(kept, 1)

    async def from_asyncio():
        async with AsyncClient(kv.address) as client:
            return await client.generate(prompt(1, 8), 2000, request_id="async", logprobs=2)

    def from_a_thread():
        return kv.generate(prompt(1, 8), 2000, request_id="sync")

    with ThreadPoolExecutor() as threads:
        lease, results = kv.admit([1], 9, ttl=60), []
        for name, ask in ("async", lambda: asyncio.run(from_asyncio())), ("sync", from_a_thread):
            results.append(threads.submit(ask))
            until(lambda name=name: _suspended(kv, name))
        before = two.whole()
        two.kill_coordinator()
        assert [result.result().tokens for result in results] == [answer(prompt(1, 8), 2000)] * 2
        asked = results[0].result()
        assert (asked.logprobs, asked.top_logprobs) == logprobs(asked.tokens, 2)
    after = two.whole()
    assert [part.pid for part in (*after.ranks, *after.nodes)] == [part.pid for part in (*before.ranks, *before.nodes)]
    assert kv.generate(kept, 1).cached.total == 64
    with pytest.raises(NotFound):
        kv.renew(lease)


def _suspended(kv, request_id):
    try:
        kv.suspend(request_id)
    except NotFound:
        return False
    return True


def test_a_new_host_tier_takes_no_memory_while_a_rank_may_still_map_the_old_one(two):
    status = two.whole()
    rank, node = status.ranks[0], next(node for node in status.nodes if node.node == status.ranks[0].node)
    os.kill(rank.pid, signal.SIGSTOP)
    try:
        os.kill(node.pid, signal.SIGKILL)
        until(lambda: ("host_tier", node.node) in [(fault.part, fault.name) for fault in two.kv.status().faults])
        new = until(
            lambda: [n for n in two.kv.status().nodes if n.node == node.node and n.incarnation > node.incarnation]
        )
        assert new[0].committed_bytes == new[0].host.total == 0
    finally:
        os.kill(rank.pid, signal.SIGCONT)
    pid = two.whole().ranks[0].pid
    assert (
        len({line.split()[4] for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "kvtide-arena" in line})
        == 1
    )


def test_a_prefix_is_fetched_from_another_node_whose_budget_is_different(two):
    kv, tokens = two.kv, prompt(1003, 513)
    node = on_disk(kv, tokens)
    kv.set_budget(512 << 10, node=node[:8])
    assert sorted(one.host_budget.bytes for one in kv.status().nodes) == [512 << 10, 1 << 20]
    lease = kv.admit(tokens, 2048 - len(tokens), ttl=60)  # it takes the whole of the rank that has the prefix
    try:
        result = kv.generate(tokens, 20)
    finally:
        kv.release(lease)
        kv.set_budget(1 << 20)
    assert node_of(kv, lease.rank) == node != node_of(kv, result.rank)
    assert (result.cached, result.tokens) == (Cached(host=512), answer(tokens, 20))


def test_a_node_drains_under_load_and_joins_again_and_a_new_one_gets_a_rank(two):
    kv, (head, worker) = two.kv, two.cluster.nodes
    with Load(kv, pause_s=0.05) as load:
        assert "is drained" in kvtide("drain", worker[:8], kv.address).stdout
        assert (list(kv.status().drained_nodes), [rank.node for rank in two.whole(1).ranks]) == ([worker], [head])
        with pytest.raises(NotFound, match=f"no node's id begins with 'z'. The nodes are .*{head[:8]}"):
            kv.drain("z")
        with pytest.raises(InvalidRequest, match="no other node"):
            kv.drain(head)
        load.progress()
        kv.drain(worker, undo=True)
        third = two.cluster.add_node(env_vars={"NODE": "third"})
        assert {rank.node for rank in two.whole(3).ranks} == {head, worker, third}
        two.cluster.kill_node(third)
        two.whole(2)
        assert ("node", third) in [(fault.part, fault.name) for fault in kv.status().faults]
    assert not load.counts["turned_away"]


def test_a_rank_that_ray_has_given_up_on_is_made_anew(two):
    script = (
        "import sys; from kvtide_service.cluster import ray_session\n"
        "with ray_session(sys.argv[1]): import ray; ray.kill(ray.get_actor(max(ray.util.list_named_actors())))"
    )
    before = {rank.pid for rank in two.whole().ranks}
    subprocess.run([sys.executable, "-c", script, two.cluster.address], env=two.cluster.env, check=True)
    until(lambda: "Ray will not restart" in two.service.served.log)
    assert len(before - {rank.pid for rank in two.whole().ranks}) == 1


def test_a_client_that_freezes_loses_its_memory_and_carries_on_when_it_thaws(two):
    script = (
        "import os, signal, sys; from kvtide_service import Client\n"
        "stream = Client(sys.argv[1]).stream([1], 10**7, shift_keep=0); next(stream)\n"
        "print(flush=True); os.kill(os.getpid(), signal.SIGSTOP)\n"
        "for _ in stream: pass"
    )

    def running():
        return sum(rank.running for rank in two.kv.status().ranks)

    with subprocess.Popen([sys.executable, "-c", script, two.kv.address], stdout=subprocess.PIPE) as client:
        try:
            client.stdout.readline()
            until(running)
            until(lambda: not running())
            client.send_signal(signal.SIGCONT)
            until(running)
        finally:
            client.kill()


def test_a_short_soak(two):
    load, times, _ = soak(two, 12, 0.5, faults=("kill_rank", "kill_host_tier"), pause_s=0.02)
    assert times and load.counts["finished"]
