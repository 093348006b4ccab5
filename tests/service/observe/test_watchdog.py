import time

from kvtide_service.coordinator.api.streams import Call, ResponseStream
from kvtide_service.coordinator.observe.watchdog import BLOCKED_S, SILENT_S, STALL_S, Watchdog
from simulated import Sim, tokens


def test_it_says_what_is_waited_for_once_nothing_has_moved_for_a_while(caplog):
    sim, calls = Sim(64), {}
    watchdog = Watchdog(sim.coordinator, calls)
    lease = sim.submit(tokens(0, 1), 63, lease_ttl_s=100)
    sim.until(lambda: lease.end)
    for now_s in (0, 2 * STALL_S):
        watchdog.check(now_s)
    assert not caplog.text  # a lease alone is not work that waits

    waiting = sim.submit(tokens(1, 8), 8)
    calls[waiting.request.handle] = Call(ResponseStream(), "tenant", request_id="stuck")
    sim.until(lambda: sim.entry(waiting).wait)
    for now_s in (100, 99 + STALL_S):
        watchdog.check(now_s)
    assert not caplog.text
    for now_s in (100 + STALL_S, 101 + STALL_S):
        watchdog.check(now_s)
    (record,) = caplog.records
    assert "'stuck' waits because it needs 8,192 bytes of the pool, and 0 are not reserved" in record.getMessage()
    assert "1 leases" in record.getMessage()


def test_a_rank_whose_copy_never_ends_is_down_and_then_hung_though_it_goes_on_stepping():
    sim = Sim(256, 1024)
    watchdog, entry = Watchdog(sim.coordinator, {}), sim.run(tokens(0, 65))
    mover = sim.cluster.ranks[0].runner.mover
    mover.submit = lambda copy: mover.moving.setdefault(copy.id, copy)
    sim.coordinator.cache_ops.offload(entry.scope, entry.request.keys)
    sim.cluster.poll_soon()
    for until_s, up in (SILENT_S - 5, [0]), (SILENT_S + 5, []):
        sim.until(lambda until_s=until_s: sim.clock.now_s > until_s)
        watchdog.heard(0, now_s := time.monotonic())
        assert watchdog.ranks_up(now_s) == up
    assert watchdog.is_hung(0, SILENT_S) and not watchdog.is_hung(0, 2 * SILENT_S)


def test_it_names_a_request_that_stays_first_in_line_while_others_move(caplog):
    sim, calls = Sim(64), {}
    watchdog = Watchdog(sim.coordinator, calls)
    sim.submit(tokens(0, 1), 7, lease_ttl_s=100)
    large = sim.submit(tokens(1, 60), 2)
    calls[large.request.handle] = Call(ResponseStream(), "tenant", request_id="large")
    sim.until(lambda: sim.clock.now_s > BLOCKED_S + 1)
    for _ in range(2):
        watchdog.moved(sim.clock.now_s)
        watchdog.check(sim.clock.now_s)
    (record,) = caplog.records
    assert "'large' has been first in line for 21 s: it needs 32,768 bytes" in record.getMessage()
