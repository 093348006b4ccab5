"""No wait depends without bound on an endless stream, a lease, a rank that has gone, or a cap that was not used."""

import pytest

from kvtide.core.coordinator.dispatch import SCAN_DEPTH
from kvtide.core.coordinator.fit import MAX_UNFIT_S
from kvtide.core.coordinator.queue import ADVANCE_TOKENS
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.shifts import SHIFTED_KV_LOST
from kvtide.layout.groups import Group, Layout
from kvtide.sim.world import CostModel
from simulated import BLOCK, POLICIES, TOKEN_BYTES, Sim, tokens

SHORT = Layout((Group("full", (0,), 1, 64),), BLOCK, "fp32", 128, 1000)
ENDLESS = 1 << 24
ANN, BOB = Scope("ann"), Scope("bob")
TENANTS = {"weights": (("ann", 1), ("bob", 1))}


def slow(*sizes, step_s=0.1, **options):
    """Seconds pass in few steps."""
    sim = Sim(*sizes, **options)
    sim.world.cost = CostModel(step_s=step_s)
    return sim


def finishes(sim, client, within_s):
    began_s = sim.clock.now_s
    sim.until(lambda: client.end)
    return client.end.reason in ("length", "cancelled") and sim.clock.now_s - began_s < within_s


def wait(sim, seconds):
    until_s = sim.clock.now_s + seconds
    sim.until(lambda: sim.clock.now_s > until_s)


def shifted_stream(sim, seed=0, **options):
    stream = sim.submit(tokens(seed, 120), ENDLESS, keep=70, **options)
    sim.until(lambda: len(stream.tokens) > 10)
    return stream


def end_all(sim, *clients):
    """Each answer is checked as it ends."""
    for client in clients:
        sim.cancel(client)
    sim.calm()


@pytest.mark.parametrize("batch", [1, 8])
def test_an_endless_stream_gives_a_large_request_a_turn_and_then_goes_on(batch):
    sim = slow(192, 1024, layout=SHORT, max_batch_size=batch)
    stream = shifted_stream(sim)
    large = sim.submit(tokens(1, 110), 4)
    wait(sim, 3)
    small = sim.submit(tokens(2, 10), 4)
    assert finishes(sim, large, 5) and finishes(sim, small, 2)
    had = len(stream.tokens)
    sim.until(lambda: len(stream.tokens) > had + 10)
    assert (sim.total("preemptions"), sim.total("recomputed_tokens")) == (1, 0)
    end_all(sim, stream)


@pytest.mark.parametrize("prompt", [8, 120], ids=["they outgrow the pool", "one cannot start"])
@pytest.mark.parametrize("cluster", [{}, TENANTS], ids=["one tenant", "two"])
def test_two_endless_streams_take_turns_and_new_requests_still_start(prompt, cluster):
    sim, scopes = slow(192, 1024, layout=SHORT, cluster=cluster), [ANN, BOB] if cluster else [Scope()] * 2
    streams = [sim.submit(tokens(seed, prompt), ENDLESS, keep=70, scope=scopes[seed]) for seed in (0, 1)]
    sim.until(lambda: all(len(stream.tokens) > 160 for stream in streams))
    assert sim.total("preemptions") >= 2
    assert finishes(sim, sim.submit(tokens(2, 110), 4, scope=scopes[0]), 15)
    end_all(sim, *streams)


def test_a_turn_that_costs_a_shifted_stream_its_kv_ends_it_with_an_error():
    sim = slow(192, 0, layout=SHORT)
    stream = shifted_stream(sim)
    assert finishes(sim, sim.submit(tokens(1, 110), 4), 8)
    sim.calm()
    assert stream.end.cause == SHIFTED_KV_LOST


def test_under_guaranteed_no_evict_others_pass_a_request_that_an_endless_stream_keeps_out():
    sim = slow(192, 1024, layout=SHORT, policy="guaranteed_no_evict")
    stream = shifted_stream(sim)
    large = sim.submit(tokens(1, 110), 4)
    wait(sim, 3)
    assert finishes(sim, sim.submit(tokens(2, 10), 4), 5) and not large.tokens
    end_all(sim, stream)
    assert len(large.tokens) == 4


@pytest.mark.parametrize("policy", POLICIES)
def test_what_fits_beside_a_lease_passes_any_number_of_requests_that_do_not(policy):
    sim = slow(256, policy=policy)
    lease = sim.submit(tokens(0, 1), 99, lease_ttl_s=1000)
    large = [sim.submit(tokens(seed, 10), 160) for seed in range(SCAN_DEPTH + 6)]
    wait(sim, 3)
    assert finishes(sim, sim.submit(tokens(99, 140), 2), 5)  # its demand is the larger, and it fits
    for client in large[1:]:
        sim.cancel(client)
    end_all(sim, lease)
    assert len(large[0].tokens) == 160


def test_a_request_that_has_been_passed_is_not_starved_by_those_that_pass_it():
    sim, small = slow(256), []
    lease = sim.submit(tokens(0, 1), 63, lease_ttl_s=1000)
    large = sim.submit(tokens(1, 240), 4)
    for seed in range(40):  # each outlasts the first wait for a rank to empty, and they overlap
        sim.clock.after(seed * 2, lambda seed=seed: large.end or small.append(sim.submit(tokens(seed + 2, 8), 45)))
    wait(sim, 12)
    assert any(client.end for client in small)
    sim.cancel(lease)
    assert finishes(sim, large, 10)


