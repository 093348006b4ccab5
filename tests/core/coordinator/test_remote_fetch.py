"""Prefixes on a disk or another node, and what a new coordinator may trust."""

import numpy as np
import pytest

from kvtide.core.coordinator.config import CoordinatorConfig
from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.coordinator.remote_fetch import EVIDENCE_BYTES, RETRY_EVERY, STAGE_S
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.host.slots import SlotManager
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.labels import TENANT_SHIFT
from kvtide.core.pages.pool import Change, Usage
from kvtide.core.pages.slabs import Geometry
from kvtide.core.protocol.epochs import BY_SALT, PLAIN, Epochs, Scope
from kvtide.core.protocol.host import Complete, HostReport, HostState, KeyState, PrepareStore, ReleaseSuspended, Stage
from kvtide.core.protocol.rank import Offer, Outcome, RankReport, RankState
from kvtide.core.protocol.request import new_request, with_generated
from kvtide.sim import faults
from simulated import BLOCK, LAYOUT, Sim, tokens


@pytest.fixture
def sim(monkeypatch):
    monkeypatch.setattr(faults, "SPOILS", 0)
    return Sim(256, 256, cluster={"disk_bytes": 1 << 20})


def hit(entry):
    return entry.hit.device_tokens, entry.hit.host_tokens, entry.hit.disk_tokens


def test_what_every_other_tier_has_lost_comes_from_the_disk_even_under_a_new_coordinator(sim):
    sim.run(prompt := tokens(0, 65))
    sim.cluster.kill_rank(0, None)
    sim.cluster.start_host()
    sim.cluster.start_rank(0)
    assert sim.kill_coordinator()
    sim.calm()
    assert [hit(sim.run(prompt, 5)) for _ in range(2)] == [(0, 0, 64), (64, 0, 0)]


def test_a_restarted_rank_is_not_credited_with_its_old_blocks():
    sim = Sim(256)
    entry = sim.run(tokens(0, 65))
    assert sim.model.best_hit(entry.request.keys)[1] == 64
    sim.cluster.kill_rank(0, None)
    sim.cluster.start_rank(0)
    sim.calm()
    assert sim.model.best_hit(entry.request.keys)[1] == 0


def test_the_next_request_is_prefetched_while_it_waits_for_a_place_in_the_batch():
    sim = Sim(256, 1024, max_batch_size=1)
    sim.push_to_host(prompt := tokens(0, 65))
    sim.run(tokens(1, 200))
    sim.coordinator.cache_ops.offload(PLAIN, sim.run(tokens(1, 200)).request.keys)
    running, waiting = sim.submit(tokens(2, 8), 60), sim.submit(prompt, 1)
    sim.until(lambda: sim.total("onboard_bytes") and not sim.rank.pool.in_flight_bytes)
    assert running.end is None
    sim.calm()
    assert hit(waiting.end.entry) == (64, 0, 0)


class TwoNodes:
    """A rank on `near`, and a prompt that only the host tier of `far` has."""

    def __init__(self, fetch_ns=0, max_queue=100):
        self.core = core = Coordinator(CoordinatorConfig(max_queue), 1)
        self.model = core.serve("model", Footprint(LAYOUT))
        counters = {"fetched_bytes": EVIDENCE_BYTES, "fetch_ns": fetch_ns} if fetch_ns else {}
        self.state = HostState(Usage(total=1 << 20), counters=counters)
        for name in "near", "far":
            core.add_host(name, 1, name, address=name)
        core.add_rank(self.model, 0, 1, "near", 4096)
        core.handle(0, RankReport(1, [], RankState(counters={"prefill_tokens": 1, "prefill_ns": 512}), []), 0)
        core.handle("near", HostReport(1, self.state, []), 0)
        core.poll(0)

    def submit(self, seed, *, far=True):
        core = self.core
        request = new_request(next(core.handles), tokens(seed, 65), 1, core.epochs.root(PLAIN), BLOCK, reuse=True)
        core.handle("far", HostReport(1, self.state, [Change(True, request.keys * far)]), 0)
        self.model.submit(RequestState(request, 0))
        return request

    def sent(self, now_s=0):
        return [message for _, message in self.core.poll(now_s).messages if isinstance(message, Stage | Offer)]


def test_a_request_waits_for_its_fetch_while_others_pass():
    nodes = TwoNodes()
    first, second = nodes.submit(0), nodes.submit(1, far=False)
    stage, offer = nodes.sent()
    assert (stage.keys, stage.peer, offer.request.handle) == (first.keys, "far", second.handle)
    assert not nodes.sent(1)
    nodes.core.handle("near", HostReport(1, nodes.state, [Change(True, first.keys)], [], [Outcome(first.handle)]), 0)
    assert [(offer.request.handle, offer.expected_tokens) for offer in nodes.sent(1)] == [(first.handle, 64)]


def test_a_host_tier_that_never_answers_holds_up_one_request_for_a_while_and_no_more():
    nodes = TwoNodes()
    nodes.submit(0)
    nodes.sent()
    nodes.submit(1)
    assert [type(message) for message in nodes.sent(STAGE_S)] == [Offer, Offer]


