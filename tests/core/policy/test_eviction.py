"""Eviction bonuses, from the policy that gives them to the tiers that evict by them."""

import heapq
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

from kvtide import InputError, KVCache
from kvtide.core.config import RankConfig
from kvtide.core.pages.eviction import EvictionBonus, HeapEvictor
from kvtide.core.pages.keys import root_key
from kvtide.core.policy import reuse_history
from kvtide.core.policy.eviction import EvictionPolicy
from kvtide.core.policy.eviction_policies import EVICTION_POLICIES, new_eviction_policy
from kvtide.core.policy.reuse_history import ReuseHistory
from kvtide.core.protocol.request import new_request
from kvtide.layout.groups import Group, Layout
from kvtide.sim.cluster import Cluster, ClusterConfig
from kvtide.sim.faults import Faults
from kvtide.sim.replay import Replay
from kvtide.sim.sweep import hit_tokens, keyed
from kvtide.sim.workload import Workload, conversations, documents, with_system_prompt
from kvtide.sim.world import CostModel, World
from simulated import BLOCK, LAYOUT, Sim, tokens

AT = np.arange(1200)


def popular(seed):
    weights = 1 / np.arange(1, 301) ** 0.9
    return np.random.default_rng(seed).choice(len(weights), len(AT), p=weights / weights.sum())


def replay(ids, eviction, blocks):
    requests, policy = keyed(documents(ids, 4, 100), 512), new_eviction_policy(eviction, 512, blocks)
    total = sum(request.prompt_tokens for request in requests)
    hits = hit_tokens(requests, policy, 512, blocks).sum()
    return hits / total, {size: shadow / total for size, shadow in policy.estimates().items()}


def test_the_earliest_time_goes_first_and_a_prefix_after_what_follows_it():
    order = HeapEvictor()
    order.add(np.array([1, 2, 3]), EvictionBonus(known_blocks=1, known=(9, 9), new=(2, 2)).evict_order(0, 0, 3, 100))
    order.add(np.array([4, 5]), EvictionBonus().evict_order(5, 0, 2, 100))
    order.add(np.array([6]), EvictionBonus(new=(50, -50)).evict_order(6, 0, 1, 1))
    order.remove(np.array([5]))
    assert [order.pop(1).item() for _ in range(5)] == [6, 3, 2, 4, 1]
    assert not len(order.pop(1))


def test_evicting_one_page_skips_a_reused_prompt_in_one_step(monkeypatch):
    order, pops, heappop = HeapEvictor(), [], heapq.heappop
    prompt = np.arange(1, 1001)
    order.add(prompt, EvictionBonus().evict_order(0, 0, len(prompt), 100))
    order.remove(prompt[2:])
    monkeypatch.setattr(heapq, "heappop", lambda heap: pops.append(1) or heappop(heap))
    assert [order.pop(1).tolist() for _ in range(3)] == [[2], [1], []]
    assert len(pops) == 3


def test_what_is_left_of_a_reused_prompt_goes_after_deeper_blocks_of_the_same_age():
    order = HeapEvictor()
    for prompt in np.arange(1, 101), np.arange(101, 111):
        order.add(prompt, EvictionBonus().evict_order(0, 0, len(prompt), 100))
    order.remove(np.arange(3, 101))
    assert order.pop(2).tolist() == [110, 109]


