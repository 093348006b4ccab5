"""Sequences and prefixes that go from one simulated node to another, with real bytes."""

from dataclasses import replace

import pytest

from kvtide.core.protocol.epochs import BY_MODEL, PLAIN
from kvtide.core.protocol.rank import Accepted, Offer, ReceivePages
from kvtide.layout.groups import Group, State
from kvtide.sim.faults import FaultyEngine
from kvtide.sim.seeded_moves import DRAIN_S, Drain
from simulated import BLOCK, LAYOUT, Sim, tokens

FULL = LAYOUT.groups[0]
WINDOWS = replace(LAYOUT, groups=(FULL, Group("window", (1,), 1, 32, window=20, sinks=3)))
STATES = replace(LAYOUT, groups=(FULL, Group("state", (1,), 0, 0, state=State(48, 16, "fp32", "fp32"))))


@pytest.fixture(autouse=True)
def _count_computed_tokens(monkeypatch):
    def counting(engine, batch):
        engine._world.computed += int(batch.counts.sum())
        return forward(engine, batch)

    forward = FaultyEngine.forward
    monkeypatch.setattr(FaultyEngine, "forward", counting)


def two_nodes(pool_tokens=1024, host_tokens=2048, disk_bytes=0, **options):
    sim = Sim(pool_tokens, host_tokens, ranks=2, cluster={"nodes": 2, "disk_bytes": disk_bytes}, **options)
    sim.world.spoils = False
    sim.world.computed = 0
    return sim


def start(sim, count, length, new, rank=0, **options):
    clients = [sim.submit(tokens([rank, seed], length), new, pinned_rank=rank, **options) for seed in range(count)]
    sim.until(lambda: all(client.tokens for client in clients))
    return clients


def drain(sim, limit_s=DRAIN_S):
    """Returns how many sequences the node still had when it was stopped."""
    draining = Drain(sim, sim.cluster.nodes[0], limit_s)
    sim.until(lambda: draining.is_over)
    return draining.started_over


def recomputed(sim):
    sim.calm()
    return sim.world.computed - sum(
        len(client.request.tokens) + len(client.tokens) - 1 for client in sim.clients.values()
    )


def moves(sim):
    return sim.coordinator.counters["moves"], sim.coordinator.counters["failed_moves"]


@pytest.mark.parametrize("layout", [LAYOUT, WINDOWS, STATES], ids=["full", "windows", "states"])
@pytest.mark.parametrize("host_tokens", [2048, 64])
def test_running_sequences_move_and_recompute_nothing_even_if_each_outsizes_the_host_tiers(layout, host_tokens):
    sim = two_nodes(1536, host_tokens, layout=layout, async_scheduling=True)
    start(sim, 3, 101, 150)
    assert (drain(sim), recomputed(sim), moves(sim)) == (0, 0, (3, 0))


@pytest.mark.parametrize("layout", [LAYOUT, WINDOWS, STATES], ids=["full", "windows", "states"])
def test_a_sequence_moves_in_the_middle_of_its_prefill(layout):
    sim = two_nodes(layout=layout, max_prefill_tokens=5)
    client = sim.submit(tokens(0, 400), 3, pinned_rank=0)
    sim.until(lambda: sim.world.computed)
    Drain(sim, sim.cluster.nodes[0], DRAIN_S)
    sim.until(lambda: moves(sim) == (1, 0))
    assert 0 < sim.entry(client).request.computed < 400 and not recomputed(sim)


@pytest.mark.parametrize("host_tokens", [2048, 32])
@pytest.mark.parametrize("invalidated", [False, True])
def test_a_shifted_context_moves_though_it_could_not_be_recomputed(host_tokens, invalidated):
    sim = two_nodes(host_tokens=host_tokens, layout=replace(LAYOUT, max_seq_len=96))
    (client,) = start(sim, 1, 90, 150, keep=4)
    sim.until(lambda: sim.total("shifts"))
    if invalidated:
        sim.controls.invalidate(PLAIN, BY_MODEL)
    assert (drain(sim), recomputed(sim), client.end.reason) == (0, 0, "length")
    assert not (invalidated and any(pool.used_bytes for pool in sim.pools))


def test_a_sequence_that_its_caller_has_suspended_is_held_by_the_other_node_and_stays_off_its_disk():
    sim = two_nodes(disk_bytes=1 << 20)
    sim.reuse = False
    (client,) = start(sim, 1, 100, 50)
    sim.model.pause(client.request.handle)
    assert drain(sim) == 0
    other = sim.cluster.nodes[1].host.state()
    assert sim.entry(client).state == "paused" and other.host.held >= 100 * 512 and not other.disk.cached
    assert not recomputed(sim)


