"""Many models, and many versions of each, behind connectors: the real coordinator, with no processes."""

import numpy as np
import pytest

from core.coordinator.test_registry import BLOCK, PAGE, SERVED, Fleet, hello_of
from kvtide.core.coordinator import registry, sharing
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.pages.keys import chain
from kvtide.core.pages.labels import DEAD, label_of
from kvtide.core.pages.pool import Change, Usage
from kvtide.core.policy.eviction import LruEviction
from kvtide.core.protocol.connector import Attach, Clear, EngineReport, Load, RequestFinished, RequestStarted
from kvtide.core.protocol.epochs import BY_SALT, Epochs, Scope
from kvtide.core.protocol.host import NO_KEY_STATE, HostReport, HostState
from kvtide.core.protocol.rank import Purge, Touch
from kvtide.core.protocol.request import new_request

TOKENS = np.arange(10 * BLOCK + 1, dtype=np.uint32)


def version(name="model", tokenizer=SERVED.tokenizer, **paging):
    key = repr((name, tokenizer, paging)).encode()
    return SERVED._replace(name=name, model_key=key, tokenizer=tokenizer, paging=SERVED.paging._replace(**paging))


class Models(Fleet):
    def add(self, engine, served, blocks=100):
        self.say(engine, hello_of(engine, blocks, served))
        self.report(engine)
        return self.core.model_named(served.name)

    def lease(self, model, tokens=TOKENS, new_tokens=5, **terms):
        scope = Scope(model=model.model_key, served_name=model.name)
        root, size = self.core.epochs.root(scope), model.footprint.block_size
        request = new_request(next(self.core.handles), tokens, new_tokens, root, size, reuse=True)
        entry = RequestState(request, self.now_s, lease_ttl_s=10_000, scope=scope, **terms)
        assert model.submit(entry) is None
        self.settle()
        return entry

    def keys(self, served):
        root = self.core.epochs.root(Scope(model=served.model_key, served_name=served.name))
        return chain(root, TOKENS, served.paging.block_size)

    def run(self, engine):
        request = self.request(100, 5)
        events = RequestStarted(request, "", "", 0, 0, 0), RequestFinished(request.handle, 5, False, [])
        self.report(engine, events=events)

    def wait(self, seconds):
        self.now_s += seconds
        self.settle()


def test_each_served_name_has_its_own_ranks_and_queue():
    fleet = Models()
    second = fleet.add(1, version("second", block_size=8))
    assert [fleet.admit(100, 600).rank for _ in range(3)] == [0, 0, None]
    assert (fleet.lease(second).rank, len(fleet.model.queue), len(second.queue)) == (1, 1, 0)


@pytest.mark.parametrize("change", [{}, {"block_size": 8}, {"block_size": 64}, {"groups": (("full", None, 256),) * 2}])
def test_a_lease_has_the_keys_and_the_hit_of_its_ranks_version(change):
    fleet, new = Models(), version(**change)
    fleet.add(1, new)
    keys = fleet.keys(new)
    pages = [key + bytes([group] * bool(group)) for key in keys for group in range(len(new.paging.groups))]
    fleet.say(1, EngineReport(Load(), [], [Change(True, pages)], {}, {}))
    entry = fleet.lease(fleet.model)
    assert (entry.rank, entry.request.keys) == (1, keys)
    assert entry.hit.tokens == len(keys) * new.paging.block_size


def test_waiting_requests_outlive_the_version_that_they_were_hashed_for_and_keep_their_order():
    fleet, new = Models(), version(block_size=8)
    running = [fleet.lease(fleet.model, new_tokens=1400)]
    waiting = [fleet.lease(fleet.model, new_tokens=1400) for _ in range(3)]
    fleet.model.cancel(running[0].handle)
    fleet.say(0, None)
    fleet.model.cancel(waiting[0].handle)
    fleet.wait(registry.RECONNECT_S)
    assert not fleet.model.versions
    fleet.add(1, new, blocks=200)
    assert [entry.state for entry in waiting[1:]] == ["running", "waiting"]
    assert waiting[1].request.keys == fleet.keys(new)
    fleet.model.cancel(waiting[1].handle)
    fleet.settle()
    assert waiting[2].state == "running"


