"""A request that cannot be carried on exactly ends in an error, and no other request does."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from kvtide.core.coordinator.served_model import MAX_LOSSES, RANKS_DIED
from kvtide.core.protocol.shifts import SHIFTED_KV_LOST
from kvtide.errors import NotFiniteError
from kvtide.layout.groups import Group, State
from kvtide.sim.faults import CRASHES, NOT_FINITE, RAISES, Faults
from simulated import LAYOUT, Sim, tokens

HYBRID = replace(LAYOUT, groups=(*LAYOUT.groups, Group("state", (1,), 0, 0, state=State(48, 16, "fp32", "fp32"))))
SHORT = replace(LAYOUT, max_seq_len=64)


def bad_prompt(token, length=20):
    return np.append(tokens(99, length), np.uint32(token))


def bystanders(sim, count=5, new=30):
    clients = [sim.submit(tokens(seed, 10 + seed), new) for seed in range(count)]
    sim.until(lambda: all(client.tokens for client in clients))
    return clients


@pytest.mark.parametrize(
    ("layout", "drafts"), [(LAYOUT, 0), (LAYOUT, 2), (HYBRID, 0)], ids=["plain", "drafts", "state"]
)
@pytest.mark.parametrize(("token", "cause"), [(RAISES, "MemoryError: out of memory"), (NOT_FINITE, "not finite")])
def test_only_the_request_that_makes_the_engine_raise_fails(layout, drafts, token, cause):
    sim = Sim(1024, layout=layout, draft_tokens=drafts)
    others, bad = bystanders(sim), sim.submit(bad_prompt(token), 4)
    sim.calm()
    assert cause in bad.end.cause and [len(client.tokens) for client in others] == [30] * 5
    assert (sim.counters["lost_ranks"], sim.total("failed_requests")) == (0, 1)


@pytest.mark.parametrize("layout", [LAYOUT, HYBRID], ids=["plain", "state"])
def test_an_engine_that_raises_on_every_shared_step_fails_nobody(layout):
    sim = Sim(1024, layout=layout)
    sim.world.faults = Faults(shared_step_raises=1)
    clients = bystanders(sim, 3, 12)
    sim.until(lambda: all(client.end for client in clients))
    assert sim.total("engine_errors") and [len(client.tokens) for client in clients] == [12] * 3


@pytest.mark.parametrize("ranks", [1, 2])
def test_only_the_request_that_kills_ranks_fails_though_the_others_get_no_token_meanwhile(ranks):
    sim = Sim(1024, ranks=ranks)
    others = [sim.submit(tokens(seed, 10), 30) for seed in range(5)]
    bad = sim.submit(bad_prompt(CRASHES), 4)
    sim.calm()
    assert bad.end.cause == RANKS_DIED and [len(client.tokens) for client in others] == [30] * 5
    assert sim.counters["lost_ranks"] == MAX_LOSSES


def test_only_the_request_that_kills_an_expert_parallel_group_fails_and_each_restart_counts_once():
    sim = Sim(1024, ranks=3, cluster={"expert_parallel": True})

    def restart_group(_):
        for index in list(sim.cluster.ranks):
            sim.kill_rank(index)
            sim.clock.after(1, partial(sim.cluster.start_rank, index))
            assert not sim.coordinator.cluster.ranks

    sim.cluster.on_crash = restart_group
    bad = sim.submit(bad_prompt(CRASHES), 4)
    others = [sim.submit(tokens(seed, 10), 30) for seed in range(8)]
    sim.calm()
    assert bad.end.cause == RANKS_DIED and [len(client.tokens) for client in others] == [30] * 8
    assert sim.counters["lost_ranks"] == 3 * MAX_LOSSES


def test_a_request_that_kills_each_rank_after_one_token_does_not_go_round_for_ever():
    sim = Sim(1024)
    client = sim.submit(tokens(0, 10), 100)
    client.may_be_cut_short = True
    while not client.end:
        had = len(client.tokens)
        sim.until(lambda had=had: client.end or len(client.tokens) > had)
        if not client.end:
            sim.cluster.on_crash(0)
    assert (client.end.cause, len(client.tokens)) == (RANKS_DIED, MAX_LOSSES)


def test_a_request_with_logits_that_are_not_finite_leaves_nothing_cached():
    sim, prompt = Sim(256, max_prefill_tokens=16), bad_prompt(NOT_FINITE, 70)
    assert sim.run(prompt).state == "running" and sim.total("steps") == 4
    assert sim.rank.pool.used_bytes == 0


def test_cached_kv_that_gives_logits_that_are_not_finite_is_dropped_from_both_tiers():
    sim, prompt = Sim(128, 1024), tokens(1, 65)
    sim.push_to_host(prompt)
    engine = sim.cluster.ranks[0].engine

    def forward(batch):
        if batch.starts.any():
            raise NotFiniteError("not finite")
        return type(engine).forward(engine, batch)

    engine.forward = forward
    first = sim.submit(prompt, 1)
    first.may_be_cut_short = True
    sim.calm()
    assert (first.end.cause, sim.entry(first).hit.host_tokens) == ("not finite", 64)
    assert sim.run(prompt).hit.tokens == 0


def lose_to_pressure(sim, handle):
    sim.model.pause(handle)
    other = sim.submit(tokens(1, 60), 2)
    sim.until(lambda: other.end)


def lose_host(sim, handle):
    sim.model.pause(handle)
    sim.until(lambda: getattr(sim.model.entries[handle].suspension, "portable", False))
    sim.cluster.start_host()


LOSSES = {
    "pressure": (0, lose_to_pressure),
    "host tier": (1024, lose_host),
    "rank": (1024, lambda sim, handle: sim.cluster.on_crash(0)),
    "coordinator": (1024, lambda sim, handle: sim.kill_coordinator()),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("shifted", [False, True])
def test_losing_its_kv_costs_a_request_a_recompute_before_its_first_shift_and_fails_it_after(loss, shifted):
    host_tokens, lose = LOSSES[loss]
    sim = Sim(72, host_tokens, layout=SHORT)
    client = sim.submit(tokens(0, 50), 60, keep=4)
    sim.until(lambda: len(client.tokens) > (20 if shifted else 5))
    lose(sim, client.request.handle)
    sim.calm()
    assert (client.end.cause, len(client.tokens) == 60) == ((SHIFTED_KV_LOST, False) if shifted else ("", True))
