"""`--order conversation`, in the simulator: agents of about 8,000 tokens, and a cache for seven of them."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from kvtide.core.config import RankConfig, pool_bytes_for
from kvtide.core.coordinator.outputs import Ended
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.protocol.epochs import BY_MODEL, Scope
from kvtide.core.protocol.request import new_request
from kvtide.layout.groups import Group, Layout
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.replay import Replay
from kvtide.sim.workload import Workload, agent_turns, synthetic
from kvtide.sim.world import CostModel, World

LAYOUT = Layout((Group("full", (0,), 8, 128),), 256, "bf16", 16_384, 50_000)
RANK = RankConfig(LAYOUT, pool_bytes_for(LAYOUT, 26_000), max_prefill_tokens=2048)
CONFIG = ClusterConfig(RANK, 1, LAYOUT.bytes_for(36_000), eviction="lru")
COST = CostModel(step_s=0.2, prefill_tokens_per_s=8_000)
TURNS = agent_turns(16, 12, 10_000, 3, 1.0)
PROMPT_TOKENS = 8_000


@cache
def replay(agents=16, timeout_s=np.inf, cost=COST, **config):
    cluster = Cluster(replace(CONFIG, **config), World(cost))
    result = Replay(cluster, Workload(TURNS, agents=agents, timeout_s=timeout_s)).run()
    assert not result.wedged
    return result, cluster


@pytest.mark.parametrize("cost", [COST, CostModel(step_s=0.8, prefill_tokens_per_s=1_000)])
def test_agents_that_outgrow_the_cache_are_served_faster_and_none_waits_much_longer(cost):
    (ours, _), (arrival, _) = replay(cost=cost), replay(cost=cost, order="arrival")
    assert ours.finished == arrival.finished == len(TURNS)
    assert ours.hit_rate > 0.6 > 0.2 > arrival.hit_rate
    assert ours.requests_per_s > 1.5 * arrival.requests_per_s
    assert ours.conversation_s.mean < arrival.conversation_s.mean
    assert ours.queue_wait_s.max < 3.5 * arrival.queue_wait_s.max


@pytest.mark.parametrize("change", [{"agents": 3}, {"host_bytes": LAYOUT.bytes_for(400_000)}])
def test_agents_that_fit_the_cache_are_served_in_arrival_order(change):
    (ours, cluster), (arrival, _) = replay(**change), replay(**change, order="arrival")
    assert ours == arrival and not cluster.coordinator.counters["deferred"]


def test_a_backlog_of_unrelated_requests_is_served_in_arrival_order():
    workload = Workload(synthetic(60, 6_000, 4, spread=0.3), concurrency=30)
    ours, arrival = (
        Replay(Cluster(replace(CONFIG, order=order), World(COST)), workload).run()
        for order in ("conversation", "arrival")
    )
    assert ours == arrival and ours.queue_wait_s.median > 10


def test_max_wait_caps_the_wait():
    limit_s = 1.6 * replay(order="arrival")[0].queue_wait_s.max
    result, cluster = replay(max_wait_s=limit_s)
    assert result.queue_wait_s.max < limit_s < replay()[0].queue_wait_s.max
    assert cluster.coordinator.counters["deferred"]


@pytest.mark.parametrize("margin", [1.3, 1.6, 2.0])
def test_being_deferred_makes_no_request_miss_a_deadline_that_arrival_order_meets(margin):
    timeout_s = margin * replay(order="arrival")[0].first_token_s.max
    assert replay(timeout_s=timeout_s)[0].timed_out == replay(timeout_s=timeout_s, order="arrival")[0].timed_out == 0


def test_a_disk_that_cannot_keep_up_is_not_counted_on():
    slow = replace(COST, disk_bytes_per_s=LAYOUT.bytes_for(2_000))
    ours, arrival = (replay(cost=slow, disk_bytes=1 << 32, order=order)[0] for order in ("conversation", "arrival"))
    assert ours.requests_per_s > 1.2 * arrival.requests_per_s


def test_nothing_is_kept_of_conversations_that_have_ended():
    _, cluster = replay()
    order = cluster.model.order
    order.poll(cluster.clock.now_s + 60)
    count = order._members.count
    assert not (order._open or order._cold or order._released_s or order._small or order._limits._ahead)
    assert (count.blocks, count.returning_blocks, count.conversations, len(count._users)) == (0, 0, {}, 0)


class Fleet:
    """Agents that go on for ever, each with one prompt that grows by a block every few turns."""

    def __init__(self, **config):
        self.cluster = Cluster(replace(CONFIG, **config), World(COST))
        self.model, self.clock = self.cluster.model, self.cluster.clock
        self.ended, self._then = [], {}
        self._random = np.random.default_rng(0)
        self.cluster.on_notice = self._notice
        self.run(5)

    def prompt(self, tokens=PROMPT_TOKENS):
        return self._random.integers(LAYOUT.vocab_size, size=tokens, dtype=np.uint32)

    def submit(self, prompt, tenant="", then=lambda: None, **options):
        coordinator, scope = self.cluster.coordinator, Scope(tenant)
        request = new_request(next(coordinator.handles), prompt, 3, coordinator.epochs.root(scope), 256, reuse=True)
        entry = RequestState(request._replace(label=coordinator.epochs.label(scope)), self.clock.now_s, scope=scope)
        for name, value in options.items():
            setattr(entry, name, value)
        assert self.model.submit(entry) is None
        self._then[entry.handle] = then
        self.cluster.poll_soon()
        return entry

    def agents(self, count, think_s=0.5, system=0, **options):
        shared = self.prompt(system)
        for _ in range(count):
            self.turn(np.append(shared, self.prompt(PROMPT_TOKENS - system)), think_s, **options)

    def turn(self, prompt, think_s, **options):
        next_turn = partial(self.turn, np.append(prompt, self.prompt(16)), think_s, **options)
        self.submit(prompt, then=lambda: self.clock.after(think_s, next_turn), **options)

    def run(self, seconds):
        end_s = self.clock.now_s + seconds
        self.clock.at(end_s, lambda: None)
        while self.clock.now_s < end_s:
            self.clock.advance()

    def wait_s(self, entry):
        while not entry.started:
            self.clock.advance()
        return entry.timing.queued_s

    def hit_rate(self, since_s):
        recent = [entry for entry in self.ended if entry.arrival_s > since_s]
        return sum(entry.hit.tokens for entry in recent) / sum(len(entry.request.tokens) for entry in recent)

    def _notice(self, notice):
        if isinstance(notice, Ended):
            self.ended.append(notice.entry)
            self._then.pop(notice.entry.handle)()


def crowded(**config):
    fleet = Fleet(**config)
    fleet.agents(16, tenant=fleet.cluster.config.weights[0][0])
    fleet.run(60)
    assert fleet.model.queue.deferred
    return fleet


def test_conversations_that_never_end_take_turns_and_several_at_a_time():
    fleet = crowded()
    fleet.run(240)
    turns = np.unique([entry.request.tokens[0] for entry in fleet.ended], return_counts=True)[1]
    assert len(turns) == 16 and turns.min() > turns.mean() / 3
    assert len(fleet.ended) > 4 * fleet.cluster.coordinator.counters["demotions"] > 0


def test_status_says_why_a_request_is_deferred():
    fleet = crowded()
    entry = fleet.submit(fleet.prompt())
    wait = dict(fleet.model.waits())[entry]
    assert (wait.cause, wait.needed) == ("conversations", 8192) and wait.available < wait.needed
    assert "would evict the KV of conversations under way" in wait.explain()


def test_a_higher_priority_and_a_small_request_are_not_kept_behind_the_conversations():
    fleet = crowded()
    plain, urgent = (fleet.submit(fleet.prompt(), priority=priority) for priority in (0, 1))
    small = fleet.submit(fleet.prompt(500))
    assert max(fleet.wait_s(urgent), fleet.wait_s(small)) < fleet.wait_s(plain) / 4


def test_a_tenant_gets_its_share_beside_another_tenants_conversations():
    fleet = crowded(weights=(("first", 1.0), ("second", 1.0)))
    began_s = fleet.clock.now_s
    fleet.agents(16, tenant="second")
    fleet.run(120)
    tenants = [entry.scope.tenant for entry in fleet.ended if entry.arrival_s >= began_s]
    assert 0.4 < tenants.count("second") / len(tenants) < 0.6
    assert fleet.hit_rate(began_s + 60) > 0.6


def test_a_shared_prefix_counts_once():
    fleet = Fleet()
    fleet.agents(16, system=PROMPT_TOKENS - 2_000)
    fleet.run(60)
    assert not fleet.cluster.coordinator.counters["deferred"] and fleet.hit_rate(30) > 0.95


def test_a_waiting_turns_blocks_are_kept_beside_a_backlog_of_other_requests():
    def hit_rate(order):
        fleet = Fleet(order=order)
        fleet.agents(2)
        fleet.run(10)

        def one_off():
            fleet.submit(fleet.prompt(4_000), then=one_off)

        for _ in range(40):
            one_off()
        fleet.run(150)
        fleet.ended = [entry for entry in fleet.ended if len(entry.request.tokens) > 4_000]
        return fleet.hit_rate(60)

    assert hit_rate("conversation") > 0.9 > 0.1 > hit_rate("arrival")


def test_no_rank_stands_idle_for_conversations_that_are_about_to_return():
    fleet = Fleet(host_bytes=0)
    fleet.agents(16, think_s=2.0)
    fleet.run(60)
    idle = 0
    for _ in range(200):
        fleet.run(0.3)
        idle += not fleet.cluster.ranks[0].core.active.by_handle
    assert fleet.model.queue.deferred and idle <= 2


def test_ending_a_session_frees_its_blocks_first_and_spares_the_prefix_that_it_shares():
    fleet = Fleet(host_bytes=0)
    system = fleet.prompt(2_048)
    older, ending = (np.append(system, fleet.prompt()) for _ in range(2))
    for prompt, session in (older, "older"), (ending, "ending"):
        fleet.submit(prompt, session=session)
        fleet.run(5)
    fleet.model.end_session("", "ending")
    fleet.submit(fleet.prompt(14_000))
    fleet.run(5)
    again = fleet.submit(older)
    fleet.wait_s(again)
    assert again.hit.tokens == len(older) // 256 * 256


@pytest.mark.parametrize("session", ["compacted", ""])
def test_only_a_session_keeps_its_place_when_its_prompt_is_rewritten(session):
    fleet = crowded()
    first = fleet.submit(fleet.prompt(), session=session, priority=1)
    while first not in fleet.ended:
        fleet.clock.advance()
    assert fleet.submit(fleet.prompt(), session=session).scheduling.deferred == (not session)


def test_leases_are_deferred_like_requests():
    fleet = crowded()
    lease = fleet.submit(fleet.prompt(), lease_ttl_s=30.0)
    assert lease.scheduling.deferred and fleet.wait_s(lease) > 10


def test_a_conversation_comes_up_from_the_disk_before_its_next_turn():
    def disk_share(order):
        fleet = Fleet(order=order, disk_bytes=1 << 32)
        for _ in range(12):
            fleet.agents(1, think_s=60.0)
            fleet.run(5)
        fleet.run(300)
        assert fleet.hit_rate(200) > 0.95
        return np.mean([entry.hit.disk_tokens > 0 for entry in fleet.ended if entry.arrival_s > 200])

    assert disk_share("conversation") < 0.2 < 0.8 < disk_share("arrival")


def test_a_prefix_on_a_full_rank_reaches_a_free_one_through_the_host_tier():
    fleet = Fleet(ranks=2, rank=replace(RANK, max_batch_size=1))
    prompt = fleet.prompt()
    fleet.submit(prompt)
    fleet.run(5)
    busy = fleet.submit(prompt[:4_000], pinned_rank=0)
    busy.request = busy.request._replace(left=100)
    fleet.run(1)
    entry = fleet.submit(prompt)
    fleet.wait_s(entry)
    assert (entry.rank, entry.hit.host_tokens) == (1, PROMPT_TOKENS // 256 * 256)


def test_the_wait_limit_survives_a_long_run_of_requests_that_generate_nothing():
    fleet = crowded()
    timings, unused = fleet.model.order._timings, replace(fleet.ended[-1], generated=0)
    before_s = timings.queue_time.of(10)
    for _ in range(60_000):
        timings.ended(unused, fleet.clock.now_s)
    assert 0 < timings.queue_time.of(10) < 2 * before_s


def test_sessions_are_not_deferred_if_nothing_is_cached_for_them():
    cluster = Cluster(CONFIG, World(COST))
    Replay(cluster, Workload(TURNS[:96], agents=8, reuse=False, session_hints=True)).run()
    assert not cluster.coordinator.counters["deferred"]


def test_one_miss_at_light_load_takes_little_from_the_caches_size():
    fleet = Fleet()
    fleet.agents(1)
    fleet.run(10)
    members = fleet.model.order._members
    (member,) = members
    members.found(member, 0)
    fleet.agents(16)
    fleet.run(2)
    assert 0.8 * 62_000 < members.capacity_blocks * 256 < 62_000


def test_idle_sessions_far_beyond_the_cache_are_not_kept_in_the_working_set():
    fleet = Fleet()
    fleet.turn(fleet.prompt(), 600, session="slow")
    fleet.run(610)
    for session in range(60):
        fleet.submit(fleet.prompt(), session=str(session))
        fleet.run(3)
    assert 7 < len(fleet.model.order._members.idle) < 40


def test_a_turn_that_waits_through_an_invalidation_keeps_its_conversation():
    fleet = crowded()
    order, waiting = fleet.model.order, [entry for _, entry in fleet.model.queue]
    conversations, capacity_blocks = [order._open[entry] for entry in waiting], order._members.capacity_blocks
    turns = [conversation.turns for conversation in conversations]
    fleet.cluster.coordinator.cache_ops.invalidate(Scope(""), BY_MODEL, fleet.clock.now_s)
    fleet.run(20)
    assert order._members.capacity_blocks >= capacity_blocks
    fleet.run(200)
    assert all(conversation.turns > before + 1 for conversation, before in zip(conversations, turns, strict=True))


def test_priorities_hold_behind_another_tenants_backlog_of_higher_ones():
    fleet = crowded(weights=(("first", 1.0), ("second", 1.0)))
    for _ in range(80):
        fleet.submit(fleet.prompt(), "second", priority=2)
    urgent = fleet.submit(fleet.prompt(), "first", priority=1)
    fleet.run(1)
    assert not urgent.scheduling.deferred


def test_the_next_deferred_request_is_of_the_tenant_that_has_the_least_of_its_share():
    fleet = Fleet(weights=(("a", 1.0), ("b", 2.0), ("c", 3.0)))
    for tenant in "abc":
        fleet.agents(12, tenant=tenant)
    order, deferred, contests = fleet.model.order, fleet.model.queue.deferred, 0
    while fleet.clock.now_s < 40:
        fleet.clock.advance()
        if len(deferred) > 1:
            use = order._members.use_of_share
            assert use(order._first_deferred().scope.tenant) == min(map(use, deferred))
            contests += 1
    assert contests


def test_a_tenant_within_its_share_is_not_demoted_for_one_whose_requests_cannot_wait():
    fleet = Fleet(weights=(("first", 1.0), ("second", 1.0)))
    fleet.agents(2, tenant="first")
    fleet.agents(16, tenant="second", priority=1_000)
    fleet.run(100)
    turns_in_set = [one.turns_in_set for one in fleet.model.order._members if one.scope.tenant == "first"]
    assert len(turns_in_set) == 2 and min(turns_in_set) > 8


def test_agents_of_a_windowed_model_are_not_deferred_while_their_windows_fit():
    layout = replace(LAYOUT, groups=(*LAYOUT.groups, Group("window", (1, 2, 3, 4, 5), 8, 128, window=512)))
    rank = RankConfig(layout, pool_bytes_for(layout, 26_000), max_prefill_tokens=2048)
    cluster = Cluster(replace(CONFIG, rank=rank, host_bytes=layout.bytes_for(36_000)), World(COST))
    result = Replay(cluster, Workload(agent_turns(30, 8, 10_000, 3, 1.0), agents=20)).run()
    assert result.hit_rate > 0.68 and not cluster.coordinator.counters["deferred"]


def test_subagents_of_one_session_are_conversations_of_their_own():
    fleet = Fleet()
    fleet.agents(3, session="shared")
    fleet.run(20)
    order = fleet.model.order
    before = {one: one.keys[0] for one in order._members}
    for _ in range(10):
        fleet.run(0.5)
        assert {one: one.keys[0] for one in order._members} == before and len(before) == 3