def test_a_request_that_only_one_version_fits_waits_for_it_and_holds_up_no_other():
    fleet = Models()
    fleet.add(1, version(max_seq_len=256))
    first, second = (fleet.lease(fleet.model, new_tokens=1400) for _ in range(2))
    assert (first.rank, second.state, fleet.lease(fleet.model).rank) == (0, "waiting", 1)
    fleet.report(0, paused=True)
    fleet.model.cancel(first.handle)
    fleet.say(0, None)
    fleet.wait(1)
    assert [wait.cause for _, wait in fleet.model.waits()] == ["rank"]
    fleet.add(2, SERVED)  # a rollback
    assert second.state == "running"


def test_a_lease_that_may_be_shortened_goes_to_a_shorter_context_that_comes_while_it_waits():
    fleet = Models()
    entries = [fleet.lease(fleet.model, new_tokens=4000, may_shorten=True) for _ in range(2)]
    fleet.report(0, paused=True)
    fleet.add(1, version(max_seq_len=256))
    assert [(entry.rank, len(TOKENS) + entry.request.left) for entry in entries] == [(0, 1600), (1, 256)]


def test_tokens_go_only_to_a_rank_that_reads_them_and_their_request_ends_when_there_is_none():
    fleet = Models()
    fleet.add(1, version(tokenizer=b"other words"))
    first, second = (fleet.lease(fleet.model, new_tokens=1400, tokenizer=SERVED.tokenizer) for _ in range(2))
    assert (first.rank, second.state) == (0, "waiting")
    assert fleet.lease(fleet.model, new_tokens=1400, tokenizer=b"other words").rank == 1
    fleet.report(0, paused=True)
    fleet.model.cancel(first.handle)
    fleet.say(0, None)
    fleet.wait(1)
    assert second.handle not in fleet.model.entries and fleet.core.counters["ended_no_rank"] == 1


def test_a_lease_names_an_avoided_engine_only_when_there_is_no_other():
    fleet = Models()
    fleet.add(1, SERVED)
    addresses = [rank.address for rank in fleet.core.cluster.ranks.values()]
    first, second = (fleet.lease(fleet.model, new_tokens=1400, avoided=frozenset(addresses[:1])) for _ in range(2))
    assert (first.rank, second.state) == (1, "waiting")
    fleet.model.cancel((any_engine := fleet.lease(fleet.model, avoided=frozenset(addresses))).handle)
    assert any_engine.started
    fleet.report(1, paused=True)
    fleet.model.cancel(first.handle)
    fleet.say(1, None)
    fleet.wait(1)
    assert (second.rank, second.state) == (0, "running")


@pytest.mark.parametrize("lost", ["engine", "host tier"])
def test_a_lease_says_that_its_engine_has_gone_only_if_that_has_hung_up_itself(lost):
    fleet = Models()
    rank = fleet.core.cluster.ranks[fleet.lease(fleet.model).rank]
    fleet.say(0, None) if lost == "engine" else fleet.core.add_host("node", 2)
    assert not rank.engine_gone
    fleet.wait(registry.GONE_S)
    assert rank.engine_gone == (lost == "engine")
    fleet.say(5, hello_of(0))
    assert not rank.engine_gone


def test_prompts_are_hashed_for_the_version_with_the_most_ranks():
    fleet, new = Models(), version(block_size=8)
    sizes = [fleet.add(engine, new).footprint.block_size for engine in (1, 2)]
    assert sizes == [BLOCK, 8] and fleet.model.model_key == new.model_key


def test_a_model_ages_out_after_its_last_engine_and_its_tokens_stay_counted():
    fleet = Models(engines=0)
    fleet.core.models.clear()
    second = fleet.add(1, version("second"))
    fleet.say(2, Attach((PAGE,), version("cache only")))
    fleet.run(1)
    fleet.say(1, None)
    fleet.wait(registry.AGE_OUT_S - 1)
    assert second in fleet.core.models
    fleet.wait(1)
    assert [model.name for model in fleet.core.models] == ["cache only"]
    assert fleet.core.prompt_tokens().total() == 100 and len(fleet.core.cluster.directory.sizes) == 2
    fleet.say(2, None)
    fleet.wait(registry.AGE_OUT_S)
    assert not fleet.core.models and not fleet.core.registry.needs_polls


