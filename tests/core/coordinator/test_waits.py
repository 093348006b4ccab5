"""What a request has waited for, in virtual time."""

import pytest

from simulated import TOKEN_BYTES, Sim, tokens


def test_the_time_before_a_start_is_split_by_cause():
    sim = Sim(128)
    sim.submit(tokens(1, 100), 28)
    sim.until(lambda: sim.rank.pool.usage().held >= 100 * TOKEN_BYTES)
    blocked, behind = (sim.submit(tokens(seed, 100), 28) for seed in (2, 3))
    sim.calm()
    for client, longest in (blocked, {"device"}), (behind, {"device", "queue"}):
        timing = sim.entry(client).timing
        assert timing.cause is None and max(timing.waits_s, key=timing.waits_s.get) in longest
        assert sum(timing.waits_s.values()) == pytest.approx(timing.queued_s)
        assert timing.started_s == pytest.approx(sim.entry(client).arrival_s + timing.queued_s)


def test_the_time_after_a_preemption_is_charged_to_it():
    sim = Sim(256, 4096)
    sim.submit(tokens(1, 100), 50)
    timing = sim.run(tokens(2, 110), 50).timing
    assert timing.suspensions and timing.waits_s["preempted"] == pytest.approx(timing.suspended_s)


def test_a_requests_misses_are_what_it_has_added_to_the_totals():
    sim, prompt = Sim(128), tokens(1, 65)
    assert sim.run(prompt).hit.missed == {"never_seen": 65}
    assert sim.run(prompt).hit.missed == {"never_seen": 1}
    sim.run(tokens(2, 127))
    before = sim.model.hit_stats.tokens.copy()
    assert sim.run(prompt).hit.missed == {"evicted": 64, "never_seen": 1} == sim.model.hit_stats.tokens - before
