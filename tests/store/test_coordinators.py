"""Coordinators on one folder's epochs, with their syncs made by hand."""

import pytest

from kvtide.core.coordinator.cache_ops import MAX_TENANT_PURGES
from kvtide.core.coordinator.config import CoordinatorConfig
from kvtide.core.coordinator.coordinator import Coordinator
from kvtide.core.protocol.epochs import BY_SALT, Scope
from kvtide.core.protocol.host import NO_KEY_STATE
from kvtide.core.protocol.rank import Outcome, Purge
from kvtide.core.protocol.store import STORE
from kvtide.memory.store.bucket import ObjectStore
from kvtide.memory.store.epoch_log import EpochLog

SYNC_S = 60
ANN, SALTED = Scope("ann"), Scope("ann", "salt")


class Service:
    def __init__(self, folder, incarnation, tenants=("ann",), secret=b"", key_state=NO_KEY_STATE):
        weights = dict.fromkeys(["operator", *tenants], 1.0)
        config = CoordinatorConfig(10, weights=weights, secret=secret, store_sync_s=folder and SYNC_S)
        self.core = Coordinator(config, incarnation)
        self.core.add_host("node", 1, "disk", key_state)
        if folder:
            self.epochs, self.log = self.core.store.epochs, EpochLog(ObjectStore(folder.as_uri()))
            self.sync()
        self.core.begin()
        if folder:
            self.sync()

    def sync(self, now_s=0):
        proposal = self.epochs.proposal()
        self.epochs.synced(proposal, self.log.sync(proposal), now_s, now_s)

    def root(self, scope=ANN):
        return self.core.epochs.root(scope)


def test_services_share_the_first_ones_salts_and_model_keys(tmp_path):
    one = Service(tmp_path, 1000, secret=b"one")
    one.core.key_states.claim(b"weights", b"first")
    one.sync()
    two = Service(tmp_path, 2000, ("bob", "ann"), secret=b"two")
    assert not two.core.key_states.adopt_secret(b"an engine's") and not two.core.key_states.claim(b"weights", b"late")
    assert one.core.key_states.cache_salt("ann", "") == two.core.key_states.cache_salt("ann", "")
    assert two.core.key_states.next().model_keys == ((b"weights", b"first"),)
    assert one.root() == two.root()
    assert not Service(tmp_path, 3000).core.key_states.secret  # a hosted service's salts are not signed


def test_a_tenant_that_is_added_shares_the_others_cache_and_one_that_is_removed_loses_it_everywhere(tmp_path):
    one, two = Service(tmp_path, 1000), Service(tmp_path, 2000, ())
    one.core.cache_ops.invalidate(SALTED, BY_SALT, 0)
    one.sync(), two.sync()
    before = one.root(), one.root(SALTED)
    two.core.set_weights({"operator": 1, "bob": 1, "ann": 1}, 0)
    assert (two.root(), two.root(SALTED)) == before
    two.core.set_weights({"operator": 1, "bob": 1}, 0)
    two.sync(), one.sync()
    assert {one.root(), one.root(SALTED)}.isdisjoint(before)


def test_many_tenants_that_go_at_once_are_purged_a_few_at_a_time(tmp_path):
    names = [*map(str, range(40))]
    service = Service(tmp_path, 1000, names)
    core, purged = service.core, []
    core.set_weights({"operator": 1.0}, 0)
    service.sync()
    while purges := [message for _, message in core.poll(0).messages if isinstance(message, Purge)]:
        assert len(purges) <= MAX_TENANT_PURGES
        purged += [core.epochs.tenant_of(purge.bits) for purge in purges]
        for purge in purges:
            core.cache_ops.answered("node", Outcome(purge.handle))
    assert sorted(purged) == sorted(names)


def test_a_service_that_follows_each_invalidation_has_the_epochs_of_one_that_reads_them_all_at_once(tmp_path):
    early = Service(tmp_path, 1000)
    for salt in "abcab":
        early.core.cache_ops.invalidate(Scope("ann", salt), BY_SALT, 0)
        early.sync()
    rows = [sorted(one.core.epochs.table().reshape(-1, 3).tolist()) for one in (early, Service(tmp_path, 2000))]
    assert rows[0] == rows[1] and len(rows[0]) >= 4


def test_an_invalidation_that_failed_holds_here_at_once_and_everywhere_once_the_store_is_back(tmp_path):
    one, two = Service(tmp_path, 1000), Service(tmp_path, 2000)
    before = one.root(SALTED)
    late = one.epochs.proposal()
    read_before = one.log.sync(late)
    task = one.core.cache_ops.invalidate(SALTED, BY_SALT, 0)
    one.epochs.failed("it is late", 0)
    assert not task.outcomes[STORE].recorded and one.root(SALTED) != before
    one.epochs.synced(late, read_before, 0, 0)
    assert one.root(SALTED) != before == two.root(SALTED)
    one.sync(), two.sync()
    assert one.root(SALTED) == two.root(SALTED) != before


def test_a_service_has_the_stores_keys_for_the_stated_time_from_the_start_of_its_last_sync(tmp_path):
    service = Service(tmp_path, 1000)
    shared = service.root()
    proposal = service.epochs.proposal()
    service.epochs.synced(proposal, service.log.sync(proposal), 10, 50)
    service.core.poll(10 + SYNC_S - 1)
    assert service.root() == shared
    service.core.poll(10 + SYNC_S)
    assert service.root() != shared
    service.sync(100)
    assert service.root() == shared


@pytest.mark.parametrize("store_is_empty", [True, False])
def test_a_warm_disk_stays_valid_only_under_an_empty_store_and_never_once_the_store_is_dropped(
    tmp_path, store_is_empty
):
    alone = Service(None, 1000)
    alone.core.cache_ops.invalidate(SALTED, BY_SALT, 0)
    if not store_is_empty:
        Service(tmp_path, 2000)
    joined = Service(tmp_path, 3000, key_state=alone.core.key_states.next())
    assert [joined.root(scope) == alone.root(scope) for scope in (ANN, SALTED)] == [store_is_empty] * 2
    assert Service(tmp_path, 4000).root(SALTED) == joined.root(SALTED)
    assert Service(None, 5000, key_state=joined.core.key_states.next()).root() != joined.root()