def test_an_engine_is_refused_with_its_cause_and_taken_when_another_model_has_gone(monkeypatch):
    monkeypatch.setattr(registry, "MAX_MODELS", 2)
    fleet = Models()
    for engine, (name, blocks) in enumerate([("second", 100), ("third", 100), ("x" * 2000, 100), ("model", 0)], 1):
        fleet.add(engine, version(name), blocks)
    reasons = [engine.reason for engine in fleet.core.registry.refused.values()]
    assert reasons == ["too_many_models", "name_too_long", "pool_too_small"]
    fleet.say(1, None)
    fleet.wait(1)
    assert [(model.name, len(model.ranks)) for model in fleet.core.models] == [("model", 1), ("third", 1)]


def test_an_engine_clears_all_versions_of_its_own_model_and_no_other():
    fleet, versions = Models(), [SERVED, version(block_size=8), version("second")]
    before = list(map(fleet.keys, versions))
    fleet.say(0, Clear("model"))
    assert [fleet.keys(one) == keys for one, keys in zip(versions, before, strict=True)] == [False, False, True]
    (purge,) = [message for _, message in fleet.to_hosts if isinstance(message, Purge)]
    assert [purge.covers(label_of(3, "salt", "", name)) for name in ("model", "second")] == [True, False]


def test_a_salt_that_the_first_release_has_invalidated_stays_so_under_every_model():
    bits, old_mask = label_of(0, "salt", ""), -1 << 32 | 0xFFFF
    roots = []
    for rows in [0, 0, 5], [0, 0, 5, old_mask, bits, 6], [0, 0, 5, BY_SALT, bits, 6, DEAD, DEAD, 7]:
        epochs = Epochs([""], 100)
        epochs.restore(NO_KEY_STATE._replace(version=1, tenants=("",), epochs=np.array(rows)))
        roots.append(epochs.root(Scope(salt="salt", served_name="model")))
    assert roots[0] != roots[1] == roots[2]


def test_all_models_blocks_age_by_one_clock():
    fleet = Models()
    second = fleet.add(1, version("second"))
    for engine in [0, 0, 0, 1] * 100:
        fleet.run(engine)
    clocks = [message.clock for _, message in fleet.to_hosts if isinstance(message, Touch)]
    assert clocks == list(range(1, 401))
    assert (fleet.model.eviction.pace, second.eviction.pace) == pytest.approx((4 / 3, 4), 0.05)


def test_a_bonus_lasts_for_as_many_of_its_own_models_requests_whatever_the_others_send():
    class Ten(LruEviction):
        def _bonuses(self, *_):
            return (10, 10), (10, 10)

    policy, request = Ten(BLOCK, 1000), new_request(1, TOKENS, 1, b"root", BLOCK, reuse=True)
    for all_requests in range(5, 2000, 5):
        policy.share_clock(all_requests, all_requests)
        bonus = policy.begin(request).eviction_bonus
    assert bonus.new[0] in (49, 50)


@pytest.mark.parametrize(("taken", "share"), [(0, 1), (300, 0.7), (900, 0.5)])
def test_a_model_plans_for_what_the_others_leave_of_the_host_tier_while_they_are_in_use(taken, share):
    fleet = Models()
    fleet.add(1, version("second"))
    model_bytes = (label_of(0, "", "", "second"), taken * PAGE), (label_of(0, "", "", "aged out"), 100 * PAGE)
    fleet.core.handle("node", HostReport(1, HostState(Usage(total=1000 * PAGE), model_bytes=model_bytes), []), 0)
    fleet.run(1)
    members = fleet.model.order._members
    capacities = []
    for seconds in 1, sharing.IDLE_S:
        fleet.wait(seconds)
        capacities.append(members.capacity_blocks)
    assert capacities[0] / capacities[1] == pytest.approx(share)