def test_a_sequence_that_a_lease_keeps_suspended_does_not_keep_its_rank_idle():
    sim = slow(256, 1024)
    suspended = sim.submit(tokens(1, 150), 60)
    sim.until(lambda: suspended.tokens)
    sim.model.pause(suspended.request.handle)
    lease = sim.submit(tokens(0, 1), 127, lease_ttl_s=1000)
    sim.until(lambda: lease.end)
    sim.model.resume(suspended.request.handle)
    assert finishes(sim, sim.submit(tokens(2, 10), 4), 6) and not suspended.end
    end_all(sim, lease)
    assert (len(suspended.tokens), sim.total("recomputed_tokens")) == (60, 0)


def unequal():
    return slow(256, ranks=2, cluster={"small_pool_bytes": 64 * TOKEN_BYTES})


def test_requests_that_wait_for_the_large_rank_do_not_keep_the_small_one_idle():
    sim = unequal()
    hog = sim.submit(tokens(0, 150), 100)
    sim.until(lambda: hog.tokens)
    for seed in range(SCAN_DEPTH + 6):
        sim.submit(tokens(seed, 1), 110)
    assert finishes(sim, sim.submit(tokens(99, 60), 2), 1)


@pytest.mark.parametrize("returns", [True, False])
def test_a_request_that_no_remaining_rank_holds_waits_aside_for_a_while(returns):
    sim = unequal()
    large = sim.submit(tokens(0, 2), 70)
    sim.until(lambda: large.tokens)
    sim.kill_rank(0)
    assert finishes(sim, sim.submit(tokens(1, 60), 2), 1)
    ((_, why),) = sim.model.waits()
    assert "holds 72 tokens, and the largest that takes requests holds 64" in why.explain()
    if returns:
        sim.cluster.start_rank(0)
    large.may_be_cut_short = not returns
    while not large.end and sim.clock.advance() and sim.clock.now_s < 2 * MAX_UNFIT_S:
        pass
    assert (large.end.reason, sim.clock.now_s > MAX_UNFIT_S) == (("length", False) if returns else ("no_rank", True))


def backlog(sim, until):
    """Bob always has requests waiting."""

    def send():
        while len(sim.model.queue) < 4:
            sim.submit(tokens(len(sim.clients), 20), 4, scope=BOB)
        return until()

    sim.until(send)


@pytest.mark.parametrize("how", ["stops", "cancelled", "runs on", "lease released", "lease used"])
def test_a_tenant_is_not_charged_for_the_part_of_a_cap_that_it_does_not_use(how):
    sim = Sim(4096, max_batch_size=2, cluster=TENANTS)
    backlog(sim, lambda: sim.clock.now_s > 0.2)
    stops = tuple(sim.expected(sim.request(tokens(0, 10), 1, ANN))) if how in ("stops", "lease used") else ()
    first = sim.submit(tokens(0, 10), 4000, stops=stops, scope=ANN, lease_ttl_s=100 * how.startswith("lease"))
    backlog(sim, lambda: sim.entry(first).started)
    if how == "lease used":
        first = sim.submit(tokens(0, 10), 4000, stops=stops, scope=ANN, lease=first.request.handle)
    elif how in ("cancelled", "lease released"):
        sim.cancel(first)
    backlog(sim, lambda: first.tokens if how == "runs on" else first.request.handle not in sim.model.entries)
    sent, second = len(sim.clients), sim.submit(tokens(1, 10), 4, scope=ANN)
    backlog(sim, lambda: second.tokens)
    assert len(sim.clients) - sent <= 5 + (ADVANCE_TOKENS // 24 + 1) * (how == "runs on")


def test_a_tenant_pays_for_a_long_answer_as_it_is_generated():
    sim = Sim(4096, max_batch_size=2, cluster=TENANTS)
    long = sim.submit(tokens(0, 10), 4000, scope=ANN)
    sim.until(lambda: len(long.tokens) > 400)
    assert 400 - 64 <= sim.entry(long).scheduling.paid_tokens <= 400
    second = sim.submit(tokens(1, 10), 4, scope=ANN)  # nobody else was waiting, so she has no debt
    backlog(sim, lambda: second.tokens)
    assert sum(entry.started for entry in sim.entries.values() if entry.scope == BOB) <= 64 // 24 + 2


def test_a_suspended_sequence_that_is_cancelled_does_not_keep_its_rank_closed():
    sim = Sim(512, 512)
    clients = [sim.submit(tokens(seed, 160), 300, stops=(1000,)) for seed in range(2)]
    sim.until(lambda: sim.total("suspensions") and sim.model.queue)
    (_, suspended), running = next(iter(sim.model.queue)), clients[0]
    sim.clients[suspended.handle].may_be_cut_short = True
    sim.model.cancel(suspended.handle)
    small, cancelled_s = sim.submit(tokens(3, 8), 1), sim.clock.now_s
    sim.until(lambda: small.end)
    assert running.end is None and sim.clock.now_s < cancelled_s + 1
