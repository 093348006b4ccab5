"""One host tier for engines of many page sizes, which come and go."""

from collections import Counter, defaultdict
from itertools import count

import numpy as np
import pytest

from kvtide.core.host.tier import DRIVER, Connected, Disconnected, HostConfig, HostTier, Tick
from kvtide.core.packing import RAW
from kvtide.core.pages.eviction import EvictionBonus
from kvtide.core.pages.keys import page_keys
from kvtide.core.pages.labels import MODEL, MODEL_SHIFT, TENANT_SHIFT
from kvtide.core.pages.pool import Moved
from kvtide.core.pages.slabs import shared_geometry
from kvtide.core.protocol.connector import Attach, EngineHello, HoldSuspended, ModelInfo, Paging, Refused, Relayed
from kvtide.core.protocol.host import (
    COORDINATOR,
    Complete,
    PrepareLoad,
    PrepareStore,
    ReleaseSuspended,
    SetSlabs,
    Slots,
    Unpin,
)
from kvtide.core.protocol.rank import EvictionConfig, Purge, Touch
from kvtide.errors import BadMessage
from kvtide.sim.audit import audit_host
from kvtide.sim.node import SimArena
from kvtide.sim.world import CostModel, World

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
HELLO = EngineHello(
    1, ModelInfo("model", b"", Paging((("full", None, KIB),), 16, "fp16", 64, 50), "cpu"), "", 0, GIB, 8
)


class Node:
    """A tier and its engines. In place of bytes it keeps the key that was last written at each offset."""

    def __init__(self, size_bytes, seed=0):
        self.size_bytes, self.rng = size_bytes, np.random.default_rng(seed)
        self.tier = HostTier(1, HostConfig(shared_geometry(size_bytes), (), 0, RAW), SimArena(World(CostModel()), 0))
        self.slots, self.pool = self.tier.slots, self.tier.pool
        self.heard, self.answers, self.content = defaultdict(list), {}, {}
        self.engines, self.jobs, self.ids, self.moved_bytes = {}, [], count(), 0

    def tell(self, source, *messages):
        for message in messages:
            self.tier.handle(source, message)
        output = self.tier.poll()
        for effect in output.effects:
            if isinstance(effect, Moved):
                self.moved_bytes += effect.size * len(effect.sources)
                self.content |= zip(effect.targets.tolist(), [self.content[at] for at in effect.sources], strict=True)
        for target, some in output.messages.items():
            self.heard[target] += some
            self.answers |= {message.op: message for message in some if isinstance(message, Slots)}
        for target, some in output.messages.items():
            for message in some:
                if isinstance(message, Unpin):
                    self.tell(target, message)
        self.jobs += output.jobs

    def run_jobs(self):
        for _ in range(200):  # a shrink that copies hold up goes on pausing
            if self.jobs:
                self.tell(DRIVER, self.jobs.pop(0).run())

    def attach(self, model, *page_bytes, packs=False, tenant=0):
        client = next(self.ids)
        self.engines[client] = model << MODEL_SHIFT | tenant << TENANT_SHIFT, page_bytes
        self.tell(client, Connected(), Attach(page_bytes, packs=packs))
        return client

    def prompts(self, client, number, blocks):
        groups = range(len(self.engines[client][1]))
        made = ([self.rng.bytes(32) for _ in range(blocks)] for _ in range(number))
        return [[key for group in groups for key in page_keys(keys, group)] for keys in made]

    def begin_store(self, client, keys):
        (label, page_bytes), op = self.engines[client], next(self.ids)
        sizes = np.array([page_bytes[key[32] if key[32:] else 0] for key in keys])
        order = EvictionBonus().evict_order(0, 0, len(keys), 0)
        self.tell(client, PrepareStore(op, keys, sizes, None, order, np.full(len(keys), label)))
        self.run_jobs()
        return op

    def end_store(self, client, op, keys):
        if answer := self.answers.get(op):
            self.content |= zip(answer.offsets.tolist(), [keys[at] for at in answer.indices], strict=True)
        self.tell(client, Complete(op, written=bool(answer)))
        return answer

    def begin_load(self, client, keys):
        self.tell(client, PrepareLoad(op := next(self.ids), keys))
        return op

    def end_load(self, client, op, keys):
        answer = self.answers[op]
        assert [self.content[at] for at in answer.offsets] == [keys[at] for at in answer.indices]
        self.tell(client, Complete(op))
        return len(answer.indices) / len(keys)

    def serve(self, client, keys):
        """Returns the part of the prompt that was there."""
        hit = self.end_load(client, self.begin_load(client, keys), keys)
        self.end_store(client, self.begin_store(client, keys), keys)
        return hit

    def share(self, model):
        return dict(self.tier.state().model_bytes).get(model << MODEL_SHIFT, 0) / self.size_bytes


