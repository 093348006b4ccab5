"""An expert-parallel group of three ranks on two real nodes, with an engine that has a collective in each pass."""

import os
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from coupled import CANNOT_LOAD_ONCE, HANGS_ONCE, NOT_FINITE, RAISES_ONCE
from fleet import PATIENCE_S
from kvtide.errors import InputError
from kvtide_service import KVTideError, Unavailable
from kvtide_service.actors.group import PASSES_AHEAD
from kvtide_service.coordinator.cluster.group import RankGroup
from kvtide_service.coordinator.cluster.topology import Node
from kvtide_service.settings.config import Settings
from serving import Supervised, answer, prompt, until
from two_nodes import two_nodes

pytestmark = pytest.mark.recovery

RANKS = 3
NEW_TOKENS = 150


@pytest.fixture(scope="module")
def group():
    with two_nodes({"num_cpus": 0}, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}) as cluster:
        cluster.add_node()  # the head gets no rank, since it cannot be killed
        flags = "--engine", "coupled:load", "--expert-parallel", "--ranks", RANKS, "--hung-s", 6
        flags += "--ray-address", cluster.address, "--nodes", 2, "--device-tokens", 4096, "--host-size", "1MiB"
        with Supervised(*flags, env=cluster.env) as service:
            service.cluster = cluster
            yield service


def whole(kv, unlike=()):
    """The ranks' process ids, once all are there and none is among these."""

    def ready():
        with suppress(Unavailable):
            status = kv.status()
            pids = [rank.pid for rank in sorted(status.ranks, key=lambda rank: rank.rank)]
            return status.ready and not status.faults and len(set(pids) - set(unlike)) == RANKS and pids

    return until(ready, PATIENCE_S)


@contextmanager
def busy(kv):
    """Keep a stream open on each rank, and check at the end that none has lost or changed a token."""
    pids, prompts = whole(kv), [[9, *prompt(time.time_ns(), 20)] for _ in range(RANKS)]
    streams, firsts = [], []
    for tokens in prompts:
        streams.append(kv.stream(tokens, NEW_TOKENS))
        firsts.append(next(streams[-1]).tokens)
    yield pids
    for tokens, stream, first in zip(prompts, streams, firsts, strict=True):
        assert first + [token for event in stream for token in event.tokens] == answer(tokens, NEW_TOKENS)


def test_idle_ranks_step_with_a_busy_one_and_a_group_with_no_work_stops(group):
    kv, pids = group.client, whole(group.client)
    for count in 1, 2, 7, 30:
        assert kv.generate([9, count], count).tokens == answer([9, count], count)

    def passes():
        return [Path(kv.describe().model, f"passes-{pid}").stat().st_size for pid in pids]

    def has_stopped():
        before = passes()
        time.sleep(0.5)
        return passes() == before

    until(has_stopped)
    assert len(set(passes())) == 1 and passes()[0] <= 1 + 40 + 4 * PASSES_AHEAD
    assert whole(kv) == pids


def test_the_ranks_listen_only_on_the_address_of_their_node(group):
    sockets = [one for pid in whole(group.client) for one in psutil.Process(pid).net_connections("tcp")]
    assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}


def test_logits_that_are_not_finite_fail_one_request_and_restart_nothing(group):
    with busy(group.client) as pids, pytest.raises(KVTideError, match="not finite"):
        group.client.generate([NOT_FINITE, 7], 4)
    assert whole(group.client) == pids


def test_all_ranks_restart_when_a_step_hangs_and_again_when_one_cannot_load(group):
    with busy(group.client) as pids:
        Path(group.client.describe().model, CANNOT_LOAD_ONCE).touch()
        assert group.client.generate([HANGS_ONCE, 7], 4).tokens == answer([HANGS_ONCE, 7], 4)
    whole(group.client, unlike=pids)
    assert "cannot restart rank 1" in group.served.log and "failed, and will be restarted" not in group.served.log


def test_a_new_coordinator_takes_the_group_over_and_restarts_it_when_an_engine_raises(group):
    with busy(group.client) as pids:
        group.served.process.kill()
        group.stop()
        group.start()
    assert whole(group.client) == pids
    with busy(group.client):
        assert group.client.generate([RAISES_ONCE, 7], 4).tokens == answer([RAISES_ONCE, 7], 4)
    whole(group.client, unlike=pids)


def test_the_group_waits_for_a_node_to_replace_that_of_rank_0_and_takes_no_more(group):
    kv, cluster = group.client, group.cluster
    whole(kv)
    node = next(rank.node for rank in kv.status().ranks if rank.rank == 0)
    with pytest.raises(KVTideError, match="no node can be drained"):
        kv.drain(node)
    with busy(kv) as pids:
        cluster.kill_node(node)
        until(lambda: any("waits for a node" in fault.cause for fault in kv.status().faults))
        cluster.add_node()
    pids = whole(kv, unlike=pids)
    spare = cluster.add_node()
    until(lambda: f"node {spare[:8]} gets no ranks" in group.served.log)
    assert whole(kv) == pids


def test_a_group_that_cannot_work_is_refused():
    with pytest.raises(InputError, match="cannot apply under --engine transformers"):
        Settings.load({"model": "a model", "expert_parallel": True})
    with pytest.raises(InputError, match="at least two ranks"):
        RankGroup([Node("a", (0,), 1, 1)])
    with pytest.raises(InputError, match="a GPU for each rank"):
        RankGroup([Node("a", (0, 1), 1, 1)])
