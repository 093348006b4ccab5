"""Tenants that are added, removed and weighed anew while the coordinator runs."""

import numpy as np
import pytest

from kvtide.core.coordinator.cache_ops import MAX_TENANT_PURGES
from kvtide.core.coordinator.config import CoordinatorConfig
from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.protocol.epochs import Scope
from kvtide.core.protocol.host import HostReport, HostState, KeyState
from kvtide.core.protocol.rank import Outcome, Purge
from kvtide_service.connectors.identity import KeyContext
from simulated import Sim, tokens

NAMES = "ann", "bob", "cat", "dan"


@pytest.mark.parametrize("others", [(), (("bob", 1.0),)], ids=["bob is added", "bob was there"])
def test_a_new_weight_changes_whose_cache_is_evicted(others):
    def kept_by_ann(weight):
        sim = Sim(1024, cluster={"weights": (("", 1.0), ("ann", 1.0), *others), "eviction": "lru"})
        sim.run(tokens(0, 601), scope=Scope("ann"))
        sim.coordinator.set_weights({"": 1.0, "ann": weight, "bob": 1.0}, sim.clock.now_s)
        for seed in range(1, 30):
            sim.run(tokens(seed, 65), scope=Scope("bob"))
        return sim.run(tokens(0, 601), scope=Scope("ann")).hit.tokens

    assert kept_by_ann(1.0) < kept_by_ann(8.0) == 600


def test_a_reload_sends_one_key_state_and_purges_only_the_tenants_that_have_gone():
    core = Coordinator(CoordinatorConfig(10, weights={"operator": 1.0, "ann": 1.0}, tenants_change=True), 1)
    core.add_host("node", 1)
    core.begin()
    core.poll(0)
    core.set_weights(dict.fromkeys(["operator", *map(str, range(1000))], 1.0), 1)
    key_state, purge = (message for _, message in core.poll(1).messages)
    assert isinstance(key_state, KeyState) and len(key_state.tenants) == 1002
    assert isinstance(purge, Purge) and purge.covers(core.epochs.label(Scope("ann")))


def test_many_tenants_that_go_at_once_are_purged_a_few_at_a_time():
    names = [*map(str, range(100))]
    core = Coordinator(CoordinatorConfig(10, weights=dict.fromkeys(["operator", *names], 1.0), tenants_change=True), 1)
    core.add_host("node", 1)
    core.begin()
    core.set_weights({"operator": 1.0}, 1)
    purged = []
    while purges := [message for _, message in core.poll(1).messages if isinstance(message, Purge)]:
        assert len(purges) <= MAX_TENANT_PURGES
        purged += [core.epochs.tenant_of(purge.bits) for purge in purges]
        assert core.handle("node", HostReport(1, HostState(), [], outcomes=[Outcome(one.handle) for one in purges]), 1)
    assert sorted(purged) == sorted(names)


@pytest.mark.parametrize("seed", range(20))
def test_a_tenant_keeps_its_keys_while_it_stays_and_no_newcomer_gets_keys_that_were_used(seed):
    def some_tenants():
        return {"operator": 1.0} | {str(name): 1.0 for name in random.permutation(NAMES)[: random.integers(5)]}

    def start(weights, incarnation):
        return Coordinator(CoordinatorConfig(10, weights=weights, secret=b"secret", tenants_change=True), incarnation)

    random = np.random.default_rng(seed)
    weights = some_tenants()
    core = start(weights, 1)
    core.begin()
    roots, used = {}, set()
    for step in range(1, 40):
        key_state = core.key_states.next()
        engines = KeyContext.of(key_state).epochs
        now = {name: core.epochs.root(Scope(name)) for name in weights}
        assert len({core.epochs.number_of(name) for name in weights}) == len(weights)
        for name, root in now.items():
            assert root == roots[name] if name in roots else root not in used
            assert root == engines.root(Scope(name.removeprefix("operator")))
        roots = now
        used |= {*now.values()}

        before, weights = weights, some_tenants()
        if random.random() < 0.7:
            core.set_weights(weights, step)
            continue
        # A new coordinator reads the new file at its start, or just after.
        core = start(weights if random.random() < 0.5 else before, step * 1000)
        core.set_weights(weights, step)
        core.add_host("node", 1, "holder", key_state._replace(holders=("holder",)))
        assert core.begin()
