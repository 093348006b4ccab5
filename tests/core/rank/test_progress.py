"""Every request that can fit finishes, and none waits without bound."""

from functools import partial

import pytest

from kvtide.core.coordinator.served_model import MAX_LEASE_AGE_S
from kvtide.core.coordinator.stalls import PATIENCE_S
from kvtide.sim.faults import Faults
from kvtide.sim.world import CostModel
from simulated import BLOCK, POLICIES, TOKEN_BYTES, Sim, tokens


@pytest.mark.parametrize("policy", POLICIES)
def test_onboarding_waits_when_every_page_is_held(policy):
    sim, prompt = Sim(128, 1024, policy=policy), tokens(1, 65)
    sim.push_to_host(prompt)
    hog = sim.submit(tokens(2, 121), 7)
    sim.until(lambda: sim.rank.pool.usage().held == 128 * TOKEN_BYTES)
    hit = sim.submit(prompt, 9)
    sim.until(lambda: sim.entry(hit).wait)
    assert (sim.entry(hit).wait.cause, hog.end) == ("device", None)
    sim.calm()
    assert sim.entry(hit).hit.host_tokens == 64


def test_onboarding_evicts_when_every_page_is_cached():
    sim, prompt = Sim(128, 1024), tokens(1, 121)
    sim.push_to_host(prompt)
    assert sim.rank.pool.free_bytes < 120 * TOKEN_BYTES
    assert sim.run(prompt, 7).hit.host_tokens == 120


@pytest.mark.parametrize("policy", POLICIES)
def test_two_host_hits_do_not_split_a_pool_that_fits_only_one_whole_prompt(policy):
    sim, prompts = Sim(128, 1024, policy=policy), [tokens(seed, 120) for seed in (1, 2)]
    sim.push_to_host(*(prompt[:57] for prompt in prompts))
    first, second = (sim.submit(prompt, 8) for prompt in prompts)
    sim.until(lambda: first.tokens)
    assert len(sim.rank.active.admitted) == 1
    sim.calm()
    assert [sim.entry(client).hit.host_tokens for client in (first, second)] == [56, 56]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("drafts", [0, 1, 9])
@pytest.mark.parametrize("count", [1, 2, BLOCK, BLOCK + 1, 40])
def test_the_largest_request_runs_whatever_its_drafts_and_one_more_token_is_refused(policy, drafts, count):
    sim = Sim(64, policy=policy, draft_tokens=drafts)
    assert sim.submit(tokens(1, 65 - count), count) is None
    clients = [sim.submit(tokens(seed, 64 - count), count) for seed in range(3)]
    sim.calm()
    assert [len(client.tokens) for client in clients] == [count] * 3


@pytest.mark.parametrize("host_tokens", [0, 1024])
def test_a_long_prompt_is_admitted_whole_and_not_suspended_between_chunks(host_tokens):
    sim = Sim(256, host_tokens, max_prefill_tokens=8)
    for seed in range(4):
        sim.submit(tokens(seed, 8), 40)
    long = sim.submit(tokens(9, 240), 8)
    sim.calm()
    assert (sim.entry(long).timing.suspensions, sim.total("recomputed_tokens")) == (0, 0)


def test_small_requests_pass_a_large_one_for_a_while_and_neither_starves():
    sim, small = Sim(256), []

    def send_small(seed):
        small.append(sim.submit(tokens(seed, 8), 30))

    for seed in range(100):  # they overlap, so the pool never empties by itself
        sim.clock.after(seed * 0.25, partial(send_small, seed))
    sim.until(lambda: len(small) == 4)
    large = sim.submit(tokens(999, 240), 16)
    sim.calm()
    a_small_one_s, waits = 30 * 0.03, [sim.entry(client).timing.queued_s for client in small]
    assert max(waits[4:8]) < 0.2
    assert PATIENCE_S < sim.entry(large).timing.queued_s < PATIENCE_S + 2 * a_small_one_s
    assert max(waits) < 3 * a_small_one_s


def test_a_full_rank_does_not_stall_the_others():
    sim = Sim(256, ranks=2)
    hog = sim.submit(tokens(1, 60), 196)
    sim.until(lambda: hog.tokens)
    others = [sim.submit(tokens(seed, 200), 4) for seed in range(2, 12)]
    sim.until(lambda: all(client.end for client in others))
    assert hog.end is None
    sim.calm()


def test_a_rank_that_stops_answering_holds_up_only_what_it_was_offered():
    sim = Sim(4096, ranks=2)
    sim.cluster.ranks[0].down.open = False
    clients = [sim.submit(tokens(seed, 20), 4) for seed in range(60)]
    sim.until(lambda: not sim.model.queue and sim.clock.now_s > 10)
    assert sum(client.end is None for client in clients) == len(sim.coordinator.cluster.ranks[0].offers) <= 8


