"""Engines that own their pools, as ranks: the real coordinator, with no processes."""

from collections import deque
from itertools import count

import numpy as np
import pytest

from kvtide.core.coordinator.config import CoordinatorConfig
from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.coordinator.external_rank import SILENT_S
from kvtide.core.coordinator.registry import RECONNECT_S
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.connector import (
    STALLED_S,
    EngineHello,
    EngineReport,
    Load,
    ModelInfo,
    Paging,
    Relayed,
    RequestFinished,
    RequestStarted,
)
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.host import HostReport, HostState
from kvtide.core.protocol.lease import NO_TAG, lease_tag
from kvtide.core.protocol.request import new_request

BLOCK, PAGE = 16, 1024
SERVED = ModelInfo("model", b"weights", Paging((("full", None, PAGE),), BLOCK, "fp16", 4096, 1000), "cpu", b"words")


def hello_of(engine, blocks=100, served=SERVED):
    return EngineHello(1, served, f"engine-{engine}", 0, blocks * PAGE, 512, incarnation=engine)


class Fleet:
    def __init__(self, engines=1, blocks=100):
        self.core = Coordinator(CoordinatorConfig(10_000), 1)
        self.model = self.core.serve("model", Footprint(SERVED.paging.layout()))
        self.now_s, self._seeds, self.to_hosts = 0.0, count(), []
        self.core.add_host("node", 1)
        for engine in range(engines):
            self.say(engine, hello_of(engine, blocks))
            self.report(engine)

    def say(self, engine, message):
        self.core.handle("node", Relayed(engine, message, 0), self.now_s)
        self.settle()

    def report(self, engine, running=(), steps=0, held_blocks=None, events=(), paused=False, tags=0):
        """`running` has each request's prompt length, generated tokens and tokens left."""
        prompts, generated, left = np.array(running, np.int64).reshape(-1, 3).T
        held = (-(-(prompts + generated) // BLOCK)).sum() if held_blocks is None else held_blocks
        columns = prompts, generated, left, 0 * left + 1, prompts + generated, 0 * left + tags
        load = Load(*columns, held * PAGE, 0, steps, paused)
        self.say(engine, EngineReport(load, list(events), [], {}, {}))

    def request(self, length, new_tokens):
        tokens = np.random.default_rng(next(self._seeds)).integers(1000, size=length).astype(np.uint32)
        return new_request(next(self.core.handles), tokens, new_tokens, b"root", BLOCK, reuse=True)

    def grant(self, blocks):
        self.core.handle("node", HostReport(1, HostState(grant_bytes=blocks * PAGE), []), self.now_s)

    def ask(self, length, new_tokens, **terms):
        entry = RequestState(self.request(length, new_tokens), self.now_s, lease_ttl_s=1000, **terms)
        assert self.model.submit(entry) is None
        return entry

    def admit(self, length, new_tokens, **terms):
        entry = self.ask(length, new_tokens, **terms)
        self.settle()
        return entry

    def settle(self):
        wake_at_s = self.now_s
        while wake_at_s <= self.now_s:
            messages, _, wake_at_s = self.core.poll(self.now_s)
            self.to_hosts += messages


def test_leases_spread_over_the_engines_until_their_growth_would_overflow():
    fleet = Fleet(engines=2)
    entries = [fleet.admit(100, 600) for _ in range(5)]
    assert [entry.rank for entry in entries] == [0, 1, 0, 1, None]
    assert entries[-1].wait.cause == "projection"
    fleet.model.cancel(entries[1].handle)
    fleet.settle()
    assert (entries[-1].state, entries[-1].rank) == ("running", 1)


def test_a_leased_request_counts_once_when_it_reaches_its_engine_and_one_with_no_lease_counts_too():
    fleet = Fleet()
    fleet.admit(100, 600)
    fleet.report(0, [(100, 1, 599)])
    second = fleet.admit(101, 600)
    assert second.state == "running"
    fleet.model.cancel(second.handle)
    fleet.report(0, [(100, 1, 599), (55, 1, 599)])
    assert fleet.admit(101, 600).state == "waiting"


def test_pages_that_requests_share_are_counted_once():
    fleet, running = Fleet(), [(640, 0, 32)] * 6
    fleet.report(0, running)
    entry = fleet.admit(100, 32)
    assert entry.wait.cause == "device"
    fleet.report(0, running, held_blocks=46)
    assert entry.state == "running"


def test_a_deep_backlog_is_paced_so_that_the_pool_is_well_used_and_never_overflows():
    blocks, prompt, answer = 2000, 32, 992
    fleet = Fleet(blocks=blocks)
    waiting, running, used, step = deque(fleet.ask(prompt, answer) for _ in range(400)), {}, [], 0
    while waiting:
        fleet.report(0, [(prompt, step - began, answer - (step - began)) for began in running.values()], step)
        while waiting and waiting[0].state == "running":
            running[waiting.popleft()] = step
        step += 8
        for entry in [entry for entry, began in running.items() if step - began >= answer]:
            del running[entry]
            fleet.model.cancel(entry.handle)
        used.append(sum(-(-(prompt + step - began) // BLOCK) for began in running.values()))
    assert max(used) <= blocks
    assert np.mean(used[len(used) // 2 :]) > 0.75 * blocks  # started together, they would fill half of it


def test_a_silent_engine_gets_no_lease_until_it_reports_again():
    fleet = Fleet()
    fleet.now_s = SILENT_S
    entry = fleet.admit(20, 5)
    assert [(one, wait.cause) for one, wait in fleet.model.waits()] == [(entry, "rank")]
    fleet.report(0)
    assert entry.state == "running"


def test_a_paused_engine_gets_no_lease_and_keeps_those_that_it_has():
    fleet = Fleet(engines=2)
    earlier = fleet.admit(20, 5)
    fleet.report(0, paused=True)
    assert [fleet.admit(20, 5).rank for _ in range(3)] == [1, 1, 1]
    assert (earlier.rank, fleet.model.renew(earlier.handle, 0)) == (0, 1000)
    fleet.report(0)
    assert fleet.admit(20, 5).rank == 0


def test_an_engine_that_reports_requests_and_takes_no_step_gets_no_lease():
    fleet = Fleet()
    for fleet.now_s in 0, STALLED_S:
        fleet.report(0, [(10, 1, 5)], steps=1)
    entry = fleet.admit(20, 5)
    assert entry.state == "waiting"
    fleet.report(0, [(10, 2, 4)], steps=2)
    assert entry.state == "running"


@pytest.mark.parametrize("host_restarts", [False, True])
def test_leases_outlive_a_broken_link_for_a_while(host_restarts):
    fleet = Fleet()
    lease = fleet.admit(20, 5)
    fleet.core.add_host("node", 2) if host_restarts else fleet.say(0, None)
    later = fleet.admit(20, 5)
    assert (lease.state, later.state) == ("running", "waiting")
    fleet.say(7, hello_of(0))
    fleet.report(7)
    assert [(entry.state, entry.rank) for entry in fleet.model.entries.values()] == [("running", 0)] * 2
    fleet.say(7, None)
    fleet.now_s += RECONNECT_S
    fleet.settle()
    assert not fleet.model.entries and not fleet.core.cluster.ranks


def test_a_lease_has_an_address_unless_one_server_has_all_the_ranks():
    fleet = Fleet(engines=0)
    for dp_rank in 0, 1:
        fleet.say(dp_rank, hello_of(dp_rank)._replace(address="", dp_rank=dp_rank))
        fleet.report(dp_rank)
    assert [fleet.admit(20, 5).rank for _ in range(2)] == [0, 1]
    fleet.say(2, hello_of(2)._replace(address=""))
    assert "Set `address`" in fleet.model.submit(RequestState(fleet.request(20, 5), 0, lease_ttl_s=1)).message
    fleet.say(3, hello_of(3))
    fleet.report(3)
    assert [fleet.admit(20, 5).rank for _ in range(2)] == [3, 3]


def test_a_rank_that_is_updated_stays_a_rank_and_is_searched_under_its_own_weights():
    fleet, tokens = Fleet(engines=2), np.arange(10 * BLOCK + 1, dtype=np.uint32)

    def request_under(model):
        root = fleet.core.epochs.root(Scope(model=model))
        return new_request(next(fleet.core.handles), tokens, 5, root, BLOCK, reuse=True)

    def lease():
        entry = RequestState(request_under(SERVED.model_key), 0, lease_ttl_s=1000, scope=Scope(model=SERVED.model_key))
        fleet.model.submit(entry)
        fleet.settle()
        fleet.model.cancel(entry.handle)
        fleet.settle()
        return entry.rank, entry.hit.device_tokens // BLOCK

    def report(engine, model, blocks):
        changes = [Change(True, request_under(model).keys[:blocks])]
        fleet.say(engine, EngineReport(Load(), [], changes, {}, {}, model))

    report(0, SERVED.model_key, 3)
    report(1, SERVED.model_key, 10)
    assert lease() == (1, 10)
    report(1, b"updated", 0)
    assert lease() == (0, 3)
    report(1, b"updated", 7)
    assert lease() == (1, 7)
    fleet.say(2, hello_of(2, served=SERVED._replace(model_key=b"third")))
    assert len(fleet.model.ranks) == 3


def test_a_request_is_counted_and_learned_from_and_its_end_sets_its_blocks_times():
    fleet = Fleet()
    request = fleet.request(100, 50)
    for handle, hit in (1, 0), (2, 64):
        events = (
            RequestStarted(request._replace(handle=handle), "", "", 0, hit, 0),
            RequestFinished(handle, 50, False, [b"k" * 32]),
        )
        fleet.report(0, events=events)
    assert +fleet.model.hit_stats.tokens == {"never_seen": 104, "host": 64, "evicted": 32}
    (_, first), (node, second) = fleet.to_hosts[-2:]
    assert (node, second.keys) == ("node", [*request.keys, b"k" * 32])
    assert (first.known_blocks, second.known_blocks, second.clock - first.clock) == (0, 6, 1)


def test_a_lease_is_charged_for_what_its_engine_reports_to_have_generated():
    fleet = Fleet()
    used, unused = fleet.admit(100, 600), fleet.admit(101, 600)
    fleet.report(0, [(100, 300, 300), (55, 400, 1)], steps=400)
    assert (used.generated, unused.generated) == (300, 0)


def test_a_prefetch_that_follows_a_decline_is_answered_and_not_left_open():
    fleet = Fleet(engines=0)
    fleet.say(0, hello_of(0)._replace(max_batch_size=1))
    fleet.report(0, [(10, 1, 5)])
    entry = fleet.ask(100, 5)
    keys = entry.with_weights(SERVED.model_key, fleet.core.epochs, BLOCK).keys
    fleet.core.handle("node", HostReport(1, HostState(), [Change(True, keys)]), 0)
    fleet.settle()
    assert entry.scheduling.prefetched and not fleet.core.cache_ops.tasks
    assert {target for target, _ in fleet.to_hosts} == {"node"}


def test_prompts_are_hashed_under_the_new_weights_after_a_rolling_replacement():
    fleet = Fleet()
    fleet.say(1, hello_of(1, served=SERVED._replace(model_key=b"new")))
    assert fleet.model.model_key == SERVED.model_key
    fleet.say(0, None)
    assert fleet.model.model_key == b"new"


def test_a_lease_whose_request_has_finished_reserves_nothing():
    fleet = Fleet()
    fleet.admit(100, 1400)
    fleet.report(0, [(100, 1, 1399)])
    fleet.report(0)
    assert fleet.admit(101, 1400).state == "running"


@pytest.mark.parametrize("tag", [NO_TAG, 5])
def test_a_lease_whose_request_came_and_went_between_two_reports_reserves_nothing(tag):
    fleet = Fleet()
    lease = fleet.admit(100, 1400, lease_tag=5)
    fleet.report(0, events=[RequestStarted(lease.request, "", "", 0, 0, 0, lease_tag=tag)])
    assert fleet.admit(101, 1400).state == "running"


def test_a_token_covers_all_of_a_leases_requests_whatever_their_lengths_and_no_others():
    fleet = Fleet()
    lease, other = fleet.admit(100, 300, lease_tag=5, sequences=3), fleet.admit(100, 300, lease_tag=6)
    later = fleet.admit(100, 300)
    assert [entry.state for entry in (lease, other, later)] == ["running", "running", "waiting"]
    fleet.report(0, [(100, 70, 1), (30, 70, 1), (100, 90, 1)], steps=70, tags=[5, 5, 99])
    assert (lease.generated, other.generated, later.state) == (140, 0, "running")
    assert fleet.core.cluster.ranks[0].state.prefill_tokens == 200


def test_the_same_token_with_another_salt_is_another_tag():
    token = "kvt" + "0f" * 12
    ids = token, f"cmpl-{token}-1-9f3a12bc", f"2_chatcmpl-ours-{token}_0-9f3a12bc"
    assert len({lease_tag(request_id, "salt") for request_id in ids} - {NO_TAG, lease_tag(token, "another")}) == 1
    assert lease_tag(token, "salt") != lease_tag(token, "another")
    assert lease_tag("cmpl-9f3a12bc9f3a12bc-0", "salt") == NO_TAG


def test_a_lease_for_more_sequences_than_could_ever_fit_gets_an_idle_engine():
    assert Fleet().admit(100, 600, sequences=1000).state == "running"


def test_a_release_frees_its_requests_room_before_the_engine_reports_their_end():
    fleet = Fleet()
    lease = fleet.admit(1000, 100, lease_tag=5)
    fleet.report(0, [(1000, 90, 10)], tags=5)
    later = fleet.admit(1000, 100)
    assert later.state == "waiting"
    fleet.model.cancel(lease.handle)
    fleet.settle()
    assert later.state == "running"


@pytest.mark.parametrize(("grant", "holds", "leases"), [(0, True, 5), (50, True, 8), (500, True, 13), (500, False, 5)])
def test_the_grant_counts_if_the_engine_keeps_preempted_requests_in_the_host_tier(grant, holds, leases):
    fleet = Fleet(engines=0)
    fleet.grant(grant)
    fleet.say(0, hello_of(0)._replace(holds_preempted=holds))
    fleet.report(0)
    assert [fleet.admit(128, 160).state for _ in range(leases + 1)] == ["running"] * leases + ["waiting"]
    assert fleet.core.cluster.ranks[0].state.grant_bytes == holds * grant * PAGE


def test_a_prefix_that_leases_share_is_counted_once_before_their_engine_has_computed_it():
    fleet, stem = Fleet(), np.arange(60 * BLOCK, dtype=np.uint32)
    prompts = (np.append(stem, np.full(20, n, np.uint32)) for n in range(12))
    requests = (new_request(next(fleet.core.handles), tokens, 20, b"root", BLOCK, reuse=True) for tokens in prompts)
    entries = [RequestState(request, 0, lease_ttl_s=1000) for request in requests]
    for entry in entries:
        fleet.model.submit(entry)
    fleet.settle()
    assert {entry.state for entry in entries} == {"running"}


def test_a_request_for_a_large_rank_that_is_down_may_be_tried_again():
    fleet = Fleet()
    fleet.say(1, hello_of(1, blocks=200))
    fleet.say(1, None)
    kinds = [fleet.model.submit(RequestState(fleet.request(length, 1), 0)).kind for length in (3000, 4000)]
    assert kinds == ["no_ranks", "too_large"]


def test_tenants_keep_their_salts_though_one_is_asked_for_before_the_engines_are_back():
    fleet = Fleet(engines=0)
    key_states = fleet.core.key_states
    key_states.secret = b"new"
    key_states.cache_salt("ann", "")
    fleet.say(0, hello_of(0)._replace(secret=b"earlier"))
    assert key_states.secret == b"earlier"


def test_a_secret_stays_once_a_rank_may_have_been_sent_a_salt_of_it():
    fleet = Fleet()
    key_states = fleet.core.key_states
    key_states.secret = b"new"
    key_states.cache_salt("ann", "")
    fleet.say(1, hello_of(1)._replace(secret=b"earlier"))
    assert key_states.secret == b"new"
