"""Invalidate, Prefetch, Offload and Retain, in a simulated cluster with real bytes."""

from dataclasses import replace

import pytest

from kvtide.core.coordinator import cache_ops, retention
from kvtide.core.coordinator.retention import Range
from kvtide.core.pages.labels import DEAD
from kvtide.core.protocol.epochs import BY_ADAPTER, BY_MODEL, BY_SALT, PLAIN, Epochs, Scope
from kvtide.layout.groups import Group
from kvtide.sim.faults import Faults
from kvtide.sim.seeded import Run, run_seed
from simulated import LAYOUT, TOKEN_BYTES, Sim, tokens

PROMPT = tokens(1, 65)
WINDOWED = replace(LAYOUT, groups=(Group("full", (0,), 1, 16), Group("window", (1,), 1, 48, window=20)))
layouts = pytest.mark.parametrize("layout", [LAYOUT, WINDOWED], ids=["full", "windowed"])
evictions = pytest.mark.parametrize("eviction", ["learned", "lru"])


class Controlled(Sim):
    @property
    def control(self):
        return self.coordinator.cache_ops

    def send(self, method, prompt=PROMPT):
        keys = self.request(prompt, 1, PLAIN).keys
        rank = self.model.best_hit(keys)[:1] if method == "prefetch" else ()
        task = getattr(self.control, method)(PLAIN, keys, *rank)
        self.cluster.poll_soon()
        return task

    def call(self, method, prompt=PROMPT):
        task = self.send(method, prompt)
        self.calm()
        return task

    def invalidate(self, scope=PLAIN, mask=BY_SALT):
        self.cluster.poll_soon()
        return self.control.invalidate(scope, mask, self.clock.now_s)

    def retain(self, prompt, *ranges):
        self.cluster.poll_soon()
        return self.control.retention.retain(
            "", self.request(prompt, 1, PLAIN), ranges, self.layout.block_size, self.clock.now_s
        )

    def hit(self, prompt=PROMPT, **options):
        entry = self.run(prompt, **options)
        return entry.hit.device_tokens + entry.hit.host_tokens

    def flood(self, requests=12):
        for _ in range(requests):
            self.run(tokens(100 + len(self.clients), 65))

    def wait(self, seconds):
        self.clock.after(seconds, self.cluster.poll_soon)
        while self.clock.advance():
            pass

    def used_bytes(self):
        return sum(pool.used_bytes for pool in self.pools)


@layouts
@pytest.mark.parametrize("tier", ["device", "host"])
def test_invalidated_blocks_miss_and_their_room_comes_back(layout, tier):
    sim = Controlled(256, 1024, layout=layout)
    sim.run(PROMPT)
    if tier == "host":
        sim.call("offload")
    stored, task = sim.used_bytes(), sim.invalidate()
    sim.calm()
    assert getattr(task, f"{tier}_bytes") == stored > 0 == sim.used_bytes()
    assert [sim.hit(), sim.hit()] == [0, 64]
    assert sim.model.hit_stats.tokens["invalidated"] == 64


@pytest.mark.parametrize(
    ("mask", "spared"), [(BY_SALT, [0, 0, 64, 64]), (BY_ADAPTER, [0, 64, 0, 64]), (BY_MODEL, [0, 0, 0, 0])]
)
def test_invalidation_reaches_only_what_it_names(mask, spared):
    sim = Controlled(1024, cluster={"weights": (("", 1), ("bob", 1))})
    scopes = [Scope("", "s", "a"), Scope("", "s", "b"), Scope("", "t", "a"), Scope("bob", "s", "a")]
    assert [sim.hit(scope=scope) for scope in scopes] == [0] * 4
    sim.invalidate(scopes[0], mask)
    assert [sim.hit(scope=scope) for scope in scopes] == spared


def test_a_store_in_flight_is_invalidated():
    sim = Controlled(256, 1024)
    sim.run(PROMPT)
    sim.send("offload")
    sim.until(lambda: sim.cluster.host.pool.in_flight_bytes)
    sim.invalidate()
    sim.calm()
    assert sim.cluster.host.counters["stored_bytes"] and not sim.used_bytes()
    assert sim.hit() == 0


