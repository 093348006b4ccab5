from collections import Counter

import numpy as np
import pytest

from kvtide.core.coordinator import external_rank, queue, registry, stalls
from kvtide.core.coordinator.cluster import RankView
from kvtide.core.coordinator.move import Move
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.store_epochs import StoreEpochs
from kvtide.core.host.connectors import Connectors
from kvtide.core.pages.pool import PagePool
from kvtide.core.rank import host_client, scheduler
from kvtide.core.rank.active import ActiveSequences
from kvtide.core.rank.admit import Admitter
from kvtide.core.rank.block_tables import BlockTables
from kvtide.engines.runner import Runner
from kvtide.memory.store.objects import Header
from kvtide.sim import seeded, seeded_moves
from kvtide.sim.faults import FaultyMover, FaultyWorld
from kvtide.sim.seeded import run_seed

SEEDS = 300


@pytest.mark.timeout(1200)
def test_every_promise_holds_under_every_kind_of_fault():
    seen = sum(map(run_seed, range(SEEDS)), Counter())
    exercised = {"suspensions", "migrations", "recomputed_tokens", "onboard_bytes", "failed_copies", "host_timeouts"}
    exercised |= {"placeholders", "warm_restarts", "disk_read_bytes", "disk_errors"}
    exercised |= {"fetched_bytes", "failed_fetches", "killed_peers", "moves", "failed_moves", "clean_moves"}
    exercised |= {"engine_errors", "failed_requests", "killed_ranks", "shifted_kv_lost", "preemptions"}
    exercised |= {"beside_endless_streams", "beside_leases", "beside_a_lost_rank", "after_a_large_cap"}
    exercised |= {"leases", "connector_hits", "engine_fault_paused", "engine_fault_host", "engine_fault_update"}
    exercised |= {"engine_preemptions", "connector_holds", "deferred", "demotions", "surges", "leases_on_new_pages"}
    exercised |= {"store_hit_tokens", "store_errors", "store_bad_objects", "unrecorded_invalidations"}
    assert exercised | {"refusals", "shifts", "ended_cancelled", "ended_deadline", "refused"} <= set(seen)


def test_a_seed_always_runs_the_same_way():
    assert run_seed(7) == run_seed(7)


@pytest.mark.parametrize("seed", [11735, 12436])
def test_a_request_that_is_always_on_offer_somewhere_still_gets_an_endless_stream_preempted(seed):
    assert run_seed(seed)["beside_endless_streams"]


def first_failure():
    with pytest.raises(AssertionError) as raised:
        for seed in range(SEEDS):
            run_seed(seed)
    assert f"seeded {seed} 1" in raised.value.__notes__[0]
    return str(raised.value)


@pytest.fixture
def unaudited(monkeypatch):
    """With the books unchecked, only harm that a user would see can fail a seed."""
    monkeypatch.setattr(seeded, "audit_rank", lambda rank: None)
    monkeypatch.setattr(seeded, "audit_host", lambda host, budget_bytes: None)


def test_claiming_a_prompt_piece_by_piece_is_caught(monkeypatch):
    candidate = Admitter._candidate
    monkeypatch.setattr(Admitter, "_candidate", lambda *arguments: candidate(*arguments)._replace(first_tokens=1))
    assert "reserves its whole prompt" in first_failure()


def test_not_holding_a_page_in_flight_is_caught(monkeypatch):
    monkeypatch.setattr(PagePool, "begin_copy", lambda self, pages: None)
    monkeypatch.setattr(PagePool, "end_copy", lambda self, pages, keep=True: None)
    assert "accounting" in first_failure()


def test_ending_a_copy_on_a_timer_is_caught_as_wrong_bytes(monkeypatch, unaudited):
    monkeypatch.setattr(FaultyMover, "busy", lambda self, copy_id: False)
    monkeypatch.setattr(host_client, "COPY_CHECK_S", 0)
    assert "was written" in first_failure()


