"""Engines that own their pools, as ranks: the real coordinator, stand-ins, relay and host tier, with no processes."""

from collections import deque
from itertools import count

import numpy as np
import pytest

from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.coordinator.external_rank import SILENT_S
from kvtide.core.coordinator.queue import RequestState, Scope
from kvtide.core.coordinator.registry import Registry
from kvtide.core.pages.footprint import Footprint
from kvtide.core.pages.pool import Change
from kvtide.core.protocol.connector import (
    EngineHello,
    EngineReport,
    Load,
    ModelInfo,
    Paging,
    RequestFinished,
    RequestStarted,
)
from kvtide.core.protocol.request import new_request

BLOCK, PAGE = 16, 1024
SERVED = ModelInfo("model", b"weights", Paging((("full", None, PAGE),), BLOCK, "fp16", 4096, 1000), "cpu", b"words")


class Fleet:
    def __init__(self, engines=1, blocks=100):
        self.core = Coordinator(Footprint(SERVED.paging.layout()), 1, 10_000)
        self.registry, self.now_s, self._seeds = Registry(self.core, "max_utilization"), 0.0, count()
        for engine in range(engines):
            self.registry.add("node", engine, EngineHello(1, SERVED, f"engine-{engine}", 0, blocks * PAGE, 512))
            self.report(engine)

    def report(self, engine, running=(), steps=0, held_blocks=None, events=()):
        """`running` has each request's prompt length, generated tokens and tokens left."""
        prompts, generated, left = np.array(running, np.int64).reshape(-1, 3).T
        held = (-(-(prompts + generated) // BLOCK)).sum() if held_blocks is None else held_blocks
        load = Load(prompts, generated, left, 0 * left + 1, prompts + generated, held * PAGE, 0, steps)
        self.registry.report("node", engine, EngineReport(load, list(events), [], {}, {}), 0, self.now_s)
        self.settle()

    def request(self, length, new_tokens):
        tokens = np.random.default_rng(next(self._seeds)).integers(1000, size=length).astype(np.uint32)
        return new_request(next(self.core.handles), tokens, new_tokens, b"root", BLOCK, reuse=True)

    def ask(self, length, new_tokens):
        entry = RequestState(self.request(length, new_tokens), self.now_s, lease_s=1000)
        assert self.core.submit(entry) is None
        return entry

    def admit(self, length, new_tokens):
        entry = self.ask(length, new_tokens)
        self.settle()
        return entry

    def settle(self):
        while messages := self.core.decide(self.now_s):
            for index, message in messages:
                self.registry.handle(index, [message], self.now_s)


def test_leases_spread_over_the_engines_until_their_growth_would_overflow():
    fleet = Fleet(engines=2)
    entries = [fleet.admit(100, 600) for _ in range(5)]
    assert [entry.rank for entry in entries] == [0, 1, 0, 1, None]
    assert entries[-1].wait.cause == "projection"
    fleet.core.cancel(entries[1].handle)
    fleet.settle()
    assert (entries[-1].state, entries[-1].rank) == ("running", 1)


def test_a_leased_request_counts_once_when_it_reaches_its_engine_and_one_with_no_lease_counts_too():
    fleet = Fleet()
    fleet.admit(100, 600)
    fleet.report(0, [(100, 1, 599)])
    second = fleet.admit(101, 600)
    assert second.state == "running"
    fleet.core.cancel(second.handle)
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
            fleet.core.cancel(entry.handle)
        used.append(sum(-(-(prompt + step - began) // BLOCK) for began in running.values()))
    assert max(used) <= blocks
    assert np.mean(used[len(used) // 2 :]) > 0.75 * blocks  # started together, they would fill half of it


def test_an_engine_that_has_work_and_is_silent_gets_no_more_until_it_speaks():
    fleet = Fleet()
    fleet.report(0, [(10, 1, 5)])
    fleet.now_s = SILENT_S + 1
    entry = fleet.admit(20, 5)
    assert (entry.state, entry.wait.cause) == ("waiting", "rank")
    fleet.report(0, [(10, 2, 4)])
    assert entry.state == "running"


@pytest.mark.parametrize("difference", [{"name": "another"}, {"tokenizer": b"other words"}])
def test_another_model_is_no_rank_until_the_last_engine_has_gone(difference):
    fleet, served = Fleet(), SERVED._replace(model_key=b"others", **difference)
    lease, other = fleet.admit(20, 5), EngineHello(2, served, "", 0, 100 * PAGE, 8)
    assert "served name or its tokenizer" in fleet.registry.add("node", 1, other)
    assert "pages" in fleet.registry.add(
        "node", 1, other._replace(served=SERVED._replace(paging=SERVED.paging._replace(block_size=8)))
    )
    fleet.registry.remove("node", 0, 0)
    assert lease.handle not in fleet.core.entries
    assert fleet.registry.add("node", 1, other).index == 0


def test_a_rank_that_is_updated_stays_a_rank_and_is_searched_under_its_own_weights():
    fleet, tokens = Fleet(engines=2), np.arange(10 * BLOCK + 1, dtype=np.uint32)

    def request_under(model):
        root = fleet.core.epochs.root(Scope(model=model))
        return new_request(next(fleet.core.handles), tokens, 5, root, BLOCK, reuse=True)

    def lease():
        entry = RequestState(request_under(SERVED.model_key), 0, lease_s=1000, scope=Scope(model=SERVED.model_key))
        fleet.core.submit(entry)
        fleet.settle()
        fleet.core.cancel(entry.handle)
        fleet.settle()
        return entry.rank, entry.device_tokens // BLOCK

    def report(engine, model, blocks):
        changes = [Change(True, request_under(model).keys[:blocks])]
        fleet.registry.report("node", engine, EngineReport(Load(), [], changes, {}, {}, model), 0, 0)

    report(0, SERVED.model_key, 3)
    report(1, SERVED.model_key, 10)
    assert lease() == (1, 10)
    report(1, b"updated", 0)
    assert lease() == (0, 3)
    report(1, b"updated", 7)
    assert lease() == (1, 7)
    assert fleet.registry.add("node", 2, EngineHello(3, SERVED._replace(model_key=b"third"), "", 0, PAGE, 8)).index == 2


def test_a_request_is_counted_and_learned_from_and_its_end_sets_its_blocks_times():
    fleet = Fleet()
    request = fleet.request(100, 50)
    for handle, hit in (1, 0), (2, 64):
        events = (
            RequestStarted(request._replace(handle=handle), "", "", 0, hit, 0),
            RequestFinished(handle, 50, False, [b"k" * 32]),
        )
        fleet.report(0, events=events)
    assert +fleet.core.hit_stats.tokens == {"never_seen": 104, "host": 64, "evicted": 32}
    (_, first), (node, second) = fleet.registry.to_hosts[-2:]
    assert (node, second.keys) == ("node", [*request.keys, b"k" * 32])
    assert (first.known_blocks, second.known_blocks, second.clock - first.clock) == (0, 6, 1)


def test_a_lease_is_charged_for_what_its_engine_reports_to_have_generated():
    fleet = Fleet()
    used, unused = fleet.admit(100, 600), fleet.admit(101, 600)
    fleet.report(0, [(100, 300, 300), (55, 400, 1)], steps=400)
    assert (used.generated, unused.generated) == (300, 0)