def test_a_sequence_passes_through_a_host_tier_that_others_have_nearly_filled():
    sim = two_nodes(host_tokens=1024)
    (paused,) = start(sim, 1, 980, 20, rank=1)
    sim.model.pause(paused.request.handle)
    start(sim, 1, 300, 200)
    sim.until(lambda: sim.cluster.nodes[1].host.state().host.held >= 980 * 512)
    assert (drain(sim), moves(sim)) == (0, (1, 0))
    assert not recomputed(sim)


def test_a_sequence_keeps_running_until_the_other_node_has_room_and_goes_before_new_requests():
    sim = two_nodes(512)
    (there,), (here,) = start(sim, 1, 400, 100, rank=1), start(sim, 1, 200, 300)
    Drain(sim, sim.cluster.nodes[0], DRAIN_S)
    sim.until(lambda: sim.coordinator.cluster.ranks[1].awaits_move)
    new = sim.submit(tokens(9, 380), 5)
    sim.until(lambda: there.end)
    assert len(here.tokens) > 90 and not sim.entry(here).timing.suspensions
    sim.until(lambda: sim.entry(here).rank == 1)
    assert not new.tokens and not recomputed(sim) and moves(sim) == (1, 0)


def test_a_sequence_that_has_arrived_does_not_wait_for_an_earlier_one_that_is_offered_after_it():
    sim = two_nodes()
    earlier, later = (sim.request(tokens(seed, 20), 5, PLAIN)._replace(computed=8) for seed in range(2))
    for ticket, request in (2, later), (1, earlier):
        sim.rank.handle(ReceivePages(ticket, request, ticket, [], to_device=False))
        sim.rank.handle(Offer(request, ticket, started=True))
    events = sim.rank.schedule(sim.clock.now_s).report.events
    assert [event.handle for event in events if isinstance(event, Accepted)] == [later.handle, earlier.handle]


def test_when_time_runs_short_a_sequence_waits_in_the_host_tier_of_a_full_node():
    sim = two_nodes(512)
    (there,), _ = start(sim, 1, 350, 150, rank=1), start(sim, 1, 200, 300)
    assert drain(sim, 3) == 0 and not there.end
    assert not recomputed(sim)


def test_without_a_host_tier_sequences_run_until_the_time_is_over_and_then_start_over():
    sim = two_nodes(host_tokens=0)
    (client,) = start(sim, 1, 100, 100)
    assert drain(sim, 1) == 1 and len(client.tokens) > 30 and recomputed(sim) > 130


@pytest.mark.parametrize("lost", ["source", "target", "source's host", "target's host", "coordinator", "request"])
@pytest.mark.parametrize("after_s", [0.02, 0.1, 0.3])
def test_whatever_is_lost_in_the_middle_of_a_move_the_answer_is_right_and_nothing_stays_held(lost, after_s):
    sim = two_nodes(host_tokens=64)
    (client,) = start(sim, 1, 200, 60)
    Drain(sim, sim.cluster.nodes[0], DRAIN_S)
    sim.until(lambda: sim.model.moves.open)
    harm = {
        "source": lambda: sim._restart_rank(0),
        "target": lambda: sim._restart_rank(1),
        "source's host": lambda: sim.cluster.start_host(0),
        "target's host": lambda: sim.cluster.start_host(1),
        "coordinator": sim.kill_coordinator,
        "request": lambda: sim.cancel(client),
    }
    sim.clock.after(after_s, harm[lost])
    sim.calm()
    assert client.end.reason == ("cancelled" if lost == "request" else "length")


def test_a_sequence_that_cannot_reach_the_other_node_goes_on_where_it_is():
    sim = two_nodes()
    sim.coordinator.cluster.nodes["node"].address = None
    start(sim, 1, 100, 200)
    assert (drain(sim), recomputed(sim), moves(sim)) == (0, 0, (0, 3))


def test_the_hottest_prefixes_follow_from_the_device_and_from_the_host_tier():
    sim = two_nodes(256, 256)
    prompts = [tokens(seed, 8 * BLOCK + 1) for seed in range(7)]
    for prompt in prompts:
        sim.run(prompt, pinned_rank=0)
    drain(sim)
    hits = [sim.model.best_hit(sim.request(prompt, 1, PLAIN).keys)[1] for prompt in prompts]
    assert hits[:3] == [0] * 3 and hits[-3:] == [8 * BLOCK] * 3
    assert sim.run(prompts[-1], pinned_rank=1).hit.host_tokens == 8 * BLOCK


def test_a_sequence_resumes_on_another_node_when_its_own_has_no_room():
    sim = two_nodes(256)
    first, second = start(sim, 2, 90, 150)
    sim.until(lambda: first.end)
    assert len(second.tokens) > 100 and moves(sim) == (1, 0) and not recomputed(sim)


def test_a_prefix_that_only_a_device_has_is_fetched():
    sim = two_nodes()
    sim.run(prompt := tokens(0, 8 * BLOCK + 1), pinned_rank=0)
    assert not sim.cluster.host.pool.used_bytes
    assert sim.run(prompt, pinned_rank=1).hit.host_tokens == 8 * BLOCK