@pytest.mark.parametrize(("ns_a_byte", "fetches"), [(0.5, RETRY_EVERY), (2, 1)])
def test_a_prefix_is_fetched_if_that_has_been_faster_than_recomputing_and_now_and_then_anyway(ns_a_byte, fetches):
    nodes, sent = TwoNodes(int(ns_a_byte * EVIDENCE_BYTES)), []
    for seed in range(RETRY_EVERY):
        request = nodes.submit(seed)
        sent += nodes.sent()
        nodes.model.cancel(request.handle)
    assert sum(isinstance(message, Stage) for message in sent) == fetches


@pytest.mark.parametrize(
    ("key_states", "warm"),
    [
        ({"a": (2, "ab"), "b": (1, "ab")}, True),
        ({"a": (3, "a"), "b": (2, "ab")}, True),
        ({"a": (2, "a"), "new": (0, "")}, True),
        ({"b": (2, "ab")}, False),
        ({"b": (2, "ab"), "new": (0, "")}, False),
        ({"new": (0, "")}, False),
    ],
)
def test_the_cache_is_trusted_only_if_no_host_tier_is_missing_that_may_know_more(key_states, warm):
    core = Coordinator(CoordinatorConfig(100), 100)
    for name, (version, holders) in key_states.items():
        core.add_host(name, 1, name, KeyState(version, tuple(holders), ("",), np.array([0, 0, version])))
    assert core.begin() == warm
    newest = Epochs([""], max(version for version, _ in key_states.values()))
    assert (core.epochs.root(PLAIN) == newest.root(PLAIN)) == warm


def test_invalidations_follow_their_tenants_through_edits_of_the_tokens_file_and_a_clock_that_has_gone_back():
    def successor(epochs, tenants, incarnation):
        (later := Epochs(tenants, incarnation)).restore(KeyState(1, (), epochs.tenants, epochs.table()))
        return later

    ann, bob = Scope("ann", "salt"), Scope("bob", "salt")
    first = Epochs(["ann", "bob"], 1000)
    invalid = first.root(bob)
    first.begin(first.label(bob), BY_SALT, 0)
    second = successor(first, ["bob", "new", "ann"], 10)
    assert [second.root(scope) for scope in (ann, bob)] == [first.root(scope) for scope in (ann, bob)]
    second.begin(second.label(bob), BY_SALT, 0)
    assert second.root(bob) not in (invalid, first.root(bob))
    back_again = successor(successor(second, ["ann"], 20), ["ann", "bob"], 30)
    assert back_again.root(bob) not in (invalid, first.root(bob)) and back_again.root(ann) == first.root(ann)


@pytest.mark.parametrize("seed", range(5))
def test_a_tenant_keeps_its_label_and_its_share_however_the_tokens_file_is_edited(seed):
    rng, key_state, labels = np.random.default_rng(seed), KeyState(), {}
    for restart in range(1, 12):
        weights = {str(name): float(rng.integers(1, 9)) for name in rng.permutation([*"abcdef"])[: rng.integers(1, 7)]}
        core = Coordinator(CoordinatorConfig(100, weights=weights), 100 * restart)
        core.add_host("node", 1, "disk", key_state)
        core.add_rank(core.serve("model", Footprint(LAYOUT)), 0, 1, "node", 100)
        core.begin()
        messages = [message for _, message in core.poll(0).messages]
        key_state, shares = messages[-1], messages[-2].shares
        earlier, labels = labels, {name: core.epochs.label(Scope(name)) for name in weights}
        assert len(set(labels.values())) == len(labels) and len(key_state.tenants) <= 6
        assert all(labels[name] == earlier[name] for name in labels.keys() & earlier)
        assert {name: shares[label >> TENANT_SHIFT] for name, label in labels.items()} == core.shares


def test_a_request_that_is_sent_again_in_mid_answer_is_not_turned_away_by_a_full_queue():
    model = TwoNodes(max_queue=0).model
    fresh = new_request(1, tokens(0, 9), 5, b"", BLOCK, reuse=True)
    assert model.submit(RequestState(fresh, 0)).kind == "queue_full"
    assert model.submit(RequestState(with_generated(fresh, tokens(1, 2), LAYOUT), 0)) is None


@pytest.mark.parametrize("committed", [False, True])
def test_the_pages_of_a_suspended_sequence_stay_off_the_disk_though_it_is_cancelled_on_the_way(committed):
    for_disk = []
    host = SlotManager(1, Geometry(4096, 4), [512], 1, lower_tiers=[set()], write_through=for_disk.extend)
    host.join(0)
    host.committed(4 * committed)
    for ask, owner in (1, 7), (2, None):
        host.handle(0, PrepareStore(ask, [bytes([ask]) * 32], np.array([512]), owner))
    host.handle(0, ReleaseSuspended(7, []))
    host.committed(4)
    for ask in 1, 2:
        host.handle(0, Complete(ask, True))
    assert for_disk == [bytes([2]) * 32]
