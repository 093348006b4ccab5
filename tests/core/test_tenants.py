"""Quotas in the cache, and shares of admission."""

import numpy as np
import pytest

from kvtide.core.epochs import Epochs
from kvtide.core.eviction import Stay
from kvtide.core.queue import Scope
from kvtide.core.retention import Range
from kvtide.sim.seeded import Client
from simulated import Sim, tokens

ANN, BOB = Scope("ann"), Scope("bob")
POOL, HOST = 512, 7168  # for each of two ranks, and for both


def tenants(*sizes, ann=1, eviction="learned", max_queue=1000, **rank):
    sim = Sim(
        *sizes, cluster={"weights": (("ann", ann), ("bob", 1)), "eviction": eviction, "max_queue": max_queue}, **rank
    )
    sim.cluster.on_step, sim.cluster.on_host = lambda rank: None, lambda: None
    return sim


def anns_hits(eviction, flooder, flood, documents=30):
    """She asks about documents that fill 94% of her half. Beside each, the flooder sends new prompts, each twice."""
    sim, random, hits = tenants(POOL, HOST, 2, eviction=eviction), np.random.default_rng(0), 0
    for turn, document in enumerate([*range(documents), *random.integers(documents, size=40).tolist()]):
        client = sim.submit(tokens(document, 129), 1, scope=ANN)
        for serial in range(flood):
            sim.submit(tokens(1000 + turn // 2 * flood + serial, 225), 1, scope=flooder)
        sim.calm()
        hits += sim.entry(client).device_tokens + sim.entry(client).host_tokens
    return hits


@pytest.mark.parametrize("eviction", ["learned", "lru"])
def test_a_flood_takes_at_most_a_tenth_of_the_hits_of_a_tenant_within_its_quota(eviction):
    alone = 40 * 128  # every question after the first about each document
    assert anns_hits(eviction, BOB, 4) >= 0.9 * alone
    assert anns_hits(eviction, ANN._replace(salt="no quota between salts"), 4) < 0.7 * alone


@pytest.mark.parametrize("advantage", ["retained", "long stays"])
def test_idle_room_is_anyones_until_its_owner_wants_it(monkeypatch, advantage):
    def favour_bob(self, entry, visit, now_s):
        return visit._replace(stay=Stay(visit.stay.clock, new=(999, 999))) if entry.scope == BOB else visit

    sim = tenants(1024)
    anns, bobs = ([tokens(seed, 65) for seed in seeds] for seeds in (range(7), range(10, 24)))
    if advantage == "long stays":
        monkeypatch.setattr(Epochs, "explain", favour_bob)
    else:
        for prompt in bobs:
            sim.coordinator.control.retention.retain("bob", sim.request(prompt, 1, BOB), [Range(0, 65, 100, 999)], 0)
    for scope, prompts in ((BOB, bobs), (ANN, anns)):
        hits = [sim.run(prompt, scope=scope).device_tokens for prompt in prompts * 2]
        assert hits[len(prompts) :] == [64] * len(prompts)


def starts(sim):
    """The tenants of the requests, in the order in which they started."""
    sim.calm()
    return [entry.scope.tenant for entry in sorted(sim.entries.values(), key=lambda entry: entry.ticket)]


@pytest.mark.parametrize("weight", [1, 3])
def test_tenants_start_their_shares_whatever_priorities_they_claim(weight):
    sim = tenants(128, ann=weight)
    for seed in range(120):
        sim.submit(tokens(seed, 30), 4, scope=BOB if seed < 60 else ANN, priority=100 if seed < 60 else -100)
    assert starts(sim)[:60].count("ann") == pytest.approx(60 * weight / (weight + 1), abs=3)


def test_shares_are_of_tokens_and_idling_earns_no_credit():
    sim = tenants(256)
    for seed in range(60):
        sim.submit(tokens(seed, 96), 4, scope=BOB)
    sim.until(lambda: len(sim.coordinator.entries) <= 30)
    for seed in range(80):
        sim.submit(tokens(100 + seed, 21), 4, scope=ANN)
    order = starts(sim)
    assert order[order.index("ann") :][:75].count("ann") == pytest.approx(60, abs=5)


def test_priorities_still_order_a_tenants_own_requests():
    sim = tenants(128, max_batch_size=1)
    clients = [sim.submit(tokens(seed, 30), 2, scope=ANN, priority=seed) for seed in range(5)]
    sim.calm()
    assert np.argsort([sim.entry(client).ticket for client in clients]).tolist() == [4, 3, 2, 1, 0]


def test_a_full_queue_does_not_lock_another_tenant_out():
    sim = tenants(128, max_queue=10)
    taken = [sum(bool(sim.submit(tokens(seed, 30), 1, scope=scope)) for seed in range(20)) for scope in (BOB, ANN)]
    assert taken == [10, 5]


def test_a_large_request_is_not_put_off_for_ever_by_small_ones():
    sim = tenants(128, 0, 2)

    def flood():
        while not large.end and len(sim.coordinator.entries) < 30:
            sim.submit(tokens(seed := len(sim.clients), 20), 5 + seed % 17, scope=(ANN, BOB)[seed % 2])
        return large.end

    large = Client(None)
    sim.until(lambda: flood() or sim.clock.now_s > 0.3)
    large = sim.submit(tokens(0, 120), 4, scope=ANN)
    sim.until(flood)
    assert len(large.tokens) == 4 and len(sim.coordinator.queue) > 10
