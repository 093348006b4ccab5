"""The hints that requests bring to an engine behind a connector."""

from core.coordinator.test_registry import BLOCK, Fleet
from kvtide.core.coordinator import engine_hints
from kvtide.core.coordinator.engine_hints import RETAINED_PRIORITY
from kvtide.core.coordinator.request_state import RequestState
from kvtide.core.coordinator.retention import Range
from kvtide.core.protocol.connector import Hint, RequestFinished, RequestStarted
from kvtide.core.protocol.epochs import Scope

RETAIN, RELEASE = Hint("retain", "task", 100.0), Hint("release", "task")


def run(fleet, *hints, request=None, salt="", cached_blocks=0):
    """Run a request of four blocks, and return it."""
    request = request or fleet.request(4 * BLOCK, 1)
    started = RequestStarted(request, salt, "", cached_blocks * BLOCK, 0, 0)
    fleet.report(0, events=[started, RequestFinished(request.handle, 1, False, [], hints)])
    return request


def priorities(fleet, request):
    return [fleet.core.cache_ops.retention.priorities().get(key) for key in request.keys]


def test_a_retain_lasts_until_it_is_replaced_released_or_expires():
    fleet = Fleet()
    first = run(fleet, RETAIN)
    assert priorities(fleet, first) == [RETAINED_PRIORITY] * 4
    second = run(fleet, RETAIN)
    assert (priorities(fleet, first), priorities(fleet, second)) == ([None] * 4, [RETAINED_PRIORITY] * 4)
    run(fleet, RELEASE)
    assert priorities(fleet, second) == [None] * 4
    third = run(fleet, RETAIN)
    fleet.now_s += 101
    run(fleet)
    assert priorities(fleet, third) == [None] * 4


def test_invalidated_blocks_are_evicted_first_except_those_that_were_shared():
    fleet = Fleet()
    assert priorities(fleet, run(fleet, Hint("invalidate"), cached_blocks=3)) == [None, None, None, 0]
    request = run(fleet, RETAIN, cached_blocks=1)
    run(fleet, RETAIN, request=request, cached_blocks=3)
    run(fleet, Hint("invalidate", "task"))
    assert priorities(fleet, request) == [None, 0, 0, 0]


def test_a_release_ends_the_session_of_its_own_salt_alone_and_not_if_a_retain_follows():
    fleet = Fleet()
    lease = RequestState(fleet.request(100, 1), 0, lease_ttl_s=1000, scope=Scope(salt="hers"), session="task")
    fleet.model.submit(lease)
    hers = run(fleet, RETAIN, salt="hers")
    run(fleet, RELEASE, Hint("invalidate", "task"), salt="his")
    assert priorities(fleet, hers) == [RETAINED_PRIORITY] * 4
    run(fleet, RELEASE, RETAIN, salt="hers")
    assert not lease.ends_session
    run(fleet, RELEASE, salt="hers")
    assert lease.ends_session


def test_hints_leave_room_for_other_salts_and_for_retain_and_change_no_range_of_retains(monkeypatch):
    monkeypatch.setattr(engine_hints, "MAX_BLOCKS", 32)
    fleet = Fleet()
    retention, request = fleet.core.cache_ops.retention, fleet.request(4 * BLOCK, 1)
    retention.retain("", request, [Range(0, 4 * BLOCK, 90, 100)], BLOCK, 0)
    run(fleet, RETAIN, RELEASE, Hint("invalidate"), request=request)
    assert priorities(fleet, request) == [90] * 4
    taken = [
        [any(priorities(fleet, run(fleet, Hint("retain", name, 9.0), salt=salt))) for name in "abc"] for salt in "xyz"
    ]
    assert taken == [[True, True, False], [True, True, False], [False] * 3]