def test_priority_goes_first_and_age_overtakes_it():
    sim = Sim(64, max_batch_size=1)
    sim.submit(tokens(0, 4), 60)
    sim.until(lambda: sim.total("steps"))
    old = sim.submit(tokens(1, 4), 2)
    sim.until(lambda: sim.clock.now_s > sim.entry(old).arrival_s + 1.2)
    slightly, urgent = (sim.submit(tokens(priority, 4), 2, priority=priority) for priority in (1, 5))
    assert [entry for _, entry in sim.model.queue] == [sim.entry(client) for client in (urgent, old, slightly)]
    sim.calm()
    assert sim.entry(urgent).ticket < sim.entry(old).ticket < sim.entry(slightly).ticket


def test_a_failed_load_is_not_tried_again_and_publishes_nothing():
    sim, prompt = Sim(128, 1024), tokens(1, 49)
    sim.push_to_host(prompt)
    sim.world.faults = Faults(copy_fails=1)
    both = [sim.submit(prompt, 5) for _ in range(2)]
    sim.until(lambda: all(client.end for client in both))
    assert sim.total("failed_copies") >= 2
    assert (sim.total("onboard_bytes"), [sim.entry(client).hit.host_tokens for client in both]) == (0, [0, 0])


@pytest.mark.parametrize("host_tokens", [0, 8, 64, 4096])
@pytest.mark.parametrize("policy", POLICIES)
def test_answers_that_outgrow_the_pool_finish_with_any_host_tier(policy, host_tokens):
    sim = Sim(128, host_tokens, policy=policy)
    clients = [sim.submit(tokens(seed, 8), 100, stops=(1000,)) for seed in range(8)]  # a cap that is not believed
    sim.calm()
    assert all(len(client.tokens) == 100 for client in clients)
    assert (sim.total("suspensions") > 0) == (policy == "max_utilization")
    assert (sim.total("recomputed_tokens") > 0) == (policy == "max_utilization" and host_tokens < 4096)


def test_a_suspension_moves_only_the_pages_that_are_needed():
    sim = Sim(256, 4096)
    sim.submit(tokens(1, 100), 50)
    later = sim.submit(tokens(2, 110), 50)
    sim.until(lambda: sim.entry(later).timing.suspensions)
    sim.until(lambda: sim.entry(later).state == "running")
    sim.until(lambda: not sim.rank.active.loading)
    # It had about 120 tokens. The other grew to 150 of the pool's 256, so some 24 had to go.
    assert 0 < sim.total("onboard_bytes") <= 4 * BLOCK * TOKEN_BYTES
    sim.calm()
    assert sim.total("recomputed_tokens") == 0


def test_a_suspended_sequence_resumes_on_a_rank_that_has_come_free():
    sim = Sim(256, 4096, ranks=2)
    lease = sim.submit(tokens(0, 1), 255, lease_ttl_s=100)
    sim.until(lambda: lease.end)
    clients = [sim.submit(tokens(seed, 40), 200) for seed in (1, 2)]
    sim.until(lambda: sim.total("suspensions"))
    sim.cancel(lease)
    sim.until(lambda: sim.coordinator.counters["migrations"])
    assert not any(client.end for client in clients)
    sim.calm()
    assert sim.total("recomputed_tokens") == 0


def test_a_lease_cannot_be_renewed_past_its_maximum_age():
    sim = Sim(64)
    lease = sim.submit(tokens(0, 1), 63, lease_ttl_s=100)
    sim.until(lambda: lease.end)
    entry = sim.model.entries[lease.request.handle]
    assert sim.model.renew(entry.handle, MAX_LEASE_AGE_S) == entry.arrival_s + entry.timing.queued_s + MAX_LEASE_AGE_S


def test_a_request_larger_than_its_lease_is_refused_and_the_lease_stands():
    sim = Sim(128)
    lease = sim.submit(tokens(0, 1), 63, lease_ttl_s=100)
    sim.until(lambda: lease.end)
    assert sim.submit(tokens(5, 60), 5, lease=lease.request.handle) is None
    client = sim.submit(tokens(5, 60), 4, lease=lease.request.handle)
    sim.calm()
    assert len(client.tokens) == 4


def test_a_backlog_of_leases_is_not_paced():
    sim = Sim(4096)
    leases = [sim.submit(tokens(seed, 16), 400, lease_ttl_s=100) for seed in range(200)]
    sim.until(lambda: sim.clock.now_s > 1)
    assert sum(bool(lease.end) for lease in leases) == 4096 // 416


