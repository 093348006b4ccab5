"""Quotas in the cache, and shares of admission."""

import numpy as np
import pytest

from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.retention import Range
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.protocol.epochs import Scope
from kvtide.sim.seeded import Client
from simulated import Sim, tokens

ANN, BOB = Scope("ann"), Scope("bob")
POOL = 512  # for each of two ranks


def tenants(*sizes, ann=1, eviction="learned", max_queue=1000, **rank):
    sim = Sim(
        *sizes, cluster={"weights": (("ann", ann), ("bob", 1)), "eviction": eviction, "max_queue": max_queue}, **rank
    )
    sim.cluster.on_step, sim.cluster.nodes[0].on_change = lambda rank: None, lambda host: None
    return sim


def flooded(sim, documents, burst, flooder=BOB):
    """The share of her hits that Ann loses, if beside each of her questions the flooder sends a burst, twice alike."""
    hits = 0
    for turn, document in enumerate([*range(documents), *np.random.default_rng(0).integers(documents, size=40)]):
        asks = [(tokens(1000 + turn // 2 * burst + serial, 225), flooder) for serial in range(burst)]
        asks.insert(at := turn % 2 * burst, (tokens(document, 129), ANN))
        clients = [sim.submit(prompt, 1, scope=scope) for prompt, scope in asks]
        sim.calm()
        hits += sim.entry(clients[at]).hit.tokens
    return 1 - hits / (40 * 128)  # alone, she would hit on every question after the first about each document


def anns_loss(host, eviction, flooder=BOB):
    """Her documents and one request fill her half of the node. A burst fills both pools."""
    loss = flooded(tenants(POOL, host, 2, eviction=eviction), (POOL + host // 2) // 128 - 1, 4, flooder)
    print(f"host tier {host}, {eviction}, flooded by {flooder.tenant}: {loss:.0%} lost")
    return loss


@pytest.mark.parametrize("eviction", ["learned", "lru"])
@pytest.mark.parametrize("host", [1024, 2048, 3072, 7168])
def test_a_flood_takes_at_most_a_tenth_of_the_hits_of_a_tenant_within_its_quota(host, eviction):
    assert anns_loss(host, eviction) <= 0.1


@pytest.mark.parametrize(("ranks", "host", "burst"), [(2, 0, 2), (4, 0, 4), (4, 1024, 4)])
def test_a_flood_leaves_a_tenant_its_share_of_every_pool_where_the_host_tier_is_small(ranks, host, burst):
    documents = ranks * 3 + host // 2 // 128  # with one request, they fill her half of each pool
    loss = flooded(tenants(1024, host, ranks), documents, burst)
    print(f"{ranks} ranks, host tier {host}: {loss:.0%} lost")
    assert loss <= 0.1


def test_a_tenant_beyond_its_share_of_a_pool_stays_with_its_prefix_while_that_pool_has_room():
    sim, start = tenants(2048, 0, 2), tokens(0, 1100)
    sim.run(start, scope=ANN)
    assert sim.run(np.append(start[:200], tokens(1, 600)), scope=ANN).hit.device_tokens == 200


def test_a_flood_takes_most_hits_where_there_is_no_quota():
    assert anns_loss(3072, "lru", ANN._replace(salt="no quota between salts")) > 0.5


@pytest.mark.parametrize("advantage", ["retained", "long stays"])
def test_idle_room_is_anyones_until_its_owner_wants_it(monkeypatch, advantage):
    def favour_bob(entry, access, block_size):
        bonus = EvictionBonus(access.eviction_bonus.clock, new=(999, 999))
        accessed(entry, access._replace(eviction_bonus=bonus) if entry.scope == BOB else access, block_size)

    accessed = RequestState.accessed
    sim = tenants(1024)
    anns, bobs = ([tokens(seed, 65) for seed in seeds] for seeds in (range(7), range(10, 24)))
    if advantage == "long stays":
        monkeypatch.setattr(RequestState, "accessed", favour_bob)
    else:
        for prompt in bobs:
            sim.coordinator.cache_ops.retention.retain(
                "bob", sim.request(prompt, 1, BOB), [Range(0, 65, 100, 999)], 8, 0
            )
    for scope, prompts in ((BOB, bobs), (ANN, anns)):
        hits = [sim.run(prompt, scope=scope).hit.device_tokens for prompt in prompts * 2]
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
    sim.until(lambda: len(sim.model.entries) <= 30)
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
        while not large.end and len(sim.model.entries) < 30:
            sim.submit(tokens(seed := len(sim.clients), 20), 5 + seed % 17, scope=(ANN, BOB)[seed % 2])
        return large.end

    large = Client(None)
    sim.until(lambda: flood() or sim.clock.now_s > 0.3)
    large = sim.submit(tokens(0, 120), 4, scope=ANN)
    sim.until(flood)
    assert len(large.tokens) == 4 and len(sim.model.queue) > 10