def test_publishing_a_block_before_its_last_token_has_run_is_caught_as_wrong_bytes(monkeypatch, unaudited):
    def early(self, rows, computed):
        advance(self, rows, computed)
        sampled = computed == self.length[rows] - 1
        public = np.minimum(self.length[rows] // self.footprint.block_size, self.private_from[rows])
        due = sampled & (public > self.published[rows]) & (public <= self.allocated[rows])
        if due.any() and not self.footprint.sliding:
            self._publish_rows(rows[due], self.published[rows[due]], public[due])

    advance = BlockTables.advance
    monkeypatch.setattr(BlockTables, "advance", early)
    monkeypatch.setattr(seeded_moves, "require", lambda *_: None)  # the fault also makes a drain recompute
    assert "was written" in first_failure()


def test_committing_a_step_to_the_next_sequence_in_its_row_is_caught(monkeypatch):
    def add_as_first(self, sequence, ticket, onboarding, next_step, final):
        add(self, sequence, ticket, onboarding, 0, final)

    add = ActiveSequences.add
    monkeypatch.setattr(ActiveSequences, "add", add_as_first)
    first_failure()


def test_publishing_a_page_that_a_disk_or_a_peer_has_damaged_is_caught_as_wrong_bytes(monkeypatch):
    restore = FaultyWorld.restore_page
    monkeypatch.setattr(FaultyWorld, "restore_page", lambda *arguments: restore(*arguments) or True)
    assert "was written" in first_failure()


def test_a_move_that_leaves_a_page_behind_is_caught(monkeypatch):
    copy_pages = Move._copy_pages
    monkeypatch.setattr(Move, "_copy_pages", lambda self, keys: copy_pages(self, keys[:-1]))
    assert first_failure().startswith("moves:")


def test_never_preempting_an_endless_stream_is_caught(monkeypatch):
    monkeypatch.setattr(scheduler, "TURN_TOKENS", 1 << 40)
    assert "endless stream" in first_failure()


def test_keeping_a_rank_for_a_request_that_cannot_start_beside_a_lease_is_caught(monkeypatch):
    monkeypatch.setattr(stalls, "PASSABLE", ())
    assert "fits beside a lease" in first_failure()


def test_charging_a_tenant_its_whole_cap_is_caught(monkeypatch):
    monkeypatch.setattr(queue, "ADVANCE_TOKENS", 1 << 40)
    monkeypatch.setattr(queue.FairQueue, "settle", lambda self, entry: None)
    assert "pays only for what it has used" in first_failure()


def test_failing_a_whole_batch_for_one_request_is_caught(monkeypatch):
    def fail_all(self, batch, error):
        for row in batch.rows.tolist():
            self.core.fail(row, str(error))
        return []

    monkeypatch.setattr(Runner, "_after_error", fail_all)
    assert "no request is lost" in first_failure()


@pytest.mark.parametrize(
    ("module", "name", "value", "broken"),
    [
        (external_rank, "SILENT_S", 1e9, "none goes to a frozen engine"),
        (external_rank, "PAUSED", "", "none goes to a paused engine"),
        (registry, "RECONNECT_S", 0, "a lease lasts while its engine lives"),
    ],
)
def test_it_catches_a_lease_that_is_given_or_lost_wrongly(monkeypatch, module, name, value, broken):
    monkeypatch.setattr(module, name, value)
    with pytest.raises(AssertionError, match=broken):
        for seed in range(SEEDS):
            seeded.EngineRun(seed).run()


@pytest.mark.parametrize(
    ("owner", "name", "value", "broken"),
    [
        (RankView, "reads", lambda *_: True, "only to an engine that reads them"),
        (RequestState, "rekey_for", lambda *_: None, "the keys of its engine's version"),
    ],
)
def test_it_catches_a_lease_for_the_wrong_version(monkeypatch, owner, name, value, broken):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(AssertionError, match=broken):
        for seed in range(SEEDS):
            seeded.EngineRun(seed).run()


def test_pages_that_stay_held_after_a_preempted_request_has_resumed_are_caught(monkeypatch):
    monkeypatch.setattr(Connectors, "release", lambda self, client, release: None)
    with pytest.raises(AssertionError, match="nothing stays held"):
        for seed in range(SEEDS):
            seeded.EngineRun(seed).run()


@pytest.mark.parametrize(
    ("kind", "name", "instead", "broken"),
    [
        (StoreEpochs, "poll", lambda self, now_s: False, "invalidat"),
        (
            Header,
            "is_intact",
            lambda self, row, page: len(page) == self.offsets[row + 1] - self.offsets[row],
            "was written",
        ),
    ],
)
def test_it_catches_serving_from_a_store_whose_epochs_or_checksums_are_not_read(
    monkeypatch, kind, name, instead, broken
):
    monkeypatch.setattr(kind, name, instead)
    with pytest.raises(AssertionError, match=broken):
        for seed in range(SEEDS):
            seeded.StoreRun(seed, seeded.Run).run()