def test_sequences_do_not_grow_into_a_lease():
    sim = Sim(512, 2048)
    lease = sim.submit(tokens(0, 8), 200, lease_ttl_s=100)
    sim.until(lambda: lease.end)
    clients = [sim.submit(tokens(seed, 16), 200) for seed in (1, 2)]
    sim.until(lambda: sim.rank.state().room_bytes < 0 or all(client.end for client in clients))
    assert sim.rank.state().room_bytes >= 0 and sim.total("suspensions")


def test_the_rank_that_is_kept_for_a_large_request_is_not_one_with_a_lease():
    sim = Sim(512, ranks=2)
    lease = sim.submit(tokens(0, 16), 100, lease_ttl_s=100)
    for seed in range(60):
        sim.clock.after(seed * 0.2, partial(sim.submit, tokens(seed, 30), 40))
    sim.until(lambda: lease.end and sim.clock.now_s > 1)
    large = sim.submit(tokens(999, 456), 4)
    sim.until(lambda: large.end)
    assert sim.entry(large).timing.queued_s < PATIENCE_S + 2


def test_a_cancelled_requests_refusal_does_not_block_one_that_fits():
    sim = Sim(512)
    sim.submit(tokens(0, 4), 296, lease_ttl_s=100)
    declined = sim.submit(tokens(1, 16), 220)
    sim.until(lambda: sim.entry(declined).wait)
    sim.cancel(declined)
    fits = sim.submit(tokens(2, 100), 4)
    sim.until(lambda: fits.end)
    assert sim.entry(fits).timing.queued_s < 1


def test_requests_that_wait_for_one_new_prefix_do_not_hold_up_others():
    sim = Sim(4096, ranks=2, max_prefill_tokens=16)
    same = [sim.submit(tokens(1, 801), 1) for _ in range(80)]
    other = sim.submit(tokens(2, 9), 1)
    sim.until(lambda: other.end)
    assert not any(client.end for client in same)


def test_copies_of_a_cached_prompt_that_ends_at_a_blocks_edge_start_together():
    sim, prompt = Sim(4096), tokens(1, 8 * BLOCK)
    sim.run(prompt)
    for _ in range(60):
        sim.submit(prompt, 1)
    sim.calm()
    assert sim.total("steps") < 12


def test_a_silent_rank_does_not_keep_others_from_computing_its_prefix():
    sim = Sim(4096, ranks=2)
    sim.cluster.ranks[0].down.open = False
    _, follower = (sim.submit(tokens(1, 200), 1) for _ in range(2))
    sim.until(lambda: follower.end)


def test_a_long_step_does_not_make_the_host_tier_look_slow():
    sim = Sim(256, 4096)
    client = sim.submit(tokens(1, 100), 50)
    sim.until(lambda: client.tokens)
    sim.world.cost = CostModel(step_s=20)
    sim.until(lambda: sim.clock.now_s > 15)
    sim.model.pause(client.request.handle)
    sim.until(lambda: getattr(sim.entry(client).suspension, "portable", False))
    assert (sim.total("host_timeouts"), sim.total("offload_bytes") > 0) == (0, True)


def test_a_sequence_is_portable_only_once_the_host_tier_has_heard_that_its_pages_are_written():
    sim = Sim(256, 512)
    client = sim.submit(tokens(0, 64), 100)
    sim.until(lambda: client.tokens)
    sim.cluster.ranks[0].host.to_host._delay_s = lambda: 0.2
    sim.model.pause(client.request.handle)
    sim.cluster.poll_soon()
    sim.until(lambda: getattr(sim.entry(client).suspension, "portable", False))
    assert sim.cluster.host.pool.find(client.request.keys).all()


def test_a_short_prompt_does_not_wait_for_a_long_prefill():
    sim = Sim(2048, max_prefill_tokens=32)
    long = sim.submit(tokens(1, 1600), 1)
    sim.until(lambda: sim.total("steps"))
    short = sim.submit(tokens(2, 48), 1)
    sim.until(lambda: short.tokens)
    assert sim.total("steps") <= 6 and not long.tokens


def test_short_prompts_leave_a_long_prefill_half_of_each_step():
    sim = Sim(4096, max_prefill_tokens=32)
    long = sim.submit(tokens(1, 320), 1)
    for seed in range(2, 100):
        sim.submit(tokens(seed, 16), 1)
    sim.until(lambda: long.tokens)
    assert sim.total("steps") <= 320 // 16 + 1