@pytest.mark.parametrize("seed", range(12))
def test_the_accounts_stay_right_while_engines_of_any_shapes_come_copy_hold_and_go(seed):
    node, counts = Node(64 * MIB, seed), Counter()
    rng, slots = node.rng, node.slots
    known, copies = {}, []
    node.tell(COORDINATOR, Connected(), EvictionConfig({}, (0.25, 0.75)[: 1 + seed % 2]))
    for _ in range(400):
        action = rng.choice(
            ["attach", "leave", "store", "load", "end", "hold", "other"], p=[0.03, 0.01, 0.36, 0.12, 0.4, 0.04, 0.04]
        )
        if action == "attach" or not node.engines:
            sizes = rng.choice([8 * KIB, 100_000, 256 * KIB, 700_001, 2 * MIB], rng.integers(1, 3)).tolist()
            client = node.attach(int(rng.integers(4)), *sizes, packs=rng.random() < 0.5, tenant=int(rng.integers(2)))
            node.tell(client, HELLO)
            known[client] = node.prompts(client, 12, int(rng.integers(1, min(100, 10 * MIB // sum(sizes)))))
            continue
        client = list(node.engines)[rng.integers(len(node.engines))]
        keys = known[client][rng.integers(12)]
        if action == "leave":
            node.tell(client, Disconnected())
            del node.engines[client]
            copies = [copy for copy in copies if copy[1] != client]
        elif action == "store":
            copies.append((node.end_store, client, node.begin_store(client, keys), keys))
        elif action == "load":
            copies.append((node.end_load, client, node.begin_load(client, keys), keys))
        elif action == "hold":
            owner = int(rng.integers(2))
            node.tell(client, ReleaseSuspended(owner, []), HoldSuspended(owner, keys))
        elif action == "other":
            blocks = [key for key in keys if len(key) == 32]
            touch, purge = Touch(blocks, rng.integers(1 << 30, size=len(blocks)), 0), Purge(0, MODEL, 1 << MODEL_SHIFT)
            others = touch, purge, SetSlabs(int(rng.integers(24, 33))), EvictionConfig(dict.fromkeys(blocks, 80), ())
            node.tell(COORDINATOR, others[rng.integers(4)])
        while copies and (action == "end" or len(copies) > 6):
            end, *arguments = copies.pop(rng.integers(len(copies)))
            counts[end.__name__] += bool(end(*arguments))
            action = ""
        audit_host(slots, node.size_bytes)
        cached = (node.pool.sizes > 0) & (node.pool.ref_counts == 0)
        by_model = Counter()
        for model in set((node.pool.labels[cached] & MODEL).tolist()):
            by_model[model] = node.pool.sizes[cached & (node.pool.labels & MODEL == model)].sum()
        assert dict(node.tier.state().model_bytes) == by_model
        if slots.budget_slabs == 32:  # a lower budget takes effect in steps
            assert all(client.suspended_bytes <= slots.grant_bytes for client in slots.clients.values())
    assert counts["end_load"] and counts["end_store"] and node.moved_bytes

    for client in node.engines:
        node.tell(client, Disconnected())
    node.tell(COORDINATOR, SetSlabs(32), EvictionConfig({}, (1.0,)))
    assert not node.pool.ref_counts.any() and slots.grant_bytes == node.size_bytes
    last = node.attach(9, MIB)
    (keys,) = node.prompts(last, 1, 64)
    assert [node.serve(last, keys), node.serve(last, keys)] == [0, 1]  # no slab is stranded


@pytest.mark.parametrize(("first", "second"), [(40 * MIB, 640 * KIB), (640 * KIB, 40 * MIB), (5 * MIB, 5 * MIB)])
def test_memory_follows_the_traffic_to_another_model_and_back(first, second):
    node = Node(8 * GIB)
    engines = [node.attach(model, size) for model, size in enumerate((first, second))]
    prompts = [
        node.prompts(client, 45, 160 * MIB // size) for client, size in zip(engines, (first, second), strict=True)
    ]
    for model in 0, 1, 0:
        for _ in range(4):  # in a loop, one page that is missing evicts the next
            hits = [node.serve(engines[model], keys) for keys in prompts[model]]
        assert min(hits) == 1 and node.share(model) > 0.87


@pytest.mark.parametrize("tenants", [1, 2])
@pytest.mark.parametrize("scanned_bytes", [MIB, 7 * MIB])
def test_pages_that_are_never_reused_do_not_flush_another_models_hot_ones(scanned_bytes, tenants):
    node = Node(GIB)
    node.tell(COORDINATOR, EvictionConfig({}, (1 / tenants,) * tenants))
    hot, scanning = node.attach(1, MIB), node.attach(2, scanned_bytes)
    prompts = node.prompts(hot, 40, 16)
    for keys in prompts * 2:
        node.serve(hot, keys)
    for keys in prompts * 2:  # between two uses of a hot page, the other model stores over three tiers' worth
        for stream in node.prompts(scanning, 3, 28 * MIB // scanned_bytes):
            node.serve(scanning, stream)
        assert node.serve(hot, keys) == 1
    assert node.share(2) > 0.25


def test_a_model_gets_slabs_from_one_that_always_has_loads_under_way_in_all_of_them():
    node = Node(32 * MIB)
    busy, late = node.attach(1, 16 * KIB), node.attach(2, MIB)
    (everything,) = node.prompts(busy, 1, 2048)
    node.serve(busy, everything)
    spread = [everything[start::64] for start in range(3)]  # each has a page in every slab
    loading = node.begin_load(busy, spread[0])
    (keys,) = node.prompts(late, 1, 4)
    storing = node.begin_store(late, keys)
    assert storing not in node.answers
    node.begin_load(busy, spread[1])
    node.end_load(busy, loading, spread[0])
    assert node.end_store(late, storing, keys).granted and node.serve(late, keys) == 1


def test_the_grants_follow_the_sizes_in_use_and_what_is_held_fits_them():
    node = Node(32 * MIB)
    first = node.attach(1, 64 * KIB)
    (keys,) = node.prompts(first, 1, 500)
    node.serve(first, keys)
    node.tell(first, HELLO, HoldSuspended(1, keys))
    assert (node.slots.grant_bytes, node.pool.usage().held) == (32 * MIB, 500 * 64 * KIB)
    second = node.attach(2, 300 * KIB)
    assert (node.slots.grant_bytes, node.pool.usage().held) == (31 * 900 * KIB, 0)
    node.tell(second, Disconnected())
    assert node.slots.grant_bytes == 32 * MIB


def test_only_an_engine_that_packs_is_given_packed_slots_and_each_stores_only_its_own_sizes():
    node = Node(GIB)
    for packs in True, False:
        client = node.attach(1, MIB, packs=packs)
        (keys,) = node.prompts(client, 1, 16)
        assert (node.end_store(client, node.begin_store(client, keys), keys).sizes < MIB).all() == packs
    other = node.attach(2, KIB)
    with pytest.raises(BadMessage, match="Attach lacked it"):
        node.tell(other, PrepareStore(0, keys[:1], np.array([MIB]), None))


def test_a_large_page_evicts_no_more_small_ones_than_it_needs_and_in_few_rounds(monkeypatch):
    node = Node(64 * MIB)
    small, large = node.attach(1, KIB), node.attach(2, 2 * MIB)
    node.serve(large, *node.prompts(large, 1, 1))
    node.serve(small, *node.prompts(small, 1, 62 * 1024))
    node.begin_load(large, node.pool.keys_of(np.flatnonzero(node.pool.sizes == 2 * MIB)))
    pops, pop = count(), node.slots.models.pop
    monkeypatch.setattr(node.slots.models, "pop", lambda *arguments: (next(pops), pop(*arguments))[1])
    node.serve(large, *node.prompts(large, 1, 1))
    assert (node.share(1), node.pool.free_bytes) == (60 / 64, 0) and next(pops) < 30


@pytest.mark.parametrize(
    ("size", "advice"), [(33 * MIB, "--host-size of 1056MiB"), (GIB, "smaller blocks."), (4, "larger")]
)
def test_a_page_that_no_slab_can_hold_is_refused_with_advice_and_reported_for_a_while(size, advice):
    node = Node(GIB)
    answer = node.heard[node.attach(1, MIB, size)][-1]
    assert isinstance(answer, Refused) and f"{size:,} bytes" in answer.why and advice in answer.why
    assert node.tier.state().refused == (answer.why,)
    node.tell(DRIVER, *[Tick()] * 10)
    assert not node.tier.state().refused


def test_more_page_sizes_than_slabs_are_warned_of_once():
    def warnings():
        node.tier.handle(DRIVER, Tick())
        return [text for _, text in node.tier.poll().logs]

    node = Node(GIB)
    node.attach(1, *range(KIB, 33 * KIB, KIB))
    assert not warnings()
    node.attach(2, 33 * KIB)
    assert "32 slabs for 33 page sizes" in warnings()[0]
    assert not warnings()


def test_a_lone_hit_sends_the_coordinator_nothing_and_a_slow_one_is_reported_at_the_next_tick():
    node = Node(GIB)
    engine = node.attach(1, KIB)
    node.serve(engine, *node.prompts(engine, 1, 8))
    keys = node.pool.keys_of(np.flatnonzero(node.pool.keyed))
    node.tell(COORDINATOR, Connected())
    reports = node.heard[COORDINATOR]
    reports.clear()
    for message in PrepareLoad(1 << 30, keys), Complete(1 << 30), PrepareLoad(1 << 30, keys):
        node.tell(engine, message)
    assert not reports
    node.tell(DRIVER, Tick())
    node.tell(engine, Complete(1 << 30))
    node.tell(DRIVER, Tick())
    assert [report.state.host.in_flight for report in reports] == [8 * KIB, 0]


def test_each_coordinator_hears_of_an_engine_that_is_no_rank_and_of_its_end():
    node, attach = Node(GIB), Attach((KIB,), HELLO.served)
    node.tell(COORDINATOR, Connected())
    node.tell(0, Connected(), attach)
    node.tell(COORDINATOR, Connected())
    node.tell(0, Disconnected())
    assert [one.message for one in node.heard[COORDINATOR] if isinstance(one, Relayed)] == [attach, attach, None]