def test_a_rank_that_never_hears_of_it_serves_nothing_invalidated():
    sim = Controlled(256, 1024)
    sim.run(PROMPT)
    link, link.open = (link := sim.cluster.ranks[0].down), False
    task = sim.invalidate()
    sim.wait(1)
    link.open = True
    client = sim.submit(PROMPT, 1)
    sim.until(lambda: client.end)
    assert task.unanswered == [0] and sim.used_bytes() == 2 * 64 * TOKEN_BYTES
    assert client.end.entry.hit.device_tokens == 0


@pytest.mark.parametrize("suspended", [False, True])
def test_a_sequence_under_way_finishes_with_its_own_kv_and_leaves_none(suspended):
    sim = Controlled(256, 1024)
    client = sim.submit(PROMPT, 40)
    sim.until(lambda: len(client.tokens) > 3)
    if suspended:
        sim.model.pause(client.request.handle)
        sim.cluster.poll_soon()
        sim.until(lambda: getattr(sim.entry(client).suspension, "portable", False))
    task = sim.invalidate()
    sim.until(lambda: not task.waiting)
    sim.calm()
    assert len(client.tokens) == 40 and not sim.total("recomputed_tokens") and not sim.used_bytes()
    assert sim.hit() == 0


def test_a_waiting_request_misses_too_and_what_it_stores_is_good():
    sim = Controlled(256, max_batch_size=1)
    sim.run(PROMPT)
    sim.submit(tokens(2, 9), 30, scope=Scope(salt="other"))
    client = sim.submit(PROMPT, 1)
    sim.until(lambda: sim.entry(client).wait)
    sim.invalidate()
    sim.calm()
    assert sim.entry(client).hit.device_tokens == 0 and sim.entry(client).request.label != DEAD
    assert sim.hit() == 64


def test_the_seeded_simulation_catches_a_hit_on_what_was_invalidated(monkeypatch):
    done = cache_ops.CacheTask("", set(), set(), {"node": cache_ops.Outcome(0, recorded=True)})
    monkeypatch.setattr(cache_ops.CacheOps, "invalidate", lambda *arguments: done)
    monkeypatch.setattr(Run, "check_purge", lambda self: None)
    with pytest.raises(AssertionError, match="nothing invalidated"):
        for seed in range(300):
            run_seed(seed)


def test_the_next_coordinator_revives_nothing():
    first, roots = Epochs([""], 1 << 32), set()
    for _ in range(3):
        roots.add(first.root(PLAIN))
        first.begin(first.label(PLAIN), BY_SALT, 0)
    assert len(roots) == 3 and Epochs([""], 2 << 32).root(PLAIN) not in roots


def test_a_rank_that_does_not_answer_is_sent_only_so_much_and_its_death_answers_for_it():
    sim = Controlled(256)
    sim.cluster.ranks[0].down.open = False
    tasks = [sim.invalidate() for _ in range(cache_ops.MAX_CACHE_OPS + 1)]
    assert [task.skipped for task in tasks[-2:]] == [set(), {0, "node"}]
    sim.cluster.kill_rank(0, None)
    sim.until(lambda: not sim.control.tasks)
    assert all(0 in task.outcomes for task in tasks[:-1])


@layouts
@evictions
def test_a_prompt_goes_to_the_host_tier_and_comes_back_into_a_full_pool(layout, eviction):
    sim = Controlled(256, 2048, layout=layout, cluster={"eviction": eviction})
    sim.run(PROMPT)
    cached_bytes = sim.rank.pool.cached_bytes
    assert sim.call("offload").device_bytes == cached_bytes and not sim.rank.pool.used_bytes
    sim.flood(6)
    task = sim.call("prefetch")
    assert task.outcomes[0].tokens == 64
    assert task.device_bytes == sim.model.footprint.live(64).sum(axis=1) @ layout.page_bytes
    assert sim.call("prefetch").device_bytes == 0
    assert sim.run(PROMPT).hit.device_tokens == 64