def test_blocks_that_come_back_outlast_a_stream_of_blocks_that_never_do():
    ids = np.where(AT % 3, 1000 + AT, AT // 3 % 40)
    assert replay(ids, "lru", 300)[0] == 0
    assert replay(ids, "learned", 300)[0] > 0.2  # of a third


@pytest.mark.parametrize("ids", [popular(0) + AT // 400 * 300, AT // 4 + popular(1) % 50], ids=["shifting", "drifting"])
def test_it_stays_close_to_lru_where_recency_is_all_that_counts(ids):
    assert replay(ids, "learned", 200)[0] >= 0.97 * replay(ids, "lru", 200)[0]


@pytest.mark.parametrize("eviction", ["lru", "learned"])
@pytest.mark.parametrize("sampled", [False, True])
def test_the_estimate_at_twice_the_size_is_within_three_points(eviction, sampled, monkeypatch):
    if sampled:
        monkeypatch.setattr(reuse_history, "MAX_BLOCKS", 299)
    rate, shadow = replay(popular(2), eviction, 300)
    twice = replay(popular(2), eviction, 600)[0]
    assert twice > rate + 0.1
    assert rate + shadow[2] - shadow[1] == pytest.approx(twice, abs=0.03)


def test_a_loop_hits_in_proportion_to_the_cache_and_the_estimate_follows():
    runs = [replay(AT % 100, "learned", blocks) for blocks in (110, 220, 440)]  # the last holds the whole loop
    assert runs[1][0] > 0.35  # of 0.48, had it kept the same 220 blocks from the start
    for (rate, shadow), (twice, _) in pairwise(runs):
        assert rate + shadow[2] - shadow[1] == pytest.approx(twice, abs=0.03)


@pytest.mark.parametrize("system_blocks", [0, 12])
def test_a_loop_hits_in_the_room_that_running_requests_and_copies_leave(system_blocks):
    """The whole simulator, with 16 requests at a time. Documents come back 600 times, and LRU has none of them."""
    layout = Layout((Group("full", (0,), 1, 64),), 512, "bf16", 1 << 16, 1000)
    config = ClusterConfig(RankConfig(layout, 80 * layout.block_bytes), 2, 120 * layout.block_bytes)
    requests = with_system_prompt(documents(AT[:700] % 100, 4, 100, 2), system_blocks)
    result = Replay(Cluster(config, World(CostModel())), Workload(requests, 16)).run()
    assert result.missed_tokens["evicted"] < 480 * 4 * 512


def test_old_bonuses_do_not_keep_new_blocks_out_once_the_traffic_has_changed():
    ids = np.where(AT < 800, AT % 160, 1000 + AT // 2 - AT % 2 * 10)  # a loop, and then each document twice
    requests = keyed(documents(ids, 4, 100), 512)
    lru, learned = (hit_tokens(requests, new_eviction_policy(name, 512, 100), 512, 100) for name in ("lru", "learned"))
    assert learned[:800].sum() > lru[:800].sum()
    assert learned[900:].sum() >= 0.97 * lru[900:].sum() > 0


@pytest.mark.parametrize("seed", range(2))
def test_an_abrupt_change_of_traffic_costs_fewer_hits_than_the_cache_has_blocks(seed):
    ids = np.concatenate([popular(seed), 1000 + AT[:400] // 2 - AT[:400] % 2 * 15])  # then each document twice
    requests, blocks = keyed(documents(ids, 4, 100), 512), 160
    lru, learned = (
        hit_tokens(requests, new_eviction_policy(name, 512, blocks), 512, blocks) for name in ("lru", "learned")
    )
    assert learned[:1200].sum() > lru[:1200].sum()
    assert (lru - learned)[1200:].sum() <= 0.85 * blocks * 512


@pytest.mark.parametrize("prompt_blocks", [1, 64])
def test_the_history_takes_at_most_250_bytes_a_block(prompt_blocks, monkeypatch):
    monkeypatch.setattr(reuse_history, "MIN_BYTES", 0)
    random = np.random.default_rng(0)
    tracemalloc.start()
    history = ReuseHistory(1000)
    for _ in range(5000):
        history.add(random.bytes(prompt_blocks * reuse_history.TAG_BYTES), prompt_blocks, 0, 0, 0)
    size_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size_bytes <= 250 * 1000


def test_the_history_is_sized_again_when_the_cache_shrinks():
    policy = new_eviction_policy("learned", 32, 1000)
    policy.resize(500)
    assert policy.history.spans == reuse_history.SPANS * 500


def test_the_history_forgets_the_oldest_keys_first():
    known = ReuseHistory(16)
    prompts = [request.keys for request in keyed(documents(np.arange(100), 4, 0), 512)]
    for keys in prompts:
        known.add(known.tags_of(keys), len(keys), 0, 0, 0)
    assert [known.seen_blocks(prompts[at]) for at in (0, -1)] == [0, 4]


def test_the_history_knows_the_longest_prefix_that_any_earlier_prompt_had():
    policy, random, seen = new_eviction_policy("lru", 1, 1000), np.random.default_rng(0), set()
    for _ in range(500):
        prompt = random.integers(2, size=random.integers(1, 14)).astype(np.uint32)
        request = new_request(0, prompt, 1, b"root", 1, reuse=True)
        assert policy.begin(request).seen_tokens == len(seen.intersection(request.keys))
        seen.update(request.keys)


def test_the_library_learns_too():
    def hits(eviction):
        with KVCache(LAYOUT, device_tokens=48 * BLOCK, eviction=eviction) as cache:
            for at in range(400):
                sequence = cache.open(tokens(1000 + at if at % 3 else at // 3 % 10, 2 * BLOCK + 1))
                yield sequence.cached.device
                cache.commit(cache.extend([sequence]))
                cache.close(sequence)

    assert sum(hits("learned")) > 400 // 3 * BLOCK > 5 * sum(hits("lru"))  # half of the blocks that repeat
    with pytest.raises(InputError, match="eviction is 'fifo'"):
        next(hits("fifo"))


def cached_keys(sim):
    pools = [sim.cluster.host.pool, *(rank.core.pool for rank in sim.cluster.ranks.values())]
    return [set(pool.keys_of(np.flatnonzero(pool.keyed))) for pool in pools]


def test_no_tier_keeps_a_block_whose_prefix_is_gone_whatever_the_bonuses():
    sim, random, chains = Sim(16 * BLOCK, 32 * BLOCK, ranks=2), np.random.default_rng(0), []
    begin = sim.model.eviction.begin

    def any_bonus(request):
        access, (new, known) = begin(request), sorted(random.integers(-20, 20, 2).tolist())
        return access._replace(eviction_bonus=access.eviction_bonus._replace(known=(known, known), new=(new, new)))

    sim.model.eviction.begin = any_bonus
    for request in conversations(20, 3):
        prompt = np.append(tokens(request.prefix.scope % 3, 2 * BLOCK), request.prompt(1000)[::64])
        chains.append(sim.run(prompt).request.keys)
        everywhere = set.union(*cached_keys(sim))
        for keys in chains:
            present = [key in everywhere for key in keys]
            assert present == sorted(present, reverse=True)
    assert sim.total("onboard_bytes") and sim.model.hit_stats.tokens["evicted"]


def test_a_bonus_goes_with_a_page_to_the_host_tier_and_back():
    sim, kept = Sim(8 * BLOCK, 16 * BLOCK), tokens(0, 4 * BLOCK + 1)
    keys = sim.run(kept).request.keys
    until = sim.rank.pool.evict_order[sim.rank.pool.find(keys)] + (1 << 40)
    sim.rank.pool.hold(pages := sim.rank.pool.find(keys))
    sim.rank.pool.raise_evict_order(pages, until)
    sim.rank.pool.release(pages)
    for seed in range(1, 9):
        sim.run(tokens(seed, 8 * BLOCK - 1))
    assert sim.run(kept).hit.host_tokens == 4 * BLOCK
    assert (sim.rank.pool.evict_order[sim.rank.pool.find(keys)] == until).all()


def test_the_host_tiers_copy_of_what_is_on_a_device_gives_way_first():
    sim, older, loaded = Sim(8 * BLOCK, 32 * BLOCK), tokens(0, 3 * BLOCK + 1), tokens(1, 3 * BLOCK + 1)
    sim.push_to_host(older, loaded)
    keys, host = sim.run(loaded).request.keys, sim.cluster.host.pool
    assert set(host.keys_of(host.hold_coldest(host.bytes_of(host.find(keys))))) == set(keys)


def test_a_full_host_tier_gives_up_no_page_for_a_colder_one():
    sim = Sim(8 * BLOCK, 8 * BLOCK)
    sim.push_to_host(tokens(0, 4 * BLOCK + 1), tokens(1, 4 * BLOCK + 1))
    begin = sim.model.eviction.begin
    sim.model.eviction.begin = lambda request: begin(request)._replace(eviction_bonus=EvictionBonus(new=(-99, -99)))
    sim.run(tokens(2, 8 * BLOCK - 1))
    before, stored_bytes = cached_keys(sim)[0], sim.total("offload_bytes")
    sim.run(tokens(3, 8 * BLOCK - 1))
    assert (cached_keys(sim)[0], sim.total("offload_bytes")) == (before, stored_bytes)
    assert len(before) == 8


def test_held_pages_and_second_copies_are_no_room_for_the_policy():
    sim, prompt = Sim(16 * BLOCK, ranks=2), tokens(0, 4 * BLOCK + 1)
    cluster = sim.coordinator.cluster
    for rank in range(2):
        client = sim.submit(prompt, 2 * BLOCK - 2)
        sim.entry(client).pinned_rank = rank
        sim.until(lambda rank=rank: cluster.ranks[rank].state.running)
        assert cluster.occupied_blocks(LAYOUT, cluster.ranks.values()) >= 5
        sim.calm()
    assert cluster.occupied_blocks(LAYOUT, cluster.ranks.values()) == 5  # the prompt, and a block of the answer


def test_every_prompt_token_is_a_hit_or_has_the_reason_for_its_miss():
    sim, prompt = Sim(8 * BLOCK), tokens(0, 4 * BLOCK + 1)
    sim.run(prompt)
    sim.push_to_host(prompt)  # there is none
    sim.run(prompt)
    counts = {"device": 4 * BLOCK, "evicted": 4 * BLOCK, "never_seen": 4 * BLOCK + 3 + 8 * BLOCK - 1}
    assert +sim.model.hit_stats.tokens == counts


def test_a_failed_load_is_a_miss_and_no_hit():
    sim, prompt = Sim(8 * BLOCK, 32 * BLOCK), tokens(0, 4 * BLOCK + 1)
    sim.push_to_host(prompt)
    sim.world.faults = Faults(copy_fails=1)
    client = sim.submit(prompt, 1)
    sim.until(lambda: client.end)
    counts = sim.model.hit_stats.tokens
    assert (counts["load_failed"], counts["host"], counts["evicted"]) == (4 * BLOCK, 0, 0)


def test_a_new_coordinator_carries_on_from_the_tiers_time():
    policy = new_eviction_policy("learned", BLOCK)
    policy.catch_up(5000)
    assert policy.begin(new_request(1, tokens(0, 20), 1, root_key(b""), BLOCK, reuse=True)).eviction_bonus.clock == 5001


def test_a_new_policy_takes_one_method_and_one_registration(monkeypatch):
    class EvictNewBlocksFirst(EvictionPolicy):
        def _bonuses(self, features, blocks, seen_blocks):
            return (1000, 1000), (0, 0)

    monkeypatch.setitem(EVICTION_POLICIES, "new_first", EvictNewBlocksFirst)
    rate, estimates = replay(np.where(AT % 3, 1000 + AT, AT // 3 % 40), "new_first", 300)
    assert rate > 0.25 and estimates[4] > 0  # LRU hits nothing here