@pytest.mark.parametrize(("host_tokens", "faults"), [(0, Faults()), (1024, Faults(copy_fails=1))])
def test_an_offload_that_cannot_be_done_loses_nothing(host_tokens, faults):
    sim = Controlled(256, host_tokens)
    sim.run(PROMPT)
    sim.world.faults = faults
    task = sim.send("offload")
    sim.until(lambda: not task.waiting)
    assert task.device_bytes == 0 and sim.run(PROMPT).hit.device_tokens == 64


def test_a_prefetch_takes_only_the_room_that_nobody_is_promised():
    sim = Controlled(256, 1024)
    sim.run(PROMPT)
    sim.call("offload")
    lease = sim.submit(tokens(2, 200), 25, lease_ttl_s=30)
    sim.until(lambda: lease.end)
    task = sim.send("prefetch")
    sim.until(lambda: not task.waiting)
    assert task.outcomes[0].tokens == 256 - 224


@layouts
@evictions
@pytest.mark.parametrize("host_tokens", [0, 256])
def test_retained_blocks_outlast_a_flood_until_their_time_is_up(layout, eviction, host_tokens):
    sim = Controlled(256, host_tokens, layout=layout, cluster={"eviction": eviction})
    assert sim.retain(PROMPT, Range(0, 65, 80, 100)) == 8
    sim.run(PROMPT)
    sim.call("offload")
    for _ in range(2):  # the duration runs from the last use
        sim.wait(70)
        sim.flood()
        assert sim.hit() == 64
    sim.wait(101)
    assert not sim.control.retention.ranges and sim.hit() == 64  # nothing is deleted
    sim.flood()
    assert sim.hit() == 0


def test_a_block_goes_by_its_first_token_and_never_outlasts_its_prefix():
    sim = Controlled(256)
    sim.run(PROMPT)
    assert sim.retain(PROMPT, Range(0, 8, 0, 99), Range(17, 33, 90, 99)) == 3
    sim.flood()
    assert sim.hit() == 40


def test_the_lowest_priority_goes_first():
    sim = Controlled(256)
    for prompt in (older := tokens(2, 65), PROMPT):
        sim.run(prompt)
    sim.retain(PROMPT, Range(32, 65, 10, 99))
    sim.run(tokens(3, 160))
    assert sim.hit(older) == 64 and sim.hit() <= 32


def test_retaining_the_whole_pool_stops_nothing():
    sim = Controlled(256, 256)
    for seed in range(10):
        sim.retain(prompt := tokens(seed, 65), Range(0, 65, 100, 999))
        sim.run(prompt)
    assert len(sim.clients[sim.run(tokens(11, 200), 56).handle].tokens) == 56


def test_a_new_rank_and_a_new_host_tier_are_told_what_is_retained():
    sim = Controlled(256, 256)
    sim.retain(PROMPT, Range(0, 65, 80, 999))
    sim.calm()
    sim.cluster.kill_rank(0, None)
    sim.cluster.start_rank(0)
    sim.calm()
    sim.cluster.start_host()
    sim.run(PROMPT)
    sim.call("offload")
    sim.flood()
    assert sim.run(PROMPT).hit.host_tokens == 64


def test_a_rank_that_has_fallen_behind_is_told_everything_at_once(monkeypatch):
    monkeypatch.setattr(cache_ops, "MAX_CACHE_OPS", 1)
    sim = Controlled(256)
    sim.retain(tokens(2, 9), Range(0, 9, 80, 99))
    sim.until(lambda: sim.control.tasks)
    sim.retain(PROMPT, Range(0, 65, 80, 99))
    sim.until(lambda: sim.control._behind)
    sim.run(PROMPT)
    sim.flood()
    assert sim.hit() == 64


def test_a_tenant_retains_only_so_much(monkeypatch):
    monkeypatch.setattr(retention, "MAX_BLOCKS", 12)
    sim, whole = Controlled(256), Range(0, 65, 80, 99)
    assert [sim.retain(PROMPT, whole) for _ in range(2)] == [8, 8]
    assert "with 16 blocks" in sim.retain(tokens(2, 65), whole)
    sim.retain(PROMPT, whole._replace(priority=35))
    assert sim.retain(tokens(2, 65), whole) == 8
    sim.invalidate()
    assert not sim.control.retention.priorities()
